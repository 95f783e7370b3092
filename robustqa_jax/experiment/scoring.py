"""Answers and scores for the examples of an experiment."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.evaluation import metrics
from robustqa_jax.experiment.setup import Experiment
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.evaluator import Evaluator

_RESULT_KEYS = ("f1", "em", "domains", *metrics.ABSTENTION_KEYS)


def compute_scores(examples: Sequence[Example], answers: Sequence[Answer]) -> dict[str, Any]:
    """The scores that `results.json` stores."""
    predictions = {
        example.id: answer.answer for example, answer in zip(examples, answers, strict=True)
    }
    scores = metrics.score_predictions(examples, predictions)
    return {key: scores[key] for key in _RESULT_KEYS if key in scores}


def answer_examples(
    experiment: Experiment,
    examples: Sequence[Example],
    evaluator: Evaluator,
    decoding: DecodeConfig,
    label: str,
    domain_evaluators: Mapping[str, Evaluator] | None = None,
    expected_passes: int = 2,
) -> list[Answer]:
    """The best answer to each example, from its domain's evaluator if there is one."""
    groups = collections.defaultdict(list)
    for example in examples:
        groups[(domain_evaluators or {}).get(example.domain, evaluator)].append(example)
    answers = {}
    for group_evaluator, group in groups.items():
        tokenized = experiment.tokenize(group)
        predictions = group_evaluator.predict(tokenized, decoding, label, None, expected_passes)
        for example, prediction in zip(group, predictions, strict=True):
            answers[example.id] = prediction.get_answers(decoding)[0]
    return [answers[example.id] for example in examples]
