import gzip
import hashlib
import http.server
import json
import threading
from unittest import mock

import pytest

from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.sources import download
from robustqa_jax.data.sources.download import IDS_FILE, download_papers_data
from robustqa_jax.errors import UserError
from robustqa_jax.storage import cache
from tests.conftest import ROOT

COURSE_DIRECTORY = ROOT.parent / "shared" / "data" / "robustqa"
SPLIT_IDS = json.loads(IDS_FILE.read_bytes())
RACE_PATH = "/dev/RACE.jsonl.gz"


def make_mrqa_archive(ids):
    answer = {"answers": ["Ice"], "detected_answers": [{"text": "Ice", "char_spans": [[1, 3]]}]}
    records = [{"header": {"dataset": "Synthetic"}}] + [
        {
            "context": f" Ice melts\u2028at {start}°.",
            "context_tokens": [["Ice", 1]],
            "qas": [{"qid": qid, "question": "What?", **answer} for qid in ids[start : start + 3]],
        }
        for start in range(0, len(ids), 3)
    ]
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return gzip.compress("".join(lines).encode())


class MirrorHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        is_truncated = self.server.requests.count(self.path) <= self.server.truncation_counts.get(
            self.path, 0
        )
        self.wfile.write(body[: len(body) // 2] if is_truncated else body)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A local mirror with synthetic files, whose checksums replace the published ones."""
    with http.server.HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files, server.truncation_counts, server.requests = {}, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        for archive in download.ARCHIVES:
            listed_ids = SPLIT_IDS.get(archive.domain, {"train": [], "val": []})
            unlisted_ids = [f"{archive.name}-{number}" for number in range(20)]
            body = make_mrqa_archive(sorted(listed_ids["train"] + listed_ids["val"]) + unlisted_ids)
            assert archive.name in download.MD5_SUMS
            server.files[f"/{archive.name}.jsonl.gz"] = body
            monkeypatch.setitem(download.MD5_SUMS, archive.name, hashlib.md5(body).hexdigest())
        monkeypatch.setattr(download, "SOURCE_QUESTION_COUNT", 7)
        monkeypatch.setattr(download, "DEFAULT_URL", f"{server.url}/default")
        monkeypatch.setattr("pooch.core.time", mock.Mock())  # No delay between retries.
        monkeypatch.setenv("ROBUSTQA_CACHE", str(tmp_path))
        monkeypatch.setenv("ROBUSTQA_MRQA_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def group_ids_by_domain(examples):
    domains = {example.domain for example in examples}
    return {
        name: sorted(example.id for example in examples if example.domain == name)
        for name in domains
    }


def count_by_domain(examples):
    return {name: len(ids) for name, ids in group_ids_by_domain(examples).items()}


def test_directories_contain_the_papers_splits():
    target, source = map(load_dataset, download_papers_data())
    assert group_ids_by_domain(target.train) == {
        name: ids["train"] for name, ids in SPLIT_IDS.items()
    }
    assert group_ids_by_domain(target.val) == {name: ids["val"] for name, ids in SPLIT_IDS.items()}
    assert count_by_domain(target.test) == {"duorc": 20, "race": 20, "relation_extraction": 20}
    assert count_by_domain(source.train) == {"squad": 7, "newsqa": 7, "nat_questions": 7}
    assert count_by_domain(source.val) == {"squad": 20, "newsqa": 20, "nat_questions": 20}
    assert {(example.answers, example.spans) for example in [*target.test, *source.train]} == {
        (("Ice",), ((1, 4),))
    }


def test_source_sample_is_the_ids_with_the_lowest_hashes():
    ids = [f"train/SQuAD-{number}" for number in range(20)]
    ids.sort(key=lambda qid: hashlib.sha256(qid.encode()).hexdigest())
    assert group_ids_by_domain(load_dataset(download_papers_data()[1]).train)["squad"] == sorted(
        ids[:7]
    )


def test_complete_data_needs_no_request(server):
    directories = download_papers_data()
    server.requests.clear()
    assert download_papers_data() == directories
    assert server.requests == []


def test_unusable_cache_does_not_stop_the_download(server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROBUSTQA_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert download_papers_data() == download_papers_data()
    assert len(server.requests) == len(server.files)


def test_clearing_the_cache_deletes_every_split(tmp_path):
    download_papers_data()
    cache.clear_cache()
    assert list(tmp_path.rglob("*.jsonl")) == []


def test_truncated_response_is_retried(server):
    server.truncation_counts[RACE_PATH] = 1
    assert count_by_domain(load_dataset(download_papers_data()[0]).train)["race"] == 127
    assert server.requests.count(RACE_PATH) == 2


def test_failed_download_resumes_at_the_failed_archive(server):
    server.truncation_counts[RACE_PATH] = 3
    with pytest.raises(UserError, match="RACE.*again"):
        download_papers_data()
    assert count_by_domain(load_dataset(download_papers_data()[0]).train)["race"] == 127
    assert server.requests.count("/dev/DuoRC.ParaphraseRC.jsonl.gz") == 1


def test_interrupted_write_leaves_no_partial_file(server):
    with mock.patch("json.dumps", side_effect=["{}", KeyboardInterrupt]):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            download_papers_data()
    assert count_by_domain(load_dataset(download_papers_data()[0]).train)["duorc"] == 127
    assert len(server.requests) == len(server.files)


def test_file_with_a_wrong_checksum_is_discarded(server, tmp_path):
    server.files[RACE_PATH] = make_mrqa_archive(["other"])
    with pytest.raises(UserError, match="RACE.*MD5"):
        download_papers_data()
    assert [path for path in tmp_path.rglob("*") if "race" in path.name.lower()] == []


def test_listed_id_must_be_in_its_archive(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "IDS_FILE", tmp_path / "ids.json")
    download.IDS_FILE.write_text('{"duorc": {"train": ["absent"], "val": []}}')
    with pytest.raises(UserError, match="DuoRC.* lacks 1 "):
        download_papers_data()


def test_wrong_base_url_is_named(server):
    with pytest.raises(UserError, match="/elsewhere/dev/.*404"):
        download_papers_data(f"{server.url}/elsewhere")
    with pytest.raises(UserError, match="must start with http"):
        download_papers_data("127.0.0.1")


@pytest.mark.skipif(
    not COURSE_DIRECTORY.exists(), reason="needs the course's files in ../shared/data"
)
@pytest.mark.parametrize("split", ["train", "val"])
def test_listed_ids_match_the_course_files(split):
    for domain, ids in SPLIT_IDS.items():
        course = read_examples(COURSE_DIRECTORY / f"oodomain_{split}" / domain)
        assert ids[split] == sorted(example.id for example in course)
