"""Runs the model over windows, in token buffers of a few fixed shapes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from robustqa_jax.data import packing
from robustqa_jax.data.packing import BufferShape, PackedWindows, round_up
from robustqa_jax.data.windows import Windows
from robustqa_jax.errors import DivergenceError
from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.attention import KERNEL_BLOCK
from robustqa_jax.model.compute import COMPILER_OPTIONS
from robustqa_jax.model.encoder import ComputeConfig, Weights, cast_for_inference
from robustqa_jax.model.objective import Constants, SpanObjective
from robustqa_jax.runtime import sharding
from robustqa_jax.runtime.progress import Progress

_ACCELERATOR_ROWS = 32  # An accelerator's buffer fits this many windows of the maximum length.

# A buffer shape, and for each device the indices of its windows.
type Call = tuple[BufferShape, tuple[list[int], ...]]


@functools.cache
def create_forward_function(objective: SpanObjective, method: Callable, mesh: Mesh) -> Callable:
    """Returns a jitted `method` of `SpanObjective` that takes one buffer per device."""

    def run_on_device(constants: Constants, buffers: PackedWindows) -> jax.Array:
        output = method(objective, constants, jax.tree.map(lambda leaf: leaf[0], buffers))
        return jax.lax.all_gather(output, sharding.AXIS, tiled=True)

    specs = PartitionSpec(), PartitionSpec(sharding.AXIS)
    sharded = jax.shard_map(
        run_on_device, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False
    )
    return jax.jit(sharded, compiler_options=COMPILER_OPTIONS.get(objective.compute.platform))


def plan_calls(sizes: list[int], length: int, platform: str, device_count: int) -> Iterator[Call]:
    """Assigns windows of the given sizes to calls and devices."""
    if platform == "cpu" or sum(sizes) <= length:
        rows = packing.pack_best_fit(sizes, length)
        # Each token count is compiled separately, so only 1 row or many rows use finer multiples.
        multiple = 32 if platform == "cpu" and not 1 < len(rows) < 200 else 128
        for members in itertools.batched(rows, device_count):
            token_count = min(round_up(sum(sizes[i] for i in members[0]), multiple), length)
            yield BufferShape(token_count, token_count), members
        return
    row_length = round_up(max(sizes), KERNEL_BLOCK)
    token_count = _ACCELERATOR_ROWS * length
    # Round-robin packing leaves each buffer within one window of the mean.
    buffer_count = math.ceil(sum(sizes) / (token_count - max(sizes)))
    window_count = 2 ** math.ceil(math.log2(token_count * len(sizes) / sum(sizes)))
    buffers = packing.pack_round_robin(sizes, round_up(buffer_count, device_count))
    for members in itertools.batched(buffers, device_count):
        yield BufferShape(token_count, window_count, row_length), members


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """Runs a model without dropout over windows, on all devices.

    Attributes:
        length: The maximum window length in tokens.
    """

    architecture: Architecture
    compute: ComputeConfig
    length: int
    frozen_layers: int = 0

    def compute_logits(
        self,
        weights: Weights,
        windows: Windows,
        *,
        states: jax.Array | None = None,
        indices: np.ndarray | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """Returns the start and end logits, [tokens, 2], aligned with `windows.tokens`.

        Args:
            states: The result of `compute_frozen_states` for `windows`, to skip the frozen layers.
            indices: The windows to compute, or None for all. The others' logits are 0.
        """
        constants = Constants(cast_for_inference(weights, self.compute), states)
        return self._run_windows(
            SpanObjective.compute_logits, 2, constants, windows, indices, progress
        )

    def compute_frozen_states(
        self, weights: Weights, windows: Windows, *, progress: Progress | None = None
    ) -> np.ndarray:
        """Returns the frozen layers' output, [tokens, hidden_size]."""
        constants = Constants(cast_for_inference(weights, self.compute))
        method, feature_count = SpanObjective.compute_frozen_states, self.architecture.hidden_size
        return self._run_windows(method, feature_count, constants, windows, None, progress)

    def _run_windows(
        self,
        method: Callable,
        feature_count: int,
        constants: Constants,
        windows: Windows,
        indices: np.ndarray | None,
        progress: Progress | None,
    ) -> np.ndarray:
        result = np.zeros((len(windows.tokens), feature_count), np.float32)
        indices = np.arange(len(windows)) if indices is None else indices
        questions_per_window = len(np.unique(windows.example_indices[indices])) / max(
            len(indices), 1
        )
        calls = self._dispatch_calls(method, constants, windows, indices)
        # The next call is dispatched before a result is read, so that the device never waits.
        for (call_indices, output), _ in itertools.pairwise(itertools.chain(calls, [None])):  # type: ignore[misc]
            token_count = len(output) // len(call_indices)
            destinations, sources = packing.locate_tokens(windows, call_indices, token_count)
            result[destinations] = np.asarray(output)[sources]
            if progress:
                progress.advance(np.sum(call_indices != packing.NO_WINDOW) * questions_per_window)
        if not np.isfinite(result.sum()):
            raise DivergenceError("The model's outputs are not finite: it diverged, or is corrupt.")
        return result

    def _dispatch_calls(
        self, method: Callable, constants: Constants, windows: Windows, indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, jax.Array]]:
        """Yields the window indices, [device, window], and the output of each call."""
        mesh = sharding.get_global_mesh()
        local_devices = sharding.get_local_device_indices(mesh)
        sizes = windows.sizes[indices].tolist()
        for shape, members in plan_calls(sizes, self.length, self.compute.platform, mesh.size):
            call_indices = np.full((mesh.size, shape.window_count), packing.NO_WINDOW)
            for device, items in enumerate(members):
                call_indices[device, : len(items)] = indices[items]
            buffers = packing.fill_buffers(windows, call_indices[local_devices], shape.token_count)
            objective = SpanObjective(
                self.architecture, self.compute, self.frozen_layers, shape.row_length
            )
            forward = create_forward_function(objective, method, mesh)
            yield call_indices, forward(constants, sharding.distribute(buffers, mesh))
