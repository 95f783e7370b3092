"""Prediction during a run, with logits and frozen-layer outputs computed once per window."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from robustqa_jax.data.windows import Windows
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.forward import ForwardPass
from robustqa_jax.inference.predictor import SpanPrediction, TokenizedExamples, predict_spans
from robustqa_jax.model.encoder import Weights
from robustqa_jax.runtime import sharding
from robustqa_jax.runtime.progress import Progress
from robustqa_jax.storage import cache


def load_or_compute_array(kind: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Uses the disk cache. `compute` is collective, so all hosts run it if any has a miss."""
    cached = cache.load_arrays(kind, key)
    (any_miss,) = sharding.reduce_any(cached is None)
    if cached and not any_miss:
        return cached["array"]
    array = compute()
    cache.save_arrays(kind, key, {"array": array})
    return array


def _count_examples(windows: Windows, indices: np.ndarray | slice = slice(None)) -> int:
    return len(np.unique(windows.example_indices[indices]))


@dataclasses.dataclass(frozen=True, eq=False)
class FrozenStateCache:
    """The outputs of frozen layers, on the device. Every stage, seed and sweep point shares them.

    Attributes:
        run_count: The number of runs that share this cache.
    """

    run_count: int = 1
    _states: dict[tuple[str, int, str], jax.Array] = dataclasses.field(default_factory=dict)

    def get_or_compute(
        self, evaluator: "Evaluator", windows: Windows, expected_passes: float
    ) -> jax.Array | None:
        """Returns None if the states would be used at most once, or exceed the memory limit."""
        forward = evaluator.forward
        if not forward.frozen_layers:
            return None
        key = evaluator.model_key, forward.frozen_layers, windows.input_hash
        if key not in self._states and expected_passes * self.run_count > 1:
            size = len(windows.tokens) * forward.architecture.hidden_size * 4
            cached_size = sum(array.nbytes for array in self._states.values())
            if size + cached_size <= evaluator.max_state_bytes:
                with Progress("Frozen layers", "questions", _count_examples(windows)) as progress:
                    states = forward.compute_frozen_states(
                        evaluator.weights, windows, progress=progress
                    )
                self._states[key] = sharding.replicate(states, sharding.get_global_mesh())
        return self._states.get(key)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """One set of weights, with a cache of its logits.

    Attributes:
        model_key: Identifies the starting model, and therefore the frozen layers.
        is_trained: False for the starting model, whose logits are also cached on disk.
    """

    forward: ForwardPass
    weights: Weights
    model_key: str
    frozen_states: FrozenStateCache
    max_state_bytes: float
    is_trained: bool = False
    # By `Windows.input_hash`: the logits, and the indices of the windows that they cover.
    _logits: dict[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def with_weights(self, weights: Weights) -> Self:
        """An evaluator for weights that were trained from these."""
        return dataclasses.replace(self, weights=weights, is_trained=True)

    def predict(
        self,
        tokenized: TokenizedExamples,
        config: DecodeConfig,
        label: str,
        example_indices: np.ndarray | None = None,
        expected_passes: int = 2,
    ) -> list[SpanPrediction]:
        """`expected_passes` estimates how many models of this run will read these examples."""
        compute = functools.partial(self.get_logits, label=label, expected_passes=expected_passes)
        return predict_spans(
            tokenized, config, compute, self._compute_excerpt_logits, example_indices
        )

    def get_logits(
        self, windows: Windows, indices: np.ndarray, label: str, expected_passes: int = 0
    ) -> np.ndarray:
        """Logits aligned with `windows.tokens`, valid at least for the windows at `indices`."""
        empty_entry = np.zeros((len(windows.tokens), 2), np.float32), indices[:0]
        logits, cached_indices = self._logits.get(windows.input_hash, empty_entry)
        missing_indices = np.setdiff1d(indices, cached_indices)

        def compute_missing_logits() -> np.ndarray:
            states = self.frozen_states.get_or_compute(self, windows, expected_passes)
            total = _count_examples(windows, missing_indices)
            is_partial = len(missing_indices) < len(windows)
            with Progress(label, "questions", total, quiet=is_partial) as progress:
                return self.forward.compute_logits(
                    self.weights, windows, states=states, indices=missing_indices, progress=progress
                )

        if not len(missing_indices):
            return logits
        if len(missing_indices) == len(windows) and not self.is_trained:
            key = cache.make_key(self.model_key, windows.input_hash)
            logits = load_or_compute_array("logits", key, compute_missing_logits)
        else:
            logits = np.where(
                windows.get_token_mask(missing_indices)[:, None], compute_missing_logits(), logits
            )
        self._logits[windows.input_hash] = logits, np.union1d(cached_indices, missing_indices)
        return logits

    def _compute_excerpt_logits(self, excerpts: Windows) -> np.ndarray:
        with Progress("Rereading", "questions", len(excerpts), quiet=True) as progress:
            return self.forward.compute_logits(self.weights, excerpts, progress=progress)
