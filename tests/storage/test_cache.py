import dataclasses
import errno
import os
import shutil
import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest

from robustqa_jax.errors import UserError
from robustqa_jax.storage import cache
from tests.conftest import ROOT

HEX_NAME = "0123456789abcdef" * 2
KILOBYTE_ARRAYS = {"values": np.zeros(1000, np.uint8)}


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUSTQA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "cache"


def set_limit(monkeypatch, byte_count):
    monkeypatch.setenv("ROBUSTQA_CACHE_GIB", str(byte_count / 2**30))


def write_file(path, size=1000, last_use=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (last_use, last_use))
    return path


def run_python(code, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    code = f"from robustqa_jax.storage import cache\n{code}"
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int
    names: tuple = ()


def test_key_is_stable_across_processes_and_needs_no_jax():
    code = (
        "import sys; print(cache.make_key({'b': 1.5, 'a': {'x', 'y', 'z'}}), 'jax' in sys.modules)"
    )
    expected = cache.make_key({"a": {"z", "y", "x"}, "b": np.float32(1.5)})
    assert run_python(code, PYTHONHASHSEED="1").split() == [expected, "False"]


def test_different_parts_and_versions_have_different_keys(monkeypatch):
    argument_lists = [
        (1,), ("1",), (True,), (None,), (1, 2), ((1, 2),), ("a", "b"), ("ab",), ({1: 2},),
        ({"1": 2},), (Settings(1),), (Settings(2),), (Settings(1, ("a",)),), ("\ud800",),
    ]  # fmt: skip
    keys = {cache.make_key(*arguments) for arguments in argument_lists}
    monkeypatch.setattr(cache, "CACHE_VERSION", cache.CACHE_VERSION + 1)
    assert len(keys | {cache.make_key(1)}) == len(argument_lists) + 1
    with pytest.raises(TypeError, match="ndarray"):
        cache.make_key(np.zeros(2))


def test_arrays_round_trip_and_only_the_owner_can_read_them(cache_root):
    arrays = {
        "a.b": np.arange(6.0).reshape(2, 3).T,
        "text": np.array("é"),
        "empty": np.ones(0, bool),
    }
    assert cache.load_arrays("logits", "key") is None
    cache.save_arrays("logits", "key", arrays)
    loaded = cache.load_arrays("logits", "key")
    assert list(loaded) == list(arrays)
    for name, expected in arrays.items():
        np.testing.assert_array_equal(loaded[name], expected, strict=True)
    (path,) = cache_root.glob("*/logits/*")
    assert path.stat().st_mode & 0o077 == path.parents[1].stat().st_mode & 0o077 == 0
    with pytest.raises(TypeError, match="bfloat16"):
        cache.save_arrays("logits", "key", {"states": np.ones(2, ml_dtypes.bfloat16)})


def test_every_flipped_byte_and_truncation_is_a_miss(cache_root):
    cache.save_arrays("logits", "key", {"values": np.arange(3)})
    (path,) = cache_root.glob("*/logits/*")
    content = path.read_bytes()
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for corrupt in flipped, content[:index]:
            path.write_bytes(corrupt)
            assert cache.load_arrays("logits", "key") is None
    cache.save_arrays("logits", "key", {"values": np.arange(3)})
    assert cache.load_arrays("logits", "key")["values"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("fault", ["file in path", "full", "read-only"])
def test_unusable_cache_falls_back_to_the_temporary_directory(
    cache_root, monkeypatch, caplog, fault
):
    get_usage, open_file = shutil.disk_usage, os.open

    def get_full_usage(path):
        return (
            get_usage(path)._replace(free=0) if path.is_relative_to(cache_root) else get_usage(path)
        )

    def open_read_only(path, flags, *arguments, **options):
        if str(path).startswith(str(cache_root)) and flags & os.O_RDWR:
            raise OSError(errno.EROFS, "Read-only file system")
        return open_file(path, flags, *arguments, **options)

    if fault == "file in path":
        cache_root.write_text("not a directory")
    elif fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", get_full_usage)
    else:
        monkeypatch.setattr(os, "open", open_read_only)
    cache.save_arrays("logits", "key", KILOBYTE_ARRAYS)
    assert cache.load_arrays("logits", "key") is None
    directory = cache.get_cache_directory("compiled")
    assert directory.is_relative_to(tempfile.gettempdir())
    assert caplog.text.count("is not writable") == 1
    write_file(directory / "program")
    assert cache.get_cache_sizes() == {"compiled": 1000}
    cache.clear_cache()
    assert cache.get_cache_sizes() == {}


def test_least_recently_used_entries_of_any_kind_are_evicted(cache_root, monkeypatch):
    set_limit(monkeypatch, 4400)
    legacy_entry = write_file(cache_root / "base" / f"{HEX_NAME}.safetensors", size=100, last_use=1)
    program = write_file(cache.get_cache_directory("compiled") / "program", size=100, last_use=2)
    for last_use, key in enumerate("abc", 10):
        cache.save_arrays("logits", key, KILOBYTE_ARRAYS)
        os.utime(*cache_root.glob(f"*/logits/{key}.*"), (last_use, last_use))
    assert legacy_entry.exists() and program.exists()
    assert cache.load_arrays("logits", "a")
    cache.save_arrays("windows", "d", KILOBYTE_ARRAYS)
    cache.save_arrays("windows", "too large", {"values": np.zeros(4400, np.uint8)})
    assert [key for key in "abc" if cache.load_arrays("logits", key)] == ["a", "c"]
    assert cache.load_arrays("windows", "d") and not legacy_entry.exists() and not program.exists()
    assert sum(cache.get_cache_sizes().values()) <= 4400


def test_limit_applies_at_exit_but_not_to_another_process_directory(cache_root):
    reserved_file = write_file(cache.reserve_directory("mirrors", "running") / "metrics.jsonl")
    run_python(
        "(cache.get_cache_directory('compiled') / 'program').write_text('code')\n"
        "(cache.reserve_directory('mirrors', 'finished') / 'run.json').write_text('{}')",
        ROBUSTQA_CACHE_GIB="0",
    )
    cache.clear_cache()
    assert reserved_file.exists() and cache.get_cache_sizes() == {"mirrors": 1000}


def test_unrelated_files_in_the_root_are_never_counted_or_deleted(cache_root, monkeypatch):
    names = [
        "notes.txt", "base/model.safetensors", "windows/a.npz", "compiled/build-cache",
        "mirrors/debian/index", "robustqa/target/train/mine.jsonl", "robustqa/train/race.jsonl",
    ]  # fmt: skip
    unrelated_files = [write_file(cache_root / name) for name in names]
    mode = cache_root.stat().st_mode
    dataset = write_file(cache_root / "robustqa/target/train/race.jsonl")
    write_file(cache_root / "mirrors" / HEX_NAME / "run.json")
    set_limit(monkeypatch, 1500)
    cache.save_arrays("logits", "key", KILOBYTE_ARRAYS)
    assert set(cache.get_cache_sizes()) == {"logits", "robustqa"}
    cache.clear_cache()
    assert cache.get_cache_sizes() == {} and not dataset.exists()
    assert all(path.exists() for path in unrelated_files) and cache_root.stat().st_mode == mode


@pytest.mark.parametrize("limit", ["10GB", "-1", "nan"])
def test_invalid_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("ROBUSTQA_CACHE_GIB", limit)
    with pytest.raises(UserError, match=f"ROBUSTQA_CACHE_GIB \\('{limit}'\\)"):
        cache.get_cache_directory("compiled")
