"""Yuen's multi-task training: AdamW at `meta.inner_lr` on the pooled target domains."""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    fields = {"meta.learner": "multitask", "meta.tasks": 1, "meta.inner_steps": 1}
    return make_config(fields, variant)
