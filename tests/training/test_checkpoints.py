import contextlib
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from robustqa_jax.errors import UserError
from robustqa_jax.training.checkpoints import Checkpoints

WEIGHT_NAMES = ("output_projection", "mlp_in", "mlp_out", "qkv")


class HttpError(Exception):
    """Like gcsfs's error for status 401, 429 and 503, which is not an OSError."""


def make_state(seed, names=WEIGHT_NAMES):
    rng = np.random.default_rng(seed)
    weights = {f"layers.0.{name}.kernel": rng.normal(size=(40, 30)) for name in names}
    return jax.tree.map(jnp.asarray, {"params": weights, "count": seed})


def make_records(step):
    return [{"step": index + 1, "loss": 0.25} for index in range(step)]


def restore_state(directory, names=WEIGHT_NAMES):
    with contextlib.closing(Checkpoints(str(directory), 0)) as checkpoints:
        return checkpoints.restore(make_state(0, names))


def assert_restores_step(directory, step):
    state, records = restore_state(directory)
    assert records == make_records(step)
    jax.tree.map(np.testing.assert_array_equal, state, make_state(step))


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    checkpoints = Checkpoints(str(directory), 0)
    for step in 1, 2, 3:
        checkpoints.save(make_state(step), make_records(step))
    checkpoints.close()
    return directory


@pytest.fixture
def directory(saved_directory, tmp_path):
    return shutil.copytree(saved_directory, tmp_path / "meta")


def list_steps(directory):
    return sorted(path.name for path in directory.iterdir())


def test_latest_of_two_steps_is_restored(directory):
    assert list_steps(directory) == ["2", "3"]
    assert_restores_step(directory, 3)
    assert restore_state(directory / "absent") is None


def test_weight_names_of_release_0_4_0_are_migrated(tmp_path):
    state = make_state(3, ("mix", "expand", "contract", "qkv"))
    leaves = {f"params.{name}": leaf for name, leaf in state["params"].items()}
    leaves["count"] = state["count"]
    words = np.frombuffer(b"".join(leaf.tobytes() for leaf in leaves.values()), np.uint32)
    record = {"lines": make_records(3), "checksum": sum(words.tolist()) % 2**32}
    items = {"state": ocp.args.StandardSave(leaves), "record": ocp.args.JsonSave(record)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=ocp.args.Composite(**items))
    assert_restores_step(tmp_path, 3)


@pytest.mark.parametrize("corruption", ["truncate", "modify", "delete"])
def test_corruption_of_any_file_never_restores_wrong_values(saved_directory, tmp_path, corruption):
    paths = sorted(path for path in (saved_directory / "3").rglob("*") if path.is_file())
    restored_steps = set()
    for index, original in enumerate(paths):
        directory = shutil.copytree(saved_directory, tmp_path / str(index) / "meta")
        path, content = directory / original.relative_to(saved_directory), original.read_bytes()
        middle = len(content) // 2
        suffix = bytes(byte ^ 1 for byte in content[middle : middle + 1]) + content[middle + 1 :]
        path.write_bytes(content[:middle] + (suffix if corruption == "modify" else b""))
        if corruption == "delete":
            path.unlink()
        state, records = restore_state(directory)
        step = len(records)
        assert records == make_records(step), path
        jax.tree.map(np.testing.assert_array_equal, state, make_state(step))
        assert len(list(directory.parent.glob("corrupt-meta-3-*"))) == 3 - step
        restored_steps.add(step)
    assert 2 in restored_steps


def test_modified_metric_record_is_corruption(directory):
    path = directory / "3" / "record" / "metadata"
    metadata = json.loads(path.read_text())
    metadata["lines"][0]["loss"] = 0.35
    path.write_text(json.dumps(metadata))
    assert_restores_step(directory, 2)


@pytest.mark.parametrize(
    "error",
    [
        HttpError("Backend error, 503"),
        OSError("Forbidden: bucket/run"),
        ValueError("UNAVAILABLE: All 32 retry attempts failed"),
        ImportError("No module named 'gcsfs'"),
        MemoryError(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("method", ["metadata", "restore"])
def test_storage_error_leaves_checkpoints_unchanged(directory, monkeypatch, error, method):
    def raise_error(*_, **__):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, method, raise_error)
        with pytest.raises(UserError, match=str(error) or "MemoryError"):
            restore_state(directory)
    assert list_steps(directory) == ["2", "3"]


def test_storage_error_with_the_type_of_a_decoding_error_is_not_corruption(directory, monkeypatch):
    def raise_bad_request(*_, **__):
        raise ValueError("Bad Request: bucket/run")

    monkeypatch.setattr(type(epath.Path(directory)), "open", raise_bad_request)
    with pytest.raises(UserError, match="Bad Request"):
        restore_state(directory)
    assert list_steps(directory) == ["2", "3"]


def test_file_that_is_transiently_missing_is_read_again(directory, monkeypatch):
    restore, errors = ocp.JsonCheckpointHandler.restore, [FileNotFoundError("record")]

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return restore(*arguments)

    monkeypatch.setattr(ocp.JsonCheckpointHandler, "restore", fail_once)
    assert_restores_step(directory, 3)


def test_checkpoint_of_another_structure_is_not_corruption(directory):
    with pytest.raises(UserError, match=r"qkv.kernel is \(40, 30\) in the checkpoint and absent"):
        restore_state(directory, WEIGHT_NAMES[:3])
    assert list_steps(directory) == ["2", "3"]


def test_storage_error_during_a_save_is_one_message(tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise HttpError("Rate limit exceeded, 429")

    monkeypatch.setattr(ocp.CheckpointManager, "save", raise_error)
    checkpoints = Checkpoints(str(tmp_path), 0)
    with pytest.raises(UserError, match="429"):
        checkpoints.save(make_state(1), make_records(1))
    checkpoints.close()
