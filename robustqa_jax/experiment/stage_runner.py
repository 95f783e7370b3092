"""Runs a stage for a run directory: from a cache, from a checkpoint or from step 0."""

import contextlib
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from robustqa_jax.config import flatten_config
from robustqa_jax.data.dataset import compute_fingerprint
from robustqa_jax.experiment.run_cache import TrainedStage
from robustqa_jax.experiment.scoring import answer_examples, compute_scores
from robustqa_jax.experiment.setup import Experiment
from robustqa_jax.experiment.stages import create_trainer
from robustqa_jax.inference.evaluator import Evaluator
from robustqa_jax.model.encoder import Weights
from robustqa_jax.runtime import sharding
from robustqa_jax.storage import cache
from robustqa_jax.storage.run_directory import RunDirectory, escape_path_component
from robustqa_jax.training.checkpoints import Checkpoints
from robustqa_jax.training.loop import train_stage
from robustqa_jax.training.stage import Stage, StageResult, StepMetrics

_METRICS_ARRAY = "metrics"  # In a cached base stage, with the weights: JSON as bytes.


class CompletedStage(NamedTuple):
    stage: Stage
    evaluator: Evaluator
    metrics: Sequence[StepMetrics]
    resumed_from: int = 0


def get_training_key(experiment: Experiment) -> Hashable:
    """Runs with equal keys train identically. Decoding is included only if it selects a model."""
    config = experiment.config
    stage_sections = config.base, config.meta, config.finetune
    uses_decoding = config.adapt.folds or any(section.eval_every for section in stage_sections)
    fields = flatten_config(config).items()
    return tuple(item for item in fields if uses_decoding or not item[0].startswith("decode."))


class StageRunner:
    """Produces the stages of one run.

    Args:
        cleanup: Waits for background checkpoint writes when it closes.
        save_final_checkpoint: Whether a stage's last step is saved even if no interval has passed.
    """

    def __init__(
        self,
        experiment: Experiment,
        directory: RunDirectory,
        log_metrics: Callable[[StepMetrics], None],
        cleanup: contextlib.ExitStack,
        save_final_checkpoint: bool,
    ):
        self._experiment, self._directory, self._log_metrics = experiment, directory, log_metrics
        self._cleanup, self._save_final_checkpoint = cleanup, save_final_checkpoint

    def run_stage(self, stage: Stage, start: Evaluator, step_offset: int) -> CompletedStage:
        """Trains `stage` from the weights of `start`, unless a cache has the result."""
        experiment, is_base = self._experiment, stage.name == "base"
        key = self._make_base_key(stage) if is_base else get_training_key(experiment)
        latest_stages = experiment.cache.latest_stages
        cached = latest_stages.pop(stage.name, None)
        if cached is None or cached.key != key:
            cached = self._load_base(str(key), start) if is_base else None
        if cached is None:
            result = self._train_with_checkpoints(stage, start, step_offset)
            cached = TrainedStage(key, start.with_weights(result.weights), result.metrics)
            resumed_from = result.resumed_from
            if is_base:
                metrics = np.frombuffer(json.dumps(result.metrics).encode(), np.uint8)
                cache.save_arrays("base", str(key), result.weights | {_METRICS_ARRAY: metrics})
        else:
            for record in cached.metrics:
                self._log_metrics(record)
            has_checkpoint = epath.Path(self._get_checkpoint_path(stage)).exists()
            resumed_from = step_offset + stage.steps if has_checkpoint else 0
        latest_stages[stage.name] = cached
        return CompletedStage(stage, cached.evaluator, cached.metrics, resumed_from)

    def _get_checkpoint_path(self, stage: Stage) -> str:
        return f"{self._directory.checkpoint_path}/{escape_path_component(stage.name)}"

    def _train_with_checkpoints(
        self, stage: Stage, start: Evaluator, step_offset: int
    ) -> StageResult:
        experiment = self._experiment

        def evaluate_weights(weights: Weights) -> dict[str, Any]:
            examples, evaluator = stage.eval_examples, start.with_weights(weights)
            label = "Scoring on source val" if stage.on_source else "Scoring on val"
            answers = answer_examples(experiment, examples, evaluator, experiment.decoding, label)
            return compute_scores(examples, answers)

        interval = experiment.config.checkpoint.every_seconds
        path = self._get_checkpoint_path(stage)
        checkpoints = Checkpoints(path, interval, self._save_final_checkpoint)
        self._cleanup.callback(checkpoints.close)
        return train_stage(
            create_trainer(experiment, stage, start.weights),
            stage,
            step_offset=step_offset,
            checkpoints=checkpoints,
            evaluate=evaluate_weights,
            log_metrics=self._log_metrics,
        )

    def _make_base_key(self, stage: Stage) -> str:
        experiment, config = self._experiment, self._experiment.config
        return cache.make_key(
            experiment.starting_evaluator.model_key,
            experiment.forward.frozen_layers,
            stage.pool.key,
            config.base.to_dict(),
            config.adamw.to_dict(),
            (config.model.dropout, config.model.attention_dropout),
            stage.eval_every and (experiment.decoding, compute_fingerprint(stage.eval_examples)),
        )

    def _load_base(self, key: str, start: Evaluator) -> TrainedStage | None:
        arrays = cache.load_arrays("base", key)
        if sharding.reduce_any(arrays is None)[0] or arrays is None:
            return None
        self._experiment.cache.log_once("Reusing the base stage from the cache.")
        metrics = json.loads(arrays.pop(_METRICS_ARRAY).tobytes())
        weights = sharding.replicate(arrays, sharding.get_global_mesh())
        return TrainedStage(key, start.with_weights(weights), metrics)
