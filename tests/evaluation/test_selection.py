import dataclasses

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data.example import Example
from robustqa_jax.evaluation.selection import Candidate, select_candidate
from robustqa_jax.evaluation.thresholds import cross_fit_threshold, fit_threshold
from robustqa_jax.evaluation.verdict import summarize_selection


def build_examples(count, unanswerable_count=0):
    """The first `unanswerable_count` have no answer, and the label of all others is "pump"."""
    return [
        Example(
            str(index),
            "d",
            "What?",
            " ".join(["pump", *(f"w{index}x{word}" for word in range(19))]),
            ("pump",) * (index >= unanswerable_count),
        )
        for index in range(count)
    ]


def build_answers(is_correct):
    return ["pump" if correct else "wrong" for correct in is_correct]


def simulate_gain_rate(trial_count, *, correlation, copy_count=1, gain=0.0):
    """The fraction of trials with a winner among 7 candidates that are `gain` above the start.

    A model answers correctly where a normal variable exceeds a cutoff. The variable sums the
    question's difficulty and a noise term, whose correlation between candidates is `correlation`.
    """
    rng, originals = np.random.default_rng(0), build_examples(100)
    examples = [
        dataclasses.replace(
            example, id=f"{example.id}.{copy}", context=example.context + " " * copy
        )
        for example in originals
        for copy in range(copy_count)
    ]
    winner_count = 0
    for _ in range(trial_count):
        difficulty, start_noise, shared_noise, *independent_noise = rng.normal(
            size=(10, len(originals))
        )
        noise = correlation**0.5 * shared_noise + (1 - correlation) ** 0.5 * np.array(
            independent_noise
        )
        cutoffs = scipy.special.ndtri([[0.6], *[[0.6 + gain / 100]] * 7])
        is_correct = 0.8 * difficulty + 0.6 * np.vstack([start_noise, noise]) < cutoffs
        start, *candidate_answers = map(build_answers, is_correct.repeat(copy_count, axis=1))
        candidates = [
            Candidate(str(index), answers, True) for index, answers in enumerate(candidate_answers)
        ]
        winner_count += select_candidate(examples, start, candidates).winner is not None
    return winner_count / trial_count


def simulate_gain_rate_with_unanswerable_questions(trial_count):
    """The fraction of trials with a winner, where 60% of the questions have no answer.

    Every candidate is far better than the baseline, but in expectation ties with always abstaining:
    its spans are correct, and half of the questions with a low null margin are answerable.
    """
    rng, folds, winner_count = np.random.default_rng(0), np.arange(100) % 3, 0

    def apply_threshold(spans):
        is_high = np.array([example.unanswerable for example in examples]) & (
            rng.random(100) < 1 / 3
        )
        margins = rng.random(100) + is_high
        thresholds, _ = cross_fit_threshold(examples, spans, margins, folds)
        return np.where(margins > thresholds, "", spans).tolist()

    for _ in range(trial_count):
        examples = build_examples(100, unanswerable_count=rng.binomial(100, 0.6))
        start = build_answers(rng.random(100) < 0.5)
        candidates = [
            Candidate(str(index), apply_threshold(["pump"] * 100), True) for index in range(7)
        ]
        ranking = select_candidate(examples, start, candidates, apply_threshold(start))
        winner_count += ranking.winner is not None
    return winner_count / trial_count


