import math

import numpy as np
import pytest
import scipy.stats

from robustqa_jax.evaluation.intervals import (
    Interval,
    compute_paired_interval,
    compute_seed_differences,
)

# Questions per passage, non-uniform as in real data: a few long passages among many short ones.
MANY_PASSAGES = np.repeat(np.arange(140), [12] * 10 + [2] * 30 + [1] * 100)
FEW_PASSAGES = np.repeat(np.arange(8), [2, 3, 3, 4, 4, 5, 6, 9])


def simulate_differences(rng, passages, seed_count, seed_sd):
    """Differences whose true mean is zero, with passage, question, seed and interaction effects."""
    return (
        rng.normal(0, 10, passages.max() + 1)[passages]
        + rng.normal(0, 15, len(passages))
        + rng.normal(0, seed_sd, (seed_count, 1))
        + rng.normal(0, 15, (seed_count, len(passages)))
    )


@pytest.mark.parametrize(
    ("passages", "seed_count", "seed_sd"),
    [(MANY_PASSAGES, 1, 0), (MANY_PASSAGES, 3, 1), (MANY_PASSAGES, 3, 4), (FEW_PASSAGES, 1, 0)],
)
def test_coverage_is_95_percent_under_the_null(passages, seed_count, seed_sd):
    rng = np.random.default_rng(0)
    trials = [simulate_differences(rng, passages, seed_count, seed_sd) for _ in range(500)]
    covered = np.mean(
        [not compute_paired_interval(trial, passages.tolist()).excludes_zero for trial in trials]
    )
    assert 0.925 <= covered <= 0.98


def test_a_true_difference_is_detected():
    rng = np.random.default_rng(0)
    assert all(
        compute_paired_interval(
            simulate_differences(rng, MANY_PASSAGES, 3, 1) + 12, MANY_PASSAGES
        ).low
        > 0
        for _ in range(20)
    )


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_equal_passages_give_the_t_interval_of_their_means(confidence):
    values = np.random.default_rng(0).normal(3, 10, (12, 4))
    names = [name for name in "abcdefghijkl" for _ in range(4)]
    actual = compute_paired_interval(values.reshape(1, -1), names, confidence=confidence)
    expected = scipy.stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval(confidence)
    assert actual.mean == pytest.approx(values.mean())
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.03)


def test_seed_noise_alone_gives_the_t_interval_of_the_seeds():
    actual = compute_paired_interval(np.tile([[1.0], [2.0], [4.0]], 50), range(50))
    expected = scipy.stats.ttest_1samp([1, 2, 4], 0).confidence_interval()
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.05)


def test_repeating_the_questions_of_a_passage_does_not_narrow_the_interval():
    values = simulate_differences(np.random.default_rng(0), FEW_PASSAGES, 3, 2)
    repeated = compute_paired_interval(np.tile(values, 5), np.tile(FEW_PASSAGES, 5))
    assert repeated == pytest.approx(compute_paired_interval(values, FEW_PASSAGES))


def test_five_passages_give_an_unbounded_interval():
    actual = compute_paired_interval(np.full((3, 50), 100.0), list(range(5)) * 10)
    assert actual == (100, -math.inf, math.inf)
    assert not actual.excludes_zero


def test_identical_answers_are_no_clear_difference():
    actual = compute_paired_interval(np.zeros((2, 30)), range(30))
    assert actual == (0, 0, 0)
    assert not actual.excludes_zero
    assert Interval(-2, -3, -1).excludes_zero


def test_mismatched_shapes_are_rejected():
    with pytest.raises(ValueError, match="3 questions"):
        compute_paired_interval(np.zeros((1, 4)), "abc")


def test_equal_seeds_pair_first_and_surplus_seeds_are_dropped():
    first, second = {0: [10], 1: [20], 2: [30]}, {2: [3], 7: [4]}
    assert compute_seed_differences(first, second).tolist() == [[27], [6]]
