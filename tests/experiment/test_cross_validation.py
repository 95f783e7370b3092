import dataclasses
import json
import random
import shutil

import numpy as np
import pytest

import robustqa_jax
from robustqa_jax.data import eda
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.training_record import FILE_NAME, TrainingRecord
from robustqa_jax.errors import UserError
from robustqa_jax.experiment import cross_validation
from robustqa_jax.reporting.report import write_report
from tests.conftest import assert_same_weights, build_config, load_saved_weights

FUNCTION_WORDS = ["the", "with", "for", "until", "of", "to", "in", "on", "at"]
CONTENT_WORDS = ["rent", "goods", "butter", "flour", "oven", "seal", "line", "pan", "order", "tray"]


def generate_examples(count=90, *, seed=0, label="pump", unanswerable_fraction=0.0):
    """Each answerable passage has one "pump", which a tiny model can learn to find.

    With label="random", the answer is a random word, which a model can only memorize.
    """
    rng, examples = random.Random(seed), []
    for index in range(count):
        words = rng.choices(FUNCTION_WORDS + CONTENT_WORDS * (label == "random"), k=12)
        name, position = f"{seed}.{index}", rng.randrange(12)
        if index < unanswerable_fraction * count:
            examples.append(Example(name, "d", "what?", " ".join(words)))
            continue
        if label == "pump":
            words[position] = "pump"
        start = sum(len(word) + 1 for word in words[:position])
        spans = ((start, start + len(words[position])),)
        examples.append(Example(name, "d", "what?", " ".join(words), (words[position],), spans))
    return examples


def run_adapt(overrides, directory, examples):
    write_squad(examples, directory / "labels.json")
    settings = {"data.target": directory / "labels.json", "meta.steps": 0, "meta.inner_lr": 1e-2}
    return robustqa_jax.train(build_config("adapt", overrides | settings), directory / "run")


@pytest.fixture(scope="module")
def first_round(tiny_overrides, tmp_path_factory):
    """A directory whose `run` adapted the tiny model to `generate_examples()`."""
    directory = tmp_path_factory.mktemp("first_round")
    run_adapt(tiny_overrides, directory, generate_examples())
    return directory


@pytest.fixture
def trained_indices(monkeypatch):
    """For each fold that is trained, the indices of the examples in its batches."""
    indices, train_stage = [], cross_validation.train_stage

    def record_indices(trainer, stage, *args, **kwargs):
        tasks = (task for step in range(stage.steps) for task in stage.episodes[step])
        windows = np.concatenate([batch for task in tasks for batch in task.support])
        indices.append(set(stage.pool.windows.example_indices[windows].tolist()))
        return train_stage(trainer, stage, *args, **kwargs)

    monkeypatch.setattr(cross_validation, "train_stage", record_indices)
    return indices


def test_a_true_gain_is_kept_and_reported(first_round):
    results = json.loads((first_round / "run" / "results.json").read_text())
    assert results["f1"] > 90 > 50 > results["before"]["f1"]
    assert (
        results["selected_on"] == "cross-validation"
        and "improves F1" in results["adapt"]["verdict"]
    )
    reader = robustqa_jax.load(first_round / "run")
    assert reader.answer("what?", "with for pump of to").answer == "pump"
    page = write_report([first_round / "run"]).read_text(encoding="utf-8")
    assert (
        page.index("Adaptation improves F1") < page.index(">winner<") < page.index("Unadapted F1")
    )


@pytest.mark.parametrize(
    ("stored_folds", "expected_count"), [("same", 0), ("absent", 0), ("different", 6)]
)
def test_finished_folds_are_reused_only_with_the_same_assignment(
    first_round, tiny_overrides, tmp_path, trained_indices, stored_folds, expected_count
):
    run = shutil.copytree(first_round / "run", tmp_path / "run")
    expected_f1 = json.loads((run / "results.json").read_text())["f1"]
    (run / "results.json").unlink()
    progress = json.loads((run / "cross_validation.json").read_text())
    if stored_folds == "absent":
        del progress["folds"]
    elif stored_folds == "different":
        progress["folds"].reverse()
    (run / "cross_validation.json").write_text(json.dumps(progress))
    assert run_adapt(tiny_overrides, tmp_path, generate_examples())["f1"] == expected_f1
    assert len(trained_indices) == expected_count


