"""Loads a data path as train, val and test examples."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, UniqueIds, format_names
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.blank_answers import check_blank_answers, check_tables_finished
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.split_discovery import SPLITS, Source, find_sources, parse_split_name
from robustqa_jax.data.splits import count_shared_passages, split_holdout
from robustqa_jax.errors import UserError

logger = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"

_ALWAYS_REPORTED_KINDS = (
    DiagnosticKind.REPAIRED,
    DiagnosticKind.UNALIGNED,
    DiagnosticKind.REPEATED,
)
_COUNT_ONLY_KINDS = (
    DiagnosticKind.REPAIRED,
    DiagnosticKind.LOCATED,
    DiagnosticKind.BLANK,
    DiagnosticKind.FILLED,
)
_STREAM_WARNINGS = (
    DiagnosticKind.REPEATED,
    DiagnosticKind.FILLED,
    DiagnosticKind.EMPTY,
    DiagnosticKind.SKIPPED,
)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The examples of each split. Ids are unique within a split."""

    train: list[Example]
    val: list[Example]
    test: list[Example]
    diagnostics: Diagnostics = dataclasses.field(default_factory=Diagnostics)
    val_held_out: bool = False

    @property
    def splits(self) -> dict[str, list[Example]]:
        """The non-empty splits."""
        return {split: getattr(self, split) for split in SPLITS if getattr(self, split)}


