import csv
import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from robustqa_jax.errors import UserError
from robustqa_jax.reporting.comparison import (
    build_candidate_table,
    format_run_table,
    format_sweep_table,
    write_sweep_csv,
)
from tests.conftest import ROOT
from tests.reporting.synthetic_runs import build_examples, write_run, write_sweep


def find_rows(table, name):
    """Returns the cells of each row with this name."""
    lines = [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]
    return [cells[1:] for cells in lines if cells[0] == name]


@pytest.fixture
def sweep(tmp_path):
    return write_sweep(
        tmp_path / "sweep",
        [
            ({"k": 1}, seed, {"correct": range(10 + seed), "train_seconds": [99, 10, 10][seed]})
            for seed in range(3)
        ]
        + [
            ({"k": 3}, seed, {"correct": range(32 + seed), "train_seconds": 20})
            for seed in range(3)
        ]
        + [({"k": 5}, 0, "diverged"), ({"k": 5}, 1, {"correct": range(1, 33)})]
        + [({"k": 5}, 2, "unfinished"), ({"k": 7}, 0, "diverged")],
    )


def test_run_table_has_domains_pooled_and_macro_scores(tmp_path):
    table = format_run_table(write_run(tmp_path, range(1, 31)))
    assert find_rows(table, "mills")[0][:5] == ["10", "100.00", "90.00", "100.00", "90.00"]
    assert find_rows(table, "mills")[0][5].endswith("no clear difference")
    assert find_rows(table, "ports")[0][5].endswith("clearly better")
    assert find_rows(table, "pooled")[0][:3] == ["40", "25.00", "75.00"]
    assert find_rows(table, "macro mean")[0][:2] == ["50.00", "80.00"]
    assert "F1 increased by 50.0" in table
    assert "Selected" not in table


def test_a_regression_and_too_few_passages_are_reported(tmp_path):
    assert "F1 decreased by 25.0" in format_run_table(write_run(tmp_path / "worse", []))
    table = format_run_table(
        write_run(tmp_path / "tiny", range(4), correct_before=[], examples=build_examples(4))
    )
    assert "too few passages to tell" in table
    assert "inf" not in table


def test_selected_scores_are_marked_everywhere(tmp_path):
    write_sweep(tmp_path, [({"k": 1}, 0, {"correct": range(20), "selected_on": "val"})])
    assert len(find_rows(format_sweep_table(tmp_path), "k=1 *")) == 2
    assert "* Selected on val" in format_sweep_table(tmp_path)
    assert "* Selected on val" in format_run_table(tmp_path / "run0")
    with write_sweep_csv(tmp_path).open() as file:
        assert next(csv.DictReader(file))["selected_on"] == "val"


def test_sweep_table_has_scores_costs_and_differences(sweep):
    table = format_sweep_table(sweep)
    assert find_rows(table, "unadapted") == [["25.00", "25.00"]]
    scores, differences = find_rows(table, "k=1")
    assert scores == ["3", "27.50 ± 2.50", "27.50 ± 2.50", "640", "10.0", "reference"]
    assert differences[0].endswith("no clear difference")
    assert differences[1].startswith("-55.0") and differences[1].endswith("clearly worse")
    scores, differences = find_rows(table, "k=3")
    assert scores[-1] == "+2.000"  # F1 is 200% higher, for 100% more time.
    assert differences[0].endswith("clearly better") and differences[1] == "best"
    assert "fastest point, k=1" in " ".join(table.split())


def test_failed_runs_are_listed_and_finished_runs_pair_by_seed(sweep):
    table = format_sweep_table(sweep)
    scores, differences, *failures = find_rows(table, "k=5")
    assert scores[:2] == ["1 of 3", "80.00"] and scores[-1] == "-"
    assert differences[1].startswith("-2.5")  # Against the best point's seed 1, not its seed 0.
    assert failures == [["diverged", "0"], ["unfinished", "2"]]
    assert find_rows(table, "k=7") == [["diverged", "0"]]


def test_long_names_are_wrapped_and_escaped(tmp_path):
    values = {"meta.inner_lr": 3e-05, "model.name": "[red]some/" + "long" * 30 + "\x1b[2J"}
    runs = [(values | {"k": k}, 0, {"correct": range(k)}) for k in (11, 12)]
    table = format_sweep_table(write_sweep(tmp_path, runs))
    assert max(map(len, table.splitlines())) <= 120
    assert table.count("no clear difference") == 3
    assert "[red]" in table and "\x1b" not in table


