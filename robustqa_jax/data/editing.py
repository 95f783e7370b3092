"""Text with protected spans: finds the editable words, and applies edits that shift the spans."""

import bisect
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from robustqa_jax.data.example import Span

# A fixed list, so that swap and delete need no download and are reproducible across machines.
_FUNCTION_WORDS = """
    a an the this that these those some any each every all both either neither other another such
    i me my mine we us our ours you your yours he him his she her hers it its they them their theirs
    myself ourselves yourself yourselves himself herself itself themselves
    who whom whose what which when where why how many much more most few less
    am is are was were be been being do does did have has had
    can cannot could may might must shall should will would no not nor never
    and or but if as so than then because while although unless whether
    about above after against among at before below between by down during for from in into of off
    on onto out over per since through to under until up upon with within without
    again also here there just only too very
"""
_NUMBER_WORDS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    hundred thousand million billion
"""
STOP_WORDS = frozenset((_FUNCTION_WORDS + _NUMBER_WORDS).split())
_PUNCTUATION = "\"'“”‘’«»().,;:!?¿¡…"


class Segment(NamedTuple):
    """A character range and its text. In an edit, `text` is the replacement."""

    start: int
    end: int
    text: str


def _is_content_word(word: str) -> bool:
    subwords = re.split("[-'’]", word.lower())
    # The first part classifies "it's" and "twenty-one"; a final "t" is a negation, as in "don't".
    return all(map(str.isalpha, subwords)) and subwords[0] not in STOP_WORDS and subwords[-1] != "t"


@dataclasses.dataclass(frozen=True)
class ProtectedText:
    """A text whose `spans` must not be edited."""

    text: str
    spans: tuple[Span, ...] = ()

    @functools.cached_property
    def _protected_mask(self) -> bytearray:
        mask = bytearray(len(self.text))
        for start, end in self.spans:
            mask[start:end] = b"\1" * (end - start)
        return mask

    def is_editable(self, start: int, end: int) -> bool:
        return 1 not in self._protected_mask[start:end]

    @functools.cached_property
    def tokens(self) -> list[Segment]:
        """The whitespace-separated tokens."""
        return [Segment(*match.span(), match[0]) for match in re.finditer(r"\S+", self.text)]

    @functools.cached_property
    def editable_words(self) -> list[Segment]:
        """The words that may be edited, without the punctuation around them."""
        words = []
        for token in self.tokens:
            word = token.text.strip(_PUNCTUATION)
            start = token.start + token.text.index(word)
            if _is_content_word(word) and self.is_editable(start, start + len(word)):
                words.append(Segment(start, start + len(word), word))
        return words

    @functools.cached_property
    def insertion_offsets(self) -> list[int]:
        """The offsets at which an inserted word splits neither a word nor a span."""
        starts = (token.start for token in self.tokens)
        return [start for start in starts if start == 0 or self.is_editable(start - 1, start)]

    def apply_edits(self, edits: Iterable[Segment]) -> "ProtectedText":
        """Applies edits that overlap neither one another nor a span, and shifts the spans."""
        fragments, ends, shifts = [], [0], [0]
        for start, end, text in sorted(edits):
            fragments += [self.text[ends[-1] : start], text]
            ends.append(end)
            shifts.append(shifts[-1] + len(text) - (end - start))
        deltas = (shifts[bisect.bisect_right(ends, start) - 1] for start, _ in self.spans)
        spans = tuple(
            (start + delta, end + delta)
            for (start, end), delta in zip(self.spans, deltas, strict=True)
        )
        return ProtectedText("".join(fragments) + self.text[ends[-1] :], spans)

    def normalize(self) -> "ProtectedText":
        """Converts to lower case and removes punctuation, except in spans and inside numbers."""

        def classify_character(index: int) -> tuple[int, bool]:
            return self._protected_mask[index], unicodedata.category(self.text[index])[0] == "P"

        edits, end = [], 0
        for (is_protected, is_punctuation), run in itertools.groupby(
            range(len(self.text)), classify_character
        ):
            start, end = end, end + len(list(run))
            previous_character = self.text[start - 1 : start]
            next_character = self.text[end : end + 1]
            is_inside_number = previous_character.isdigit() and next_character.isdigit()
            if is_protected or (is_punctuation and is_inside_number):
                continue
            # Punctuation between two words becomes a space, so that the words stay separate.
            separator = " " if previous_character.strip() and next_character.strip() else ""
            text = separator if is_punctuation else self.text[start:end].lower()
            edits.append(Segment(start, end, text))
        result = self.apply_edits(edits)
        return result if result.tokens else self
