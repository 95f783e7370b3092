"""The questions whose answers adaptation changed most, with the answers marked in the passage."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from robustqa_jax.data.example import Answer, Example, Span
from robustqa_jax.reporting.run_records import F1, RunRecord

MAX_QUESTIONS = 8
_CONTEXT_CHARACTERS = 160  # Kept on each side of a mark.


class MarkedSegment(NamedTuple):
    text: str
    mark_names: list[str]  # The marks that cover it.


@dataclasses.dataclass(frozen=True)
class AnswerChange:
    example: Example
    before: Answer
    after: Answer
    f1_before: float
    f1_after: float

    @property
    def segments(self) -> list[MarkedSegment]:
        marks = {"before": (self.before.start, self.before.end)}
        marks["after"] = (self.after.start, self.after.end)
        if self.example.spans:
            marks["gold"] = self.example.spans[0]
        return split_at_marks(self.example.context, marks)


def find_largest_changes(run: RunRecord, sign: int) -> tuple[int, list[AnswerChange]]:
    """Returns how many answers improved (`sign` 1) or regressed (-1), and the largest changes."""
    examples, before, after = run.questions.examples, run.before, run.after
    differences = sign * (after.scores[:, F1] - before.scores[:, F1])
    count = int((differences > 0).sum())
    return count, [
        AnswerChange(
            examples[index],
            before.answers[index],
            after.answers[index],
            before.scores[index, F1],
            after.scores[index, F1],
        )
        for index in np.argsort(-differences, kind="stable")[: min(count, MAX_QUESTIONS)]
    ]


def split_at_marks(text: str, marks: dict[str, Span]) -> list[MarkedSegment]:
    """Splits `text` at each mark's start and end, and elides text far from every boundary."""
    marks = {name: (start, end) for name, (start, end) in marks.items() if start < end}
    boundaries = {offset for span in marks.values() for offset in span}
    segments = []
    for start, end in itertools.pairwise(sorted({0, len(text), *boundaries})):
        segment_text = text[start:end]
        head_length = _CONTEXT_CHARACTERS if start in boundaries or not boundaries else 0
        tail_length = _CONTEXT_CHARACTERS if end in boundaries else 0
        if len(segment_text) > head_length + tail_length + _CONTEXT_CHARACTERS // 2:
            tail = segment_text[len(segment_text) - tail_length :]
            segment_text = f"{segment_text[:head_length]} […] {tail}"
        names = [name for name, span in marks.items() if start in range(*span)]
        segments.append(MarkedSegment(segment_text, names))
    return segments
