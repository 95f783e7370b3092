"""Recognises the exports of Label Studio, Prodigy and doccano, and extracts their spans.

In these exports only a span is an answer. Comments, decisions and class labels are not.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from robustqa_jax.data.formats.columns import Columns, normalize_name
from robustqa_jax.data.formats.values import (
    convert_to_text,
    is_file_reference,
    is_list,
    is_missing_number,
    parse_collection,
    parse_objects,
)

_PRODIGY_KEYS = frozenset(("_task_hash", "_input_hash", "_view_id"))
_PRODIGY_DECISIONS = ("accept", "reject", "ignore")
_DOCCANO_SPAN_KEYS = ("label", "labels", "entities")
_LABEL_STUDIO_KEYS = ("annotation_id", "annotator", "created_at", "lead_time")
_TOOL_KEYS = (*_LABEL_STUDIO_KEYS, *_PRODIGY_KEYS, "spans", *_DOCCANO_SPAN_KEYS)
_FREE_TEXT_ANSWER_NAME = re.compile(r"answers?(text)?|userinput")


class Annotation(NamedTuple):
    """One annotation of one task."""

    record: Mapping[str, Any]  # Contains the question, passage, id and domain.
    answers: list[Any]  # Mappings with `start`, `end` and optionally `text`, or free text.
    answer_column: str
    is_complete: bool | None  # None if the export doesn't distinguish unfinished tasks.


def parse_annotation(record: Mapping[str, Any], columns: Columns) -> Annotation | None:
    """Returns None if the flat `record` is not from an annotation tool."""
    if not (renames := _find_tool_keys(tuple(record))):
        return None
    record = {renames.get(name, name): value for name, value in record.items()}
    if "annotation_id" in record and ("lead_time" in record or _has_spans_only(record, columns)):
        return _parse_label_studio_row(record, columns)
    if not _PRODIGY_KEYS.isdisjoint(record) or (
        "spans" in record and _get_decision(record) in _PRODIGY_DECISIONS
    ):
        return _parse_prodigy_task(record, columns)
    for key in _DOCCANO_SPAN_KEYS:
        if key in record and (annotation := _parse_doccano_row(record, key, columns)):
            return annotation
    return None


@functools.lru_cache(maxsize=64)
def _find_tool_keys(names: tuple[str, ...]) -> dict[str, str]:
    """Maps names such as `Annotation ID`, from an edited header, to the tool's own spelling."""
    tool_keys = {normalize_name(key): key for key in _TOOL_KEYS}
    return {name: key for name in names if (key := tool_keys.get(normalize_name(name)))}


def is_label_studio_task(record: Mapping[str, Any]) -> bool:
    return "annotations" in record or "completions" in record


def parse_label_studio_task(task: Mapping[str, Any], columns: Columns) -> Iterator[Annotation]:
    """Converts a task of the JSON export to the rows of the JSON-MIN export, and parses those."""
    answer_column = columns.match_record(task["data"]).get("answer")
    data = {"id": task.get("id")} | {
        name: value
        for name, value in task["data"].items()
        if columns.is_override(name) or not (name == answer_column or _is_span_list(value))
    }
    annotations = parse_objects(task.get("annotations") or task.get("completions"))
    completed_annotations = [
        annotation for annotation in annotations if not annotation.get("was_cancelled")
    ]
    if not completed_annotations:
        yield _parse_label_studio_row(data | {"annotation_id": None}, columns)
    for annotation in completed_annotations:
        controls: dict[str, Any] = {}
        for result in parse_objects(annotation.get("result")):
            name, value = convert_to_text(result.get("from_name", "answer")), result.get("value")
            if result.get("type", "labels") == "labels" and _is_span_list([value]):
                name = f"{name} spans" if name in data else name
                controls[name] = [*controls.get(name, ()), value]
            elif result.get("type") == "textarea" and isinstance(value, Mapping):
                texts: Any = value.get("text")
                controls.setdefault(name, texts[0] if is_list(texts) and len(texts) == 1 else texts)
        yield _parse_label_studio_row(controls | data | {"annotation_id": True}, columns)


