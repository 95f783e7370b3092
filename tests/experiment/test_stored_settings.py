"""A run keeps its stored settings when a default or a preset changes."""

import json
import shutil

import pytest

import robustqa_jax
from robustqa_jax import UserError, config
from robustqa_jax.cli.main import main
from robustqa_jax.storage.run_directory import generate_workdir
from tests.conftest import (
    SAMPLE,
    assert_same_weights,
    build_config,
    format_flags,
    load_saved_weights,
)


def run_training(workdir, settings, name="reptile"):
    return robustqa_jax.train(build_config(name, settings), workdir)


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def finished_run(tiny_overrides, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    run_training(workdir, tiny_overrides)
    return workdir


@pytest.fixture(params=["with provenance", "without provenance"])
def unfinished_run(request, finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    (workdir / "results.json").unlink()
    shutil.rmtree(workdir / "checkpoints")
    if request.param == "without provenance":
        edit_json(
            workdir / "run.json",
            lambda manifest: (manifest.pop("preset"), manifest.pop("overrides")),
        )
    return workdir


def test_changed_default_does_not_affect_an_existing_run(
    tiny_overrides, finished_run, unfinished_run, tmp_path, monkeypatch
):
    monkeypatch.setitem(config.DEFAULT_FIELDS, "adamw.epsilon", 0.1)
    run_training(unfinished_run, tiny_overrides)
    assert_same_weights(load_saved_weights(unfinished_run), load_saved_weights(finished_run))
    run_training(tmp_path / "new", tiny_overrides)
    with pytest.raises(AssertionError):
        assert_same_weights(load_saved_weights(tmp_path / "new"), load_saved_weights(finished_run))
    with pytest.raises(UserError, match="adamw.epsilon is 1e-06, not 0.1"):
        run_training(unfinished_run, tiny_overrides | {"adamw.epsilon": 0.1})


def test_changed_preset_does_not_affect_an_existing_run(
    tiny_overrides, finished_run, unfinished_run, tmp_path, monkeypatch
):
    presets = shutil.copytree(config.get_configs_directory(), tmp_path / "configs")
    source = (presets / "reptile.py").read_text()
    (presets / "reptile.py").write_text(source.replace('{"meta.', '{"model.dropout": 0.3, "meta.'))
    monkeypatch.setattr(config, "get_configs_directory", lambda: presets)
    assert robustqa_jax.get_config("reptile").model.dropout == 0.3
    run_training(unfinished_run, tiny_overrides)
    assert_same_weights(load_saved_weights(unfinished_run), load_saved_weights(finished_run))


@pytest.mark.parametrize("preset", ["fomaml", "multitask", "adapt"])
def test_different_preset_is_rejected(tiny_overrides, unfinished_run, preset):
    with pytest.raises(UserError, match="different config"):
        run_training(unfinished_run, tiny_overrides, preset)


def test_omitted_override_is_rejected(tiny_overrides, finished_run):
    settings = {name: value for name, value in tiny_overrides.items() if name != "meta.inner_lr"}
    with pytest.raises(UserError, match="meta.inner_lr is 0.001, not 3e-05"):
        run_training(finished_run, settings)


def test_field_missing_from_the_stored_config_has_its_default(tiny_overrides, unfinished_run):
    edit_json(unfinished_run / "config.json", lambda stored: stored["meta"].pop("schedule"))
    assert run_training(unfinished_run, tiny_overrides)["windows"] == 72
    with pytest.raises(UserError, match="schedule is 'constant', not 'linear'"):
        run_training(unfinished_run, tiny_overrides | {"meta.schedule": "linear"})


def test_new_sweep_points_get_the_stored_settings(tiny_overrides, tmp_path, monkeypatch):
    flags = ["--config=reptile", f"--workdir={tmp_path}", *format_flags(tiny_overrides)]
    assert main([*flags, "--sweep=meta.outer_lr=1"]) == 0
    monkeypatch.setitem(config.DEFAULT_FIELDS, "adamw.epsilon", 0.1)
    assert main([*flags, "--sweep=meta.outer_lr=1,0.5"]) == 0
    stored = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/config.json")]
    assert [fields["adamw"]["epsilon"] for fields in stored] == [1e-6, 1e-6]


def test_adapt_honors_an_explicit_zero_over_saved_rereading(tiny_overrides, tmp_path):
    run_training(tmp_path / "start", tiny_overrides | {"decode.reread_tokens": 150})
    settings = {"model.name": tmp_path / "start", "decode.reread_tokens": 0, "adapt.lengths": 1}
    results = run_training(
        tmp_path / "run", tiny_overrides | settings | {"data.target": SAMPLE / "val"}, "adapt"
    )
    assert results["decode"]["reread_tokens"] == 0
    assert robustqa_jax.load(tmp_path / "run").decoding.reread_tokens == 0


def test_generated_workdirs_differ_within_one_second():
    assert len({generate_workdir("reptile") for _ in range(20)}) == 20
