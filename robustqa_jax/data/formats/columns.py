"""Maps fields such as `question` to the columns of a table or the keys of a record."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from robustqa_jax.data.diagnostics import format_names
from robustqa_jax.data.formats.values import is_file_reference, is_offset
from robustqa_jax.errors import UserError

# In order of precedence. `text` is the passage or, if another column is the passage, the answer.
DEFAULT_NAMES = {
    "question": "question questions question_text query q",
    "context": "context contexts passage passages paragraph context_text passage_text review "
    "document document_text story article content text",
    "answer": "answers answer answer_text answers_text gold_answer answer_1 human_ans_spans "
    "label text a",
    "answer_start": "answer_start answers_answer_start answer_starts start start_index start_char "
    "start_position answer_offset offset human_ans_indices",
    "answer_end": "answer_end end end_index end_char end_position",
    "id": "qid id question_id qas_id example_id q_review_id uid",
    "domain": "domain subset",
    "is_impossible": "is_impossible unanswerable impossible no_answer",
}
EXTRA_ANSWER_FIELDS = tuple(f"answer_{number}" for number in range(2, 10))
LABEL_FIELDS = ("answer", "answer_start", "answer_end", "is_impossible", *EXTRA_ANSWER_FIELDS)

_GENERIC_OFFSET_NAMES = ("start", "end", "offset")  # Such a column may contain dates or times.
_MAX_CACHED_HEADERS = 256
_MAX_NAME_CHARACTERS = 500  # Header detection also tries data rows.


def parse_columns(text: str) -> dict[str, str]:
    """Parses `question=Q,context=Text` into a mapping from field to column name."""
    mapping = {}
    for pair in re.split(r",(?=[^,]*=)", text) if text.strip() else ():
        field, _, name = (part.strip() for part in pair.partition("="))
        if not name:
            raise UserError(f"--columns takes pairs like question=Q,context=Text, not {pair!r}.")
        mapping[field.lower()] = name
    return Columns(mapping).overrides


@functools.lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Removes the case, whitespace and punctuation of a column name."""
    return re.sub(r"[\W_]+", "", name).casefold() or name


