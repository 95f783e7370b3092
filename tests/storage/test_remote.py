import json
import shutil
import threading
import time

import pytest
from fsspec.implementations.local import LocalFileSystem

from robustqa_jax.errors import UserError
from robustqa_jax.storage import cache, remote


class HttpError(Exception):
    """Like gcsfs's error for status 401, 429 and 503, which is not an OSError."""


def raise_http_error(*_, **__):
    raise HttpError("Backend error, 503")


def write_lease(bucket, host, until):
    (bucket / ".lease").write_text(json.dumps({"host": host, "until": until}))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUSTQA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "bucket" / "model").mkdir(parents=True)
    for name in "run.json", "diverged.json", "model/model.safetensors":
        (tmp_path / "bucket" / name).write_text(name)
    return tmp_path / "bucket"


@pytest.fixture
def mirror(bucket):
    return remote.Mirror(bucket.as_uri())


def test_upload_applies_changes_and_deletions_but_keeps_unmirrored_files(bucket, mirror):
    with mirror.hold_lease():
        assert not (mirror.path / "model").exists()
        (mirror.path / "diverged.json").unlink()
        (mirror.path / "results.json").write_text("{}")
        mirror.upload()
    names = {path.relative_to(bucket).as_posix() for path in bucket.rglob("*.*")}
    assert names == {"run.json", "results.json", "model/model.safetensors"}


def test_deleting_the_cache_never_deletes_remote_files(bucket, mirror):
    with mirror.hold_lease():
        cache.clear_cache()
        assert (mirror.path / "run.json").exists()
        shutil.rmtree(mirror.path)
        with pytest.raises(UserError, match="was deleted"):
            mirror.upload()
    assert (bucket / "run.json").exists()


def test_only_an_unexpired_lease_of_another_host_blocks(bucket, mirror):
    write_lease(bucket, "other", time.time() + 1000)
    with pytest.raises(BlockingIOError), mirror.hold_lease():
        pass
    assert "other" in (bucket / ".lease").read_text()
    write_lease(bucket, "other", time.time() - 1)
    with mirror.hold_lease():
        assert json.loads((bucket / ".lease").read_text())["until"] > time.time()
    assert not (bucket / ".lease").exists()


def test_lease_renewal_continues_after_storage_errors(bucket, mirror, monkeypatch):
    monkeypatch.setattr(remote, "_LEASE_SECONDS", 0.03)
    errors, renewed = [HttpError("503")] * 10, threading.Event()

    def fail_then_succeed(*_):
        if errors:
            raise errors.pop()
        renewed.set()

    with mirror.hold_lease():
        monkeypatch.setattr(LocalFileSystem, "pipe_file", fail_then_succeed)
        assert renewed.wait(60)


def test_lost_lease_is_not_overwritten_and_stops_uploads(bucket, mirror, monkeypatch, caplog):
    monkeypatch.setattr(remote, "_LEASE_SECONDS", 0.03)
    with mirror.hold_lease():
        lease = json.dumps({"host": "other", "until": 1e12})
        monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *_: lease)
        wait_until(lambda: "host other holds the lease" in caplog.text)
        with pytest.raises(UserError, match="Another host"):
            mirror.upload()
    assert (bucket / ".lease").exists()


@pytest.mark.parametrize("method", ["cat_file", "pipe_file", "find", "get_file", "put_file"])
def test_storage_errors_become_os_errors(mirror, monkeypatch, method):
    monkeypatch.setattr(LocalFileSystem, method, raise_http_error)
    monkeypatch.setattr(LocalFileSystem, "rm_file", raise_http_error)
    with pytest.raises(OSError, match="Cannot access file://.*503"), mirror.hold_lease():
        (mirror.path / "results.json").write_text("{}")
        mirror.upload()


def test_mirror_works_when_the_cache_is_unusable(bucket, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("not a directory")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    mirror = remote.Mirror(bucket.as_uri())
    with mirror.hold_lease():
        assert (mirror.path / "run.json").read_text() == "run.json"


def test_fetching_a_changed_model_keeps_the_copy_in_use(bucket, monkeypatch):
    first = remote.fetch_model(bucket.as_uri())
    (bucket / "model" / "model.safetensors").write_text("new")
    assert (remote.fetch_model(bucket.as_uri()) / "model.safetensors").read_text() == "new"
    assert (first / "model.safetensors").read_text() == "model/model.safetensors"
    with pytest.raises(UserError, match="missing"):
        remote.fetch_model((bucket / "missing").as_uri())
    monkeypatch.setattr(LocalFileSystem, "ls", raise_http_error)
    with pytest.raises(UserError, match="503"):
        remote.fetch_model(bucket.as_uri())
