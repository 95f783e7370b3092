"""The model that a run starts from, with its tokenizer and hashes."""

import dataclasses

from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.data.training_record import TrainingRecord
from robustqa_jax.experiment.training_history import load_starting_record
from robustqa_jax.model import pretrained


@dataclasses.dataclass(frozen=True, eq=False)
class StartingModel:
    """Hashed by identity, so that it can be part of a memory cache key.

    Attributes:
        weights_hash: Identifies the model in `run.json`.
        content_hash: Covers the config and the tokenizer too, for disk cache keys.
        training_record: The passages that it was trained on, which are never scored.
    """

    pretrained: pretrained.PretrainedModel
    tokenizer: Tokenizer
    weights_hash: str
    content_hash: str
    training_record: TrainingRecord


def load_starting_model(name: str) -> StartingModel:
    model = pretrained.load_model(name)
    hashes = pretrained.hash_weights(model.directory), pretrained.hash_model(model.directory)
    return StartingModel(model, Tokenizer(model.directory), *hashes, load_starting_record(model))
