"""The model against PyTorch's, which has each window padded in its own row."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.packing import NO_WINDOW, fill_buffers
from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.data.windows import END, START, WindowConfig, make_windows
from robustqa_jax.inference.forward import ForwardPass
from robustqa_jax.model import pretrained
from robustqa_jax.model.encoder import ComputeConfig, cast_for_inference
from robustqa_jax.model.objective import Constants, SpanObjective
from robustqa_jax.model.operations import apply_dropout, mix_bits
from tests.conftest import REAL_MODEL, SAMPLE, assert_same_weights, save_tiny_model

EXAMPLES = load_dataset(SAMPLE).train[::29]
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}


@pytest.fixture(scope="module")
def model(tiny_overrides):
    return pretrained.load_model(tiny_overrides["model.name"])


def create_windows(model, examples=EXAMPLES):
    return make_windows(examples, Tokenizer(model.directory), WindowConfig())[0]


def compute_torch_logits(directory, windows):
    """Returns the model, and its logits for the tokens of all windows."""
    model, report = transformers.AutoModelForQuestionAnswering.from_pretrained(
        directory, output_loading_info=True
    )
    assert not report["missing_keys"]
    token_mask = np.arange(windows.sizes.max()) < windows.sizes[:, None]
    tokens = np.full(token_mask.shape, model.config.pad_token_id)
    tokens[token_mask] = windows.tokens
    inputs = {"input_ids": tokens, "attention_mask": token_mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = np.arange(token_mask.shape[1]) >= windows.passage_offset[:, None]
    output = model(**{name: torch.tensor(values).long() for name, values in inputs.items()})
    return model, torch.stack([output.start_logits, output.end_logits], -1)[
        torch.tensor(token_mask)
    ]


def pack_windows(windows, token_count=512, reverse=False):
    """Returns one buffer with all windows, an unused window entry and padding tokens."""
    indices = np.array([*range(len(windows))[:: -1 if reverse else 1], NO_WINDOW])
    return fill_buffers(windows, indices, token_count, 1 / len(windows), 7 ** np.abs(indices))


def compute_loss_and_gradient(model, microbatch, row_length=0, token_counts=(), **compute):
    objective = SpanObjective(
        model.architecture, ComputeConfig(**compute), 0, row_length, token_counts
    )
    return jax.jit(objective.compute_loss_and_gradient)(
        model.weights, {}, Constants({}), microbatch
    )


@pytest.mark.parametrize(
    "name",
    [
        REAL_MODEL,
        pytest.param("distilbert/distilbert-base-cased-distilled-squad", marks=pytest.mark.slow),
        pytest.param("deepset/roberta-base-squad2", marks=pytest.mark.slow),
    ],
)
def test_real_logits_match_pytorch_before_and_after_export(name, tmp_path):
    model = pretrained.load_model(name)
    windows = create_windows(model)
    forward = ForwardPass(model.architecture, ComputeConfig(), 384)
    actual = forward.compute_logits(model.weights, windows)
    pretrained.export_model(model, model.weights, {}, tmp_path)
    for directory in (model.directory, tmp_path):
        expected = compute_torch_logits(directory, windows)[1].detach()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    load_tokenizer = transformers.AutoTokenizer.from_pretrained
    assert load_tokenizer(tmp_path)("Café now") == load_tokenizer(model.directory)("Café now")


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_logits_of_selected_windows_match_pytorch_in_each_layout(tiny_model, platform):
    model = pretrained.load_model(str(tiny_model))
    windows = create_windows(model, load_dataset(SAMPLE).train)
    forward = ForwardPass(
        model.architecture, ComputeConfig(platform, fused_attention=False), 128, 1
    )
    states = jax.numpy.asarray(forward.compute_frozen_states(model.weights, windows))
    is_selected = np.arange(len(windows)) % 5 > 0
    actual = forward.compute_logits(
        model.weights, windows, states=states, indices=np.flatnonzero(is_selected)
    )
    expected = compute_torch_logits(tiny_model, windows)[1].detach().numpy()
    np.testing.assert_allclose(
        actual, expected * is_selected.repeat(windows.sizes)[:, None], atol=1e-5
    )


@pytest.mark.parametrize(
    ("family", "row_length"),
    [("distilbert", 0), ("distilbert", 128), ("bert", 128), ("roberta", 0)],
)
def test_loss_and_gradients_match_pytorch_on_padded_rows(family, row_length, tmp_path):
    model = pretrained.load_model(str(save_tiny_model(tmp_path, family)))
    windows = create_windows(model)
    torch_model, logits = compute_torch_logits(tmp_path, windows)
    losses = [
        -logits[start : start + size, side].log_softmax(0)[target]
        for start, size in zip(windows.starts, windows.sizes, strict=True)
        for side, bit in enumerate((START, END))
        for target in np.flatnonzero(windows.targets[start : start + size] & bit)
    ]
    expected_loss = torch.stack(losses).mean()
    expected_loss.backward()

    loss, gradient = compute_loss_and_gradient(model, pack_windows(windows), row_length)
    assert loss == pytest.approx(expected_loss.item(), abs=1e-5)
    pretrained.export_model(model, gradient, {}, tmp_path / "gradient")
    actual = safetensors.numpy.load_file(tmp_path / "gradient" / "model.safetensors")
    expected = {name: weight.grad.numpy() for name, weight in torch_model.named_parameters()}
    assert_same_weights(actual, expected, 1e-5)


def test_dropout_masks_and_results_do_not_depend_on_the_layout(model):
    windows = create_windows(model)
    loss, gradient = compute_loss_and_gradient(model, pack_windows(windows), **DROPOUT)
    for layout in ({"token_counts": (16, 448, 640)}, {"row_length": 128}):
        other = compute_loss_and_gradient(
            model, pack_windows(windows, 640, True), **layout, **DROPOUT
        )
        assert loss == pytest.approx(float(other[0]), abs=1e-5)
        assert_same_weights(gradient, other[1], 1e-5)
    assert abs(loss - compute_loss_and_gradient(model, pack_windows(windows))[0]) > 1e-3


def test_dropout_is_unbiased_and_independent():
    seeds, ones = np.arange(2000, dtype=np.uint32)[:, None], np.ones((2000, 200), "f4")
    masks = [
        np.asarray(apply_dropout(ones, mix_bits(mix_bits(seeds, site), np.arange(200)), 0.1))
        for site in (0, 1)
    ]
    assert masks[0].mean() == pytest.approx(1, abs=0.003)
    assert (masks[0] == 0).mean() == pytest.approx(0.1, abs=0.003)
    for first, second in (masks, (masks[0][1:], masks[0][:-1]), (masks[0].T[1:], masks[0].T[:-1])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(("platform", "row_length"), [("cpu", 0), ("gpu", 128)])
def test_bfloat16_gradients_are_float32_and_close(model, platform, row_length):
    microbatch = pack_windows(create_windows(model))
    compute = {"platform": platform, "dtype": "bfloat16", "fused_attention": False}
    expected, actual = (
        np.concatenate([leaf.ravel() for leaf in gradient.values()])
        for _, gradient in (
            compute_loss_and_gradient(model, microbatch),
            compute_loss_and_gradient(model, microbatch, row_length, **compute),
        )
    )
    assert actual.dtype == np.float32
    assert 0 < np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("precast", [False, True])
def test_a_cpu_gets_no_transposed_bfloat16_product(model, precast):
    """XLA runs those in float32. Casting the kernels beforehand gives the same gradient."""
    microbatch = jax.device_put(pack_windows(create_windows(model)))
    objective = SpanObjective(model.architecture, ComputeConfig(dtype="bfloat16"))

    def compute_gradient(weights):
        casts = objective.cast_params(weights) if precast else {}
        return objective.compute_loss_and_gradient(weights, casts, Constants({}), microbatch)[1]

    compiled = jax.jit(compute_gradient).lower(model.weights).compile()
    expected = compute_loss_and_gradient(model, microbatch, dtype="bfloat16")[1]
    assert_same_weights(compiled(model.weights), expected, 1e-6)
    # Attention's products have a batch axis, and the float32 head's are outside the layer's jit.
    axes = (
        r"dot\([^)]*\), lhs_contracting_dims={(\d)}, rhs_contracting_dims={(\d)}.*jit\(__call__\)"
    )
    assert re.findall(axes, compiled.as_text()) == [("1", "0")] * 12


def test_weights_cast_for_inference_give_the_same_logits(model):
    compute, microbatch = ComputeConfig(dtype="bfloat16"), pack_windows(create_windows(model))
    cast = cast_for_inference(model.weights, compute)
    assert sum(weight.dtype == "bfloat16" for weight in cast.values()) == 4
    compute_logits = jax.jit(SpanObjective(model.architecture, compute).compute_logits)
    np.testing.assert_array_equal(
        compute_logits(Constants(cast), microbatch),
        compute_logits(Constants(model.weights), microbatch),
    )


def test_windows_without_answers_have_a_finite_loss_and_gradient(model):
    unanswerable = [dataclasses.replace(example, answers=(), spans=()) for example in EXAMPLES]
    loss, gradient = compute_loss_and_gradient(
        model, pack_windows(create_windows(model, unanswerable))
    )
    assert 0 < loss < 20 and all(np.isfinite(leaf).all() for leaf in gradient.values())


def test_windows_beyond_the_soft_labels_keep_their_own_labels(model):
    """Replayed windows follow the target's, which are the only ones that a teacher labels."""
    windows = create_windows(model)
    microbatch = pack_windows(windows, reverse=True)
    soft_labels = np.full((windows.starts[2], 2), 0.005, np.float32)
    is_replayed = microbatch.origins >= len(soft_labels)
    compute_loss = jax.jit(SpanObjective(model.architecture, ComputeConfig()).compute_loss)

    def compute_losses(is_included):
        weighted = microbatch._replace(loss_weights=microbatch.loss_weights * is_included)
        return [
            float(compute_loss(model.weights, {}, Constants({}, soft_labels=labels), weighted))
            for labels in (soft_labels, None)
        ]

    distilled, plain = compute_losses(is_replayed)
    assert distilled == pytest.approx(plain, abs=1e-6) and plain > 0
    assert abs(np.subtract(*compute_losses(~is_replayed))) > 1e-3
