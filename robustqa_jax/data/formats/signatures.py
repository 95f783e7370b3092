"""Recognises the files that this package writes, from their first bytes."""

import re
import zlib
from pathlib import Path

from robustqa_jax.data.example import get_original_id
from robustqa_jax.data.formats.containers import open_decompressed

CHECK_GENERATOR = "robustqa check"

_STRING = rb'"(?:[^"\\\n]|\\.)*+"'
_PREDICTIONS_HEAD = re.compile(
    rb'Id,Predicted\r?\n|\{"id": %b, "answer": %b, "start": \d+, "end": \d+, "score": '
    % (_STRING, _STRING)
)
_PREDICTION_LINE = re.compile(rb'  (?!"(?i:question|context)")%b: %b,?|\}' % (_STRING, _STRING))
_SQUAD_HEAD = re.compile(
    rb'\{"version": "v2\.0", "data": \[\n(\]\}|\{"title": (%b), "domain": \2, )' % _STRING
)
_QUESTION_ID = re.compile(rb'\{"id": (%b), "question": ' % _STRING)


def read_head(path: Path, size: int) -> bytes:
    """Returns up to `size` decompressed bytes, or a placeholder if `path` is unreadable."""
    try:
        with open_decompressed(path) as file:
            return file.read(size)
    except (OSError, EOFError, zlib.error):
        return b"\0"


def is_predictions(head: bytes) -> bool:
    if head.startswith(b"{\n"):  # `{id: answer}`. The last line may be truncated.
        lines = head.split(b"\n")[1:-1]
        return bool(lines) and all(map(_PREDICTION_LINE.fullmatch, lines))
    return bool(_PREDICTIONS_HEAD.match(head))


def is_eda_copies(head: bytes) -> bool:
    if not _SQUAD_HEAD.match(head):
        return False
    ids = (match[1][1:-1].decode(errors="replace") for match in _QUESTION_ID.finditer(head))
    return all(get_original_id(example_id) != example_id for example_id in ids)


def is_checked_data(head: bytes) -> bool:
    if head.startswith(b'{"version": "v2.0", "generator": "%b"' % CHECK_GENERATOR.encode()):
        return True
    return bool(_SQUAD_HEAD.match(head)) and not is_eda_copies(head)  # No generator field.


def is_report(head: bytes) -> bool:
    return b"RobustQA report</title>" in head[:4096]
