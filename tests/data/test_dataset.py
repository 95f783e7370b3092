import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest

from robustqa_jax.data.check import check
from robustqa_jax.data.dataset import (
    compute_fingerprint,
    format_summary,
    load_dataset,
    stream_examples,
)
from robustqa_jax.data.diagnostics import DiagnosticKind
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.errors import UserError
from robustqa_jax.evaluation.predictions import score_file
from tests.conftest import ROOT
from tests.data.formats.serializers import to_arrow, to_csv, to_xlsx

REAL_DATA = ROOT.parent / "shared" / "data"


def create_data_directory(root, *names):
    for name in names:
        file = root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"id,context,question,answer\n1,Ice in {name},What?,Ice\n")
    return root


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.csv b README.md .DS_Store ~$a.xlsx", {"train": "a b"}),
        ("train/a dev/a test/b train/README", {"train": "a", "val": "a", "test": "b"}),
        ("oodomain_train/a oodomain_val/a indomain_train/b", {"train": "a", "val": "a"}),
        ("train.csv val.csv test.csv", {"train": "law", "val": "law", "test": "law"}),
        ("train-v1.1.json dev-v1.1.json", {"train": "law", "val": "law"}),
        ("train-00000-of-00001.parquet validation-00000-of-00001", {"train": "law", "val": "law"}),
        ("a_train.csv b_train.csv a_dev.csv", {"train": "a b", "val": "a"}),
        ("blood_test.csv news.csv", {"train": "blood_test news"}),
        ("train/dog_training val/dog_training", {"train": "dog_training", "val": "dog_training"}),
    ],
)
def test_directory_determines_splits_and_domains(tmp_path, names, expected):
    dataset = load_dataset(create_data_directory(tmp_path / "law", *names.split()))
    domains = {
        name: " ".join(example.domain for example in split)
        for name, split in dataset.splits.items()
    }
    assert domains == expected


def test_unused_entries_are_reported_or_rejected(tmp_path):
    dataset = load_dataset(
        create_data_directory(tmp_path / "a", "train/x", "train/old/y", "extra.csv")
    )
    assert [Path(name).name for name in dataset.diagnostics[DiagnosticKind.SKIPPED]] == [
        "extra.csv",
        "old",
    ]
    with pytest.raises(UserError, match="but not: news.csv"):
        load_dataset(create_data_directory(tmp_path / "b", "val.csv", "news.csv"))
    with pytest.raises(UserError, match="no data files"):
        load_dataset(create_data_directory(tmp_path / "c", "README.md"))
    with pytest.raises(UserError, match="does not exist"):
        stream_examples(tmp_path / "absent")


def test_ids_are_unique_across_the_files_of_a_split(tmp_path):
    directory = create_data_directory(tmp_path, "train/a", "val/a", "val/b")
    dataset = load_dataset(directory)
    assert [example.id for example in dataset.train + dataset.val] == ["1", "1", "1#2"]
    assert list(stream_examples(directory)) == dataset.val
    assert "repeated ids: 1 (1)" in format_summary(dataset)


def test_equal_passages_share_one_string(tmp_path):
    rows = [f"Passage {index % 50},Question {index}" for index in range(100)]
    (tmp_path / "qa").write_text("\n".join(["context,question", *rows]))
    assert len({id(example.context) for example in load_dataset(tmp_path / "qa").train}) == 50


def test_test_split_may_lack_a_mapped_answer_column(tmp_path):
    (tmp_path / "train.csv").write_text("context,question,Gold\nIce melts.,What?,Ice\n")
    (tmp_path / "test.csv").write_text("context,question\nWax melts.,What?\n")
    dataset = load_dataset(tmp_path, columns={"answer": "Gold"})
    assert (dataset.train[0].answers, dataset.test[0].labelled) == (("Ice",), False)


def save_arrow_dataset(directory, *shard_ids):
    """Writes the files that `datasets.Dataset.save_to_disk` writes, and a cache file."""
    directory.mkdir(parents=True)
    names = [f"data-{index:05}-of-{len(shard_ids):05}.arrow" for index in range(len(shard_ids))]
    for name, example_id in zip([*names, "cache-1f.arrow"], [*shard_ids, "cached"], strict=True):
        row = {"id": example_id, "context": "Ice melts.", "question": "What?", "answers": ["Ice"]}
        (directory / name).write_bytes(to_arrow(pyarrow.ipc.new_stream, row))
    state = {"_data_files": [{"filename": name} for name in names]}
    (directory / "state.json").write_text(json.dumps(state))
    (directory / "dataset_info.json").write_text("{}")


