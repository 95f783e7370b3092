"""The types that readers produce and models return."""

import dataclasses
import functools
import hashlib
import re

type Span = tuple[int, int]  # Zero-based code point offsets; the end is exclusive.

COPY_ID_INFIX = "-eda"
_COPY_ID_SUFFIX = re.compile(rf"({COPY_ID_INFIX}\d+(#\d+)?)+$")


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """A question about a passage.

    Attributes:
        context: The passage, unmodified.
        answers: The accepted answers, for scoring. Empty if the question is unanswerable.
        spans: The labels that were located in `context`. Training uses the first.
        labelled: False if the answer is unknown, as in a test split.
        original_passage_hash: For an EDA copy, `hash_passage` of the unedited passage.
    """

    id: str
    domain: str
    question: str
    context: str
    answers: tuple[str, ...] = ()
    spans: tuple[Span, ...] = ()
    labelled: bool = True
    original_passage_hash: str = ""

    @property
    def unanswerable(self) -> bool:
        return self.labelled and not self.answers

    @property
    def is_copy(self) -> bool:
        """Whether `augment` wrote it. Some exports keep a copy's id but not its hash."""
        return bool(self.original_passage_hash or _COPY_ID_SUFFIX.search(self.id))


@dataclasses.dataclass(frozen=True, slots=True)
class Answer:
    """A predicted answer: `context[start:end]`, or "" with offsets 0, and a score in [0, 1]."""

    answer: str
    start: int
    end: int
    score: float


def hash_text(text: str) -> str:
    """Returns 16 hexadecimal digits that are equal across processes and machines."""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


# Questions about one passage are usually consecutive.
hash_passage = functools.lru_cache(maxsize=1)(hash_text)


def get_original_id(example_id: str) -> str:
    """Returns `q7` for the id of an EDA copy, such as `q7-eda2`, and any other id unchanged."""
    return _COPY_ID_SUFFIX.sub("", example_id)
