"""Binds a stage's data and a model to the compiled meta-step."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from robustqa_jax.data.batching import Batcher, BatchLayout
from robustqa_jax.data.episodes import Episodes
from robustqa_jax.data.packing import BufferShape, round_up
from robustqa_jax.data.windows import Windows
from robustqa_jax.meta import step as meta_step
from robustqa_jax.meta.learners import Hyperparameters, LearnerConfig
from robustqa_jax.meta.step import Chunk, Metrics, State, StepConfig
from robustqa_jax.model.architecture import Architecture
from robustqa_jax.model.compute import compile_programs
from robustqa_jax.model.encoder import ComputeConfig, Weights, cast_for_inference, is_frozen
from robustqa_jax.model.objective import Constants, SpanObjective
from robustqa_jax.runtime import sharding
from robustqa_jax.training import partition

_WORDS = "embeddings.words.embedding"


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    """The settings that determine the compiled step.

    Attributes:
        compute: Includes the dropout rates.
        length: The maximum window length in tokens.
        chunk_tasks: The tasks per `vmap` on each device. 0 means 1, which has the least padding.
        microbatch_rows: See `BatchLayout`. 0 selects a value for the device.
        max_inner_steps: The largest inner-step count among the runs that share compiled code.
        prune_vocabulary: Trains only the word embeddings that occur in the windows.
    """

    architecture: Architecture
    compute: ComputeConfig
    learner: LearnerConfig
    length: int
    frozen_layers: int = 0
    robustness: float = 0.0
    chunk_tasks: int = 0
    microbatch_rows: int = 0
    max_inner_steps: int = 0
    prune_vocabulary: bool = True


class TrainingData(NamedTuple):
    """Per-token arrays are aligned with `windows.tokens`."""

    windows: Windows
    episodes: Episodes
    frozen_states: jax.Array | None = None  # The output of the frozen layers, if cached.
    soft_labels: np.ndarray | None = None  # May cover only a prefix of the tokens.


class StepInputs(NamedTuple):
    chunks: list[Chunk]
    shapes: list[BufferShape]  # Of each chunk.
    window_count: int  # The windows that a gradient is computed on, on all devices.


class Trainer:
    """Creates the training state, prepares the inputs of each step and runs it.

    Args:
        mesh: By default all devices. A mesh of compile-only devices supports `trace_programs`.
    """

    def __init__(
        self, config: TrainerConfig, data: TrainingData, weights: Weights, mesh: Mesh | None = None
    ):
        self.config, self.data, self._weights = config, data, weights
        self._mesh = mesh or sharding.get_global_mesh()
        self._params = {n: w for n, w in weights.items() if not is_frozen(n, config.frozen_layers)}
        self._words, word_rows = self._select_trained_words(), None
        if self._words is not None:
            self._params[_WORDS] = weights[_WORDS][self._words]
            word_rows = np.zeros(config.architecture.vocab_size, np.int32)
            word_rows[self._words] = np.arange(len(self._words))
        frozen = {name: weight for name, weight in weights.items() if name not in self._params}
        frozen = cast_for_inference(frozen, config.compute)
        constants = Constants(frozen, data.frozen_states, word_rows, data.soft_labels)
        self._constants = sharding.replicate(constants, sharding.get_global_mesh())
        self.layout = self._select_layout()
        self.batcher = Batcher(data.windows, data.episodes, self.layout)
        self._programs: list[jax.stages.Compiled] = []

    def _select_trained_words(self) -> np.ndarray | None:
        """The sorted embedding rows to train, or None for all. Checkpoints store these rows."""
        if _WORDS not in self._params or not self.config.prune_vocabulary:
            return None
        is_used = np.zeros(self.config.architecture.vocab_size, bool)
        is_used[self.data.windows.tokens] = True
        return np.sort(np.argsort(~is_used, kind="stable")[: round_up(int(is_used.sum()), 1024)])

    def _select_layout(self) -> BatchLayout:
        config, episodes = self.config, self.data.episodes.config
        chunk_tasks = min(config.chunk_tasks or 1, math.ceil(episodes.tasks / self._mesh.size))
        trained_layers = config.architecture.layer_count - config.frozen_layers
        microbatch_rows = config.microbatch_rows or partition.select_microbatch_rows(
            config.compute.platform,
            partition.estimate_row_bytes(
                config.architecture, config.compute, trained_layers, config.length
            ),
            sum(weight.size for weight in self._params.values()),
            chunk_tasks,
            episodes.batch_size,
        )
        # Spare slots let runs with other inner-step counts reuse the compiled step.
        slot_count = round_up(max(episodes.inner_steps, config.max_inner_steps) + 1, 8)
        return BatchLayout(
            self._mesh.size,
            episodes.tasks,
            chunk_tasks,
            1 if config.learner.learner == "multitask" else slot_count,
            episodes.batch_size,
            microbatch_rows,
            config.length,
        )

    def create_state(self) -> State:
        params = sharding.replicate(self._params, sharding.get_global_mesh())
        state = meta_step.create_state(params, self.config.learner)
        return sharding.replicate(state, sharding.get_global_mesh())

    def merge_weights(self, params: Weights) -> Weights:
        """Returns the complete model: the trained `params` and the frozen weights."""
        merged = self._weights | params
        if self._words is not None:
            merged[_WORDS] = self._weights[_WORDS].at[self._words].set(params[_WORDS])
        return sharding.replicate(merged, self._mesh)

    def prepare_inputs(self, step: int) -> StepInputs:
        arrays = self.batcher.build_chunks(step, sharding.get_local_device_indices(self._mesh))
        chunks = [Chunk(a.microbatches, a.microbatch_counts, a.task_weights) for a in arrays]
        tasks = self.data.episodes[step]
        batches = [batch for task in tasks for batch in task.support]
        if self.config.learner.learner == "fomaml":
            batches += [task.query for task in tasks if task.query is not None]
        shapes = [chunk.shape for chunk in arrays]
        return StepInputs(sharding.distribute(chunks, self._mesh), shapes, sum(map(len, batches)))

    def _create_step_config(self, row_length: int = 0) -> StepConfig:
        config, layout = self.config, self.layout
        # Under vmap, a switch between token counts would compute every branch.
        switches = config.compute.platform == "cpu" and layout.chunk_tasks == 1 and not row_length
        objective = SpanObjective(
            config.architecture,
            config.compute,
            config.frozen_layers,
            row_length,
            partition.select_token_counts(config.architecture, config.length) if switches else (),
            config.robustness,
        )
        return StepConfig(
            config.learner, objective, self._mesh, layout.slot_count, layout.splits_batches
        )

    def trace_programs(
        self, state: State, chunk: Chunk, hyperparameters: Hyperparameters
    ) -> Iterator[jax.stages.Traced]:
        """Yields a program for each of `batcher.shapes`.

        If a step has several chunks, `create_total` and `apply_total` follow. Only the shapes and
        dtypes of the arguments are read, and `chunk` may have any buffer shape.
        """
        replicate = functools.partial(
            create_abstract_arrays, NamedSharding(self._mesh, PartitionSpec())
        )
        distribute = functools.partial(
            create_abstract_arrays, NamedSharding(self._mesh, PartitionSpec(sharding.AXIS))
        )
        state, constants, values = replicate(
            (state, self._constants, _convert_to_arrays(hyperparameters))
        )
        create_total = meta_step.create_total.trace(state, config=self._create_step_config())
        total = distribute(create_total.out_info)
        for shape in self.batcher.shapes:
            config = self._create_step_config(shape.row_length)
            resized = distribute(_resize_buffers(chunk, shape.token_count))
            if self.layout.chunk_count == 1:
                yield meta_step.apply_chunk.trace(state, constants, values, resized, config=config)
            else:
                yield meta_step.accumulate_chunk.trace(
                    state, constants, values, resized, total, config=config
                )
        if self.layout.chunk_count > 1:
            yield create_total
            yield meta_step.apply_total.trace(
                state, values, total, config=self._create_step_config()
            )

    def compile_step(
        self, state: State, inputs: StepInputs, hyperparameters: Hyperparameters
    ) -> None:
        """Compiles every program that `run_step` needs, so that no step's time includes it."""
        programs = self.trace_programs(state, inputs.chunks[0], hyperparameters)
        self._programs = compile_programs(programs, self.config.compute.platform)

    def run_step(
        self, state: State, inputs: StepInputs, hyperparameters: Hyperparameters
    ) -> tuple[State, Metrics]:
        """Dispatches one step asynchronously. `state` is donated."""
        values = sharding.replicate(_convert_to_arrays(hyperparameters), self._mesh)
        programs = [self._programs[self.batcher.shapes.index(shape)] for shape in inputs.shapes]
        if self.layout.chunk_count == 1:
            return programs[0](state, self._constants, values, inputs.chunks[0])
        create_total, apply_total = self._programs[-2:]
        total = create_total(state)
        for accumulate_chunk, chunk in zip(programs, inputs.chunks, strict=True):
            total = accumulate_chunk(state, self._constants, values, chunk, total)
        return apply_total(state, values, total)


def _convert_to_arrays(hyperparameters: Hyperparameters) -> Hyperparameters:
    values = Hyperparameters(*map(np.float32, hyperparameters))
    return values._replace(inner_steps=np.int32(hyperparameters.inner_steps))


def create_abstract_arrays(placement: NamedSharding, tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), tree)


def _resize_buffers(chunk: Chunk, token_count: int) -> Chunk:
    """Returns an abstract chunk whose buffers have a capacity of `token_count`."""
    microbatches = chunk.microbatches
    shape = (*microbatches.token_ids.shape[:-1], token_count)
    resized = microbatches._replace(
        token_ids=jax.ShapeDtypeStruct(shape, microbatches.token_ids.dtype),
        targets=jax.ShapeDtypeStruct(shape, microbatches.targets.dtype),
    )
    return chunk._replace(microbatches=resized)
