"""Window w belongs to source w // 1000, so a batch shows exactly where it comes from."""

import numpy as np
import pytest

from robustqa_jax.data.episodes import EpisodeConfig, Episodes
from robustqa_jax.errors import UserError

DOMAINS = {"a": np.arange(60), "b": 1000 + np.arange(120), "c": 2000 + np.arange(420)}


def create_episodes(seed=0, replay=None, **config):
    return Episodes(
        DOMAINS, EpisodeConfig(**{"batch_size": 18, "inner_steps": 5} | config), [seed], replay
    )


def collect_tasks(episodes, steps):
    return [task for step in range(steps) for task in episodes[step]]


def count_by_source(batch):
    return np.bincount(batch // 1000, minlength=3).tolist()


def test_the_even_split_mixes_all_sources_and_a_round_shares_its_query():
    tasks = collect_tasks(create_episodes(split="even", query=True, round_tasks=21), 43)
    assert all(
        count_by_source(b) == [6, 6, 6] for task in tasks for b in (*task.support, task.query)
    )
    changes = [i for i in range(1, 43) if tasks[i].query.tolist() != tasks[i - 1].query.tolist()]
    assert changes == [21, 42]
    assert not set(tasks[0].query) & set(np.concatenate(tasks[0].support))


@pytest.mark.parametrize("held_out", [0, 1, 2])
def test_the_separated_split_takes_only_queries_from_the_held_out_source(held_out):
    for task in collect_tasks(
        create_episodes(split="separated", held_out="abc"[held_out], query=True), 9
    ):
        assert count_by_source(task.query) == [18 * (source == held_out) for source in range(3)]
        for batch in task.support:
            assert count_by_source(batch) == [9 * (source != held_out) for source in range(3)]


def test_the_split_by_task_rotates():
    for index, task in enumerate(collect_tasks(create_episodes(split="by_task", query=True), 7)):
        assert set(np.concatenate([*task.support, task.query]) // 1000) == {index % 3}


def test_a_batch_that_does_not_divide_is_even_over_time():
    tasks = collect_tasks(create_episodes(split="even", batch_size=16), 3)
    assert [count_by_source(task.support[0]) for task in tasks] == [[6, 5, 5], [5, 6, 5], [5, 5, 6]]


@pytest.mark.parametrize(
    ("repeated", "batches", "steps"), [(True, 1, 600 / 18), (False, 5, 600 / 90)]
)
def test_a_repeated_feed_has_one_distinct_batch(repeated, batches, steps):
    episodes = create_episodes(split="even", repeated=repeated)
    support = episodes[0][0].support
    assert (len(support), len({tuple(batch) for batch in support})) == (5, batches)
    assert episodes.steps_per_epoch == steps


@pytest.mark.parametrize(
    ("sampling", "fractions"),
    [
        ("uniform", [1 / 3] * 3),
        ("size", [0.1, 0.2, 0.7]),
        ("0.6:0.3:0.1", [0.6, 0.3, 0.1]),
        ("c=3:a=1:b=0", [0.25, 0, 0.75]),
    ],
)
def test_a_task_is_one_domain_drawn_by_its_weight(sampling, fractions):
    drawn = [
        set(np.concatenate(t.support) // 1000)
        for t in create_episodes(tasks=3000, sampling=sampling)[0]
    ]
    assert [drawn.count({source}) / 3000 for source in range(3)] == pytest.approx(
        fractions, abs=0.03
    )


@pytest.mark.parametrize("sampling", ["often", "1:2", "1:1:1:1", "a=1:b=1:x=1", "0:0:0", "1:nan:1"])
def test_invalid_weights_name_the_domains(sampling):
    with pytest.raises(UserError, match="a=1:b=1:c=1"):
        create_episodes(sampling=sampling)


def test_replay_takes_its_fraction_of_support_batches():
    (task,) = Episodes(
        DOMAINS, EpisodeConfig(16, query=True, replay=0.5), [0], 3000 + np.arange(50)
    )[0]
    assert (task.support[0] >= 3000).sum() == 8 and (task.query < 3000).all()


def test_a_domain_is_read_in_complete_epochs_in_an_order_that_only_the_seed_determines():
    def read_order(**config):
        seen = np.concatenate(
            [b for task in collect_tasks(create_episodes(**config), 60) for b in task.support]
        )
        return seen[seen < 1000][:120].tolist()

    first = read_order(tasks=2, inner_steps=1)
    assert sorted(first[:60]) == sorted(first[60:]) == list(range(60)) != first[:60] != first[60:]
    assert first == read_order(tasks=8, inner_steps=3) != read_order(tasks=8, inner_steps=3, seed=1)


def test_a_step_does_not_depend_on_previously_requested_steps():
    np.testing.assert_equal(
        collect_tasks(create_episodes(tasks=4, query=True), 30)[-4:],
        create_episodes(tasks=4, query=True)[29],
    )
