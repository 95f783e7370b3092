import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data.batching import Batcher, BatchLayout
from robustqa_jax.data.episodes import EpisodeConfig, Episodes
from robustqa_jax.data.windows import Windows

_RNG = np.random.default_rng(0)
# Like RobustQA: two domains of mostly full windows, and one of short windows.
SIZES = np.concatenate([_RNG.integers(*r, 200) for r in ((200, 700), (150, 500), (25, 80))]).clip(
    max=384
)
DOMAINS = dict(zip("abc", np.arange(600).reshape(3, -1), strict=True))
WINDOWS = Windows(
    1 + np.arange(SIZES.sum()), np.zeros(SIZES.sum(), np.int8), SIZES, *np.zeros((5, 600), int)
)


def create_batcher(layout, seed=0, inner_steps=5, query=False):
    config = EpisodeConfig(layout.batch_size, layout.task_count, inner_steps, query)
    episodes = Episodes(DOMAINS, config, [seed])
    return Batcher(WINDOWS, episodes, layout), episodes


@given(
    device_count=st.integers(1, 3),
    task_count=st.integers(1, 5),
    chunk_tasks=st.integers(1, 3),
    batch_size=st.integers(1, 7),
    rows=st.integers(1, 8),
)
def test_every_window_is_computed_once_with_its_own_weight_and_seed(
    device_count, task_count, chunk_tasks, batch_size, rows
):
    chunk_tasks = min(chunk_tasks, -(-task_count // device_count))
    layout = BatchLayout(device_count, task_count, chunk_tasks, 3, batch_size, rows, 384)
    batcher, episodes = create_batcher(layout, inner_steps=1, query=True)
    chunks = batcher.build_chunks(1, list(range(device_count)))
    actual = []
    for shape, buffers, counts, task_weights in chunks:
        assert buffers.sizes.max() <= (shape.row_length or shape.token_count)
        for index in zip(*np.nonzero(buffers.sizes), strict=True):
            device, task, slot, microbatch, window = index
            assert microbatch < counts[device, slot]
            start = buffers.sizes[index[:-1]][:window].sum()
            token_ids = buffers.token_ids[index[:-1]][start : start + buffers.sizes[index]]
            weight = task_weights[device, task] * buffers.loss_weights[index]
            assert np.isclose(weight, 1 / (task_count * batch_size))
            actual.append((slot, buffers.dropout_seeds[index], token_ids.tolist()))
    expected = [
        (slot % 3, seed, WINDOWS.tokens[WINDOWS.starts[window] :][: SIZES[window]].tolist())
        for task_index, task in enumerate(episodes[1])
        for slot, batch in task.get_batches_by_slot().items()
        for window, seed in zip(
            batch, episodes.generate_dropout_seeds(1, task_index, slot), strict=True
        )
    ]
    assert len(chunks) == layout.chunk_count and sorted(actual) == sorted(expected)


def test_shapes_do_not_depend_on_the_seed_or_the_inner_steps_and_have_little_padding():
    layout = BatchLayout(1, 8, 1, 8, 16, 16, 384)
    batcher, _ = create_batcher(layout)
    assert batcher.shapes == create_batcher(layout, seed=1, inner_steps=1)[0].shapes
    chunks = [chunk for step in range(10) for chunk in batcher.build_chunks(step, [0])]
    window_tokens = sum(chunk.microbatches.sizes.sum() for chunk in chunks)
    assert window_tokens > 0.9 * sum(5 * chunk.shape.token_count for chunk in chunks)
