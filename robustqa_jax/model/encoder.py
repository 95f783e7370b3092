"""A BERT-style encoder with a span head, over a buffer of windows laid end to end.

Activations have shape [token, feature]. Only attention arranges them in rows.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import Array

from robustqa_jax.model import attention
from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.operations import (
    Kernel,
    apply_dropout,
    apply_gelu,
    mix_bits,
    multiply_kernel,
)
from robustqa_jax.model.token_layout import TokenLayout

Weights = dict[str, Any]  # Flat, with names such as `layers.0.qkv.kernel`.


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """The settings of a pass, apart from its weights."""

    platform: str = "cpu"
    dtype: str = "float32"  # Of the operands of matrix products.
    fused_attention: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0

    @property
    def activation_dtype(self) -> str:
        # A CPU has bfloat16 instructions only for products.
        return "float32" if self.platform == "cpu" else self.dtype

    @property
    def uses_fused_attention(self) -> bool:
        has_kernel = self.platform in attention.FUSED_KERNELS
        return has_kernel and self.fused_attention and not self.attention_dropout

    def without_dropout(self) -> "ComputeConfig":
        return dataclasses.replace(self, dropout=0.0, attention_dropout=0.0)


def _drop_features(x: Array, layout: TokenLayout, compute: ComputeConfig, site: int) -> Array:
    """`site` identifies the dropout mask within the model."""
    if not compute.dropout:
        return x
    seeds = mix_bits(layout.dropout_seeds[:, None], site)
    return apply_dropout(x, mix_bits(seeds, jnp.arange(x.shape[1])), compute.dropout)


class Dense(nnx.Module):
    def __init__(self, input_size: int, output_size: int):
        self.kernel = nnx.Param(jnp.zeros((input_size, output_size)))
        self.bias = nnx.Param(jnp.zeros(output_size))

    def __call__(self, x: Array, compute: ComputeConfig) -> Array:
        if compute.dtype == "float32":
            # Accelerators would otherwise round float32 operands.
            return jnp.dot(x, self.kernel[...], precision="highest") + self.bias[...]
        kernel: Array | Kernel = self.kernel.get_value()
        if not isinstance(kernel, Kernel):
            kernel = Kernel(kernel, kernel.astype(compute.dtype))
        product = multiply_kernel(x.astype(compute.activation_dtype), kernel, compute.platform)
        return (product + self.bias[...]).astype(product.dtype)


def _create_norm(architecture: Architecture, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(architecture.hidden_size, epsilon=architecture.norm_epsilon, rngs=rngs)


class Embeddings(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        self.architecture, hidden_size = architecture, architecture.hidden_size
        self.words = nnx.Embed(architecture.vocab_size, hidden_size, rngs=rngs)
        self.positions = nnx.Embed(architecture.max_positions, hidden_size, rngs=rngs)
        if architecture.token_types:
            self.types = nnx.Embed(architecture.token_types, hidden_size, rngs=rngs)
        self.norm = _create_norm(architecture, rngs)

    def __call__(self, layout: TokenLayout, compute: ComputeConfig) -> Array:
        x = self.words(layout.token_ids)
        x += self.positions(layout.positions + self.architecture.first_position)
        if self.architecture.token_types:
            x += self.types(jnp.minimum(layout.is_passage, self.architecture.token_types - 1))
        return _drop_features(self.norm(x), layout, compute, site=0)


class Layer(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        self.architecture, hidden_size = architecture, architecture.hidden_size
        self.qkv = Dense(hidden_size, 3 * hidden_size)
        self.output_projection = Dense(hidden_size, hidden_size)
        self.attention_norm = _create_norm(architecture, rngs)
        self.mlp_in = Dense(hidden_size, architecture.intermediate_size)
        self.mlp_out = Dense(architecture.intermediate_size, hidden_size)
        self.output_norm = _create_norm(architecture, rngs)

    # All layers share one trace. Tracing time is not saved by the compilation cache.
    @functools.partial(jax.jit, static_argnames="compute")
    def __call__(self, x: Array, layout: TokenLayout, index: int, compute: ComputeConfig) -> Array:
        site, dtype = 2 + 3 * index, compute.activation_dtype  # Three dropout masks per layer.
        attended = self._attend(self.qkv(x, compute), layout, compute, site + 2)
        attended = self.output_projection(attended, compute)
        if not self.architecture.is_distilbert:
            attended = _drop_features(attended, layout, compute, site)
        x = self.attention_norm(x + attended).astype(dtype)
        output = self.mlp_out(apply_gelu(self.mlp_in(x, compute)), compute)
        return self.output_norm(x + _drop_features(output, layout, compute, site + 1)).astype(dtype)

    def _attend(self, qkv: Array, layout: TokenLayout, compute: ComputeConfig, site: int) -> Array:
        head_count, rows = self.architecture.head_count, layout.rows
        query, key, value = (
            layout.to_rows(x.reshape(len(x), head_count, -1)) for x in jnp.split(qkv, 3, axis=1)
        )

        def drop_weights(weights: Array) -> Array:
            query_seeds = mix_bits(layout.to_rows(layout.dropout_seeds), site)[:, None, :, None]
            head_seeds = mix_bits(query_seeds, jnp.arange(head_count)[:, None, None])
            bits = mix_bits(head_seeds, layout.to_rows(layout.positions)[:, None, None, :])
            return apply_dropout(weights, bits, compute.attention_dropout)

        if rows and compute.uses_fused_attention:
            output = attention.FUSED_KERNELS[compute.platform](query, key, value, rows.sizes)
        else:
            output = attention.attend_plain(
                query,
                key,
                value,
                layout.to_rows(layout.window_indices + 1),
                drop_weights if compute.attention_dropout else None,
                cpu_bfloat16=(compute.platform, compute.dtype) == ("cpu", "bfloat16"),
            )
        return layout.from_rows(output).reshape(len(qkv), -1)


class SpanReader(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs):
        self.architecture = architecture
        self.embeddings = Embeddings(architecture, rngs)
        self.layers = nnx.List([Layer(architecture, rngs) for _ in range(architecture.layer_count)])
        self.head = Dense(architecture.hidden_size, 2)

    def run_lower_layers(self, layout: TokenLayout, compute: ComputeConfig, count: int) -> Array:
        """Returns the output of the embeddings and the first `count` layers."""
        x = self.embeddings(layout, compute).astype(compute.activation_dtype)
        for index in range(count):
            x = self.layers[index](x, layout, index, compute)
        return x

    def run_upper_layers(
        self, x: Array, layout: TokenLayout, compute: ComputeConfig, first_layer: int
    ) -> Array:
        """Maps the output of `run_lower_layers` to start and end logits: [token, 2]."""
        x = x.astype(compute.activation_dtype)
        for index in range(first_layer, self.architecture.layer_count):
            x = self.layers[index](x, layout, index, compute)
        x = x.astype(jnp.float32)
        if self.architecture.is_distilbert:
            x = _drop_features(x, layout, compute, site=1)
        return self.head(x, ComputeConfig())


@functools.cache
def _get_abstract_model(architecture: Architecture) -> tuple[Any, dict[tuple, Any]]:
    graph, state = nnx.split(nnx.eval_shape(lambda: SpanReader(architecture, nnx.Rngs(0))))
    return graph, traverse_util.flatten_dict(nnx.to_pure_dict(state))


def get_weight_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    leaves = _get_abstract_model(architecture)[1]
    return {".".join(map(str, path)): leaf.shape for path, leaf in leaves.items()}


def assemble_model(architecture: Architecture, weights: Weights) -> SpanReader:
    graph, leaves = _get_abstract_model(architecture)
    by_path = {path: weights[".".join(map(str, path))] for path in leaves}
    return nnx.merge(graph, traverse_util.unflatten_dict(by_path))


def select_bfloat16_kernels(weights: Weights, compute: ComputeConfig) -> Weights:
    """Returns the weights that are only read in bfloat16."""
    if compute.dtype == "float32":
        return {}
    return {n: w for n, w in weights.items() if n.startswith("layers.") and n.endswith(".kernel")}


def cast_for_inference(weights: Weights, compute: ComputeConfig) -> Weights:
    """Casts weights that are not trained once, instead of in every pass."""
    kernels = select_bfloat16_kernels(weights, compute)
    return weights | {name: kernel.astype(compute.dtype) for name, kernel in kernels.items()}


def is_frozen(name: str, frozen_layers: int) -> bool:
    """Freezing any layer also freezes the embeddings."""
    module, index, *_ = name.split(".")
    if module == "layers":
        return int(index) < frozen_layers
    return module == "embeddings" and frozen_layers > 0
