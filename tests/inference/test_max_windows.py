"""BM25 ranking of windows, `decode.max_windows`, and its fitting."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustqa_jax
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.ranking import rank_by_bm25
from robustqa_jax.data.windows import WindowConfig
from robustqa_jax.inference.calibration import fit_max_windows
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.predictor import TokenizedExamples, predict_spans
from tests.conftest import build_config

TERMS = st.lists(st.integers(0, 6), min_size=1, max_size=12)
FILLER_WORDS = ["and", "the", "with", "for", "until", "of", "to", "in", "on", "at"]
WINDOW_CONFIG = WindowConfig(length=24, overlap=4, question_tokens=8)


@given(query=TERMS, documents=st.lists(TERMS, min_size=1, max_size=6))
def test_ranking_follows_the_bm25_formula(query, documents):
    mean_length = sum(map(len, documents)) / len(documents)

    def score_term(term, document):
        count, frequency = sum(term in other for other in documents), document.count(term)
        idf = math.log(1 + (len(documents) - count + 0.5) / (count + 0.5))
        return (
            idf * frequency * 2.2 / (frequency + 1.2 * (0.25 + 0.75 * len(document) / mean_length))
        )

    scores = [sum(score_term(term, document) for term in set(query)) for document in documents]
    ranking = rank_by_bm25(np.array(query), [np.array(document) for document in documents])
    assert sorted(ranking) == list(range(len(documents)))
    assert [scores[index] for index in ranking] == pytest.approx(sorted(scores, reverse=True))


def make_examples(count, question):
    """Passages of 200 filler words with one "pump seal", where "seal" is the answer."""
    generator, examples = random.Random(0), []
    for index in range(count):
        words = generator.choices(FILLER_WORDS, k=200)
        words.insert(generator.randrange(200), "pump seal")
        context = " ".join(words)
        span = context.index("seal"), context.index("seal") + 4
        examples.append(Example(str(index), "d", question, context, ("seal",), (span,)))
    return examples


class OracleEvaluator:
    """Gives the token "seal" the highest logits, and records the windows that it reads."""

    def __init__(self, tokenizer):
        self._answer_token, self.window_counts = tokenizer.encode(["seal"])[0].ids[0], []

    def compute_logits(self, windows, indices=None):
        logits = np.where(windows.tokens == self._answer_token, 5, 0).astype("f4")
        if indices is not None:
            self.window_counts.append(len(indices))
            logits[~windows.get_token_mask(indices)] = np.nan
        return np.stack([logits, logits], axis=1)

    def predict(self, tokenized, config, label="", indices=None, expected_passes=0):
        return predict_spans(tokenized, config, self.compute_logits, self.compute_logits, indices)


@pytest.mark.parametrize("reread_tokens", [0, 16])
@pytest.mark.parametrize("max_windows", [2, 3])
def test_only_top_ranked_windows_are_read(real_tokenizer, max_windows, reread_tokens):
    examples, evaluator = make_examples(30, "pump part?"), OracleEvaluator(real_tokenizer)
    tokenized = TokenizedExamples.from_examples(examples, real_tokenizer, WINDOW_CONFIG)
    config = DecodeConfig(max_windows=max_windows, reread_tokens=reread_tokens)
    answers = [prediction.spans[0] for prediction in evaluator.predict(tokenized, config)]
    assert [(answer.start, answer.end) for answer in answers] == [
        example.spans[0] for example in examples
    ]
    assert all(0 < answer.score <= 1 for answer in answers)
    assert evaluator.window_counts == [30 * max_windows]


@pytest.mark.parametrize(
    ("count", "question", "expected"),
    [(30, "pump part?", 2), (30, "counterparty?", 0), (10, "pump part?", 0)],
)
def test_fit_limits_windows_only_where_enough_labels_show_no_loss(
    real_tokenizer, count, question, expected
):
    examples, evaluator = make_examples(count, question), OracleEvaluator(real_tokenizer)
    tokenized = TokenizedExamples.from_examples(examples, real_tokenizer, WINDOW_CONFIG)
    assert fit_max_windows(evaluator, tokenized, np.arange(count), DecodeConfig()) == expected


def test_ranked_negatives_are_the_windows_that_match_the_question(real_tokenizer):
    context = " ".join(["seal", *["the"] * 150, "pump", *["the"] * 50])
    example = Example("q", "d", "pump?", context, ("seal",), ((0, 4),))
    config = WindowConfig(24, 0, 8, max_without_answer=1, negative_sampling="ranked")
    windows = TokenizedExamples.from_examples([example], real_tokenizer, config).windows
    assert np.flatnonzero(windows.trainable).tolist() == [0, 151 // windows.passage_size[0]]


@pytest.mark.parametrize(("explicit", "expected"), [({}, 2), ({"decode.max_windows": 1}, 1)])
def test_adapt_saves_the_limit_with_the_model(
    tiny_overrides, tmp_path, monkeypatch, explicit, expected
):
    monkeypatch.setattr("robustqa_jax.inference.calibration.fit_max_windows", lambda *_: 2)
    write_squad(make_examples(24, "pump?"), tmp_path / "labels.json")
    settings = {
        "data.target": tmp_path / "labels.json",
        "adapt.learners": "reptile",
        "adapt.lengths": 1,
    }
    results = robustqa_jax.train(
        build_config("adapt", tiny_overrides | settings | explicit), tmp_path / "run"
    )
    assert results["decode"]["max_windows"] == expected
    assert robustqa_jax.load(tmp_path / "run").decoding.max_windows == expected
    assert robustqa_jax.load(tiny_overrides["model.name"]).decoding.max_windows == 0
