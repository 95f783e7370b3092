"""The task interface of a learner: a loss and a gradient for the batch in each slot."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

type PyTree = Any


class Objective(Protocol):
    """A hashable loss function of one micro-batch. A batch's loss is the sum over them."""

    def cast_params(self, params: PyTree) -> PyTree:
        """Returns the low-precision copies of `params` that the loss reads, if any."""

    def compute_loss(
        self, params: PyTree, casts: PyTree, constants: PyTree, microbatch: PyTree
    ) -> Array: ...

    def compute_loss_and_gradient(
        self, params: PyTree, casts: PyTree, constants: PyTree, microbatch: PyTree
    ) -> tuple[Array, PyTree]: ...


def index_leaves(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@dataclasses.dataclass(frozen=True)
class Task:
    """Inner step k uses the batch in slot k, and the query batch is in the last slot.

    Attributes:
        microbatches: Leaves of shape [slot, micro-batch, ...].
        microbatch_counts: [slot]: the number of micro-batches in use.
        batch_axis: The mesh axis over which each batch is split, if any.
    """

    objective: Objective
    constants: PyTree
    microbatches: PyTree
    microbatch_counts: Array
    batch_axis: str | None = None

    @property
    def slot_count(self) -> int:
        return len(self.microbatch_counts)

    def compute_loss(self, params: PyTree, slot: Any) -> Array:
        casts = self.objective.cast_params(params)
        return self._sum_over_batch(self.objective.compute_loss, 0.0, params, casts, slot)

    def compute_loss_and_gradient(
        self, params: PyTree, slot: Any, casts: PyTree = None
    ) -> tuple[Array, PyTree]:
        """`casts` is `objective.cast_params(params)`, if the caller already has it."""
        casts = self.objective.cast_params(params) if casts is None else casts
        function = self.objective.compute_loss_and_gradient
        return self._sum_over_batch(function, (0.0, params), params, casts, slot)

    def _sum_over_batch(
        self, function: Callable, template: PyTree, params: PyTree, casts: PyTree, slot: Any
    ) -> PyTree:
        def evaluate_microbatch(index: Any) -> PyTree:
            microbatch = index_leaves(self.microbatches, (slot, index))
            return function(params, casts, self.constants, microbatch)

        if jax.tree.leaves(self.microbatches)[0].shape[1] == 1:
            total = evaluate_microbatch(0)
        else:
            total = jax.lax.fori_loop(
                0,
                self.microbatch_counts[slot],
                lambda index, total: optax.tree.add(total, evaluate_microbatch(index)),
                jax.tree.map(jnp.zeros_like, template),
            )
        return jax.lax.psum(total, self.batch_axis) if self.batch_axis else total
