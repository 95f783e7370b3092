"""Loads the record of a starting model's training passages."""

import json
import logging
from pathlib import Path

from robustqa_jax.data.dataset import compute_fingerprint, load_dataset
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.columns import parse_columns
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.training_record import FILE_NAME, TrainingRecord
from robustqa_jax.errors import UserError
from robustqa_jax.evaluation.selection import NO_ADAPTATION
from robustqa_jax.model.pretrained import PretrainedModel

logger = logging.getLogger(__name__)


def load_starting_record(model: PretrainedModel) -> TrainingRecord:
    """Returns the model's record, which is empty for a model from another tool.

    Release 0.4.0 saved no record, so that of its models is rebuilt from their run directory.
    """
    if not model.settings or (model.directory / FILE_NAME).exists():
        return TrainingRecord.load(model.directory)
    directory = model.directory.resolve()
    run_directory = (
        directory.parents[1] if directory.parent.name == "domain_models" else directory.parent
    )
    try:
        return TrainingRecord.from_examples(_read_training_examples(run_directory))
    except (OSError, ValueError, KeyError, UserError):
        logger.warning(
            "%s has no %s, and its training data could not be read from its run directory. "
            "Scores are too high on any passage that it was trained on.",
            model.name,
            FILE_NAME,
        )
        return TrainingRecord()


def _read_training_examples(run_directory: Path) -> list[Example]:
    results, config, identity = (
        json.loads((run_directory / f"{name}.json").read_bytes())
        for name in ("results", "config", "run")
    )
    if results.get("adapt", {}).get("winner") == NO_ADAPTATION:
        return []
    scored_examples = list(read_examples(run_directory / "predictions" / "val_questions.json"))
    if results["selected_on"] == "cross-validation":
        return scored_examples
    data = config["data"]
    path = data["target"] or Path(__file__).parents[1] / "sample"
    train = load_dataset(path, columns=parse_columns(data["columns"])).train
    scored_passages = {example.context for example in scored_examples}
    without_val = [example for example in train if example.context not in scored_passages]
    train_fingerprint = identity["data"].split("-")[0]
    for examples in train, without_val:  # The second is the train split after a hold-out.
        if compute_fingerprint(examples) == train_fingerprint:
            return examples
    raise ValueError(f"{path} has changed since the run.")
