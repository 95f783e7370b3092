"""The default of every config field. Config files list only their differences."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from robustqa_jax.errors import UserError

# The outer optimizer of each learner, unless the user or a preset for that learner sets it.
LEARNER_DEFAULTS: dict[str, dict[str, Any]] = {
    "reptile": {"meta.outer_optimizer": "sgd", "meta.outer_lr": 1.0},
    "fomaml": {"meta.outer_optimizer": "adamw", "meta.outer_lr": 1e-5},
    "multitask": {},
}

_STAGE_DEFAULTS = {"schedule": "constant", "eval_every": 0, "keep_best": False}

_DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "model": {
        "name": "distilbert/distilbert-base-uncased-distilled-squad",
        "dtype": "auto",
        "frozen_layers": 0,
        "dropout": 0.1,
        "attention_dropout": 0.0,
    },
    "data": {
        "target": "",
        "source": "",
        "papers": False,
        "columns": "",
        "blank_answers": "",
        "hold_out": 0.2,
        "labels_per_domain": 0,
        "source_per_domain": 0,
        "val_per_domain": 0,
        "predict_test": "auto",
    },
    "windows": {
        "length": 384,
        "overlap": 128,
        "question_tokens": 64,
        "max_without_answer": 8,
        "negative_sampling": "even",
        "all_occurrences": False,
    },
    "base": {"epochs": 0.0, "steps": 0, "lr": 3e-5, "batch_size": 16, "seed": 0, **_STAGE_DEFAULTS},
    "meta": {
        "learner": "reptile",
        "data": "target",
        "epochs": 3.0,
        "steps": 0,
        "tasks": 8,
        "inner_steps": 5,
        "batch_size": 16,
        "inner_lr": 3e-5,
        "outer_lr": LEARNER_DEFAULTS["reptile"]["meta.outer_lr"],
        "inner_optimizer": "adamw",
        "inner_state": "reset",
        "outer_optimizer": LEARNER_DEFAULTS["reptile"]["meta.outer_optimizer"],
        "sampling": "uniform",
        "split": "domains",
        "held_out": "",
        "feed": "different",
        "round_tasks": 21,
        "replay": 0.0,
        **_STAGE_DEFAULTS,
    },
    "finetune": {
        "epochs": 0.0,
        "steps": 0,
        "lr": 3e-5,
        "batch_size": 16,
        "per_domain": False,
        **_STAGE_DEFAULTS,
    },
    "adamw": {"epsilon": 1e-6, "weight_decay": 0.0},
    "distill": {"teacher": "", "weight": 0.5},
    "loss": {"robustness": 0.0},
    "eda": {
        "copies": 0,
        "operations": "mixed",
        "alpha": 0.1,
        "target": "context",
        "normalize": False,
        "stages": "meta+finetune",
    },
    "decode": {
        "min_answer_tokens": 1,
        "max_answer_tokens": 30,
        "length_penalty": 0.0,
        "fit_length_penalty": False,
        "expected_f1_spans": 1,
        "reread_tokens": 0,
        "max_windows": 0,
        "fit_max_windows": False,
        "abstain": False,
        "null_threshold": 0.0,
    },
    "adapt": {"folds": 0, "learners": "multitask+reptile", "lengths": 3},
    "device": {"chunk_tasks": 0, "microbatch_rows": 0, "fused_attention": True, "cache_gib": 3.0},
    "checkpoint": {"every_seconds": 600.0},
    "log": {"tensorboard": False},
}

# The papers' data, dropout and baseline, with their selection of the best checkpoint.
PAPERS = {
    "data.papers": True,
    "model.name": "distilbert/distilbert-base-uncased",
    "model.attention_dropout": 0.1,
    "base.epochs": 3.0,
    "base.eval_every": 2000,
    "base.keep_best": True,
    "finetune.eval_every": 10,
    "finetune.keep_best": True,
}


class TrackedConfig(ConfigDict):
    """A `ConfigDict` that records which of its own fields were assigned, whatever the value.

    Attributes:
        assigned_fields: The keys assigned after construction.
        preset_name: The packaged config that this one was loaded from, if any.
        preset_values: The dotted fields that the packaged config sets.
    """

    assigned_fields: frozenset[str] = frozenset()
    preset_name: str = ""
    preset_values: Mapping[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__["assigned_fields"] = self.assigned_fields | {key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The base class copies by assigning every field, which would mark all as assigned."""
        super().__setstate__(state)
        tracking = ("assigned_fields", "preset_name", "preset_values")
        self.__dict__.update({name: state[name] for name in tracking if name in state})

    def reset_tracking(self, preset_name: str = "", values: Mapping[str, Any] = {}) -> None:
        """Attributes the current values to a preset and the defaults, and not to the user."""
        self.__dict__.update(
            assigned_fields=frozenset(), preset_name=preset_name, preset_values=dict(values)
        )
        for section in self.values():
            if isinstance(section, TrackedConfig):
                section.reset_tracking()


def make_config(
    fields: Mapping[str, Any] | None = None,
    variant: str = "",
    variants: Mapping[str, Mapping[str, Any]] | None = None,
) -> TrackedConfig:
    """The defaults, updated with the dotted fields of `fields` and then of `variant`.

    The result is locked, so that assigning a misspelled field raises.
    """
    choices = {"robustqa": PAPERS} if variants is None else variants
    if variant and variant not in choices:
        raise UserError(f"Unknown variant {variant!r}. This config has: {', '.join(choices)}.")
    config = TrackedConfig()
    for key, value in _DEFAULTS.items():
        config[key] = TrackedConfig(value) if isinstance(value, dict) else value
    config.lock()
    config.reset_tracking()
    config.update_from_flattened_dict({**(fields or {}), **choices.get(variant, {})})
    return config
