import numpy as np

from robustqa_jax.inference.forward import ForwardPass
from tests.conftest import build_experiment


def test_logits_are_computed_once_per_window_and_never_mutated(tiny_overrides, monkeypatch):
    experiment = build_experiment("reptile", tiny_overrides)
    windows, start = experiment.tokenize(experiment.val[:6]).windows, experiment.starting_evaluator
    trained = start.with_weights(start.weights | {"head.kernel": -start.weights["head.kernel"]})
    expected = [
        experiment.forward.compute_logits(evaluator.weights, windows)
        for evaluator in (start, trained)
    ]
    computed, compute_logits = [], ForwardPass.compute_logits

    def record_indices(*args, **kwargs):
        computed.extend(kwargs["indices"])
        return compute_logits(*args, **kwargs)

    monkeypatch.setattr(ForwardPass, "compute_logits", record_indices)
    for evaluator, expected_logits in zip((start, trained), expected, strict=True):
        first = evaluator.get_logits(windows, np.array([0, 3]), "Scoring")
        first_copy = first.copy()
        for indices in np.array([3, 4]), np.arange(len(windows)), np.array([1]):
            logits = evaluator.get_logits(windows, indices, "Scoring")
        np.testing.assert_allclose(logits, expected_logits, atol=1e-5)
        np.testing.assert_array_equal(first, first_copy)
    assert sorted(computed) == sorted(2 * list(range(len(windows))))
