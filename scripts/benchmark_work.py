"""The workloads and the timer that all implementations in the benchmark share."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from robustqa_jax.errors import UserError


class Window(NamedTuple):
    tokens: np.ndarray
    start: int
    end: int


Batch = list[Window]


@dataclasses.dataclass
class TrainingWorkload:
    """`steps[step][task][slot]` is a batch; under first-order MAML the last slot is the query."""

    model_directory: str
    config: dict[str, Any]
    frozen_layers: int
    bfloat16: bool
    steps: list[list[list[Batch]]]
    probe: Batch  # Its loss after training verifies that all implementations did the same work.


@dataclasses.dataclass
class PredictionWorkload:
    model_directory: str
    bfloat16: bool
    batches: dict[str, Batch]  # By description.


def parse_settings(data: str, assignments: Iterable[str]) -> dict[str, str]:
    """Returns the config overrides of the flags `--data` and `--set`."""
    settings = {"data.target": data}
    for assignment in assignments:
        field, separator, settings[field] = assignment.partition("=")
        if not separator:
            raise UserError(f"--set is {assignment!r}; expected FIELD=VALUE.")
    return settings


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))
