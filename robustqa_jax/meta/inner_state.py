"""`meta.inner_state=average`: tasks start from the last step's mean inner optimizer state.

By default no inner state is stored (`None`), and every task starts from a new one.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from robustqa_jax.meta.learners import InnerLoop, TaskResult


def resume_inner_loop(inner: InnerLoop, stored: optax.OptState | None) -> InnerLoop:
    return inner if stored is None else inner._replace(state=stored)


def drop_unstored_state(result: TaskResult, stored: optax.OptState | None) -> TaskResult:
    return result._replace(inner_state=None) if stored is None else result


def restore_dtypes(mean: optax.OptState | None, stored: optax.OptState | None) -> optax.OptState:
    """Rounds the float mean of integer leaves, such as Adam's step count."""

    def restore_dtype(value: Array, original: Array) -> Array:
        return value if value.dtype == original.dtype else jnp.round(value).astype(original.dtype)

    return jax.tree.map(restore_dtype, mean, stored)
