"""Hashes of words and word n-grams (shingles) that ignore case, accents, punctuation and spacing.

The hashes are equal on every machine. Saved models store them, so a change to them needs a new
`training_record.FORMAT`.
"""

import codecs
import dataclasses
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_BATCH_BYTES = 1 << 18  # The arrays of one batch fit in the CPU's cache.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BYTE_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_BYTE_TABLE = bytes(
    byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256)
).lower()


class _CharacterTable(dict[int, str]):
    """A `str.translate` table for non-ASCII characters, filled on demand."""

    def __missing__(self, code_point: int) -> str:
        decomposed = unicodedata.normalize("NFKD", chr(code_point)).casefold()
        text = "".join(
            " " if unicodedata.category(char)[0] in "PZC" else char
            for char in decomposed
            if not unicodedata.combining(char)
        )
        # Chinese and Japanese have no spaces, so each wide character counts as a word.
        is_wide = unicodedata.east_asian_width(chr(code_point)) == "W"
        self[code_point] = f" {text} " if is_wide else text
        return self[code_point]


_CHARACTER_TABLE = _CharacterTable()


def _normalize_non_ascii(error: UnicodeError) -> tuple[bytes, int]:
    """A codec error handler, so that Python code runs only on the non-ASCII parts of a text."""
    assert isinstance(error, UnicodeEncodeError)
    return error.object[error.start : error.end].translate(_CHARACTER_TABLE).encode(), error.end


codecs.register_error(__name__, _normalize_non_ascii)


@dataclasses.dataclass(frozen=True)
class HashedWords:
    """The words of a batch of texts, concatenated."""

    hashes: np.ndarray  # uint64 [word]
    is_number: np.ndarray  # bool [word]: whether the word starts or ends with a digit.
    word_counts: np.ndarray  # int [text]

    def hash_texts(self) -> np.ndarray:
        """Returns a hash of each text's word sequence."""
        starts = np.cumsum(self.word_counts) - self.word_counts
        positions = np.arange(len(self.hashes)) - np.repeat(starts, self.word_counts)
        return self._sum_by_text(_mix_bits(self.hashes + positions.view(np.uint64)))

    def hash_invariant_words(self) -> np.ndarray:
        """Returns a hash of each text's multiset of numbers and common function words."""
        is_invariant = self.is_number | np.isin(self.hashes, _FUNCTION_WORD_HASHES)
        return self._sum_by_text(self.hashes * is_invariant)

    def hash_shingles(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hash and the text index of every run of `size` words."""
        count = max(len(self.hashes) - size + 1, 0)
        hashes = self.hashes[:count]
        for offset in range(1, size):
            hashes = hashes * _MULTIPLIER + self.hashes[offset : offset + count]
        text_indices = np.repeat(np.arange(len(self.word_counts)), self.word_counts)
        is_inside = text_indices[:count] == text_indices[size - 1 :]
        return hashes[is_inside], text_indices[:count][is_inside]

    def _sum_by_text(self, values: np.ndarray) -> np.ndarray:
        totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(values)])
        ends = np.cumsum(self.word_counts)
        return totals[ends] - totals[ends - self.word_counts]


def hash_words(texts: Iterable[str]) -> Iterator[HashedWords]:
    """Yields the words of `texts`, in batches of consecutive texts."""
    batch: list[bytes] = []
    byte_count = 0
    for text in texts:
        batch.append(normalize_text(text))
        byte_count += len(batch[-1])
        if byte_count >= _BATCH_BYTES:
            yield _hash_batch(batch)
            batch, byte_count = [], 0
    if batch:
        yield _hash_batch(batch)


def normalize_text(text: str) -> bytes:
    """Returns lower-case UTF-8 without accents, in which spaces replace punctuation."""
    return text.encode("ascii", errors=__name__).translate(_BYTE_TABLE)


def _hash_batch(texts: Sequence[bytes]) -> HashedWords:
    """Hashes each word's length with its first and last 8 bytes, which needs no loop over words."""
    buffer = b" ".join([b"", *texts, b" " * 8])
    data = np.frombuffer(buffer, np.uint8)
    is_space = data == ord(" ")
    boundaries = np.flatnonzero(is_space[:-1] != is_space[1:]) + 1
    starts, ends = boundaries[::2], boundaries[1::2]
    lengths = ends - starts
    next_bytes = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
    hashes = next_bytes[starts] & _BYTE_MASKS[np.minimum(lengths, 8)]
    long_words = np.flatnonzero(lengths > 8)
    hashes[long_words] += _mix_bits(
        next_bytes[ends[long_words] - 8] + lengths[long_words].view(np.uint64)
    )
    text_ends = np.cumsum([len(text) + 1 for text in texts])
    return HashedWords(
        hashes=_mix_bits(hashes),
        is_number=np.minimum(data[starts], data[ends - 1]) <= ord("9"),
        word_counts=np.diff(np.searchsorted(starts, text_ends), prepend=0),
    )


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """A multiply-xorshift bijection that makes every output bit depend on every input bit."""
    for _ in range(2):
        values = (values ^ (values >> 32)) * _MULTIPLIER
    return values ^ (values >> 32)


# EDA never edits these words, and its synonyms rarely contain them.
_FUNCTION_WORD_HASHES = _hash_batch([b"the a and of to is was that for with"]).hashes
