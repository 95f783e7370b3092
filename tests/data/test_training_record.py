import json
import random

import pytest

from robustqa_jax.data.example import Example
from robustqa_jax.data.training_record import FILE_NAME, TrainingRecord
from robustqa_jax.errors import UserError
from tests.data.synthetic_passages import (
    augment_examples,
    generate_examples,
    generate_text,
    replace_contexts,
)


@pytest.mark.parametrize(
    ("word_count", "edit"),
    [
        (4, lambda text: f" {text.upper()}. "),
        (30, lambda text: text + " Updated on Friday."),
        (60, lambda text: text[:150] + "x" + text[150:]),
        (400, lambda text: text[: len(text) // 2]),
    ],
)
def test_edited_passages_are_seen_and_new_ones_are_not(word_count, edit):
    trained, unseen = (generate_examples(40, word_count=word_count, seed=seed) for seed in (1, 2))
    record = TrainingRecord.from_examples(trained)
    assert record.exclude_seen(replace_contexts(trained, edit) + unseen) == unseen


def test_eda_copies_of_a_seen_passage_are_seen():
    trained = generate_examples(10)
    copies = augment_examples(trained, alpha=0.9, copies=2)
    assert TrainingRecord.from_examples(trained).mark_seen(copies).all()
    assert TrainingRecord.from_examples(copies).mark_seen(trained).all()


def test_boilerplate_does_not_mark_a_new_passage_as_seen():
    footer = generate_text(random.Random(9), 150)
    trained, unseen = (
        replace_contexts(
            generate_examples(40, word_count=15, seed=seed), lambda text: f"{text} {footer}"
        )
        for seed in (1, 2)
    )
    assert TrainingRecord.from_examples(trained).exclude_seen(trained + unseen) == unseen


def test_a_saved_record_accumulates_over_rounds(tmp_path):
    first, second, third = (generate_examples(5, seed=seed) for seed in range(3))
    assert TrainingRecord.load(tmp_path).exclude_seen(first) == first
    for examples in first, second, []:
        TrainingRecord.load(tmp_path).merge(TrainingRecord.from_examples(examples)).save(tmp_path)
    assert TrainingRecord.load(tmp_path).exclude_seen(first + second + third) == third


def test_a_stored_record_stays_readable(tmp_path):
    """If the hashes change, saved models need a new format."""
    hashes = (
        "neRMZCqZvQ6lymjirIuCHofv5JZJwSIi1LtHz7nf9j49+CAgPr+8eYR1ZvjFLOeL"
        "+ERXGQoZ8avX6OiIoZIPt9OE3bOOBJLBsanzYyfCV8lyJtDwUDqH+YQ7f2291Av/"
    )
    (tmp_path / FILE_NAME).write_text(json.dumps({"format": 1, "hashes": hashes}))
    text = "Pump 4 tripped at noon. Replaced the worn seal of the café's heat exchanger"
    examples = [Example("1", "d", "?", context) for context in (text, f"{text} again.", "Pump 5.")]
    assert TrainingRecord.load(tmp_path).mark_seen(examples[:1]).tolist() == [True]
    assert TrainingRecord.load(tmp_path).mark_seen(examples[1:]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "corrupt"),
        ('{"format": 1, "hashes": "AAAA"}', "corrupt"),
        ('{"format": 2}', "format 2"),
    ],
)
def test_an_unreadable_record_is_rejected(tmp_path, content, message):
    (tmp_path / FILE_NAME).write_text(content)
    with pytest.raises(UserError, match=message):
        TrainingRecord.load(tmp_path)
