"""Loads configs, resolves the precedence of their fields, and validates them."""

import dataclasses
import difflib
import inspect
import math
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict, FrozenConfigDict

from robustqa_jax.defaults import LEARNER_DEFAULTS, TrackedConfig, make_config
from robustqa_jax.errors import UserError

type Fields = Mapping[str, Any]  # Keyed by dotted name, such as `meta.inner_steps`.

STAGES = ("base", "meta", "finetune")
LEARNERS = tuple(LEARNER_DEFAULTS)

_CHOICES = {
    "model.dtype": ("auto", "float32", "bfloat16"),
    "data.predict_test": ("auto", "always", "never"),
    "data.blank_answers": ("", "unanswerable", "unlabelled"),
    "windows.negative_sampling": ("even", "ranked"),
    "meta.learner": LEARNERS,
    "meta.data": ("target", "source"),
    "meta.inner_optimizer": ("adamw", "sgd"),
    "meta.outer_optimizer": ("adamw", "sgd"),
    "meta.inner_state": ("reset", "average"),
    "meta.split": ("domains", "even", "separated", "by_task"),
    "meta.feed": ("different", "repeated"),
    **dict.fromkeys((f"{stage}.schedule" for stage in STAGES), ("constant", "linear")),
}
_MULTIPLE_CHOICES = {"eda.stages": STAGES, "adapt.learners": LEARNERS}
# Inclusive bounds. Any other numeric field must be >= 0.
_RANGES = {
    **dict.fromkeys(("model.frozen_layers", "decode.null_threshold"), (-math.inf, math.inf)),
    **dict.fromkeys(("model.dropout", "model.attention_dropout"), (0, 0.99)),
    **dict.fromkeys(("meta.replay", "data.hold_out"), (0, 0.99)),
    **dict.fromkeys((f"{stage}.batch_size" for stage in STAGES), (1, 4096)),
    **dict.fromkeys(("meta.tasks", "meta.inner_steps", "meta.round_tasks"), (1, 4096)),
    **dict.fromkeys(("decode.min_answer_tokens", "decode.max_answer_tokens"), (1, 512)),
    **dict.fromkeys(("decode.expected_f1_spans", "windows.question_tokens"), (1, 512)),
    **dict.fromkeys(("distill.weight", "loss.robustness"), (0, 1)),
    "decode.length_penalty": (-100, math.inf),
    "adapt.lengths": (1, 8),
    "adamw.epsilon": (1e-30, math.inf),
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_MAX_SPECIAL_TOKENS = 4


def flatten_config(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, ConfigDict | Mapping)
        fields |= flatten_config(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return fields


DEFAULT_FIELDS: Fields = flatten_config(make_config())


def parse_field_value(name: str, value: Any) -> Any:
    """Converts `value`, which may be command-line text, to the type of the field `name`."""
    if name not in DEFAULT_FIELDS:
        matches = difflib.get_close_matches(name, DEFAULT_FIELDS, n=1, cutoff=0.5)
        hint = f"Did you mean {matches[0]}?" if matches else "See docs/configuration.md."
        raise UserError(f"Unknown config field {name}. {hint}")
    field_type, text = type(DEFAULT_FIELDS[name]), str(value).strip()
    try:
        return _BOOLEANS[text.lower()] if field_type is bool else field_type(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "an integer", float: "a number"}[field_type]
        raise UserError(f"{name} must be {expected}, not {text!r}.") from None


def parse_fields(fields: Fields) -> dict[str, Any]:
    return {name: parse_field_value(name, value) for name, value in fields.items()}


def _get_assigned_fields(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The fields that were assigned explicitly. In an untracked mapping, that is all of them."""
    if not isinstance(config, TrackedConfig):
        return flatten_config(config)
    return flatten_config(
        {
            key: _get_assigned_fields(value) if isinstance(value, ConfigDict) else value
            for key, value in config.items()
            if isinstance(value, ConfigDict) or key in config.assigned_fields
        }
    )


@dataclasses.dataclass(frozen=True)
class LayeredConfig:
    """The fields that differ from the defaults by origin, in increasing order of precedence.

    Attributes:
        preset: Set by the packaged config `preset_name`.
        stored: Kept from an existing run directory, or derived by a sweep.
        overrides: Set by the user: in a flag, in Python or in their own config file.
    """

    preset_name: str = ""
    preset: Fields = dataclasses.field(default_factory=dict)
    stored: Fields = dataclasses.field(default_factory=dict)
    overrides: Fields = dataclasses.field(default_factory=dict)

    @classmethod
    def from_config(cls, config: ConfigDict | Mapping[str, Any]) -> Self:
        overrides = parse_fields(_get_assigned_fields(config))
        if isinstance(config, TrackedConfig):
            return cls(config.preset_name, config.preset_values, overrides=overrides)
        return cls(overrides=overrides)

    def with_overrides(self, fields: Fields) -> Self:
        return dataclasses.replace(self, overrides={**self.overrides, **parse_fields(fields)})

    def with_stored(self, fields: Fields) -> Self:
        """`fields` replace any overrides of the same name."""
        overrides = {name: value for name, value in self.overrides.items() if name not in fields}
        return dataclasses.replace(self, stored={**self.stored, **fields}, overrides=overrides)

    def resolve(self, model_settings: Fields | None = None) -> FrozenConfigDict:
        """The effective config. A saved model's `model_settings` rank just above the defaults."""
        fields = {**DEFAULT_FIELDS, **parse_fields(model_settings or {}), **self.preset}
        preset_learner = fields["meta.learner"]
        learner = {**fields, **self.stored, **self.overrides}["meta.learner"]
        learner_defaults = LEARNER_DEFAULTS.get(learner, {})
        # A preset's outer settings apply only to the preset's own learner.
        fields |= learner_defaults | (dict(self.preset) if learner == preset_learner else {})
        for field in ("length_penalty", "max_windows"):
            if f"decode.{field}" in self.overrides:
                fields[f"decode.fit_{field}"] = False
        return FrozenConfigDict(make_config({**fields, **self.stored, **self.overrides}).to_dict())


def get_configs_directory() -> Path:
    """The packaged configs: inside the package once installed, or in the root of a checkout."""
    directory = Path(__file__).parent / "configs"
    return directory if directory.is_dir() else directory.parent.parent / "configs"


def list_presets() -> dict[str, Path]:
    paths = sorted(get_configs_directory().resolve().glob("*.py"))
    return {path.stem: path for path in paths if path.stem != "sweeps"}


def load_config(name: str) -> TrackedConfig:
    """Loads `path/to/file.py[:VARIANT]`, or `NAME[:VARIANT]` for a packaged config."""
    stem, separator, variant = name.rpartition(":")
    if not separator or variant.endswith(".py"):
        stem, variant = name, ""
    presets = list_presets()
    path = presets.get(stem, Path(stem))
    if not path.is_file():
        raise UserError(f"Unknown config {stem!r}. Pass a file, or one of: {', '.join(presets)}.")
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"Unknown variant {variant!r}: {path} has no variants.")
        layers = LayeredConfig.from_config(get_config(variant) if variant else get_config())
    except UserError:
        raise
    except Exception as error:  # The file is user code, and can raise any exception.
        raise UserError(f"The config {path} raised {type(error).__name__}: {error}") from error
    if path.resolve() in presets.values():
        layers = LayeredConfig(path.stem + (variant and f":{variant}"), layers.overrides)
    config = make_config(flatten_config(layers.resolve()))
    config.reset_tracking(layers.preset_name, layers.preset)
    config.update_from_flattened_dict(layers.overrides)
    return config


def is_stage_enabled(config: ConfigDict, stage: str) -> bool:
    return config[stage].steps > 0 or config[stage].epochs > 0


def validate_config(config: ConfigDict) -> None:
    """The checks that need neither the data nor the model."""
    for name, value in flatten_config(config).items():
        _validate_field(name, value)
    windows, decode = config.windows, config.decode
    passage_capacity = windows.length - windows.question_tokens - _MAX_SPECIAL_TOKENS
    if windows.overlap >= passage_capacity:
        raise UserError(
            f"windows.overlap ({windows.overlap}) must be less than the "
            f"{max(passage_capacity, 0)} passage tokens that fit in windows.length "
            f"({windows.length}) with windows.question_tokens ({windows.question_tokens})."
        )
    if decode.min_answer_tokens > decode.max_answer_tokens:
        raise UserError(
            f"decode.min_answer_tokens ({decode.min_answer_tokens}) must be <= "
            f"decode.max_answer_tokens ({decode.max_answer_tokens})."
        )
    if decode.fit_length_penalty and config.finetune.per_domain:
        raise UserError(
            "decode.fit_length_penalty=true fits a single model, and can't be combined with "
            "finetune.per_domain=true."
        )
    for stage in STAGES:
        if config[stage].keep_best and not config[stage].eval_every:
            raise UserError(f"{stage}.keep_best=true requires {stage}.eval_every > 0.")
    if config.adapt.folds:
        _validate_cross_validation(config)


def _validate_field(name: str, value: Any) -> None:
    if name in _CHOICES and value not in _CHOICES[name]:
        choices = ", ".join(filter(None, _CHOICES[name]))
        raise UserError(f"{name} must be one of {choices}, not {value!r}.")
    if name in _MULTIPLE_CHOICES and not set(value.split("+")) <= set(_MULTIPLE_CHOICES[name]):
        choices = "+".join(_MULTIPLE_CHOICES[name])
        raise UserError(f"{name} must be a subset of {choices}, not {value!r}.")
    minimum, maximum = _RANGES.get(name, (0, math.inf))
    if not isinstance(value, str) and not (math.isfinite(value) and minimum <= value <= maximum):
        expected = (
            f"from {minimum} to {maximum}" if maximum < math.inf else f"finite and >= {minimum}"
        )
        raise UserError(f"{name} must be {expected}, not {value}.")


def _validate_cross_validation(config: ConfigDict) -> None:
    folds, meta = config.adapt.folds, config.meta
    if folds < 2:
        raise UserError(f"adapt.folds must be >= 2, or 0 to disable cross-validation, not {folds}.")
    if is_stage_enabled(config, "finetune") or meta.data != "target" or meta.keep_best:
        raise UserError(
            f"adapt.folds={folds} selects the meta stage on the target labels, and can't be "
            "combined with a finetune stage, meta.data=source or meta.keep_best=true."
        )
    if not is_stage_enabled(config, "meta"):
        raise UserError(f"adapt.folds={folds} requires meta.epochs > 0 or meta.steps > 0.")
