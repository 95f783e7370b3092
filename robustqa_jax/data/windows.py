"""Splits examples into overlapping windows of tokens, with their training targets."""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from robustqa_jax.data.example import Example, Span
from robustqa_jax.data.ranking import rank_by_bm25
from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.defaults import make_config

START, END = 1, 2  # The bits of `Windows.targets`.

_BLOCK_CHARACTERS = 2_000_000
_DEFAULTS = make_config().windows


@dataclasses.dataclass(frozen=True)
class WindowConfig:
    """The `windows` section of a config."""

    length: int = _DEFAULTS.length
    overlap: int = _DEFAULTS.overlap
    question_tokens: int = _DEFAULTS.question_tokens
    max_without_answer: int = _DEFAULTS.max_without_answer
    all_occurrences: bool = _DEFAULTS.all_occurrences
    negative_sampling: str = _DEFAULTS.negative_sampling


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """Windows concatenated in flat arrays, sorted by example and then by passage position.

    `tokens` and `targets` have one element per token, and the other arrays one per window.

    Attributes:
        targets: START and END on the answer's tokens, or both on [CLS] if the window lacks it.
        passage_offset: The index, in the window, of its first passage token.
        passage_start: The index of that token in the complete passage.
        passage_size: The number of passage tokens in the window.
    """

    tokens: np.ndarray
    targets: np.ndarray
    sizes: np.ndarray
    example_indices: np.ndarray
    passage_offset: np.ndarray
    passage_start: np.ndarray
    passage_size: np.ndarray
    trainable: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The index in `tokens` of each window's first token."""
        return np.cumsum(self.sizes) - self.sizes

    @functools.cached_property
    def input_hash(self) -> str:
        """A hash of the model's inputs, which excludes the labels."""
        inputs = self.tokens, self.sizes, self.passage_offset
        return "-".join(
            hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in inputs
        )

    def get_window_range(self, example_index: int) -> range:
        return range(*self.example_indices.searchsorted((example_index, example_index + 1)))

    def get_token_slice(self, window: int) -> slice:
        return slice(self.starts[window], self.starts[window] + self.sizes[window])

    def get_passage_slice(self, window: int) -> slice:
        start = self.starts[window] + self.passage_offset[window]
        return slice(start, start + self.passage_size[window])

    def get_token_mask(self, indices: np.ndarray) -> np.ndarray:
        """For each token, whether its window is among `indices`."""
        return np.repeat(np.isin(np.arange(len(self)), indices), self.sizes)

    def select(self, indices: np.ndarray) -> Self:
        """The windows at the sorted `indices`."""
        mask = self.get_token_mask(indices)
        arrays = {
            name: array[mask if name in ("tokens", "targets") else indices]
            for name, array in self.to_dict().items()
        }
        return type(self)(**arrays)

    def to_dict(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def concatenate_windows(window_sets: Sequence[Windows], example_counts: Sequence[int]) -> Windows:
    """Joins the windows of consecutive lists of examples, whose lengths are `example_counts`."""
    offsets = itertools.accumulate(example_counts, initial=0)
    shifted_arrays = [
        window_set.to_dict() | {"example_indices": window_set.example_indices + offset}
        for window_set, offset in zip(window_sets, offsets, strict=False)
    ]
    return Windows(
        **{
            name: np.concatenate([arrays[name] for arrays in shifted_arrays])
            for name in shifted_arrays[0]
        }
    )


def iterate_blocks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Groups a stream of examples into lists of bounded text size."""
    block: list[Example] = []
    character_count = 0
    for example in examples:
        block.append(example)
        character_count += len(example.context) + 200
        if character_count >= _BLOCK_CHARACTERS:
            yield block
            block, character_count = [], 0
    if block:
        yield block


def make_training_windows(
    examples: Sequence[Example], tokenizer: Tokenizer, config: WindowConfig
) -> Windows:
    """`make_windows` block by block, without the character offsets that only decoding needs."""
    blocks = list(iterate_blocks(examples))
    block_windows = [make_windows(block, tokenizer, config)[0] for block in blocks]
    return concatenate_windows(block_windows, [len(block) for block in blocks])


def make_windows(
    examples: Sequence[Example], tokenizer: Tokenizer, config: WindowConfig
) -> tuple[Windows, list[np.ndarray]]:
    """Returns the windows, and per example the character offsets of its passage: [tokens, 2].

    An example whose passage has no tokens gets no window.
    """
    contexts = list(dict.fromkeys(example.context for example in examples))
    passages = {
        context: (np.array(encoding.ids, np.int32), _get_offsets(encoding))
        for context, encoding in zip(contexts, tokenizer.encode(contexts), strict=True)
    }
    questions = tokenizer.encode([example.question.strip() for example in examples])
    suffix = np.array(tokenizer.closing, np.int32)
    tokens, targets, rows = [np.zeros(0, np.int32)], [np.zeros(0, np.int8)], []
    for index, (example, encoding) in enumerate(zip(examples, questions, strict=True)):
        passage, offsets = passages[example.context]
        if not len(passage):
            continue
        question = encoding.ids[: config.question_tokens]
        prefix = np.array(tokenizer.opening + question + tokenizer.middle, np.int32)
        capacity = config.length - len(prefix) - len(suffix)
        starts = range(0, max(len(passage) - config.overlap, 1), capacity - config.overlap)
        segments = [passage[start : start + capacity] for start in starts]
        labels = _find_label_tokens(example, offsets, config.all_occurrences)
        window_labels = [
            [
                (first - window_start, last - window_start)
                for first, last in labels
                if window_start <= first and last < window_start + capacity
            ]
            for window_start in starts
        ]
        trainable = _select_trainable(example, question, segments, window_labels, config)
        for window, (start, segment) in enumerate(zip(starts, segments, strict=True)):
            target = np.zeros(len(prefix) + len(segment) + len(suffix), np.int8)
            target[0] = 0 if window_labels[window] else START | END
            for first, last in window_labels[window]:
                target[len(prefix) + first] |= START
                target[len(prefix) + last] |= END
            tokens += [prefix, segment, suffix]
            targets.append(target)
            rows.append((len(target), index, len(prefix), start, len(segment), window in trainable))
    *columns, flags = np.array(rows, np.int64).reshape(-1, 6).T
    windows = Windows(np.concatenate(tokens), np.concatenate(targets), *columns, flags > 0)  # type: ignore[call-arg]
    return windows, [passages[example.context][1] for example in examples]


def _get_offsets(encoding: Any) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)


def _find_label_tokens(example: Example, offsets: np.ndarray, all_occurrences: bool) -> list[Span]:
    """The first and last token of each occurrence that counts as the answer."""
    spans = list(example.spans[:1])
    if spans and all_occurrences:
        text = re.escape(example.context[slice(*spans[0])].strip())
        matches = re.finditer(rf"(?<!\w){text}(?!\w)", example.context, re.IGNORECASE)
        spans += [match.span() for match in matches]
    labels = (find_token_span(offsets, start, end) for start, end in spans)
    return [(int(first), int(last)) for first, last in labels if first <= last]


def find_token_span(offsets: np.ndarray, start: Any, end: Any) -> tuple[Any, Any]:
    """The first and last token that overlap a character span. `start` and `end` may be arrays."""
    return offsets[:, 1].searchsorted(start, "right"), offsets[:, 0].searchsorted(end) - 1


def _select_trainable(
    example: Example,
    question: list[int],
    segments: list[np.ndarray],
    window_labels: list[list[Span]],
    config: WindowConfig,
) -> set[int]:
    """The windows that contain the answer, and up to `max_without_answer` of the others.

    If no window contains an existing answer, none is trainable: [CLS] targets in all of them
    would label the question as unanswerable.
    """
    positives = {window for window, labels in enumerate(window_labels) if labels}
    if not positives and not example.unanswerable:
        return positives
    negatives = [window for window in range(len(segments)) if window not in positives]
    count = min(len(negatives), max(config.max_without_answer, example.unanswerable))
    if config.negative_sampling == "ranked" and count < len(negatives):
        ranking = rank_by_bm25(np.array(question, np.int32), segments).tolist()
        return positives.union([window for window in ranking if window not in positives][:count])
    return positives | {
        negatives[(2 * index + 1) * len(negatives) // (2 * count)] for index in range(count)
    }


def rank_windows(windows: Windows, example_index: int) -> np.ndarray:
    """The window indices of one example, in decreasing order of relevance to its question."""
    indices = windows.get_window_range(example_index)
    # The special tokens around the question occur in no passage, so they add no score.
    prefix = windows.tokens[
        windows.starts[indices[0]] : windows.get_passage_slice(indices[0]).start
    ]
    segments = [windows.tokens[windows.get_passage_slice(window)] for window in indices]
    return indices.start + rank_by_bm25(prefix, segments)
