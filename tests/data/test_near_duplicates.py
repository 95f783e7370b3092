import dataclasses
import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.example import Example
from robustqa_jax.data.near_duplicates import group_passages
from robustqa_jax.data.shingles import hash_words, normalize_text
from tests.conftest import SAMPLE
from tests.data.synthetic_passages import (
    augment_examples,
    generate_examples,
    generate_text,
    remove_provenance,
    replace_contexts,
)


def assert_copies_join_originals(originals, copies):
    """Each original has equally many consecutive copies, and its own group."""
    keys = group_passages(originals + copies)
    original_keys, copy_count = keys[: len(originals)], len(copies) // len(originals)
    assert keys[len(originals) :] == [key for key in original_keys for _ in range(copy_count)]
    assert len(set(keys)) == len({example.context for example in originals})


def count_groups(contexts, answer=None):
    examples = [
        Example(str(index), "d", "What?", context, (answer or f"answer {index}",))
        for index, context in enumerate(contexts)
    ]
    return len(set(group_passages(examples)))


@pytest.mark.parametrize("word_count", [3, 25, 300])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + " ",
        lambda text: text.upper(),
        lambda text: text.replace(" ", ",\r\n"),
        lambda text: "\ufeff“" + text.replace(" ", "\u00a0") + "”",
        lambda text: unicodedata.normalize("NFD", text.replace("e", "é")),
    ],
)
def test_formatting_is_ignored(edit, word_count):
    originals = generate_examples(8, word_count=word_count, seed=1)
    assert_copies_join_originals(originals, replace_contexts(originals, edit))


@pytest.mark.parametrize("word_count", [40, 400])
@pytest.mark.parametrize(("start", "end"), [(0, 0.5), (0.3, 0.7), (0.02, 1)])
def test_an_excerpt_joins_its_passage(word_count, start, end):
    originals = generate_examples(20, word_count=word_count)
    excerpts = replace_contexts(
        originals, lambda text: text[int(start * len(text)) : int(end * len(text))]
    )
    assert_copies_join_originals(originals, excerpts)


@pytest.mark.parametrize("word_count", [45, 400])
def test_excerpts_are_grouped_if_they_overlap_by_half_but_not_by_a_tenth(word_count):
    words = [example.context.split() for example in generate_examples(20, word_count=word_count)]
    third, half, margin = word_count // 3, word_count // 2, word_count // 40
    half_overlapping = [
        " ".join(excerpt)
        for sequence in words
        for excerpt in (sequence[: 2 * third], sequence[third:])
    ]
    tenth_overlapping = [
        " ".join(excerpt)
        for sequence in words
        for excerpt in (sequence[: half + margin], sequence[half - margin :])
    ]
    assert (count_groups(half_overlapping), count_groups(tenth_overlapping)) == (20, 40)


@pytest.mark.parametrize("stride", [7, 60, 250])
def test_densely_overlapping_excerpts_are_grouped_by_document(stride):
    """At small strides, each shingle is in more excerpts than the limit for boilerplate."""
    documents = [example.context for example in generate_examples(10, word_count=250)]
    excerpts = [text[start : start + 600] for text in documents for start in range(0, 700, stride)]
    assert count_groups(excerpts) == count_groups(excerpts + documents) == 10


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("target", ["context", "both"])
def test_eda_copies_are_traced_at_any_alpha(alpha, target):
    originals = generate_examples(10, questions_per_passage=3)
    copies = augment_examples(originals, alpha=alpha, copies=3, target=target)
    assert_copies_join_originals(originals, copies)
    only_hashes = [dataclasses.replace(copy, id=str(index)) for index, copy in enumerate(copies)]
    assert_copies_join_originals(originals, only_hashes)
    only_ids = [Example(*dataclasses.astuple(copy)[:6]) for copy in copies]
    assert_copies_join_originals(originals, only_ids)


@pytest.mark.parametrize(("word_count", "copy_count"), [(25, 3), (60, 16), (300, 3)])
def test_eda_copies_without_ids_are_found_by_text(word_count, copy_count):
    originals = generate_examples(10, word_count=word_count, questions_per_passage=3)
    copies = augment_examples(originals, alpha=0.1, copies=copy_count)
    assert_copies_join_originals(originals, remove_provenance(copies))


def test_equal_ids_from_different_files_do_not_link_passages():
    first, second = generate_examples(2)
    unrelated_copy = dataclasses.replace(second, id=f"{first.id}-eda1")
    assert len(set(group_passages([first, unrelated_copy]))) == 2


def test_edited_chinese_text_is_grouped():
    rng = random.Random(0)
    texts = ["".join(chr(0x4E00 + rng.randrange(2000)) for _ in range(80)) for _ in range(10)]
    assert count_groups(texts + [f"{text[:30]}的{text[31:]}" for text in texts]) == 10


@pytest.mark.parametrize("passage_count", [6, 300])
def test_boilerplate_does_not_link_passages(passage_count):
    rng = random.Random(0)
    header, footer = generate_text(rng, 80), generate_text(rng, 80)
    texts = [f"{header} {generate_text(rng, 15)} {footer}" for _ in range(passage_count)]
    assert count_groups(texts, answer="yes") == passage_count
    assert count_groups([header, *texts]) == count_groups([footer, *texts]) == passage_count + 1
    assert count_groups(texts + [text + " " for text in texts]) == passage_count


@pytest.mark.parametrize("passage_count", [3, 200])
@pytest.mark.parametrize("answer", [None, "Replaced the worn seal"])
def test_a_template_does_not_link_passages(passage_count, answer):
    rng = random.Random(0)
    texts = [
        f"Pump {index} in the {rng.choice(['north', 'south', 'east'])} hall tripped on "
        f"{rng.choice(['Monday', 'Friday'])}. Replaced the worn seal and signed off the job."
        for index in range(passage_count)
    ]
    assert count_groups(texts, answer) == passage_count


def test_the_bundled_sample_has_no_near_duplicates():
    dataset = load_dataset(SAMPLE)
    examples = dataset.train + dataset.val
    assert group_passages(examples) == [example.context for example in examples]


def test_groups_are_independent_of_the_order():
    originals = generate_examples(10, questions_per_passage=2)
    examples = originals + remove_provenance(augment_examples(originals, alpha=0.3, copies=4))
    assert group_passages(examples[::-1]) == group_passages(examples)[::-1]


@given(st.lists(st.text("ab1 .é中", max_size=30), max_size=8))
def test_hashes_are_equal_exactly_where_the_words_are(texts):
    words = [tuple(normalize_text(text).split()) for text in texts]
    for batch in hash_words(texts):
        assert batch.word_counts.tolist() == [len(sequence) for sequence in words]
        hashes = batch.hash_texts().tolist()
        assert len(set(zip(hashes, words, strict=True))) == len(set(hashes)) == len(set(words))
        expected = [
            sequence[start : start + 3] for sequence in words for start in range(len(sequence) - 2)
        ]
        hashes = batch.hash_shingles(3)[0].tolist()
        assert (
            len(set(zip(hashes, expected, strict=True))) == len(set(hashes)) == len(set(expected))
        )
    assert count_groups(texts) <= len(set(words))
