"""Soft labels from a teacher."""

import dataclasses
import json

import numpy as np
import pytest

import robustqa_jax
from robustqa_jax import UserError
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.windows import WindowConfig
from robustqa_jax.inference.predictor import TokenizedExamples
from robustqa_jax.training.distillation import build_soft_labels
from tests.conftest import SAMPLE, build_config, save_tiny_model

DATA = load_dataset(SAMPLE)


def test_teacher_spans_map_to_their_tokens_or_to_cls(real_tokenizer):
    context = "one two three four five six seven eight nine ten"
    examples = [
        Example("answerable", "d", "Which?", context, ("two",), ((4, 7),)),
        Example("unanswerable", "d", "Which?", context),
    ]
    tokenized = TokenizedExamples.from_examples(examples, real_tokenizer, WindowConfig(11, 2, 2))
    # "two three", "five", "ten" and padding. The windows contain one to six, and five to ten.
    spans = np.array([[(4, 13, 0.3), (19, 23, 0.15), (45, 48, 0.05), (0, 0, 0)]] * 2)
    soft_labels, windows = build_soft_labels(tokenized, spans), tokenized.windows
    words = ["[CLS]", *context.split()]
    ids = [real_tokenizer.opening[0], *real_tokenizer.encode([context])[0].ids]
    actual = [
        {
            words[ids.index(windows.tokens[token])]: round(float(soft_labels[token, column]), 3)
            for token in range(start, start + size)
            if soft_labels[token, column]
        }
        for start, size in zip(windows.starts, windows.sizes, strict=True)
        for column in (0, 1)
    ]
    assert actual[:2] == [{"[CLS]": 0.1, word: 0.6, "five": 0.3} for word in ("two", "three")]
    assert actual[2:] == [{"[CLS]": 0.6, "five": 0.3, "ten": 0.1}] * 2 + [{}] * 4


def test_student_follows_the_teacher_over_wrong_labels(tiny_overrides, tmp_path):
    mislabelled = [
        dataclasses.replace(example, answers=(example.context[:1],), spans=((0, 1),))
        for example in DATA.val
    ]
    for name, train in ("right", DATA.val), ("wrong", mislabelled):
        write_squad(train, tmp_path / name / "train.json")
        write_squad(DATA.val, tmp_path / name / "val.json")
    long_training = tiny_overrides | {"meta.steps": 200, "meta.inner_lr": 5e-3}
    teacher = robustqa_jax.train(
        build_config("reptile", long_training | {"data.target": tmp_path / "right"}),
        tmp_path / "teacher",
    )
    distillation = {"distill.teacher": tmp_path / "teacher", "distill.weight": 1}
    student = robustqa_jax.train(
        build_config("reptile", long_training | distillation | {"data.target": tmp_path / "wrong"}),
        tmp_path / "student",
    )
    assert student["f1"] > teacher["f1"] - 10 > student["before"]["f1"] + 10


def test_run_directory_rejects_a_different_teacher_but_not_a_moved_one(tiny_overrides, tmp_path):
    def train_with_teacher(teacher):
        settings = tiny_overrides | {"distill.teacher": teacher}
        return robustqa_jax.train(build_config("reptile", settings), tmp_path / "run")

    first = train_with_teacher(save_tiny_model(tmp_path / "original"))
    assert train_with_teacher((tmp_path / "original").rename(tmp_path / "moved")) == first
    stored = json.loads((tmp_path / "moved" / "config.json").read_text())
    stored["robustqa"] = {"decode.length_penalty": 0.5}  # The same weights now answer differently.
    (tmp_path / "moved" / "config.json").write_text(json.dumps(stored))
    for other in (tmp_path / "moved", tiny_overrides["model.name"], ""):
        with pytest.raises(UserError, match="different distill.teacher"):
            train_with_teacher(other)
