"""Samples the windows of each task and step, as a pure function of the seed and the step."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from robustqa_jax.errors import UserError

QUERY_SLOT = -1


@dataclasses.dataclass(frozen=True)
class EpisodeConfig:
    """How tasks are sampled from domains.

    Attributes:
        split: `domains` draws a domain per task by `sampling`. `even` mixes all domains in every
            batch, `separated` takes queries from `held_out` and support from the others, and
            `by_task` takes the domains in rotation.
        repeated: Every inner step of a task gets the same batch.
        round_tasks: Under `even` and `separated`, the number of consecutive tasks that share a
            query batch.
        replay: The fraction of each support batch that comes from the replay windows.
    """

    batch_size: int
    tasks: int = 1
    inner_steps: int = 1
    query: bool = False
    split: str = "domains"
    sampling: str = "uniform"
    held_out: str = ""
    repeated: bool = False
    round_tasks: int = 1
    replay: float = 0.0

    @property
    def distinct_batch_count(self) -> int:
        """The number of distinct support batches of a task."""
        return 1 if self.repeated else self.inner_steps

    @property
    def windows_per_step(self) -> int:
        return self.tasks * self.distinct_batch_count * self.batch_size

    @property
    def query_windows_per_step(self) -> int:
        return self.tasks * self.batch_size if self.query else 0


class TaskWindows(NamedTuple):
    """The window indices of a task's batches."""

    support: list[np.ndarray]  # One batch per inner step.
    query: np.ndarray | None

    def get_batches_by_slot(self) -> dict[int, np.ndarray]:
        query = {} if self.query is None else {QUERY_SLOT: self.query}
        return dict(enumerate(self.support)) | query


def parse_domain_probabilities(sampling: str, sizes: Mapping[str, int]) -> np.ndarray:
    """Parses `uniform`, `size`, `0.6:0.3:0.1` (domains in alphabetical order) or `a=2:b=1`."""
    if sampling in ("uniform", "size"):
        weights = [1.0 if sampling == "uniform" else size for size in sizes.values()]
    else:
        parts = [part.rpartition("=") for part in sampling.replace(",", ":").split(":")]
        names = [
            name.strip() or default for (name, _, _), default in zip(parts, sizes, strict=False)
        ]
        try:
            by_name = dict(zip(names, (float(weight) for _, _, weight in parts), strict=True))
            weights = [by_name[name] for name in sizes]
        except (ValueError, KeyError):
            weights = []
        if not weights or min(weights) < 0 or not 0 < sum(weights) < np.inf:
            example = ":".join(f"{name}=1" for name in sizes)
            raise UserError(
                f"meta.sampling is {sampling!r}; expected uniform, size, or a weight for each "
                f"domain, such as {example}."
            )
    return np.array(weights) / sum(weights)