def test_runs_on_other_questions_are_not_paired(tmp_path):
    other = {"correct": range(30), "examples": build_examples(question="Whose is it?")}
    write_sweep(tmp_path, [({"k": 1}, 0, {"correct": range(12)}), ({"k": 2}, 0, other)])
    table = format_sweep_table(tmp_path)
    assert "different val data" in table
    assert find_rows(table, "k=1")[1][1] == find_rows(table, "k=2")[1][1] == "best"


def test_sweep_csv_has_a_row_for_each_run(sweep, monkeypatch):
    monkeypatch.chdir(sweep.parent)
    with write_sweep_csv(Path("sweep")).open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows[6:9]] == ["diverged", "finished", "unfinished"]
    assert rows[6]["f1"] == rows[6]["em"] == ""
    row = rows[4]
    assert (row["k"], row["seed"], row["seconds"], row["windows"]) == ("3", "1", "12.0", "640")
    assert Path(row["workdir"]).is_absolute()
    assert float(row["f1"]) == json.loads(Path(row["workdir"], "results.json").read_text())["f1"]


def test_sweep_csv_keeps_numbers_and_escapes_formulas(tmp_path):
    write_sweep(tmp_path, [({"name": "=1+1", "shift": -1}, 0, "diverged")])
    assert write_sweep_csv(tmp_path).read_text().splitlines()[1].startswith("'=1+1,-1,0,")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("results.json", "{", "results.json is corrupt"),
        ("results.json", "{}", "'f1' is missing"),
        ("predictions/val.jsonl", "", "'q0' is missing"),
    ],
)
def test_a_corrupt_file_is_named(tmp_path, name, content, message):
    (write_run(tmp_path, []) / name).write_text(content)
    with pytest.raises(UserError, match=message):
        format_run_table(tmp_path)


def test_tables_need_neither_jax_nor_matplotlib():
    code = "import sys, robustqa_jax.reporting.comparison\n"
    code += "print({'jax', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"set()"


def test_tables_show_answerable_f1_and_the_abstention_rate(tmp_path):
    examples = build_examples()
    examples[16:] = [
        dataclasses.replace(example, answers=(), spans=()) for example in examples[16:]
    ]
    outcome = {"correct": range(4), "examples": examples, "wrong_span": (0, 0)}
    write_sweep(tmp_path, [({"k": 1}, 0, outcome)])
    table = format_run_table(tmp_path / "run0")
    assert find_rows(table, "answerable")[0][:3] == ["16", "62.50", "25.00"]
    assert "Abstention rate: 75% before, 90% after. Always abstaining scores 60.0 F1." in table
    assert find_rows(format_sweep_table(tmp_path), "k=1")[0][3:5] == ["25.00", "90%"]
    with write_sweep_csv(tmp_path).open() as file:
        (row,) = csv.DictReader(file)
    assert (row["has_answer_f1"], row["abstention_rate"]) == ("25.0", "0.9")


def test_a_point_is_labelled_with_its_actual_label_count(tmp_path):
    runs = [
        (
            {"data.labels_per_domain": requested},
            0,
            {
                "correct": [],
                "labels_per_domain": {"a": min(requested, 127), "b": min(requested, 50)},
            },
        )
        for requested in (16, 256, 512)
    ]
    table = format_sweep_table(write_sweep(tmp_path, runs))
    assert "512" not in table and "256" not in table
    assert find_rows(table, "data.labels_per_domain=127")[0][3] == "50 to 127"
    with write_sweep_csv(tmp_path).open() as file:
        rows = [(row["data.labels_per_domain"], row["labels"]) for row in csv.DictReader(file)]
    assert rows == [("16", "32"), ("127", "177"), ("127", "177")]


def test_near_duplicate_passages_count_once_in_an_interval(tmp_path):
    examples = [
        dataclasses.replace(
            example, id=f"{example.id}.{copy}", context=example.context + " " * copy
        )
        for example in build_examples(5)
        for copy in range(8)
    ]
    table = format_run_table(write_run(tmp_path, range(40), correct_before=[], examples=examples))
    assert find_rows(table, "pooled")[0][-1] == "+100.0 too few passages to tell"


def test_a_long_rejection_reason_does_not_displace_the_scores():
    entry = {"name": "word " * 12, "f1": 58.3, "gain": 44.4, "interval": [32.2, 56.5]}
    entry |= {"has_answer": {"f1": 10.0}, "abstention_rate": 0.8, "rejection_reason": "cause " * 15}
    start = entry | {"name": "no adaptation"}
    table = str(build_candidate_table({"winner": "no adaptation", "candidates": [start, entry]}))
    assert (table.count("word"), table.count("cause"), table.count("58.30")) == (12, 15, 2)
    assert "+44.4 [+32.2, +56.5]" in table
