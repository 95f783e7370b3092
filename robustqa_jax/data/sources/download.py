"""Downloads the papers' six MRQA datasets and writes the RobustQA splits."""

import gzip
import hashlib
import heapq
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from robustqa_jax import files
from robustqa_jax.errors import UserError
from robustqa_jax.storage import cache

logger = logging.getLogger(__name__)

DEFAULT_URL = "https://s3.us-east-2.amazonaws.com/mrqa/release/v2"
IDS_FILE = Path(__file__).with_name("robustqa_ids.json")
SOURCE_QUESTION_COUNT = 50_000
RETRY_COUNT = 2
_REQUIRED_BYTES = 2 << 30
MD5_SUMS = {
    "dev/DuoRC.ParaphraseRC": "b325c0ad2fa10e699136561ee70c5ddd",
    "dev/RACE": "ba8063647955bbb3ba63e9b17d82e815",
    "dev/RelationExtraction": "266be75954fcb31b9dbfa9be7a61f088",
    "dev/SQuAD": "05f3f16c5c31ba8e46ff5fa80647ac46",
    "dev/NewsQA": "5c188c92a84ddffe2ab590ac7598bde2",
    "dev/NaturalQuestionsShort": "c0347eebbca02d10d1b07b9a64efe61d",
    "train/SQuAD": "efd6a551d2697c20a694e933210489f8",
    "train/NewsQA": "182f4e977b849cb1dbfb796030b91444",
    "train/NaturalQuestionsShort": "e27d27bf7c49eb5ead43cef3f41de6be",
}
_TARGETS = {
    "duorc": "DuoRC.ParaphraseRC",
    "race": "RACE",
    "relation_extraction": "RelationExtraction",
}
_SOURCES = {"squad": "SQuAD", "newsqa": "NewsQA", "nat_questions": "NaturalQuestionsShort"}
_TRAIN_SPLITS, _VAL_SPLITS, _ALL_SPLITS = ("train",), ("val",), ("train", "val", "test")


class Archive(NamedTuple):
    """One MRQA file, and the splits of one domain that are drawn from it."""

    name: str
    role: str
    domain: str
    splits: tuple[str, ...]

    def get_output_paths(self, root: Path) -> dict[str, Path]:
        return {split: root / self.role / split / f"{self.domain}.jsonl" for split in self.splits}

    def is_extracted(self, root: Path) -> bool:
        return all(map(os.path.exists, self.get_output_paths(root).values()))


ARCHIVES = (
    *(Archive(f"dev/{name}", "target", domain, _ALL_SPLITS) for domain, name in _TARGETS.items()),
    *(Archive(f"dev/{name}", "source", domain, _VAL_SPLITS) for domain, name in _SOURCES.items()),
    *(
        Archive(f"train/{name}", "source", domain, _TRAIN_SPLITS)
        for domain, name in _SOURCES.items()
    ),
)


def download_papers_data(base_url: str | None = None) -> tuple[Path, Path]:
    """Returns the target and source directories in the cache, after downloading missing files."""
    import filelock

    base_url = base_url or os.environ.get("ROBUSTQA_MRQA_URL") or DEFAULT_URL
    if not base_url.lower().startswith(("http://", "https://")):
        raise UserError(f"--base_url must start with http:// or https://, not {base_url!r}.")
    for root in cache.get_dataset_directories():  # A complete copy may be read-only.
        if all(archive.is_extracted(root) for archive in ARCHIVES):
            return root / "target", root / "source"
    try:
        root = cache.get_cache_directory(cache.DATASETS_KIND, _REQUIRED_BYTES)
        with filelock.FileLock(root / ".lock"):  # Concurrent runs share one download.
            for archive in ARCHIVES:
                if not archive.is_extracted(root):
                    directory = root / ".partial-downloads"
                    _write_splits(archive, _download_archive(archive, base_url, directory), root)
                    shutil.rmtree(directory)
    except OSError as error:
        raise UserError(f"Cannot store the data: {error}. Set ROBUSTQA_CACHE.") from error
    return root / "target", root / "source"


def _download_archive(archive: Archive, base_url: str, directory: Path) -> Path:
    import pooch
    import requests

    name, md5 = f"{archive.name}.jsonl.gz", MD5_SUMS[archive.name]
    store = pooch.create(
        directory, base_url, registry={name: f"md5:{md5}"}, retry_if_failed=RETRY_COUNT
    )
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)
    try:
        return Path(store.fetch(name, downloader=downloader))
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else error.response.status_code
        raise UserError(
            f"Cannot download {store.get_url(name)} ({cause}). Run the command again to resume, or "
            "specify a mirror with --base_url or ROBUSTQA_MRQA_URL."
        ) from error
    except ValueError as error:
        raise UserError(
            f"{store.get_url(name)} does not have the published MD5 sum {md5}, so it was discarded."
        ) from error


def _read_passages(path: Path) -> Iterator[dict[str, Any]]:
    with gzip.open(path) as lines:
        yield from (record for record in map(json.loads, lines) if "qas" in record)


def _assign_ids_to_splits(archive: Archive, ids: set[str]) -> dict[str, set[str]]:
    """Returns the question ids of each of the archive's splits."""
    if archive.splits == _VAL_SPLITS:
        return {"val": ids}
    if archive.splits == _TRAIN_SPLITS:
        # Ranking by a hash draws the same sample on every machine and Python version.
        sampled_ids = heapq.nsmallest(
            SOURCE_QUESTION_COUNT, ids, key=lambda qid: hashlib.sha256(qid.encode()).digest()
        )
        return {"train": set(sampled_ids)}
    listed_ids = json.loads(IDS_FILE.read_bytes())[archive.domain]
    train, val = set(listed_ids["train"]), set(listed_ids["val"])
    if missing_ids := (train | val) - ids:
        raise UserError(f"{archive.name} lacks {len(missing_ids)} of RobustQA's questions.")
    return {"train": train, "val": val, "test": ids - train - val}


def _write_splits(archive: Archive, path: Path, root: Path) -> None:
    """Writes an archive's splits as MRQA JSONL, without the token lists that dominate its size."""
    ids = _assign_ids_to_splits(
        archive, {qa["qid"] for passage in _read_passages(path) for qa in passage["qas"]}
    )
    for split, output_path in archive.get_output_paths(root).items():
        with (
            files.write_atomically(output_path) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as lines,
        ):
            for passage in _read_passages(path):
                qas = [
                    {key: qa[key] for key in ("qid", "question", "answers", "detected_answers")}
                    for qa in passage["qas"]
                    if qa["qid"] in ids[split]
                ]
                if qas:
                    print(json.dumps({"context": passage["context"], "qas": qas}), file=lines)
        logger.info("Wrote %d questions to %s", len(ids[split]), output_path)