@pytest.mark.parametrize("trial_count", [500, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("correlation", "copy_count"), [(0, 1), (0.8, 1), (0, 3)])
def test_a_false_gain_is_reported_in_at_most_5_percent_of_trials(
    trial_count, correlation, copy_count
):
    assert simulate_gain_rate(trial_count, correlation=correlation, copy_count=copy_count) <= 0.05


@pytest.mark.parametrize("trial_count", [500, pytest.param(2000, marks=pytest.mark.slow)])
def test_abstaining_is_reported_as_a_gain_in_at_most_5_percent_of_trials(trial_count):
    assert simulate_gain_rate_with_unanswerable_questions(trial_count) <= 0.05


def test_a_true_gain_of_15_points_is_usually_reported():
    assert simulate_gain_rate(20, correlation=0.8, gain=15) >= 0.8


@pytest.mark.parametrize(
    ("answer_question", "expected"),
    [
        (lambda index: "pump", ""),
        (lambda index: "pump" if index < 11 else "", "no significant gain"),
        (lambda index: "pump" if index >= 10 else "", "clearly worse on one domain"),
    ],
)
def test_candidate_rejection_reason(answer_question, expected):
    """The starting model is correct only on the ten questions of another domain."""
    examples = build_examples(90)
    examples[:10] = [dataclasses.replace(example, domain="other") for example in examples[:10]]
    candidate = Candidate("trained", list(map(answer_question, range(90))), True)
    ranking = select_candidate(examples, build_answers(np.arange(90) < 10), [candidate])
    assert ranking.candidates[0].rejection_reason == expected
    assert (ranking.winner is None) == bool(expected)


def test_answering_with_the_entire_passage_is_no_gain():
    examples = build_examples(90)
    candidate = Candidate("long", [example.context for example in examples], True)
    (evaluation,) = select_candidate(examples, ["wrong"] * 90, [candidate]).candidates
    assert evaluation.gain.low > 0 and evaluation.rejection_reason.endswith("random spans")


def test_a_gain_that_abstaining_explains_is_rejected_and_described():
    examples = build_examples(100, unanswerable_count=60)
    start = build_answers(np.arange(100) >= 85)
    candidate = Candidate("trained", ["wrong"] * 9 + [""] * 81 + ["pump"] * 10, True)
    record = summarize_selection(select_candidate(examples, start, [candidate]), examples)
    assert record["winner"] == "no adaptation"
    assert (
        record["candidates"][1]["rejection_reason"] == "no significant gain over always abstaining"
    )
    for fact in "scores 61.0 F1", "81% of", "abstaining scores 60.0", "is 25.0", "is 37.5":
        assert fact in record["verdict"]


def test_only_a_trained_candidate_must_outperform_the_thresholded_start():
    examples = build_examples(100, unanswerable_count=50)
    thresholded = [""] * 50 + ["pump"] * 40 + ["wrong"] * 10
    slightly_better = [*thresholded[:-1], "pump"]
    candidates = [Candidate("threshold", thresholded), Candidate("trained", slightly_better, True)]
    ranking = select_candidate(examples, ["pump"] * 100, candidates, thresholded)
    assert ranking.winner.candidate.name == "threshold"
    assert ranking.candidates[1].rejection_reason.endswith("starting model with a threshold")


def test_a_small_consistent_gain_is_accepted_despite_a_noisy_candidate():
    examples = [
        dataclasses.replace(example, answers=("pump w",)) for example in build_examples(100)
    ]
    start = ["pump w x" if index % 5 == 0 else "pump" if index % 2 else "" for index in range(100)]
    consistent = [answer.removesuffix(" x") for answer in start]
    noisy = ["" if answer else "pump w" for answer in start]
    candidates = [Candidate("consistent", consistent), Candidate("noisy", noisy, True)]
    assert select_candidate(examples, start, candidates).winner.candidate.name == "consistent"


def test_no_candidates_give_no_winner():
    examples = build_examples(10)
    record = summarize_selection(select_candidate(examples, ["pump"] * 10, []), examples)
    assert (
        record["verdict"] == "No candidate was accepted, so the saved model is the starting model."
    )


def test_the_verdict_names_unscored_labels_and_the_window_limit():
    examples = build_examples(10)
    ranking = select_candidate(examples, ["pump"] * 10, [])
    verdict = summarize_selection(ranking, examples, seen_count=127, max_windows=2)["verdict"]
    assert "127 more labels" in verdict and "decode.max_windows=2" in verdict


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(-9, 9)), min_size=1))
def test_the_threshold_equals_brute_force(rows):
    margins, gains = np.array(rows, float).T
    best_total = max(gains[margins <= threshold].sum() for threshold in range(-6, 6))
    assert gains[margins <= fit_threshold(margins, gains)].sum() == best_total


def test_a_fold_does_not_influence_its_own_threshold():
    examples = build_examples(4, unanswerable_count=2)
    margins, folds = np.array([3.0, 30, 1, 10]), np.array([0, 1, 0, 1])
    thresholds, _ = cross_fit_threshold(examples, ["pump"] * 4, margins, folds)
    assert thresholds.tolist() == [20, 2, 20, 2]
