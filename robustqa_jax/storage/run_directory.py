"""The directory of a run or a sweep: its lock, its identity and atomic writes to it."""

import contextlib
import copy
import hashlib
import json
import os
import secrets
import shutil
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
import jax
from ml_collections import ConfigDict

from robustqa_jax import files
from robustqa_jax.config import DEFAULT_FIELDS, Fields, LayeredConfig, flatten_config
from robustqa_jax.errors import UserError
from robustqa_jax.runtime import sharding
from robustqa_jax.storage.remote import Mirror

FORMAT_VERSION = 1

_OUTPUTS = (
    *("config.json", "results.json", "metrics.jsonl", "diverged.json", "cross_validation.json"),
    *("sweep.json", "sweep.csv", "report.html"),
    *("model", "domain_models", "checkpoints", "predictions"),
)
_RUNTIME_SECTIONS = ("checkpoint.", "device.", "log.")
_DATA_PATH_FIELDS = ("data.target", "data.source")
_MODEL_PATH_FIELDS = ("model.name", "distill.teacher")
_HASH_MISMATCHES = {
    "data": "on different data",
    "source": "on different data",
    "model": "on different model weights",
    "teacher": "with a different distill.teacher",
}
_EARLIER_RELEASE_NOTE = (
    ", or on data that an earlier release read or split differently (report and predict still "
    "open it)"
)


class StoredSettings(NamedTuple):
    """The config of an existing run. Release 0.4.0 recorded no preset and no overrides."""

    fields: Fields
    preset_name: str | None
    override_names: list[str]


def is_invocation_field(name: str) -> bool:
    """Whether a field describes where and how a run executes, and not its result."""
    return name.startswith(_RUNTIME_SECTIONS) or name in _DATA_PATH_FIELDS


def escape_path_component(text: str) -> str:
    name = urllib.parse.quote(text, safe="=,+").replace("..", "%2E%2E")
    if len(name) > 150:
        name = f"{name[:110]}-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return name if name.strip(".") else "_" + name


def generate_workdir(prefix: str) -> str:
    """A unique path under `runs/`, identical on every host."""
    now, suffix = sharding.broadcast_from_primary(int(time.time()), secrets.randbits(24))
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    return str(Path("runs", f"{prefix}-{timestamp}-{suffix:06x}"))


