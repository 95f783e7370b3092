"""Matrix products, GELU and dropout, in the forms that XLA runs fastest."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint


class Kernel(NamedTuple):
    """A weight matrix with its bfloat16 copies, which are made once per optimizer step."""

    master: Any  # The float32 weight. It is never read, and only receives the gradient.
    rounded: Any
    transposed: Any = None  # Only a CPU needs a transposed copy.


def cast_kernel(master: Array, platform: str) -> Kernel:
    rounded = master.astype(jnp.bfloat16)
    return Kernel(None, rounded, _transpose(rounded, platform) if platform == "cpu" else None)


def _force_row_major(array: Array) -> Array:
    # XLA folds a transpose into the product, and on a CPU then multiplies in float32, at half the
    # speed. A layout constraint prevents that; an optimization barrier does not.
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def _transpose(matrix: Array, platform: str) -> Array:
    return _force_row_major(matrix.T) if platform == "cpu" else matrix.T


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def multiply_kernel(inputs: Array, kernel: Kernel, platform: str) -> Array:
    """`inputs @ kernel` with bfloat16 operands in both passes, and results in the inputs' dtype."""
    return _multiply_kernel_forward(inputs, kernel, platform)[0]


def _multiply_kernel_forward(inputs: Array, kernel: Kernel, platform: str) -> tuple[Array, tuple]:
    rounded = inputs.astype(jnp.bfloat16)
    return jnp.dot(rounded, kernel.rounded, preferred_element_type=inputs.dtype), (rounded, kernel)


def _multiply_kernel_backward(
    platform: str, residuals: tuple, cotangent: Array
) -> tuple[Array, Kernel]:
    inputs, kernel = residuals
    multiply = functools.partial(jnp.dot, preferred_element_type=cotangent.dtype)
    rounded = cotangent.astype(jnp.bfloat16)
    if (transposed := kernel.transposed) is None:
        transposed = _transpose(kernel.rounded, platform)
    gradient = multiply(_transpose(inputs, platform), rounded).astype(kernel.master.dtype)
    return multiply(rounded, transposed), Kernel(gradient, None)


multiply_kernel.defvjp(_multiply_kernel_forward, _multiply_kernel_backward)


@jax.custom_vjp
def multiply_stacks_on_cpu(left: Array, right: Array) -> Array:
    """`left @ right` for stacks of float32 matrices, with bfloat16 operands in both passes."""
    return _multiply_stacks_forward(left, right)[0]


def _multiply_rounded_stacks(left: Array, right: Array) -> Array:
    # A second batch axis would be many times slower.
    operands = (
        _force_row_major(x.astype(jnp.bfloat16).reshape(-1, *x.shape[-2:])) for x in (left, right)
    )
    product = jnp.matmul(*operands, preferred_element_type=jnp.float32)
    return product.reshape(*left.shape[:-1], -1)


def _multiply_stacks_forward(left: Array, right: Array) -> tuple[Array, tuple]:
    rounded = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return _multiply_rounded_stacks(*rounded), rounded


def _multiply_stacks_backward(residuals: tuple, cotangent: Array) -> tuple[Array, Array]:
    left, right = residuals
    return (
        _multiply_rounded_stacks(cotangent, right.mT),
        _multiply_rounded_stacks(left.mT, cotangent),
    )


multiply_stacks_on_cpu.defvjp(_multiply_stacks_forward, _multiply_stacks_backward)


def apply_gelu(x: Array) -> Array:
    """Exact GELU. `jax.nn.gelu` computes it with `erfc`, which costs more than `erf`."""
    upcast = x.astype(jnp.float32)
    return (upcast * 0.5 * (1 + jax.lax.erf(upcast * math.sqrt(0.5)))).astype(x.dtype)


def mix_bits(seeds: Array, counters: Array | int) -> Array:
    """Independent 32-bit values for each seed and counter: a Weyl step, then xorshift-multiply."""
    bits = seeds + (jnp.asarray(counters, jnp.uint32) + 1) * jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def apply_dropout(values: Array, bits: Array, rate: float) -> Array:
    """Dropout with masks from `mix_bits`.

    A mask that is a hash of the token's own seed fuses into the neighbouring operations, and does
    not depend on the token's buffer, chunk or device.
    """
    scaled = (values * jnp.float32(1 / (1 - rate))).astype(values.dtype)
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), scaled, 0)
