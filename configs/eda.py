"""Lin and Zhou's best EDA setting: the baseline, with one copy of each passage after deletion."""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    fields = {
        "base.epochs": 3.0,
        "meta.epochs": 0.0,
        "finetune.epochs": 5.0,
        "eda.operations": "delete",
        "eda.alpha": 0.3,
        "eda.copies": 1,
    }
    return make_config(fields, variant)
