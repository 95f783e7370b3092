"""The meta-step on quadratics, against closed forms and plain Python loops."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from robustqa_jax.meta import step as meta_step
from robustqa_jax.meta.learners import Hyperparameters, LearnerConfig
from robustqa_jax.meta.step import create_state
from robustqa_jax.runtime.sharding import get_global_mesh


@dataclasses.dataclass(frozen=True)
class QuadraticObjective:
    def cast_params(self, params):
        return {}

    def compute_loss(self, params, casts, constants, centre):
        return jnp.sum((params - centre) ** 2) / 2

    def compute_loss_and_gradient(self, *arguments):
        return jax.value_and_grad(self.compute_loss)(*arguments)


def run_step(state, centres, config, hyperparameters, chunk_tasks=1):
    """`centres` is [task, slot, micro-batch, ...]."""
    task_count, slot_count, microbatch_count = centres.shape[:3]
    padding = -task_count % chunk_tasks
    padded = np.concatenate([centres, np.full((padding, *centres.shape[1:]), 99)], dtype="f4")
    weights = np.float32([1 / task_count] * task_count + [0] * padding)
    counts = np.full((1, slot_count), microbatch_count)
    chunks = [
        meta_step.Chunk(
            padded[None, i : i + chunk_tasks], counts, weights[None, i : i + chunk_tasks]
        )
        for i in range(0, task_count, chunk_tasks)
    ]
    static = meta_step.StepConfig(config, QuadraticObjective(), get_global_mesh(), slot_count)
    if len(chunks) == 1:
        return meta_step.apply_chunk(state, None, hyperparameters, chunks[0], config=static)
    total = meta_step.create_total(state, config=static)
    for chunk in chunks:
        total = meta_step.accumulate_chunk(
            state, None, hyperparameters, chunk, total, config=static
        )
    return meta_step.apply_total(state, hyperparameters, total, config=static)


def run_from_zero(centres, config, hyperparameters, chunk_tasks=1):
    repeated = np.broadcast_to(np.reshape(centres, (-1, 1, 1)), (len(centres), 8, 1))
    state = create_state(jnp.zeros(()), config)
    return run_step(state, repeated, config, hyperparameters, chunk_tasks)


@pytest.mark.parametrize("chunk", [1, 2])
@pytest.mark.parametrize(("learner", "expected"), [("reptile", 1.125), ("fomaml", 0.375)])
def test_every_task_starts_from_the_same_weights(learner, expected, chunk):
    state, _ = run_from_zero(
        [2, 4], LearnerConfig(learner, "sgd"), Hyperparameters(0.5, 0.5, 2), chunk
    )
    assert state.params == expected


@pytest.mark.parametrize("steps", [1, 3, 7])
def test_closed_forms(steps):
    # SGD shrinks w - c by 1 - lr a step, and the gradient at phi is phi - c.
    centres, decay = [1.0, -3.0, 8.0], 0.9**steps
    for learner, factor in (("reptile", 1 - decay), ("fomaml", decay)):
        state, metrics = run_from_zero(
            centres, LearnerConfig(learner, "sgd"), Hyperparameters(0.1, 0.5, steps)
        )
        assert state.params == pytest.approx(0.5 * factor * np.mean(centres), 1e-5)
        expected = np.mean(np.square(centres)) / 2 * 0.81 ** np.arange(steps)
        np.testing.assert_allclose(metrics.losses[:steps], expected, rtol=1e-5)


def test_momentum_does_not_pass_between_tasks():
    adapted = [
        run_from_zero(c, LearnerConfig("reptile"), Hyperparameters(0.1, 1.0, 1))[0].params
        for c in ([2], [-2], [2, -2])
    ]
    assert adapted == pytest.approx([0.1, -0.1, 0.0], abs=1e-6)


@pytest.mark.parametrize("chunk", [1, 2, 3, 5])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("learner", ["reptile", "fomaml"])
def test_any_chunk_size_equals_a_python_loop(learner, average, chunk):
    episodes = np.random.default_rng(0).normal(size=(2, 5, 4, 2, 3)).astype("f4")
    config, hyperparameters = (
        LearnerConfig(learner, "adamw", "adamw", average),
        Hyperparameters(0.1, 0.05, 3, 1e-6, 0.01),
    )
    inner, outer = (optax.adamw(rate, eps=1e-6, weight_decay=0.01) for rate in (0.1, 0.05))
    theta = jnp.arange(3.0)
    state, start, outer_state = create_state(theta, config), inner.init(theta), outer.init(theta)
    for tasks in episodes:
        gradients, ends = [], []
        for task in tasks:
            phi, inner_state = theta, start
            for batch in task[:3]:
                update, inner_state = inner.update((phi - batch).sum(0), inner_state, phi)
                phi += update
            gradients.append(theta - phi if learner == "reptile" else (phi - task[-1]).sum(0))
            ends.append(inner_state)
        update, outer_state = outer.update(np.mean(gradients, 0), outer_state, theta)
        theta += update
        if average:
            start = jax.tree.map(lambda *x: np.mean(x, 0).astype(x[0].dtype), *ends)
        state, _ = run_step(state, tasks, config, hyperparameters, chunk)
    np.testing.assert_allclose(state.params, theta, atol=1e-5)


def test_serial_reptile_is_lookahead():
    centres = np.random.default_rng(1).normal(size=(4, 1, 3, 1, 2)).astype("f4")
    config, lookahead = LearnerConfig("reptile", "sgd"), optax.lookahead(optax.sgd(0.2), 3, 0.5)
    state, params = (
        create_state(jnp.ones(2), config),
        optax.LookaheadParams.init_synced(jnp.ones(2)),
    )
    lookahead_state = lookahead.init(params)
    for tasks in centres:
        state, _ = run_step(state, tasks, config, Hyperparameters(0.2, 0.5, 3))
        for centre in tasks[0, :, 0]:
            update, lookahead_state = lookahead.update(
                params.fast - centre, lookahead_state, params
            )
            params = optax.apply_updates(params, update)
    np.testing.assert_allclose(state.params, params.slow, atol=1e-6)
