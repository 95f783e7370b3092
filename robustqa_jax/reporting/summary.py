"""The statistics that tables and plots show: means over seeds, paired gains and ITC."""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from robustqa_jax.evaluation.intervals import (
    Interval,
    compute_paired_interval,
    compute_seed_differences,
)
from robustqa_jax.evaluation.metrics import is_abstention
from robustqa_jax.reporting.run_records import F1, RunGroup, partition_by_questions

# Below this increase in training time, ITC would mostly measure timing noise.
MIN_TIME_INCREASE_PERCENT = 5

type Indices = Sequence[int] | None  # Of questions; None selects all.


class Summary:
    """The finished runs of a sweep point, which all answered the same questions.

    Attributes:
        before, after: Scores, as [seed, question, (F1, EM)].
        domains: The question indices of each domain.
        answerable, unanswerable: The indices of those questions.
    """

    def __init__(self, group: RunGroup) -> None:
        self.group = group
        self.runs = sorted(group.finished_runs, key=lambda run: run.seed)
        self.examples = self.runs[0].questions.examples
        self.before = np.stack([run.before.scores for run in self.runs])
        self.after = np.stack([run.after.scores for run in self.runs])
        self.f1 = float(self.after[..., F1].mean())
        self.window_count = float(np.mean([run.results["windows"] for run in self.runs]))
        self.train_seconds = float(np.median([run.results["train_seconds"] for run in self.runs]))
        self.selected_on = sorted(
            {run.results.get("selected_on") or "" for run in self.runs} - {""}
        )
        self.label = group.label + (" *" if self.selected_on else "")
        domains = collections.defaultdict(list)
        for index, example in enumerate(self.examples):
            domains[example.domain].append(index)
        self.domains = dict(sorted(domains.items()))
        self.answerable = [index for index, example in enumerate(self.examples) if example.answers]
        self.unanswerable = [
            index for index, example in enumerate(self.examples) if not example.answers
        ]

    def compute_means(self, indices: Indices = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (F1, EM) before and after."""
        selected = slice(None) if indices is None else np.array(indices)
        return self.before[:, selected].mean(axis=(0, 1)), self.after[:, selected].mean(axis=(0, 1))

    def compute_macro_means(self) -> tuple[np.ndarray, np.ndarray]:
        """As `compute_means`, with equal weight for each domain."""
        before, after = np.mean(
            [self.compute_means(indices) for indices in self.domains.values()], axis=0
        )
        return before, after

    def compute_abstention_rates(self) -> tuple[float, float]:
        """Returns the fraction of blank answers before and after."""
        before, after = (
            np.mean(
                [
                    is_abstention(answer.answer)
                    for scored in model_answers
                    for answer in scored.answers
                ]
            )
            for model_answers in zip(*((run.before, run.after) for run in self.runs), strict=True)
        )
        return float(before), float(after)

    @functools.cached_property
    def gain(self) -> Interval:
        """The pooled F1 minus that of the unadapted model."""
        return self.compute_gain()

    def compute_gain(self, indices: Indices = None, metric: int = F1) -> Interval:
        return self._compute_interval(self.after[..., metric] - self.before[..., metric], indices)

    def compute_difference(self, other: "Summary") -> Interval:
        """Returns the F1 minus that of `other`, paired by seed."""
        first, second = (
            {run.seed: run.after.scores[:, F1] for run in summary.runs} for summary in (self, other)
        )
        return self._compute_interval(compute_seed_differences(first, second))

    def compute_itc(self, reference: "Summary") -> float | None:
        """Returns the percent gain in F1 over the percent increase in time, if it is measurable."""
        if not (reference.f1 and reference.train_seconds):
            return None
        increase = 100 * (self.train_seconds / reference.train_seconds - 1)
        if increase < MIN_TIME_INCREASE_PERCENT:
            return None
        return 100 * (self.f1 / reference.f1 - 1) / increase

    def _compute_interval(self, differences: np.ndarray, indices: Indices = None) -> Interval:
        passages = self.runs[0].questions.passage_groups
        if indices is None:
            return compute_paired_interval(differences, passages)
        return compute_paired_interval(
            differences[:, indices], [passages[index] for index in indices]
        )


def summarize_groups(groups: Sequence[RunGroup]) -> list[list[Summary]]:
    """Returns a list of summaries for each distinct set of val questions."""
    return [[Summary(group) for group in partition] for partition in partition_by_questions(groups)]


def select_best(summaries: Sequence[Summary]) -> Summary:
    return max(summaries, key=lambda summary: summary.f1)
