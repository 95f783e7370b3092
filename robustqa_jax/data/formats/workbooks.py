"""Reads xlsx workbooks. A cell's value is the text that a spreadsheet displays."""

import collections
import datetime
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import openpyxl
import xlfmt
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, Location
from robustqa_jax.data.formats import tables
from robustqa_jax.data.formats.columns import Columns
from robustqa_jax.data.formats.tables import InvalidCell, Record, Row
from robustqa_jax.errors import UserError

MAX_WORKBOOK_BYTES = 200_000_000  # Uncompressed.
MAX_SHEET_CELLS = 5_000_000

# Excel displays its built-in date format according to the locale, which the file doesn't store.
_LOCALE_DATE_FORMAT = "mm-dd-yy"
_LOCALE_DATE_CANDIDATES = ("m/d/yyyy", "dd/mm/yyyy", "dd.mm.yyyy", "mm/dd/yyyy", "yyyy-mm-dd")

type Coordinate = tuple[int, int]  # One-based row and column.


def read_workbook_records(
    file: IO[bytes], file_name: str, columns: Columns, diagnostics: Diagnostics
) -> Iterator[Record]:
    """Yields the rows of every visible sheet that has a header."""
    header_errors = []
    sheets = _load_workbook(file, file_name, data_only=True).worksheets
    load_formulas = functools.cache(lambda: _load_workbook(file, file_name, read_only=True))
    for sheet in sheets:
        table = f"{file_name}, sheet {sheet.title}"
        is_visible = sheet.sheet_state == "visible"
        rows = _read_rows(sheet, table, load_formulas) if is_visible else iter(())
        first_rows = list(itertools.islice(rows, tables.MAX_HEADER_ROW))
        location, names = header = min(
            first_rows,
            key=lambda row: tables.compute_header_cost(row[1], columns),
            default=(Location(table, "row 1"), []),
        )
        if columns.find_missing_fields(names):
            header_errors.append(f"{location}: {columns.format_column_error(names)}.")
            if any(names) or not is_visible:
                diagnostics.add(DiagnosticKind.SKIPPED, table)
        else:
            rows = itertools.chain(first_rows[first_rows.index(header) :], rows)
            yield from tables.convert_rows(rows, columns)
    if header_errors and len(header_errors) == len(sheets):
        raise UserError(header_errors[0])


def _load_workbook(file: IO[bytes], file_name: str, **options: bool) -> Any:
    try:
        members = zipfile.ZipFile(file).infolist()
        if sum(member.file_size for member in members) <= MAX_WORKBOOK_BYTES:
            with warnings.catch_warnings(action="ignore"):  # Unsupported styles and extensions.
                return openpyxl.load_workbook(file, **options)
    except Exception as error:  # openpyxl propagates the errors of its zip and XML parsers.
        raise UserError(
            f"{file_name} is a zip archive, but not a readable xlsx workbook."
        ) from error
    raise UserError(f"{file_name} unzips to over {MAX_WORKBOOK_BYTES:,} bytes; save it as CSV.")


def _read_rows(sheet: Any, table: str, load_formulas: Callable[[], Any]) -> Iterator[Row]:
    """Yields the non-empty rows, padded to one column count."""
    cells_by_row = _collect_cells(sheet, load_formulas)
    column_count = max(map(max, cells_by_row.values()), default=0)
    if len(cells_by_row) * column_count > MAX_SHEET_CELLS:
        raise UserError(f"{table} spans over {MAX_SHEET_CELLS:,} cells; save it as CSV.")
    for row_number, cells in sorted(cells_by_row.items()):
        row_texts = [cell.value for cell in cells.values() if isinstance(cell.value, str)]
        texts = [""] * column_count
        for column_number, cell in cells.items():
            texts[column_number - 1] = _format_cell(cell, row_texts)
        yield Location(table, f"row {row_number}"), texts


def _collect_cells(sheet: Any, load_formulas: Callable[[], Any]) -> dict[int, dict[int, Any]]:
    """Returns the cells that contain a value or an uncomputed formula, by row and column."""
    find_formulas = functools.cache(lambda: _find_formulas(load_formulas()[sheet.title]))
    cells_by_row: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    # The public `iter_rows` creates every cell up to the last formatted one, often a million rows.
    for (row, column), cell in sheet._cells.items():
        # A formula whose computed result is "" has the data type "str".
        if cell.value is not None or (cell.data_type == "n" and (row, column) in find_formulas()):
            cells_by_row[row][column] = cell
    # A passage is often merged across its question rows.
    for merged_range in sheet.merged_cells.ranges:
        if cell := cells_by_row.get(merged_range.min_row, {}).get(merged_range.min_col):
            for row in range(merged_range.min_row + 1, merged_range.max_row + 1):
                if row in cells_by_row:
                    cells_by_row[row][merged_range.min_col] = cell
    return cells_by_row


def _find_formulas(sheet: Any) -> set[Coordinate]:
    sheet.reset_dimensions()
    cells = itertools.chain.from_iterable(sheet.iter_rows())
    return {(cell.row, cell.column) for cell in cells if cell.data_type == "f"}


def _format_cell(cell: Any, row_texts: list[str]) -> str:
    """Applies the cell's number format. `row_texts` selects among locale-dependent dates."""
    value = cell.value
    if value is None:
        return InvalidCell(
            "a formula with no computed value. Open the workbook in a spreadsheet and save it"
        )
    if cell.data_type == "e":
        return InvalidCell(f"the spreadsheet error {value}")
    if isinstance(value, str):
        return unescape(value)
    number_format = cell.number_format
    if type(value) in (int, float) and number_format in ("General", "@"):
        return f"{value:.15g}"  # Excel would abbreviate a long id to fit the column.

    if number_format == _LOCALE_DATE_FORMAT and isinstance(value, datetime.date):
        dates = [_format_value(value, code) for code in _LOCALE_DATE_CANDIDATES]
        return next((date for date in dates if any(date in text for text in row_texts)), dates[0])
    return _format_value(value, number_format)


def _format_value(value: Any, number_format: str) -> str:
    if isinstance(value, datetime.timedelta):  # xlfmt takes a duration as a number of days.
        value = to_excel(value)
    if isinstance(value, datetime.date | datetime.time):  # xlfmt drops the dots of `dd.mm.yyyy`.
        number_format = re.sub(r"(?i)(?<=[dmyh])\.(?!0)", r"\\.", number_format)
    return str(xlfmt.format_value(value, number_format)).strip()
