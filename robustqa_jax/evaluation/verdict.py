"""The `adapt` entry of results.json: the winner, the verdict and each candidate's scores."""

from collections.abc import Sequence
from typing import Any

from robustqa_jax.data.example import Example
from robustqa_jax.evaluation.intervals import Interval
from robustqa_jax.evaluation.metrics import ABSTENTION_KEYS, score_predictions
from robustqa_jax.evaluation.selection import Evaluation, Ranking


def summarize_selection(
    ranking: Ranking, examples: Sequence[Example], seen_count: int = 0, max_windows: int = 0
) -> dict[str, Any]:
    """Returns the entry for a ranking on `examples`.

    Args:
        seen_count: The labels that were not scored, because the starting model was trained on them.
        max_windows: The saved model's `decode.max_windows`.
    """

    def summarize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
        gain, answers = evaluation.gain, evaluation.candidate.answers
        scores = score_predictions(
            examples, dict(zip((example.id for example in examples), answers, strict=True))
        )
        return {
            "name": evaluation.candidate.name,
            "f1": evaluation.f1,
            "gain": gain.mean,
            "interval": [gain.low, gain.high] if gain.is_bounded else [None, None],
            "rejection_reason": evaluation.rejection_reason,
        } | {key: scores[key] for key in ABSTENTION_KEYS if key in scores}

    start = summarize_evaluation(ranking.start)
    baselines = list(map(summarize_evaluation, ranking.baselines))
    best = ranking.winner or max(
        ranking.candidates, key=lambda evaluation: evaluation.f1, default=None
    )
    sentences = [_format_outcome(ranking, best, len(examples))]
    if best and baselines:
        sentences.append(_format_abstention(start, summarize_evaluation(best), baselines[0]))
    if seen_count:
        sentences.append(
            f"{seen_count} more labels were not scored, because the starting model was trained "
            "on their passages."
        )
    if max_windows:
        sentences.append(
            f"The saved model reads only the best-ranked windows of a passage "
            f"(decode.max_windows={max_windows})."
        )
    return {
        "winner": (ranking.winner or ranking.start).candidate.name,
        "verdict": " ".join(sentences),
        "candidates": [start, *map(summarize_evaluation, ranking.candidates)],
        "baselines": baselines,
        "scored_labels": len(examples),
        "seen_labels": seen_count,
    }


def format_gain(gain: Interval) -> str:
    bounds = f"95% interval {gain.low:+.1f} to {gain.high:+.1f}"
    return f"{gain.mean:+.1f} F1 ({bounds if gain.is_bounded else 'too few passages'})"


def _format_outcome(ranking: Ranking, best: Evaluation | None, label_count: int) -> str:
    outcome = "No candidate was accepted, so the saved model is the starting model."
    if best is None:
        return outcome
    name = best.candidate.name
    gain_description = f"{format_gain(best.gain)} in cross-validation on {label_count} labels"
    if ranking.winner:
        return (
            f"Adaptation improves F1. The winner ({name}) gained {gain_description}. "
            "That score selected it "
            f"among {len(ranking.candidates)} candidates, so it is slightly optimistic. The saved "
            "model uses all the labels."
        )
    return (
        f"{outcome} The best candidate ({name}) was rejected: {best.rejection_reason}. It differed "
        f"from the starting model by {gain_description}."
    )


def _format_abstention(
    start: dict[str, Any], best: dict[str, Any], abstention_baseline: dict[str, Any]
) -> str:
    text = (
        f"That candidate scores {best['f1']:.1f} F1 and abstains on {best['abstention_rate']:.0%} "
        f"of the questions; always abstaining scores {abstention_baseline['f1']:.1f}."
    )
    if best["has_answer"]["questions"]:
        text += (
            f" Its F1 on answerable questions is {best['has_answer']['f1']:.1f}, and the starting "
            f"model's is {start['has_answer']['f1']:.1f}."
        )
    return text
