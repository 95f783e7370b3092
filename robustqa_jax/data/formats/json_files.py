"""Reads JSON documents and JSONL files."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from robustqa_jax.data.diagnostics import Location
from robustqa_jax.data.formats.tables import Record
from robustqa_jax.errors import UserError

MAX_JSON_CHARACTERS = 500_000_000  # Of a document or a line, which is parsed in memory.

_NON_WHITESPACE = re.compile(r"\S")


def read_json_records(text: IO[str], file_name: str, decoder: json.JSONDecoder) -> Iterator[Record]:
    """Yields each top-level value, or its items if it is a list."""
    for line_number, value in _read_values(text, file_name, decoder):
        if isinstance(value, list):
            for record_number, item in enumerate(value, 1):
                yield Location(file_name, f"record {record_number}"), item
        else:
            yield Location(file_name, f"line {line_number}"), value


def _read_values(
    text: IO[str], file_name: str, decoder: json.JSONDecoder
) -> Iterator[tuple[int, Any]]:
    """Yields the first line number and the value of each top-level value."""
    is_jsonl = False
    for line_number in itertools.count(1):
        chunk = text.readline(MAX_JSON_CHARACTERS + 1)
        if not chunk:
            return
        try:
            values = _decode_chunk(chunk.rstrip("\r\n"), line_number, file_name, decoder)
        except UserError:
            if is_jsonl or len(chunk) > MAX_JSON_CHARACTERS:
                raise
            # The first line is an incomplete value, so the file is a multi-line document.
            chunk += text.read(MAX_JSON_CHARACTERS)
            values = _decode_chunk(chunk, line_number, file_name, decoder)
        del chunk
        is_jsonl = is_jsonl or bool(values)
        yield from values


def _decode_chunk(
    chunk: str, line_number: int, file_name: str, decoder: json.JSONDecoder
) -> list[tuple[int, Any]]:
    if len(chunk) > MAX_JSON_CHARACTERS:
        raise UserError(
            f"{file_name} has a JSON value of over {MAX_JSON_CHARACTERS:,} characters; use JSONL."
        )
    chunk = chunk.lstrip("\ufeff")  # Concatenated files keep their byte order marks.
    values, start, end = [], 0, 0
    while next_token := _NON_WHITESPACE.search(chunk, end):
        line_number += chunk.count("\n", start, next_token.start())
        start = next_token.start()
        try:
            value, end = decoder.raw_decode(chunk, start)
        except json.JSONDecodeError as error:
            line_number += chunk.count("\n", start, error.pos)
            raise UserError(
                f"{file_name}, line {line_number}, column {error.colno}: "
                f"invalid JSON ({error.msg})."
            ) from error
        except ValueError as error:
            raise UserError(
                f"{file_name}, line {line_number}: a number has too many digits."
            ) from error
        values.append((line_number, value))
    return values
