"""Benchmarks this package, through the code that training runs use."""

import dataclasses
import functools
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import robustqa_jax
from robustqa_jax.config import LayeredConfig, load_config
from robustqa_jax.data.episodes import Episodes
from robustqa_jax.data.windows import END, START, Windows
from robustqa_jax.experiment.run_cache import RunCache
from robustqa_jax.experiment.setup import Experiment, create_experiment
from robustqa_jax.experiment.stages import create_trainer, plan_stages
from robustqa_jax.inference.forward import ForwardPass
from robustqa_jax.model.encoder import Weights
from robustqa_jax.runtime import devices
from scripts.benchmark_work import (
    Batch,
    PredictionWorkload,
    TrainingWorkload,
    Window,
    measure_median_seconds,
)


def load_experiment(config_name: str, settings: Mapping[str, Any]) -> Experiment:
    config = LayeredConfig.from_config(load_config(config_name)).with_overrides(settings)
    return create_experiment(config, RunCache())


def _extract_batch(windows: Windows, indices: Iterable[int]) -> Batch:
    spans = [slice(windows.starts[i], windows.starts[i] + windows.sizes[i]) for i in indices]
    return [
        Window(
            windows.tokens[span],
            *(int(np.argmax(windows.targets[span] & bit)) for bit in (START, END)),
        )
        for span in spans
    ]


def _describe_platform(forward: ForwardPass) -> str:
    return f"{devices.describe_devices()}, {forward.compute.dtype}, jax {jax.__version__}"


def _measure_peak_flops(dtype: str) -> float:
    """Returns the FLOP/s of a plain matrix product, summed over the accelerators."""
    is_cpu = jax.default_backend() == "cpu"
    size = 768 if is_cpu else 8192
    multiply = jax.jit(lambda x: jnp.dot(x, x + 1, preferred_element_type=jnp.float32))
    matrix = jnp.ones((size, size), dtype)
    seconds = min(
        measure_median_seconds(lambda: multiply(matrix).block_until_ready(), 3) for _ in range(10)
    )
    return 2 * size**3 / seconds * (1 if is_cpu else jax.device_count())


def _count_training_flops(forward: ForwardPass, sizes: np.ndarray) -> float:
    """Counts the matrix products of the trained layers, for windows of the given sizes."""
    architecture = forward.architecture
    width = 4 * architecture.hidden_size + 2 * architecture.intermediate_size + 2 * sizes
    layer_count = architecture.layer_count - forward.frozen_layers
    return 6.0 * layer_count * architecture.hidden_size * (sizes * width).sum()


def _compute_loss(
    forward: ForwardPass, weights: Weights, windows: Windows, indices: np.ndarray
) -> float:
    logits = forward.compute_logits(weights, windows, indices=indices)
    losses = []
    for index, window in zip(indices, _extract_batch(windows, indices), strict=True):
        window_logits = logits[windows.starts[index] :][: len(window.tokens)]
        losses.append(
            np.logaddexp.reduce(window_logits) - window_logits[[window.start, window.end], [0, 1]]
        )
    return float(np.mean(losses))


def benchmark_training(config_name: str, settings: dict[str, str], repeats: int) -> dict[str, Any]:
    jax.config.update("jax_enable_compilation_cache", False)
    experiment = load_experiment(config_name, settings)
    forward, weights = experiment.forward, experiment.starting_evaluator.weights
    (stage,) = plan_stages(experiment)
    windows, episode_config = stage.pool.windows, stage.episodes.config
    if config_name != "multitask":  # Rotating the domains gives few tasks the mean cost.
        episode_config = dataclasses.replace(episode_config, split="by_task")
        episodes = Episodes(stage.pool.group_by_domain(), episode_config, [0])
        stage = dataclasses.replace(stage, episodes=episodes)
    trainer, hyperparameters = create_trainer(experiment, stage, weights), stage.hyperparameters
    state, inputs = trainer.create_state(), trainer.prepare_inputs(0)
    compile_seconds = measure_median_seconds(
        lambda: trainer.compile_step(state, inputs, hyperparameters), 1
    )
    # A GPU initializes each program in its first call. A CPU only needs one micro-batch per batch.
    for step in range(1 if forward.compute.platform == "cpu" else repeats):
        warm_up = trainer.prepare_inputs(step)
        chunks = [
            c._replace(microbatch_counts=c.microbatch_counts.clip(max=1)) for c in warm_up.chunks
        ]
        warm_up = warm_up._replace(chunks=chunks)
        jax.block_until_ready(trainer.run_step(trainer.create_state(), warm_up, hyperparameters))
    host_seconds = measure_median_seconds(lambda: trainer.prepare_inputs(0), 9)

    start_time = time.perf_counter()
    for step in range(repeats):
        state, metrics = trainer.run_step(state, inputs, hyperparameters)
        inputs = trainer.prepare_inputs(step + 1)
        jax.device_get(metrics)
    seconds = (time.perf_counter() - start_time) / repeats
    peak_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    steps = [
        [
            [_extract_batch(windows, batch) for batch in task.get_batches_by_slot().values()]
            for task in stage.episodes[step]
        ]
        for step in range(repeats)
    ]
    sizes = np.array([len(w.tokens) for step in steps for task in step for b in task for w in b])
    probe = np.concatenate([task.support[0][:4] for task in stage.episodes[0]][:4])
    workload = TrainingWorkload(
        str(experiment.model.pretrained.directory),
        experiment.config.to_dict(),
        forward.frozen_layers,
        forward.compute.dtype == "bfloat16",
        steps,
        _extract_batch(windows, probe),
    )
    dimensions = f"T={episode_config.tasks}, K={episode_config.inner_steps}"
    return {
        "workload": workload,
        "description": f"{dimensions}, {_describe_platform(forward)}",
        "seconds": seconds,
        "host_seconds": host_seconds,
        "compile_seconds": compile_seconds,
        "tokens": sizes.sum() / repeats,
        "flops": _count_training_flops(forward, sizes) / repeats,
        "peak_bytes": peak_bytes,
        "peak_flops": _measure_peak_flops(forward.compute.dtype),
        "initial_loss": _compute_loss(forward, weights, windows, probe),
        "loss": _compute_loss(forward, trainer.merge_weights(state.params), windows, probe),
    }


def benchmark_prediction(settings: dict[str, str], repeats: int) -> dict[str, Any]:
    experiment = load_experiment("reptile", settings)
    reader, val = robustqa_jax.load(experiment.config.model.name, settings), experiment.val
    words = " ".join(example.context for example in val[:20]).split()[:100]
    single = dataclasses.replace(val[0], context=" ".join(words), spans=())
    seconds, batches = {}, {}
    for name, examples in ((f"{len(val)} questions", val), ("One question, 100 words", [single])):
        answer = functools.partial(
            reader.answer, [e.question for e in examples], [e.context for e in examples]
        )
        answer()
        seconds[name] = measure_median_seconds(answer, repeats if len(examples) > 1 else 20)
        windows = experiment.tokenize(examples).windows
        batches[name] = _extract_batch(windows, range(len(windows)))
    forward, directory = experiment.forward, str(experiment.model.pretrained.directory)
    workload = PredictionWorkload(directory, forward.compute.dtype == "bfloat16", batches)
    return {"workload": workload, "seconds": seconds, "description": _describe_platform(forward)}
