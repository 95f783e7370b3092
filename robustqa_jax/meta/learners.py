"""Learners: pure functions from one task to a pseudo-gradient for the outer optimizer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from robustqa_jax.meta.task import PyTree, Task
from robustqa_jax.meta.vector_fusion import create_vector_fusion


class InnerLoop(NamedTuple):
    optimizer: optax.GradientTransformation
    state: optax.OptState
    step_count: Array  # A run-time value, so that changing it does not recompile.


class TaskResult(NamedTuple):
    pseudo_gradient: PyTree
    losses: Array  # By slot; 0 for an unused slot.
    inner_state: optax.OptState


def run_inner_loop(
    theta: PyTree, task: Task, inner: InnerLoop
) -> tuple[PyTree, optax.OptState, Array]:
    """Returns the adapted weights phi, the optimizer's state, and the losses by slot."""
    cast_params = task.objective.cast_params
    fuse, split = create_vector_fusion(theta)

    # The casts are loop state, so that the update kernel writes them without a second pass.
    def apply_inner_step(slot: Array, carry: tuple) -> tuple:
        phi, casts, state, losses = carry
        loss, gradient = task.compute_loss_and_gradient(split(phi), slot, casts)
        updates, state = inner.optimizer.update(fuse(gradient), state, phi)
        phi = optax.apply_updates(phi, updates)
        return phi, cast_params(split(phi)), state, losses.at[slot].set(loss)

    initial_carry = fuse(theta), cast_params(theta), fuse(inner.state), jnp.zeros(task.slot_count)
    phi, _, state, losses = jax.lax.fori_loop(0, inner.step_count, apply_inner_step, initial_carry)
    return split(phi), split(state), losses


def compute_reptile_gradient(
    theta: PyTree, task: Task, inner: InnerLoop, has_query: bool
) -> TaskResult:
    """theta - phi (Nichol et al., 2018). The query batch's loss is only logged."""
    phi, state, losses = run_inner_loop(theta, task, inner)
    if has_query:
        losses = losses.at[-1].set(task.compute_loss(phi, task.slot_count - 1))
    return TaskResult(jax.tree.map(jnp.subtract, theta, phi), losses, state)


def compute_fomaml_gradient(
    theta: PyTree, task: Task, inner: InnerLoop, has_query: bool
) -> TaskResult:
    """The query batch's gradient at phi (Finn et al., 2017)."""
    phi, state, losses = run_inner_loop(theta, task, inner)
    loss, gradient = task.compute_loss_and_gradient(phi, task.slot_count - 1)
    return TaskResult(gradient, losses.at[-1].set(loss), state)


def compute_multitask_gradient(
    theta: PyTree, task: Task, inner: InnerLoop, has_query: bool
) -> TaskResult:
    """Plain training: one batch's gradient, without an inner loop."""
    loss, gradient = task.compute_loss_and_gradient(theta, 0)
    return TaskResult(gradient, loss[None], inner.state)


LEARNERS = {
    "reptile": compute_reptile_gradient,
    "fomaml": compute_fomaml_gradient,
    "multitask": compute_multitask_gradient,
}


class Hyperparameters(NamedTuple):
    """The settings that are run-time values of the compiled step."""

    inner_lr: Any
    outer_lr: Any
    inner_steps: Any
    epsilon: Any = 1e-6
    weight_decay: Any = 0.0

    def create_optimizer(self, name: str, learning_rate: Any) -> optax.GradientTransformation:
        if name == "sgd":
            return optax.sgd(learning_rate)
        return optax.adamw(learning_rate, eps=self.epsilon, weight_decay=self.weight_decay)


@dataclasses.dataclass(frozen=True)
class LearnerConfig:
    """The settings that are compile-time constants of the step.

    Attributes:
        average_state: See `inner_state.py`.
        query: Tasks have a query batch.
    """

    learner: str
    inner_optimizer: str = "adamw"
    outer_optimizer: str = "sgd"
    average_state: bool = False
    query: bool = False
