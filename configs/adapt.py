"""For your own labels: cross-validates candidates, and keeps one only if it improves F1."""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    fields = {
        "adapt.folds": 3,
        "model.frozen_layers": -2,
        "windows.all_occurrences": True,
        "meta.epochs": 4.0,
        "meta.tasks": 2,
        "meta.inner_steps": 5,
        "meta.batch_size": 8,
        "meta.inner_lr": 1e-4,
        "windows.negative_sampling": "ranked",
        "decode.fit_max_windows": True,
        "decode.reread_tokens": 150,
        "decode.fit_length_penalty": True,
    }
    return make_config(fields, variant)
