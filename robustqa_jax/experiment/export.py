"""The outputs of a finished run: predictions, models and model cards."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.training_record import TrainingRecord
from robustqa_jax.evaluation import predictions
from robustqa_jax.evaluation.selection import NO_ADAPTATION
from robustqa_jax.experiment.corpus import sample_per_domain
from robustqa_jax.experiment.setup import Experiment
from robustqa_jax.experiment.stages import plan_stages
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.evaluator import Evaluator
from robustqa_jax.model import pretrained
from robustqa_jax.reporting.model_card import format_model_card
from robustqa_jax.storage.run_directory import RunDirectory, escape_path_component
from robustqa_jax.version import __version__

_SAVED_WINDOW_FIELDS = ("length", "overlap", "question_tokens")


def describe_provenance(experiment: Experiment) -> dict[str, Any]:
    libraries = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers")
    versions = {"robustqa_jax": __version__, "python": platform.python_version()}
    return {
        "model": experiment.config.model.name,
        "data": experiment.target.name,
        "dtype": experiment.forward.compute.dtype,
        "versions": versions | {name: importlib.metadata.version(name) for name in libraries},
        "devices": [device.device_kind for device in jax.devices()],
    }


def write_predictions(
    directory: RunDirectory, splits: Mapping[str, tuple[Sequence[Example], Sequence[Answer]]]
) -> None:
    with directory.write_directory("predictions") as path:
        write_squad(splits["val"][0], path / "val_questions.json")
        for split, (examples, answers) in splits.items():
            rows = [
                (example.id, [answer]) for example, answer in zip(examples, answers, strict=True)
            ]
            predictions.write_predictions(rows, path / f"{split}.jsonl")


def write_models(
    directory: RunDirectory,
    experiment: Experiment,
    evaluator: Evaluator,
    decoding: DecodeConfig,
    domain_evaluators: Mapping[str, Evaluator],
    results: Mapping[str, Any],
) -> None:
    # With these fields, a saved model answers as it did when it was scored.
    settings = {f"windows.{name}": experiment.config.windows[name] for name in _SAVED_WINDOW_FIELDS}
    settings |= {f"decode.{name}": value for name, value in dataclasses.asdict(decoding).items()}
    training_record = _build_training_record(experiment, results)

    def write_model(model: Evaluator, path: Path, domains: Sequence[str]) -> None:
        pretrained.export_model(experiment.model.pretrained, model.weights, settings, path)
        training_record.save(path)
        card = format_model_card(results, settings, domains)
        (path / "README.md").write_text(card, encoding="utf-8")

    with directory.write_directory("model") as path:
        write_model(evaluator, path, [] if domain_evaluators else list(results["domains"]))
    if domain_evaluators:
        with directory.write_directory("domain_models") as path:
            for domain, model in domain_evaluators.items():
                write_model(model, path / escape_path_component(domain), [domain])


def _build_training_record(experiment: Experiment, results: Mapping[str, Any]) -> TrainingRecord:
    """Adds the data that this run trained or calibrated on to the starting model's record."""
    record, config = experiment.model.training_record, experiment.config
    if "adapt" in results and results["adapt"]["winner"] == NO_ADAPTATION:
        return record
    examples = []
    if (
        config.adapt.folds
        or experiment.should_fit("length_penalty")
        or not all(stage.on_source for stage in plan_stages(experiment))
    ):
        examples += [experiment.target.train[index] for index in experiment.label_indices]
    if source := experiment.source:
        indices = sample_per_domain(source.train, config.data.source_per_domain, 0)
        examples += [source.train[index] for index in indices]
    return record.merge(
        TrainingRecord.from_examples([example for example in examples if example.labelled])
    )
