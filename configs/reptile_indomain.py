"""Lin and Zhou's serial Reptile on `--source`, then fine-tuning on the target."""

from ml_collections import ConfigDict

from robustqa_jax.defaults import PAPERS, make_config

# The meta stage replaces the base stage.
ROBUSTQA = PAPERS | {"base.epochs": 0.0}


def get_config(variant: str = "") -> ConfigDict:
    fields = {
        "model.name": "distilbert/distilbert-base-uncased",
        "meta.data": "source",
        "meta.tasks": 1,
        "meta.batch_size": 18,
        "meta.inner_optimizer": "sgd",
        "meta.inner_lr": 0.1,
        "meta.outer_optimizer": "adamw",
        "meta.outer_lr": 3e-5,
        "meta.split": "even",
        "meta.feed": "repeated",
        "finetune.epochs": 5.0,
    }
    return make_config(fields, variant, {"robustqa": ROBUSTQA})
