"""The run directories and models of release 0.4.0 load, report, resume and predict unchanged."""

import csv
import io
import json
import shutil
import signal
import subprocess
import tarfile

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
)

pytestmark = pytest.mark.slow

RELEASE_COMMIT = "1ceb612"
# Runs commands with the release's code. `kill_point` selects when the process is killed.
RELEASE_DRIVER = """
import json, os, signal, sys
release, kill_point, commands = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
sys.path.insert(0, release)
from robustqa_jax import checkpoints, cli, folder
save, write = checkpoints.Checkpoints.save, folder.Folder.write

def save_then_kill(self, state, lines):
    save(self, state, lines)
    if kill_point == "stage" and lines[-1]["step"] == 3:
        self.close()
        os.kill(os.getpid(), signal.SIGKILL)

def write_then_kill(self, name, content):
    write(self, name, content)
    if kill_point == "fold" and name == "cross_validation.json":
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.Checkpoints.save, folder.Folder.write = save_then_kill, write_then_kill
sys.exit(max(map(cli.main, commands)))
"""


@pytest.fixture(scope="module")
def commands(tiny_overrides):
    # A larger epsilon keeps Adam from amplifying the rounding noise of zero gradients.
    shared_settings = tiny_overrides | {"adamw.epsilon": 1e-4, "checkpoint.every_seconds": 0}
    stateful = {
        "meta.steps": 6,
        "meta.outer_optimizer": "adamw",
        "meta.outer_lr": 1e-3,
        "meta.inner_state": "average",
    }
    epochs = {"meta.steps": 0, "meta.epochs": 1}
    adapt = {"model.frozen_layers": 0, "meta.inner_lr": 1e-2, "meta.steps": 8}
    return {
        "run": ["--config=reptile", *format_flags(shared_settings | stateful)],
        "adapt": [
            "--config=adapt",
            f"--data={SAMPLE / 'train'}",
            *format_flags(shared_settings | adapt),
        ],
        # The learners' default outer rates and the window budgets have changed since the release.
        "sweep": [
            "--config=reptile",
            "--sweep=meta.learner=reptile,fomaml",
            *format_flags(shared_settings | epochs),
        ],
    }


@pytest.fixture(scope="module")
def release_outputs(commands, tmp_path_factory):
    release, outputs = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("outputs")
    git_command = "git", "-C", ROOT, "archive", RELEASE_COMMIT
    archive = subprocess.run(git_command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE_COMMIT} in the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release, filter="data")

    def run_release(kill_point, *argument_lists):
        arguments = release, kill_point, json.dumps(argument_lists)
        cache = str(release / "cache")
        process = start_python("-c", RELEASE_DRIVER, *arguments, ROBUSTQA_CACHE=cache)
        _, log = process.communicate(timeout=900)
        assert process.returncode == (-signal.SIGKILL if kill_point else 0), log

    run_release(
        "",
        *([*flags, f"--workdir={outputs / name}"] for name, flags in commands.items()),
        *(make_predict_command(outputs, name, "release") for name in ("run", "adapt")),
    )
    run_release("stage", [*commands["run"], f"--workdir={outputs / 'killed-run'}"])
    run_release("fold", [*commands["adapt"], f"--workdir={outputs / 'killed-adapt'}"])
    return outputs


@pytest.fixture
def outputs(release_outputs, tmp_path):
    return shutil.copytree(release_outputs, tmp_path / "outputs")


def make_predict_command(outputs, name, suffix):
    flags = f"--model={outputs / name}", f"--data={SAMPLE / 'val' / 'recipes.jsonl'}"
    return ["predict", *flags, f"--out={outputs / f'{name}-{suffix}.jsonl'}"]


def read_json(path):
    return json.loads(path.read_text())


def assert_same_answers(actual_path, expected_path):
    for actual, expected in zip(read_jsonl(actual_path), read_jsonl(expected_path), strict=True):
        assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["run", "adapt"])
def test_finished_run_opens_unchanged_and_reports(commands, outputs, capsys, name):
    workdir = outputs / name
    contents = {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
    f1 = f"{read_json(workdir / 'results.json')['f1']:.2f}"
    assert main([*commands[name], f"--workdir={workdir}"]) == 0
    assert f1 in capsys.readouterr().out
    assert [path for path, content in contents.items() if path.read_bytes() != content] == []
    assert main(["report", str(workdir), f"--out={outputs / 'report.html'}"]) == 0
    report = (outputs / "report.html").read_text()
    assert f1 in report or f"{float(f1):.1f}" in report


@pytest.mark.parametrize("name", ["run", "adapt"])
def test_model_gives_the_same_answers(outputs, name):
    assert main(make_predict_command(outputs, name, "current")) == 0
    assert_same_answers(outputs / f"{name}-current.jsonl", outputs / f"{name}-release.jsonl")


def test_model_can_be_adapted_further(commands, outputs):
    flags = f"--config.model.name={outputs / 'run'}", f"--workdir={outputs / 'second'}"
    assert main([*commands["run"], *flags]) == 0
    first, second = (read_json(outputs / name / "results.json") for name in ("run", "second"))
    assert second["before"]["f1"] == pytest.approx(first["f1"])


def test_run_killed_in_a_stage_resumes_to_the_same_result(commands, outputs):
    actual, expected = outputs / "killed-run", outputs / "run"
    assert main([*commands["run"], f"--workdir={actual}"]) == 0
    assert read_json(actual / "results.json")["resumed_from"] == 3
    assert_same_weights(load_saved_weights(actual), load_saved_weights(expected), 1e-5)
    losses = [
        [record["loss"] for record in read_jsonl(directory / "metrics.jsonl")]
        for directory in (actual, expected)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_answers(actual / "predictions/val.jsonl", expected / "predictions/val.jsonl")


def test_adapt_killed_between_folds_resumes_to_the_same_result(commands, outputs):
    actual, expected = outputs / "killed-adapt", outputs / "adapt"
    assert len(read_json(actual / "cross_validation.json")) == 1
    assert main([*commands["adapt"], f"--workdir={actual}"]) == 0
    records = [read_json(directory / "results.json")["adapt"] for directory in (actual, expected)]
    scores = [{round(entry["f1"], 3) for entry in record["candidates"]} for record in records]
    assert scores[0] >= scores[1]  # Later releases add candidates.
    assert records[0]["winner"] == records[1]["winner"]
    assert_same_weights(load_saved_weights(actual), load_saved_weights(expected), 1e-4)


def test_sweep_keeps_its_runs_and_adds_a_seed(commands, outputs):
    def read_scores():
        with (outputs / "sweep" / "sweep.csv").open(encoding="utf-8-sig") as file:
            return {(row["meta.learner"], row["seed"]): row["f1"] for row in csv.DictReader(file)}

    expected = read_scores()
    results = {path: path.read_bytes() for path in outputs.glob("sweep/runs/**/results.json")}
    assert len(results) == len(expected) == 2
    assert main([*commands["sweep"], "--seeds=2", f"--workdir={outputs / 'sweep'}"]) == 0
    assert len(read_scores()) == 4 and read_scores().items() >= expected.items()
    assert all(path.read_bytes() == content for path, content in results.items())
    assert main(["report", str(outputs / "sweep")]) == 0
