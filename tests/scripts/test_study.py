"""The studies of docs/results.md."""

import numpy as np
import pytest

from robustqa_jax import UserError
from robustqa_jax.config import validate_config
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.evaluation.predictions import score_file
from scripts.study import StudyOptions, run_study
from scripts.study_plans import STUDIES, PlotSpec, Row, Study
from scripts.study_records import (
    RECORDS_DIRECTORY,
    QuestionGroups,
    RunKey,
    StudyRecord,
    add_record,
    get_nondefault_fields,
    read_records,
)
from scripts.study_tables import format_table, write_plot
from tests.conftest import ROOT, SAMPLE

RECORD_PATHS = sorted(RECORDS_DIRECTORY.glob("*.jsonl"))


def make_record(row_name, seed, f1, settings=None):
    """A run with the same `f1` on 10 questions, each from a different passage."""
    key = RunKey(row_name, "default", seed, settings or {}, {})
    return StudyRecord(key, QuestionGroups(["domain"] * 10, list(range(10))), [f1] * 10, 0.0, {})


@pytest.mark.parametrize("name", STUDIES)
def test_every_row_is_a_valid_config(name):
    rows, plot = STUDIES[name].rows, STUDIES[name].plot
    row_names = {row.name for row in rows}
    assert not plot or all(set(series.values()) <= row_names for series in plot.series.values())
    for row in rows:
        assert row.baseline in {"", *row_names}
        for short in (False, True):
            validate_config(row.build_config(short).resolve())


@pytest.mark.parametrize("path", RECORD_PATHS, ids=lambda path: path.stem)
def test_results_page_contains_the_recorded_table(path):
    table = format_table(STUDIES[path.stem.removesuffix("-short")], read_records(path))
    assert table in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", RECORD_PATHS, ids=lambda path: path.stem)
def test_recorded_settings_match_the_current_configs(path):
    study = STUDIES[path.stem.removesuffix("-short")]
    configs = {row.name: row.build_config(path.stem.endswith("-short")) for row in study.rows}
    for key in (record.key for record in read_records(path)):
        layers = configs[key.row].with_overrides(study.decoders[key.decoder])
        assert key.settings == get_nondefault_fields(layers), key.row


@pytest.mark.parametrize(
    ("baseline_f1", "expected_difference"),
    [({0: 50}, "+10.0 ["), ({1: 40, 2: 60}, "+10.0 [+10.0, +10.0]")],
    ids=["single_seed_is_repeated", "equal_seeds_are_paired"],
)
def test_seed_pairing(baseline_f1, expected_difference):
    study = Study([Row("No adaptation", "reptile"), Row("Trained", "reptile")])
    records = [make_record("No adaptation", seed, f1) for seed, f1 in baseline_f1.items()]
    records += [make_record("Trained", seed, f1) for seed, f1 in {2: 70, 0: 60, 1: 50}.items()]
    expected = f"| Trained | No adaptation | 3 | 60.0 ± 10.0 | {expected_difference}"
    assert expected in format_table(study, records)


def test_new_settings_replace_only_the_records_of_their_row(tmp_path):
    path = tmp_path / "records.jsonl"
    records = [make_record(name, seed, 50) for name in ("First", "Second") for seed in (0, 1)]
    for record in records:
        add_record(path, record)
    assert read_records(path) == records
    replacement = make_record("Second", 0, 60, {"meta.steps": 9})
    add_record(path, replacement)
    assert read_records(path) == [*records[:2], replacement]


def test_study_records_scores_and_skips_recorded_runs(tiny_overrides, tmp_path):
    data_path, records_path = tmp_path / "one_file.json", tmp_path / "records.jsonl"
    write_squad(load_dataset(SAMPLE).train, data_path)
    rows = [
        Row("No adaptation", "reptile", tiny_overrides | {"meta.steps": 0, "meta.epochs": 0}),
        Row("Trained", "reptile", tiny_overrides | {"data.labels_per_domain": 16}),
    ]
    study = Study(rows, splits_data=True)

    def run_and_read_records(workdir, seed_count):
        options = StudyOptions(str(data_path), "", False, seed_count, tmp_path / workdir)
        run_study(study, rows, options, records_path)
        return read_records(records_path)

    first_records = run_and_read_records("first", 1)
    records = run_and_read_records("second", 2)
    assert records[:2] == first_records and [record.key.seed for record in records] == [0, 0, 1]
    split_directory = tmp_path / "second" / "data"
    (run_directory,) = (tmp_path / "second").glob("*,*")
    dataset = load_dataset(split_directory)
    assert not {example.context for example in dataset.train} & {
        example.context for example in dataset.val
    }
    scores = score_file(split_directory, run_directory / "predictions" / "val.jsonl")
    assert np.mean(records[2].f1) == pytest.approx(scores["f1"], abs=0.01)

    plot = PlotSpec("labels", {"Measured": {16: "Trained"}, "Pending": {16: "Not recorded"}})
    write_plot(plot, study, records, tmp_path / "plot.svg")
    svg = (tmp_path / "plot.svg").read_text()
    assert ">Measured<" in svg and ">Pending<" not in svg

    write_squad(load_dataset(SAMPLE).val, data_path)
    with pytest.raises(UserError, match="other --data"):
        run_and_read_records("third", 1)
