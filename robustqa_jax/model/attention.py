"""Attention kernels: a plain form, and a fused kernel per accelerator.

Queries, keys and values have shape [row, length, head, head_dim]. The plain form attends within
segments. The fused kernels take one window per row, and the windows' sizes.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustqa_jax.model.operations import multiply_stacks_on_cpu

KERNEL_BLOCK = 128  # The fused kernels need a row length that is a multiple of this.

logger = logging.getLogger(__name__)


def attend_plain(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    drop_weights: Callable[[Array], Array] | None = None,
    cpu_bfloat16: bool = False,
) -> Array:
    """Runs on every platform, and is the only form with dropout on the attention weights.

    Args:
        segments: [row, length]. Padding is a segment too, so that no softmax is empty.
    """
    multiply: Callable[..., Array]
    compute_scores: Callable[..., Array]
    multiply = functools.partial(
        jnp.matmul, precision="highest" if key.dtype == "float32" else None
    )
    compute_scores = functools.partial(multiply, preferred_element_type=jnp.float32)
    if cpu_bfloat16:
        multiply = compute_scores = multiply_stacks_on_cpu
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    same_segment = segments[:, None, :, None] == segments[:, None, None, :]
    scores = compute_scores(query, key.mT) + jnp.where(same_segment, 0, -1e30)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    kept = weights if drop_weights is None else drop_weights(weights)
    # The softmax is normalized after the product, which has fewer elements.
    output = multiply(kept.astype(value.dtype), value)
    return (output / weights.sum(-1, keepdims=True)).astype(value.dtype).swapaxes(1, 2)


def build_row_segments(sizes: Array, length: int) -> Array:
    """Returns [row, length]: 1 for a window's tokens and 0 for padding."""
    return (jnp.arange(length) < sizes[:, None]).astype(jnp.int32)


def attend_on_gpu(
    query: Array, key: Array, value: Array, sizes: Array, implementation: Any = "cudnn"
) -> Array:
    """cuDNN's flash attention, which skips the blocks beyond each row's size."""
    sizes = jnp.maximum(sizes, 1)  # No softmax may be empty.
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        query_seq_lengths=sizes,
        key_value_seq_lengths=sizes,
        implementation=implementation,
    )


def attend_on_tpu(
    query: Array, key: Array, value: Array, sizes: Array, interpret: bool = False
) -> Array:
    """Pallas splash attention."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, head_count, head_dim = query.shape
    mask = splash.MultiHeadMask([splash.FullMask((length, length))] * head_count)
    # The default blocks of 128 are a placeholder, and larger ones need fewer grid steps.
    block = next(size for size in (512, 384, 256, KERNEL_BLOCK) if length % size == 0)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    blocks = splash.BlockSizes(**{f"block_{name}": block for name in names})  # type: ignore[arg-type]
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
    query, key, value = (x.swapaxes(1, 2) for x in (query * head_dim**-0.5, key, value))
    segments = build_row_segments(sizes, length)
    output = jax.vmap(kernel)(query, key, value, splash.SegmentIds(segments, segments))
    return output.swapaxes(1, 2)


FUSED_KERNELS: dict[str, Callable[..., Array]] = {"gpu": attend_on_gpu, "tpu": attend_on_tpu}


def measure_kernel_error(kernel: Callable[..., Array], head_dim: int, dtype: str) -> float:
    """The relative error of a fused kernel's outputs and gradients under `vmap`."""
    generator = np.random.default_rng(0)
    sizes = np.array([[KERNEL_BLOCK, 37], [0, 90]], np.int32)  # [task, row]
    token_mask = (np.arange(KERNEL_BLOCK) < sizes[..., None])[..., None, None]
    samples = generator.normal(size=(4, *sizes.shape, KERNEL_BLOCK, 2, head_dim))
    *inputs, cotangent = (samples * token_mask).astype(dtype)

    def attend_reference(query: Array, key: Array, value: Array, sizes: Array) -> Array:
        return attend_plain(query, key, value, build_row_segments(sizes, KERNEL_BLOCK))

    def compute_output_and_gradients(
        attend: Callable, inputs: list, sizes: Array, cotangent: Array
    ) -> list:
        output, pull_back = jax.vjp(lambda *arrays: attend(*arrays, sizes), *inputs)
        return [output, *pull_back(cotangent)]

    def evaluate_kernel(attend: Callable) -> np.ndarray:
        function = jax.jit(jax.vmap(functools.partial(compute_output_and_gradients, attend)))
        return np.where(token_mask, np.array(function(inputs, sizes, cotangent), np.float32), 0)

    expected = evaluate_kernel(attend_reference)
    return float(np.abs(evaluate_kernel(kernel) - expected).max() / np.abs(expected).max())


@functools.cache
def is_kernel_supported(platform: str, head_dim: int) -> bool:
    """Tests the platform's kernel, since support differs between chips and library versions."""
    if platform not in FUSED_KERNELS:
        return False
    try:
        error = measure_kernel_error(FUSED_KERNELS[platform], head_dim, "bfloat16")
        failure_reason = "" if error < 0.05 else f"its relative error is {error:.2g}"
    except Exception as failure:  # Each compiler and driver has its own exception types.
        failure_reason = f"{type(failure).__name__}: {str(failure)[:200]}"
    if failure_reason:
        logger.warning("Using plain attention, since the fused kernel failed (%s).", failure_reason)
    return not failure_reason