class RunDirectory:
    """`path` is always local. For a URL it is a mirror, which `publish` uploads.

    Only the primary host writes. Every host must call the methods that read, in the same order.
    """

    def __init__(self, workdir: str | os.PathLike[str]):
        self.name = os.fspath(workdir).rstrip("/") or "/"
        self.is_primary = jax.process_index() == 0
        self._mirror = Mirror(self.name) if "://" in self.name else None
        self.path = self._mirror.path if self._mirror else Path(self.name).expanduser().resolve()
        self._storage_path = self._mirror.storage_path if self._mirror else str(self.path)
        self._needs_lease = self._mirror is not None

    @property
    def checkpoint_path(self) -> str:
        """Every host writes checkpoints directly to storage, bypassing the mirror."""
        return f"{self._storage_path}/checkpoints"

    def get_subdirectory(self, name: str) -> Self:
        """A run directory inside this one, which shares its lease and its mirror."""
        child = copy.copy(self)
        child.name, child.path = f"{self.name}/{name}", self.path / name
        child._storage_path, child._needs_lease = f"{self._storage_path}/{name}", False
        return child

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory if necessary, and excludes other runs from it."""
        with contextlib.ExitStack() as stack:
            cause = ""
            try:
                if self.is_primary:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                    if self._mirror and self._needs_lease:
                        stack.enter_context(self._mirror.hold_lease())
                    for partial_path in list(self.path.glob(".partial-*")):
                        shutil.rmtree(
                            partial_path
                        ) if partial_path.is_dir() else partial_path.unlink()
            except (filelock.Timeout, BlockingIOError):
                cause = "another run is using it"
            except OSError as error:
                cause = error.strerror or str(error)
            if sharding.reduce_any(bool(cause))[0]:
                raise UserError(f"Can't use --workdir={self.name}: {cause or 'see host 0'}.")
            if jax.process_count() > 1 and not self._mirror:
                self._require_shared_filesystem()
            yield

    def _require_shared_filesystem(self) -> None:
        """Without one, Orbax would wait indefinitely for the other hosts' checkpoint shards."""
        marker = self.path / f".partial-{sharding.broadcast_from_primary(os.getpid())[0]}"
        if self.is_primary:
            marker.touch()
        sharding.reduce_any(False)  # Barrier.
        (is_missing,) = sharding.reduce_any(not marker.exists())
        marker.unlink(missing_ok=True)
        if is_missing:
            raise UserError(
                f"The hosts don't share {self.name}. Use a --workdir on a shared disk, or gs://."
            )

    def check_separate_from_data(self, config: ConfigDict) -> None:
        """Raises if the run's files would be written where a later command reads data files."""
        for name in _DATA_PATH_FIELDS:
            path = flatten_config(config)[name]
            data = Path(path).expanduser().resolve()
            has_data_files = self.path.parent == data and not (self.path / "run.json").exists()
            if path and (self.path == data or (has_data_files and any(self.path.glob("[!.]*")))):
                raise UserError(
                    f"--workdir={self.name} is part of {name}={path}. Choose another --workdir."
                )

    def read_settings(self) -> StoredSettings | None:
        """The stored config, if there is one. It creates no local directory."""
        with self.lock() if self._needs_lease else contextlib.nullcontext():
            if not (self.contains("run.json") and self.contains("config.json")):
                return None
            manifest = self.read_json("run.json")
            return StoredSettings(
                self._read_fields(), manifest.get("preset"), manifest.get("overrides", [])
            )

    def _read_fields(self) -> Fields:
        """A field that was added after the run was made had the behavior of its default."""
        return {**DEFAULT_FIELDS, **flatten_config(self.read_json("config.json"))}

    def check_identity(self, config: ConfigDict, identity: Mapping[str, Any]) -> None:
        """Raises unless the directory is new, or contains a run with `config` and `identity`."""
        if mismatch := self._find_mismatch(config, identity):
            raise UserError(f"{self.name} {mismatch}. Choose another --workdir.")

    def _find_mismatch(self, config: ConfigDict, identity: Mapping[str, Any]) -> str:
        if not self.contains("run.json"):
            name = next((name for name in _OUTPUTS if self.contains(name)), None)
            return f"is not a run directory, and its {name} would be overwritten" if name else ""
        manifest = self.read_json("run.json")
        if (version := manifest.get("format")) != FORMAT_VERSION:
            return f"has format {version}, and this release reads format {FORMAT_VERSION}"
        is_sweep = "swept" in manifest
        if manifest.get("swept") != identity.get("swept"):
            swept = ", ".join(manifest.get("swept") or ["seeds"])
            return f"contains a sweep over {swept}" if is_sweep else "contains a single run"
        requested = flatten_config(config)
        stored = self._read_fields() if self.contains("config.json") else requested
        for name, value in requested.items():
            # Model and data paths may change, because their content hashes are compared instead.
            if stored[name] != value and not (
                is_invocation_field(name) or name in _MODEL_PATH_FIELDS
            ):
                difference = f"{name} is {stored[name]!r}, not {value!r}"
                return f"contains a run with a different config: {difference}"
        for key, description in _HASH_MISMATCHES.items():
            # In a sweep, only some points may use the source or a teacher.
            is_unused = is_sweep and None in (manifest.get(key), identity.get(key))
            if manifest.get(key) != identity.get(key) and not is_unused:
                is_reinterpreted = key in ("data", "source") and "preset" not in manifest
                return f"contains a run {description}" + is_reinterpreted * _EARLIER_RELEASE_NOTE
        return ""

    def initialize(
        self, config: ConfigDict, layers: LayeredConfig, identity: Mapping[str, Any]
    ) -> None:
        """Writes the config and its provenance, or checks them against those already stored."""
        self.check_identity(config, identity)
        if not self.contains("config.json"):
            provenance = {"preset": layers.preset_name, "overrides": sorted(layers.overrides)}
            self.write_json("run.json", {"format": FORMAT_VERSION, **identity, **provenance})
            self.write_json("config.json", config.to_dict())
            self.publish()

    def contains(self, name: str) -> bool:
        return sharding.reduce_any(self.is_primary and os.path.exists(self.path / name))[0]

    def read_json(self, name: str) -> dict[str, Any]:
        """The primary host's copy of the file, on every host."""
        with sharding.synchronize_errors(f"Reading {self.name}/{name}"):
            content = (self.path / name).read_bytes() if self.is_primary else b""
        if jax.process_count() > 1:
            (size,) = sharding.broadcast_from_primary(len(content))
            content = bytes(sharding.broadcast_from_primary(*content.ljust(size)))
        try:
            return json.loads(content)
        except ValueError as error:
            raise UserError(f"{self.name}/{name} is corrupt: {error}.") from error

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        with sharding.synchronize_errors(f"Writing {self.name}/{name}"):
            if self.is_primary:
                with files.write_atomically(self.path / name) as temporary_path:
                    temporary_path.write_text(json.dumps(content, indent=2) + "\n")

    def delete_file(self, name: str) -> None:
        if self.is_primary:
            (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def write_directory(self, name: str) -> Iterator[Path]:
        """Yields a temporary directory, which is renamed to `name` if the block succeeds."""
        temporary_path = self.path / f".partial-{name}"
        temporary_path.mkdir()
        yield temporary_path
        shutil.rmtree(self.path / name, ignore_errors=True)  # From a run killed after this rename.
        temporary_path.rename(self.path / name)

    def publish(self) -> None:
        if self._mirror and self.is_primary:
            self._mirror.upload()
