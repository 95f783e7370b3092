"""Yuen's first-order MAML on the target domains."""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    fields = {
        "meta.learner": "fomaml",
        "meta.tasks": 3,
        "meta.inner_lr": 1e-5,
        "meta.sampling": "size",
    }
    return make_config(fields, variant)
