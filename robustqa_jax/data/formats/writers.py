"""Writes text files atomically, and examples as SQuAD JSON."""

import contextlib
import gzip
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.values import NO_OFFSET
from robustqa_jax.errors import UserError
from robustqa_jax.files import write_atomically


def check_regular_file(path: Path) -> None:
    """Raises `UserError` if `path` exists and is not a regular file."""
    if path.exists() and not path.is_file():
        reason = "a directory" if path.is_dir() else "not a regular file"
        raise UserError(f"Can't write {path}: it is {reason}.")


@contextlib.contextmanager
def open_text_output(path: str | os.PathLike[str]) -> Iterator[IO[str]]:
    """Opens a UTF-8 file that replaces `path` on success. A `.gz` suffix enables gzip."""
    check_regular_file(Path(path))
    open_file: Any = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with (
            write_atomically(path) as temporary_path,
            open_file(temporary_path, "wt", encoding="utf-8", newline="") as file,
        ):
            yield file
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror or error}.") from error


def write_squad(
    examples: Iterable[Example], path: str | os.PathLike[str], generator: str = ""
) -> None:
    """Streams SQuAD 2.0 JSON that reads back to the same examples in the same order.

    Args:
        generator: The name of the command that writes the file, stored as a top-level field.
    """
    generator_field = f'"generator": {json.dumps(generator)}, ' if generator else ""
    with open_text_output(path) as file:
        file.write(f'{{"version": "v2.0", {generator_field}"data": [')
        groups = itertools.groupby(examples, key=lambda example: (example.domain, example.context))
        for index, ((domain, context), group) in enumerate(groups):
            paragraph = {
                "context": context,
                "qas": [_serialize_question(example) for example in group],
            }
            article = {"title": domain, "domain": domain, "paragraphs": [paragraph]}
            file.write((",\n" if index else "\n") + json.dumps(article, ensure_ascii=False))
        file.write("\n]}\n")


def _serialize_question(example: Example) -> dict[str, Any]:
    located_answers = [(example.context[start:end], start) for start, end in example.spans]
    span_texts = {text for text, _ in located_answers}
    unlocated_answers = [(text, NO_OFFSET) for text in example.answers if text not in span_texts]
    answers = [
        {"text": text, "answer_start": start}
        # An MRQA span may differ from every accepted answer; scoring it would change the result.
        | ({} if text in example.answers else {"accepted": False})
        for text, start in located_answers + unlocated_answers
    ]
    question = {
        "id": example.id,
        "question": example.question,
        "answers": answers,
        "is_impossible": example.unanswerable,
    }
    if example.original_passage_hash:
        question["original_passage_hash"] = example.original_passage_hash
    return question
