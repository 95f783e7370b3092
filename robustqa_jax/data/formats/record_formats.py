"""Extracts the questions of a record: nested SQuAD, MRQA, an annotation or a flat row."""

import enum
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from robustqa_jax.data.diagnostics import Location
from robustqa_jax.data.formats import annotation_tools
from robustqa_jax.data.formats.annotation_tools import Annotation
from robustqa_jax.data.formats.columns import EXTRA_ANSWER_FIELDS, LABEL_FIELDS, Columns
from robustqa_jax.data.formats.tables import Record
from robustqa_jax.data.formats.values import (
    NO_OFFSET,
    convert_to_text,
    is_list,
    is_offset,
    parse_collection,
    parse_is_impossible,
    parse_objects,
    parse_offset,
)
from robustqa_jax.errors import UserError

_CHILD_KEYS = ("data", "paragraphs", "qas", "questions", "examples", "records", "items")
_UNANSWERABLE_TOKENS = ("ANSWERNOTFOUND", "CANNOTANSWER")  # SubjQA and QuAC.
_NO_ANSWER_MARKER = re.compile(
    r"[-–—−?]+|NA|(?i:[(\[<]?(n/a|n\.a|none|null|nan|no answer|unanswerable)\.?[)\]>]?)"
)


class Label(NamedTuple):
    text: str
    start: int | None
    end: int | None = None
    accepted: bool = True  # False for a span that is trained on but not scored, as in MRQA.


class AnswerStatus(enum.Enum):
    """Of several annotations of one task, the status that is defined first applies."""

    ANSWERED = enum.auto()
    UNANSWERABLE = enum.auto()
    UNLABELLED = enum.auto()
    # The file doesn't state whether the following are unanswerable or unlabelled.
    BLANK_CELL = enum.auto()
    MARKER_CELL = enum.auto()  # `-`, `none`, `N/A`
    EMPTY_LIST = enum.auto()


class RawQuestion(NamedTuple):
    """A question as its file stores it, before any repair."""

    location: Location
    columns: Mapping[str, str]  # The column that was read for each field.
    id: str
    domain: str
    question: str
    context: str
    labels: list[Label]
    status: AnswerStatus
    original_passage_hash: str = ""
    is_annotation: bool = False  # Other annotations of the same task may follow.

    @property
    def is_labelled(self) -> bool:
        return self.status in (AnswerStatus.ANSWERED, AnswerStatus.UNANSWERABLE)


def parse_records(records: Iterable[Record], columns: Columns) -> Iterator[RawQuestion]:
    """Yields the questions in order, merging the annotations of one task."""
    # A sorted export separates a task's rows, so everything from the first annotation is buffered.
    buffered_questions: dict[object, RawQuestion] = {}
    for location, record in records:
        for question in _parse_record(location, record, columns):
            if question.is_annotation:
                key = question.id, question.question, question.context
                buffered_questions[key] = _merge_annotations(buffered_questions.get(key), question)
            elif buffered_questions:
                buffered_questions[len(buffered_questions)] = question
            else:
                yield question
    yield from buffered_questions.values()


def _merge_annotations(first: RawQuestion | None, second: RawQuestion) -> RawQuestion:
    if first is None:
        return second
    status = min(first.status, second.status, key=lambda status: status.value)
    columns = {**second.columns, **first.columns}
    return first._replace(labels=first.labels + second.labels, status=status, columns=columns)


def _parse_record(location: Location, record: Any, columns: Columns) -> Iterator[RawQuestion]:
    try:
        if not isinstance(record, dict | Mapping):
            raise ValueError(f"expected an object with a question, not {record!r:.40}")
        question = record.get(columns.match_record(record).get("question", ""))
        if not isinstance(question, list | dict | None):
            yield _parse_row(location, record, columns)
        elif rows := _transpose_columns(record, columns):
            for number, row in enumerate(rows, 1):
                yield from _parse_record(Location(location.table, f"row {number}"), row, columns)
        elif child_key := next((key for key in _CHILD_KEYS if is_list(record.get(key))), None):
            yield from _parse_children(location, record, child_key, columns)
        elif not isinstance(record.get("data"), Mapping):
            if "header" not in record:  # The first line of an MRQA file.
                yield _parse_row(location, record, columns)
        elif annotation_tools.is_label_studio_task(record):
            for annotation in annotation_tools.parse_label_studio_task(record, columns):
                yield _convert_annotation(location, annotation, columns)
        else:
            yield _parse_row(location, {"id": record.get("id"), **record["data"]}, columns)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: {error}.") from error