def test_saved_dataset_and_dataset_dict(tmp_path):
    save_arrow_dataset(tmp_path / "law" / "train", "a", "b")
    save_arrow_dataset(tmp_path / "law" / "validation", "c")
    (tmp_path / "law" / "dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    dataset = load_dataset(tmp_path / "law")
    assert [(example.id, example.domain) for example in dataset.train] == [
        ("a", "law"),
        ("b", "law"),
    ]
    assert [(example.id, example.domain, example.spans) for example in dataset.val] == [
        ("c", "law", ((0, 3),))
    ]
    save_arrow_dataset(tmp_path / "domains" / "news", "d")
    for path in tmp_path / "domains", tmp_path / "domains" / "news":
        assert [(example.id, example.domain) for example in load_dataset(path).train] == [
            ("d", "news")
        ]


def test_optional_columns_fall_back_to_the_default_names(tmp_path):
    (tmp_path / "a.csv").write_text("title,Frage,Gold,answer\nIce melts.,What?,Ice,melts\n")
    (tmp_path / "b.csv").write_text("context,question,answer\nIce melts.,What?,Ice\n")
    example = Example("1", "c", "What?", "Ice melts.", ("Ice",), ((0, 3),))
    write_squad([example], tmp_path / "c.json")  # Its articles have a `title` too.
    columns = {"context": "title", "question": "Frage", "answer": "Gold"}
    examples = load_dataset(tmp_path, columns=columns, columns_optional=True).train
    assert [(example.context, example.question, example.answers) for example in examples] == [
        ("Ice melts.", "What?", ("Ice",))
    ] * 3
    with pytest.raises(UserError, match="b.csv, line 1: no column"):
        load_dataset(tmp_path, columns=columns)


def write_answers_table(path, answers):
    rows = [[index, f"Ice {index}", "What?", answer] for index, answer in enumerate(answers)]
    path.write_text(to_csv(["id", "context", "question", "answer"], *rows), newline="")
    return path


def test_unfinished_table_requires_blank_answers_for_training(tmp_path, caplog):
    data = write_answers_table(tmp_path / "qa.csv", ["Ice"] * 20 + [""] * 10)
    message = "qa.csv, line 22: the last 10 of 30 answers are blank"
    with pytest.raises(UserError, match=f"{message}.*--blank_answers=unlabelled"):
        load_dataset(data, for_training=True)
    with pytest.raises(UserError, match=message):
        check(data, out=tmp_path / "clean.json")
    assert message in check(data)
    assert len(list(stream_examples(data))) == 30
    (tmp_path / "answers.json").write_text(json.dumps(dict.fromkeys(range(30), "Ice")))
    for blank_answers, labelled_count in ("unlabelled", 20), ("unanswerable", 30):
        examples = load_dataset(data, for_training=True, blank_answers=blank_answers).train
        assert sum(example.labelled for example in examples) == labelled_count
        assert message not in check(data, blank_answers=blank_answers)
        result = score_file(data, tmp_path / "answers.json", blank_answers=blank_answers)
        assert result["f1"] == pytest.approx(100 * 20 / labelled_count)
    assert message not in caplog.text
    score_file(data, tmp_path / "answers.json")
    assert message in caplog.text


@pytest.mark.parametrize(
    ("answers", "unanswerable_count"),
    [
        (["Ice"] * 20 + [""] * 3, 3),
        (["", "", "", "Ice"] * 10 + [""] * 6, 36),
        ([""] * 20 + ["Ice"], 20),
        (["Ice"] * 20 + ["N/A"] * 10, 10),
        ([""] * 20, 0),
    ],
)
def test_finished_or_unlabelled_table_is_accepted(tmp_path, answers, unanswerable_count):
    dataset = load_dataset(write_answers_table(tmp_path / "qa.csv", answers), for_training=True)
    assert sum(example.unanswerable for example in dataset.train) == unanswerable_count


def test_unfinished_sheet_is_detected_before_a_finished_one(tmp_path):
    header, labelled_row = ["context", "question", "answer"], ["Ice melts.", "What?", "Ice"]

    def add_finished_sheet(sheet):
        finished = sheet.parent.create_sheet("Finished")
        finished.append(header)
        finished.append(labelled_row)

    rows = [header, *[labelled_row] * 5, *[labelled_row[:2]] * 10]
    (tmp_path / "qa.xlsx").write_bytes(to_xlsx(*rows, edit_sheet=add_finished_sheet))
    with pytest.raises(UserError, match="sheet Sheet, row 7: the last 10 of 15"):
        load_dataset(tmp_path / "qa.xlsx", for_training=True)


def test_one_passage_cannot_be_split(tmp_path):
    with pytest.raises(UserError, match="none can be held out"):
        load_dataset(create_data_directory(tmp_path, "a"), hold_out=0.2)


def test_fingerprint_equals_the_value_in_stored_runs():
    example = Example("1", "a", "What?", "Ice melts.", ("Ice",), ((0, 3),))
    assert compute_fingerprint([example]) == "8d7b0050223beba9"


def test_fingerprint_depends_on_every_field():
    base = Example("1", "a", "What?", "Ice melts.", ("Ice",), ((0, 3),))
    changes = {"id": "2", "domain": "b", "question": "Who?", "context": "Ice"}
    changes |= {"answers": (), "spans": (), "labelled": False}
    variants = [dataclasses.replace(base, **{field: value}) for field, value in changes.items()]
    assert (
        len(
            {
                compute_fingerprint([example])
                for example in (base, dataclasses.replace(base), *variants)
            }
        )
        == 8
    )


@pytest.mark.parametrize("name", ["out.json", "out.json.gz"])
def test_written_squad_reads_back_to_the_same_examples(tmp_path, name):
    context = " Ice\r\nmelts 🍵."
    examples = [
        Example("1", "a", "What?", context, ("Ice", "frost"), ((1, 4),)),
        Example("2", "a", "What?", context, ("frost",), ((1, 4),)),
        Example("3", "b", "What?", context, ("frost",)),
        Example("4", "a", "Who?", context),
        Example("5", "a", "Why?", "", labelled=False),
    ]
    write_squad(examples, tmp_path / name)
    assert list(read_examples(tmp_path / name)) == examples


def test_check_reports_and_writes_repairs(tmp_path):
    data, out = tmp_path / "qa.csv", tmp_path / "clean.json"
    data.write_text(
        "id,context,question,answer,answer_2,answer_start\n"
        "a,Old ice melts.,What?,ice,frost,2\nb,Old ice melts.,Who?,,,\n"
    )
    report = check(data, out=out)
    for line in (
        "repaired offsets: 1",
        f"can't be placed: 1 (a at {data}, line 2)",
        "unanswerable questions: 1",
    ):
        assert line in report
    assert f"columns of {data}: question=question, context=context, answer=answer," in report
    assert json.loads(out.read_text())["data"][0]["paragraphs"][0]["qas"][0]["answers"] == [
        {"text": "ice", "answer_start": 4},
        {"text": "frost", "answer_start": -1},
    ]
    for invalid_out, message in (
        (out, "would overwrite the input"),
        (tmp_path / "x.csv", "end in .json"),
    ):
        with pytest.raises(UserError, match=message):
            check(out, out=invalid_out)


def test_check_writes_one_file_per_split(tmp_path):
    data = create_data_directory(tmp_path / "data", "train/a", "val/a")
    (data / "val" / "b").write_text((data / "train" / "a").read_text())
    assert "passages shared by train and val: 1" in check(data, out=tmp_path / "clean.json")
    assert load_dataset(tmp_path / "clean").splits == load_dataset(data).splits


def test_check_and_score_import_no_large_library():
    script = (
        "import sys, robustqa_jax.data.check, robustqa_jax.evaluation.predictions;"
        "print({'jax', 'numpy', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"set()"


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the public data sets are not available")
@pytest.mark.parametrize(
    ("name", "questions", "unanswerable", "repaired", "unaligned"),
    [
        ("formats/haystack_export.json", 380, 0, 12, 0),
        ("formats/squad_v2.json", 626, 333, 0, 0),
        ("formats/hf_flat.jsonl", 300, 0, 0, 0),
        ("formats/subjqa.csv", 261, 162, 17, 2),
        ("formats/mrqa_irregular.jsonl", 17, 0, 0, 0),
        ("unseen/covid_qa.json", 1380, 0, 234, 0),
        ("unseen/amazon_reviews.json", 9885, 0, 0, 0),
        ("indomain/val/squad.jsonl.gz", 10507, 0, 0, 0),
        ("robustqa/oodomain_test", 4360, 0, 0, 0),
    ],
)
def test_counts_of_public_datasets(tmp_path, name, questions, unanswerable, repaired, unaligned):
    dataset = load_dataset(REAL_DATA / name)
    assert len({example.id for example in dataset.train}) == questions
    assert sum(example.unanswerable for example in dataset.train) == unanswerable
    assert len(dataset.diagnostics[DiagnosticKind.REPAIRED]) == repaired
    assert len(dataset.diagnostics[DiagnosticKind.UNALIGNED]) == unaligned
    write_squad(dataset.train, tmp_path / "clean.json")
    clean = load_dataset(tmp_path / "clean.json")
    assert clean.train == dataset.train
    assert not clean.diagnostics[DiagnosticKind.REPAIRED]
