"""The disk cache: checksummed arrays, compiled programs and mirrors, under one size limit.

`ROBUSTQA_CACHE` sets the root directory and `ROBUSTQA_CACHE_GIB` the limit. The root may contain
unrelated files, so entries are stored in a private subdirectory, as `KIND/NAME`.
"""

import atexit
import collections
import dataclasses
import errno
import functools
import hashlib
import io
import json
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import platformdirs

from robustqa_jax import files
from robustqa_jax.errors import UserError

# Increment when a code change alters the value that an existing key should map to.
CACHE_VERSION = 1
DEFAULT_LIMIT_GIB = 10.0
# Downloaded datasets. Users pass these paths to `--data`, so they are never evicted.
DATASETS_KIND = "robustqa"

_PRIVATE_DIRECTORY = "robustqa-entries"
_MIN_FREE_BYTES = 64 << 20
_DATASET_FILE = re.compile(
    r"(target|source)/(train|val|test)/"
    r"(duorc|race|relation_extraction|squad|newsqa|nat_questions)\.jsonl"
)
# Release 0.4.0 stored its entries directly in the root, where only their names identify them.
_LEGACY_ENTRY_NAMES = {
    "logits": r"[0-9a-f]{32}\.npy",
    "windows": r"[0-9a-f]{32}\.npz",
    "base": r"[0-9a-f]{32}\.safetensors",
    "compiled": r"p?jit_.*-[0-9a-f]{64}-cache",
    "mirrors": r"[0-9a-f]{32}(\.model)?",
}

logger = logging.getLogger(__name__)
_held_locks: dict[Path, filelock.BaseFileLock] = {}


def make_key(*components: Any) -> str:
    """Returns a hash of `components` and `CACHE_VERSION` that is stable across processes."""
    text = json.dumps(_canonicalize_value((CACHE_VERSION, components)))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _canonicalize_value(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return _canonicalize_value(value.item())
    if isinstance(value, tuple | list):
        return [_canonicalize_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(_canonicalize_value, value), key=json.dumps)}
    if isinstance(value, Mapping):
        return {"mapping": sorted(map(_canonicalize_value, value.items()), key=json.dumps)}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {type(value).__name__: _canonicalize_value(fields)}
    raise TypeError(f"A cache key cannot contain a value of type {type(value).__name__}.")


def load_arrays(kind: str, key: str) -> dict[str, np.ndarray] | None:
    """Returns the arrays stored under `key`, or None if the entry is missing or corrupt."""
    content = files.read_with_checksum(_get_array_path(kind, key))
    if content is None:
        return None
    with np.load(io.BytesIO(content)) as arrays:
        return dict(arrays)


