"""Reads and writes prediction files, and implements the `score` command."""

import csv
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from robustqa_jax.data.dataset import stream_examples
from robustqa_jax.data.diagnostics import (
    DiagnosticKind,
    Diagnostics,
    format_names,
    report_errors_at,
)
from robustqa_jax.data.example import Answer
from robustqa_jax.data.formats.blank_answers import BLANK_ANSWERS_HINT
from robustqa_jax.data.formats.columns import Columns
from robustqa_jax.data.formats.containers import read_records
from robustqa_jax.data.formats.values import convert_to_text
from robustqa_jax.data.formats.writers import open_text_output
from robustqa_jax.errors import UserError
from robustqa_jax.evaluation.metrics import score_predictions

logger = logging.getLogger(__name__)

type Rows = Iterable[tuple[str, Sequence[Answer]]]

_COLUMN_NAMES = {
    "id": "qid id question_id",
    "prediction": "predicted prediction prediction_text predicted_answer answer text",
}
# A spreadsheet evaluates a cell with this prefix unless an apostrophe precedes it. Text that
# already starts with apostrophes gets one more, so that unescaping always removes exactly one.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r\n])")


def write_predictions(rows: Rows, path: str | os.PathLike[str]) -> None:
    """Streams each id and its answers, best first, in the format that the extension selects."""
    writers = {".jsonl": _write_jsonl, ".csv": _write_csv, ".json": _write_json}
    write = writers.get(Path(path).suffix.lower())
    if write is None:
        raise UserError(f"The predictions file {path} must end in .jsonl, .csv or .json.")
    with open_text_output(path) as file:
        write(rows, file)


def _write_jsonl(rows: Rows, file: IO[str]) -> None:
    for question_id, answers in rows:
        best, *alternatives = map(dataclasses.asdict, answers)
        record = {"id": question_id, **best} | (
            {"alternatives": alternatives} if alternatives else {}
        )
        file.write(json.dumps(record) + "\n")


def _write_csv(rows: Rows, file: IO[str]) -> None:
    writer = csv.writer(file)
    writer.writerow(["Id", "Predicted"])
    for question_id, answers in rows:
        cells = question_id, answers[0].answer
        writer.writerow(map(escape_spreadsheet_cell, cells))


def _write_json(rows: Rows, file: IO[str]) -> None:
    file.write("{")
    for index, (question_id, answers) in enumerate(rows):
        file.write(
            f"{',' if index else ''}\n  {json.dumps(question_id)}: {json.dumps(answers[0].answer)}"
        )
    file.write("\n}\n")


class _JsonObject(dict[str, Any]):
    """Keeps its key-value pairs, because a dict would drop a repeated id."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def read_predictions(
    path: str | os.PathLike[str], diagnostics: Diagnostics | None = None
) -> dict[str, str]:
    """Returns the answer of each id. For a repeated id, the last answer is used."""
    columns = Columns(default_names=_COLUMN_NAMES, required_fields=("id", "prediction"))
    diagnostics = diagnostics or Diagnostics()
    predictions = {}
    for location, record in read_records(Path(path), columns, diagnostics, _JsonObject):
        with report_errors_at(location):
            for question_id, answer in _parse_predictions(record, columns):
                if question_id in predictions:
                    diagnostics.add(DiagnosticKind.REPEATED, question_id)
                predictions[question_id] = answer
    return predictions


def _parse_predictions(record: Any, columns: Columns) -> Iterator[tuple[str, str]]:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with a prediction, not {record!r:.40}")
    fields = {field: record[name] for field, name in columns.match_record(record).items()}
    if isinstance(record, _JsonObject) and "id" not in fields:
        if "prediction" in fields or any(
            isinstance(value, list | dict) for value in record.values()
        ):
            raise ValueError("expected predictions, as {id: answer} or with id and answer fields")
        yield from (
            (question_id.strip(), convert_to_text(answer)) for question_id, answer in record.pairs
        )
    elif "id" not in fields or "prediction" not in fields:
        raise ValueError(columns.format_column_error(record))
    else:
        cells = convert_to_text(fields["id"]).strip(), convert_to_text(fields["prediction"])
        question_id, answer = (
            cells if isinstance(record, _JsonObject) else map(_unescape_spreadsheet_cell, cells)
        )
        yield question_id, answer


def escape_spreadsheet_cell(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) else cell


def _unescape_spreadsheet_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def score_file(
    data_path: str | os.PathLike[str],
    predictions_path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    *,
    blank_answers: str = "",
) -> dict[str, Any]:
    """Scores a predictions file. `repeated` counts the repeated ids of both files."""
    data_diagnostics, prediction_diagnostics = Diagnostics(), Diagnostics()
    predictions = read_predictions(predictions_path, prediction_diagnostics)
    examples = stream_examples(data_path, columns, data_diagnostics, blank_answers=blank_answers)
    result = score_predictions(examples, predictions)
    for blank_run in data_diagnostics[DiagnosticKind.UNFINISHED]:
        logger.warning("%s, and were scored as unanswerable. %s", blank_run, BLANK_ANSWERS_HINT)
    repeated_ids = prediction_diagnostics[DiagnosticKind.REPEATED]
    result["repeated"] = len(data_diagnostics[DiagnosticKind.REPEATED]) + len(repeated_ids)
    if repeated_ids:
        logger.warning(
            "%s repeats ids, and the last answer of each is used: %s",
            predictions_path,
            format_names(repeated_ids),
        )
    if result["missing"]:
        logger.warning("Questions with no prediction, which score 0: %d", result["missing"])
    if result["unknown"]:
        logger.warning("Predictions ignored because the data lacks their id: %d", result["unknown"])
    return result
