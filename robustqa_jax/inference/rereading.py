"""A second forward pass over an excerpt that joins the best spans of a multi-window passage.

Windows are encoded independently, so logits from different windows are poorly comparable. The
excerpt puts the competing spans into one window.
"""

from collections.abc import Callable, Mapping

import numpy as np

from robustqa_jax.data.windows import Windows
from robustqa_jax.inference.decoding import Spans

CANDIDATE_COUNT = 200  # Most candidates overlap, so few distinct regions remain.

_CONTEXT_TOKENS = 20  # Kept on each side of a candidate.


def reread_excerpts(
    windows: Windows,
    logits: np.ndarray,
    candidates: Mapping[int, Spans],
    max_tokens: int,
    compute_logits: Callable[[Windows], np.ndarray],
) -> np.ndarray:
    """Returns `logits` combined with those of the second pass.

    Args:
        candidates: The best spans of the first pass, by example index.
        max_tokens: The maximum number of passage tokens in an excerpt.
    """
    excerpts = {
        index: token_indices
        for index, spans in candidates.items()
        if len(token_indices := _select_excerpt(windows, index, spans, max_tokens))
    }
    if not excerpts:
        return logits
    excerpt_windows = _build_excerpt_windows(windows, excerpts)
    excerpt_logits, logits = compute_logits(excerpt_windows), logits.copy()
    for window, (index, token_indices) in enumerate(excerpts.items()):
        excerpt_positions, flat_indices = _locate_tokens(windows, index, token_indices)
        first_pass = np.full((len(token_indices), 2), -np.inf, np.float32)
        np.maximum.at(first_pass, excerpt_positions, logits[flat_indices])
        second_pass = excerpt_logits[excerpt_windows.get_passage_slice(window)]
        logits[flat_indices] += _compute_logit_update(first_pass, second_pass)[excerpt_positions]
    return logits


def _select_excerpt(windows: Windows, index: int, spans: Spans, max_tokens: int) -> np.ndarray:
    """The sorted passage token indices around as many of the best spans as fit."""
    window_indices = windows.get_window_range(index)
    starts, sizes = windows.passage_start[window_indices], windows.passage_size[window_indices]
    capacity = min(max_tokens, sizes[0])  # The first of several windows is full.
    margin = min(_CONTEXT_TOKENS, capacity // 4)
    is_available, is_selected = np.zeros((2, starts[-1] + sizes[-1]), bool)
    for start, size in zip(starts, sizes, strict=True):  # `max_windows` can leave gaps.
        is_available[start : start + size] = True
    for first, last in zip(spans.first.tolist(), spans.last.tolist(), strict=True):
        if is_selected[first : last + 1].all():
            continue
        region = slice(max(first - margin, 0), last + 1 + margin)
        capacity -= np.count_nonzero(is_available[region] & ~is_selected[region])
        if capacity < 0:
            break
        is_selected[region] = is_available[region]
    return np.flatnonzero(is_selected)


def _compute_logit_update(first_pass: np.ndarray, second_pass: np.ndarray) -> np.ndarray:
    """The update from `first` to the mean of both passes, at an unchanged total probability.

    The excerpt therefore keeps its weight relative to [CLS] and to the rest of the passage.
    """
    mean = (first_pass + second_pass) / 2
    return mean - first_pass + np.logaddexp.reduce(first_pass) - np.logaddexp.reduce(mean)


def _locate_tokens(
    windows: Windows, index: int, token_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each occurrence of the given passage tokens in the example's windows, returns its
    position in `token_indices` and its index in `windows.tokens`."""
    window_indices = np.array(windows.get_window_range(index))
    relative_indices = token_indices - windows.passage_start[window_indices, None]
    window, position = np.nonzero(
        (relative_indices >= 0) & (relative_indices < windows.passage_size[window_indices, None])
    )
    passage_starts = windows.starts[window_indices] + windows.passage_offset[window_indices]
    return position, passage_starts[window] + relative_indices[window, position]


def _build_excerpt_windows(windows: Windows, excerpts: Mapping[int, np.ndarray]) -> Windows:
    """Each example's first window, with its passage tokens replaced by the excerpt."""
    templates, sequences = np.array([windows.get_window_range(index)[0] for index in excerpts]), []
    for window, (index, token_indices) in zip(templates.tolist(), excerpts.items(), strict=True):
        excerpt_positions, flat_indices = _locate_tokens(windows, index, token_indices)
        excerpt = np.zeros(len(token_indices), windows.tokens.dtype)
        excerpt[excerpt_positions] = windows.tokens[flat_indices]
        outer, inner = windows.get_token_slice(window), windows.get_passage_slice(window)
        prefix = windows.tokens[outer.start : inner.start]
        sequences.append(np.concatenate([prefix, excerpt, windows.tokens[inner.stop : outer.stop]]))
    tokens = np.concatenate(sequences)
    return Windows(
        tokens,
        targets=np.zeros(len(tokens), np.int8),
        sizes=np.array([len(sequence) for sequence in sequences]),
        example_indices=windows.example_indices[templates],
        passage_offset=windows.passage_offset[templates],
        passage_start=np.zeros_like(templates),
        passage_size=np.array([len(token_indices) for token_indices in excerpts.values()]),
        trainable=np.zeros(len(templates), bool),
    )
