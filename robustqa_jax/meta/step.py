"""The meta-step: applies the mean of the tasks' pseudo-gradients with the outer optimizer.

Tasks run in chunks, under `vmap` within a chunk and sharded over the devices. Chunks may differ in
shape, so each is a separate call: `create_total`, `accumulate_chunk` for every chunk, then
`apply_total`. `apply_chunk` fuses the three for a step that has one chunk.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from robustqa_jax.meta import inner_state
from robustqa_jax.meta.learners import (
    LEARNERS,
    Hyperparameters,
    InnerLoop,
    LearnerConfig,
    TaskResult,
)
from robustqa_jax.meta.task import Objective, PyTree, Task, index_leaves
from robustqa_jax.runtime.sharding import AXIS

_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec(AXIS)


class State(NamedTuple):
    params: PyTree
    outer: optax.OptState
    inner: optax.OptState | None  # See `inner_state.py`.


class Chunk(NamedTuple):
    microbatches: PyTree  # [device, task, slot, micro-batch, ...]
    microbatch_counts: Any  # [device, slot]. Shared by the tasks, so loops stay scalar under vmap.
    task_weights: Any  # [device, task]: each task's weight in the mean; 0 for padding.


class Metrics(NamedTuple):
    losses: Array  # By slot, as a mean over tasks.
    is_finite: Array


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The static argument of the step's programs.

    Attributes:
        splits_batches: All devices work on one task and sum their gradients for every batch.
            Otherwise each has its own tasks, and the only collective is in the outer update.
    """

    learner: LearnerConfig
    objective: Objective
    mesh: Mesh
    slot_count: int
    splits_batches: bool = False


@functools.partial(jax.jit, static_argnames="learner")
def create_state(params: PyTree, learner: LearnerConfig) -> State:
    """Returns a state with its own copy of `params`, since the step donates it."""
    create_optimizer = Hyperparameters(0.0, 0.0, 0).create_optimizer
    inner = create_optimizer(learner.inner_optimizer, 0.0).init(params)
    outer = create_optimizer(learner.outer_optimizer, 0.0).init(params)
    return State(jax.tree.map(jnp.copy, params), outer, inner if learner.average_state else None)


def _learn_task(
    config: StepConfig,
    state: State,
    constants: PyTree,
    hyperparameters: Hyperparameters,
    microbatch_counts: Array,
    microbatches: PyTree,
    task_weight: Array,
) -> TaskResult:
    """Returns one task's term of the weighted mean."""
    learner = config.learner
    batch_axis = AXIS if config.splits_batches and config.mesh.size > 1 else None
    task = Task(config.objective, constants, microbatches, microbatch_counts, batch_axis)
    optimizer = hyperparameters.create_optimizer(learner.inner_optimizer, hyperparameters.inner_lr)
    inner = InnerLoop(optimizer, optimizer.init(state.params), hyperparameters.inner_steps)
    inner = inner_state.resume_inner_loop(inner, state.inner)
    result = LEARNERS[learner.learner](state.params, task, inner, learner.query)
    return optax.tree.scale(task_weight, inner_state.drop_unstored_state(result, state.inner))


def _learn_chunk(
    config: StepConfig,
    state: State,
    constants: PyTree,
    hyperparameters: Hyperparameters,
    chunk: Chunk,
) -> TaskResult:
    """Returns the weighted sum over one device's tasks."""
    microbatches, counts, task_weights = index_leaves(chunk, 0)
    learn_task = functools.partial(_learn_task, config, state, constants, hyperparameters, counts)
    if len(task_weights) == 1:  # A batch axis of size 1 would slow down the matrix products.
        return learn_task(*index_leaves((microbatches, task_weights), 0))
    results = jax.vmap(learn_task)(microbatches, task_weights)
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), results)


def _update_state(
    config: StepConfig, state: State, hyperparameters: Hyperparameters, total: TaskResult
) -> tuple[State, Metrics]:
    """Takes the outer step. `total` is the weighted sum over one device's tasks."""
    mean = total if config.splits_batches or config.mesh.size == 1 else jax.lax.psum(total, AXIS)
    outer = hyperparameters.create_optimizer(
        config.learner.outer_optimizer, hyperparameters.outer_lr
    )
    updates, outer_state = outer.update(mean.pseudo_gradient, state.outer, state.params)
    params = optax.apply_updates(state.params, updates)
    inner = inner_state.restore_dtypes(mean.inner_state, state.inner)
    is_finite = jnp.isfinite(optax.tree.sum((params, mean.losses)))
    return State(params, outer_state, inner), Metrics(mean.losses, is_finite)


def _map_devices(
    config: StepConfig, function: Callable, out_spec: PartitionSpec, shared: tuple, sharded: tuple
) -> Any:
    """Calls `function(*shared, *sharded)` per device, with its slice of the `sharded` values."""
    in_specs = (_REPLICATED,) * len(shared) + (_SHARDED,) * len(sharded)
    # With check_vma, the gradient of the replicated weights would be summed over the devices,
    # which mixes their tasks.
    return jax.shard_map(
        function, mesh=config.mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False
    )(*shared, *sharded)


@functools.partial(jax.jit, static_argnames="config")
def create_total(state: State, *, config: StepConfig) -> TaskResult:
    """Returns a zero accumulator with a leading device axis."""

    def create_zeros(state: State) -> TaskResult:
        template = TaskResult(state.params, jnp.zeros(config.slot_count), state.inner)
        return jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape)), template)

    return _map_devices(config, create_zeros, _SHARDED, (state,), ())


@functools.partial(jax.jit, static_argnames="config", donate_argnames="total")
def accumulate_chunk(
    state: State,
    constants: PyTree,
    hyperparameters: Hyperparameters,
    chunk: Chunk,
    total: TaskResult,
    *,
    config: StepConfig,
) -> TaskResult:
    def accumulate_on_device(shared: tuple, chunk: Chunk, total: TaskResult) -> TaskResult:
        return optax.tree.add(total, _learn_chunk(config, *shared, chunk))  # type: ignore[call-arg]

    shared = state, constants, hyperparameters
    return _map_devices(config, accumulate_on_device, _SHARDED, (shared,), (chunk, total))


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def apply_total(
    state: State, hyperparameters: Hyperparameters, total: TaskResult, *, config: StepConfig
) -> tuple[State, Metrics]:
    def update_on_device(state: State, hyperparameters: Hyperparameters, total: TaskResult) -> Any:
        return _update_state(config, state, hyperparameters, index_leaves(total, 0))

    return _map_devices(config, update_on_device, _REPLICATED, (state, hyperparameters), (total,))


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def apply_chunk(
    state: State,
    constants: PyTree,
    hyperparameters: Hyperparameters,
    chunk: Chunk,
    *,
    config: StepConfig,
) -> tuple[State, Metrics]:
    def update_on_device(
        state: State, constants: PyTree, values: Hyperparameters, chunk: Chunk
    ) -> Any:
        total = _learn_chunk(config, state, constants, values, chunk)
        return _update_state(config, state, values, total)

    return _map_devices(
        config, update_on_device, _REPLICATED, (state, constants, hyperparameters), (chunk,)
    )
