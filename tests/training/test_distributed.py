"""Several devices and hosts, simulated on the CPU."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from robustqa_jax.cli.main import main
from tests.conftest import (
    ROOT,
    SAMPLE,
    assert_same_weights,
    format_flags,
    load_saved_weights,
    read_jsonl,
    start_python,
    wait_for_process,
)

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("train_on_devices.py")
# Adam turns the rounding noise of a zero gradient into a step of lr × noise / epsilon.
SHARED_SETTINGS = {"adamw.epsilon": 1e-4, "meta.tasks": 5, "checkpoint.every_seconds": 0}
LEARNER_SETTINGS = {
    "reptile": {"meta.inner_state": "average"},
    "fomaml": {"meta.learner": "fomaml", "meta.outer_optimizer": "adamw", "meta.outer_lr": 1e-3},
    "multitask": {"meta.learner": "multitask"},
    "serial": {"meta.tasks": 1, "meta.split": "even"},
}


def make_commands(tiny_overrides, directory):
    return [
        [
            "--config=reptile",
            f"--workdir={directory / name}",
            *format_flags(tiny_overrides | SHARED_SETTINGS | settings),
        ]
        for name, settings in LEARNER_SETTINGS.items()
    ]


def start_driver(commands, device_count, cluster=None):
    arguments = json.dumps(commands), json.dumps(cluster)
    return start_python(DRIVER, *arguments, JAX_NUM_CPU_DEVICES=str(device_count))


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def wait_for_hosts(hosts, expected_status):
    """Returns each host's standard output and standard error."""
    try:
        outputs = [host.communicate(timeout=600) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [expected_status] * len(hosts), outputs
    return outputs


def run_until_both_hosts_fail(programs, flags_by_host):
    cluster_flags = f"--coordinator={find_free_address()}", "--num_processes=2"
    hosts = [
        start_python(*programs[index], *cluster_flags, f"--process_id={index}", *flags)
        for index, flags in enumerate(flags_by_host)
    ]
    return [log for _, log in wait_for_hosts(hosts, 1)]


@pytest.fixture(scope="module")
def single_device_runs(tiny_overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_device")
    assert set(map(main, make_commands(tiny_overrides, directory))) == {0}
    return directory


@pytest.fixture
def unfinished_runs(single_device_runs, tmp_path):
    """Copies of the single-device runs whose latest checkpoint is step 2 of 3."""
    shutil.copytree(single_device_runs, tmp_path, dirs_exist_ok=True)
    for name in LEARNER_SETTINGS:
        (tmp_path / name / "results.json").unlink()
        shutil.rmtree(tmp_path / name / "checkpoints" / "meta" / "3")
    return tmp_path


def assert_same_runs(directory, reference, device_count, resumed_from=0):
    for name in LEARNER_SETTINGS:
        assert_same_weights(
            load_saved_weights(directory / name), load_saved_weights(reference / name), 2e-6
        )
        results = json.loads((directory / name / "results.json").read_text())
        assert (len(results["devices"]), results["resumed_from"]) == (device_count, resumed_from)
        for file, field in (("metrics.jsonl", "loss"), ("predictions/val.jsonl", "score")):
            actual, expected = (
                [line[field] for line in read_jsonl(root / name / file)]
                for root in (directory, reference)
            )
            np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("device_count", [3, 8])
def test_device_count_does_not_change_the_weights(
    tiny_overrides, single_device_runs, tmp_path, device_count
):
    wait_for_process(start_driver(make_commands(tiny_overrides, tmp_path), device_count))
    assert_same_runs(tmp_path, single_device_runs, device_count)


def test_two_hosts_train_and_resume_and_only_the_primary_reports(
    tiny_overrides, single_device_runs, tmp_path
):
    commands = make_commands(tiny_overrides, tmp_path)
    for resumed_from in 0, 2:
        address = find_free_address()
        hosts = [start_driver(commands, 2, [address, 2, index]) for index in range(2)]
        outputs = wait_for_hosts(hosts, 0)
        assert [str(tmp_path) in output for output, _ in outputs] == [True, False]
        assert_same_runs(tmp_path, single_device_runs, 4, resumed_from)
        for name in LEARNER_SETTINGS:
            (tmp_path / name / "results.json").unlink()
            shutil.rmtree(tmp_path / name / "checkpoints" / "meta" / "3" / "record")


def test_run_resumes_on_another_device_count(tiny_overrides, single_device_runs, unfinished_runs):
    wait_for_process(start_driver(make_commands(tiny_overrides, unfinished_runs), 3))
    assert_same_runs(unfinished_runs, single_device_runs, 3, resumed_from=2)


def test_workdir_that_hosts_do_not_share_is_rejected(tiny_overrides, tmp_path):
    flags_by_host = [make_commands(tiny_overrides, tmp_path / name)[0] for name in "ab"]
    logs = run_until_both_hosts_fail([[ROOT / "main.py"]] * 2, flags_by_host)
    assert all("shared" in log.rpartition("Error: ")[2] for log in logs), logs


@pytest.mark.parametrize("error", ["Exception('503')", "ValueError('DATA_LOSS')"])
def test_checkpoint_read_failure_on_one_host_stops_both(tiny_overrides, unfinished_runs, error):
    code = (
        "import sys, unittest.mock as mock, orbax.checkpoint as ocp;"
        f"ocp.PyTreeCheckpointHandler.restore = mock.Mock(side_effect={error});"
        "from robustqa_jax.cli.main import main; sys.exit(main())"
    )
    flags = make_commands(tiny_overrides, unfinished_runs)[0]
    logs = run_until_both_hosts_fail([[ROOT / "main.py"], ["-c", code]], [flags] * 2)
    assert all("checkpoints" in log.rpartition("Error: ")[2] for log in logs), logs
    assert (unfinished_runs / "reptile" / "checkpoints" / "meta" / "2").is_dir()


@pytest.mark.parametrize("flag", ["--data", "--config.model.name"])
def test_input_missing_on_one_host_stops_both(tiny_overrides, tmp_path, flag):
    flags = [*make_commands(tiny_overrides, tmp_path)[0], f"--data={SAMPLE}"]
    (tmp_path / "empty").mkdir()
    flags_by_host = flags, [*flags, f"{flag}={tmp_path / 'empty'}"]
    logs = run_until_both_hosts_fail([[ROOT / "main.py"]] * 2, flags_by_host)
    assert "another host" in logs[0] and "empty" in logs[1], logs
