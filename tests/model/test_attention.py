import functools

import numpy as np
import pytest

from robustqa_jax.model import attention


def attend_with_sizes(query, key, value, sizes, **options):
    segments = attention.build_row_segments(sizes, query.shape[1])
    return attention.attend_plain(query, key, value, segments, **options)


@pytest.mark.parametrize(
    "kernel",
    [
        functools.partial(attention.attend_on_gpu, implementation="xla"),
        functools.partial(attention.attend_on_tpu, interpret=True),
    ],
    ids=["gpu", "tpu"],
)
def test_fused_attention_matches_the_plain_form_under_vmap(kernel):
    assert attention.measure_kernel_error(kernel, 64, "float32") < 1e-5


def test_the_tpu_kernel_is_correct_with_a_larger_block():
    inputs, sizes = np.random.default_rng(0).normal(size=(3, 1, 384, 1, 64)), np.array([300])
    actual = attention.attend_on_tpu(*inputs.astype("f4"), sizes, interpret=True)
    np.testing.assert_allclose(actual, attend_with_sizes(*inputs.astype("f4"), sizes), atol=1e-5)


@pytest.mark.parametrize("head_dim", [16, 64])
def test_bfloat16_attention_on_a_cpu_is_close_to_float32_under_vmap(head_dim):
    kernel = functools.partial(attend_with_sizes, cpu_bfloat16=True)
    assert 1e-4 < attention.measure_kernel_error(kernel, head_dim, "float32") < 0.02


def test_only_a_kernel_that_runs_and_is_correct_is_supported(monkeypatch):
    kernels = {
        "correct": attend_with_sizes,
        "ignores_sizes": lambda query, key, value, sizes: attend_with_sizes(
            query, key, value, 0 * sizes
        ),
        "unavailable": attention.attend_on_gpu,
    }
    monkeypatch.setattr(attention, "FUSED_KERNELS", kernels)
    assert [name for name in kernels if attention.is_kernel_supported(name, 64)] == ["correct"]
