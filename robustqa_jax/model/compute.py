"""Selects the dtype, the attention kernel and the compiler options for the current device."""

import concurrent.futures
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from robustqa_jax.model import attention
from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.encoder import ComputeConfig
from robustqa_jax.runtime.devices import configure_jax
from robustqa_jax.storage import cache

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {
        # Uses cuBLAS for all products, which avoids autotuning Triton kernels for every shape.
        "xla_gpu_enable_triton_gemm": False,
        # Otherwise XLA removes the casts to bfloat16, and stores activations in float32.
        "xla_allow_excess_precision": False,
    }
}


def _is_bfloat16_faster() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    return device.platform == "tpu" or _get_compute_capability() >= 8


def _get_compute_capability() -> float:
    """Returns an NVIDIA GPU's compute capability, or 0 for another vendor's."""
    text = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return float(text) if text.replace(".", "").isdigit() else 0.0


def select_compute_config(
    architecture: Architecture, dtype: str = "auto", fused_attention: bool = True
) -> ComputeConfig:
    """Returns the settings for this device, without dropout."""
    configure_jax(cache.get_cache_directory("compiled"))
    platform = jax.default_backend()
    if dtype == "auto":
        dtype = "bfloat16" if _is_bfloat16_faster() else "float32"
    head_dim = architecture.hidden_size // architecture.head_count
    is_fused = fused_attention and dtype == "bfloat16"
    return ComputeConfig(
        platform, dtype, is_fused and attention.is_kernel_supported(platform, head_dim)
    )


def compile_programs(
    programs: Iterable[jax.stages.Traced], platform: str
) -> list[jax.stages.Compiled]:
    """Compiles in parallel threads, while this thread traces and lowers the next program."""
    options = COMPILER_OPTIONS.get(platform)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = [pool.submit(program.lower().compile, options) for program in programs]
        return [future.result() for future in futures]
