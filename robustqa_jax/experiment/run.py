"""One run: its stages in order, its scores, and the files of its run directory."""

import collections
import contextlib
import dataclasses
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax
from etils import epath

from robustqa_jax.config import LayeredConfig
from robustqa_jax.data.example import Example
from robustqa_jax.errors import DivergenceError, UserError
from robustqa_jax.experiment import export
from robustqa_jax.experiment.cross_validation import CrossValidation, Selection
from robustqa_jax.experiment.resume import apply_stored_settings, log_stored_settings
from robustqa_jax.experiment.run_cache import RunCache
from robustqa_jax.experiment.scoring import answer_examples, compute_scores
from robustqa_jax.experiment.setup import Experiment, create_experiment
from robustqa_jax.experiment.stage_runner import CompletedStage, StageRunner
from robustqa_jax.experiment.stages import plan_stages
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.evaluator import Evaluator
from robustqa_jax.reporting import tensorboard
from robustqa_jax.runtime import sharding
from robustqa_jax.storage.run_directory import RunDirectory
from robustqa_jax.training.stage import Stage, StepMetrics

_MAX_CPU_TEST_QUESTIONS = 1000

logger = logging.getLogger(__name__)


class RunPlan(NamedTuple):
    """The objects that are built and validated before training."""

    experiment: Experiment
    stages: Sequence[Stage]
    cross_validation: CrossValidation | None


class TrainingResult(NamedTuple):
    """The final model with its decoding, and the stages that were run."""

    evaluator: Evaluator
    decoding: DecodeConfig
    stages: Sequence[CompletedStage]
    selection: Selection | None

    @property
    def domain_evaluators(self) -> dict[str, Evaluator]:
        return {
            completed.stage.domain: completed.evaluator
            for completed in self.stages
            if completed.stage.domain is not None
        }


class MetricsLog:
    """Writes `metrics.jsonl`. A resumed run rewrites it from its checkpoints."""

    def __init__(self, file: IO[str]):
        self._file = file

    def append(self, record: StepMetrics) -> None:
        print(json.dumps(record), file=self._file, flush=True)


