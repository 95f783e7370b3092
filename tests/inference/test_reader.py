import random

import pytest

import robustqa_jax
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.example import Answer
from tests.conftest import REAL_MODEL, SAMPLE


@pytest.fixture(scope="module")
def reader():
    return robustqa_jax.load(REAL_MODEL, {"model.dtype": "float32"})


def test_answers_do_not_depend_on_batch_size_or_order(reader):
    examples = load_dataset(SAMPLE).val[::20]
    expected = {
        example.id: reader.answer(example.question, example.context, top_k=3)
        for example in examples
    }
    assert all(
        1 >= first.score >= second.score >= third.score >= 0
        for first, second, third in expected.values()
    )
    for batch_size in (4, 64):
        shuffled = random.Random(batch_size).sample(examples, 5)
        for start in range(0, 5, batch_size):
            for example_id, (answer,) in reader.predict(shuffled[start : start + batch_size]):
                assert answer.answer == expected[example_id][0].answer
                assert answer.score == pytest.approx(expected[example_id][0].score, abs=1e-4)


def test_empty_and_invalid_arguments(reader):
    assert reader.answer([], []) == []
    assert reader.answer("Why?", "") == Answer("", 0, 0, 0)
    with pytest.raises(robustqa_jax.UserError, match="question has 2 items, but context has 1"):
        reader.answer(["a", "b"], ["c"])
    with pytest.raises(robustqa_jax.UserError, match="context 1 must be a str, not NoneType"):
        reader.answer("a", ["b", None])