def _parse_children(
    location: Location, record: Mapping[str, Any], child_key: str, columns: Columns
) -> Iterator[RawQuestion]:
    """Parses a list of records, which inherit the passage, domain and version of `record`."""
    if child_key in ("paragraphs", "qas"):
        columns = columns.for_nested_records
    selection = columns.match_record(record)
    inherited_keys = (selection.get("context"), selection.get("domain"), "version")
    inherited_fields = {key: record[key] for key in inherited_keys if key and key in record}
    separator = "." if location.position.endswith("]") else ", "
    for index, child in enumerate(record[child_key]):
        if isinstance(child, list) and is_list(record.get("columns")):  # pandas' orient="split".
            child = dict(zip(record["columns"], child, strict=True))
        position = f"{location.position}{separator}{child_key}[{index}]"
        child = inherited_fields | child if isinstance(child, dict) else child
        yield from _parse_record(Location(location.table, position), child, columns)


def _transpose_columns(record: Mapping[str, Any], columns: Columns) -> list[dict[str, Any]]:
    """Returns the rows of a column-major table, as `Dataset.to_dict` and pandas write it."""
    if not all(isinstance(column, list | dict) for column in record.values()):
        return []
    if columns.find_missing_fields(record):
        return []
    cells = [column.values() if isinstance(column, dict) else column for column in record.values()]
    if len({len(column) for column in cells}) > 1:
        raise ValueError("the columns differ in length")
    return [dict(zip(record, row, strict=True)) for row in zip(*cells, strict=True)]


def _read_text_fields(record: Mapping[str, Any], columns: Columns) -> tuple[str, str, str, str]:
    """Returns the id, domain, question and context."""
    selection = columns.match_record(record)
    if "question" not in selection or "context" not in selection:
        raise ValueError(columns.format_column_error(record))
    question, context = record[selection["question"]], record[selection["context"]]
    if (question is None and context) or (context is None and question):
        raise ValueError(f"the {'context' if question else 'question'} is missing")
    return (
        convert_to_text(record[selection["id"]]).strip() if "id" in selection else "",
        convert_to_text(record[selection["domain"]]).strip() if "domain" in selection else "",
        convert_to_text(question),
        convert_to_text(context),
    )


def _convert_annotation(
    location: Location, annotation: Annotation, columns: Columns
) -> RawQuestion:
    texts = _read_text_fields(annotation.record, columns)
    labels = _parse_labels(annotation.answers, None, None, context=texts[-1])
    labels = [label for label in labels if label.text.strip()]
    if labels:
        status = AnswerStatus.ANSWERED
    elif annotation.is_complete is None:
        status = AnswerStatus.BLANK_CELL
    else:
        status = AnswerStatus.UNANSWERABLE if annotation.is_complete else AnswerStatus.UNLABELLED
    selection = columns.match_record(annotation.record)
    selection = {field: name for field, name in selection.items() if field not in LABEL_FIELDS}
    if annotation.answer_column:
        selection["answer"] = annotation.answer_column
    is_mergeable = annotation.is_complete is not None
    return RawQuestion(location, selection, *texts, labels, status, is_annotation=is_mergeable)


def _parse_row(location: Location, record: Mapping[str, Any], columns: Columns) -> RawQuestion:
    if annotation := annotation_tools.parse_annotation(record, columns):
        return _convert_annotation(location, annotation, columns)
    selection = columns.match_record(record)
    texts = _read_text_fields(record, columns)
    labels, status = _parse_answer_fields(record, columns, selection, context=texts[-1])
    passage_hash = convert_to_text(record.get("original_passage_hash"))
    return RawQuestion(location, selection, *texts, labels, status, passage_hash)


def _read_offset_field(record: Mapping[str, Any], name: str | None, columns: Columns) -> Any:
    if name is None or (columns.is_generic_offset_column(name) and not is_offset(record[name])):
        return None
    return parse_collection(record[name])


