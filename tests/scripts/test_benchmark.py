"""The benchmark's PyTorch peer does the same work as this package."""

import jax
import pytest

from scripts import benchmark_jax, benchmark_peers


@pytest.mark.parametrize("learner", ["reptile", "fomaml", "multitask"])
def test_without_dropout_the_tuned_peer_reaches_the_same_loss(tiny_overrides, learner):
    settings = tiny_overrides | {"model.dropout": 0}
    settings |= {"meta.outer_lr": 1e-3} if learner == "fomaml" else {}
    cache_enabled = jax.config.jax_enable_compilation_cache
    try:
        jax_result = benchmark_jax.benchmark_training(learner, settings, 2)
    finally:
        jax.config.update("jax_enable_compilation_cache", cache_enabled)
    assert abs(jax_result["loss"] - jax_result["initial_loss"]) > 0.01
    peer_result = benchmark_peers.benchmark_training(jax_result["workload"], "tuned")
    assert peer_result["loss"] == pytest.approx(jax_result["loss"], abs=1e-4)
