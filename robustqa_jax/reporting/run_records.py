"""Reads run and sweep directories, with a score for every question."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.near_duplicates import group_passages
from robustqa_jax.errors import UserError
from robustqa_jax.evaluation.metrics import compute_f1_em

F1, EM = 0, 1  # The columns of `ScoredAnswers.scores`.
_LABEL_COUNT_FIELD = "data.labels_per_domain"


@dataclasses.dataclass(frozen=True)
class ValQuestions:
    """The labelled val questions, sorted by id."""

    examples: tuple[Example, ...]

    @functools.cached_property
    def passage_groups(self) -> list[str]:
        return group_passages(self.examples)


@dataclasses.dataclass(frozen=True)
class _HashedFile:
    """A path that compares by content, so that the runs of a sweep share one parsed copy."""

    digest: bytes
    path: Path = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class ScoredAnswers:
    """One model's answers to the val questions, in their order."""

    answers: list[Answer]
    scores: np.ndarray  # [question, (F1, EM)]


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of a run directory. Only a finished run has results, questions and answers."""

    directory: Path
    seed: int

    @functools.cached_property
    def status(self) -> str:
        if (self.directory / "results.json").is_file():
            return "finished"
        return "diverged" if (self.directory / "diverged.json").is_file() else "unfinished"

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        return _read_object(
            self.directory / "results.json", "f1", "em", "seconds", "train_seconds", "windows"
        )

    @property
    def label_counts(self) -> list[int]:
        """The training labels of each domain. Empty if results.json does not record them."""
        results = self.results if self.status == "finished" else {}
        return list(results.get("labels_per_domain", {}).values())

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return _read_object(self.directory / "config.json")

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.directory)

    @functools.cached_property
    def questions(self) -> ValQuestions:
        path = self.directory / "predictions" / "val_questions.json"
        with _translate_read_errors(path):
            return _read_questions(_HashedFile(hashlib.sha256(path.read_bytes()).digest(), path))

    @functools.cached_property
    def before(self) -> ScoredAnswers:
        return self._read_answers("val_before.jsonl")

    @functools.cached_property
    def after(self) -> ScoredAnswers:
        return self._read_answers("val.jsonl")

    def _read_answers(self, file_name: str) -> ScoredAnswers:
        path, examples = self.directory / "predictions" / file_name, self.questions.examples
        with _translate_read_errors(path):
            row_by_id = {str(row["id"]): row for row in _read_jsonl(path)}
            rows = (row_by_id[example.id] for example in examples)
            answers = [
                Answer(row["answer"], row["start"], row["end"], row["score"]) for row in rows
            ]
        pairs = zip(answers, examples, strict=True)
        scores = [compute_f1_em(answer.answer, example.answers) for answer, example in pairs]
        return ScoredAnswers(answers, np.array(scores))


@dataclasses.dataclass(frozen=True, eq=False)
class RunGroup:
    """The runs of one sweep point: one setting of the swept fields, run once for each seed."""

    label: str
    values: dict[str, Any]
    runs: list[RunRecord]

    @property
    def finished_runs(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == "finished"]


@dataclasses.dataclass(frozen=True)
class SweepRecord:
    """A sweep, or a single run as a sweep of one point."""

    name: str
    fields: list[str]
    groups: list[RunGroup]


def read_sweep(directory: Path, name: str = "") -> SweepRecord:
    """Reads a sweep or a finished run. `name` prefixes the labels of a sweep's points."""
    title = name or directory.resolve().name
    if (directory / "sweep.json").is_file():
        return SweepRecord(title, *_read_groups(directory, name, title))
    if (directory / "results.json").is_file():
        run = RunRecord(directory, _read_object(directory / "config.json", "seed")["seed"])
        return SweepRecord(title, [], [RunGroup(title, {}, [run])])
    if (directory / "diverged.json").is_file():
        message = _read_object(directory / "diverged.json", "message")["message"]
        raise UserError(f"The run in {directory} diverged, so it has no scores: {message}")
    if (directory / "config.json").is_file():
        raise UserError(f"{directory} has no results.json. If it is an unfinished run, resume it.")
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Pass a run or sweep directory.")
    raise UserError(f"{directory} is not a run or a sweep: it has no results.json or sweep.json.")


def _read_groups(directory: Path, prefix: str, title: str) -> tuple[list[str], list[RunGroup]]:
    path = directory / "sweep.json"
    sweep = _read_object(path, "fields", "runs")
    points: dict[str, tuple[dict[str, Any], list[RunRecord]]] = {}
    with _translate_read_errors(path):
        for entry in sweep["runs"]:
            values = {field: entry["values"][field] for field in sweep["fields"]}
            _, runs = points.setdefault(format_values(values), (values, []))
            runs.append(RunRecord(directory / entry["workdir"], entry["seed"]))
    groups: dict[str, RunGroup] = {}
    for values, runs in points.values():
        if _LABEL_COUNT_FIELD in values:  # The data may have fewer labels than were requested.
            counts = (count for run in runs for count in run.label_counts)
            values[_LABEL_COUNT_FIELD] = max(counts, default=values[_LABEL_COUNT_FIELD])
        label = " ".join(filter(None, [prefix, format_values(values)])) or title
        while label in groups:
            label += " (repeated)"
        groups[label] = RunGroup(label, values, runs)
    return sweep["fields"], list(groups.values())


def format_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{field}={value}" for field, value in values.items())


def partition_by_questions(groups: Sequence[RunGroup]) -> list[list[RunGroup]]:
    """Partitions the finished runs by their val data, because pairing requires equal questions.

    A group keeps its unfinished runs, and is omitted if it has no finished run.
    """
    partitions: dict[ValQuestions, dict[RunGroup, list[RunRecord]]] = {}
    for group in groups:
        unfinished = [run for run in group.runs if run.status != "finished"]
        for run in group.finished_runs:
            partitions.setdefault(run.questions, {}).setdefault(group, [*unfinished]).append(run)
    return [
        [dataclasses.replace(group, runs=runs) for group, runs in partition.items()]
        for partition in partitions.values()
    ]


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    path = workdir / "metrics.jsonl"
    with _translate_read_errors(path):
        return _read_jsonl(path)


@functools.lru_cache(maxsize=4)
def _read_questions(file: _HashedFile) -> ValQuestions:
    labelled = (example for example in read_examples(file.path) if example.labelled)
    return ValQuestions(tuple(sorted(labelled, key=lambda example: example.id)))


def _read_object(path: Path, *required_keys: str) -> dict[str, Any]:
    with _translate_read_errors(path):
        content = json.loads(path.read_bytes())
        return content | {key: content[key] for key in required_keys}


def _read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Parses JSON Lines in one call, which is several times faster than one call per line."""
    lines = (line for line in path.read_bytes().splitlines() if line.strip())
    return json.loads(b"[%b]" % b",".join(lines))


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except KeyError as error:
        raise UserError(f"{path} is incomplete: {error} is missing.") from error
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is corrupt: {error}.") from error