class Episodes:
    """Reads each domain as an infinite stream that is reshuffled for every epoch.

    A task continues at the stream position of the previous task, so runs with one seed see each
    domain in the same order, for any number of tasks or inner steps.
    """

    def __init__(
        self,
        domains: Mapping[str, np.ndarray],
        config: EpisodeConfig,
        seed: Sequence[int],
        replay: np.ndarray | None = None,
    ):
        self.config, self._seed, self._domains = config, tuple(seed), domains
        self._names = sorted(domains)
        self._pools = [domains[name] for name in self._names]
        self._pools.append(np.zeros(0, int) if replay is None else replay)
        self._sizes = np.array([len(pool) for pool in self._pools])
        sizes = {name: len(domains[name]) for name in self._names}
        self._probabilities = parse_domain_probabilities(config.sampling, sizes)
        self._support_streams = self._query_streams = np.arange(len(self._names))
        if config.split == "separated":
            if config.held_out not in self._names or len(self._names) < 2:
                raise UserError(
                    "meta.split=separated needs two or more domains, and meta.held_out to name "
                    f"one of them: {', '.join(self._names)}. It is {config.held_out!r}."
                )
            self._query_streams = np.array([self._names.index(config.held_out)])
            self._support_streams = np.delete(self._support_streams, self._query_streams)
        self._round_tasks = config.round_tasks if config.split in ("even", "separated") else 1
        self._get_permutation = functools.lru_cache(2 * len(self._pools))(self._shuffle_stream)
        self._plan_tasks(0)

    @property
    def steps_per_epoch(self) -> float:
        """Replayed windows replace others in a batch, so they do not lengthen an epoch."""
        return float(self._sizes[self._support_streams].sum() / self.config.windows_per_step)

    def __getitem__(self, step: int) -> list[TaskWindows]:
        end = (step + 1) * self.config.tasks
        if end > len(self._support_counts):
            self._plan_tasks(2 * end)
        return [self._read_task(index) for index in range(end - self.config.tasks, end)]

    def sample_tasks(self, task_count: int, inner_steps: int) -> list[TaskWindows]:
        """Returns tasks from the same distribution that do not depend on this instance's seed."""
        config = dataclasses.replace(self.config, tasks=task_count, inner_steps=inner_steps)
        return Episodes(self._domains, config, [0], self._pools[-1])[0]

    def generate_dropout_seeds(self, step: int, task_index: int, slot: int) -> np.ndarray:
        """Returns one seed for each window of the batch in `slot`."""
        generator = np.random.default_rng([*self._seed, 2, step, task_index, slot - QUERY_SLOT])
        return generator.integers(2**32, size=self.config.batch_size)

    def _plan_tasks(self, task_count: int) -> None:
        """Counts the windows per task and stream. Additional tasks do not change earlier ones."""
        config, tasks = self.config, np.arange(task_count)
        replay_count = min(round(config.replay * config.batch_size), config.batch_size - 1)
        support_count = config.batch_size - replay_count
        one_hot = np.eye(len(self._pools), dtype=int)

        def split_evenly(streams: np.ndarray, total: int, offsets: np.ndarray) -> np.ndarray:
            quotient, remainder = divmod(total, len(streams))
            has_extra = (np.arange(len(streams)) - offsets[:, None]) % len(streams) < remainder
            return (quotient + has_extra) @ one_hot[streams]

        if config.split in ("domains", "by_task"):
            draws = np.random.default_rng([*self._seed, 0]).random(task_count)
            drawn = np.cumsum(self._probabilities)[:-1].searchsorted(draws, "right")
            selected = one_hot[drawn if config.split == "domains" else tasks % len(self._names)]
            support, query = selected * support_count, selected * config.batch_size
        else:
            support = split_evenly(self._support_streams, support_count, tasks)
            query = split_evenly(self._query_streams, config.batch_size, tasks // self._round_tasks)
        self._support_counts = np.minimum(support + one_hot[-1] * replay_count, self._sizes)
        self._query_counts = np.minimum(query, self._sizes) * config.query
        starts_round = (tasks % self._round_tasks == 0)[:, None]
        support_totals = self._support_counts * config.distinct_batch_count
        consumed = self._query_counts * starts_round + support_totals
        self._support_starts = np.cumsum(consumed, axis=0) - support_totals

    def _read_task(self, index: int) -> TaskWindows:
        counts, query = self._support_counts[index], None
        support = [
            self._read_batch(self._support_starts[index] + counts * batch, counts)
            for batch in range(self.config.distinct_batch_count)
        ]
        if self.config.query:
            round_start = index - index % self._round_tasks
            counts = self._query_counts[round_start]
            query = self._read_batch(self._support_starts[round_start] - counts, counts)
        repeats = self.config.inner_steps if self.config.repeated else 1
        return TaskWindows(support * repeats, query)

    def _read_batch(self, positions: np.ndarray, counts: np.ndarray) -> np.ndarray:
        parts = []
        for stream in np.flatnonzero(counts):
            epoch, offset = divmod(int(positions[stream]), self._sizes[stream])
            parts.append(self._get_permutation(stream, epoch)[offset : offset + counts[stream]])
            if missing := counts[stream] - len(parts[-1]):
                parts.append(self._get_permutation(stream, epoch + 1)[:missing])
        return np.concatenate(parts)

    def _shuffle_stream(self, stream: int, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([*self._seed, 1, stream, epoch])
        return generator.permutation(self._pools[stream])
