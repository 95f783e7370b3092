"""Records what the readers repaired, inferred or skipped, and where."""

import collections
import contextlib
import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robustqa_jax.errors import UserError


class Location(NamedTuple):
    """Identifies a record in messages."""

    table: str  # A file, or a sheet of a file: `labels.xlsx, sheet Law`.
    position: str  # `row 7`, `line 3` or `record 2`.

    def __str__(self) -> str:
        return f"{self.table}, {self.position}"


class DiagnosticKind(enum.Enum):
    """Each value is the heading under which the kind is reported."""

    REPAIRED = "repaired offsets"
    UNALIGNED = "labels that can't be placed"
    REPEATED = "repeated ids"
    LOCATED = "labels found without a start"
    BLANK = "blank answers taken as unanswerable"
    MARKER = "no-answer markers read as blank answers"
    UNFINISHED = "tables that end in a long run of blank answers"
    OVERRIDDEN = "answers ignored because of is_impossible"
    FILLED = "empty passages filled from the row above"
    EMPTY = "empty questions or passages"
    REPLACED = "texts with an unpaired surrogate replaced"
    SKIPPED = "rows, sheets or files skipped"


@dataclasses.dataclass
class Diagnostics:
    """The diagnostics of one or more files.

    Attributes:
        entries: For each kind, the location or id of every occurrence.
        columns: For each file or sheet, the column that was read for each field.
    """

    entries: dict[DiagnosticKind, list[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    columns: dict[str, dict[str, str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    def add(self, kind: DiagnosticKind, entry: object) -> None:
        self.entries[kind].append(str(entry))

    def __getitem__(self, kind: DiagnosticKind) -> list[str]:
        return self.entries.get(kind, [])

    def format_kind(self, kind: DiagnosticKind, max_entries: int = 5) -> str:
        """Returns the heading, the count and up to `max_entries` distinct entries."""
        heading = f"{kind.value}: {len(self[kind]):,}"
        entries = list(dict.fromkeys(self[kind])) if max_entries else []
        if len(entries) > 1 and kind is not DiagnosticKind.REPEATED:
            return heading + "\n  " + format_names(entries, max_entries, separator="\n  ")
        return f"{heading} ({format_names(entries, max_entries)})" if entries else heading


class UniqueIds:
    """Makes ids unique by renaming the second `7` to `7#2`."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._counts: dict[str, int] = {}

    def allocate_id(self, requested_id: str) -> str:
        unique_id = requested_id
        while unique_id in self._counts:
            self._counts[requested_id] += 1
            unique_id = f"{requested_id}#{self._counts[requested_id]}"
        if unique_id != requested_id:
            self._diagnostics.add(DiagnosticKind.REPEATED, requested_id)
        self._counts[unique_id] = 1
        return unique_id


@contextlib.contextmanager
def report_errors_at(location: Location) -> Iterator[None]:
    """Converts a `ValueError` to a `UserError` that names `location`."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: {error}.") from error


def format_names(names: Sequence[str], max_names: int = 5, separator: str = ", ") -> str:
    """Joins the first `max_names` names and counts the rest. Escapes control characters."""
    remainder = f" and {len(names) - max_names:,} more" if len(names) > max_names else ""
    escaped = (name if name.isprintable() else repr(name) for name in names[:max_names])
    return separator.join(escaped) + remainder
