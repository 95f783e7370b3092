"""Adapts a DistilBERT question-answering model to new domains from few labels.

JAX is imported by the first call of `train` or `load`, not by importing the package.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from robustqa_jax.errors import UserError
from robustqa_jax.version import __version__

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from robustqa_jax.inference.reader import Reader

__all__ = ["UserError", "__version__", "get_config", "load", "train"]


def get_config(name: str = "reptile") -> "ConfigDict":
    """A mutable config by name or path, with an optional `:VARIANT`."""
    from robustqa_jax.config import load_config

    return load_config(name)


def train(
    config: "ConfigDict | Mapping[str, Any] | str", workdir: str | os.PathLike[str]
) -> dict[str, Any]:
    """Runs or resumes `config` in `workdir`, and returns the content of `results.json`.

    The data paths are `config.data.target` and `config.data.source`.
    """
    from robustqa_jax.config import LayeredConfig
    from robustqa_jax.experiment.run import run_experiment

    layers = LayeredConfig.from_config(get_config(config) if isinstance(config, str) else config)
    return run_experiment(layers, workdir)


def load(model: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> "Reader":
    """Loads a run directory, a model directory or a hub model; see `Reader`."""
    from robustqa_jax.inference.reader import Reader

    return Reader(model, settings)
