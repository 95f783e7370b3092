"""The papers' baseline: train on `--source` if it is given, then fine-tune on the target.

Both stages are scored. `--config.finetune.epochs=0` skips fine-tuning.
"""

from ml_collections import ConfigDict

from robustqa_jax.defaults import make_config


def get_config(variant: str = "") -> ConfigDict:
    fields = {"base.epochs": 3.0, "meta.epochs": 0.0, "finetune.epochs": 5.0}
    return make_config(fields, variant)
