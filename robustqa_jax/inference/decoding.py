"""The span decoder: from logits to the best spans of a passage, across all of its windows."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from robustqa_jax.data.windows import Windows
from robustqa_jax.defaults import make_config

_DEFAULTS = make_config().decode
# Outside this range, a few outlying labels would force every answer to an extreme length.
_CANDIDATE_PENALTIES = np.linspace(-0.2, 0.5, 71)


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    """The `decode` section of a config, without the fields that only request fitting.

    Attributes:
        length_penalty: Subtracted from a span's score once per token.
        expected_f1_spans: If > 1, the answer is the span, among this many best ones, with the
            highest expected token F1 against them.
        reread_tokens: If > 0, the excerpt size of the second pass over multi-window passages.
        abstain: Answers "" if the [CLS] score exceeds the best span's by over `null_threshold`.
        max_windows: If > 0, only this many top-ranked windows of a passage are read.
    """

    min_answer_tokens: int = _DEFAULTS.min_answer_tokens
    max_answer_tokens: int = _DEFAULTS.max_answer_tokens
    length_penalty: float = _DEFAULTS.length_penalty
    expected_f1_spans: int = _DEFAULTS.expected_f1_spans
    reread_tokens: int = _DEFAULTS.reread_tokens
    abstain: bool = _DEFAULTS.abstain
    null_threshold: float = _DEFAULTS.null_threshold
    max_windows: int = _DEFAULTS.max_windows

    @classmethod
    def from_section(cls, section: Mapping[str, Any]) -> Self:
        return cls(**{field.name: section[field.name] for field in dataclasses.fields(cls)})

    def should_abstain(self, null_margin: float) -> bool:
        return self.abstain and null_margin > self.null_threshold


class WindowLogits(NamedTuple):
    passage: np.ndarray  # [tokens, 2]: start and end logits.
    passage_start: int  # The index in the complete passage of the first of these tokens.
    null_score: float  # The sum of both logits of [CLS].


class Spans(NamedTuple):
    """Inclusive token indices, ranked by score or, if `expected_f1_spans` > 1, by expected F1."""

    first: np.ndarray
    last: np.ndarray
    probability: np.ndarray  # A softmax over all spans of the passage and the null answer.
    null_probability: float
    null_margin: float  # The null score minus the score of the best span.


def get_window_logits(windows: Windows, window: int, logits: np.ndarray) -> WindowLogits:
    """`logits` is aligned with `windows.tokens`."""
    start, end = logits[windows.starts[window]]
    passage = logits[windows.get_passage_slice(window)]
    return WindowLogits(passage, windows.passage_start[window], start + end)


def find_best_spans(
    windows: Iterable[WindowLogits], token_count: int, config: DecodeConfig, top_k: int
) -> Spans:
    """A span's score is start logit + end logit, maximized over the windows that contain it."""
    max_length = config.max_answer_tokens
    # [first token, length - 1]
    span_scores = np.full((token_count, max_length), -np.inf, np.float32)
    null_score = np.inf
    for window in windows:
        rows = span_scores[window.passage_start : window.passage_start + len(window.passage)]
        np.maximum(rows, _score_spans(window, max_length), out=rows)
        null_score = min(null_score, window.null_score)  # One window with an answer suffices.
    span_scores[:, : config.min_answer_tokens - 1] = -np.inf
    if config.length_penalty:
        lengths = np.arange(1, max_length + 1, dtype=np.float32)
        span_scores -= np.float32(config.length_penalty) * lengths
    scores = span_scores.ravel()
    best_indices = _find_top_indices(scores, max(top_k, config.expected_f1_spans))
    if not len(best_indices):
        return Spans(best_indices, best_indices, np.zeros(0), 0.0, np.inf)
    best_score = float(scores[best_indices[0]])
    shift = max(best_score, null_score)
    null_weight = np.exp(null_score - shift)
    normalizer = np.exp(scores - shift).sum(dtype=np.float64) + null_weight
    if config.expected_f1_spans > 1:
        candidates = best_indices[: config.expected_f1_spans]
        first, end_offset = np.divmod(candidates, max_length)
        expected_f1 = _compute_expected_f1(first, end_offset, scores[candidates])
        candidates[:] = candidates[np.argsort(-expected_f1, kind="stable")]
    first, end_offset = np.divmod(best_indices[:top_k], max_length)
    probability = np.exp(scores[best_indices[:top_k]] - shift) / normalizer
    null_probability, null_margin = float(null_weight / normalizer), float(null_score - best_score)
    return Spans(first, first + end_offset, probability, null_probability, null_margin)


def _find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of up to `count` finite scores, in decreasing order; ties in index order."""
    if not len(scores):
        return np.zeros(0, int)
    rank = max(len(scores) - count, 0)
    cutoff = scores.max() if count == 1 else np.partition(scores, rank)[rank]
    (indices,) = np.nonzero(scores >= max(cutoff, np.finfo(np.float32).min))
    return indices[np.argsort(-scores[indices], kind="stable")[:count]]


def fit_length_penalty(
    windows: Sequence[WindowLogits], label_lengths: np.ndarray, config: DecodeConfig
) -> float:
    """The penalty at which the expected log length of a span equals that of the labels.

    Unlike F1, this statistic is smooth in the penalty, so a few labels suffice to fit it.
    """
    min_length, max_length = config.min_answer_tokens, config.max_answer_tokens
    scores_by_length = np.array(
        [np.logaddexp.reduce(_score_spans(window, max_length)) for window in windows]
    )
    scores_by_length = scores_by_length[:, min_length - 1 :]
    lengths = np.arange(min_length, max_length + 1)
    is_usable = np.isfinite(scores_by_length[:, 0])
    if min_length == max_length or not is_usable.any():
        return config.length_penalty
    scores = scores_by_length[is_usable] - _CANDIDATE_PENALTIES[:, None, None] * lengths
    probabilities = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
    targets = np.log(np.clip(label_lengths[is_usable], min_length, max_length))
    errors = (probabilities @ np.log(lengths) - targets).mean(axis=1)
    return round(float(_CANDIDATE_PENALTIES[np.abs(errors).argmin()]), 2)


def _score_spans(window: WindowLogits, max_length: int) -> np.ndarray:
    """[first token, length - 1], with -inf for spans that extend past the window."""
    token_count = len(window.passage)
    end_logits = np.full(token_count + max_length, -np.inf, np.float32)
    end_logits[:token_count] = window.passage[:, 1]
    # Equivalent to `sliding_window_view`, whose argument checks cost more than the addition.
    band = np.ndarray(
        (token_count, max_length), end_logits.dtype, end_logits.data, strides=end_logits.strides * 2
    )
    return window.passage[:, :1] + band


def _compute_expected_f1(
    first: np.ndarray, end_offset: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    end, size = first + end_offset + 1, end_offset + 1
    overlap = np.maximum(np.minimum.outer(end, end) - np.maximum.outer(first, first), 0)
    return (2 * overlap / np.add.outer(size, size)) @ np.exp(scores - scores.max())