def run_experiment(layers: LayeredConfig, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Runs or resumes a single run, and returns its results."""
    start_time, directory = time.perf_counter(), RunDirectory(workdir)
    directory.check_separate_from_data(layers.resolve())
    layers = apply_stored_settings(layers, directory.read_settings())
    log_stored_settings(layers, directory.name)
    plan = plan_run(create_experiment(layers, RunCache()))
    return execute_run(plan, directory, start_time=start_time)


def plan_run(experiment: Experiment) -> RunPlan:
    stages = plan_stages(experiment)
    if experiment.config.adapt.folds:
        return RunPlan(experiment, stages, CrossValidation(experiment))
    has_unanswerable = any(example.unanswerable for example in experiment.target.train)
    if has_unanswerable and not experiment.decoding.abstain:
        experiment.cache.log_once(
            "Some questions are unanswerable, but decode.abstain is false. "
            "configs/adapt.py fits a no-answer threshold."
        )
    return RunPlan(experiment, stages, None)


def execute_run(
    plan: RunPlan, directory: RunDirectory, keep_model: bool = True, start_time: float | None = None
) -> dict[str, Any]:
    """Trains, resumes, or reads the results of a finished run.

    Args:
        keep_model: If false, no model, checkpoint or test prediction is kept.
    """
    experiment, start_time = plan.experiment, start_time or time.perf_counter()
    with directory.lock():
        directory.initialize(experiment.config, experiment.layers, experiment.identity)
        if directory.contains("results.json"):
            logger.info("%s is already finished.", directory.name)
            return directory.read_json("results.json")
        directory.delete_file("diverged.json")
        try:
            with _translate_memory_errors(), contextlib.ExitStack() as cleanup:
                path = directory.path / "metrics.jsonl" if directory.is_primary else os.devnull
                log = MetricsLog(cleanup.enter_context(open(path, "w")))
                runner = StageRunner(experiment, directory, log.append, cleanup, keep_model)
                training = _train_stages(plan, runner, directory)
                results = _score_and_export(experiment, training, directory, keep_model)
            with sharding.synchronize_errors(f"Writing to {directory.name}"):
                if directory.is_primary and not keep_model:
                    epath.Path(directory.checkpoint_path).rmtree(missing_ok=True)
                if directory.is_primary and experiment.config.log.tensorboard:
                    tensorboard.write_curves(directory.path)
            records = [record for stage in training.stages for record in stage.metrics]
            restored_seconds = sum(
                record["seconds"] for record in records[: results["resumed_from"]]
            )
            results["seconds"] = time.perf_counter() - start_time + restored_seconds
            directory.write_json("results.json", results)
            return results
        except DivergenceError as error:
            directory.write_json("diverged.json", {"message": str(error)})
            raise
        finally:
            directory.publish()


def _train_stages(plan: RunPlan, runner: StageRunner, directory: RunDirectory) -> TrainingResult:
    experiment, stages, selection = plan.experiment, list(plan.stages), None
    evaluator = experiment.starting_evaluator
    completed: list[CompletedStage] = []
    if stages and stages[0].name == "base":
        completed.append(runner.run_stage(stages.pop(0), evaluator, 0))
        evaluator = completed[-1].evaluator
    if plan.cross_validation:
        selection = plan.cross_validation.select_candidate(evaluator, directory)
        if not selection.has_gain:
            start = experiment.starting_evaluator
            return TrainingResult(start, selection.decoding, completed, selection)
        stages = selection.stages
    for stage in stages:
        step_offset = sum(len(previous.metrics) for previous in completed)
        completed.append(runner.run_stage(stage, evaluator, step_offset))
        if stage.domain is None:  # Per-domain stages all start from the last shared one.
            evaluator = completed[-1].evaluator
    labels = experiment.label_indices
    decoding = selection.decoding if selection else experiment.calibrate_max_windows(labels)
    decoding = experiment.calibrate_length_penalty(evaluator, labels, decoding)
    return TrainingResult(evaluator, decoding, completed, selection)


def _score_and_export(
    experiment: Experiment, training: TrainingResult, directory: RunDirectory, keep_model: bool
) -> dict[str, Any]:
    start_time, selection, val = time.perf_counter(), training.selection, experiment.val
    final_model = training.evaluator, training.decoding
    selected_on = None
    if selection and not val:
        val, before, after = selection.examples, selection.before, selection.after
        selected_on = "cross-validation"
    else:
        start = experiment.starting_evaluator, experiment.starting_decoding
        before = answer_examples(experiment, val, *start, "Scoring before")
        after = answer_examples(
            experiment, val, *final_model, "Scoring after", training.domain_evaluators
        )
        if any(
            completed.stage.keep_best and not completed.stage.on_source
            for completed in training.stages
        ):
            selected_on = "val"
    results = compute_scores(val, after)
    results |= {
        "before": compute_scores(val, before),
        "selected_on": selected_on,
        "stages": _summarize_stages(experiment, training, results),
    }
    predictions = {"val": (val, after), "val_before": (val, before)}
    if keep_model and (test := _select_test_examples(experiment)):
        answers = answer_examples(
            experiment, test, *final_model, "Answering test", training.domain_evaluators, 1
        )
        predictions["test"] = test, answers
        is_seen = experiment.model.training_record.mark_seen(test)
        scored_indices = [
            index for index, example in enumerate(test) if example.labelled and not is_seen[index]
        ]
        if scored_indices:
            results["test"] = compute_scores(
                [test[index] for index in scored_indices],
                [answers[index] for index in scored_indices],
            )
    # The base stage counts only in a run that has no other stage.
    counted_stages = [
        completed for completed in training.stages if completed.stage.name != "base"
    ] or training.stages
    labels = (experiment.target.train[index] for index in experiment.label_indices)
    results |= {
        "decode": dataclasses.asdict(training.decoding),
        "labels_per_domain": dict(
            collections.Counter(
                example.domain for example in labels if example.labelled and not example.is_copy
            )
        ),
        "windows": sum(
            record["windows"] for completed in counted_stages for record in completed.metrics
        ),
        "train_seconds": sum(
            record["seconds"] for completed in counted_stages for record in completed.metrics
        ),
        "answer_seconds": time.perf_counter() - start_time,
        "resumed_from": max((completed.resumed_from for completed in training.stages), default=0),
        **({"adapt": selection.record} if selection else {}),
        **export.describe_provenance(experiment),
    }
    with sharding.synchronize_errors(f"Writing to {directory.name}"):
        if directory.is_primary:
            export.write_predictions(directory, predictions)
        if directory.is_primary and keep_model:
            export.write_models(
                directory, experiment, *final_model, training.domain_evaluators, results
            )
    return results


def _summarize_stages(
    experiment: Experiment, training: TrainingResult, final_scores: dict[str, Any]
) -> list[dict[str, Any]]:
    summaries = []
    for completed in training.stages:
        stage, metrics = completed.stage, completed.metrics
        summary = {
            "name": stage.name,
            "steps": len(metrics),
            "windows": sum(record["windows"] for record in metrics),
            "seconds": sum(record["seconds"] for record in metrics),
        }
        is_last = completed is training.stages[-1]
        if is_last and stage.domain is None and not training.selection:
            summary |= {"f1": final_scores["f1"], "em": final_scores["em"]}
        elif not is_last and stage.domain is None and experiment.val:
            val, label = experiment.val, f"Scoring after {stage.name}"
            answers = answer_examples(
                experiment, val, completed.evaluator, experiment.decoding, label
            )
            summary |= compute_scores(val, answers)
        summaries.append(summary)
    return summaries


def _select_test_examples(experiment: Experiment) -> Sequence[Example]:
    test, mode = experiment.target.test, experiment.config.data.predict_test
    is_cpu = experiment.forward.compute.platform == "cpu"
    if mode == "auto" and is_cpu and len(test) > _MAX_CPU_TEST_QUESTIONS:
        logger.info(
            "Skipping the %d test questions, which are slow to predict on a CPU. Use predict, or "
            "--config.data.predict_test=always.",
            len(test),
        )
        return ()
    return () if mode == "never" else test


@contextlib.contextmanager
def _translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(
            "The device ran out of memory. Lower --config.device.microbatch_rows, "
            "--config.device.chunk_tasks or --config.device.cache_gib. Results are unaffected."
        ) from error
