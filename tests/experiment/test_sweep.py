import csv
import json
import runpy
from pathlib import Path

import jax
import pytest

import robustqa_jax
from robustqa_jax.cli.main import main
from robustqa_jax.config import LayeredConfig, validate_config
from robustqa_jax.experiment import grid, stage_runner, sweep
from tests.conftest import ROOT, SAMPLE, build_config, format_flags, read_jsonl


def run_sweep(workdir, settings, *flags):
    assert main(["--config=reptile", f"--workdir={workdir}", *format_flags(settings), *flags]) == 0
    with open(workdir / "sweep.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def compilation_counts(monkeypatch):
    """The number of programs compiled, or loaded from the disk cache, during each run."""
    counts, execute = [], sweep.execute_run

    def count_compilation(event, seconds, **_):
        if counts and event == "/jax/core/compile/backend_compile_duration":
            counts[-1] += 1

    monkeypatch.setattr(sweep, "execute_run", lambda *args: counts.append(0) or execute(*args))
    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    yield counts
    jax.monitoring.unregister_event_duration_listener(count_compilation)


def test_only_the_first_run_compiles_and_points_equal_standalone_runs(
    tiny_overrides, tmp_path, compilation_counts
):
    settings = tiny_overrides | {"meta.batch_size": 5}  # A shape that no other test has compiled.
    flags = "--sweep=meta.inner_steps=1,3,9", "--sweep=meta.inner_lr=1e-3,1e-2", "--seeds=2"
    rows = run_sweep(tmp_path / "sweep", settings, *flags)
    assert compilation_counts[0] > 0 and compilation_counts[1:] == [0] * 11

    point = {"meta.inner_steps": "3", "meta.inner_lr": "0.01", "seed": "1"}
    (row,) = [row for row in rows if row.items() >= point.items()]
    standalone = robustqa_jax.train(build_config("reptile", settings | point), tmp_path / "alone")
    assert float(row["f1"]) == standalone["f1"] != standalone["before"]["f1"]
    curves = (
        read_jsonl(f"{workdir}/metrics.jsonl") for workdir in (row["workdir"], tmp_path / "alone")
    )
    first, second = ([line["loss"] for line in curve] for curve in curves)
    assert first == pytest.approx(second, abs=1e-6)
    assert (tmp_path / "sweep" / "report.html").exists()
    assert not list((tmp_path / "sweep").rglob("*.safetensors"))


def test_sweep_continues_after_divergence_and_runs_only_new_points(
    tiny_overrides, tmp_path, compilation_counts, capsys
):
    rows = run_sweep(tmp_path, tiny_overrides, "--sweep=meta.inner_lr=1e30,1e-3")
    assert [bool(row["f1"]) for row in rows] == [False, True]
    assert "diverged" in capsys.readouterr().out
    extended = run_sweep(
        tmp_path, tiny_overrides, "--sweep=meta.inner_lr=1e30,0.001,2e-3", "--keep_models"
    )
    assert len(compilation_counts) == 3 and extended[:2] == rows
    assert len(list(tmp_path.rglob("model.safetensors"))) == 1
    mismatched_flags = [
        "--config=reptile",
        f"--workdir={tmp_path}",
        *format_flags(tiny_overrides),
        "--sweep=meta.tasks=1,2",
    ]
    assert (
        main(mismatched_flags) == 1
        and "contains a sweep over meta.inner_lr" in capsys.readouterr().err
    )


def test_outputs_that_overflow_count_as_divergence(tiny_overrides, tmp_path):
    one_step = tiny_overrides | {"meta.learner": "multitask", "meta.steps": 1}
    rows = run_sweep(tmp_path, one_step, "--sweep=meta.inner_lr=1e20,1e-3")
    assert [row["status"] for row in rows] == ["diverged", "finished"]


def test_new_values_on_different_data_are_rejected(tiny_overrides, tmp_path, capsys):
    run_sweep(tmp_path, tiny_overrides, "--sweep=data.labels_per_domain=4")
    flags = (
        f"--workdir={tmp_path}",
        f"--data={SAMPLE / 'train'}",
        "--sweep=data.labels_per_domain=8",
    )
    assert main(["--config=reptile", *format_flags(tiny_overrides), *flags]) == 1
    assert "different data" in capsys.readouterr().err


def test_points_and_later_additions_get_equal_window_budgets(tiny_overrides, tmp_path):
    # Run separately, steps of 12, 24 and 60 windows would total 144, 144 and 120.
    settings = tiny_overrides | {"meta.steps": 0, "meta.epochs": 1}
    rows = run_sweep(tmp_path, settings, "--sweep=meta.inner_steps=1,2,5")
    assert [row["windows"] for row in rows] == ["120"] * 3
    extended = run_sweep(tmp_path, settings, "--sweep=meta.inner_steps=1,6")
    assert extended[:3] == rows and extended[3]["windows"] == "144"

    stored = json.loads(Path(rows[0]["workdir"], "config.json").read_text())
    assert robustqa_jax.train(stored, tmp_path / "alone")["f1"] == float(rows[0]["f1"])


@pytest.mark.parametrize("name", runpy.run_path(str(ROOT / "configs" / "sweeps.py"))["SWEEPS"])
def test_named_sweeps_give_distinct_valid_configs(name):
    configs = [
        point.apply_to(LayeredConfig()).resolve() for point in grid.expand_grid([name], 0, 2)
    ]
    assert len({config.to_json() for config in configs}) == len(configs) >= 6
    for config in configs:
        validate_config(config)


def test_points_that_differ_only_in_decoding_train_once(tiny_overrides, tmp_path, monkeypatch):
    trained, train_stage = [], stage_runner.train_stage
    monkeypatch.setattr(
        stage_runner,
        "train_stage",
        lambda *args, **kwargs: trained.append(1) or train_stage(*args, **kwargs),
    )
    flags = "--sweep=decode.min_answer_tokens=1,3", "--sweep=meta.inner_lr=1e-3,1e-2"
    rows = run_sweep(tmp_path / "sweep", tiny_overrides, *flags)
    assert len(trained) == 2
    for index, row in enumerate(rows):
        standalone = tmp_path / str(index)
        robustqa_jax.train(json.loads(Path(row["workdir"], "config.json").read_text()), standalone)
        for name, field in ("predictions/val.jsonl", "answer"), ("metrics.jsonl", "loss"):
            actual, expected = (
                read_jsonl(Path(directory, name)) for directory in (row["workdir"], standalone)
            )
            assert [line[field] for line in actual] == [line[field] for line in expected]


def test_fractional_step_sets_no_budget(tiny_overrides, tmp_path):
    # 24 windows: two steps of 12, or two fifths of a step of 60.
    few_labels = {"data.labels_per_domain": 8, "windows.length": 384, "meta.schedule": "linear"}
    settings = tiny_overrides | few_labels | {"meta.steps": 0, "meta.epochs": 1}
    rows = run_sweep(tmp_path, settings, "--sweep=meta.inner_steps=1,5")
    assert [row["windows"] for row in rows] == ["24", "60"]


@pytest.mark.parametrize(
    ("explicit", "expected"), [({}, [1.0, 1e-5]), ({"meta.outer_lr": 1}, [1.0, 1.0])]
)
def test_learners_get_their_own_outer_defaults_and_equal_budgets(
    tiny_overrides, tmp_path, explicit, expected
):
    # A step has 24 support windows, and first-order MAML adds 12 query windows.
    settings = tiny_overrides | explicit | {"meta.steps": 0, "meta.epochs": 1}
    rows = run_sweep(tmp_path, settings, "--sweep=meta.learner=reptile,fomaml")
    sections = [json.loads(Path(row["workdir"], "config.json").read_text())["meta"] for row in rows]
    assert [section["outer_lr"] for section in sections] == expected
    assert [section["outer_optimizer"] for section in sections] == ["sgd", "adamw"]
    assert [row["windows"] for row in rows] == ["216", "216"]
