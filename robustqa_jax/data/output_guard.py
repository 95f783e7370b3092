"""Validates a command's output path before the command does any work.

An output may replace only an earlier output of its own kind, never an input, and must not change
how the data directory is read.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from robustqa_jax.data.diagnostics import Diagnostics
from robustqa_jax.data.formats import signatures
from robustqa_jax.data.formats.writers import check_regular_file
from robustqa_jax.data.split_discovery import Listing, find_sources, list_directory
from robustqa_jax.errors import UserError

_HEAD_BYTES = 4_000_000
_RUN_FILES = ("val.jsonl", "val_before.jsonl", "val_questions.json")  # In a run's predictions/.

type PathLike = str | os.PathLike[str]


class OutputKind(NamedTuple):
    """A kind of output file.

    Attributes:
        description: A noun phrase for messages.
        matches: Returns a true value if a file that starts with the given bytes is of this kind.
        is_ignored_as_data: Whether split discovery skips such files.
        is_training_data: Whether such a file may join the train split of the data directory.
    """

    description: str
    matches: Callable[[bytes], object]
    is_ignored_as_data: bool = False
    is_training_data: bool = False


PREDICTIONS = OutputKind("a predictions file", signatures.is_predictions, is_ignored_as_data=True)
REPORT = OutputKind("a report", signatures.is_report, is_ignored_as_data=True)
EDA_COPIES = OutputKind("an output of augment", signatures.is_eda_copies, is_training_data=True)
CHECKED_DATA = OutputKind("an output of check", signatures.is_checked_data)


def check_output_path(
    out: PathLike,
    kind: OutputKind,
    *,
    data: PathLike | None = None,
    inputs: Iterable[PathLike] = (),
) -> None:
    """Raises `UserError` unless it is safe to write an output of `kind` to `out`.

    Args:
        data: The command's data path: a file, a directory or `tfds:NAME`.
        inputs: Other files that the command reads.
    """
    path = Path(out)
    data_path = Path(os.path.expanduser(data)) if data else None
    try:
        check_regular_file(path)
        for input_path in filter(None, (data_path, *map(Path, inputs))):
            if _is_same_file(path, input_path):
                raise UserError(f"--out={out} would overwrite the input {input_path}.")
        # `augment` excludes its earlier output from the data directory that it reads.
        is_rewritable = kind.is_training_data and is_output_of_kind(path, kind)
        if data_path and not is_rewritable and is_input_file(path, data_path):
            raise UserError(f"--out={out} would overwrite a file of --data={data}.")
        if path.exists() and not is_output_of_kind(path, kind):
            raise UserError(
                f"--out={out} exists and is not {kind.description}. Choose another path, or "
                "delete the file."
            )
        _check_directory(path)
        if data_path and data_path.is_dir():
            _check_data_directory(path, kind, data_path)
    except OSError as error:
        raise UserError(f"Can't write {out}: {error.strerror or error}.") from error


def is_input_file(path: Path, data_path: Path) -> bool:
    """Returns whether reading `data_path` reads `path`."""
    splits = find_sources(data_path, Diagnostics()).values()
    return any(_is_same_file(path, file) for sources in splits for file, _ in sources)


def _is_same_file(first: Path, second: Path) -> bool:
    """Follows symbolic links, and detects hard links."""
    return first.exists() and second.exists() and first.samefile(second)


def is_output_of_kind(path: Path, kind: OutputKind) -> bool:
    """An empty file, such as `mktemp` creates, is of every kind."""
    if not path.is_file():
        return False
    head = signatures.read_head(path, _HEAD_BYTES)
    return not head or bool(kind.matches(head))


def _check_directory(path: Path) -> None:
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise UserError(f"Can't write {path}: {directory} is not a writable directory.")
    for file in (path, path.resolve()):
        is_run_file = file.parent.name == "predictions" and file.name in _RUN_FILES
        if is_run_file and (file.parents[1] / "run.json").exists():
            raise UserError(f"--out={path} is a file of a run directory. Choose another path.")
        # A tokenizer's JSON files can't be distinguished from `{id: answer}` predictions.
        is_model_directory = (file.parent / "config.json").exists() and any(
            file.parent.glob("*.safetensors")
        )
        if is_model_directory and file.suffix.lower() == ".json":
            raise UserError(
                f"--out={path} is a JSON file in the model directory {file.parent}. "
                "Choose another directory."
            )


def _check_data_directory(path: Path, kind: OutputKind, data_path: Path) -> None:
    """Compares the splits that `data_path` has now with those it would have with `path`."""
    target = path.parent.resolve() / path.name

    def list_with_output(directory: Path) -> Listing:
        listing = list_directory(directory) if directory.exists() else {}
        if (resolved := directory.resolve()) in target.parents:
            name, *remainder = target.relative_to(resolved).parts
            if remainder or not kind.is_ignored_as_data:
                listing[directory / name] = bool(remainder)
        return listing

    def find_splits(list_entries: Callable[[Path], Listing]) -> dict[Path, str]:
        sources = find_sources(data_path, Diagnostics(), list_entries=list_entries)
        return {file.resolve(): split for split in sources for file, _ in sources[split]}

    current_splits = find_splits(list_directory)
    try:
        planned_splits = find_splits(list_with_output)
    except UserError:
        planned_splits = {}
    if kind.is_training_data and planned_splits.get(path.resolve()) == "train":
        current_splits[path.resolve()] = "train"
    if planned_splits != current_splits or any(file in target.parents for file in current_splits):
        location = "in its train split or outside it" if kind.is_training_data else "outside it"
        raise UserError(
            f"--out={path} would change how --data={data_path} is read. Choose a path {location}."
        )
