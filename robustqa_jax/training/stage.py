"""The description of one training stage, and its result."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

import optax

from robustqa_jax.data.episodes import Episodes
from robustqa_jax.data.example import Example
from robustqa_jax.data.pool import WindowPool
from robustqa_jax.meta.learners import Hyperparameters, LearnerConfig
from robustqa_jax.model.encoder import Weights

_WARMUP_FRACTION = 0.05


@dataclasses.dataclass(frozen=True)
class Stage:
    """A sequence of steps with one learner on one pool.

    Attributes:
        schedule_steps: The length of the linear schedule, or 0 for a constant rate. A truncated
            stage keeps it, and therefore equals a prefix of the complete stage.
        step_fraction: Under a linear schedule, below 1 if the epochs fill only part of one step.
            It scales the rate, because a full step would overfit so few labels.
        eval_examples: Scored every `eval_every` steps.
        domain: If set, the stage trains a model for this domain alone.
    """

    name: str
    pool: WindowPool
    episodes: Episodes
    steps: int
    learner: LearnerConfig
    hyperparameters: Hyperparameters
    schedule_steps: int = 0
    step_fraction: float = 1.0
    eval_every: int = 0
    keep_best: bool = False
    eval_examples: Sequence[Example] = ()
    on_source: bool = False
    domain: str | None = None

    @property
    def trained_windows_per_step(self) -> int:
        """The distinct windows that a step computes gradients on, query batches included."""
        config = self.episodes.config
        trains_on_query = self.learner.learner == "fomaml"
        return config.windows_per_step + trains_on_query * config.query_windows_per_step

    def get_hyperparameters(self, step: int) -> Hyperparameters:
        """The linear schedule warms up, and then reaches zero one step after the last."""
        if not self.schedule_steps:
            return self.hyperparameters
        warmup_steps = math.ceil(_WARMUP_FRACTION * self.schedule_steps)
        peak_rate = self.hyperparameters.outer_lr * self.step_fraction
        warmup_schedule = optax.linear_schedule(0.0, peak_rate, warmup_steps)
        decay_schedule = optax.linear_schedule(
            peak_rate, 0.0, self.schedule_steps - warmup_steps + 1
        )
        rate = optax.join_schedules([warmup_schedule, decay_schedule], [warmup_steps])(step + 1)
        return self.hyperparameters._replace(outer_lr=float(rate))


class StepMetrics(TypedDict):
    """A record of `metrics.jsonl`."""

    step: int
    loss: float
    stage: str
    epoch: float
    windows: int
    seconds: float
    inner_losses: NotRequired[list[float]]
    query_loss: NotRequired[float]
    f1: NotRequired[float]
    em: NotRequired[float]
    scored_on: NotRequired[str]


@dataclasses.dataclass(frozen=True)
class StageResult:
    """The weights and metrics of a finished stage.

    Attributes:
        resumed_from: The run-wide step of the restored checkpoint, or 0.
        snapshots: The weights after each requested step.
    """

    weights: Weights
    metrics: Sequence[StepMetrics]
    resumed_from: int = 0
    snapshots: Mapping[int, Weights] = dataclasses.field(default_factory=dict)
