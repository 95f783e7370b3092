"""Fits the no-answer threshold: a model abstains where its null margin exceeds it."""

from collections.abc import Sequence

import numpy as np

from robustqa_jax.data.example import Example
from robustqa_jax.evaluation.selection import compute_question_f1


def fit_threshold(null_margins: np.ndarray, answering_gains: np.ndarray) -> float:
    """Returns the threshold that maximizes F1. A tie is resolved in favour of answering.

    Args:
        answering_gains: For each question, the F1 of its best span minus the F1 of abstaining.
    """
    is_finite = np.isfinite(null_margins)
    values, value_indices = np.unique(null_margins[is_finite], return_inverse=True)
    if not len(values):
        return 0.0
    totals = np.cumsum([0, *np.bincount(value_indices, answering_gains[is_finite])])
    thresholds = np.array([values[0] - 1, *(values[:-1] + values[1:]) / 2, values[-1] + 1])
    return float(thresholds[len(totals) - 1 - np.argmax(totals[::-1])])


def cross_fit_threshold(
    examples: Sequence[Example], spans: Sequence[str], null_margins: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns each question's threshold, fitted on the other folds, and that of all folds."""
    gains = compute_question_f1(examples, spans) - compute_question_f1(examples, [""] * len(spans))
    fold_thresholds = [
        fit_threshold(null_margins[folds != fold], gains[folds != fold])
        for fold in range(folds.max() + 1)
    ]
    return np.array(fold_thresholds)[folds], fit_threshold(null_margins, gains)
