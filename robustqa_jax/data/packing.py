"""Packs windows end to end into fixed-size token buffers."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robustqa_jax.data.windows import Windows

NO_WINDOW = -1  # Pads an array of window indices.


class BufferShape(NamedTuple):
    """The static shape of a micro-batch. Each distinct shape is compiled separately.

    Attributes:
        token_count, window_count: The buffer's capacity.
        row_length: Attention gathers each window into a row of this length. With 0, the buffer
            itself is the only row, and a mask separates its windows.
    """

    token_count: int
    window_count: int
    row_length: int = 0


class PackedWindows(NamedTuple):
    """Token buffers with any leading axes. Unused entries are 0."""

    token_ids: np.ndarray  # [..., token]
    targets: np.ndarray  # [..., token]
    sizes: np.ndarray  # [..., window], like all fields below.
    origins: np.ndarray  # The index of the window's first token in `Windows.tokens`.
    passage_offsets: np.ndarray
    loss_weights: np.ndarray
    dropout_seeds: np.ndarray


def round_up[T: (int, np.ndarray)](number: T, multiple: int) -> T:
    return -(-number // multiple) * multiple


def pack_best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing bin packing: the indices of `sizes` in each bin, fullest bin first."""
    bins: list[list[int]] = []
    free_space: list[tuple[int, int]] = []  # (free tokens, bin index), sorted.
    for item in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        best_fit_index = bisect.bisect_left(free_space, (sizes[item], 0))
        if best_fit_index == len(free_space):
            free_token_count, bin_index = capacity, len(bins)
            bins.append([])
        else:
            free_token_count, bin_index = free_space.pop(best_fit_index)
        bins[bin_index].append(item)
        bisect.insort(free_space, (free_token_count - sizes[item], bin_index))
    return [bins[bin_index] for _, bin_index in free_space]


def pack_round_robin(sizes: Sequence[int], bin_count: int) -> list[list[int]]:
    """Distributes the indices of `sizes`, largest first, over at most `bin_count` bins.

    Bin lengths differ by at most 1, and their total sizes by at most the largest size.
    """
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    return [order[first::bin_count] for first in range(min(bin_count, len(order)))]


def get_window_sizes(windows: Windows, indices: np.ndarray) -> np.ndarray:
    return np.where(indices == NO_WINDOW, 0, windows.sizes[indices])


def locate_tokens(
    windows: Windows, indices: np.ndarray, token_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each packed token's index in `windows.tokens` and in the flattened buffers.

    Args:
        indices: [..., window]: the windows of each buffer, padded with `NO_WINDOW`.
        token_count: The capacity of a buffer.
    """
    window_sizes = get_window_sizes(windows, indices).reshape(-1, indices.shape[-1])
    starts = (
        window_sizes.cumsum(axis=1)
        - window_sizes
        + token_count * np.arange(len(window_sizes))[:, None]
    )
    sizes = window_sizes.ravel()
    positions = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    return windows.starts[indices].repeat(sizes) + positions, starts.repeat(sizes) + positions


def fill_buffers(
    windows: Windows,
    indices: np.ndarray,
    token_count: int,
    loss_weights: np.ndarray | float = 0.0,
    dropout_seeds: np.ndarray | int = 0,
) -> PackedWindows:
    """Copies windows into buffers; see `locate_tokens`. The other arrays align with `indices`."""
    sources, destinations = locate_tokens(windows, indices, token_count)

    def copy_tokens(values: np.ndarray, dtype: type) -> np.ndarray:
        buffers: np.ndarray = np.zeros((*indices.shape[:-1], token_count), dtype)
        buffers.reshape(-1)[destinations] = values[sources]
        return buffers

    def mask_padding(values: np.ndarray | float, dtype: type) -> np.ndarray:
        return np.where(indices == NO_WINDOW, 0, values).astype(dtype)

    return PackedWindows(
        copy_tokens(windows.tokens, np.int32),
        copy_tokens(windows.targets, np.int8),
        mask_padding(windows.sizes[indices], np.int32),
        mask_padding(windows.starts[indices], np.int32),
        mask_padding(windows.passage_offset[indices], np.int32),
        mask_padding(loss_weights, np.float32),
        mask_padding(dropout_seeds, np.uint32),
    )
