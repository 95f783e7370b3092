"""End-to-end runs of a tiny model."""

import dataclasses
import json
import logging
import shutil
import sys

import numpy as np
import pytest

import robustqa_jax
from robustqa_jax import UserError
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.training_record import TrainingRecord
from robustqa_jax.errors import DivergenceError
from robustqa_jax.evaluation.predictions import score_file
from robustqa_jax.experiment import stage_runner
from robustqa_jax.experiment.run import execute_run, plan_run
from robustqa_jax.experiment.stages import create_trainer, plan_stages
from robustqa_jax.storage.run_directory import RunDirectory
from robustqa_jax.training.loop import train_stage
from tests.conftest import (
    SAMPLE,
    assert_same_weights,
    build_config,
    build_experiment,
    load_saved_weights,
    read_jsonl,
)

DATA = load_dataset(SAMPLE)
# Adam turns the rounding noise of a zero gradient into a step of lr × noise / epsilon.
LARGE_EPSILON = {"adamw.epsilon": 1e-4}
STAGE_OVERRIDES = {"data.source": SAMPLE, "base.steps": 2, "finetune.steps": 2}


def run_training(workdir, settings, name="reptile"):
    return robustqa_jax.train(build_config(name, settings), workdir)


@pytest.fixture(scope="module")
def finished_run(tiny_overrides, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    return workdir, run_training(workdir, tiny_overrides)


@pytest.mark.parametrize(
    ("name", "config_overrides", "stages"),
    [
        ("fomaml", {}, ["meta"]),
        ("multitask", {}, ["meta"]),
        ("baseline", STAGE_OVERRIDES | {"meta.steps": 0}, ["base", "finetune"]),
        ("eda", {"meta.steps": 0, "finetune.steps": 2}, ["finetune"]),
        (
            "reptile_indomain",
            STAGE_OVERRIDES | {"base.steps": 0, "meta.tasks": 1},
            ["meta", "finetune"],
        ),
        ("best", STAGE_OVERRIDES | {"finetune.steps": 0}, ["base", "meta"]),
        (
            "baseline:robustqa",
            STAGE_OVERRIDES | {"meta.steps": 0, "data.target": SAMPLE},
            ["base", "finetune"],
        ),
    ],
)
def test_each_config_runs(
    tiny_overrides, tmp_path, tmp_path_factory, name, config_overrides, stages
):
    if "data.source" in config_overrides:
        source = tmp_path_factory.mktemp("source")
        write_squad(DATA.train[:120], source / "train.json")
        write_squad(DATA.train[120:], source / "val.json")
        config_overrides = config_overrides | {"data.source": source}
    if name == "best":
        config_overrides = config_overrides | {"distill.teacher": tiny_overrides["model.name"]}
    results = run_training(tmp_path, tiny_overrides | config_overrides, name)
    assert [stage["name"] for stage in results["stages"]] == stages
    assert all(0 <= stage["f1"] <= 100 for stage in results["stages"])
    assert results["selected_on"] == ("val" if name.endswith(":robustqa") else None)
    steps = [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert steps == list(range(1, sum(stage["steps"] for stage in results["stages"]) + 1))
    initial = load_saved_weights(tiny_overrides["model.name"], "")["qa_outputs.weight"]
    assert not np.array_equal(load_saved_weights(tmp_path)["qa_outputs.weight"], initial)


def test_saved_predictions_reproduce_the_scores(finished_run):
    workdir, results = finished_run
    assert results == json.loads((workdir / "results.json").read_text())
    assert results["resumed_from"] == 0 and results["windows"] == 3 * 3 * 2 * 4
    for name, scores in (("val", results), ("val_before", results["before"])):
        rescored = score_file(SAMPLE, workdir / "predictions" / f"{name}.jsonl")
        assert [rescored[key] for key in ("f1", "em", "domains")] == [
            scores[key] for key in ("f1", "em", "domains")
        ]
    assert (workdir / "checkpoints" / "meta" / "3").is_dir()


def test_saved_model_reproduces_the_evaluated_answers(tiny_overrides, tmp_path):
    long_training = {"meta.steps": 200, "meta.inner_lr": 5e-3, "decode.min_answer_tokens": 3}
    for split in ("train", "val"):  # A random model this small can only memorize.
        write_squad(DATA.val, tmp_path / "data" / f"{split}.json")
    results = run_training(
        tmp_path, tiny_overrides | long_training | {"data.target": tmp_path / "data"}
    )
    assert results["f1"] > results["before"]["f1"] + 20
    reader = robustqa_jax.load(tmp_path, {"model.dtype": "float32"})
    answers = reader.answer(
        [example.question for example in DATA.val], [example.context for example in DATA.val]
    )
    saved = read_jsonl(tmp_path / "predictions" / "val.jsonl")
    assert [(answer.start, answer.end) for answer in answers] == [
        (line["start"], line["end"]) for line in saved
    ]


def test_frozen_layers_are_unchanged_with_and_without_cached_states(
    tiny_overrides, tiny_model, tmp_path
):
    frozen = tiny_overrides | {"model.name": tiny_model, "model.frozen_layers": 1, "meta.steps": 8}
    for gib in (0, 1):
        run_training(tmp_path / str(gib), frozen | LARGE_EPSILON | {"device.cache_gib": gib})
    start, cached = load_saved_weights(tiny_model, ""), load_saved_weights(tmp_path / "1")
    assert_same_weights(cached, load_saved_weights(tmp_path / "0"), 5e-6)
    unchanged = {name for name in start if np.array_equal(start[name], cached[name])}
    assert unchanged >= {name for name in start if "embeddings" in name or "layer.0" in name}
    assert not any("layer.1" in name and "weight" in name for name in unchanged)


def test_training_on_three_labels_lowers_the_loss(tiny_overrides, tmp_path):
    write_squad(DATA.train[:3], tmp_path / "data" / "train" / "few.json")
    write_squad(DATA.val[:3], tmp_path / "data" / "val" / "few.json")
    settings = tiny_overrides | {"data.target": tmp_path / "data", "meta.batch_size": 16}
    assert run_training(tmp_path / "run", settings, "multitask")["windows"] == 9
    losses = [line["loss"] for line in read_jsonl(tmp_path / "run" / "metrics.jsonl")]
    assert losses[2] < losses[0]


def test_base_stage_is_reused_across_seeds(tiny_overrides, tmp_path):
    settings = (
        tiny_overrides
        | STAGE_OVERRIDES
        | {"base.seed": 5, "meta.steps": 0, "finetune.steps": 0, "finetune.epochs": 0}
    )
    for name, change in {"first": {}, "reused": {"seed": 1}, "other": {"base.seed": 6}}.items():
        run_training(tmp_path / name, settings | change, "baseline")
        assert (tmp_path / name / "checkpoints").exists() == (name != "reused")
    assert_same_weights(
        load_saved_weights(tmp_path / "first"), load_saved_weights(tmp_path / "reused")
    )
    first, reused = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("first", "reused"))
    assert first == reused


def test_val_passages_are_excluded_from_the_source(tiny_overrides, tmp_path):
    write_squad(DATA.train[:8] + DATA.val, tmp_path / "source.json")
    settings = {"data.source": tmp_path / "source.json", "base.epochs": 1, "finetune.epochs": 0}
    results = run_training(
        tmp_path / "run", tiny_overrides | settings | {"meta.steps": 0}, "baseline"
    )
    assert results["windows"] == 8


def test_saved_model_is_scored_with_its_saved_decoding(tiny_overrides, tmp_path):
    first = run_training(tmp_path / "first", tiny_overrides | {"decode.length_penalty": 5})
    second = run_training(tmp_path / "second", tiny_overrides | {"model.name": tmp_path / "first"})
    assert second["before"]["f1"] == first["f1"]
    run_training(
        tmp_path / "third",
        tiny_overrides | {"model.name": tmp_path / "first", "data.target": SAMPLE / "val"},
        "adapt",
    )
    inherited = json.loads((tmp_path / "third" / "config.json").read_text())
    assert inherited["decode"]["length_penalty"] == 5


def test_keep_best_returns_the_best_evaluated_step(tiny_overrides, tmp_path):
    protocol = {"meta.eval_every": 1, "meta.keep_best": True, "meta.steps": 8, "meta.inner_lr": 0.3}
    results = run_training(tmp_path, tiny_overrides | protocol, "multitask")
    curve = [line["f1"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert results["f1"] == max(curve) > curve[-1] and results["selected_on"] == "val"


def test_passages_that_the_starting_model_was_trained_on_are_not_scored(tiny_overrides, tmp_path):
    model = shutil.copytree(tiny_overrides["model.name"], tmp_path / "model")
    TrainingRecord.from_examples(
        [example for example in DATA.val if example.domain == "recipes"]
    ).save(model)
    settings = tiny_overrides | {"model.name": model}
    assert list(run_training(tmp_path / "run", settings)["domains"]) == ["contracts", "maintenance"]
    TrainingRecord.from_examples(DATA.val).save(model)
    with pytest.raises(UserError, match="trained on the passages of 96 of the 96 val questions"):
        run_training(tmp_path / "other", settings)


def test_per_domain_models_are_saved(tiny_overrides, tmp_path):
    settings = {
        "meta.steps": 0,
        "finetune.steps": 9,
        "finetune.lr": 1e-2,
        "finetune.per_domain": True,
    }
    run_training(tmp_path, tiny_overrides | settings, "baseline")
    with pytest.raises(UserError, match="a model for each domain"):
        robustqa_jax.load(tmp_path)
    reader = robustqa_jax.load(tmp_path / "domain_models" / "recipes", {"model.dtype": "float32"})
    saved = {
        line["id"]: line["answer"] for line in read_jsonl(tmp_path / "predictions" / "val.jsonl")
    }
    recipes = [example for example in DATA.val if example.domain == "recipes"]
    assert all(saved[name] == answers[0].answer for name, answers in reader.predict(recipes))


def test_labels_per_domain_limits_the_training_windows(tiny_overrides, tmp_path):
    settings = {"data.labels_per_domain": 4, "meta.steps": 0, "meta.epochs": 1}
    assert run_training(tmp_path, tiny_overrides | settings, "multitask")["windows"] == 12


def test_finished_run_returns_its_results_and_rejects_mismatches(
    tiny_overrides, finished_run, tmp_path
):
    workdir, results = finished_run
    assert run_training(workdir, tiny_overrides | {"checkpoint.every_seconds": 1}) == results
    with pytest.raises(UserError, match="meta.inner_steps is 2, not 3"):
        run_training(workdir, tiny_overrides | {"meta.inner_steps": 3})
    with pytest.raises(UserError, match="data.source_per_domain is 0"):
        run_training(workdir, tiny_overrides | {"data.source_per_domain": 5})
    edited = dataclasses.replace(DATA.train[0], question="Edited?")
    write_squad([edited, *DATA.train[1:]], tmp_path / "train.json")
    write_squad(DATA.val, tmp_path / "val.json")
    with pytest.raises(UserError, match="different data"):
        run_training(workdir, tiny_overrides | {"data.target": tmp_path})
    with pytest.raises(UserError, match="config.json would be overwritten"):
        run_training(tiny_overrides["model.name"], tiny_overrides)
    with RunDirectory(workdir).lock(), pytest.raises(UserError, match="another run is using it"):
        run_training(workdir, tiny_overrides)


def test_remote_run_directory_is_mirrored_and_leased(tiny_overrides, finished_run, tmp_path):
    results = run_training(f"file://{tmp_path}", tiny_overrides)
    assert_same_weights(load_saved_weights(tmp_path), load_saved_weights(finished_run[0]))
    assert run_training(f"file://{tmp_path}", tiny_overrides) == results
    remote, local = (robustqa_jax.load(model) for model in (f"file://{tmp_path}", tmp_path))
    assert remote.answer("What?", "The pump failed.") == local.answer("What?", "The pump failed.")
    (tmp_path / "results.json").unlink()
    assert run_training(f"file://{tmp_path}", tiny_overrides)["resumed_from"] == 3
    (tmp_path / ".lease").write_text(json.dumps({"host": "elsewhere", "until": 1e12}))
    with pytest.raises(UserError, match="another run is using it"):
        run_training(f"file://{tmp_path}", tiny_overrides)


@pytest.mark.parametrize(("word_count", "sign"), [(1, 1), (24, -1)])
def test_length_penalty_is_fitted_on_training_labels_and_saved(
    tiny_overrides, tmp_path, word_count, sign
):
    def relabel_examples(examples, count):
        texts = (" ".join(example.context.split()[:count]) for example in examples)
        return [
            dataclasses.replace(example, answers=(text,), spans=((0, len(text)),))
            for example, text in zip(examples, texts, strict=True)
        ]

    write_squad(relabel_examples(DATA.train, word_count), tmp_path / "data" / "train.json")
    write_squad(relabel_examples(DATA.val, 25 - word_count), tmp_path / "data" / "val.json")
    untrained = {"meta.steps": 0, "meta.epochs": 0, "data.target": tmp_path / "data"}
    results = run_training(
        tmp_path / "run", tiny_overrides | untrained | {"decode.fit_length_penalty": True}
    )
    penalty = results["decode"]["length_penalty"]
    assert penalty * sign > 0.05
    assert robustqa_jax.load(tmp_path / "run").decoding.length_penalty == penalty
    before, after = (
        sum(len(line["answer"]) for line in read_jsonl(tmp_path / "run" / "predictions" / name))
        for name in ("val_before.jsonl", "val.jsonl")
    )
    assert (before - after) * sign > 0
    explicit = {"decode.fit_length_penalty": True, "decode.length_penalty": 0.01}
    assert (
        run_training(tmp_path / "explicit", tiny_overrides | untrained | explicit)["decode"][
            "length_penalty"
        ]
        == 0.01
    )


@pytest.mark.parametrize(("schedule", "rate"), [("linear", 0.25), ("constant", 1.0)])
def test_fractional_step_scales_the_linear_rate(tiny_overrides, schedule, rate):
    few_labels = {
        "data.labels_per_domain": 2,
        "meta.steps": 0,
        "meta.epochs": 1,
        "windows.length": 384,
    }
    experiment = build_experiment(
        "reptile", tiny_overrides | few_labels | {"meta.schedule": schedule}
    )
    (stage,) = plan_stages(experiment)  # 6 windows, and 24 in a step.
    assert (stage.steps, stage.get_hyperparameters(0).outer_lr) == (1, rate)


def test_chunks_microbatches_and_vocabulary_pruning_preserve_the_weights(tiny_overrides, tmp_path):
    variants = {
        "default": {},
        "chunks": {"device.chunk_tasks": 2, "device.microbatch_rows": 3},
        "unpruned": {"adamw.weight_decay": 1e-20},
    }
    for name, overrides in variants.items():
        run_training(tmp_path / name, tiny_overrides | LARGE_EPSILON | overrides)
        assert_same_weights(
            load_saved_weights(tmp_path / name), load_saved_weights(tmp_path / "default"), 5e-6
        )


def test_linear_schedule_matches_its_closed_form_and_scales_the_update(tiny_overrides, tmp_path):
    settings = tiny_overrides | {"meta.schedule": "linear", "meta.steps": 60, "meta.outer_lr": 0.5}
    (stage,) = plan_stages(build_experiment("reptile", settings))
    expected = [0.5 * min((step + 1) / 3, (60 - step) / 58) for step in range(60)]
    truncated = dataclasses.replace(stage, steps=30)
    rates = [truncated.get_hyperparameters(step).outer_lr for step in range(60)]
    assert rates == pytest.approx(expected, abs=1e-6)

    # With two steps, the second update is half that of a constant rate.
    runs = {"one": (1, "constant"), "two": (2, "constant"), "linear": (2, "linear")}
    for name, (steps, schedule) in runs.items():
        run_training(
            tmp_path / name, tiny_overrides | {"meta.steps": steps, "meta.schedule": schedule}
        )
    first_step, second_step, linear = (load_saved_weights(tmp_path / name) for name in runs)
    assert_same_weights(
        linear, {name: (first_step[name] + second_step[name]) / 2 for name in first_step}, 1e-6
    )


def test_successful_resume_deletes_the_divergence_record(tiny_overrides, tmp_path, monkeypatch):
    def raise_divergence(*args, **kwargs):
        raise DivergenceError("diverged")

    with monkeypatch.context() as patch, pytest.raises(DivergenceError):
        patch.setattr(stage_runner, "train_stage", raise_divergence)
        run_training(tmp_path, tiny_overrides)
    assert (tmp_path / "diverged.json").exists()
    run_training(tmp_path, tiny_overrides)
    assert not (tmp_path / "diverged.json").exists()


def test_running_an_experiment_does_not_modify_it(tiny_overrides, tmp_path):
    experiment = build_experiment("reptile", tiny_overrides | {"decode.fit_length_penalty": True})
    with pytest.raises(dataclasses.FrozenInstanceError):
        experiment.val = ()
    with pytest.raises(AttributeError):
        experiment.config.decode.length_penalty = 1.0
    results = execute_run(plan_run(experiment), RunDirectory(tmp_path))
    assert results["decode"]["length_penalty"] != experiment.decoding.length_penalty == 0


def test_train_stage_returns_its_metrics_and_snapshots(tiny_overrides):
    experiment = build_experiment("reptile", tiny_overrides)
    (stage,), weights = plan_stages(experiment), experiment.starting_evaluator.weights
    complete, truncated = (
        train_stage(create_trainer(experiment, variant, weights), variant, snapshot_steps=[2])
        for variant in (stage, dataclasses.replace(stage, steps=2))
    )
    assert [record["step"] for record in complete.metrics] == [1, 2, 3]
    assert_same_weights(complete.snapshots[2], truncated.weights)


def test_train_leaves_process_state_unchanged(tiny_overrides, tmp_path):
    def get_process_state():
        loggers = map(logging.getLogger, ("", "absl", "asyncio"))
        logger_states = [
            (logger.level, [*logger.filters], [*logger.handlers]) for logger in loggers
        ]
        return sys.excepthook, sys.unraisablehook, logger_states

    expected = get_process_state()
    run_training(tmp_path, tiny_overrides)
    assert get_process_state() == expected


def test_columns_apply_to_the_source(tiny_overrides, tmp_path):
    for name, examples in ("target", DATA.val), ("source", DATA.train[:8]):
        rows = [
            {"Ask": example.question, "Body": example.context, "Reply": example.answers[0]}
            for example in examples
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "data.target": tmp_path / "target.jsonl",
        "data.source": tmp_path / "source.jsonl",
        "data.columns": "question=Ask,context=Body,answer=Reply",
        "base.epochs": 1,
        "meta.steps": 0,
        "finetune.epochs": 0,
    }
    assert run_training(tmp_path / "run", tiny_overrides | settings, "baseline")["windows"] == 8


@pytest.mark.parametrize("change", ["none", "config", "tokenizer"])
def test_cached_logits_depend_on_the_model_config_and_tokenizer(tiny_overrides, tmp_path, change):
    """The weights are identical, so only the other files can distinguish the cache entries."""
    directory = shutil.copytree(tiny_overrides["model.name"], tmp_path / "model")
    if change == "config":
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(config | {"n_heads": 4}))
    if change == "tokenizer":
        (directory / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    keys = [
        build_experiment(
            "reptile", tiny_overrides | {"model.name": name}
        ).starting_evaluator.model_key
        for name in (tiny_overrides["model.name"], directory)
    ]
    assert (keys[0] == keys[1]) == (change == "none")
