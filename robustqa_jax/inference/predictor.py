"""The pipeline from windows to answers: select windows, compute logits, reread, decode."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.data.windows import WindowConfig, Windows, make_windows, rank_windows
from robustqa_jax.inference.decoding import DecodeConfig, Spans, find_best_spans, get_window_logits
from robustqa_jax.inference.rereading import CANDIDATE_COUNT, reread_excerpts

# Returns logits aligned with `windows.tokens`, valid for the windows at the given indices.
type LogitsFunction = Callable[[Windows, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedExamples:
    """Examples with their windows, and the character offsets of each passage's tokens."""

    examples: Sequence[Example]
    windows: Windows
    offsets: list[np.ndarray]

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], tokenizer: Tokenizer, config: WindowConfig
    ) -> Self:
        return cls(examples, *make_windows(examples, tokenizer, config))


class SpanPrediction(NamedTuple):
    """The best spans for one question, before the no-answer threshold is applied."""

    spans: list[Answer]
    null_probability: float
    null_margin: float

    def get_answers(self, config: DecodeConfig) -> list[Answer]:
        """At least one answer, best first."""
        if not self.spans or config.should_abstain(self.null_margin):
            return [Answer("", 0, 0, self.null_probability), *self.spans[:-1]]
        return self.spans


def select_windows(windows: Windows, example_indices: np.ndarray, max_windows: int) -> np.ndarray:
    """The sorted indices of the `max_windows` top-ranked windows of each example; 0 keeps all."""
    selected = np.isin(windows.example_indices, example_indices)
    if max_windows:
        window_counts = np.bincount(windows.example_indices[selected])
        for index in np.flatnonzero(window_counts > max_windows).tolist():
            selected[rank_windows(windows, index)[max_windows:]] = False
    return np.flatnonzero(selected)


def predict_spans(
    tokenized: TokenizedExamples,
    config: DecodeConfig,
    compute_logits: LogitsFunction,
    compute_excerpt_logits: Callable[[Windows], np.ndarray],
    example_indices: np.ndarray | None = None,
    top_k: int = 1,
) -> list[SpanPrediction]:
    """Predictions for the examples at `example_indices`, or for all.

    Both functions must run the same model. The second is for rereading, whose windows depend on
    the model and are therefore not cached.
    """
    if example_indices is None:
        example_indices = np.arange(len(tokenized.examples))
    windows = tokenized.windows
    selected = select_windows(windows, example_indices, config.max_windows)
    logits = compute_logits(windows, selected)
    if len(selected) < len(windows):
        windows, logits = windows.select(selected), logits[windows.get_token_mask(selected)]

    def decode_spans(index: int, logits: np.ndarray, count: int) -> Spans:
        window_logits = (
            get_window_logits(windows, window, logits) for window in windows.get_window_range(index)
        )
        return find_best_spans(window_logits, len(tokenized.offsets[index]), config, count)

    if config.reread_tokens:
        multi_window = np.flatnonzero(np.bincount(windows.example_indices) > 1).tolist()
        candidates = {index: decode_spans(index, logits, CANDIDATE_COUNT) for index in multi_window}
        logits = reread_excerpts(
            windows, logits, candidates, config.reread_tokens, compute_excerpt_logits
        )
    return [
        _extract_text(tokenized, index, decode_spans(index, logits, top_k))
        for index in example_indices.tolist()
    ]


def _extract_text(tokenized: TokenizedExamples, index: int, spans: Spans) -> SpanPrediction:
    context, offsets = tokenized.examples[index].context, tokenized.offsets[index]
    starts, ends = offsets[spans.first, 0].tolist(), offsets[spans.last, 1].tolist()
    answers = [
        Answer(context[start:end], start, end, score)
        for start, end, score in zip(starts, ends, spans.probability.tolist(), strict=True)
    ]
    return SpanPrediction(answers, spans.null_probability, spans.null_margin)
