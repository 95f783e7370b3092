"""The papers' studies, for `--sweep=NAME`. Each is a list of points: {field: value}."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any


def make_grid(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


_BEST_ALPHAS = {"synonym": 0.05, "insert": 0.1, "swap": 0.2, "delete": 0.3}
_SOURCES = ("nat_questions", "newsqa", "squad")
_FEEDS = ("repeated", "different")

SWEEPS = {
    # With configs/reptile.py.
    "inner_steps": make_grid({"meta.inner_steps": (1, 3, 5)}),
    "tasks": make_grid({"meta.tasks": (1, 4, 8, 12)}),
    "rates": make_grid({"meta.inner_lr": (3e-3, 3e-5, 3e-8), "meta.outer_lr": (1, 0.5, 1e-5)}),
    "sampling": make_grid({"meta.sampling": ("0.6:0.3:0.1", "0.1:0.6:0.3", "0.3:0.1:0.6")}),
    "learners": [
        {
            "meta.learner": learner,
            "meta.sampling": sampling,
            "meta.tasks": tasks,
            "meta.inner_lr": inner_lr,
            "meta.outer_lr": outer_lr,
            "meta.outer_optimizer": outer_optimizer,
        }
        for learner, sampling, tasks, inner_lr, outer_lr, outer_optimizer in (
            ("multitask", "size", 1, 3e-5, 1, "sgd"),
            ("reptile", "uniform", 8, 3e-5, 1, "sgd"),
            ("reptile", "size", 8, 3e-5, 1, "sgd"),
            ("fomaml", "size", 3, 1e-5, 1e-5, "adamw"),
        )
    ],
    # With configs/eda.py.
    "eda_alpha": make_grid(
        {"eda.operations": [*_BEST_ALPHAS], "eda.alpha": (0.05, 0.1, 0.2, 0.3, 0.4)}
    ),
    "eda_copies": [
        {"eda.operations": operation, "eda.alpha": alpha, "eda.copies": copies}
        for operation, alpha in _BEST_ALPHAS.items()
        for copies in (1, 2, 4, 8, 16)
    ],
    # With configs/reptile_indomain.py.
    "splits": [
        {"meta.split": split, "meta.feed": feed, "meta.held_out": held_out}
        for split, held_out in (("even", ""), ("separated", "nat_questions"), ("by_task", ""))
        for feed in _FEEDS
    ],
    "held_out": make_grid({"meta.split": ("separated",), "meta.held_out": _SOURCES}),
    # With any config.
    "labels": make_grid({"data.labels_per_domain": (8, 16, 32, 64, 127)}),
}
