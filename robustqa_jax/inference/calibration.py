"""Fits decoding settings to training labels: `length_penalty` and `max_windows`."""

import dataclasses

import numpy as np

from robustqa_jax.data.windows import END, START, Windows
from robustqa_jax.evaluation.metrics import compute_f1_em
from robustqa_jax.inference.decoding import DecodeConfig, fit_length_penalty, get_window_logits
from robustqa_jax.inference.evaluator import Evaluator
from robustqa_jax.inference.predictor import TokenizedExamples

_MAX_PENALTY_QUESTIONS = 200  # Maximum sample size for fitting `length_penalty`.
_MAX_WINDOWS_CANDIDATES = (32, 24, 16, 12, 8, 6, 4, 3, 2)
_MIN_AFFECTED_QUESTIONS = 20  # With fewer, an F1 comparison is too noisy to limit windows.
_MIN_WINDOW_REDUCTION = 1.5  # A smaller speedup does not justify the risk of missing answers.


def calibrate_length_penalty(
    evaluator: Evaluator, windows: Windows, label_indices: np.ndarray, config: DecodeConfig
) -> DecodeConfig:
    """`config` with the penalty at which answers are as long as the given examples' labels."""
    # One window that contains the answer represents a question, whatever its passage length.
    indices = np.flatnonzero(windows.targets[windows.starts] == 0)
    indices = indices[np.isin(windows.example_indices[indices], label_indices)]
    indices = indices[np.unique(windows.example_indices[indices], return_index=True)[1]]
    sample = np.random.default_rng(0).permutation(indices)[:_MAX_PENALTY_QUESTIONS].tolist()
    if not sample:
        return config
    logits = evaluator.get_logits(windows, np.array(sample), "Fitting the length penalty")
    penalty = fit_length_penalty(
        [get_window_logits(windows, window, logits) for window in sample],
        np.array([_get_label_length(windows, window) for window in sample]),
        config,
    )
    return dataclasses.replace(config, length_penalty=penalty)


def _get_label_length(windows: Windows, window: int) -> int:
    targets = windows.targets[windows.get_token_slice(window)]
    return int(np.argmax(targets[np.argmax(targets & START) :] & END)) + 1


def fit_max_windows(
    evaluator: Evaluator,
    tokenized: TokenizedExamples,
    label_indices: np.ndarray,
    config: DecodeConfig,
) -> int:
    """The smallest `max_windows` with no lower F1 than reading all windows, or else 0.

    The next larger candidate must also qualify, so that one noisy score is not enough. Only
    answerable questions count, because skipping windows makes abstention easier.
    """
    examples = tokenized.examples
    indices = np.array([index for index in label_indices if examples[index].answers], int)
    counts = np.bincount(tokenized.windows.example_indices, minlength=len(examples))[indices]
    candidates = [
        limit
        for limit in _MAX_WINDOWS_CANDIDATES
        if np.count_nonzero(counts > limit) >= _MIN_AFFECTED_QUESTIONS
    ]
    effective_limits = [
        limit
        for limit in candidates[1:]
        if counts.sum() >= _MIN_WINDOW_REDUCTION * np.minimum(counts, limit).sum()
    ]
    if not effective_limits:
        return 0

    def compute_total_f1(limit: int) -> float:
        # Without rereading, every candidate reuses the logits of the first.
        decoding = dataclasses.replace(config, max_windows=limit, reread_tokens=0, abstain=False)
        predictions = evaluator.predict(tokenized, decoding, "Fitting max_windows", indices, 0)
        return sum(
            compute_f1_em(prediction.get_answers(decoding)[0].answer, examples[index].answers)[0]
            for index, prediction in zip(indices, predictions, strict=True)
        )

    baseline = compute_total_f1(0)
    is_qualified = {limit: compute_total_f1(limit) >= baseline > 0 for limit in candidates}
    pairs = zip(candidates, candidates[1:], strict=False)
    return min(
        (
            limit
            for larger_limit, limit in pairs
            if limit in effective_limits and is_qualified[larger_limit] & is_qualified[limit]
        ),
        default=0,
    )
