"""Reads CSV and TSV files."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from robustqa_jax.data.diagnostics import Location
from robustqa_jax.data.formats import tables
from robustqa_jax.data.formats.columns import Columns
from robustqa_jax.data.formats.tables import MAX_CELL_CHARACTERS, Record, Row
from robustqa_jax.errors import UserError

_DELIMITERS = ",;\t|"


def read_delimited_records(text: IO[str], file_name: str, columns: Columns) -> Iterator[Record]:
    """Yields the rows below the header, using the delimiter that produces a valid header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = [text.readline(100_000) for _ in range(tables.MAX_HEADER_ROW)]
    if not any(line.strip() for line in lines):
        raise UserError(f"{file_name} is empty.")
    candidates = (
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
    )
    header_index, delimiter, names = min(
        candidates, key=lambda candidate: tables.compute_header_cost(candidate[2], columns)
    )
    if columns.find_missing_fields(names):
        raise UserError(
            f"{file_name}, line {header_index + 1}: {columns.format_column_error(names)}."
        )
    is_padded = lines[header_index].count(delimiter + " ") == len(names) - 1  # `a, b, c`
    dialect = {"delimiter": delimiter, "skipinitialspace": is_padded}
    if delimiter == "\t" and _is_unquoted_tsv(text, header_index, len(names)):
        dialect["quoting"] = csv.QUOTE_NONE
    yield from tables.convert_rows(_read_rows(text, file_name, header_index, dialect), columns)


def _read_lines(text: IO[str], start_index: int) -> Iterator[str]:
    text.seek(0)
    # The size limit bounds memory; the csv module then rejects the oversized cell.
    lines = iter(lambda: text.readline(5 * MAX_CELL_CHARACTERS), "")
    return itertools.islice(lines, start_index, None)


def _read_rows(
    text: IO[str], file_name: str, header_index: int, dialect: dict[str, Any]
) -> Iterator[Row]:
    reader = csv.reader(_read_lines(text, header_index), strict=True, **dialect)
    for row_number in itertools.count(header_index + 1):
        # After a multi-line cell, a spreadsheet and a text editor number the row differently.
        line_number = header_index + reader.line_num + 1
        row_prefix = "" if row_number == line_number else f"row {row_number}, "
        location = Location(file_name, f"{row_prefix}line {line_number}")
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise UserError(
                    f"{location}: a cell has over {MAX_CELL_CHARACTERS:,} characters."
                ) from error
            raise UserError(
                f"{location}: invalid CSV ({error}). Check the row's quotation marks."
            ) from error
        if cells is None:
            return
        yield location, cells


def _is_unquoted_tsv(text: IO[str], header_index: int, column_count: int) -> bool:
    """Returns whether the rows have `width` cells only if quotation marks are literal text."""
    with contextlib.suppress(UserError):
        rows = _read_rows(text, "", header_index, {"delimiter": "\t"})
        if all(len(cells) in (0, column_count) for _, cells in rows):
            return False
    lines = _read_lines(text, header_index)
    return all(line.count("\t") == column_count - 1 for line in lines if line.strip())
