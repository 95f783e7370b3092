from unittest import mock

import jax
import pytest

from robustqa_jax.errors import UserError
from robustqa_jax.runtime import devices
from tests.conftest import start_python, wait_for_process


@pytest.fixture
def mock_initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


def set_environment(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("environment", "has_tpu", "expected_call_count"),
    [
        ({}, False, 0),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}, False, 0),  # A batch script, not srun.
        ({"SLURM_STEP_NUM_TASKS": "4"}, False, 1),
        ({"JAX_PLATFORMS": ""}, True, 1),
        ({"JAX_PLATFORMS": "cpu"}, True, 0),
    ],
)
def test_cluster_detection(mock_initialize, monkeypatch, environment, has_tpu, expected_call_count):
    monkeypatch.setattr(devices, "detect_accelerators", lambda: ["tpu"] * has_tpu)
    monkeypatch.setattr(devices, "find_spec", lambda name: object())
    set_environment(monkeypatch, environment)
    devices.initialize_distributed(None, None, None)
    assert mock_initialize.call_count == expected_call_count


@pytest.mark.parametrize(
    ("tasks_per_node", "local_id", "visible_devices", "environment", "expected"),
    [
        ("1(x3)", 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("1(x3)", 0, "4,6", {}, [0, 1]),
        ("4(x3)", 2, "0,1,2,3", {}, [2]),
        ("4(x2),2", 1, "0,1,2,3", {}, [1, 3]),
        ("4(x3)", 2, "2", {}, [0]),
        ("2(x3)", 1, "2,3", {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("2(x3)", 1, "0,1", {"SLURM_GPUS_PER_TASK": "1"}, [1]),  # --gpu-bind=none
        ("1(x3)", 0, "0,1", {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_slurm_tasks_use_all_gpus_of_their_node(
    mock_initialize, monkeypatch, tasks_per_node, local_id, visible_devices, environment, expected
):
    slurm_environment = {
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": "2",
        "SLURM_LOCALID": str(local_id),
        "CUDA_VISIBLE_DEVICES": visible_devices,
    }
    set_environment(monkeypatch, slurm_environment | environment)
    devices.initialize_distributed(None, None, None)
    mock_initialize.assert_called_once_with(local_device_ids=expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2, None), "must be given together"),
        (("127.0.0.1", 2, 0), r"--coordinator \('127.0.0.1'\)"),
        (("127.0.0.1:1", 2, 2), r"--process_id \(2\) must be < --num_processes \(2\)"),
    ],
)
def test_invalid_cluster_flags_are_named(mock_initialize, arguments, message):
    with pytest.raises(UserError, match=message):
        devices.initialize_distributed(*arguments)


def test_unused_accelerator_logs_the_install_command(monkeypatch, caplog, tmp_path_factory):
    monkeypatch.setattr(devices, "detect_accelerators", lambda: ["cuda"])
    monkeypatch.delenv("JAX_PLATFORMS")
    devices.configure_jax.__wrapped__(tmp_path_factory.mktemp("compiled"))
    assert 'pip install ".[cuda]"' in caplog.text


def test_sigterm_reaches_python_after_joining_a_cluster():
    code = """
import signal, socket
from robustqa_jax.runtime import devices
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
with socket.create_server(("127.0.0.1", 0)) as server:
    port = server.getsockname()[1]
devices.initialize_distributed(f"127.0.0.1:{port}", 1, 0)
signal.raise_signal(signal.SIGTERM)
"""
    assert wait_for_process(start_python("-c", code))[0] == "handled\n"


def test_corrupt_or_unwritable_compilation_cache_is_recompiled_silently(tmp_path):
    code = """
import pathlib, shutil, sys, warnings
import jax, numpy as np
from robustqa_jax.runtime import devices
warnings.simplefilter("error", UserWarning)
directory, events = pathlib.Path(sys.argv[1]), []
devices.configure_jax(directory)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def print_cache_hit():
    jax.clear_caches()
    events.clear()
    assert float(jax.jit(lambda x: 2 * x)(np.float32(3))) == 6
    print("/jax/compilation_cache/cache_hits" in events)

print_cache_hit()
print_cache_hit()
(entry,) = directory.glob("jit__lambda*")
assert entry.stat().st_mode & 0o077 == 0
entry.write_bytes(entry.read_bytes()[:-1])
print_cache_hit()
print_cache_hit()
shutil.rmtree(directory)
directory.touch()
print_cache_hit()
"""
    output, _ = wait_for_process(start_python("-c", code, tmp_path / "compiled"))
    assert output.split() == ["False", "True", "False", "True", "False"]
