"""An interrupted run resumes to the same weights as an uninterrupted one."""

import contextlib
import itertools
import logging
import random
import signal
import sys
import time

import jax
import pytest

import robustqa_jax
from robustqa_jax.errors import DivergenceError, UserError
from robustqa_jax.training.trainer import Trainer
from tests.conftest import (
    ROOT,
    SAMPLE,
    assert_same_weights,
    build_config,
    format_flags,
    load_saved_weights,
    read_jsonl,
    start_python,
    wait_for_process,
)

SAVE_EVERY_STEP = {"checkpoint.every_seconds": 0}


@pytest.fixture(scope="module")
def settings(tiny_overrides):
    """Uses every source of randomness and every kind of optimizer state."""
    return tiny_overrides | {
        "eda.copies": 1,
        "eda.operations": "swap+delete",
        "meta.outer_optimizer": "adamw",
        "meta.steps": 6,
        "meta.outer_lr": 1e-3,
        "meta.inner_state": "average",
    }


@pytest.fixture(scope="module")
def uninterrupted_run(settings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    run_training(workdir, settings)
    return workdir


def run_training(workdir, settings):
    return robustqa_jax.train(build_config("reptile", settings), workdir)


@contextlib.contextmanager
def intercept_step(step, transform_state):
    """Passes the training state through `transform_state` before the run's `step`-th step."""
    run_step, counter = Trainer.run_step, itertools.count(1)

    def run_intercepted_step(self, state, *arguments):
        return run_step(
            self, transform_state(state) if next(counter) == step else state, *arguments
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run_step", run_intercepted_step)
        yield


def interrupt_at_step(step, workdir, settings, signal_number=signal.SIGTERM):
    def send_signal(state):
        signal.raise_signal(signal_number)
        return state

    with intercept_step(step, send_signal), pytest.raises(KeyboardInterrupt):
        run_training(workdir, settings)


def assert_same_run(actual, expected):
    def read_losses(workdir):
        return [(line["step"], line["loss"]) for line in read_jsonl(f"{workdir}/metrics.jsonl")]

    assert_same_weights(load_saved_weights(actual), load_saved_weights(expected))
    assert read_losses(actual) == read_losses(expected)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_run_resumes_after_a_signal(
    settings, uninterrupted_run, tmp_path, monkeypatch, signal_number
):
    monkeypatch.chdir(tmp_path)
    interrupt_at_step(3, "runs/a", settings, signal_number)
    assert run_training("runs/a", settings)["resumed_from"] == 3
    assert_same_run("runs/a", uninterrupted_run)


def test_different_seed_gives_different_weights(settings, uninterrupted_run, tmp_path):
    run_training(tmp_path, settings | {"seed": 1})
    with pytest.raises(AssertionError):
        assert_same_weights(
            load_saved_weights(tmp_path), load_saved_weights(uninterrupted_run), 1e-4
        )


def test_later_stage_resumes_with_its_best_weights(tiny_overrides, tmp_path):
    settings = tiny_overrides | {
        "finetune.steps": 4,
        "finetune.lr": 0.3,
        "finetune.eval_every": 1,
        "finetune.keep_best": True,
    }
    run_training(tmp_path / "uninterrupted", settings)
    interrupt_at_step(6, tmp_path / "resumed", settings)
    assert run_training(tmp_path / "resumed", settings)["resumed_from"] == 6
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_corrupt_checkpoint_falls_back_and_global_state_is_restored(
    settings, uninterrupted_run, tmp_path, caplog
):
    def get_global_state():
        loggers = map(logging.getLogger, ("absl", "asyncio", None))
        logger_states = [(log.level, [*log.filters], [*log.handlers]) for log in loggers]
        return sys.excepthook, sys.unraisablehook, logger_states

    expected_state = get_global_state()
    interrupt_at_step(3, tmp_path, settings | SAVE_EVERY_STEP)
    assert get_global_state() == expected_state
    paths = (path for path in (tmp_path / "checkpoints/meta/3").rglob("*") if path.is_file())
    max(paths, key=lambda path: path.stat().st_size).write_bytes(b"")
    assert run_training(tmp_path, settings)["resumed_from"] == 2
    assert "step 3 is corrupt" in caplog.text
    assert_same_run(tmp_path, uninterrupted_run)
    assert get_global_state() == expected_state


def test_divergence_keeps_the_last_finite_checkpoint(settings, uninterrupted_run, tmp_path):
    def fill_with_nan(state):
        return state._replace(
            params=jax.tree.map(lambda weight: weight * float("nan"), state.params)
        )

    with intercept_step(4, fill_with_nan), pytest.raises(DivergenceError, match="at step 4 "):
        run_training(tmp_path, settings | SAVE_EVERY_STEP)
    assert run_training(tmp_path, settings)["resumed_from"] == 3
    assert_same_run(tmp_path, uninterrupted_run)


def test_out_of_memory_error_names_the_setting(tiny_overrides, tmp_path):
    def raise_out_of_memory(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 9 GiB")

    with intercept_step(1, raise_out_of_memory), pytest.raises(UserError, match="chunk_tasks"):
        run_training(tmp_path, tiny_overrides)


def test_full_disk_gives_one_message_and_loses_no_checkpoint(settings, uninterrupted_run, tmp_path):
    interrupt_at_step(3, tmp_path, settings)
    # A file size limit makes writes fail as on a full disk, without a mount.
    code = (
        "import resource, sys; from robustqa_jax.cli.main import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); sys.exit(main())"
    )
    flags = format_flags(settings | SAVE_EVERY_STEP)
    process = start_python("-c", code, "--config=reptile", f"--workdir={tmp_path}", *flags)
    _, log = process.communicate(timeout=300)
    assert process.returncode == 1 and "free disk space" in log and "Traceback" not in log, log
    assert run_training(tmp_path, settings)["resumed_from"] == 3
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_run_resumes_after_twenty_sigkills(settings, tmp_path):
    """With a save after every step, nearly every kill interrupts a save."""
    stages = {"data.source": SAMPLE, "base.steps": 15, "meta.steps": 40, "finetune.steps": 15}
    flags = format_flags(settings | stages | SAVE_EVERY_STEP)
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    metrics = tmp_path / "killed" / "metrics.jsonl"

    def start_run(name):
        command = ROOT / "main.py", "--config=reptile", f"--workdir={tmp_path / name}", *flags
        return start_python(*command, ROBUSTQA_CACHE=str(tmp_path / f"{name}-cache"), **environment)

    def count_steps():
        return metrics.read_text().count("\n") if metrics.exists() else 0

    wait_for_process(start_run("uninterrupted"))
    rng, kill_count = random.Random(0), 0
    for step in [*sorted(rng.sample(range(1, 66), 19)), 70]:
        metrics.unlink(missing_ok=True)
        process = start_run("killed")
        while process.poll() is None and count_steps() < step:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate()
        kill_count += process.returncode == -signal.SIGKILL
    wait_for_process(start_run("killed"))
    assert kill_count == 20
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")
