"""Converts the raw questions of any file or record format to `Example`s."""

import functools
import os
import re
import string
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, Location, UniqueIds
from robustqa_jax.data.example import Example, Span, hash_passage, hash_text
from robustqa_jax.data.formats import offsets, tables
from robustqa_jax.data.formats.blank_answers import check_blank_answers, detect_unfinished_tables
from robustqa_jax.data.formats.columns import LABEL_FIELDS, Columns
from robustqa_jax.data.formats.containers import get_stem, read_records
from robustqa_jax.data.formats.record_formats import AnswerStatus, RawQuestion, parse_records
from robustqa_jax.data.formats.tables import MAX_CELL_CHARACTERS
from robustqa_jax.data.formats.values import NO_OFFSET
from robustqa_jax.errors import UserError

MAX_ANSWER_CHARACTERS = 100_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)


def read_examples(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    diagnostics: Diagnostics | None = None,
    domain: str | None = None,
    ids: UniqueIds | None = None,
    blank_answers: str = "",
    labels_optional: bool = False,
    columns_optional: bool = False,
) -> Iterator[Example]:
    """Streams the examples of a file in any format that docs/data.md lists.

    Args:
        columns: Column names by field, for those that differ from the defaults.
        diagnostics: Collects the repairs and the selected columns.
        domain: The domain of questions without a `domain` field; by default the file's stem.
        ids: Shared between files whose ids must be unique.
        blank_answers: The meaning of a blank answer cell: "unanswerable" or "unlabelled". With "",
            it is unanswerable if the file has any label.
        labels_optional: Whether the file may lack the label columns that `columns` names, and is
            unlabelled if it has no label, whatever `blank_answers` is.
        columns_optional: Whether a column that `columns` names and the file lacks is read by its
            default names.
    """
    check_blank_answers(blank_answers)
    file, diagnostics = Path(path), diagnostics or Diagnostics()
    selector = Columns(
        dict(columns or {}),
        optional_overrides=LABEL_FIELDS if labels_optional else (),
        use_fallback=columns_optional,
    )

    # These two extra passes run only when a row needs them, and stream the file.
    @functools.cache
    def has_omitted_passages() -> bool:
        return tables.has_omitted_passages(read_records(file, selector, Diagnostics()), selector)

    @functools.cache
    def has_labels() -> bool:
        if blank_answers == "unanswerable" and not labels_optional:
            return True
        return any(question.is_labelled for question in read_questions(Diagnostics()))

    def read_questions(pass_diagnostics: Diagnostics) -> Iterator[RawQuestion]:
        records = read_records(file, selector, pass_diagnostics)
        records = tables.fill_omitted_passages(
            records, selector, has_omitted_passages, pass_diagnostics
        )
        return _validate_questions(parse_records(records, selector), pass_diagnostics)

    questions = read_questions(diagnostics)
    if not blank_answers:
        questions = detect_unfinished_tables(questions, diagnostics)
    example = None
    for example in _build_examples(
        questions, domain or get_stem(file), has_labels, diagnostics, ids, blank_answers
    ):
        yield example
    if example is None:
        raise UserError(f"{file} contains no questions.")
    if unmatched_columns := selector.find_unmatched_overrides():
        raise UserError(f"{file} has no field {unmatched_columns[0]!r} (from --columns).")


def convert_records_to_examples(
    records: Iterable[Mapping[str, Any]], domain: str, diagnostics: Diagnostics | None = None
) -> Iterator[Example]:
    """Reads mappings as if they were the lines of a JSONL file."""
    diagnostics = diagnostics or Diagnostics()
    located_records = (
        (Location(domain, f"record {number}"), record) for number, record in enumerate(records, 1)
    )
    questions = list(_validate_questions(parse_records(located_records, Columns()), diagnostics))
    has_labels = any(question.is_labelled for question in questions)
    return _build_examples(questions, domain, lambda: has_labels, diagnostics)


def _validate_questions(
    questions: Iterable[RawQuestion], diagnostics: Diagnostics
) -> Iterator[RawQuestion]:
    """Enforces the size limits, and skips rows with neither a question nor a passage."""
    for raw_question in questions:
        if max(len(raw_question.context), len(raw_question.question)) > MAX_CELL_CHARACTERS:
            raise UserError(
                f"{raw_question.location}: a text has over {MAX_CELL_CHARACTERS:,} characters."
            )
        if any(len(label.text) > MAX_ANSWER_CHARACTERS for label in raw_question.labels):
            raise UserError(
                f"{raw_question.location}: an answer has over {MAX_ANSWER_CHARACTERS:,} characters."
            )
        if raw_question.question or raw_question.context:
            yield raw_question
        else:
            diagnostics.add(DiagnosticKind.SKIPPED, raw_question.location)


