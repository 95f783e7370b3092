import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.errors import UserError
from robustqa_jax.evaluation.metrics import compute_f1_em, score_predictions
from robustqa_jax.evaluation.predictions import read_predictions, score_file, write_predictions
from tests.conftest import ROOT

REAL_DATA = ROOT.parent / "shared" / "data"
seeded_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def build_rows(predictions):
    return ((name, [Answer(text, 0, len(text), 0.5)]) for name, text in predictions.items())


@pytest.mark.parametrize(
    ("answers", "prediction", "expected"),
    [
        (["an old stone bridge", "the bridge"], "The stone bridge!", (80, 0)),
        (["ice-cream"], "ice cream", (0, 0)),
        (["no no yes"], "no", (50, 0)),
        (["red barn"], "barn red", (100, 0)),
        ([], "", (100, 100)),
        ([], "Oslo", (0, 0)),
        (["The"], "the", (100, 100)),
        (["The", "Oslo"], "", (0, 0)),
    ],
)
def test_f1_and_em(answers, prediction, expected):
    assert compute_f1_em(prediction, answers) == pytest.approx(expected)


words = st.lists(st.sampled_from(["red", "barn", "old"]), min_size=1, max_size=6)


@seeded_settings
@given(words, words)
def test_f1_is_the_harmonic_mean_of_precision_and_recall(predicted, reference):
    shared_count = sum(min(predicted.count(word), reference.count(word)) for word in set(reference))
    expected = (
        200 / (len(predicted) / shared_count + len(reference) / shared_count) if shared_count else 0
    )
    unnormalized = "The " + ",  ".join(predicted).upper()
    assert compute_f1_em(unnormalized, [" ".join(reference)])[0] == pytest.approx(expected)


def test_ids_match_as_strings_and_every_question_counts(tmp_path):
    references = {1: "red", 2: "dark blue", 3: "green"}
    data = [
        {"id": index, "question": "?", "context": text, "answer": text}
        for index, text in references.items()
    ]
    (tmp_path / "data").write_text(json.dumps(data))
    (tmp_path / "answers").write_text('{"2": "pink", "1": "red", "2": "blue", "9": "green"}')
    result = score_file(tmp_path / "data", tmp_path / "answers")
    assert (result["f1"], result["em"]) == pytest.approx((55.56, 33.33), abs=0.005)
    assert [result[key] for key in ("questions", "missing", "unknown", "repeated")] == [3, 1, 1, 1]


def test_domains_missing_predictions_and_unlabelled_questions():
    examples = [
        Example("1", "a", "?", "x"),
        Example("2", "a", "?", "x"),
        Example("3", "b", "?", "x", ("x",)),
        Example("4", "c", "?", "x", labelled=False),
    ]
    result = score_predictions(examples, {"1": "", "3": "x", "4": ""})
    assert result["domains"] == {
        "a": {
            "f1": 50,
            "em": 50,
            "questions": 2,
            "has_answer": {"f1": None, "em": None, "questions": 0},
            "no_answer": {"f1": 50, "em": 50, "questions": 2},
            "abstention_rate": 0.5,
        },
        "b": {"f1": 100, "em": 100, "questions": 1},
    }
    assert result["f1"] == pytest.approx(200 / 3)
    assert (result["macro_f1"], result["unlabelled"], result["unknown"]) == (75, 1, 0)
    with pytest.raises(UserError, match="no answers to score"):
        score_predictions(examples[3:], {})


@pytest.mark.parametrize("extension", [".jsonl", ".csv", ".json"])
@seeded_settings
@given(texts=st.lists(st.text("=+-@'\", ;\t\r\n\u2028é7", max_size=5), max_size=4))
def test_predictions_read_back_exactly(tmp_path_factory, extension, texts):
    predictions = {f"{text}{index}".strip(): text for index, text in enumerate(texts)} | {
        "007": "None"
    }
    path = tmp_path_factory.getbasetemp() / f"answers{extension}"
    write_predictions(build_rows(predictions), path)
    assert read_predictions(path) == predictions


def test_formulas_are_escaped_in_csv(tmp_path):
    write_predictions(
        build_rows({"=A1": "=1+1", "2": " @x", "3": "-5", "4": "'tis"}), tmp_path / "a.csv"
    )
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines())) == [
        ["Id", "Predicted"],
        ["'=A1", "'=1+1"],
        ["2", "' @x"],
        ["3", "'-5"],
        ["4", "'tis"],
    ]


def test_jsonl_lists_alternatives(tmp_path):
    best = {"answer": "Ice", "start": 0, "end": 3, "score": 0.9}
    other = {"answer": "Ice melts", "start": 0, "end": 9, "score": 0.1}
    path = tmp_path / "a.jsonl"
    write_predictions([("1", [Answer(**best)]), ("2", [Answer(**best), Answer(**other)])], path)
    assert [json.loads(line) for line in path.read_text().splitlines()] == [
        {"id": "1", **best},
        {"id": "2", **best, "alternatives": [other]},
    ]


@pytest.mark.parametrize("name", ["answers.txt", "file/answers.csv", "directory.csv"])
def test_invalid_path_is_rejected_before_any_row_is_computed(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "directory.csv").mkdir()
    pending = build_rows({"1": "Ice"})
    with pytest.raises(UserError, match=name):
        write_predictions(pending, tmp_path / name)
    assert len(list(pending)) == 1


@pytest.mark.parametrize("text", ['{"data": [{"title": "x"}]}', '{"answer": "x"}', "a,b\n1,2\n"])
def test_file_without_predictions_is_rejected(tmp_path, text):
    (tmp_path / "answers").write_text(text)
    with pytest.raises(UserError, match="answers, line 1"):
        read_predictions(tmp_path / "answers")


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the public data sets are not available")
@pytest.mark.parametrize(
    ("data", "predictions", "expected"),
    [
        ("robustqa", "robustqa_val.csv", (48.431755, 33.246073)),
        ("robustqa/oodomain_val", "robustqa_val.csv", (48.431755, 33.246073)),
        ("formats/squad_v2.json", "squad_v2.json", (79.762846, 76.837061)),
    ],
)
def test_scores_equal_the_official_ones(data, predictions, expected):
    result = score_file(REAL_DATA / data, REAL_DATA / "predictions" / predictions)
    assert (result["f1"], result["em"]) == pytest.approx(expected, abs=1e-6)
