"""Easy data augmentation (EDA): edited copies of examples, with their label spans shifted."""

import collections
import dataclasses
import itertools
import logging
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from robustqa_jax.data import wordnet
from robustqa_jax.data.editing import ProtectedText, Segment
from robustqa_jax.data.example import COPY_ID_INFIX, Example, hash_passage
from robustqa_jax.errors import UserError

logger = logging.getLogger(__name__)

OPERATIONS = ("synonym", "insert", "swap", "delete")
TARGETS = ("context", "question", "both")
MAX_COPIES = 1000

type Thesaurus = Callable[[str], Sequence[str]]  # Maps a lower-case word to its synonyms.


def parse_operations(text: str) -> tuple[str, ...]:
    """Parses "mixed", one operation, or several as in "synonym+delete"."""
    names = re.split(r"\s*[+,]\s*", text.strip().lower())
    return OPERATIONS if names == ["mixed"] else _validate_operations(names)


def _validate_operations(names: Sequence[str]) -> tuple[str, ...]:
    for name in names or [""]:
        if name not in OPERATIONS:
            raise UserError(
                f"Unknown EDA operation {name!r}. Use mixed, or any of {', '.join(OPERATIONS)} "
                "joined by +."
            )
    return tuple(name for name in OPERATIONS if name in names)


def check_settings(alpha: float, copies: int, target: str) -> None:
    """Raises `UserError` for invalid arguments of `augment`."""
    if not 0 <= alpha <= 1:
        raise UserError(f"EDA's alpha must be from 0 to 1, not {alpha}.")
    if not 0 <= copies <= MAX_COPIES:
        raise UserError(f"EDA's copies must be from 0 to {MAX_COPIES}, not {copies}.")
    if target not in TARGETS:
        raise UserError(f"EDA's target must be one of {', '.join(TARGETS)}, not {target!r}.")


def require_wordnet(operations: Iterable[str]) -> None:
    """Loads WordNet if these operations need it, so that a run fails before training."""
    if {"synonym", "insert"}.intersection(operations):
        wordnet.load_wordnet()


@dataclasses.dataclass(frozen=True)
class _Editor:
    """The four operations. Each yields the edits of a text, or none if it is not applicable."""

    alpha: float
    thesaurus: Thesaurus
    rng: random.Random

    def edit_text(self, text: ProtectedText, operations: Sequence[str]) -> ProtectedText:
        """Applies one operation, drawn from those that can change the text."""
        methods = {
            "synonym": self.replace_words,
            "insert": self.insert_words,
            "swap": self.swap_words,
            "delete": self.delete_words,
        }
        for operation in self.rng.sample(operations, len(operations)):
            if edits := list(methods[operation](text)):
                return text.apply_edits(edits)
        return text

    def replace_words(self, text: ProtectedText) -> Iterator[Segment]:
        for word, synonym in self._draw_synonyms(text):
            yield word._replace(text=synonym.capitalize() if word.text[0].isupper() else synonym)

    def insert_words(self, text: ProtectedText) -> Iterator[Segment]:
        for _, synonym in self._draw_synonyms(text) if text.insertion_offsets else ():
            offset = self.rng.choice(text.insertion_offsets)
            yield Segment(offset, offset, synonym + " ")

    def swap_words(self, text: ProtectedText) -> Iterator[Segment]:
        for first, second in itertools.islice(
            self._draw_pairs(text), self._count_edits(len(text.tokens))
        ):
            yield first._replace(text=second.text)
            yield second._replace(text=first.text)

    def delete_words(self, text: ProtectedText) -> Iterator[Segment]:
        # At least one token remains.
        deletion_count = min(self._count_edits(len(text.editable_words)), len(text.tokens[1:]))
        previous_end = 0
        for start, end, _ in sorted(self.rng.sample(text.editable_words, deletion_count)):
            # Deletes one adjacent space, but never a line break.
            if text.text.startswith(" ", end) and text.is_editable(end, end + 1):
                end += 1
            elif text.text.endswith(" ", previous_end, start) and text.is_editable(
                start - 1, start
            ):
                start -= 1
            previous_end = end
            yield Segment(start, end, "")

    def _count_edits(self, word_count: int) -> int:
        """Returns `alpha * word_count`, rounded, and at least 1 unless the product is 0."""
        return max(round(self.alpha * word_count), 1) if self.alpha and word_count else 0

    def _shuffle_words(self, text: ProtectedText) -> list[Segment]:
        return self.rng.sample(text.editable_words, len(text.editable_words))

    def _draw_synonyms(self, text: ProtectedText) -> Iterator[tuple[Segment, str]]:
        entries = ((word, self.thesaurus(word.text.lower())) for word in self._shuffle_words(text))
        sampled_pairs = (
            (word, self.rng.choice(synonyms)) for word, synonyms in entries if synonyms
        )
        return itertools.islice(sampled_pairs, self._count_edits(len(text.tokens)))

    def _draw_pairs(self, text: ProtectedText) -> Iterator[tuple[Segment, Segment]]:
        """Yields pairs of different words, because swapping equal ones has no effect."""
        unpaired_words: list[Segment] = []
        for word in self._shuffle_words(text):
            if unpaired_words and unpaired_words[-1].text.lower() != word.text.lower():
                yield unpaired_words.pop(), word
            else:
                unpaired_words.append(word)


