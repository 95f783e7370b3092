"""Header detection and row-to-record conversion for CSV files and workbooks."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, Location, report_errors_at
from robustqa_jax.data.formats.columns import Columns
from robustqa_jax.data.formats.offsets import find_answer_span
from robustqa_jax.errors import UserError

MAX_CELL_CHARACTERS = 10_000_000
MAX_HEADER_ROW = 50

type Row = tuple[Location, list[str]]
type Record = tuple[Location, Any]


class TableRecord(dict[str, Any]):
    """A row of a CSV file or a sheet, by column name."""


class InvalidCell(str):
    """A cell without a usable value. The string describes the error."""


def compute_header_cost(cells: list[str], columns: Columns) -> tuple[int, int]:
    """A sort key that is lowest for the header or, if there is none, for the most similar row."""
    missing_count = len(columns.find_missing_fields(cells))
    return missing_count, -sum(0 < len(cell) < 40 for cell in cells) if missing_count else 0


def convert_rows(rows: Iterable[Row], columns: Columns) -> Iterator[Record]:
    """Converts the rows that follow the first row, which is the header."""
    rows = iter(rows)
    location, names = next(rows)
    with report_errors_at(location):
        columns.check_unique_names(names)
    selection = columns.match_header(names)
    fields = [field for field in (*columns.required_fields, "answer") if field in selection]
    # Trailing optional cells may be omitted. A shorter row lacks a delimiter or its answer.
    min_cell_count = 1 + max(names.index(selection[field]) for field in fields)
    for location, cells in rows:
        if cells == names or not any(map(str.strip, cells)):
            continue
        if len(cells) < min_cell_count:
            raise UserError(
                f"{location}: the row has {len(cells)} of {len(names)} cells, so column "
                f"{names[min_cell_count - 1]!r} is missing. Check the row's delimiters; a "
                "blank cell needs one too."
            )
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{location}: {len(cells)} cells under a header of {len(names)}. "
                "Put quotation marks around text that contains the delimiter."
            )
        record = TableRecord(itertools.zip_longest(names, cells[: len(names)]))
        if InvalidCell in map(type, cells):
            _check_cells(location, record, selection)
        yield location, record


def _check_cells(location: Location, record: TableRecord, selection: dict[str, str]) -> None:
    for field, name in selection.items():
        if isinstance(record[name], InvalidCell):
            if field not in ("answer_start", "answer_end"):
                raise UserError(f"{location}: column {name!r} contains {record[name]}.")
            record[name] = None  # The answer can be located without an offset.


def _pair_with_previous_passage(
    records: Iterable[Record], columns: Columns
) -> Iterator[tuple[Location, Any, str]]:
    """Adds the table's last passage to each row that has a question only, and "" to others."""
    table, last_passage = "", ""
    for location, record in records:
        previous_passage = ""
        if isinstance(record, TableRecord):
            try:
                selection = columns.match_record(record)
            except ValueError as error:
                raise UserError(f"{location}: {error}.") from error
            if (passage := record[selection["context"]]) and not passage.isspace():
                table, last_passage = location.table, passage
            elif location.table == table and record[selection["question"]].strip():
                previous_passage = last_passage
        yield location, record, previous_passage


def has_omitted_passages(records: Iterable[Record], columns: Columns) -> bool:
    """Returns whether a table gives each passage only on the row of its first question.

    The evidence is an answer that occurs in the passage above, or many empty passages.
    """
    row_count = empty_count = 0
    for _, record, previous_passage in _pair_with_previous_passage(records, columns):
        row_count += 1
        if previous_passage:
            empty_count += 1
            answer = record.get(columns.match_record(record).get("answer")) or ""
            if answer.strip() and find_answer_span(previous_passage, answer, start=None):
                return True
    return empty_count >= max(3, row_count / 4)


def fill_omitted_passages(
    records: Iterable[Record],
    columns: Columns,
    should_fill: Callable[[], bool],
    diagnostics: Diagnostics,
) -> Iterator[Record]:
    """Copies the passage above into empty passage cells, if `should_fill()` is true."""
    for location, record, previous_passage in _pair_with_previous_passage(records, columns):
        if previous_passage and should_fill():
            record[columns.match_record(record)["context"]] = previous_passage
            diagnostics.add(DiagnosticKind.FILLED, location)
        yield location, record
