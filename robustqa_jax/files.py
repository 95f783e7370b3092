"""Atomic and checksummed file writes."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

_CHECKSUM_BYTES = 4


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path in the same directory, which replaces `path` on success."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A process id would not be unique among threads, or among hosts that share the directory.
    temporary_path = target.with_name(f".partial-{os.urandom(4).hex()}-{target.name}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_with_checksum(path: Path, content: bytes | memoryview) -> None:
    """Atomically writes a CRC-32 and `content` to a file that only its owner can read."""
    with write_atomically(path) as temporary_path:
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as file:
            file.writelines([zlib.crc32(content).to_bytes(_CHECKSUM_BYTES), content])


def read_with_checksum(path: Path) -> bytes | None:
    """Returns the content, or None if the file is unreadable or corrupt. Records the use time."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content if checksum == zlib.crc32(content).to_bytes(_CHECKSUM_BYTES) else None
