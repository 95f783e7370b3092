"""The training loop, which every stage and learner uses."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustqa_jax.errors import DivergenceError
from robustqa_jax.model.encoder import Weights
from robustqa_jax.runtime import sharding
from robustqa_jax.runtime.progress import Progress
from robustqa_jax.training.checkpoints import Checkpoints
from robustqa_jax.training.stage import Stage, StageResult, StepMetrics
from robustqa_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _defer_stop_signals(enabled: bool) -> Iterator[threading.Event]:
    """The first SIGTERM or SIGINT sets the event. A second one raises `KeyboardInterrupt`."""
    stop_requested = threading.Event()

    def handle_signal(*_: object) -> None:
        if stop_requested.is_set():
            raise KeyboardInterrupt
        stop_requested.set()
        logger.warning("Saving after this step, then stopping. Ctrl-C again stops without saving.")

    with contextlib.ExitStack() as stack:
        if enabled and threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(
                    signal.signal, signal_number, signal.signal(signal_number, handle_signal)
                )
        yield stop_requested


def _copy_params(params: Weights) -> Weights:
    """The next step donates the state's buffers."""
    return jax.tree.map(jnp.copy, params)


def train_stage(
    trainer: Trainer,
    stage: Stage,
    *,
    step_offset: int = 0,
    checkpoints: Checkpoints | None = None,
    evaluate: Callable[[Weights], dict[str, Any]] | None = None,
    log_metrics: Callable[[StepMetrics], None] = lambda record: None,
    snapshot_steps: Container[int] = (),
) -> StageResult:
    """Trains `stage`, resuming from its newest checkpoint if there is one.

    Args:
        step_offset: The number of steps that the run took before this stage.
        evaluate: Returns `f1` and `em` on `stage.eval_examples`.
        log_metrics: Receives each record when it is produced or restored.
        snapshot_steps: The steps after which the weights are kept in the result.
    """
    state = trainer.create_state()
    best_params = _copy_params(state.params) if stage.keep_best else None
    history: list[Any] = []
    if checkpoints and (restored := checkpoints.restore((state, best_params))):
        (state, best_params), history = restored
    for record in history:
        log_metrics(record)
    resumed_from, snapshots = history[-1]["step"] if history else 0, {}
    if len(history) == stage.steps:
        return StageResult(
            trainer.merge_weights(best_params or state.params), history, resumed_from
        )

    inputs = trainer.prepare_inputs(len(history))
    trainer.compile_step(state, inputs, stage.hyperparameters)
    label = f"{stage.name} ({stage.learner.learner})" if stage.name == "meta" else stage.name
    with (
        _defer_stop_signals(checkpoints is not None) as stop_requested,
        Progress(label, "steps", stage.steps, len(history)) as progress,
    ):
        for step in range(len(history), stage.steps):
            start_time, window_count = time.perf_counter(), inputs.window_count
            is_last = step + 1 == stage.steps
            state, outputs = trainer.run_step(state, inputs, stage.get_hyperparameters(step))
            if not is_last:  # Overlaps with the device's computation.
                inputs = trainer.prepare_inputs(step + 1)
            losses, is_finite = jax.device_get(outputs)
            if not is_finite:
                raise DivergenceError(
                    f"Training diverged at step {step_offset + step + 1} ({stage.name}): the loss "
                    "or a weight is not finite. That step is not saved. Lower the learning rate."
                )
            seconds = time.perf_counter() - start_time
            record = _build_record(stage, step_offset, step, losses, window_count, seconds)
            if evaluate and stage.eval_every and (is_last or (step + 1) % stage.eval_every == 0):
                scores = evaluate(trainer.merge_weights(state.params))
                split = "source val" if stage.on_source else "val"
                record |= {"f1": scores["f1"], "em": scores["em"], "scored_on": split}
                if best_params and all(
                    scores["f1"] > previous_record.get("f1", -1) for previous_record in history
                ):
                    best_params = _copy_params(state.params)
            history.append(record)
            log_metrics(record)
            progress.advance(note=f"loss {record['loss']:.3f}")
            if step + 1 in snapshot_steps:
                snapshots[step + 1] = trainer.merge_weights(_copy_params(state.params))
            if checkpoints:
                is_due = checkpoints.is_due(is_last_step=is_last)
                should_stop, is_due = sharding.reduce_any(stop_requested.is_set(), is_due)
                if should_stop or is_due:
                    checkpoints.save((state, best_params), history)
                if should_stop:
                    raise KeyboardInterrupt
    if checkpoints and sharding.reduce_any(stop_requested.is_set())[0]:  # Set during the last save.
        raise KeyboardInterrupt
    weights = trainer.merge_weights(best_params or state.params)
    return StageResult(weights, history, resumed_from, snapshots)


def _build_record(
    stage: Stage, step_offset: int, step: int, losses: np.ndarray, window_count: int, seconds: float
) -> StepMetrics:
    support_losses = losses[: stage.episodes.config.inner_steps]
    record = StepMetrics(
        step=step_offset + step + 1,
        loss=float(support_losses.mean()),
        stage=stage.name,
        epoch=step / stage.episodes.steps_per_epoch,
        windows=window_count,
        seconds=seconds,
    )
    if stage.learner.learner != "multitask":
        record["inner_losses"] = support_losses.tolist()
    if stage.learner.query:
        record["query_loss"] = float(losses[-1])
    return record