def _build_examples(
    questions: Iterable[RawQuestion],
    default_domain: str,
    has_labels: Callable[[], bool],
    diagnostics: Diagnostics,
    ids: UniqueIds | None = None,
    blank_answers: str = "",
) -> Iterator[Example]:
    ids = ids or UniqueIds(diagnostics)
    for raw_question in questions:
        diagnostics.columns[raw_question.location.table].update(raw_question.columns)
        context = _clean_passage(raw_question.context)
        question = _replace_surrogates(raw_question.question).strip()
        if context != raw_question.context or question != raw_question.question.strip():
            _add_diagnostic(diagnostics, DiagnosticKind.REPLACED, raw_question)
        if not question or not context or context.isspace():
            _add_diagnostic(diagnostics, DiagnosticKind.EMPTY, raw_question)
        if raw_question.status is AnswerStatus.ANSWERED:
            answers, spans = _align_labels(raw_question, context, diagnostics)
            labelled = True
        else:
            answers, spans = (), ()
            labelled = _is_unanswerable(raw_question, blank_answers, has_labels, diagnostics)
        given_id = _replace_surrogates(raw_question.id)
        example_id = ids.allocate_id(given_id or hash_text(hash_passage(context) + question))
        domain = sys.intern(_replace_surrogates(raw_question.domain or default_domain))
        yield Example(
            example_id,
            domain,
            question,
            context,
            answers,
            spans,
            labelled,
            raw_question.original_passage_hash,
        )


def _add_diagnostic(
    diagnostics: Diagnostics, kind: DiagnosticKind, raw_question: RawQuestion
) -> None:
    location = raw_question.location
    diagnostics.add(kind, f"{raw_question.id} at {location}" if raw_question.id else location)


def _is_unanswerable(
    raw_question: RawQuestion,
    blank_answers: str,
    has_labels: Callable[[], bool],
    diagnostics: Diagnostics,
) -> bool:
    """Returns whether a question without an answer is unanswerable, and not unlabelled."""
    if raw_question.labels:
        _add_diagnostic(diagnostics, DiagnosticKind.OVERRIDDEN, raw_question)
    if raw_question.status in (AnswerStatus.UNANSWERABLE, AnswerStatus.UNLABELLED):
        return raw_question.is_labelled
    if raw_question.status is AnswerStatus.MARKER_CELL:
        _add_diagnostic(diagnostics, DiagnosticKind.MARKER, raw_question)
    is_cell = raw_question.status is not AnswerStatus.EMPTY_LIST
    if (is_cell and blank_answers == "unlabelled") or not has_labels():
        return False
    _add_diagnostic(diagnostics, DiagnosticKind.BLANK, raw_question)
    return True


def _align_labels(
    raw_question: RawQuestion, context: str, diagnostics: Diagnostics
) -> tuple[tuple[str, ...], tuple[Span, ...]]:
    """Returns the accepted answers, located ones first, and the labels' spans."""
    span_texts: dict[Span, str] = {}
    accepted_texts = []
    for label in sorted(raw_question.labels, key=lambda label: label.start == NO_OFFSET):
        text = _replace_surrogates(label.text)
        start = None if label.start == NO_OFFSET else label.start
        # Once a label is located, further accepted answers need not occur in the passage.
        is_optional = label.start == NO_OFFSET and bool(span_texts)
        if not is_optional:
            span = offsets.find_answer_span(context, text, start, label.end)
            if span is None:
                _add_diagnostic(diagnostics, DiagnosticKind.UNALIGNED, raw_question)
            elif start is None:
                _add_diagnostic(diagnostics, DiagnosticKind.LOCATED, raw_question)
            elif span[0] != start or context[start : span[1]] != text:
                _add_diagnostic(diagnostics, DiagnosticKind.REPAIRED, raw_question)
        else:
            is_located = text in span_texts.values()
            span = None if is_located else offsets.find_exact_word_match(context, text)
        if span:
            span_text = span_texts[span] = context[span[0] : span[1]]
            if span_text != text and _normalize_answer(span_text) == _normalize_answer(text):
                text = span_text
        if label.accepted:
            accepted_texts.append(text)
    located_texts = [
        text for text in span_texts.values() if not accepted_texts or text in accepted_texts
    ]
    return tuple(dict.fromkeys(located_texts + accepted_texts)), tuple(span_texts)


def _normalize_answer(text: str) -> list[str]:
    """Texts with equal results get equal F1 and EM, so one can replace the other."""
    return text.lower().translate(_REMOVE_PUNCTUATION).split()


def _replace_surrogates(text: str) -> str:
    """Replaces unpaired surrogates, which JSON allows and UTF-8 doesn't. Preserves offsets."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


# Consecutive questions share one passage string. `sys.intern` would prevent streaming, because
# Python 3.12 never frees interned strings.
_clean_passage = functools.lru_cache(maxsize=8)(_replace_surrogates)
