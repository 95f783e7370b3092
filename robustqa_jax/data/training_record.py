"""Hashes of the passages that a model was trained on, so that it is never scored on them."""

import base64
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from robustqa_jax.data.example import Example, hash_passage
from robustqa_jax.data.near_duplicates import MAX_SHINGLE_FREQUENCY, group_passages
from robustqa_jax.data.shingles import hash_words
from robustqa_jax.errors import UserError

FILE_NAME = "training_record.json"
FORMAT = 1
_SHINGLE_SIZE = 5
# A passage's sketch is the 12.5% of its shingles with the smallest hashes, and at least 12.
_SAMPLING_INTERVAL = 8
_MIN_SKETCH_SIZE = 12
_MIN_OVERLAP = 0.5  # The fraction of a passage's sketch that must be in the record.
_MIN_SHARED_SHINGLES = 6


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingRecord:
    """A set of hashes: of each passage's exact text, of its words, and of a sample of its shingles.

    These identify, in that order, an EDA copy, a passage that differs in case, punctuation or
    spacing, and an edited copy or an excerpt.
    """

    hashes: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> "TrainingRecord":
        if not examples:
            return cls()
        group_by_passage = dict(
            zip((example.context for example in examples), group_passages(examples), strict=True)
        )
        text_hashes, sketches = zip(*_sketch_passages(group_by_passage), strict=True)
        _, group_indices = np.unique(
            [hash(key) for key in group_by_passage.values()], return_inverse=True
        )
        hashes = np.concatenate(sketches)
        groups = np.repeat(group_indices, [len(sketch) for sketch in sketches])
        # Boilerplate is not recorded, because it would match every new passage that contains it.
        _, distinct_indices = np.unique(hashes + groups.astype(np.uint64), return_index=True)
        hashes, frequencies = np.unique(hashes[distinct_indices], return_counts=True)
        distinctive_hashes = hashes[frequencies <= MAX_SHINGLE_FREQUENCY]
        passage_hashes = np.array([*text_hashes, *set(map(_hash_origin, examples))], np.uint64)
        return cls(np.union1d(passage_hashes, distinctive_hashes))

    @classmethod
    def load(cls, model_directory: Path) -> "TrainingRecord":
        """Returns an empty record if the directory has none."""
        path = model_directory / FILE_NAME
        if not path.exists():
            return cls()
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise UserError(
                    f"{path} has format {content['format']}; this release reads format {FORMAT}."
                )
            return cls(np.frombuffer(base64.b64decode(content["hashes"], validate=True), "<u8"))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is corrupt: {error!r}.") from error

    def save(self, model_directory: Path) -> None:
        encoded = base64.b64encode(self.hashes.astype("<u8").tobytes()).decode()
        (model_directory / FILE_NAME).write_text(json.dumps({"format": FORMAT, "hashes": encoded}))

    def merge(self, other: "TrainingRecord") -> "TrainingRecord":
        return TrainingRecord(np.union1d(self.hashes, other.hashes))

    def mark_seen(self, examples: Sequence[Example]) -> np.ndarray:
        """Returns whether each example's passage, or a near-duplicate of it, is in the record."""
        if not len(self.hashes):
            return np.zeros(len(examples), bool)
        keys = group_passages(examples)
        group_by_passage = dict(zip((example.context for example in examples), keys, strict=True))
        seen_keys = {
            key
            for key, (text_hash, sketch) in zip(
                group_by_passage.values(), _sketch_passages(group_by_passage), strict=True
            )
            if self._count_hashes(text_hash)
            or self._count_hashes(sketch) >= max(_MIN_OVERLAP * len(sketch), _MIN_SHARED_SHINGLES)
        }
        origins = np.array(list(map(_hash_origin, examples)), np.uint64)
        seen_keys.update(itertools.compress(keys, np.isin(origins, self.hashes)))
        return np.array([key in seen_keys for key in keys], bool)

    def exclude_seen(self, examples: Sequence[Example]) -> list[Example]:
        """Returns the examples that the model may be scored on."""
        is_seen = self.mark_seen(examples)
        return [example for example, seen in zip(examples, is_seen, strict=True) if not seen]

    def _count_hashes(self, hashes: np.ndarray) -> int:
        return int(
            np.sum(self.hashes.take(self.hashes.searchsorted(hashes), mode="clip") == hashes)
        )


def _hash_origin(example: Example) -> int:
    """Returns a hash that a passage shares with its EDA copies."""
    return int(example.original_passage_hash or hash_passage(example.context), 16)


def _sketch_passages(passages: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each passage's hash and its sketch."""
    for words in hash_words(passages):
        hashes, text_indices = words.hash_shingles(_SHINGLE_SIZE)
        starts = np.searchsorted(text_indices, np.arange(1, len(words.word_counts)))
        for text_hash, shingles in zip(words.hash_texts(), np.split(hashes, starts), strict=True):
            size = max(len(shingles) // _SAMPLING_INTERVAL, _MIN_SKETCH_SIZE)
            yield text_hash, np.sort(shingles)[:size].copy()
