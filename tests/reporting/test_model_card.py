import pytest

from robustqa_jax.data.example import Example
from robustqa_jax.evaluation.metrics import score_predictions
from robustqa_jax.reporting.model_card import format_model_card

EXAMPLES = [
    Example("1", "law", "?", "red fox", ("fox",)),
    Example("2", "law", "?", "red fox"),
    Example("3", "news", "?", "red fox", ("fox",)),
    Example("4", "news", "?", "red fox", ("red",)),
]


@pytest.mark.parametrize(
    ("domains", "expected"),
    [
        (["law"], ["50% (0% before). F1 on answerable questions: 100.0 (0.0 before)."]),
        (["law", "news"], ["25% (0% before). F1 on answerable questions: 66.7 (33.3 before)."]),
        (["news"], []),
        ([], []),
    ],
)
def test_abstention_figures_cover_the_domains_of_the_model(domains, expected):
    results = score_predictions(EXAMPLES, {"1": "fox", "2": "", "3": "fox", "4": "fox"}) | {
        "before": score_predictions(EXAMPLES, dict.fromkeys("1234", "red")),
        "model": "org/model",
        "stages": [],
        "selected_on": None,
    }
    lines = format_model_card(results, {}, domains).splitlines()
    prefix = "Abstention rate: "
    assert [line.removeprefix(prefix) for line in lines if line.startswith(prefix)] == expected
