"""Detects a file's container format from its content, and streams its records."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from robustqa_jax.data.diagnostics import Diagnostics
from robustqa_jax.data.formats import arrow
from robustqa_jax.data.formats.columns import Columns
from robustqa_jax.data.formats.delimited import read_delimited_records
from robustqa_jax.data.formats.json_files import read_json_records
from robustqa_jax.data.formats.tables import Record
from robustqa_jax.errors import UserError

_GZIP_MAGIC, _ZIP_MAGIC, _OLE_MAGIC = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_JSON_START = re.compile(r"\s*(\{|\[\s*([\[\]{]|$))")
_COMMENTED_JSON_START = re.compile(r"((//|#|```|/\*).*\n)+\s*(\{\s*\"|\[\s*\{)")
_EXTENSIONS = re.compile(
    r"(\.(gz|jsonl?|ndjson|csv|tsv|txt|xls[xm]|parquet|pq|arrow|feather))+$", re.IGNORECASE
)


def get_stem(path: Path) -> str:
    """Returns the name without data extensions: `DuoRC.RC` for `DuoRC.RC.jsonl.gz`."""
    return _EXTENSIONS.sub("", path.name) or path.name


def open_decompressed(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == _GZIP_MAGIC
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


def read_records(
    path: Path,
    columns: Columns,
    diagnostics: Diagnostics,
    object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None,
) -> Iterator[Record]:
    """Yields the location and value of each record of a file or a saved dataset.

    `columns` identifies a table's header, and `object_pairs_hook` is passed to the JSON decoder.
    """
    if arrow.is_saved_dataset(path):
        for shard in arrow.list_shards(path):
            yield from read_records(shard, columns, diagnostics)
        return
    if not path.is_file():
        raise UserError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    try:
        with open_decompressed(path) as file:
            head = file.read(8)
            file.seek(0)
            if head.startswith(
                (arrow.PARQUET_MAGIC, arrow.ARROW_FILE_MAGIC, arrow.ARROW_STREAM_MAGIC)
            ):
                yield from arrow.read_arrow_records(file, str(path), head)
            elif head.startswith(_ZIP_MAGIC):
                from robustqa_jax.data.formats.workbooks import read_workbook_records

                yield from read_workbook_records(file, str(path), columns, diagnostics)
            elif head.startswith(_OLE_MAGIC):
                raise UserError(
                    f"{path} is an .xls file or has a password; save it as plain .xlsx."
                )
            else:
                decoder = json.JSONDecoder(object_pairs_hook=object_pairs_hook)
                with io.TextIOWrapper(file, json.detect_encoding(head), newline="\n") as text:
                    yield from _read_text_records(text, str(path), columns, decoder)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_find_undecodable_line(path)}: the text is not UTF-8. "
            'Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    except (OSError, EOFError, zlib.error, RecursionError) as error:
        raise UserError(f"{path} can't be read: {error}.") from error


def _find_undecodable_line(path: Path) -> int:
    with io.TextIOWrapper(open_decompressed(path), "utf-8", "surrogateescape") as lines:
        numbered_lines = enumerate(lines, 1)
        return next((number for number, line in numbered_lines if _UNDECODABLE.search(line)), 1)


def _read_text_records(
    text: io.TextIOWrapper, file_name: str, columns: Columns, decoder: json.JSONDecoder
) -> Iterator[Record]:
    head = text.read(4096)
    text.seek(0)
    if "\0" in head.partition("\n")[0]:
        raise UserError(f"{file_name} is not JSON, JSONL, CSV, TSV, xlsx, Parquet or Arrow.")
    if _COMMENTED_JSON_START.match(head):
        raise UserError(
            f"{file_name}, line 1: JSON can't contain comments or code fences; remove them."
        )
    if _JSON_START.match(head):
        return read_json_records(text, file_name, decoder)
    text.reconfigure(newline="")
    return read_delimited_records(text, file_name, columns)
