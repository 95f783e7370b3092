import collections
import dataclasses
import random

import pytest

from robustqa_jax.data.example import Example
from robustqa_jax.data.splits import (
    assign_folds,
    count_shared_passages,
    exclude_overlapping,
    split_holdout,
)
from robustqa_jax.errors import UserError
from tests.data.synthetic_passages import augment_examples, generate_examples, replace_contexts


def build_examples(passage_counts, seed=0):
    rng = random.Random(seed)
    return [
        Example(
            f"{domain}{passage}-{question}",
            domain,
            "What?",
            f"Ice {domain} {passage}",
            ("Ice",),
            ((0, 3),),
        )
        for domain, count in passage_counts.items()
        for passage in range(count)
        for question in range(rng.randint(1, 4))
    ]


def test_val_is_held_out_by_passage_in_any_order():
    examples = build_examples({"big": 100, "small": 2})
    train, val = split_holdout(examples, 0.2)
    assert collections.Counter(train + val) == collections.Counter(examples)
    assert not {example.context for example in train} & {example.context for example in val}
    assert {example.domain for example in val} == {example.domain for example in train}
    val_count, total = (
        sum(example.domain == "big" for example in split) for split in (val, examples)
    )
    assert abs(val_count - 0.2 * total) <= 2
    assert split_holdout(examples[::-1], 0.2)[1] == val[::-1]


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_passages_together_and_are_balanced(seed):
    examples = build_examples({"a": 30, "b": 11, "c": 3}, seed)
    folds = assign_folds(examples, 3, seed)
    pairs = list(zip(examples, folds, strict=True))
    assert len({(example.context, fold) for example, fold in pairs}) == 44
    for domain in "abc":
        sizes = collections.Counter(
            fold for example, fold in pairs if example.domain == domain
        ).values()
        assert len(sizes) == 3 and max(sizes) - min(sizes) <= 3
    assert folds == assign_folds(examples, 3, seed) != assign_folds(examples, 3, seed + 1)


def test_splits_without_near_duplicates_equal_those_of_stored_runs():
    """The expected values are the output of release 0.4.0."""
    examples = build_examples({"a": 12, "b": 5})
    assert (
        "".join(map(str, assign_folds(examples, 3, seed=1)))
        == "000022221222111100000001111111002222200111100222"
    )
    assert sorted({example.context for example in split_holdout(examples, 0.3)[1]}) == [
        "Ice a 2",
        "Ice a 3",
        "Ice a 6",
        "Ice a 7",
        "Ice b 4",
    ]


def test_too_few_passage_groups_are_rejected():
    examples = generate_examples(2)
    examples += replace_contexts(examples, lambda text: text + " ")
    with pytest.raises(UserError, match="3 folds from 2 passages"):
        assign_folds(examples, 3, seed=0)


def test_rows_repeated_with_a_trailing_space_stay_in_one_split():
    originals = generate_examples(50, questions_per_passage=2)
    duplicates = [
        dataclasses.replace(example, context=example.context + " ") for example in originals
    ]
    train, val = split_holdout(originals + duplicates, 0.2)
    assert len(val) == 40
    assert not {example.context.strip() for example in train} & {
        example.context.strip() for example in val
    }
    assert count_shared_passages(train, val) == 0
    assert count_shared_passages(originals, duplicates[:20]) == 10


def test_eda_copies_share_a_fold_with_their_original():
    originals = generate_examples(25, questions_per_passage=4)
    folds = assign_folds(originals + augment_examples(originals, copies=3), 3, seed=0)
    assert folds[100:] == [fold for fold in folds[:100] for _ in range(3)]


@pytest.mark.parametrize("has_hash", [True, False])
def test_eda_copies_neither_enter_nor_change_val(has_hash):
    originals = generate_examples(25, questions_per_passage=4)
    copies = augment_examples(originals, copies=3)
    if not has_hash:
        copies = [dataclasses.replace(example, original_passage_hash="") for example in copies]
    train, val = split_holdout(originals + copies, 0.2)
    assert val == split_holdout(originals, 0.2)[1]
    assert (len(train), len(val)) == (4 * 80, 20)
    assert count_shared_passages(train, val) == 0


def test_source_passages_that_overlap_the_reference_are_excluded():
    reference, unrelated = generate_examples(5, word_count=100), generate_examples(5, seed=1)
    overlapping = replace_contexts(reference, lambda text: text[100:].title())
    assert exclude_overlapping(overlapping + unrelated, reference) == unrelated
    assert exclude_overlapping(unrelated, []) == unrelated
