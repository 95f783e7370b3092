import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data import windows as windows_module
from robustqa_jax.data.example import Example
from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.data.windows import END, START, WindowConfig, make_training_windows, make_windows
from robustqa_jax.model.pretrained import find_model_directory
from tests.conftest import REAL_MODEL


def create_example(context, answer=None, start=0, question="Where?"):
    if answer is None:
        return Example("q", "d", question, context)
    return Example("q", "d", question, context, (answer,), ((start, start + len(answer)),))


def get_label_texts(result, context, window):
    """The texts from each marked start to its end; [] where [CLS] is marked."""
    windows, (offsets,) = result
    marks = windows.targets[windows.starts[window] :][: windows.sizes[window]]
    if marks[0]:
        assert marks[0] == START | END and not marks[1:].any()
        return []
    shift = windows.passage_start[window] - windows.passage_offset[window]
    starts, ends = (np.flatnonzero(marks & bit) + shift for bit in (START, END))
    return [context[offsets[s, 0] : offsets[e, 1]] for s, e in zip(starts, ends, strict=True)]


def test_a_chinese_answer_is_two_tokens(real_tokenizer):
    context = "小猫住在南京的书店里。"
    result = make_windows([create_example(context, "南京", 4)], real_tokenizer, WindowConfig())
    assert get_label_texts(result, context, 0) == ["南京"]
    assert np.diff(np.flatnonzero(result[0].targets)).tolist() == [1]


def test_a_long_question_is_truncated_and_the_passage_is_complete(real_tokenizer):
    example = create_example("Ice melts.", "Ice", question="why " * 500)
    windows, (offsets,) = make_windows([example], real_tokenizer, WindowConfig())
    assert windows.sizes.tolist() == [64 + 3 + len(offsets)]
    assert offsets[-1, 1] == len("Ice melts.")


def test_a_window_is_labelled_only_if_it_contains_the_complete_answer(real_tokenizer):
    context = "go " * 378 + "red barn" + " go" * 20000
    result = make_windows(
        [create_example(context, "red barn", 1134)], real_tokenizer, WindowConfig()
    )
    windows, (offsets,) = result
    ends = offsets[windows.passage_start + windows.passage_size - 1, 1]
    assert (windows.sizes[0], ends[0], ends[-1]) == (384, 1137, 61142)
    assert [get_label_texts(result, context, w) for w in range(3)] == [[], ["red barn"], []]
    assert windows.trainable[1] and windows.trainable.sum() == 1 + 8


@pytest.mark.parametrize("context", ["", " \u200b"])
def test_a_passage_without_tokens_has_no_window(real_tokenizer, context):
    assert len(make_windows([create_example(context)], real_tokenizer, WindowConfig())[0]) == 0


def test_only_labelled_or_unanswerable_examples_are_trainable(real_tokenizer):
    context = "go " * 200
    without_span = Example("q", "d", "Where?", context, ("barn",))
    unlabelled = Example("q", "d", "Where?", context, labelled=False)
    too_long = create_example(context, context[:150])
    window_config = WindowConfig(32, 8, 4, max_without_answer=0)
    cases = [without_span, unlabelled, too_long, create_example(context)]
    windows, _ = make_windows(cases, real_tokenizer, window_config)
    assert windows.example_indices[windows.trainable].tolist() == [
        3
    ]  # The unanswerable one, as [CLS].


def test_all_occurrences_are_whole_words_in_any_case(real_tokenizer):
    context = "Ana met Anatole. Later ANA left."
    window_config = WindowConfig(all_occurrences=True)
    result = make_windows([create_example(context, "Ana")], real_tokenizer, window_config)
    assert get_label_texts(result, context, 0) == ["Ana", "ANA"]


def test_special_tokens_and_lone_surrogates_are_text(real_tokenizer):
    context = "a [SEP] \ud83c barn"
    result = make_windows([create_example(context, "barn", 10)], real_tokenizer, WindowConfig())
    assert result[0].tokens.tolist().count(real_tokenizer.closing[0]) == 2
    assert get_label_texts(result, context, 0) == ["barn"]


@given(words=st.integers(1, 120), length=st.integers(24, 48), overlap=st.integers(0, 14))
def test_every_token_is_in_a_window(real_tokenizer, words, length, overlap):
    window_config = WindowConfig(length, overlap, 4)
    windows, _ = make_windows([create_example("go " * words)], real_tokenizer, window_config)
    ends = windows.passage_start + windows.passage_size
    assert (windows.passage_start[0], ends[-1]) == (0, words)
    assert (ends[:-1] - windows.passage_start[1:] == overlap).all() and (np.diff(ends) > 0).all()
    assert windows.sizes.max() <= length


def test_block_size_does_not_change_the_windows(real_tokenizer, monkeypatch):
    examples = [create_example("go " * n + "barn", "barn", 3 * n) for n in range(0, 900, 100)]
    monkeypatch.setattr(windows_module, "_BLOCK_CHARACTERS", 1000)
    expected = make_windows(examples, real_tokenizer, WindowConfig())[0]
    np.testing.assert_equal(
        make_training_windows(examples, real_tokenizer, WindowConfig()).to_dict(),
        expected.to_dict(),
    )


@pytest.mark.parametrize(
    "model",
    [
        REAL_MODEL,
        "google/bert_uncased_L-2_H-128_A-2",
        pytest.param("distilbert/distilbert-base-cased-distilled-squad", marks=pytest.mark.slow),
        pytest.param("deepset/roberta-base-squad2", marks=pytest.mark.slow),
    ],
)
def test_a_window_matches_the_transformers_tokenizer(model):
    import transformers

    directory, question, context = (
        find_model_directory(model),
        "Who runs it?",
        "İpek runs Café  ØRN-2 now.",
    )
    result = make_windows(
        [create_example(context, "Café", 10, question)], Tokenizer(directory), WindowConfig()
    )
    expected = transformers.AutoTokenizer.from_pretrained(directory)(question, context)
    assert result[0].tokens.tolist() == expected["input_ids"]
    assert get_label_texts(result, context, 0) == ["Café"]
