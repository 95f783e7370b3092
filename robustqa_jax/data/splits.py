"""Held-out splits, folds and filters that never separate near-duplicate passages."""

import collections
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence

from robustqa_jax.data.diagnostics import format_names
from robustqa_jax.data.example import Example
from robustqa_jax.errors import UserError

logger = logging.getLogger(__name__)

type DomainCounts = collections.Counter[str]


def split_holdout(
    examples: Sequence[Example], fraction: float
) -> tuple[list[Example], list[Example]]:
    """Returns (train, val). `val` is empty if no passage group can be held out.

    EDA copies of held-out passages are in neither split. EDA edits everything except the answer,
    so a model can locate a copy's answer by the edits alone.
    """
    pairs = list(zip(examples, _group_passages(examples), strict=True))
    scorable_pairs = [
        (example, key) for example, key in pairs if example.labelled and not example.is_copy
    ]
    held_out = _select_held_out_groups(_count_questions_by_group(scorable_pairs, seed=0), fraction)
    train = [example for example, key in pairs if key not in held_out]
    return train, [example for example, key in pairs if key in held_out and not example.is_copy]


def assign_folds(examples: Sequence[Example], fold_count: int, seed: int) -> list[int]:
    """Returns each example's fold. A passage group stays in one fold, and no fold is empty."""
    keys = _group_passages(examples)
    groups = _count_questions_by_group(zip(examples, keys, strict=True), seed)
    if not 2 <= fold_count <= len(groups):
        raise UserError(
            f"Can't make {fold_count} folds from {len(groups)} passages: adapt.folds must be from "
            "2 to the passage count, in which near-duplicate or overlapping passages count once."
        )
    domain_counts: list[DomainCounts] = [collections.Counter() for _ in range(fold_count)]
    fold_sizes = [0] * fold_count
    fold_by_group = {}
    # Largest group first, each to the fold with the fewest questions of its domains, then in total.
    for key, counts in sorted(groups.items(), key=lambda item: -item[1].total()):
        _, _, fold = min(
            (sum(domain_counts[fold][domain] for domain in counts), fold_sizes[fold], fold)
            for fold in range(fold_count)
        )
        fold_by_group[key] = fold
        domain_counts[fold].update(counts)
        fold_sizes[fold] += counts.total()
    return [fold_by_group[key] for key in keys]


def exclude_overlapping(examples: Iterable[Example], reference: Iterable[Example]) -> list[Example]:
    """Returns the examples whose passage has no near-duplicate in `reference`."""
    examples = list(examples)
    keys = _group_passages([*examples, *reference])
    reference_keys = set(keys[len(examples) :])
    return [
        example for example, key in zip(examples, keys, strict=False) if key not in reference_keys
    ]


def count_shared_passages(first: Sequence[Example], second: Sequence[Example]) -> int:
    """Counts the groups of near-duplicate passages that occur in both arguments."""
    keys = _group_passages([*first, *second])
    return len(set(keys[: len(first)]) & set(keys[len(first) :]))


def _group_passages(examples: Sequence[Example]) -> list[str]:
    # Imported on use, because it loads NumPy, which `score` does not need.
    from robustqa_jax.data.near_duplicates import group_passages

    return group_passages(examples)


def _count_questions_by_group(
    pairs: Iterable[tuple[Example, str]], seed: int
) -> dict[str, DomainCounts]:
    """Returns the groups in a pseudo-random order that is independent of the input order."""
    counts: dict[str, DomainCounts] = collections.defaultdict(collections.Counter)
    for example, key in pairs:
        counts[key][example.domain] += 1
    keys = sorted(counts, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())
    return {key: counts[key] for key in keys}


def _select_held_out_groups(groups: Mapping[str, DomainCounts], fraction: float) -> set[str]:
    domain_sizes: DomainCounts = collections.Counter()
    for counts in groups.values():
        domain_sizes.update(counts)
    val_sizes: DomainCounts = collections.Counter()
    held_out = set()

    def hold_out_group(key: str) -> None:
        """Skips a group that contains the last training questions of a domain."""
        if all(val_sizes[name] + count < domain_sizes[name] for name, count in groups[key].items()):
            held_out.add(key)
            val_sizes.update(groups[key])

    for key, counts in groups.items():
        # The group must move every one of its domains closer to the target size.
        if all(
            val_sizes[name] + count / 2 <= fraction * domain_sizes[name]
            for name, count in counts.items()
        ):
            hold_out_group(key)
    # A domain whose groups all exceed its target size contributes its smallest group.
    for key in sorted(groups, key=lambda key: groups[key].total()):
        if not all(val_sizes[name] for name in groups[key]):
            hold_out_group(key)
    if held_out and (missing_domains := [name for name in domain_sizes if not val_sizes[name]]):
        logger.warning(
            "Too few passages to hold out a val split for the domains: %s.",
            format_names(missing_domains),
        )
    return held_out
