"""The rule by which `adapt` accepts a candidate, from each candidate's held-out answers."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robustqa_jax.data.example import Example
from robustqa_jax.data.near_duplicates import group_passages
from robustqa_jax.evaluation.intervals import Interval, compute_paired_interval
from robustqa_jax.evaluation.metrics import compute_f1_em

NO_ADAPTATION = "no adaptation"  # The name of the starting model in results.json.
# The false-positive rate of 5% covers a test of the best candidate and a stricter one of each.
_BEST_CANDIDATE_LEVEL = 0.04
_SINGLE_CANDIDATE_CONFIDENCE = 0.999
_SIGN_FLIP_BATCHES, _SIGN_FLIP_BATCH_SIZE = 8, 500
_RANDOM_SPAN_COUNT = 20
_MIN_F1_OVER_CHANCE = 1.0


class Candidate(NamedTuple):
    name: str
    answers: Sequence[str]  # Held out; "" is an abstention.
    is_trained: bool = False


@dataclasses.dataclass(frozen=True)
class Evaluation:
    candidate: Candidate
    f1: float
    gain: Interval  # Over the starting model.
    rejection_reason: str = ""  # Empty for an accepted candidate and for a baseline.


@dataclasses.dataclass(frozen=True)
class Ranking:
    """`baselines` excludes the starting model. `winner` is None if no candidate is accepted."""

    start: Evaluation
    baselines: list[Evaluation]
    candidates: list[Evaluation]
    winner: Evaluation | None


def compute_question_f1(examples: Sequence[Example], answers: Sequence[str]) -> np.ndarray:
    pairs = zip(examples, answers, strict=True)
    return np.array([compute_f1_em(answer, example.answers)[0] for example, answer in pairs])


def select_candidate(
    examples: Sequence[Example],
    starting_answers: Sequence[str],
    candidates: Sequence[Candidate],
    thresholded_answers: Sequence[str] | None = None,
) -> Ranking:
    """Selects the highest-F1 candidate with a significant gain over every baseline.

    Args:
        thresholded_answers: The starting model's answers under a cross-fitted no-answer
            threshold, which trained candidates must outperform. None if all are answerable.
    """
    _, groups = np.unique(np.array(group_passages(examples), object), return_inverse=True)
    start = Candidate(NO_ADAPTATION, starting_answers)
    starting_f1 = compute_question_f1(examples, starting_answers)
    candidate_f1 = np.array(
        [compute_question_f1(examples, candidate.answers) for candidate in candidates]
    )

    # (baseline, rejection reason, indices of the candidates that must outperform it)
    all_indices = list(range(len(candidates)))
    comparisons = [(start, "no significant gain", all_indices)]
    if any(example.unanswerable for example in examples):
        baseline = Candidate("always abstaining", [""] * len(examples))
        comparisons.append((baseline, "no significant gain over always abstaining", all_indices))
    if thresholded_answers is not None:
        baseline = Candidate("the starting model with a threshold", thresholded_answers)
        trained_indices = [index for index in all_indices if candidates[index].is_trained]
        comparisons.append((baseline, f"no significant gain over {baseline.name}", trained_indices))

    reasons = [""] * len(candidates)
    for baseline, reason, indices in comparisons:
        if indices:
            differences = candidate_f1[indices] - compute_question_f1(examples, baseline.answers)
            for index, gain_reason in zip(
                indices, _test_gains(differences, groups, reason), strict=True
            ):
                reasons[index] = reasons[index] or gain_reason
    for index in all_indices:
        reasons[index] = (
            reasons[index]
            or _check_domains(examples, candidate_f1[index] - starting_f1, groups)
            or _check_against_chance(examples, candidates[index].answers, groups)
        )

    def evaluate_candidate(candidate: Candidate, rejection_reason: str = "") -> Evaluation:
        f1 = compute_question_f1(examples, candidate.answers)
        gain = compute_paired_interval(f1 - starting_f1, groups.tolist())
        return Evaluation(candidate, float(f1.mean()), gain, rejection_reason)

    evaluations = list(map(evaluate_candidate, candidates, reasons))
    accepted_evaluations = [
        evaluation for evaluation in evaluations if not evaluation.rejection_reason
    ]
    return Ranking(
        start=evaluate_candidate(start),
        baselines=[evaluate_candidate(baseline) for baseline, _, _ in comparisons[1:]],
        candidates=evaluations,
        winner=max(accepted_evaluations, key=lambda evaluation: evaluation.f1, default=None),
    )


def _test_gains(differences: np.ndarray, groups: np.ndarray, reason: str) -> list[str]:
    """Returns a rejection reason, or "", for each row of `differences[candidate, question]`.

    The best of several candidates gains by chance more often than a single one. A gain must
    therefore also be larger than the best candidate's gain under the null hypothesis, which is
    simulated by flipping the sign of each passage group's differences for all candidates at once.
    """
    passage_groups = groups.tolist()
    intervals = [compute_paired_interval(row, passage_groups) for row in differences]
    if all(interval.low <= 0 for interval in intervals):
        return [reason] * len(intervals)
    sums = np.stack([np.bincount(groups, row) for row in differences])  # [candidate, group]
    # A candidate whose interval is below 0 can't be selected, and would inflate the null maximum.
    eligible_sums = sums[[interval.high >= 0 for interval in intervals]]
    rng = np.random.default_rng(0)
    shape = sums.shape[1], _SIGN_FLIP_BATCH_SIZE
    null_maxima = np.concatenate(
        [
            (eligible_sums @ (rng.integers(2, size=shape, dtype=np.int8) * 2.0 - 1)).max(axis=0)
            for _ in range(_SIGN_FLIP_BATCHES)
        ]
    )

    def find_rejection_reason(row: np.ndarray, interval: Interval) -> str:
        if interval.low <= 0:
            return reason
        if np.mean(null_maxima >= row.sum() - 1e-6) <= _BEST_CANDIDATE_LEVEL:
            return ""
        # The stricter interval accepts a small, consistent gain among noisier candidates.
        strict_interval = compute_paired_interval(
            row, passage_groups, confidence=_SINGLE_CANDIDATE_CONFIDENCE
        )
        return (
            ""
            if strict_interval.low > 0
            else f"{reason} after correcting for {len(differences)} candidates"
        )

    return list(map(find_rejection_reason, differences, intervals))


def _check_domains(examples: Sequence[Example], differences: np.ndarray, groups: np.ndarray) -> str:
    domains = np.array([example.domain for example in examples])
    for domain in np.unique(domains):
        mask = domains == domain
        if compute_paired_interval(differences[mask], groups[mask].tolist()).high < 0:
            return "clearly worse on one domain"
    return ""


def _check_against_chance(
    examples: Sequence[Example], answers: Sequence[str], groups: np.ndarray
) -> str:
    """Longer answers overlap any label more often, so F1 can increase on random labels."""
    rng = np.random.default_rng(0)
    margins_over_chance = [
        compute_f1_em(answer, example.answers)[0] - _estimate_chance_f1(example, answer, rng)
        for example, answer in zip(examples, answers, strict=True)
        if example.answers
    ]
    passage_groups = groups[[bool(example.answers) for example in examples]].tolist()
    if margins_over_chance:
        interval = compute_paired_interval(np.array(margins_over_chance), passage_groups)
        if interval.low > _MIN_F1_OVER_CHANCE:
            return ""
    return "F1 is not significantly above that against random spans"


def _estimate_chance_f1(example: Example, answer: str, rng: np.random.Generator) -> float:
    """Returns the mean F1 of `answer` against random spans of the label's length."""
    words = example.context.split()
    length = max(len(example.answers[0].split()), 1)
    starts = rng.integers(max(len(words) - length, 0) + 1, size=_RANDOM_SPAN_COUNT).tolist()
    labels = (" ".join(words[start : start + length]) for start in starts)
    return sum(compute_f1_em(answer, [label])[0] for label in labels) / _RANDOM_SPAN_COUNT
