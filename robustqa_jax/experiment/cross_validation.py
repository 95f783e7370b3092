"""Selects an adaptation candidate, or none, by cross-validation on the training labels."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.near_duplicates import group_passages
from robustqa_jax.data.splits import assign_folds
from robustqa_jax.errors import DivergenceError, UserError
from robustqa_jax.evaluation.selection import Candidate, select_candidate
from robustqa_jax.evaluation.thresholds import cross_fit_threshold
from robustqa_jax.evaluation.verdict import summarize_selection
from robustqa_jax.experiment.setup import Experiment
from robustqa_jax.experiment.stages import build_stage, create_trainer
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.evaluator import Evaluator
from robustqa_jax.inference.predictor import SpanPrediction
from robustqa_jax.reporting.comparison import build_candidate_table
from robustqa_jax.storage.run_directory import RunDirectory
from robustqa_jax.training.loop import train_stage
from robustqa_jax.training.stage import Stage

_PROGRESS_FILE = "cross_validation.json"
_LEARNER_NAMES = {"multitask": "fine-tuning", "reptile": "Reptile", "fomaml": "first-order MAML"}

logger = logging.getLogger(__name__)

type FoldPredictions = list[SpanPrediction]


class _Adaptation(NamedTuple):
    """How to produce a candidate's model, and the candidate's held-out answers."""

    name: str
    stages: list[Stage]  # On all the labels.
    decoding: DecodeConfig
    answers: list[Answer]


class Selection(NamedTuple):
    """The selected candidate, with its held-out answers and those of the starting model."""

    has_gain: bool
    stages: list[Stage]
    decoding: DecodeConfig
    examples: Sequence[Example]
    before: list[Answer]
    after: list[Answer]
    record: dict[str, Any]


def _truncate_stage(stage: Stage, halvings: int) -> Stage:
    return dataclasses.replace(stage, steps=math.ceil(stage.steps / 2**halvings), eval_every=0)


def _get_texts(answers: Sequence[Answer]) -> list[str]:
    return [answer.answer for answer in answers]


def _serialize_prediction(prediction: SpanPrediction) -> list[Any]:
    best = prediction.get_answers(DecodeConfig(abstain=False))[0]
    return [*dataclasses.astuple(best), prediction.null_probability, prediction.null_margin]


def _deserialize_prediction(row: Sequence[Any]) -> SpanPrediction:
    return SpanPrediction([Answer(*row[:4])], *row[4:])


class CrossValidation:
    """The constructor builds every fold's stage, so that errors are raised before training.

    Labels that the starting model was trained on belong to no fold: every fold trains on them, and
    none scores them. EDA copies are trained on with their original, and are never scored.
    """

    def __init__(self, experiment: Experiment):
        self._experiment, config, train = experiment, experiment.config, experiment.target.train
        labels = np.array(
            [index for index in experiment.label_indices if train[index].labelled], int
        )
        examples = [train[index] for index in labels]
        is_original = np.array([not example.is_copy for example in examples], bool)
        if not is_original.any():
            suffix = " except EDA copies, which are never scored" if examples else ""
            raise UserError(f"{experiment.target.name} has no labelled training questions{suffix}.")
        is_seen = experiment.model.training_record.mark_seen(examples)
        self._labels, self._scored_labels = labels, labels[is_original & ~is_seen]
        self._seen_count = int(np.sum(is_original & is_seen))
        self._examples = [train[index] for index in self._scored_labels]
        passage_count = len(set(group_passages(self._examples)))
        if self._seen_count and passage_count < config.adapt.folds:
            raise UserError(
                f"model.name={config.model.name} was trained on {self._seen_count} of the "
                f"{is_original.sum()} labels, which leaves {passage_count} passages for "
                f"adapt.folds={config.adapt.folds}. Label new passages, or start from the "
                "original model."
            )
        contexts = {example.context for example in examples}
        self._has_exact_groups = is_original.all() and passage_count == len(contexts)
        _, self._groups = np.unique(np.array(group_passages(examples), object), return_inverse=True)
        self._folds = np.array(assign_folds(self._examples, config.adapt.folds, config.seed))
        self._fold_stages = {
            learner: [
                build_stage(experiment, "meta", learner, self._get_training_labels(fold))
                for fold in range(config.adapt.folds)
            ]
            for learner in config.adapt.learners.split("+")
        }
        self._halvings = range(config.adapt.lengths - 1, -1, -1)
        self._fits_threshold = any(example.unanswerable for example in self._examples)

    def select_candidate(self, start: Evaluator, directory: RunDirectory) -> Selection:
        """`start` has the initial weights for training, which a base stage may have changed."""
        experiment = self._experiment
        # `max_windows` is a speed setting that also applies to the baseline, so it is never a gain.
        decoding = experiment.calibrate_max_windows(self._scored_labels)
        baseline_decoding = dataclasses.replace(
            experiment.starting_decoding, max_windows=decoding.max_windows
        )
        predictions = self._predict_examples(
            experiment.starting_evaluator, self._scored_labels, baseline_decoding
        )
        before = [prediction.get_answers(baseline_decoding)[0] for prediction in predictions]
        _, thresholded_answers = self._fit_threshold(predictions, baseline_decoding)

        adaptations = []
        if name := self._name_untrained_candidate(start.is_trained, decoding, baseline_decoding):
            folds = range(experiment.config.adapt.folds)
            held_out = [self._predict_held_out(start, fold, decoding) for fold in folds]
            adaptations.append(self._build_adaptation(name, [], held_out, decoding))
        for learner in self._fold_stages:
            try:
                adaptations += list(self._train_candidates(learner, start, decoding, directory))
            except DivergenceError as error:
                logger.warning("Skipping %s. %s", _LEARNER_NAMES[learner], error)

        candidates = [
            Candidate(name, _get_texts(answers), is_trained=bool(stages) or start.is_trained)
            for name, stages, _, answers in adaptations
        ]
        thresholded_texts = _get_texts(thresholded_answers) if self._fits_threshold else None
        ranking = select_candidate(
            self._examples, _get_texts(before), candidates, thresholded_texts
        )
        record = summarize_selection(
            ranking, self._examples, self._seen_count, decoding.max_windows
        )
        logger.info("%s", build_candidate_table(record))
        if ranking.winner is None:
            return Selection(False, [], baseline_decoding, self._examples, before, before, record)
        _, stages, decoding, after = adaptations[ranking.candidates.index(ranking.winner)]
        return Selection(True, stages, decoding, self._examples, before, after, record)

    def _get_training_labels(self, fold: int) -> np.ndarray:
        is_held_out = np.isin(self._labels, self._scored_labels[self._folds == fold])
        return self._labels[~np.isin(self._groups, self._groups[is_held_out])]

    def _name_untrained_candidate(
        self, has_base_stage: bool, decoding: DecodeConfig, baseline: DecodeConfig
    ) -> str:
        """The name of the candidate without training on the labels, or "" if it is the baseline."""
        if has_base_stage:
            return "the base stage alone"
        changes = {
            "a length penalty": self._experiment.should_fit("length_penalty"),
            "expected F1": decoding.expected_f1_spans != baseline.expected_f1_spans,
            "rereading": decoding.reread_tokens != baseline.reread_tokens,
            "a no-answer threshold": self._fits_threshold,
        }
        names = " and ".join(name for name, is_changed in changes.items() if is_changed)
        return names and f"{names} alone"

    def _predict_examples(
        self, evaluator: Evaluator, indices: np.ndarray, decoding: DecodeConfig
    ) -> FoldPredictions:
        tokenized = self._experiment.tokenize(self._experiment.target.train)
        return evaluator.predict(tokenized, decoding, "Scoring a fold", indices)

    def _predict_held_out(
        self, evaluator: Evaluator, fold: int, decoding: DecodeConfig
    ) -> FoldPredictions:
        training_labels = self._get_training_labels(fold)
        decoding = self._experiment.calibrate_length_penalty(evaluator, training_labels, decoding)
        return self._predict_examples(evaluator, self._scored_labels[self._folds == fold], decoding)

    def _run_fold(
        self, learner: str, fold: int, start: Evaluator, decoding: DecodeConfig
    ) -> list[FoldPredictions]:
        """One run on the other folds gives this fold's predictions for every training length."""
        name = f"Fold {fold + 1} of {_LEARNER_NAMES[learner]}"
        stage = dataclasses.replace(self._fold_stages[learner][fold], name=name, eval_every=0)
        steps = [_truncate_stage(stage, halvings).steps for halvings in self._halvings]
        trainer = create_trainer(self._experiment, stage, start.weights)
        predictions = {
            step: self._predict_held_out(start.with_weights(weights), fold, decoding)
            for step, weights in train_stage(trainer, stage, snapshot_steps=steps).snapshots.items()
        }
        return [predictions[step] for step in steps]

    def _read_progress(self, directory: RunDirectory) -> dict[str, Any]:
        """Returns the finished folds' predictions, unless they were made with other folds."""
        folds = self._folds.tolist()
        progress = directory.read_json(_PROGRESS_FILE) if directory.contains(_PROGRESS_FILE) else {}
        # Release 0.4.0 stored no folds. It grouped all labels by their exact passage text.
        stored_folds = progress.get("folds", folds if self._has_exact_groups else None)
        return (progress if stored_folds == folds else {}) | {"folds": folds}

    def _train_candidates(
        self, learner: str, start: Evaluator, decoding: DecodeConfig, directory: RunDirectory
    ) -> Iterator[_Adaptation]:
        finished_folds = self._read_progress(directory)
        keys = [f"{learner} {fold}" for fold in range(len(self._fold_stages[learner]))]
        for fold, key in enumerate(keys):
            if key not in finished_folds:
                predictions_by_length = self._run_fold(learner, fold, start, decoding)
                finished_folds[key] = [
                    list(map(_serialize_prediction, rows)) for rows in predictions_by_length
                ]
                directory.write_json(_PROGRESS_FILE, finished_folds)
                directory.publish()
        full_stage = build_stage(self._experiment, "meta", learner)
        for index, halvings in enumerate(self._halvings):
            stage = _truncate_stage(full_stage, halvings)
            epochs = stage.steps / stage.episodes.steps_per_epoch
            name = f"{_LEARNER_NAMES[learner]}, {epochs:.1f} epochs"
            held_out = [
                list(map(_deserialize_prediction, finished_folds[key][index])) for key in keys
            ]
            yield self._build_adaptation(name, [stage], held_out, decoding)

    def _build_adaptation(
        self,
        name: str,
        stages: list[Stage],
        held_out: list[FoldPredictions],
        decoding: DecodeConfig,
    ) -> _Adaptation:
        iterators = [iter(fold) for fold in held_out]
        predictions = [next(iterators[fold]) for fold in self._folds]
        return _Adaptation(name, stages, *self._fit_threshold(predictions, decoding))

    def _fit_threshold(
        self, predictions: FoldPredictions, decoding: DecodeConfig
    ) -> tuple[DecodeConfig, list[Answer]]:
        """Returns the decoding fitted on all folds, and the answers under cross-fitted ones."""
        if not self._fits_threshold:
            return decoding, [prediction.get_answers(decoding)[0] for prediction in predictions]
        margins = np.array([prediction.null_margin for prediction in predictions])
        spans = [
            prediction.spans[0].answer if prediction.spans else "" for prediction in predictions
        ]
        thresholds, final_threshold = cross_fit_threshold(
            self._examples, spans, margins, self._folds
        )
        decoding = dataclasses.replace(decoding, abstain=True, null_threshold=final_threshold)
        return decoding, [
            prediction.get_answers(dataclasses.replace(decoding, null_threshold=threshold))[0]
            for prediction, threshold in zip(predictions, thresholds, strict=True)
        ]
