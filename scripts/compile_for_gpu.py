"""Compiles the Reptile meta-step for H100 GPUs on a machine that has none.

    pip install ".[cuda]"
    python scripts/compile_for_gpu.py --data=PATH --out=DIR [--devices=8] [--set=meta.tasks=3]

Writes each program's optimized HLO, and `schedule.json`: for each program, its mean number of
calls per meta-step and the trip counts of its loops, outermost first.
"""

import argparse
import dataclasses
import importlib.resources
import itertools
import json
import mmap
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import Array
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

sys.path.insert(0, str(Path(__file__).parents[1]))  # Imports the checkout, not an installed copy.

from robustqa_jax.data import packing
from robustqa_jax.errors import UserError
from robustqa_jax.experiment.setup import Experiment
from robustqa_jax.experiment.stages import create_trainer, plan_stages
from robustqa_jax.inference import forward
from robustqa_jax.meta.step import Chunk
from robustqa_jax.model import attention, compute
from robustqa_jax.model.encoder import ComputeConfig, cast_for_inference
from robustqa_jax.model.objective import Constants, SpanObjective
from robustqa_jax.runtime.sharding import AXIS
from robustqa_jax.training.trainer import Trainer, create_abstract_arrays
from scripts.benchmark_jax import load_experiment
from scripts.benchmark_work import parse_settings

_DEVICE_NAME = b'"NVIDIA H100 80GB HBM3"'
# Autotuning runs kernels, and the attention placeholders have no implementation.
_OFFLINE_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_mock_custom_calls": True}
_SAMPLE_STEP_COUNT = 100


def create_h100_mesh(device_count: int) -> Mesh:
    """Returns compile-only devices, from the device description embedded in the CUDA plugin."""
    try:
        library = importlib.resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    except ModuleNotFoundError:
        raise UserError('JAX has no CUDA plugin. Run: pip install "jax[cuda13]"') from None
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        name_offset = binary.find(b"device_description_str: " + _DEVICE_NAME)
        binary.seek(binary.rfind(b"gpu_device_info", 0, name_offset))
        description = binary.read(2**16).partition(b"\0")[0].decode()
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{device_count}"
    )
    return Mesh(topology.devices, (AXIS,))


def _call_placeholder(name: str, outputs: Any, *operands: Array) -> Any:
    return jax.ffi.ffi_call(name, outputs, vmap_method="broadcast_all")(*operands)


@jax.custom_vjp
def _attend_placeholder(query: Array, key: Array, value: Array, sizes: Array) -> Array:
    """Has the operands of cuDNN's attention, which cannot be compiled without a driver."""
    return _call_placeholder("attention_forward", query, query, key, value, sizes)


def _attend_forward(*operands: Array) -> tuple[Array, tuple]:
    output = _attend_placeholder(*operands)
    return output, (*operands, output)


def _attend_backward(residuals: tuple, cotangent: Array) -> tuple:
    return *_call_placeholder("attention_backward", residuals[:3], *residuals, cotangent), None


_attend_placeholder.defvjp(_attend_forward, _attend_backward)


def _trace_prediction(
    experiment: Experiment, gpu: ComputeConfig, mesh: Mesh
) -> Iterator[jax.stages.Traced]:
    model, windows = experiment.forward, experiment.tokenize(experiment.val).windows
    shape, _ = next(forward.plan_calls(windows.sizes.tolist(), model.length, "gpu", mesh.size))
    indices = np.full((mesh.size, shape.window_count), packing.NO_WINDOW)
    buffers = packing.fill_buffers(windows, indices, shape.token_count)
    constants = Constants(cast_for_inference(experiment.starting_evaluator.weights, gpu))
    objective = SpanObjective(model.architecture, gpu, row_length=shape.row_length)
    function: Any = forward.create_forward_function(objective, SpanObjective.compute_logits, mesh)
    yield function.trace(
        create_abstract_arrays(NamedSharding(mesh, PartitionSpec()), constants),
        create_abstract_arrays(NamedSharding(mesh, PartitionSpec(AXIS)), buffers),
    )


def _compile_offline(programs: Iterator[jax.stages.Traced]) -> list[str]:
    with (
        mock.patch.dict(attention.FUSED_KERNELS, gpu=_attend_placeholder),
        mock.patch.dict(compute.COMPILER_OPTIONS["gpu"], _OFFLINE_OPTIONS),
    ):
        return [program.as_text() or "" for program in compute.compile_programs(programs, "gpu")]


def compile_for_gpu(settings: Mapping[str, Any], device_count: int, directory: Path) -> float:
    """Writes the HLO files and the schedule. Returns the fraction of tokens that are padding."""
    mesh, experiment = create_h100_mesh(device_count), load_experiment("reptile", settings)
    (stage,), weights = plan_stages(experiment), experiment.starting_evaluator.weights
    local = create_trainer(experiment, stage, weights)
    gpu = dataclasses.replace(
        local.config.compute, platform="gpu", dtype="bfloat16", fused_attention=True
    )
    trainer = Trainer(dataclasses.replace(local.config, compute=gpu), local.data, weights, mesh)
    chunks = [
        chunk
        for step in range(_SAMPLE_STEP_COUNT)
        for chunk in trainer.batcher.build_chunks(step, range(device_count))
    ]
    training = trainer.trace_programs(
        trainer.create_state(), Chunk(*chunks[0][1:]), stage.hyperparameters
    )
    prediction = _trace_prediction(experiment, gpu.without_dropout(), mesh)
    *training_texts, prediction_text = _compile_offline(itertools.chain(training, prediction))

    counts = np.array([chunk.microbatch_counts for chunk in chunks])
    trip_counts = [stage.hyperparameters.inner_steps, counts[counts > 0].mean()]
    calls = {
        f"chunk_{shape.token_count}_tokens_{shape.row_length}_row_length": (
            sum(chunk.shape == shape for chunk in chunks) / _SAMPLE_STEP_COUNT
        )
        for shape in trainer.batcher.shapes
    } | {"create_total": 1, "apply_total": 1}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "prediction.hlo").write_text(prediction_text)
    schedule = []
    # A step of one chunk has no separate programs for the total.
    for (name, call_count), text in zip(calls.items(), training_texts, strict=False):
        (directory / f"{name}.hlo").write_text(text)
        schedule.append({"hlo": f"{name}.hlo", "calls": call_count, "trip_counts": trip_counts})
    (directory / "schedule.json").write_text(json.dumps(schedule, indent=2))
    computed_tokens = sum(
        chunk.shape.token_count * chunk.microbatch_counts.sum() * trainer.layout.chunk_tasks
        for chunk in chunks
    )
    return 1 - sum(chunk.microbatches.sizes.sum() for chunk in chunks) / computed_tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="", help="training data; by default the sample")
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--devices", type=int, default=1, help="the number of GPUs")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    arguments = parser.parse_args()
    if arguments.devices < 1:
        parser.error(f"--devices must be at least 1, not {arguments.devices}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        settings = parse_settings(arguments.data, arguments.set)
        padding = compile_for_gpu(settings, arguments.devices, arguments.out)
    except UserError as error:
        sys.exit(str(error))
    print(f"Wrote {arguments.out}. Padding is {padding:.1%} of the computed tokens.")


if __name__ == "__main__":
    main()