def _is_span_list(value: Any) -> bool:
    return is_list(value) and bool(value) and all(map(_is_span, value))


def _is_span(value: Any) -> bool:
    # A per-region comment or choice repeats its region's offsets.
    return (
        isinstance(value, Mapping)
        and "start" in value
        and "end" in value
        and "choices" not in value
        and not is_list(value.get("text"))
    )


def _has_spans_only(record: Mapping[str, Any], columns: Columns) -> bool:
    """Returns whether `record` has an annotator and its answer cell is blank or contains spans."""
    answer = parse_collection(record.get(columns.match_record(record).get("answer", "")))
    return (
        "annotator" in record and "created_at" in record and (not answer or _is_span_list(answer))
    )


def _parse_label_studio_row(row: Mapping[str, Any], columns: Columns) -> Annotation:
    selection = columns.match_record(row)
    if is_file_reference(context := row.get(selection.get("context", ""))):
        raise ValueError(
            f"the passage is the file path or URL {context!r:.80}, not its text. Import the "
            "texts into Label Studio as task data and export again"
        )
    if is_missing_number(row["annotation_id"]):
        return Annotation(row, [], "", is_complete=False)
    if columns.is_override(name := selection.get("answer", "")):
        return Annotation(row, _parse_answer_column(row[name]), name, is_complete=True)
    cells = {name: parse_collection(value) for name, value in row.items()}
    span_columns = [name for name, value in cells.items() if _is_span_list(value)]
    if selection.get("answer") in span_columns:  # Other controls mark evidence or entities.
        span_columns = [selection["answer"]]
    if not span_columns:
        _reject_free_text_answer(row)
    spans = [span for name in span_columns for span in cells[name]]
    return Annotation(row, spans, "+".join(span_columns), is_complete=True)


def _get_decision(task: Mapping[str, Any]) -> str:
    decisions = (value for key, value in task.items() if normalize_name(key) == "answer")
    return str(next(decisions, "")).strip().lower()


def _parse_prodigy_task(task: Mapping[str, Any], columns: Columns) -> Annotation:
    record = _flatten_meta({key: task[key] for key in task if normalize_name(key) != "answer"})
    if _get_decision(task) != "accept":
        return Annotation(record, [], "spans", is_complete=False)
    if columns.is_override(name := columns.match_record(record).get("answer", "")):
        return Annotation(record, _parse_answer_column(record[name]), name, is_complete=True)
    spans = parse_objects(parse_collection(task.get("spans")))
    if not spans:
        _reject_free_text_answer(record)
    return Annotation(record, spans, "spans", is_complete=True)


def _parse_doccano_row(row: Mapping[str, Any], key: str, columns: Columns) -> Annotation | None:
    items = parse_collection(row[key])
    if not is_list(items) or columns.match_record(row).get("answer", key) != key:
        return None
    spans = []
    for item in items:
        if is_list(item) and list(map(type, item)) == [int, int, str]:
            spans.append({"start": item[0], "end": item[1]})
        elif isinstance(item, Mapping) and "start_offset" in item:
            spans.append({"start": item["start_offset"], "end": item.get("end_offset")})
        else:
            return None
    return Annotation(_flatten_meta(row), spans, key, is_complete=None)


def _flatten_meta(record: Mapping[str, Any]) -> Mapping[str, Any]:
    meta = record.get("meta")
    return {**meta, **record} if isinstance(meta, Mapping) else record


def _parse_answer_column(value: Any) -> list[Any]:
    answers = parse_collection(value)
    return list(answers) if is_list(answers) else [answers]


def _reject_free_text_answer(record: Mapping[str, Any]) -> None:
    """Prevents a project with free-text answers from being read as all unanswerable."""
    for name, value in record.items():
        is_text = isinstance(value, str) and value.strip() not in ("", "[]")
        if _FREE_TEXT_ANSWER_NAME.fullmatch(normalize_name(name)) and (
            is_text or (is_list(value) and value)
        ):
            raise ValueError(
                f"the annotation has no span, but {name!r} is {value!r:.40}. Name the field "
                f"that contains the answers, for example with --columns=answer={name}"
            )
