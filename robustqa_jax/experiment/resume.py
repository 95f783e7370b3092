"""Keeps a run's stored settings where a later release has changed a default or a preset."""

import dataclasses
import logging

from robustqa_jax.config import LayeredConfig, flatten_config, list_presets, load_config
from robustqa_jax.storage.run_directory import StoredSettings, is_invocation_field

logger = logging.getLogger(__name__)


def apply_stored_settings(layers: LayeredConfig, stored: StoredSettings | None) -> LayeredConfig:
    """`layers` with the stored value of each field that neither command set explicitly.

    Another preset, or a changed or omitted override, remains a difference that the run directory
    rejects.
    """
    if stored is None:
        return layers
    differences = _find_differences(layers, stored)
    return layers.with_stored(differences) if _has_same_preset(layers, stored) else layers


def log_stored_settings(layers: LayeredConfig, workdir: str) -> None:
    if layers.stored:
        values = ", ".join(f"{name}={value!r}" for name, value in layers.stored.items())
        logger.info(
            "%s keeps its stored settings, which differ from the defaults: %s", workdir, values
        )


def _find_differences(layers: LayeredConfig, stored: StoredSettings) -> dict[str, object]:
    explicit_fields = {*layers.overrides, *stored.override_names}
    return {
        name: stored.fields[name]
        for name, value in flatten_config(layers.resolve()).items()
        if stored.fields[name] != value
        and name not in explicit_fields
        and not is_invocation_field(name)
    }


def _has_same_preset(layers: LayeredConfig, stored: StoredSettings) -> bool:
    if stored.preset_name is not None:
        return stored.preset_name == layers.preset_name
    # Without a record, the run's preset is taken to be the one that differs least from its config.
    presets = (load_config(name).preset_values for name in list_presets())
    alternatives = (dataclasses.replace(layers, preset=preset) for preset in presets)
    distance = len(_find_differences(layers, stored))
    return all(distance <= len(_find_differences(other, stored)) for other in alternatives)
