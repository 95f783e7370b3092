import json
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.episodes import EpisodeConfig, Episodes
from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.data.windows import WindowConfig, make_windows
from robustqa_jax.meta.learners import Hyperparameters, LearnerConfig
from robustqa_jax.model import pretrained
from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.encoder import ComputeConfig
from robustqa_jax.training import partition
from robustqa_jax.training.trainer import Trainer, TrainerConfig, TrainingData
from tests.conftest import SAMPLE, start_python, wait_for_process

# The steps are large, so that a cast left over from an earlier inner step would be detected.
HYPERPARAMETERS = Hyperparameters(0.3, 0.5, 2)


def create_trainer(model_name, learner="reptile", tasks=3, seed=0, compute=None, **settings):
    model, examples = pretrained.load_model(str(model_name)), load_dataset(SAMPLE).train
    windows, _ = make_windows(examples, Tokenizer(model.directory), WindowConfig(96, 16, 24))
    domains = dict(zip("abc", np.array_split(np.arange(len(windows)), 3), strict=True))
    episode_config = EpisodeConfig(5, tasks, 2, query=learner == "fomaml")
    if learner == "multitask":
        episode_config = EpisodeConfig(5)
    config = TrainerConfig(
        model.architecture,
        compute or ComputeConfig(dropout=0.1),
        LearnerConfig(learner, "sgd", query=episode_config.query),
        96,
        **settings,
    )
    data = TrainingData(windows, Episodes(domains, episode_config, [seed]))
    return Trainer(config, data, model.weights)


def compute_update(trainer, hyperparameters=HYPERPARAMETERS):
    """Returns the change of the weights in one step, and its losses."""
    state, inputs = trainer.create_state(), trainer.prepare_inputs(0)
    trainer.compile_step(state, inputs, hyperparameters)
    initial = np.array(ravel_pytree(state.params)[0])
    state, metrics = trainer.run_step(state, inputs, hyperparameters)
    return ravel_pytree(state.params)[0] - initial, metrics.losses


def trace_programs(trainer):
    chunk = trainer.prepare_inputs(0).chunks[0]
    return trainer.trace_programs(trainer.create_state(), chunk, HYPERPARAMETERS)


@pytest.mark.parametrize(
    ("learner", "chunk_tasks", "rows"), [("reptile", 1, 5), ("fomaml", 2, 2), ("multitask", 1, 5)]
)
def test_the_accelerator_layout_trains_like_packed_rows(tiny_overrides, learner, chunk_tasks, rows):
    name = tiny_overrides["model.name"]
    trainer = create_trainer(name, learner, chunk_tasks=chunk_tasks, microbatch_rows=rows)
    assert all(shape.row_length for shape in trainer.batcher.shapes)
    expected_update, expected_losses = compute_update(create_trainer(name, learner))
    update, losses = compute_update(trainer)
    assert np.abs(expected_update).max() > 1e-2
    np.testing.assert_allclose(update, expected_update, atol=2e-6)
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5)


def test_other_seeds_rates_and_inner_steps_compile_nothing(tiny_overrides, caplog):
    name = tiny_overrides["model.name"]
    compute_update(create_trainer(name, microbatch_rows=5))
    with jax.log_compiles():
        compute_update(create_trainer(name, seed=1, microbatch_rows=5), Hyperparameters(0.1, 1, 1))
        assert "XLA compilation" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "XLA compilation" in caplog.text


@pytest.mark.parametrize(
    ("learner", "expected"), [("reptile", 30), ("fomaml", 45), ("multitask", 5)]
)
def test_the_window_count_includes_every_gradient(tiny_overrides, learner, expected):
    trainer = create_trainer(tiny_overrides["model.name"], learner)
    assert trainer.prepare_inputs(0).window_count == expected


def count_collectives(model_name, tasks):
    """Returns the counts in the programs' entry computations, and in all other computations."""
    pattern = r" (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)[a-z-]*\("
    texts = [
        program.lower().compile().as_text().partition("\nENTRY ")
        for program in trace_programs(create_trainer(model_name, tasks=tasks))
    ]
    return [sum(len(re.findall(pattern, text[part])) for text in texts) for part in (2, 0)]


def test_a_meta_step_has_one_collective_and_none_in_the_inner_loop(tiny_overrides):
    code = (
        "import sys; from tests.training.test_trainer import count_collectives;"
        "print([count_collectives(sys.argv[1], tasks) for tasks in (8, 1)])"
    )
    process = start_python("-c", code, tiny_overrides["model.name"], JAX_NUM_CPU_DEVICES="3")
    task_parallel, data_parallel = json.loads(wait_for_process(process)[0])
    assert task_parallel == [1, 0]
    assert data_parallel[1] > 0  # Shows that the pattern can match inside a loop.


@pytest.mark.parametrize(
    ("platform", "target", "kernel"),
    [("tpu", "tpu", "tpu_custom_call"), ("gpu", "cuda", "__cudnn$fmha")],
)
def test_training_lowers_with_the_fused_kernel_under_vmap(
    tiny_overrides, monkeypatch, platform, target, kernel
):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    # Tracing queries the versions of the installed cuDNN and the GPU.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda v: v == "9.0")
    compute = ComputeConfig(platform, "bfloat16")
    trainer = create_trainer(tiny_overrides["model.name"], compute=compute, chunk_tasks=2)
    traced = next(trace_programs(trainer))
    assert kernel in traced.lower(lowering_platforms=(target,)).as_text()


@pytest.mark.parametrize("chunk_tasks", [1, 3])
def test_a_bfloat16_meta_step_is_close_to_float32(tiny_model, chunk_tasks):
    settings = {"frozen_layers": 1, "chunk_tasks": chunk_tasks}
    expected, actual = (
        compute_update(create_trainer(tiny_model, compute=ComputeConfig(dtype=dtype), **settings))[
            0
        ]
        for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("gib", "attention_dropout", "expected"), [(12, 0, 16), (6, 0, 10), (6, 0.1, 4), (2, 0, 1)]
)
def test_the_microbatch_fits_the_device_memory(monkeypatch, gib, attention_dropout, expected):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": gib * 2**30})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    architecture = Architecture("distilbert", 30522, 512, 768, 3072, 6, 12)
    compute = ComputeConfig("gpu", "bfloat16", attention_dropout=attention_dropout)
    row_bytes = partition.estimate_row_bytes(architecture, compute, 6, 384)
    assert partition.select_microbatch_rows("gpu", row_bytes, 70_000_000, 1, 16) == expected