def _parse_answer_fields(
    record: Mapping[str, Any], columns: Columns, selection: Mapping[str, str], context: str
) -> tuple[list[Label], AnswerStatus]:
    fields = {field: record[name] for field, name in selection.items()}
    is_impossible = parse_is_impossible(fields.get("is_impossible"))
    answer = parse_collection(fields.get("answer"), context)
    is_cell = not isinstance(answer, list | dict | tuple)
    if (detected_answers := record.get("detected_answers")) is not None:
        labels = _parse_mrqa_spans(parse_collection(detected_answers), context)
        labels += _parse_labels(answer, NO_OFFSET, None, context)
    else:
        start = _read_offset_field(record, selection.get("answer_start"), columns)
        end = _read_offset_field(record, selection.get("answer_end"), columns)
        labels = _parse_labels(answer, start, end, context)
    for field in filter(fields.__contains__, EXTRA_ANSWER_FIELDS):
        labels += _parse_labels(fields[field], None, None, context)

    labels = [label for label in labels if label.text.strip()]
    answers = [label for label in labels if label.text.strip() not in _UNANSWERABLE_TOKENS]
    has_token = len(answers) < len(labels)
    if is_cell and is_impossible is not False:
        answers = [label for label in answers if not _is_no_answer_marker(label, context)]

    if is_impossible:
        return answers, AnswerStatus.UNANSWERABLE
    if answers:
        return answers, AnswerStatus.ANSWERED
    if is_impossible is None:
        if has_token or convert_to_text(record.get("version")) in ("v2.0", "2.0"):
            return [], AnswerStatus.UNANSWERABLE
        if labels:
            return [], AnswerStatus.MARKER_CELL
        if "answer" in fields:
            return [], AnswerStatus.BLANK_CELL if is_cell else AnswerStatus.EMPTY_LIST
    return [], AnswerStatus.UNLABELLED


def _is_no_answer_marker(label: Label, context: str) -> bool:
    """Distinguishes a cell such as `None` that means "no answer" from one that quotes `context`."""
    text = label.text.strip()
    if not _NO_ANSWER_MARKER.fullmatch(text):
        return False
    if label.start is not None and label.start != NO_OFFSET:
        return text not in context if label.start else not context.startswith(text)
    # The word is a value in `Allergies: None.`, but not in `None of the seals`.
    is_word = any(map(str.isalpha, text))
    return not (is_word and re.search(rf"(?<!\w){re.escape(text)}(?![ \xa0]*\w)", context))


def _parse_labels(answer: Any, start: Any, end: Any, context: str) -> list[Label]:
    """Parses a text, a mapping or a list of them. `start` and `end` are scalars or lists."""
    if isinstance(answer, dict):
        return _parse_answer_mapping(answer, start, context)
    if is_list(answer):
        return [
            label
            for index, item in enumerate(answer)
            for label in _parse_labels(
                item, _get_item(start, index), _get_item(end, index), context
            )
        ]
    if is_list(start):
        start, end = _get_item(start, 0), _get_item(start, 1)  # SubjQA stores `(start, end)`.
    end = None if end is None else parse_offset(_get_item(end, 0))
    return [Label(convert_to_text(answer), parse_offset(start), end)]


def _get_item(value: Any, index: int) -> Any:
    """Indexes a list, with None past its end. A scalar applies to every index."""
    if not is_list(value):
        return value
    return value[index] if index < len(value) else None


def _parse_answer_mapping(answer: Mapping[str, Any], start: Any, context: str) -> list[Label]:
    start = answer.get("answer_start", answer.get("start", start))
    end = answer.get("answer_end", answer.get("end"))
    text = answer.get("text", answer.get("answer"))
    if "end" in answer and not is_list(end):
        start, end = parse_offset(start), parse_offset(end)
        span_text = context[start:end]
        if text is None and (start is None or end is None or not 0 <= start < end <= len(context)):
            raise ValueError(
                f"the span from {start} to {end} is not within the passage of "
                f"{len(context):,} characters"
            )
        if text is None or text == span_text.replace("\n", "\\n"):  # Label Studio escapes these.
            text = span_text
    elif answer and "text" not in answer and "answer" not in answer:
        raise ValueError(f"the answer {answer!r:.60} has no text")
    labels = _parse_labels(text, start, end, context)
    if answer.get("accepted", True):
        return labels
    return [label._replace(accepted=False) for label in labels]


def _parse_mrqa_spans(detected_answers: Any, context: str) -> list[Label]:
    if isinstance(detected_answers, Mapping):  # Hugging Face's copy is column-major.
        detected_answers = [
            {"char_spans": list(zip(spans.get("start", ()), spans.get("end", ()), strict=True))}
            for spans in parse_objects(detected_answers.get("char_spans"))
        ]
    labels = []
    for answer in parse_objects(detected_answers):
        for span in answer.get("char_spans") or ():
            is_pair = is_list(span) and len(span) == 2
            start, last = map(parse_offset, span) if is_pair else (None, None)  # Inclusive.
            if start is None or last is None:
                raise ValueError(f"a char_span is {span!r:.40}, not a start and an end")
            is_valid = 0 <= start <= last < len(context)
            text = context[start : last + 1] if is_valid else convert_to_text(answer.get("text"))
            labels.append(Label(text, start, accepted=False))
    return labels
