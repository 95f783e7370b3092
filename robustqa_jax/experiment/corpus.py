"""The examples of a run, and the window pools that are built from them."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np
from ml_collections import FrozenConfigDict

from robustqa_jax.data import eda
from robustqa_jax.data.dataset import compute_fingerprint, format_summary, load_dataset
from robustqa_jax.data.diagnostics import format_names
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.columns import parse_columns
from robustqa_jax.data.pool import WindowPool
from robustqa_jax.data.splits import exclude_overlapping
from robustqa_jax.data.windows import WindowConfig, Windows, make_training_windows
from robustqa_jax.errors import UserError
from robustqa_jax.experiment.starting_model import StartingModel
from robustqa_jax.storage import cache

_MIN_CACHED_QUESTIONS = 2000  # Smaller pools are tokenized in about a second.

logger = logging.getLogger(__name__)


class DataRequest(NamedTuple):
    """How to read one data path. An empty `path` selects the bundled sample."""

    path: str
    columns: str
    blank_answers: str
    hold_out: float = 0.0
    is_source: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Splits:
    """A dataset, hashed by identity so that it can be part of a memory cache key."""

    role: str  # `target` or `source`.
    name: str
    train: Sequence[Example]
    val: Sequence[Example]
    test: Sequence[Example]

    @functools.cached_property
    def fingerprint(self) -> str:
        return "-".join(map(compute_fingerprint, (self.train, self.val, self.test)))

    def sample_val(self, count_per_domain: int) -> tuple[Example, ...]:
        """Labelled val examples, the same for every seed."""
        return _sample_examples(
            [example for example in self.val if example.labelled], count_per_domain
        )

    def sample_labels(self, count_per_domain: int, seed: int) -> np.ndarray:
        """Indices in `train`: all for 0, or else a sample of the labelled, original examples."""
        if not count_per_domain:
            return np.arange(len(self.train))
        indices = np.flatnonzero(
            [example.labelled and not example.is_copy for example in self.train]
        )
        originals = [self.train[index] for index in indices.tolist()]
        return indices[sample_per_domain(originals, count_per_domain, seed)]


def read_splits(request: DataRequest) -> Splits:
    dataset = load_dataset(
        request.path or str(resources.files("robustqa_jax") / "sample"),
        columns=parse_columns(request.columns),
        hold_out=request.hold_out,
        blank_answers=request.blank_answers,
        for_training=True,
        columns_optional=request.is_source,
    )
    description = (
        request.path
        or "the bundled sample, model-written and model-labelled (set --data to replace it)"
    )
    logger.info("Data: %s\n%s", description, format_summary(dataset))
    role = "source" if request.is_source else "target"
    splits = dataset.train, dataset.val, dataset.test
    return Splits(role, request.path or "sample", *map(tuple, splits))


def exclude_scored_passages(source: Splits, target: Splits, is_cross_validated: bool) -> Splits:
    """`source` without the passages that the target is scored on, or their near-duplicates."""
    scored_examples = [*target.val, *target.test, *(target.train if is_cross_validated else ())]
    train, val = (
        tuple(exclude_overlapping(split, scored_examples)) for split in (source.train, source.val)
    )
    if excluded_count := len(source.train) + len(source.val) - len(train) - len(val):
        logger.info(
            "Excluded %s source questions on scored target passages.", f"{excluded_count:,}"
        )
    return dataclasses.replace(source, train=train, val=val)


def sample_per_domain(examples: Sequence[Example], count: int, seed: int) -> np.ndarray:
    """The sorted indices of `count` examples per domain, or of all for 0. Samples are nested."""
    domains = np.array([example.domain for example in examples])
    order = np.random.default_rng(seed).permutation(len(examples))
    samples = [order[domains[order] == name][: count or None] for name in np.unique(domains)]
    return np.sort(np.concatenate([order[:0], *samples]))


def _sample_examples(examples: Sequence[Example], count_per_domain: int) -> tuple[Example, ...]:
    return tuple(examples[index] for index in sample_per_domain(examples, count_per_domain, 0))


def build_pool(
    splits: Splits,
    count_per_domain: int,
    model: StartingModel,
    window_config: WindowConfig,
    eda_config: FrozenConfigDict | None,
    eda_seed: int,
) -> WindowPool:
    """The windows of the train split, and of its EDA copies if `eda_config` is given."""
    examples = _sample_examples(splits.train, count_per_domain)
    if not any(example.spans or example.unanswerable for example in examples):
        raise UserError(f"The {splits.role} data has no training question with a usable label.")
    original_indices, eda_settings = np.arange(len(examples)), {}
    if eda_config is not None:
        eda_settings = {name: value for name, value in eda_config.items() if name != "stages"}
        eda_settings |= {
            "operations": eda.parse_operations(eda_config.operations),
            "seed": eda_seed,
        }
        original_indices = np.concatenate(
            [original_indices, original_indices.repeat(eda_config.copies)]
        )
        examples += tuple(eda.augment(examples, **eda_settings))
    # The fingerprint covers the EDA copies, which also depend on the installed WordNet.
    key = cache.make_key(compute_fingerprint(examples), model.content_hash, window_config)
    if arrays := cache.load_arrays("windows", key):
        windows = Windows(**arrays)
    else:
        windows = make_training_windows(examples, model.tokenizer, window_config)
        if len(examples) >= _MIN_CACHED_QUESTIONS:
            cache.save_arrays("windows", key, windows.to_dict())
    skipped_indices = np.setdiff1d(
        np.arange(len(examples)), windows.example_indices[windows.trainable]
    )
    if len(skipped_indices):
        logger.info(
            "Training skips %s %s questions with no located label, an empty passage or an answer "
            "that fits no window: %s",
            f"{len(skipped_indices):,}",
            splits.role,
            format_names([examples[index].id for index in skipped_indices]),
        )
    return WindowPool(key, windows, examples, original_indices, eda_config is not None)
