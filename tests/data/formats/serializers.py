"""Serializes rows and records in each container format."""

import csv
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet


def to_jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def to_csv(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def to_xlsx(*rows, edit_sheet=lambda sheet: None):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    edit_sheet(book.active)
    book.save(data)
    return data.getvalue()


def to_parquet(*records):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), data)
    return data.getvalue()


def to_arrow(create_writer, *records):
    data, rows = io.BytesIO(), pyarrow.Table.from_pylist(list(records))
    with create_writer(data, rows.schema) as writer:
        writer.write_table(rows)
    return data.getvalue()


def to_bytes(content):
    return content.encode() if isinstance(content, str) else content
