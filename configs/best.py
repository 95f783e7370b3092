"""Reptile with distillation, a loss that is robust to label noise, and rereading.

With `--source`, the base stage trains on it for one epoch, and 25% of every inner batch replays it.
docs/results.md has the ablations.
"""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    fields = {
        "model.frozen_layers": -4,
        "base.epochs": 1.0,
        "base.lr": 6e-5,
        "base.schedule": "linear",
        "meta.epochs": 3.5,
        "meta.tasks": 4,
        "meta.inner_steps": 3,
        "meta.batch_size": 8,
        "meta.inner_lr": 1e-4,
        "meta.schedule": "linear",
        "meta.replay": 0.25,
        "windows.all_occurrences": True,
        "loss.robustness": 0.3,
        "distill.teacher": "deepset/roberta-base-squad2",
        "decode.expected_f1_spans": 8,
        "decode.reread_tokens": 150,
        "decode.fit_length_penalty": True,
    }
    return make_config(fields, variant)
