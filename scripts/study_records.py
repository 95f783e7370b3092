"""A study's record file, in JSON Lines: a header that describes the questions, then the runs.

It stores each question's F1 and no text, which suffices to rebuild the tables and intervals.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from robustqa_jax import files
from robustqa_jax.config import DEFAULT_FIELDS, LayeredConfig, flatten_config
from robustqa_jax.errors import UserError

RECORDS_DIRECTORY = Path(__file__).parents[1] / "docs" / "results"


class RunKey(NamedTuple):
    row: str
    decoder: str
    seed: int
    settings: dict[str, Any]  # The fields that differ from their defaults.
    data: dict[str, str]  # Hashes of the target and of any source.

    def supersedes(self, other: "RunKey") -> bool:
        """Whether `other` has the same row and decoder, but different settings or data."""
        is_same_cell = (self.row, self.decoder) == (other.row, other.decoder)
        return is_same_cell and (self.settings, self.data) != (other.settings, other.data)


class QuestionGroups(NamedTuple):
    """The domain and the passage group of each val question."""

    domains: list[str]
    passages: list[int]


class StudyRecord(NamedTuple):
    key: RunKey
    questions: QuestionGroups
    f1: list[float]
    em: float
    metadata: dict[str, Any]


def get_nondefault_fields(layers: LayeredConfig) -> dict[str, Any]:
    fields = flatten_config(layers.resolve())
    return {name: value for name, value in fields.items() if value != DEFAULT_FIELDS[name]}


def read_records(path: Path) -> list[StudyRecord]:
    if not path.exists():
        return []
    header, *runs = map(json.loads, path.read_bytes().splitlines())
    questions = QuestionGroups(**header)
    return [StudyRecord(**run | {"key": RunKey(**run["key"])}, questions=questions) for run in runs]


def is_recorded(path: Path, key: RunKey) -> bool:
    """Raises `UserError` if `path` has runs on other data, which can't be compared with `key`."""
    keys = [record.key for record in read_records(path)]
    for name, digest in key.data.items():
        if any(other.data.get(name, digest) != digest for other in keys):
            raise UserError(f"{path} has runs on other --{name}. Pass another --records directory.")
    return key in keys


def add_record(path: Path, record: StudyRecord) -> None:
    """Appends `record`, and removes the records that it supersedes."""
    retained_records = [
        other for other in read_records(path) if not record.key.supersedes(other.key)
    ]
    lines = [record.questions._asdict()] + [
        {"key": run.key._asdict(), "metadata": run.metadata, "em": run.em, "f1": run.f1}
        for run in (*retained_records, record)
    ]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_text(text)
