import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.windows import WindowConfig
from robustqa_jax.inference.decoding import (
    DecodeConfig,
    WindowLogits,
    find_best_spans,
    fit_length_penalty,
)
from robustqa_jax.inference.predictor import TokenizedExamples, predict_spans


@given(
    seed=st.integers(0, 10**6),
    token_count=st.integers(1, 30),
    min_length=st.integers(1, 3),
    max_length=st.integers(3, 8),
    penalty=st.sampled_from([0.0, 0.25]),
)
def test_the_decoder_equals_brute_force(seed, token_count, min_length, max_length, penalty):
    rng = np.random.default_rng(seed)
    windows = [
        WindowLogits(
            rng.normal(size=(min(10, token_count - first), 2)).astype("f4"), first, rng.normal()
        )
        for first in range(0, token_count, 6)
    ]
    scores = {}
    for logits, first, _ in windows:
        for start in range(len(logits)):
            for end in range(start + min_length - 1, min(start + max_length, len(logits))):
                score = logits[start, 0] + logits[end, 1] - penalty * (end - start + 1)
                scores[first + start, first + end] = max(
                    score, scores.get((first + start, first + end), score)
                )
    expected = sorted(scores, key=scores.get, reverse=True)[:4]
    total = sum(map(math.exp, [*scores.values(), min(window.null_score for window in windows)]))

    spans = find_best_spans(windows, token_count, DecodeConfig(min_length, max_length, penalty), 4)
    assert list(zip(spans.first, spans.last, strict=True)) == expected
    assert spans.probability == pytest.approx(
        [math.exp(scores[span]) / total for span in expected], 1e-4
    )


def decode_logits(tokenized, logits, config):
    (prediction,) = predict_spans(tokenized, config, lambda *_: logits, None)
    return prediction.get_answers(config)


def decode_span(tokenizer, question, context, first, last, **decoding):
    """Every token outside the passage has the highest logits; `first` and `last` the next."""
    tokenized = TokenizedExamples.from_examples(
        [Example("q", "d", question, context)], tokenizer, WindowConfig()
    )
    offset, size = tokenized.windows.passage_offset[0], tokenized.windows.passage_size[0]
    logits = np.full((len(tokenized.windows.tokens), 2), 20, np.float32)
    passage = logits[offset : offset + size]
    passage[:] = 0
    passage[first, 0] = passage[last, 1] = 5
    answer = decode_logits(tokenized, logits, DecodeConfig(**decoding))[0]
    return answer.answer, answer.start, answer.end


def test_answers_lie_in_the_passage_and_may_be_its_last_token(real_tokenizer):
    arguments = real_tokenizer, "Which gate?", "Bikes use gate 9"
    assert decode_span(*arguments, -1, -1) == ("9", 15, 16)
    assert decode_span(*arguments, 0, 0) == ("Bikes", 0, 5)
    assert decode_span(*arguments, -1, -1, min_answer_tokens=2)[0] == "Bikes use gate 9"


def test_answer_is_a_verbatim_slice_of_the_passage(real_tokenizer):
    context = "İpek runs Café  ØRN-2 now."
    token_count = real_tokenizer.encode([context])[0].tokens
    actual = decode_span(
        real_tokenizer, "What?", context, token_count.index("cafe"), token_count.index("2")
    )
    assert actual == ("Café  ØRN-2", 10, 21)


def test_abstention_follows_the_null_threshold(real_tokenizer):
    arguments = real_tokenizer, "Which gate?", "Bikes use gate 9", -1, -1  # Null margin: 30.
    assert decode_span(*arguments, abstain=True, null_threshold=29) == ("", 0, 0)
    assert decode_span(*arguments, abstain=True, null_threshold=31)[0] == "9"


def test_windows_are_compared_by_logits_not_by_their_own_softmax():
    first, second = (np.array([row, row], "f4").T for row in ([9, 8.9, 0], [1, -5, -5]))
    spans = find_best_spans(
        [WindowLogits(first, 0, 0), WindowLogits(second, 3, 0)], 6, DecodeConfig(), 1
    )
    assert (spans.first[0], spans.last[0]) == (0, 0)


def test_expected_f1_prefers_overlapping_candidates():
    logits = np.full((9, 2), -20, np.float32)
    logits[0] = 1.1  # The highest score, but the spans 5, 5-6 and 6 overlap one another.
    logits[5:7] = 1
    window = [WindowLogits(logits, 0, -50)]
    highest_score, expected = (
        find_best_spans(window, 9, DecodeConfig(1, 3, 0, span_count), 1) for span_count in (1, 4)
    )
    assert (highest_score.first[0], highest_score.last[0], expected.first[0], expected.last[0]) == (
        0,
        0,
        5,
        6,
    )


def test_an_empty_passage_gets_an_empty_answer(real_tokenizer):
    tokenized = TokenizedExamples.from_examples(
        [Example("q", "d", "Why?", "")], real_tokenizer, WindowConfig()
    )
    assert decode_logits(tokenized, np.zeros((0, 2)), DecodeConfig()) == [Answer("", 0, 0, 0.0)]


@pytest.mark.parametrize(("true_penalty", "min_length"), [(-0.1, 1), (0.0, 2), (0.3, 1), (2.0, 1)])
def test_fit_recovers_the_penalty_of_the_label_distribution(true_penalty, min_length):
    rng, windows, lengths = np.random.default_rng(0), [], []
    for _ in range(1500):
        logits = rng.normal(size=(16, 2)).astype("f4")
        first, last = np.triu_indices(16, min_length - 1)
        scores = logits[first, 0] + logits[last, 1] - true_penalty * (last - first + 1)
        sampled_index = np.argmax(scores + rng.gumbel(size=len(scores)))
        windows.append(WindowLogits(logits, 0, 0))
        lengths.append(last[sampled_index] - first[sampled_index] + 1)
    fitted = fit_length_penalty(windows, np.array(lengths), DecodeConfig(min_length))
    assert fitted == pytest.approx(min(true_penalty, 0.5), abs=0.025)


@pytest.mark.parametrize(("token_count", "max_length"), [(1, 30), (9, 2)])
def test_fit_keeps_the_penalty_if_only_one_length_is_possible(token_count, max_length):
    windows = [WindowLogits(np.zeros((token_count, 2), "f4"), 0, 0)]
    assert fit_length_penalty(windows, np.array([1]), DecodeConfig(2, max_length, 0.125)) == 0.125
