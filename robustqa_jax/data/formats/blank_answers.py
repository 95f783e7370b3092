"""Validates `blank_answers`, and detects tables whose labelling appears unfinished."""

from collections.abc import Iterable, Iterator

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, Location
from robustqa_jax.data.formats.record_formats import AnswerStatus, RawQuestion
from robustqa_jax.errors import UserError

BLANK_ANSWER_MEANINGS = ("", "unanswerable", "unlabelled")
BLANK_ANSWERS_HINT = (
    "Pass --blank_answers=unlabelled if the labelling is unfinished, or "
    "--blank_answers=unanswerable if the passages don't answer those questions."
)

_MIN_RUN_LENGTH = 5
_MAX_RUN_PROBABILITY = 0.01


def check_blank_answers(blank_answers: str) -> None:
    if blank_answers not in BLANK_ANSWER_MEANINGS:
        raise UserError(f"blank_answers must be unanswerable or unlabelled, not {blank_answers!r}.")


def check_tables_finished(diagnostics: Diagnostics) -> None:
    """Raises `UserError` if a table that was read ends in a long run of blank answers."""
    if runs := diagnostics[DiagnosticKind.UNFINISHED]:
        raise UserError(f"{runs[0]}. {BLANK_ANSWERS_HINT}")


class _TableCounts:
    """Counts the blank answer cells of one table."""

    def __init__(self) -> None:
        self.row_count = self.blank_count = self.run_length = 0
        self.run_start: Location | None = None

    def add_question(self, question: RawQuestion) -> None:
        self.row_count += 1
        if question.status is not AnswerStatus.BLANK_CELL:
            self.run_length = 0
            return
        if not self.run_length:
            self.run_start = question.location
        self.run_length += 1
        self.blank_count += 1

    def is_unfinished(self) -> bool:
        """Returns whether the final run is improbable at the blank rate of the earlier rows."""
        blank_rate = (self.blank_count - self.run_length + 1) / (
            self.row_count - self.run_length + 2  # Laplace smoothing.
        )
        is_improbable = blank_rate**self.run_length < _MAX_RUN_PROBABILITY
        return self.run_length >= _MIN_RUN_LENGTH and is_improbable


def detect_unfinished_tables(
    questions: Iterable[RawQuestion], diagnostics: Diagnostics
) -> Iterator[RawQuestion]:
    """Yields the questions of one file, then records its unfinished tables in `diagnostics`."""
    tables: dict[str, _TableCounts] = {}
    has_labels = False
    for question in questions:
        if (counts := tables.get(question.location.table)) is None:
            counts = tables[question.location.table] = _TableCounts()
        counts.add_question(question)
        has_labels = has_labels or question.is_labelled
        yield question
    for counts in tables.values():
        if has_labels and counts.is_unfinished():
            diagnostics.add(
                DiagnosticKind.UNFINISHED,
                f"{counts.run_start}: the last {counts.run_length:,} of {counts.row_count:,} "
                "answers are blank",
            )
