"""`Experiment`: the immutable description of one run, checked against its data and model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict, FrozenConfigDict

from robustqa_jax.config import LayeredConfig, is_stage_enabled, validate_config
from robustqa_jax.data import eda
from robustqa_jax.data.example import Example
from robustqa_jax.data.pool import WindowPool
from robustqa_jax.data.windows import WindowConfig
from robustqa_jax.errors import UserError
from robustqa_jax.experiment.corpus import DataRequest, Splits
from robustqa_jax.experiment.run_cache import RunCache
from robustqa_jax.experiment.starting_model import StartingModel
from robustqa_jax.inference import calibration
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.evaluator import Evaluator
from robustqa_jax.inference.forward import ForwardPass
from robustqa_jax.inference.predictor import TokenizedExamples
from robustqa_jax.model.compute import select_compute_config
from robustqa_jax.reporting import tensorboard
from robustqa_jax.runtime import devices, sharding
from robustqa_jax.training.distillation import Teacher

# These count toward a run's gain, so the starting model uses them only if it was saved with them.
_RUN_ONLY_DECODE_FIELDS = ("expected_f1_spans", "reread_tokens", "max_windows")


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """A resolved config with its data and its starting model.

    Attributes:
        val: The target's val examples that are scored.
        label_indices: The indices in `target.train` that this run uses.
        starting_decoding: How the starting model is decoded for the "before" scores.
    """

    config: FrozenConfigDict
    layers: LayeredConfig
    target: Splits
    source: Splits | None
    val: Sequence[Example]
    label_indices: np.ndarray
    model: StartingModel
    forward: ForwardPass
    starting_decoding: DecodeConfig
    teacher: Teacher | None
    cache: RunCache

    @property
    def decoding(self) -> DecodeConfig:
        """The configured decoding, before any field is fitted."""
        return DecodeConfig.from_section(self.config.decode)

    @property
    def identity(self) -> dict[str, Any]:
        """The content hashes that `run.json` stores."""
        hashes = {
            "data": self.target.fingerprint,
            "source": self.source and self.source.fingerprint,
            "model": self.model.weights_hash,
            "teacher": self.teacher and self.teacher.fingerprint,
        }
        return {name: value for name, value in hashes.items() if value}

    @property
    def starting_evaluator(self) -> Evaluator:
        head_seed = 0 if self.model.pretrained.has_head else self.config.base.seed
        return self.cache.get_starting_evaluator(
            self.model, head_seed, self.forward, self.config.device.cache_gib
        )

    def tokenize(self, examples: Sequence[Example]) -> TokenizedExamples:
        return self.cache.tokenize(tuple(examples), self.model, WindowConfig(**self.config.windows))

    def get_pool(self, splits: Splits, stage_name: str = "", seed: int = 0) -> WindowPool:
        """The training windows of the target or the source, with EDA if the stage has it."""
        config = self.config
        count = config.data.source_per_domain if splits is self.source else 0
        has_eda = config.eda.copies > 0 and stage_name in config.eda.stages.split("+")
        augmentation = (config.eda, seed) if has_eda else (None, 0)
        window_config = WindowConfig(**config.windows)
        return self.cache.build_pool(splits, count, self.model, window_config, *augmentation)

    def should_fit(self, field: str) -> bool:
        """A configured value of `decode.FIELD` is kept. One from the starting model is refitted."""
        inherited_value = self.model.pretrained.settings.get(f"decode.{field}")
        decode = self.config.decode
        return decode[f"fit_{field}"] and decode[field] in (0, inherited_value)

    def calibrate_max_windows(self, label_indices: np.ndarray) -> DecodeConfig:
        """`decoding`, with `max_windows` fitted on the starting model if the config requests it."""
        if not self.should_fit("max_windows"):
            return self.decoding
        tokenized = self.tokenize(self.target.train)
        max_windows = calibration.fit_max_windows(
            self.starting_evaluator, tokenized, label_indices, self.starting_decoding
        )
        return dataclasses.replace(self.decoding, max_windows=max_windows)

    def calibrate_length_penalty(
        self, evaluator: Evaluator, label_indices: np.ndarray, decoding: DecodeConfig
    ) -> DecodeConfig:
        """`decoding`, with `length_penalty` fitted on `evaluator` if the config requests it."""
        if not self.should_fit("length_penalty"):
            return decoding
        windows = self.tokenize(self.target.train).windows
        return calibration.calibrate_length_penalty(evaluator, windows, label_indices, decoding)


def create_experiment(config: LayeredConfig | ConfigDict, cache: RunCache) -> Experiment:
    """Loads the data and the model, and raises on any invalid setting. It does not train."""
    layers = config if isinstance(config, LayeredConfig) else LayeredConfig.from_config(config)
    resolved_config = layers.resolve()
    validate_config(resolved_config)
    with sharding.synchronize_errors("Loading the data and the model"):
        _check_optional_features(resolved_config)
        target, source = _load_data(resolved_config, cache)
        model, teacher = cache.load_model(resolved_config.model.name), None
        if resolved_config.distill.teacher and resolved_config.distill.weight:
            compute_settings = resolved_config.model.dtype, resolved_config.device.fused_attention
            teacher = cache.load_teacher(resolved_config.distill.teacher, *compute_settings)
    val = _select_val(resolved_config, target, model, cache)
    # `adapt` may return the starting model, so it inherits its settings.
    if resolved_config.adapt.folds:
        resolved_config = layers.resolve(model.pretrained.settings)
        validate_config(resolved_config)
    forward = _create_forward_pass(resolved_config, model)
    head_note = "" if model.pretrained.has_head else ", with a new span head"
    frozen_note = f", {forward.frozen_layers} layers frozen" if forward.frozen_layers else ""
    cache.log_once(f"Model: {resolved_config.model.name}{head_note}{frozen_note}")
    cache.log_once(f"Device: {devices.describe_devices()}, {forward.compute.dtype} matrix products")
    return Experiment(
        config=resolved_config,
        layers=layers,
        target=target,
        source=source,
        val=val,
        label_indices=target.sample_labels(
            resolved_config.data.labels_per_domain, resolved_config.seed
        ),
        model=model,
        forward=forward,
        starting_decoding=_resolve_starting_decoding(layers, model.pretrained.settings),
        teacher=teacher,
        cache=cache,
    )


def _check_optional_features(config: FrozenConfigDict) -> None:
    """These checks can download WordNet, so they are not part of `validate_config`."""
    if config.eda.copies:
        eda.check_settings(config.eda.alpha, config.eda.copies, config.eda.target)
        eda.require_wordnet(eda.parse_operations(config.eda.operations))
    if config.log.tensorboard:
        tensorboard.require_tensorboard()


def _load_data(config: FrozenConfigDict, cache: RunCache) -> tuple[Splits, Splits | None]:
    data, meta = config.data, config.meta
    needs_source = is_stage_enabled(config, "meta") and meta.data == "source"
    uses_source = needs_source or is_stage_enabled(config, "base") or meta.replay > 0
    target_path, source_path = data.target, data.source
    if data.papers and not (target_path and (source_path or not uses_source)):
        downloaded_paths = cache.download_papers_data()
        target_path = target_path or downloaded_paths[0]
        source_path = source_path or downloaded_paths[1]
    if needs_source and not source_path:
        raise UserError("meta.data=source requires --source=PATH.")
    if source_path and not uses_source:
        cache.log_once("--source is ignored: this config has no stage that uses it.")
    if uses_source and not source_path:
        cache.log_once("Without --source, the base stage and replay are skipped.")
    hold_out = 0.0 if config.adapt.folds else data.hold_out
    target = cache.read_splits(DataRequest(target_path, data.columns, data.blank_answers, hold_out))
    if not (source_path and uses_source):
        return target, None
    request = DataRequest(source_path, data.columns, data.blank_answers, is_source=True)
    source = cache.read_splits(request)
    return target, cache.exclude_scored_passages(source, target, bool(config.adapt.folds))


def _create_forward_pass(config: FrozenConfigDict, model: StartingModel) -> ForwardPass:
    architecture, frozen_layers = model.pretrained.architecture, config.model.frozen_layers
    architecture.check_length(config.windows.length)
    if frozen_layers > architecture.layer_count:
        raise UserError(
            f"model.frozen_layers is {frozen_layers}, but {config.model.name} has "
            f"{architecture.layer_count} layers."
        )
    if frozen_layers < 0:
        frozen_layers = max(architecture.layer_count + frozen_layers, 0)
    compute = select_compute_config(architecture, config.model.dtype, config.device.fused_attention)
    return ForwardPass(architecture, compute, config.windows.length, frozen_layers)


def _resolve_starting_decoding(
    layers: LayeredConfig, saved_settings: Mapping[str, Any]
) -> DecodeConfig:
    config, default = layers.resolve(saved_settings), DecodeConfig()
    section = config.decode.to_dict()
    for field in _RUN_ONLY_DECODE_FIELDS:
        # `adapt` may return the starting model, which must not use a field that was disabled.
        if not (config.adapt.folds and section[field] == getattr(default, field)):
            section[field] = saved_settings.get(f"decode.{field}", getattr(default, field))
    return DecodeConfig.from_section(section)


def _select_val(
    config: FrozenConfigDict, target: Splits, model: StartingModel, cache: RunCache
) -> Sequence[Example]:
    sample = target.sample_val(config.data.val_per_domain)
    val = model.training_record.exclude_seen(sample)
    if seen_count := len(sample) - len(val):
        message = (
            f"model.name={config.model.name} was trained on the passages of {seen_count:,} of the "
            f"{len(sample):,} val questions"
        )
        if not val and not config.adapt.folds:
            raise UserError(f"{message}. Add val questions on other passages.")
        cache.log_once(f"{message}, which are not scored.")
    if not val and not config.adapt.folds:
        raise UserError(
            f"{target.name} has no labelled val questions, and "
            f"data.hold_out={config.data.hold_out} held out none."
        )
    return val