def load_dataset(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    hold_out: float = 0.0,
    blank_answers: str = "",
    for_training: bool = False,
    columns_optional: bool = False,
    exclude: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Reads a file, a directory or `tfds:NAME`. Data without a split is `train`.

    Args:
        columns: Column names by field, for those that differ from the defaults.
        hold_out: If there is no val split, the fraction of each domain that becomes one. The
            choice is by passage and is deterministic.
        blank_answers: The meaning of a blank answer cell: "unanswerable", "unlabelled" or "".
        for_training: Whether to reject a table that ends in a long run of blank answers, unless
            `blank_answers` is set.
        columns_optional: Whether files that lack the `columns` are read by the default names.
        exclude: A file of the directory `path` that is not read.
    """
    if not 0 <= hold_out < 1:
        raise UserError(f"hold_out ({hold_out}) must be >= 0 and < 1.")
    diagnostics = Diagnostics()
    splits = _open_splits(
        path,
        diagnostics,
        blank_answers,
        exclude=Path(exclude) if exclude else None,
        columns=columns,
        columns_optional=columns_optional,
    )
    train, val, test = (list(_intern_passages(splits.get(split, ()))) for split in SPLITS)
    if for_training:
        check_tables_finished(diagnostics)
    if val or not hold_out:
        return Dataset(train, val, test, diagnostics)
    if not any(example.labelled for example in train):
        raise UserError(
            f"{path} has no labelled training questions. "
            "If its answers are in a column with an unusual name, pass --columns=answer=NAME."
        )
    train, val = split_holdout(train, hold_out)
    if not val:
        raise UserError(
            f"{path} has no val split, and none can be held out because no domain has two "
            "distinct labelled passages, excluding EDA copies. Add questions about other passages, "
            "or a val/ directory."
        )
    return Dataset(train, val, test, diagnostics, val_held_out=True)


def _intern_passages(examples: Iterable[Example]) -> Iterator[Example]:
    """Makes equal passages share one string, even if their questions are not consecutive."""
    passages: dict[str, str] = {}
    for example in examples:
        context = passages.setdefault(example.context, example.context)
        yield (
            example if context is example.context else dataclasses.replace(example, context=context)
        )


def stream_examples(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    diagnostics: Diagnostics | None = None,
    *,
    blank_answers: str = "",
) -> Iterator[Example]:
    """Streams a file, a directory of files, or the val split (else test) of a split directory."""
    diagnostics = diagnostics or Diagnostics()
    splits = _open_splits(path, diagnostics, blank_answers, columns=columns)
    split = next(split for split in ("val", "test", "train") if split in splits)
    if len(splits) > 1:
        logger.info("Using the %s split of %s.", split, path)
    examples = _warn_when_exhausted(splits[split], path, diagnostics)
    # Reading the first example eagerly raises most errors before the caller loads a model.
    return itertools.chain(list(itertools.islice(examples, 1)), examples)


def _warn_when_exhausted(
    examples: Iterable[Example], path: object, diagnostics: Diagnostics
) -> Iterator[Example]:
    yield from examples
    for kind in _STREAM_WARNINGS:
        if diagnostics[kind]:
            logger.warning("%s: %s", path, diagnostics.format_kind(kind))


def _open_splits(
    path: str | os.PathLike[str],
    diagnostics: Diagnostics,
    blank_answers: str,
    exclude: Path | None = None,
    **reader_options: Any,
) -> Mapping[str, Iterable[Example]]:
    check_blank_answers(blank_answers)
    name = os.fspath(path)
    if not name:
        raise UserError("The data path is empty.")
    if name.startswith(TFDS_PREFIX):
        return _load_tfds_splits(name.removeprefix(TFDS_PREFIX), diagnostics)

    def read_split(split: str, sources: list[Source]) -> Iterator[Example]:
        ids = UniqueIds(diagnostics)
        for file, domain in sources:
            yield from read_examples(
                file,
                diagnostics=diagnostics,
                domain=domain,
                ids=ids,
                blank_answers=blank_answers,
                labels_optional=split == "test",
                **reader_options,
            )

    sources_by_split = find_sources(Path(os.path.expanduser(name)), diagnostics, exclude)
    return {split: read_split(split, sources) for split, sources in sources_by_split.items()}


def _load_tfds_splits(name: str, diagnostics: Diagnostics) -> dict[str, list[Example]]:
    from robustqa_jax.data.sources.tfds import load_tfds

    splits: dict[str, list[Example]] = {}
    ids = {split: UniqueIds(diagnostics) for split in SPLITS}
    for tfds_split, examples in load_tfds(name, diagnostics).items():
        split = parse_split_name(tfds_split) or "train"
        splits.setdefault(split, []).extend(
            dataclasses.replace(example, id=ids[split].allocate_id(example.id))
            for example in examples
        )
    return splits


def compute_fingerprint(examples: Iterable[Example]) -> str:
    """Hashes the examples' content and order. Run directories store the value, so it is stable."""
    hash_context = functools.cache(lambda text: hashlib.sha256(text.encode()).hexdigest())
    digest = hashlib.sha256()
    for example in examples:
        fields = (
            example.id,
            example.domain,
            example.question,
            example.answers,
            example.spans,
            example.labelled,
        )
        digest.update(f"{hash_context(example.context)}{fields!a}".encode())
    return digest.hexdigest()[:16]


def group_by_domain(examples: Iterable[Example]) -> dict[str, list[Example]]:
    groups = collections.defaultdict(list)
    for example in examples:
        groups[example.domain].append(example)
    return dict(sorted(groups.items()))


def format_summary(dataset: Dataset, *, max_entries: int = 5) -> str:
    """Formats the counts that training and `check` print, with `max_entries` entries per kind."""
    lines = []
    for split, examples in dataset.splits.items():
        domains = [f"{name} {len(group):,}" for name, group in group_by_domain(examples).items()]
        note = " (held out by passage)" if split == "val" and dataset.val_held_out else ""
        domain_counts = format_names(domains, max(max_entries, 12))
        lines.append(f"{split}{note}: {len(examples):,} questions ({domain_counts})")
    lines += [
        dataset.diagnostics.format_kind(kind, 0 if kind in _COUNT_ONLY_KINDS else max_entries)
        for kind in DiagnosticKind
        if dataset.diagnostics[kind] or kind in _ALWAYS_REPORTED_KINDS
    ]
    examples = dataset.train + dataset.val + dataset.test
    lines.append(f"unanswerable questions: {sum(example.unanswerable for example in examples):,}")
    if unlabelled_count := sum(not example.labelled for example in examples):
        lines.append(f"unlabelled questions: {unlabelled_count:,}")
    if spanless_count := sum(bool(example.answers and not example.spans) for example in examples):
        lines.append(
            f"questions with no placed label (scored, but not trained on): {spanless_count:,}"
        )
    if dataset.train and dataset.val:
        shared_count = count_shared_passages(dataset.train, dataset.val)
        lines.append(f"passages shared by train and val: {shared_count:,}")
    return "\n".join(lines)
