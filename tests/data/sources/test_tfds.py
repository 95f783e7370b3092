import gzip
import json
import socket
import sys
from unittest import mock

import pytest

from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.example import Example
from robustqa_jax.data.sources.tfds import load_tfds
from robustqa_jax.errors import UserError


def make_squad_file(*questions):
    paragraph = {"context": " Café ice melts.", "qas": questions}
    return json.dumps({"data": [{"paragraphs": [paragraph]}]})


def make_squad_question(id, *answers):
    return {"id": id, "question": "What?", "answers": answers, "is_impossible": not answers}


def make_mrqa_file(qid):
    """The number of leading spaces equals the distance between the answer's two occurrences."""
    detected = [
        {"text": "ice", "char_spans": [[4, 6], [8, 10]], "token_spans": [[0, 0], [1, 1]]},
        {"text": "Café", "char_spans": [[12, 15]], "token_spans": [[2, 2]]},
    ]
    question = {
        "qid": qid,
        "question": "What?",
        "question_tokens": [["What", 0], ["?", 4]],
        "answers": ["ice", "Café", "frost"],
        "detected_answers": detected,
    }
    tokens = [["ice", 4], ["ice", 8], ["café", 12]]
    passage = {"context": "    ice ice café ", "context_tokens": tokens, "qas": [question]}
    return f"{json.dumps({'header': {'dataset': 'Synthetic'}})}\n{json.dumps(passage)}\n"


@pytest.fixture
def remote_files(tmp_path, monkeypatch):
    """File contents by split, which the real builders prepare instead of their downloads."""
    network = mock.Mock(side_effect=AssertionError("TFDS used the network"))
    monkeypatch.setattr(socket, "getaddrinfo", network)
    monkeypatch.setattr(socket.socket, "connect", network)
    tfds = pytest.importorskip("tensorflow_datasets", reason="needs the tfds extra")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils.exists", network)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "prepared"))
    texts = {}

    def download_and_extract(manager, urls):
        if not texts:
            raise ConnectionError("no route")
        paths = {split: tmp_path / f"{split}.gz" for split in urls}
        for split, path in paths.items():
            path.write_bytes(gzip.compress(texts[split].encode()))
        return manager.extract(paths)

    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", download_and_extract)
    yield texts
    network.assert_not_called()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squad", "squad/v2.0"])
def test_squad(remote_files, name):
    remote_files["train"] = make_squad_file(
        make_squad_question("a", {"text": "ice", "answer_start": 6})
    )
    remote_files["dev"] = make_squad_file(make_squad_question("b"))
    expected = {
        "train": [Example("a", "squad", "What?", " Café ice melts.", ("ice",), ((6, 9),))],
        "val": [Example("b", "squad", "What?", " Café ice melts.")],
    }
    assert load_tfds(name) == expected
    remote_files.clear()
    assert load_tfds(name) == expected


@pytest.mark.slow
def test_mrqa_subsets_are_domains_and_spans_follow_the_stripped_passage(remote_files):
    remote_files.update({split: make_mrqa_file(split) for split in ("train", "validation", "test")})
    splits = load_tfds("mrqa/news_qa+mrqa/race")
    assert {split: (example.id, example.domain) for split, (example,) in splits.items()} == {
        "train": ("train", "news_qa"),
        "val": ("validation", "news_qa"),
        "test": ("test", "race"),
    }
    (example,) = splits["train"]
    assert example.context == "ice ice café"
    assert example.spans == ((0, 3), (4, 7), (8, 12))
    assert {"ice", "Café", "frost"} <= set(example.answers)


@pytest.mark.slow
def test_dataset_with_only_a_test_split_can_be_trained_on(remote_files, capsys):
    remote_files["test"] = make_mrqa_file("q")
    assert [example.id for example in load_dataset("tfds:mrqa/race").train] == ["q"]
    assert capsys.readouterr().out == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [("mnist", "'mnist'.*mrqa/race"), ("squad+mrqa/rice", "'mrqa/rice'"), ("squad", "no route")],
)
def test_unknown_or_unreachable_dataset_is_named(remote_files, name, message):
    with pytest.raises(UserError, match=message):
        load_tfds(name)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UserError, match=r"pip install.*\[tfds\]"):
        load_tfds("squad")