def augment(
    examples: Sequence[Example],
    *,
    operations: Sequence[str] = OPERATIONS,
    alpha: float = 0.1,
    copies: int = 1,
    target: str = "context",
    normalize: bool = False,
    seed: int = 0,
    thesaurus: Thesaurus | None = None,
) -> list[Example]:
    """Returns edited copies of each example, with new ids and without the originals.

    Args:
        operations: Each edited text gets one of these, drawn from those that can change it.
        alpha: The fraction of words to edit.
        target: What to edit: "context", "question" or "both".
        normalize: Also lower-case the target and strip its punctuation, outside the answers.
        thesaurus: Replaces WordNet.
    """
    operations = _validate_operations(operations)
    check_settings(alpha, copies, target)
    if thesaurus is None:
        require_wordnet(operations)
    fields = ("context", "question") if target == "both" else (target,)
    allocate_id = _create_id_allocator(examples)

    results, unchanged_count = [], 0
    for example in examples:
        # Seeded per question, so that its copies don't depend on the other examples.
        rng = random.Random(ascii((seed, example.id, example.question)))
        editor = _Editor(alpha, thesaurus or wordnet.get_synonyms, rng)
        texts = {
            "context": ProtectedText(example.context, example.spans),
            "question": ProtectedText(example.question),
        }
        if normalize:
            texts |= {field: texts[field].normalize() for field in fields}
        passage_hash = example.original_passage_hash or hash_passage(example.context)
        for _ in range(copies):
            edited_texts = texts | {
                field: editor.edit_text(texts[field], operations) for field in fields
            }
            unchanged_count += edited_texts == texts
            results.append(
                dataclasses.replace(
                    example,
                    id=allocate_id(example.id),
                    question=edited_texts["question"].text.strip(),
                    context=edited_texts["context"].text,
                    spans=edited_texts["context"].spans,
                    original_passage_hash=passage_hash,
                )
            )
    if unchanged_count and alpha:
        logger.warning("%d of %d EDA copies had no word to edit", unchanged_count, len(results))
    return results


def _create_id_allocator(examples: Sequence[Example]) -> Callable[[str], str]:
    """Returns a function that numbers the copies of an id, skipping the ids in `examples`."""
    existing_ids = {example.id for example in examples}
    numbers: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))

    def allocate_id(original_id: str) -> str:
        candidates = (f"{original_id}{COPY_ID_INFIX}{number}" for number in numbers[original_id])
        return next(candidate for candidate in candidates if candidate not in existing_ids)

    return allocate_id