def save_arrays(kind: str, key: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Stores arrays of NumPy's built-in dtypes. An unwritable cache only logs a warning."""
    host_arrays: dict[str, Any] = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in host_arrays.items():
        if array.dtype.kind in "OV":  # The NPY format would reload bfloat16 as raw bytes.
            raise TypeError(f"The array {name!r} has the unsupported dtype {array.dtype}.")
    buffer = io.BytesIO()
    np.savez(buffer, **host_arrays)
    content, limit = buffer.getbuffer(), _get_size_limit()
    if len(content) >= limit:
        return
    try:
        _create_directory(_get_root(), kind, len(content))
        files.write_with_checksum(_get_array_path(kind, key), content)
    except OSError as error:
        _warn_unwritable(_get_root(), error.strerror)
    _evict_entries(_get_root(), limit)


def get_cache_directory(kind: str, required_bytes: int = 0) -> Path:
    """Returns a writable directory, under the temporary directory if the cache is unusable."""
    limit = _get_size_limit()
    for root in _get_root(), _get_fallback_root():
        try:
            directory = _create_directory(root, kind, required_bytes)
        except OSError as error:
            _warn_unwritable(root, error.strerror)
        else:
            _schedule_eviction(root, limit)
            return directory
    return Path(tempfile.mkdtemp(prefix="robustqa-"))


def reserve_directory(kind: str, key: str, required_bytes: int = 0) -> Path:
    """Returns a directory entry that is neither evicted nor cleared while this process runs."""
    directory = get_cache_directory(kind, required_bytes) / key
    if directory not in _held_locks or not Path(_held_locks[directory].lock_file).exists():
        lock = filelock.FileLock(directory / f".lock-{os.urandom(8).hex()}", thread_local=False)
        lock.acquire()
        _held_locks[directory] = lock
    return directory


def get_dataset_directories() -> list[Path]:
    """Returns the directories that may contain downloaded datasets, without creating them."""
    return [root / DATASETS_KIND for root in _list_roots()]


def get_cache_sizes() -> dict[str, int]:
    """Returns the size in bytes of each kind of entry."""
    sizes: collections.Counter[str] = collections.Counter()
    for root in _list_roots():
        for kind, path in (*_list_entries(root), *_list_dataset_files(root)):
            sizes[kind] += _measure_entry(path)[1]
    return dict(sorted(sizes.items()))


def clear_cache() -> None:
    """Deletes all entries and downloaded datasets, except directories that are in use."""
    for root in _list_roots():
        for _, path in (*_list_entries(root), *_list_dataset_files(root)):
            _delete_entry(path)


def _get_root() -> Path:
    root = os.environ.get("ROBUSTQA_CACHE") or platformdirs.user_cache_dir("robustqa_jax")
    return Path(os.path.abspath(os.path.expanduser(root)))


def _get_fallback_root() -> Path:
    return Path(tempfile.gettempdir(), f"robustqa-cache-{make_key(str(_get_root()))[:12]}")


def _list_roots() -> list[Path]:
    fallback = _get_fallback_root()
    return [_get_root(), *([fallback] if _is_owned_by_user(fallback) else [])]


def _get_array_path(kind: str, key: str) -> Path:
    return _get_root() / _PRIVATE_DIRECTORY / kind / f"{key}.v{CACHE_VERSION}"


def _get_size_limit() -> float:
    text = os.environ.get("ROBUSTQA_CACHE_GIB") or str(DEFAULT_LIMIT_GIB)
    try:
        gibibytes = float(text)
    except ValueError:
        gibibytes = math.nan
    if not gibibytes >= 0:
        raise UserError(f"ROBUSTQA_CACHE_GIB ({text!r}) must be a number >= 0.")
    return gibibytes * 2**30


def _is_owned_by_user(path: Path) -> bool:
    try:
        return not hasattr(os, "geteuid") or path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _create_directory(root: Path, kind: str, required_bytes: int) -> Path:
    """Creates the directory of `kind`, and raises OSError unless it is writable."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if root not in _list_roots():
        raise OSError(errno.EACCES, "Owned by another user")
    private_directory = root / _PRIVATE_DIRECTORY
    private_directory.mkdir(mode=0o700, exist_ok=True)
    if private_directory.stat().st_mode & 0o077:
        private_directory.chmod(0o700)
    directory = root / kind if kind == DATASETS_KIND else private_directory / kind
    directory.mkdir(exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()
    if shutil.disk_usage(directory).free < required_bytes + _MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, "Not enough free space")
    return directory


@functools.cache
def _warn_unwritable(root: Path, cause: str | None) -> None:
    logger.warning("The cache %s is not writable (%s). Set ROBUSTQA_CACHE to move it.", root, cause)


def _list_children(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except OSError:
        return []


def _list_entries(root: Path) -> Iterator[tuple[str, Path]]:
    """Yields the kind and path of each evictable entry."""
    for directory in _list_children(root / _PRIVATE_DIRECTORY):
        yield from ((directory.name, path) for path in _list_children(directory))
    for kind, pattern in _LEGACY_ENTRY_NAMES.items():
        paths = _list_children(root / kind)
        yield from ((kind, path) for path in paths if re.fullmatch(pattern, path.name))


def _list_dataset_files(root: Path) -> Iterator[tuple[str, Path]]:
    directory = root / DATASETS_KIND
    for path in directory.glob("*/*/*.jsonl"):
        if _DATASET_FILE.fullmatch(path.relative_to(directory).as_posix()):
            yield DATASETS_KIND, path


def _measure_entry(path: Path) -> tuple[float, int]:
    """Returns the time of last use and the size in bytes of a file or directory."""
    try:
        paths = [child for child in path.rglob("*") if child.is_file()] if path.is_dir() else [path]
        statuses = [child.lstat() for child in paths]
    except OSError:  # Another process deleted it.
        return 0.0, 0
    last_use = max((status.st_mtime for status in statuses), default=0.0)
    return last_use, sum(status.st_size for status in statuses)


def _delete_entry(path: Path) -> bool:
    """Returns False if the entry is locked by a running process or cannot be deleted."""
    try:
        if path.is_dir() and not path.is_symlink():
            for lock_path in list(path.glob(".lock*")):
                filelock.FileLock(lock_path, timeout=0).acquire().lock.release()
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError:  # Includes filelock.Timeout.
        return False
    return True


def _evict_entries(root: Path, limit: float) -> None:
    """Deletes the least recently used entries until the total size is at most `limit`."""
    entries = sorted((*_measure_entry(path), path) for _, path in _list_entries(root))
    total_size = sum(size for _, size, _ in entries)
    for _, size, path in entries:
        if total_size <= limit:
            break
        if _delete_entry(path):
            total_size -= size


@functools.cache
def _schedule_eviction(root: Path, limit: float) -> None:
    """Applies the limit at exit, to files that other code wrote into the cache's directories."""

    def evict_at_exit() -> None:
        for lock in _held_locks.values():
            lock.release()
        _evict_entries(root, limit)

    atexit.register(evict_at_exit)
