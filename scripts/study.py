"""Runs a study of docs/results.md, records each run in docs/results/, and prints its table.

    python -m scripts.study papers --data=ROBUSTQA --source=SOURCE [--short] [--seeds=3]
    python -m scripts.study papers       # Without --data, prints the recorded results.

A run that is already recorded with the same settings is skipped.
"""

import itertools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app, flags

from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.errors import UserError
from robustqa_jax.experiment.corpus import sample_per_domain
from robustqa_jax.experiment.run import execute_run, plan_run
from robustqa_jax.experiment.run_cache import RunCache
from robustqa_jax.experiment.setup import create_experiment
from robustqa_jax.reporting.run_records import RunRecord
from robustqa_jax.storage.cache import make_key
from robustqa_jax.storage.run_directory import RunDirectory, escape_path_component
from scripts import study_records, study_tables
from scripts.study_plans import LABEL_COUNTS, STUDIES, Row, Study
from scripts.study_records import QuestionGroups, RunKey, StudyRecord

_VAL_QUESTION_COUNT = 500
_METADATA_KEYS = ("windows", "train_seconds", "decode", "devices", "dtype")

logger = logging.getLogger("robustqa_jax.study")


class StudyOptions(NamedTuple):
    data_path: str
    source_path: str
    short: bool
    seed_count: int
    workdir: Path


def split_by_passage(path: str, output_directory: Path) -> str:
    """Writes train and val splits of `path` that share no passage, and returns their directory."""
    dataset = load_dataset(path, hold_out=0.5)
    answerable = [example for example in dataset.train if example.spans]
    for split, examples, count in (
        ("train", answerable, max(LABEL_COUNTS)),
        ("val", dataset.val, _VAL_QUESTION_COUNT),
    ):
        sample = [examples[index] for index in sample_per_domain(examples, count, seed=0)]
        write_squad(sample, output_directory / f"{split}.json")
    return str(output_directory)


def run_study(study: Study, rows: Sequence[Row], options: StudyOptions, records_path: Path) -> None:
    """Validates every run of `rows` that is not recorded, then executes and records each."""
    data_path = options.data_path
    if study.splits_data:
        data_path = split_by_passage(data_path, options.workdir / "data")
    combinations = list(itertools.product(range(options.seed_count), rows, study.decoders))
    cache, pending_runs = RunCache(len(combinations)), []
    for seed, row, decoder in combinations:
        if row.uses_source and not options.source_path:
            raise UserError(f"The row {row.name!r} requires --source.")
        layers = row.build_config(options.short).with_overrides(study.decoders[decoder])
        source_path = options.source_path if row.uses_source else ""
        overrides = {"data.target": data_path, "data.source": source_path, "seed": seed}
        experiment = create_experiment(layers.with_overrides(overrides), cache)
        hashes = {
            name: digest
            for name, digest in experiment.identity.items()
            if name in ("data", "source")
        }
        key = RunKey(row.name, decoder, seed, study_records.get_nondefault_fields(layers), hashes)
        if not study_records.is_recorded(records_path, key):
            plan = plan_run(experiment)
            if plan.stages or seed == 0:  # Without training, every seed has the same result.
                pending_runs.append((key, plan))
    for run_number, (key, plan) in enumerate(pending_runs, 1):
        logger.info("Run %d of %d: %s, seed %d", run_number, len(pending_runs), key.row, key.seed)
        name = escape_path_component(f"{key.row},{key.seed},{make_key(tuple(key))[:8]}")
        directory = RunDirectory(options.workdir / name)
        execute_run(plan, directory, keep_model=False)
        record = create_record(key, RunRecord(directory.path, key.seed))
        study_records.add_record(records_path, record)


def create_record(key: RunKey, run: RunRecord) -> StudyRecord:
    f1, em = run.after.scores.T
    questions = QuestionGroups(
        domains=[example.domain for example in run.questions.examples],
        passages=np.unique(run.questions.passage_groups, return_inverse=True)[1].tolist(),
    )
    return StudyRecord(
        key,
        questions,
        f1=[float(f"{score:.4g}") for score in f1],
        em=float(em.mean()),
        metadata={name: run.results[name] for name in _METADATA_KEYS},
    )


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 2 or arguments[1] not in STUDIES:
        sys.exit(f"Expected one study name: {', '.join(STUDIES)}.")
    args = flags.FLAGS
    study, name = STUDIES[arguments[1]], arguments[1] + ("-short" if args.short else "")
    row_names = [row.name for row in study.rows]
    if unknown_names := set(args.row) - set(row_names):
        sys.exit(f"--row must be one of {'; '.join(row_names)}, not {unknown_names.pop()!r}.")
    records_path = Path(args.records, f"{name}.jsonl")
    if args.data:
        selected_names = {study.baseline, *(args.row or row_names)}
        rows = [row for row in study.rows if row.name in selected_names]
        workdir = Path(args.workdir, name)
        options = StudyOptions(args.data, args.source, args.short, args.seeds, workdir)
        try:
            run_study(study, rows, options, records_path)
        except UserError as error:
            sys.exit(str(error))
    if not (records := study_records.read_records(records_path)):
        sys.exit(f"{records_path} has no records. Pass --data to run the study.")
    print(study_tables.format_table(study, records))
    if study.plot:
        study_tables.write_plot(study.plot, study, records, records_path.with_suffix(".svg"))


if __name__ == "__main__":
    flags.DEFINE_string("data", "", "The target data; for `amazon` and `covid`, a single file.")
    flags.DEFINE_string("source", "", "The source data, for the rows that use it.")
    flags.DEFINE_bool("short", False, "Use the reduced settings, which are feasible on a CPU.")
    flags.DEFINE_integer("seeds", 3, "The number of seeds per row.", 1)
    flags.DEFINE_multi_string("row", [], "Run only this row. Repeat for several rows.")
    flags.DEFINE_string("workdir", "runs/studies", "The parent of the run directories.")
    flags.DEFINE_string(
        "records", str(study_records.RECORDS_DIRECTORY), "The directory of the record files."
    )
    app.run(main)