@dataclasses.dataclass
class Columns:
    """Selects a column for each field of one file.

    Attributes:
        overrides: The user's column names, by field.
        default_names: The space-separated column names that are recognised for each field.
        required_fields: Fields that every file must have.
        optional_overrides: Overridden fields that the file may lack.
        use_fallback: Whether a field whose override is absent is read by its default names.
        prefer_defaults: With `use_fallback`, whether the default names take precedence.
    """

    overrides: dict[str, str] = dataclasses.field(default_factory=dict)
    default_names: Mapping[str, str] = dataclasses.field(default_factory=DEFAULT_NAMES.copy)
    required_fields: tuple[str, ...] = ("question", "context")
    optional_overrides: tuple[str, ...] = ()
    use_fallback: bool = False
    prefer_defaults: bool = False

    def __post_init__(self) -> None:
        if unknown_fields := [field for field in self.overrides if field not in self.default_names]:
            raise UserError(
                f"--columns has no field {unknown_fields[0]!r}; "
                f"use {', '.join(self.default_names)}."
            )
        override_candidates = [
            (field, [normalize_name(name)]) for field, name in self.overrides.items()
        ]
        defaults = [
            (field, [normalize_name(name) for name in names.split()])
            for field, names in self.default_names.items()
            if self.use_fallback or field not in self.overrides
        ]
        self._candidates = (
            defaults + override_candidates
            if self.prefer_defaults
            else override_candidates + defaults
        )
        self._candidates += [(field, [normalize_name(field)]) for field in EXTRA_ANSWER_FIELDS]
        mandatory_fields = [
            field
            for field in self.overrides
            if not self.use_fallback and field not in self.optional_overrides
        ]
        self._required = list(dict.fromkeys((*self.required_fields, *mandatory_fields)))
        self._unmatched_overrides = set(mandatory_fields)
        self._selections: dict[tuple[str, ...], dict[str, str]] = {}

    @functools.cached_property
    def for_nested_records(self) -> "Columns":
        """The selector for SQuAD and MRQA records, whose keys precede optional overrides."""
        if self.use_fallback and not self.prefer_defaults:
            return dataclasses.replace(self, prefer_defaults=True)
        return self

    def match_header(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the column of each field, from the names alone."""
        available_names = {
            normalize_name(name): name for name in names if len(name) <= _MAX_NAME_CHARACTERS
        }
        selection = {}
        for field, candidates in self._candidates:
            match = next((name for name in candidates if name in available_names), None)
            if match and field not in selection:
                selection[field] = available_names.pop(match)
        return selection

    def match_record(self, record: Mapping[str, Any]) -> dict[str, str]:
        """Returns the column of each field. The first record with these keys resolves ambiguity."""
        names = tuple(record)
        if (selection := self._selections.get(names)) is None:
            if len(self._selections) >= _MAX_CACHED_HEADERS:
                self._selections.clear()
            excluded_names = self._find_mismatched_columns(record)
            selection = self.match_header(name for name in names if name not in excluded_names)
            self._selections[names] = selection
            self._unmatched_overrides -= selection.keys()
        return selection

    def _find_mismatched_columns(self, record: Mapping[str, Any]) -> list[str]:
        """Returns columns that have a default name but whose values are invalid for the field."""
        selection = self.match_header(record)
        excluded_names = [
            name
            for name in record
            if self.is_generic_offset_column(name) and not is_offset(record[name])
        ]
        context_name = selection.get("context", "")
        if not context_name or self.is_override(context_name):
            return excluded_names
        # In `Document,Text`, the first column is a title or a file name. The passage is longer.
        default_names = [normalize_name(name) for name in self.default_names["context"].split()]
        candidates = [
            name
            for name, value in record.items()
            if normalize_name(name) in default_names
            and isinstance(value, str)
            and not self.is_override(name)
        ]
        candidates.sort(key=lambda name: default_names.index(normalize_name(name)))
        if candidates and normalize_name(context_name) != "context":
            lengths = [
                len(record[name]) * (not is_file_reference(record[name])) for name in candidates
            ]
            best_index = lengths.index(max(lengths))
            if is_file_reference(record[candidates[best_index]]):
                raise ValueError(
                    f"the passage is the file path or URL {record[context_name]!r:.80}, not its "
                    f"text. Put the text in {context_name!r}, or select the passage column "
                    "with --columns=context=NAME"
                )
            excluded_names += candidates[:best_index]
            if lengths[best_index] and context_name not in candidates:  # `Paragraph` is a number.
                excluded_names += [context_name] if isinstance(record[context_name], int) else []
        return excluded_names

    def is_override(self, name: str) -> bool:
        return normalize_name(name) in map(normalize_name, self.overrides.values())

    def is_generic_offset_column(self, name: str) -> bool:
        return normalize_name(name) in _GENERIC_OFFSET_NAMES and not self.is_override(name)

    def find_missing_fields(self, names: Iterable[str]) -> list[str]:
        """Returns the required and overridden fields that have no column among `names`."""
        selection = self.match_header(names)
        return [field for field in self._required if field not in selection]

    def find_unmatched_overrides(self) -> list[str]:
        """Returns the user's column names that have matched no record."""
        return [self.overrides[field] for field in sorted(self._unmatched_overrides)]

    def format_column_error(self, names: Iterable[str]) -> str:
        """Describes the first field that has no column among `names`."""
        names = tuple(names)
        field = self.find_missing_fields(names)[0]
        available_names = format_names([name[:40] for name in names if name], 20) or "no columns"
        if field in self.overrides:
            return f"no column {self.overrides[field]!r} (from --columns) among: {available_names}"
        can_override = self.default_names == DEFAULT_NAMES
        hint = f". Name it with --columns={field}=NAME" if can_override else ""
        return f"no {field} column among: {available_names}{hint}"

    def check_unique_names(self, names: list[str]) -> None:
        """Raises `ValueError` if the name of a selected column occurs twice."""
        normalized_names = [normalize_name(name) for name in names]
        for name in self.match_header(names).values():
            if normalized_names.count(normalize_name(name)) > 1:
                raise ValueError(f"two columns are named {name!r}; rename or remove one")
