"""The `check` command: a report on the labels, and a repaired copy of them."""

import collections
import os
import statistics
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from robustqa_jax.data import output_guard
from robustqa_jax.data.dataset import (
    TFDS_PREFIX,
    Dataset,
    format_summary,
    group_by_domain,
    load_dataset,
)
from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, format_names
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.blank_answers import BLANK_ANSWERS_HINT
from robustqa_jax.data.formats.containers import get_stem
from robustqa_jax.data.formats.signatures import CHECK_GENERATOR
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.split_discovery import SPLITS, find_sources, is_ignored_file
from robustqa_jax.errors import UserError
from robustqa_jax.runtime.tables import Table

MAX_LISTED_ENTRIES = 1000
MAX_LISTED_DOMAINS = 100


class _OutputPlan(NamedTuple):
    files: dict[str, Path]  # By split.
    stale_files: list[Path]  # Earlier outputs for the same `out` that would not be replaced.


def check(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    out: str | os.PathLike[str] | None = None,
    blank_answers: str = "",
) -> str:
    """Returns the report on `path`. With `out`, also writes the repaired data as SQuAD JSON.

    For `out="clean.json"`, data with several splits is written to `clean/train.json`,
    `clean/val.json` and `clean/test.json`, which `--data=clean` reads.
    """
    data_path = Path(os.path.expanduser(path))
    if out:  # Fails before the data is read.
        is_tfds = os.fspath(path).startswith(TFDS_PREFIX)
        _plan_output(data_path, Path(out), SPLITS if is_tfds else _list_splits(data_path))
    # The output would record the blank rows of an unfinished table as unanswerable.
    dataset = load_dataset(
        path, columns=columns, blank_answers=blank_answers, for_training=bool(out)
    )
    sections = [
        _format_length_table(dataset),
        _format_columns(dataset.diagnostics),
        format_summary(dataset, max_entries=MAX_LISTED_ENTRIES),
    ]
    if dataset.diagnostics[DiagnosticKind.UNFINISHED]:
        sections.append(f"Training rejects such a table by default. {BLANK_ANSWERS_HINT}")
    if not any(example.labelled for split in dataset.splits.values() for example in split):
        sections.append("No answers were found. If a column has them, pass --columns=answer=NAME.")
    if out:
        sections.append(_write_splits(dataset, _plan_output(data_path, Path(out), dataset.splits)))
    return "\n\n".join(sections)


def _list_splits(data_path: Path) -> list[str]:
    return list(find_sources(data_path, Diagnostics()))


def _plan_output(data_path: Path, out: Path, splits: Collection[str]) -> _OutputPlan:
    """Chooses and validates the output file of each split."""
    if get_stem(out) != out.name and not out.name.lower().endswith((".json", ".json.gz")):
        raise UserError(f"check writes SQuAD JSON, so --out={out} must end in .json.")
    directory = out.parent / get_stem(out)
    split_files = {split: directory / f"{split}.json" for split in SPLITS}
    uses_directory = len(splits) > 1 or (out == directory and out.is_dir())
    files = {split: split_files[split] if uses_directory else out for split in splits}
    for file in files.values():
        output_guard.check_output_path(file, output_guard.CHECKED_DATA, data=data_path)
    # If one split of an earlier output is the input, the other splits are not stale.
    is_input_directory = directory.resolve() in (data_path.resolve(), data_path.resolve().parent)
    stale_files = [
        file
        for file in ([out] if is_input_directory else [out, *split_files.values()])
        if file not in files.values()
        and output_guard.is_output_of_kind(file, output_guard.CHECKED_DATA)
        and not output_guard.is_input_file(file, data_path)
    ]
    if uses_directory and directory.is_dir():
        for entry in sorted(directory.iterdir()):
            if entry not in (*files.values(), *stale_files) and not is_ignored_file(entry):
                raise UserError(
                    f"--out={out} writes the splits to {directory}, where {entry.name} would be "
                    "read with them. Choose another path."
                )
    return _OutputPlan(files, stale_files)


def _write_splits(dataset: Dataset, plan: _OutputPlan) -> str:
    lines = []
    for split, examples in dataset.splits.items():
        write_squad(examples, plan.files[split], CHECK_GENERATOR)
        lines.append(f"Wrote {len(examples):,} questions to {plan.files[split]}")
    for file in plan.stale_files:
        try:
            file.unlink()
        except OSError as error:
            raise UserError(f"Can't remove the earlier output {file}: {error.strerror}.") from error
        lines.append(f"Removed the earlier output {file}")
    return "\n".join(lines)


def _format_columns(diagnostics: Diagnostics) -> str:
    """Lists the selected columns in the syntax of `--columns`, once per distinct selection."""
    tables_by_selection = collections.defaultdict(list)
    for table, selection in diagnostics.columns.items():
        pairs = [f"{field}={name}" for field, name in selection.items()]
        tables_by_selection[format_names(pairs, len(pairs))].append(table)
    return "\n".join(
        f"columns of {format_names(tables, 3, separator='; ')}: {selection}"
        for selection, tables in tables_by_selection.items()
    )


def _format_length_table(dataset: Dataset) -> str:
    header = ("split", "domain", "questions", "passages", "passage", "question", "answer")
    rows = []
    for split, examples in dataset.splits.items():
        groups = list(group_by_domain(examples).items())
        for domain, group in groups[:MAX_LISTED_DOMAINS]:
            rows.append([split, domain, *_format_lengths(group)])
        if len(groups) > MAX_LISTED_DOMAINS:
            rows.append([split, f"and {len(groups) - MAX_LISTED_DOMAINS:,} more"])
    notes = ["Lengths are in words: median / longest."]
    return str(Table(header, rows, len(header) - 1, notes, wrapping_columns=(1,)))


def _format_lengths(examples: list[Example]) -> list[str]:
    passages = {example.context for example in examples}
    return [
        f"{len(examples):,}",
        f"{len(passages):,}",
        _format_word_counts(passages),
        _format_word_counts(example.question for example in examples),
        _format_word_counts(example.answers[0] for example in examples if example.answers),
    ]


def _format_word_counts(texts: Iterable[str]) -> str:
    counts = [len(text.split()) for text in texts]
    return f"{statistics.median_low(counts):,} / {max(counts):,}" if counts else "-"
