"""Confidence intervals of a paired mean difference, over the sampling of passages and seeds."""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_DRAW_COUNT = 20_000


class Interval(NamedTuple):
    """A mean with its bounds, which are infinite if there are too few passages."""

    mean: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.low)


def compute_seed_differences(
    first: Mapping[int, np.ndarray], second: Mapping[int, np.ndarray]
) -> np.ndarray:
    """Returns first - second as [seed pair, question], from two models' scores by seed.

    Equal seeds are paired first and the others in ascending order, up to the smaller seed count.
    """
    first_seeds = sorted(first, key=lambda seed: (seed not in second, seed))
    second_seeds = sorted(second, key=lambda seed: (seed not in first, seed))
    pairs = zip(first_seeds, second_seeds, strict=False)
    return np.array(
        [np.subtract(first[first_seed], second[second_seed]) for first_seed, second_seed in pairs]
    )


def compute_paired_interval(
    differences: np.ndarray,
    passages: Sequence[Hashable],
    *,
    confidence: float = 0.95,
    seed: int = 0,
) -> Interval:
    """Returns the confidence interval of the mean of `differences[seed, question]`.

    A jackknife omits each passage, each seed and each pair of the two. A variance from three
    seeds is itself very uncertain, so each of the two errors follows a Student's t with its own
    degrees of freedom (the Behrens-Fisher interval). With one seed, only the passages vary.

    Args:
        passages: Each question's passage group, as from `near_duplicates.group_passages`.
        seed: Seeds the Monte Carlo draws that sum the two errors.
    """
    differences = np.atleast_2d(np.asarray(differences, dtype=np.float64))
    seed_count, question_count = differences.shape
    if question_count != len(passages) or not differences.size:
        raise ValueError(
            f"differences has shape {differences.shape} for {len(passages)} questions."
        )
    index_by_passage: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    passage_indices = np.array([index_by_passage[passage] for passage in passages])
    sizes = np.bincount(passage_indices)
    mean = float(differences.mean())
    # Too few passages: all agree in sign by chance with a probability above 1 - confidence.
    if 2 * 0.5 ** len(sizes) > 1 - confidence:
        return Interval(mean, -math.inf, math.inf)

    sums = np.stack([np.bincount(passage_indices, row) for row in differences])
    # [seed, passage]: the mean without that passage.
    replicates = (sums.sum(axis=1, keepdims=True) - sums) / (question_count - sizes)
    passage_variance = _compute_jackknife_variance(replicates.mean(axis=0))
    # Unequal passage sizes reduce the effective passage count (Kish's formula).
    degrees_of_freedom = max(question_count**2 / (sizes**2).sum() - 1, 1)
    passage_draws, seed_draws = _draw_t_samples(degrees_of_freedom, max(seed_count - 1, 1), seed)
    errors = math.sqrt(passage_variance) * passage_draws
    if seed_count > 1:
        # The seed-passage interaction is part of both variances, and must count once.
        residuals = replicates - replicates.mean(axis=0)
        interaction = _compute_jackknife_variance(residuals).sum() / (seed_count - 1)
        seed_variance = max(differences.mean(axis=1).var(ddof=1) - interaction, 0) / seed_count
        errors += math.sqrt(seed_variance) * seed_draws
    margin = float(np.quantile(np.abs(errors), confidence))
    return Interval(mean, mean - margin, mean + margin)


@functools.lru_cache(maxsize=64)
def _draw_t_samples(
    passage_degrees: float, seed_degrees: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.standard_t(passage_degrees, _DRAW_COUNT), rng.standard_t(seed_degrees, _DRAW_COUNT)


def _compute_jackknife_variance(replicates: np.ndarray) -> np.ndarray:
    """Returns the variance of an estimate whose leave-one-out values lie along the last axis."""
    return (replicates.shape[-1] - 1) * replicates.var(axis=-1)
