"""Derives per-token indices, on the device, for a buffer of windows laid end to end."""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

_POSITION_SEED_STRIDE = 0x2545F491


class Microbatch(Protocol):
    """One token buffer; see `data.packing.PackedWindows` for the fields."""

    @property
    def token_ids(self) -> Any: ...
    @property
    def targets(self) -> Any: ...
    @property
    def sizes(self) -> Any: ...
    @property
    def origins(self) -> Any: ...
    @property
    def passage_offsets(self) -> Any: ...
    @property
    def loss_weights(self) -> Any: ...
    @property
    def dropout_seeds(self) -> Any: ...
    def _replace(self, *, token_ids: Any, targets: Any) -> Self: ...


class WindowRows(NamedTuple):
    """A one-to-one map between the buffer's tokens and a [window, row_length] grid.

    Padding on either side has an out-of-range index.
    """

    sizes: Array  # [window]
    token_indices: Array  # [window, row_length]
    cell_indices: Array  # [token]: into the flattened grid.


class TokenLayout(NamedTuple):
    """Arrays of shape [token]."""

    token_ids: Array
    window_indices: Array  # Padding has the window count.
    positions: Array  # Within the window.
    is_passage: Array
    origins: Array  # Indices into `Windows.tokens`.
    dropout_seeds: Array
    rows: WindowRows | None  # None if the buffer is a single attention row.

    def to_rows(self, values: Array) -> Array:
        """Maps [token, ...] to [row, row_length, ...], with zeros as padding."""
        if self.rows is None:
            return values[None]
        token_indices, cell_indices = self.rows.token_indices, self.rows.cell_indices
        cells = _permute(values, token_indices.ravel(), cell_indices)
        return cells.reshape(*token_indices.shape, *values.shape[1:])

    def from_rows(self, values: Array) -> Array:
        """The inverse of `to_rows`."""
        cells = values.reshape(-1, *values.shape[2:])
        if self.rows is None:
            return cells
        return _permute(cells, self.rows.cell_indices, self.rows.token_indices.ravel())


def _gather(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.custom_vjp
def _permute(values: Array, indices: Array, inverse_indices: Array) -> Array:
    """A gather whose gradient is the inverse gather. Autodiff would use a slower scatter-add."""
    return _gather(values, indices)


_permute.defvjp(
    lambda values, indices, inverse_indices: (_gather(values, indices), inverse_indices),
    lambda inverse_indices, cotangent: (_gather(cotangent, inverse_indices), None, None),
)


def build_token_layout(microbatch: Microbatch, row_length: int) -> TokenLayout:
    """See `data.packing.BufferShape` for `row_length`."""
    sizes, tokens = microbatch.sizes, jnp.arange(len(microbatch.token_ids))
    ends = jnp.cumsum(sizes)
    window_indices = jnp.sum(tokens[:, None] >= ends, axis=1)
    token_mask = tokens < ends[-1]
    positions = jnp.where(token_mask, tokens - _gather(ends - sizes, window_indices), 0)
    seed_offsets = positions.astype(jnp.uint32) * jnp.uint32(_POSITION_SEED_STRIDE)
    rows = None
    if row_length:
        columns = jnp.arange(row_length)
        token_indices = (ends - sizes)[:, None] + columns
        token_indices = jnp.where(columns < sizes[:, None], token_indices, len(tokens))
        rows = WindowRows(sizes, token_indices, window_indices * row_length + positions)
    return TokenLayout(
        microbatch.token_ids,
        window_indices,
        positions,
        positions >= _gather(microbatch.passage_offsets, window_indices),
        _gather(microbatch.origins, window_indices) + positions,
        _gather(microbatch.dropout_seeds, window_indices) + seed_offsets,
        rows,
    )
