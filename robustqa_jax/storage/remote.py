"""A local mirror of a run directory in cloud storage, and a lease that excludes other runs."""

import contextlib
import functools
import json
import logging
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from robustqa_jax import files
from robustqa_jax.errors import UserError
from robustqa_jax.storage import cache

_LEASE_FILE = ".lease"
_LEASE_SECONDS = 180.0
_RENEWALS_PER_LEASE = 6
_MIRROR_BYTES = 2 << 30  # Free space for an exported model and its predictions.
_DOWNLOAD_EXCLUSIONS = {"checkpoints", "compiled", "model", "domain_models", _LEASE_FILE, "", ".."}

logger = logging.getLogger(__name__)


def _open_filesystem(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of `url` and the path in it."""
    import fsspec

    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from error


@contextlib.contextmanager
def _translate_storage_errors(url: str, error_type: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (UserError, BlockingIOError):
        raise
    except Exception as error:  # gcsfs's HttpError derives directly from Exception.
        cause = str(error).partition("\n")[0]
        raise error_type(f"Cannot access {url} ({type(error).__name__}: {cause})") from error


def fetch_model(url: str) -> Path:
    """Returns a local copy of a model directory, or of a run directory's model."""
    filesystem, root = _open_filesystem(url.rstrip("/"))
    with _translate_storage_errors(url, UserError):
        names = {Path(name).name for name in filesystem.ls(root, detail=False)}
        if "domain_models" in names:
            raise UserError(f"{url} has a model for each domain. Specify one in its domain_models.")
        entries = filesystem.ls(f"{root}/model" if "model" in names else root, detail=True)
        sizes = {entry["name"]: entry["size"] for entry in entries if entry["type"] == "file"}
        key = cache.make_key(url, {name: filesystem.ukey(name) for name in sizes})
        directory = cache.reserve_directory("models", key, sum(sizes.values()))
        for name in sizes:
            _download_file_once(filesystem, name, directory / Path(name).name)
    return directory


@functools.cache
def _download_file_once(filesystem: Any, remote_path: str, local_path: Path) -> None:
    with files.write_atomically(local_path) as temporary_path:
        filesystem.get_file(remote_path, str(temporary_path))


class Mirror:
    """`path` is the local copy of the directory at `url`. Storage errors are raised as OSError."""

    def __init__(self, url: str):
        self._url = url
        self._filesystem, self._root = _open_filesystem(url)
        self.path = cache.reserve_directory("mirrors", cache.make_key(url), _MIRROR_BYTES)
        self.storage_path = url.removeprefix("file://")
        self._synced_mtimes: dict[str, int] = {}
        self._is_lease_lost = False

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Acquires the lease and downloads the directory.

        Buckets have no locks, so the lease has an expiry time and is renewed in the background.
        A host that restarts under the same name reacquires its lease immediately.

        Raises:
            BlockingIOError: Another host holds the lease.
        """
        with _translate_storage_errors(self._url):
            self._filesystem.makedirs(self._root, exist_ok=True)
            self._renew_lease()
        released = threading.Event()
        thread = threading.Thread(target=self._renew_lease_until, args=(released,), daemon=True)
        thread.start()
        try:
            with _translate_storage_errors(self._url):
                self._download_directory()
            yield
        finally:
            released.set()
            thread.join()
            if not self._is_lease_lost:
                with contextlib.suppress(Exception):  # An undeleted lease expires.
                    self._filesystem.rm_file(f"{self._root}/{_LEASE_FILE}")

    def _renew_lease(self) -> None:
        path, host = f"{self._root}/{_LEASE_FILE}", socket.gethostname()
        try:
            lease = json.loads(self._filesystem.cat_file(path))
        except (FileNotFoundError, json.JSONDecodeError):
            lease = {}
        if lease.get("host") != host and time.time() < lease.get("until", 0):
            raise BlockingIOError(f"The host {lease.get('host')} holds the lease of {self._url}.")
        lease = {"host": host, "until": time.time() + _LEASE_SECONDS}
        self._filesystem.pipe_file(path, json.dumps(lease).encode())

    def _renew_lease_until(self, released: threading.Event) -> None:
        while not self._is_lease_lost and not released.wait(_LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                self._renew_lease()
            except BlockingIOError as error:
                self._is_lease_lost = True
                logger.warning("%s This run's results will not be uploaded.", error)
            except Exception as error:
                logger.warning("Renewing the lease of %s failed (%s); retrying.", self._url, error)

    def _download_directory(self) -> None:
        """Replaces the mirror's content with that of the remote directory."""
        self._synced_mtimes.clear()
        for entry in self.path.iterdir():
            if not entry.name.startswith(".lock"):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        for remote_path in self._filesystem.find(self._root):
            name = remote_path.removeprefix(self._root).lstrip("/")
            if _DOWNLOAD_EXCLUSIONS.isdisjoint(name.split("/")) and not name.startswith(".lock"):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                self._filesystem.get_file(remote_path, str(self.path / name))
                self._synced_mtimes[name] = (self.path / name).stat().st_mtime_ns

    def upload(self) -> None:
        """Applies local deletions and changes. `results.json` marks completion, so it is last."""
        if self._is_lease_lost:
            raise UserError(f"Another host acquired the expired lease of {self._url}.")
        if not any(self.path.glob(".lock-*")):  # Do not propagate the deletion of the cache.
            raise UserError(f"The mirror {self.path} was deleted. Run the same command again.")
        mtimes = {
            path.relative_to(self.path).as_posix(): path.stat().st_mtime_ns
            for path in self.path.rglob("*")
            if path.is_file() and not path.name.startswith(".")
        }
        with _translate_storage_errors(self._url):
            for name in list(self._synced_mtimes):
                if not (self.path / name).exists():
                    with contextlib.suppress(FileNotFoundError):
                        self._filesystem.rm_file(f"{self._root}/{name}")
                    del self._synced_mtimes[name]
            for name in sorted(mtimes, key=_get_upload_rank):
                if self._synced_mtimes.get(name) != mtimes[name]:
                    remote_path = f"{self._root}/{name}"
                    self._filesystem.makedirs(remote_path.rpartition("/")[0], exist_ok=True)
                    self._filesystem.put_file(str(self.path / name), remote_path)
                    self._synced_mtimes[name] = mtimes[name]


def _get_upload_rank(name: str) -> int:
    return {"run.json": -1, "results.json": 1}.get(Path(name).name, 0)
