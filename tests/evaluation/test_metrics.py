import pytest

from robustqa_jax.data.example import Example
from robustqa_jax.evaluation.metrics import ABSTENTION_KEYS, score_predictions

EXAMPLES = [
    Example("1", "a", "?", "red fox", ("red fox",)),
    Example("2", "a", "?", "red fox", ("fox",)),
    Example("3", "b", "?", "red fox", ("red",)),
    Example("4", "b", "?", "red fox"),
    Example("5", "b", "?", "red fox"),
]


def test_answerable_and_unanswerable_questions_are_scored_separately():
    result = score_predictions(EXAMPLES, {"1": "fox", "2": "fox", "3": "", "4": "", "5": "red"})
    assert result["has_answer"] == pytest.approx({"f1": 500 / 9, "em": 100 / 3, "questions": 3})
    assert result["no_answer"] == {"f1": 50, "em": 50, "questions": 2}
    assert result["abstention_rate"] == 0.4


def test_abstention_keys_need_an_unanswerable_question():
    assert not set(ABSTENTION_KEYS) & set(score_predictions(EXAMPLES[:3], {"1": ""}))


def test_a_missing_prediction_is_not_an_abstention():
    result = score_predictions(EXAMPLES[3:], {"4": ""})
    assert (result["abstention_rate"], result["f1"]) == (0.5, 50)
    assert result["has_answer"] == {"f1": None, "em": None, "questions": 0}
