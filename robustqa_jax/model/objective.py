"""The model as pure functions of its trained weights."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.encoder import (
    ComputeConfig,
    SpanReader,
    Weights,
    assemble_model,
    select_bfloat16_kernels,
)
from robustqa_jax.model.loss import compute_span_loss
from robustqa_jax.model.operations import Kernel, cast_kernel
from robustqa_jax.model.token_layout import Microbatch, TokenLayout, build_token_layout


class Constants(NamedTuple):
    """The inputs of a pass that are not trained. Per-token arrays align with `Windows.tokens`."""

    weights: Weights
    frozen_states: Any = None  # The output of the frozen layers, if cached.
    word_rows: Any = None  # Token id -> row of the word embeddings, if they are pruned.
    soft_labels: Any = None  # A teacher's, for a prefix of the tokens.


@dataclasses.dataclass(frozen=True)
class SpanObjective:
    """Hashable, so that it can be a static argument of a compiled function.

    Attributes:
        row_length: See `data.packing.BufferShape`.
        token_counts: If given, a gradient is computed on the shortest of these prefixes of the
            buffer that contains all its windows.
    """

    architecture: Architecture
    compute: ComputeConfig
    frozen_layers: int = 0
    row_length: int = 0
    token_counts: tuple[int, ...] = ()
    robustness: float = 0.0

    def cast_params(self, params: Weights) -> dict[str, Kernel]:
        kernels = select_bfloat16_kernels(params, self.compute)
        return {name: cast_kernel(w, self.compute.platform) for name, w in kernels.items()}

    def compute_frozen_states(self, constants: Constants, microbatch: Microbatch) -> Array:
        layout = build_token_layout(microbatch, self.row_length)
        return self._embed(assemble_model(self.architecture, constants.weights), constants, layout)

    def compute_logits(self, constants: Constants, microbatch: Microbatch) -> Array:
        layout = build_token_layout(microbatch, self.row_length)
        return self._run_model(constants.weights, constants, layout)

    def compute_loss(
        self,
        params: Weights,
        casts: dict[str, Kernel],
        constants: Constants,
        microbatch: Microbatch,
    ) -> Array:
        layout = build_token_layout(microbatch, self.row_length)
        kernels = {name: cast._replace(master=params[name]) for name, cast in casts.items()}
        soft_labels = constants.soft_labels
        if soft_labels is not None:
            soft_labels = soft_labels.at[layout.origins].get(mode="fill", fill_value=0)
        return compute_span_loss(
            self._run_model(constants.weights | params | kernels, constants, layout),
            microbatch.targets,
            layout.window_indices,
            microbatch.loss_weights,
            soft_labels,
            self.robustness,
        )

    def compute_loss_and_gradient(
        self,
        params: Weights,
        casts: dict[str, Kernel],
        constants: Constants,
        microbatch: Microbatch,
    ) -> tuple[Array, Weights]:
        def differentiate_prefix(token_count: int | None) -> tuple[Array, Weights]:
            prefix = microbatch._replace(
                token_ids=microbatch.token_ids[:token_count],
                targets=microbatch.targets[:token_count],
            )
            return jax.value_and_grad(self.compute_loss)(params, casts, constants, prefix)

        if not self.token_counts:
            return differentiate_prefix(None)
        branches = [functools.partial(differentiate_prefix, count) for count in self.token_counts]
        index = jnp.sum(microbatch.sizes.sum() > jnp.array(self.token_counts))
        return jax.lax.switch(index, branches)

    def _embed(self, model: SpanReader, constants: Constants, layout: TokenLayout) -> Array:
        """Returns the input of the first trained layer. Frozen layers have no dropout."""
        if constants.frozen_states is not None:
            return constants.frozen_states[layout.origins]
        if constants.word_rows is not None:
            layout = layout._replace(token_ids=constants.word_rows[layout.token_ids])
        compute = self.compute.without_dropout() if self.frozen_layers else self.compute
        return model.run_lower_layers(layout, compute, self.frozen_layers)

    def _run_model(self, weights: Weights, constants: Constants, layout: TokenLayout) -> Array:
        model = assemble_model(self.architecture, weights)
        states = self._embed(model, constants, layout)
        return model.run_upper_layers(states, layout, self.compute, self.frozen_layers)
