"""Selects the micro-batch size for the device. No choice changes a result."""

import math

import jax

from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.encoder import ComputeConfig

_USABLE_MEMORY_FRACTION = 0.7
_DEFAULT_MEMORY_BYTES = 12 * 2**30  # For a device that does not report its limit.


def estimate_row_bytes(
    architecture: Architecture, compute: ComputeConfig, trained_layers: int, length: int
) -> int:
    """An upper estimate of the activations that the backward pass keeps for one window."""
    features = 16 * architecture.hidden_size + 4 * architecture.intermediate_size
    token_bytes = features * (4 if compute.activation_dtype == "float32" else 2)
    if not compute.uses_fused_attention:
        token_bytes += 3 * 4 * architecture.head_count * length
    return max(trained_layers, 1) * length * token_bytes


def select_microbatch_rows(
    platform: str, row_bytes: int, param_count: int, chunk_tasks: int, batch_size: int
) -> int:
    if platform == "cpu":
        return 1  # One packed row runs the products near their peak, with the least padding.
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _DEFAULT_MEMORY_BYTES)
    # Six float32 copies of the weights per task (phi, its cast, two moments, two gradients), and
    # six shared ones (the initial weights, theta, two moments, the total, the best checkpoint).
    free_bytes = _USABLE_MEMORY_FRACTION * memory - 4 * 6 * param_count * (chunk_tasks + 1)
    return max(1, min(batch_size, math.floor(free_bytes / (chunk_tasks * row_bytes))))


def select_token_counts(architecture: Architecture, length: int) -> tuple[int, ...]:
    """Returns `SpanObjective.token_counts` for a packed row."""
    if architecture.hidden_size < 512:  # Each count is compiled, which would dominate the run.
        return ()
    return tuple(length * sixths // 6 for sixths in (2, 4, 5, 6))
