"""Assigns the files of a directory to splits and domains."""

import collections
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics, format_names
from robustqa_jax.data.formats import signatures
from robustqa_jax.data.formats.arrow import is_saved_dataset
from robustqa_jax.data.formats.containers import get_stem
from robustqa_jax.errors import UserError

SPLITS = ("train", "val", "test")

_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | (
    dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
)
_SPLIT_WORD = re.compile(rf"(?:^|[-_. ])({'|'.join(_SPLIT_NAMES)})(?=$|[-_. ])", re.IGNORECASE)
_SHARD_OR_VERSION = re.compile(r"[-_](\d+-of-\d+.*|v\d+(\.\d+)+)$")
_IGNORED_NAME = re.compile(
    r"[.]|~\$|__|(readme|licen[sc]e|notice)(\.\w+)?$|.*\.md$|(thumbs\.db|desktop\.ini)$"
    r"|dataset_(infos?|dict)\.json$",
    re.IGNORECASE,
)
_HEAD_BYTES = 65_536

type Listing = dict[Path, bool]  # For each entry of a directory, whether it is a subdirectory.


class Source(NamedTuple):
    file: Path  # A file, or the directory of a saved dataset.
    domain: str


def list_directory(directory: Path) -> Listing:
    try:
        return {entry: entry.is_dir() for entry in directory.iterdir()}
    except OSError as error:
        raise UserError(f"{directory} can't be read: {error.strerror}.") from error


def find_sources(
    path: Path,
    diagnostics: Diagnostics,
    exclude: Path | None = None,
    list_entries: Callable[[Path], Listing] = list_directory,
) -> dict[str, list[Source]]:
    """Returns the files of each split of `path`. Data without a split is `train`.

    Args:
        exclude: A file to ignore if it is in the directory `path`.
        list_entries: Lists a directory. The output guard passes one that adds a planned file.
    """
    if not path.is_dir():
        return {"train": [Source(path, get_stem(path))]}
    if is_saved_dataset(path):
        return {"train": [Source(path, path.resolve().name)]}

    def list_visible(directory: Path) -> Listing:
        return {
            entry: is_directory
            for entry, is_directory in sorted(list_entries(directory).items())
            if not _IGNORED_NAME.match(entry.name)
            and not (exclude and entry.resolve() == exclude.resolve())
        }

    def list_files(directory: Path) -> list[Path]:
        if is_saved_dataset(directory):
            return [directory]
        files = []
        for entry, is_directory in list_visible(directory).items():
            if is_saved_dataset(entry) if is_directory else not _is_output_file(entry):
                files.append(entry)
            else:
                diagnostics.add(DiagnosticKind.SKIPPED, entry)
        return files

    entries = list_visible(path)
    directories = [entry for entry in entries if entries[entry] and parse_split_name(entry.name)]
    # RobustQA stores its source data (`indomain_train`) next to the target's (`oodomain_train`).
    directories = [
        directory for directory in directories if directory.name.startswith("oodomain")
    ] or directories
    if directories:
        for entry in entries:
            if entry not in directories:
                diagnostics.add(DiagnosticKind.SKIPPED, entry)
        splits = {
            file: parse_split_name(directory.name)
            for directory in directories
            for file in list_files(directory)
        }
    else:
        splits = _infer_splits_from_names(list_files(path))
    if not splits:
        raise UserError(f"{path} contains no data files, directly or under train/, val/ or test/.")
    return _assign_domains(splits, path.resolve().name)


def parse_split_name(name: str) -> str:
    """Returns the split in a name such as `dev-v1.1` or `oodomain_train`, or ""."""
    words = _SPLIT_WORD.findall(name)
    return _SPLIT_NAMES[words[-1].lower()] if words else ""


def is_ignored_file(path: Path) -> bool:
    """Returns whether `find_sources` would not read `path` as data."""
    return bool(_IGNORED_NAME.match(path.name)) or _is_output_file(path)


def _is_output_file(file: Path) -> bool:
    head = signatures.read_head(file, _HEAD_BYTES) if file.is_file() else b""
    return signatures.is_predictions(head) or signatures.is_report(head)


def _assign_domains(splits: dict[Path, str], default_domain: str) -> dict[str, list[Source]]:
    # `law_train` and `law_val` are the domain `law`, but a stem that occurs in several split
    # directories, such as `driver_training`, is the domain name unchanged.
    stem_counts = collections.Counter(map(get_stem, splits))
    sources = collections.defaultdict(list)
    for file, split in splits.items():
        domain = get_stem(file)
        if split and split == parse_split_name(domain) and stem_counts[domain] == 1:
            domain = _remove_split_name(domain) or default_domain
        sources[split or "train"].append(Source(file, domain))
    return {split: sources[split] for split in SPLITS if split in sources}


def _infer_splits_from_names(files: list[Path]) -> dict[Path, str]:
    """Returns each file's split, or "" for all if the match is incidental, as in `blood_test`."""
    splits = {file: parse_split_name(get_stem(file)) for file in files}
    has_bare_name = any(
        split and not _remove_split_name(get_stem(file)) for file, split in splits.items()
    )
    if not has_bare_name and len(set(splits.values()) - {""}) < 2:
        return dict.fromkeys(files, "")
    if unassigned_names := [file.name for file in files if not splits[file]]:
        raise UserError(
            f"In {files[0].parent}, some file names contain a split name, but not: "
            f"{format_names(unassigned_names)}. Move the data into train/ and val/ directories."
        )
    return splits


def _remove_split_name(name: str) -> str:
    return _SPLIT_WORD.sub("", _SHARD_OR_VERSION.sub("", name)).strip("-_. ")