@pytest.mark.parametrize("copy_kind", ["eda", "trailing space"])
def test_memorizing_copies_of_random_labels_is_no_gain(
    tiny_overrides, tmp_path, trained_indices, copy_kind
):
    originals = generate_examples(30, label="random")
    if copy_kind == "eda":
        copies = eda.augment(originals, operations=["swap", "delete"], copies=3)
    else:
        copies = [
            dataclasses.replace(
                example, id=f"{example.id}.{count}", context=example.context + " " * count
            )
            for example in originals
            for count in (1, 2, 3)
        ]
    results = run_adapt(tiny_overrides, tmp_path, originals + copies)
    folds = [tuple(index in fold for fold in trained_indices[:3]) for index in range(120)]
    assert all(sum(fold) == 2 for fold in folds)
    assert folds[30:] == [fold for fold in folds[:30] for _ in range(3)]
    assert results["adapt"]["scored_labels"] == (30 if copy_kind == "eda" else 120)
    assert results["adapt"]["seen_labels"] == 0
    assert results["adapt"]["winner"] == "no adaptation"
    assert results["f1"] == results["before"]["f1"]
    starting_weights = load_saved_weights(tiny_overrides["model.name"], "")
    assert_same_weights(load_saved_weights(tmp_path / "run"), starting_weights)
    assert not TrainingRecord.load(tmp_path / "run" / "model").mark_seen(originals).any()


def test_eda_copies_without_their_originals_are_rejected(tiny_overrides, tmp_path):
    copies = eda.augment(generate_examples(label="random"), operations=["swap"])
    with pytest.raises(UserError, match="no labelled training questions except EDA copies"):
        run_adapt(tiny_overrides, tmp_path, copies)


def test_a_threshold_is_fitted_saved_and_reported(tiny_overrides, tmp_path):
    results = run_adapt(tiny_overrides, tmp_path, generate_examples(unanswerable_fraction=1 / 3))
    assert results["has_answer"]["f1"] > 90 and results["no_answer"]["f1"] > 90
    passages = ["with for of to in on at with for of to in", "with for pump of to in on at with"]
    answers = robustqa_jax.load(tmp_path / "run").answer("what?", passages)
    assert [answer.answer for answer in answers] == ["", "pump"]
    card = (tmp_path / "run" / "model" / "README.md").read_text(encoding="utf-8")
    assert f"Abstention rate: {results['abstention_rate']:.0%} (0% before)" in card
    assert f"F1 on answerable questions: {results['has_answer']['f1']:.1f}" in card


def test_a_gain_that_abstaining_explains_is_not_reported(tiny_overrides, tmp_path):
    examples = generate_examples(label="random", unanswerable_fraction=0.6)
    adapt = run_adapt(tiny_overrides, tmp_path, examples)["adapt"]
    best = max(adapt["candidates"], key=lambda candidate: candidate["f1"])
    assert best["interval"][0] > 30
    assert best["rejection_reason"] == "no significant gain over always abstaining"
    assert adapt["winner"] == "no adaptation"
    assert "always abstaining scores 6" in adapt["verdict"]


def test_a_second_round_scores_only_the_new_labels(
    first_round, tiny_overrides, tmp_path, trained_indices
):
    """The new labels mark a word that is absent from the first model's data."""
    old_examples = generate_examples()
    new_examples = [
        dataclasses.replace(
            example, context=example.context.replace("pump", "oven"), answers=("oven",)
        )
        for example in generate_examples(45, seed=1)
    ]
    overrides = tiny_overrides | {"model.name": str(first_round / "run")}
    results = run_adapt(overrides, tmp_path, old_examples + new_examples)
    assert (results["adapt"]["seen_labels"], results["domains"]["d"]["questions"]) == (90, 45)
    fold_counts = [sum(index in fold for fold in trained_indices[:3]) for index in range(135)]
    assert fold_counts == [3] * 90 + [2] * 45
    assert results["f1"] > 90 and results["adapt"]["winner"] != "no adaptation"
    unseen_examples = generate_examples(20, seed=2)
    assert (
        TrainingRecord.load(tmp_path / "run" / "model").exclude_seen(
            old_examples + new_examples + unseen_examples
        )
        == unseen_examples
    )


@pytest.mark.parametrize("has_record", [True, False])
def test_a_second_round_without_new_labels_is_rejected(
    first_round, tiny_overrides, tmp_path, has_record
):
    """Without a record, as from release 0.4.0, the model's run directory identifies the labels."""
    run = shutil.copytree(first_round / "run", tmp_path / "first")
    if not has_record:
        (run / "model" / FILE_NAME).unlink()
    edited = [
        dataclasses.replace(example, context=example.context + ".")
        for example in generate_examples()
    ]
    with pytest.raises(UserError, match="was trained on 90 of the 90 labels"):
        run_adapt(tiny_overrides | {"model.name": str(run)}, tmp_path, edited)
