"""Yuen's Reptile on the target domains: 8 tasks of 5 AdamW steps. These are the defaults."""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config({"meta.learner": "reptile"}, variant)
