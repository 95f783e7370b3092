"""Splits a training step into chunks of tasks, whose array shapes do not depend on the seed."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robustqa_jax.data import packing
from robustqa_jax.data.episodes import Episodes, TaskWindows
from robustqa_jax.data.packing import NO_WINDOW, BufferShape, PackedWindows, round_up
from robustqa_jax.data.windows import Windows

_SIZE_MULTIPLE = 128  # Of token buffers and attention rows: the tile size of accelerator kernels.
_ROW_TOKEN_COST = 0.1  # The cost of a token of an attention row, relative to one of the buffer.
_SAMPLE_TASK_COUNT = 256
_MAX_SHAPE_COUNT = 6
_MIN_SHAPE_SAVING = 0.005  # The fraction of the cost that an additional shape must save.


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """The axes of a chunk's arrays: [device, task, slot, micro-batch, token or window].

    A slot contains one batch: inner step k uses slot k, and the query uses the last slot.

    Attributes:
        task_count: Per step, on all devices.
        chunk_tasks: Per chunk and device.
        microbatch_rows: The attention rows of a micro-batch. A single row is packed with as many
            windows as fit in `length` tokens. Otherwise each window has its own row.
    """

    device_count: int
    task_count: int
    chunk_tasks: int
    slot_count: int
    batch_size: int
    microbatch_rows: int
    length: int

    @property
    def splits_batches(self) -> bool:
        """A single task is data-parallel: every device computes a part of each batch."""
        return self.task_count == 1

    @property
    def chunk_count(self) -> int:
        return math.ceil(self.task_count / (self.device_count * self.chunk_tasks))

    @property
    def devices_per_task(self) -> int:
        return self.device_count if self.splits_batches else 1

    @property
    def microbatch_count(self) -> int:
        """The maximum per batch and device."""
        return math.ceil(self.batch_size / (self.microbatch_rows * self.devices_per_task))

    @property
    def windows_per_microbatch(self) -> int:
        if self.microbatch_rows == 1:
            return min(self.batch_size, self.length)
        return math.ceil(self.batch_size / (self.microbatch_count * self.devices_per_task))


class ChunkArrays(NamedTuple):
    shape: BufferShape
    microbatches: PackedWindows
    microbatch_counts: np.ndarray  # [device, slot]: the maximum over the device's tasks.
    task_weights: np.ndarray  # [device, task]: 1 / task_count, or 0 for a padding task.


class Batcher:
    """Builds the chunks of any step.

    Attributes:
        shapes: Every buffer shape that a chunk can have, cheapest first.
    """

    def __init__(self, windows: Windows, episodes: Episodes, layout: BatchLayout):
        self._windows, self._episodes, self._layout = windows, episodes, layout
        self.shapes = self._select_shapes()

    def build_chunks(self, step: int, device_indices: Sequence[int]) -> list[ChunkArrays]:
        """Returns the arrays for `device_indices`. Shapes are the same on every host."""
        layout, tasks = self._layout, self._episodes[step]
        indices, loss_weights, seeds = map(
            np.stack,
            zip(*(self._arrange_task(task, step, i) for i, task in enumerate(tasks)), strict=True),
        )
        sizes = packing.get_window_sizes(self._windows, indices)
        # Tasks of similar size share a chunk, since its largest task determines its shape.
        by_size = np.argsort(-sizes.reshape(len(tasks), -1).sum(axis=1), kind="stable")
        chunks = []
        for members in itertools.batched(by_size, layout.device_count * layout.chunk_tasks):
            shape = self._find_shape(sizes[list(members)])
            local_indices, local_weights, local_seeds, task_weights = (
                self._assign_devices(values[list(members)], padding)[device_indices]
                for values, padding in (
                    (indices, NO_WINDOW),
                    (loss_weights, 0),
                    (seeds, 0),
                    (np.full(indices.shape[:2], 1 / len(tasks), np.float32), 0),
                )
            )
            microbatches = packing.fill_buffers(
                self._windows, local_indices, shape.token_count, local_weights, local_seeds
            )
            counts = np.count_nonzero(microbatches.sizes[..., 0], axis=-1).max(axis=1)
            chunks.append(ChunkArrays(shape, microbatches, counts.astype(np.int32), task_weights))
        return chunks

    def _split_batch(self, batch: np.ndarray) -> list[list[int]]:
        """Returns the indices into `batch` of each micro-batch, for all devices of the task."""
        layout, sizes = self._layout, self._windows.sizes[batch].tolist()
        if layout.microbatch_rows == 1:
            return packing.pack_best_fit(sizes, layout.length)
        return packing.pack_round_robin(sizes, layout.microbatch_count * layout.devices_per_task)

    def _arrange_task(self, task: TaskWindows, step: int, task_index: int) -> list[np.ndarray]:
        """Window indices, loss weights and dropout seeds: [device, slot, micro-batch, window]."""
        layout = self._layout
        shape = (
            layout.devices_per_task,
            layout.slot_count,
            layout.microbatch_count,
            layout.windows_per_microbatch,
        )
        indices, loss_weights = np.full(shape, NO_WINDOW), np.zeros(shape, np.float32)
        seeds = np.zeros(shape, np.uint32)
        for slot, batch in task.get_batches_by_slot().items():
            batch_seeds = self._episodes.generate_dropout_seeds(step, task_index, slot)
            loss_weights[:, slot] = 1 / len(batch)
            for bin_index, members in enumerate(self._split_batch(batch)):
                microbatch, device = divmod(bin_index, layout.devices_per_task)
                indices[device, slot, microbatch, : len(members)] = batch[members]
                seeds[device, slot, microbatch, : len(members)] = batch_seeds[members]
        return [indices, loss_weights, seeds]

    def _assign_devices(self, values: np.ndarray, padding: int) -> np.ndarray:
        """Maps [task, device of the task, ...] to [device, task, ...], adding padding tasks."""
        layout = self._layout
        if layout.splits_batches:
            return values.swapaxes(0, 1)
        shape = (layout.device_count, layout.chunk_tasks, *values.shape[2:])
        assigned = np.full(shape, padding, values.dtype)
        assigned.reshape(-1, *shape[2:])[: len(values)] = values[:, 0]
        return assigned

    def _find_shape(self, sizes: np.ndarray) -> BufferShape:
        """Returns the cheapest shape that fits windows of `sizes`, [..., window]."""
        token_count, longest = sizes.sum(axis=-1).max(), sizes.max()
        return next(
            shape
            for shape in self.shapes
            if token_count <= shape.token_count and longest <= (shape.row_length or longest)
        )

    def _select_shapes(self) -> list[BufferShape]:
        layout, window_count = self._layout, self._layout.windows_per_microbatch
        if layout.microbatch_rows == 1:
            return [BufferShape(layout.length, window_count)]
        # Each requirement is the (token count, row length) that a sampled task needs.
        requirements = []
        for task in self._episodes.sample_tasks(_SAMPLE_TASK_COUNT, min(layout.slot_count, 5)):
            batches = [self._windows.sizes[b] for b in task.get_batches_by_slot().values()]
            bin_count = layout.microbatch_count * layout.devices_per_task
            token_count = max(np.sort(sizes)[::-bin_count].sum() for sizes in batches)
            requirements.append((token_count, max(map(np.max, batches))))
        longest = int(self._windows.sizes.max())
        limit = np.array([window_count * longest, longest])
        selected = select_buffer_sizes(np.array(requirements), limit, window_count)
        return [BufferShape(tokens, window_count, length) for tokens, length in selected.tolist()]


def select_buffer_sizes(requirements: np.ndarray, limit: np.ndarray, row_count: int) -> np.ndarray:
    """Greedily selects the few (token count, row length) pairs that minimize padding.

    Args:
        requirements: [sample, 2]: the pairs that sampled tasks need.
        limit: The pair that fits any task. It is always selected.

    Returns:
        [size, 2], cheapest first.
    """
    candidates = np.unique(round_up(np.vstack([requirements, limit]), _SIZE_MULTIPLE), axis=0)
    costs = candidates @ [1, _ROW_TOKEN_COST * row_count]
    fits = (requirements <= candidates[:, None]).all(axis=-1)
    sample_costs = np.where(fits, costs[:, None], np.inf)  # [candidate, sample]
    selected = [int(costs.argmax())]
    while len(selected) < _MAX_SHAPE_COUNT:
        current = sample_costs[selected].min(axis=0)
        totals = np.minimum(sample_costs, current).sum(axis=1)
        if totals.min() > (1 - _MIN_SHAPE_SAVING) * current.sum():
            break
        selected.append(int(totals.argmin()))
    return candidates[sorted(selected, key=lambda index: costs[index])]
