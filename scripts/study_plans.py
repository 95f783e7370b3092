"""The rows of each study. A row is a packaged config with overrides."""

import functools
from typing import Any, NamedTuple

from robustqa_jax.config import LayeredConfig, load_config

type Overrides = dict[str, Any]

LABEL_COUNTS = (16, 64, 256)


class Row(NamedTuple):
    """One row of a table.

    Attributes:
        name: The argument of `--row`, and the key of the row's records.
        short_overrides: Additional overrides under `--short`.
        baseline: The row that this one is compared with, if not the study's baseline.
        published_f1: The paper's val F1, under the papers' decoder.
    """

    name: str
    config_name: str
    overrides: Overrides = {}
    short_overrides: Overrides = {}
    uses_source: bool = False
    baseline: str = ""
    published_f1: str = ""

    def build_config(self, short: bool) -> LayeredConfig:
        overrides = self.overrides | (self.short_overrides if short else {})
        return LayeredConfig.from_config(load_config(self.config_name)).with_overrides(overrides)


class PlotSpec(NamedTuple):
    """A plot of F1 against a numeric setting."""

    x_label: str
    series: dict[str, dict[int, str]]  # For each series, the row name at each x value.


class Study(NamedTuple):
    rows: list[Row]
    decoders: dict[str, Overrides] = {"default": {}}
    splits_data: bool = False  # Whether `--data` is one file, to be split into train and val.
    plot: PlotSpec | None = None
    baseline: str = "No adaptation"


_UNADAPTED = Row("No adaptation", "reptile", {"meta.epochs": 0})
_BOTH_DECODERS = {"default": {}, "papers'": {"decode.min_answer_tokens": 2}}
_NO_REREADING: Overrides = {"decode.reread_tokens": 0}
# `best` at about half its training time, which makes the ablations feasible on a CPU.
_REDUCED_OVERRIDES: Overrides = {
    "meta.epochs": 2.0,
    "meta.tasks": 2,
    "meta.inner_steps": 5,
} | _NO_REREADING


def _build_papers_rows() -> list[Row]:
    # Higher learning rates compensate for the frozen layers.
    short = {"model.frozen_layers": 2, "meta.inner_lr": 5e-5, "finetune.lr": 5e-5}
    short_finetune = short | {"finetune.steps": 48}
    short_fomaml = short | {"meta.inner_lr": 1.7e-5, "meta.outer_lr": 1.7e-5}
    short_source = {"model.frozen_layers": 4, "meta.steps": 12, "meta.outer_lr": 2e-4}
    short_source |= {"finetune.epochs": 1, "finetune.lr": 2e-4}
    # The default starting model replaces the papers' baseline.
    no_base = {"base.epochs": 0}
    eda_settings = (
        ("synonym", 0.05, 4, "51.33"),
        ("insert", 0.1, 2, "50.76"),
        ("swap", 0.2, 2, "50.88"),
        ("delete", 0.3, 1, "51.49"),
    )
    source_splits = (
        ("even", "", "45.93"),
        ("separated", "nat_questions", "45.58"),
        ("by_task", "", "35.80"),
    )
    make_row = functools.partial(Row, short_overrides=short, baseline="Reptile")
    return [
        _UNADAPTED._replace(published_f1="47.10"),
        Row("Reptile", "reptile", short_overrides=short, published_f1="51.10"),
        make_row("Multi-task", "multitask", published_f1="50.10"),
        make_row("Reptile by size", "reptile", {"meta.sampling": "size"}, published_f1="48.72"),
        make_row("First-order MAML", "fomaml", short_overrides=short_fomaml, published_f1="49.35"),
        # These train on as many windows as Reptile's 3 meta-steps with K = 5.
        *(
            make_row(
                f"Reptile, K = {inner_steps}",
                "reptile",
                {"meta.inner_steps": inner_steps, "meta.steps": 15 // inner_steps},
                published_f1=published_f1,
            )
            for inner_steps, published_f1 in ((1, "47.41"), (3, "48.99"))
        ),
        Row("Fine-tuning", "baseline", no_base, short_finetune),
        *(
            Row(
                f"EDA, {operation}",
                "eda",
                no_base | {"eda.operations": operation, "eda.alpha": alpha, "eda.copies": copies},
                short_finetune,
                baseline="Fine-tuning",
                published_f1=published_f1,
            )
            for operation, alpha, copies, published_f1 in eda_settings
        ),
        *(
            Row(
                f"Source Reptile, {split}",
                "reptile_indomain",
                {"meta.split": split, "meta.held_out": held_out},
                short_source,
                uses_source=True,
                published_f1=published_f1,
            )
            for split, held_out, published_f1 in source_splits
        ),
    ]


def _build_ablation_rows(baseline: Row, ablations: dict[str, Overrides]) -> list[Row]:
    """Returns `baseline`, then a variant of it for each ablation."""
    variants = (
        baseline._replace(
            name=f"{baseline.name}, {name}",
            overrides=baseline.overrides | overrides,
            baseline=baseline.name,
        )
        for name, overrides in ablations.items()
    )
    return [baseline, *variants]


def _build_best_rows() -> list[Row]:
    short_base = {"base.steps": 400}
    make_source_row = functools.partial(Row, short_overrides=short_base, uses_source=True)
    rereading_ablation = {"no rereading": _NO_REREADING}
    ablations: dict[str, Overrides] = {
        "no teacher": {"distill.teacher": ""},
        "no robust loss": {"loss.robustness": 0},
        "first occurrence only": {"windows.all_occurrences": False},
        "a constant rate": {"meta.schedule": "constant"},
        "4 tasks of 3 steps": {"meta.tasks": 4, "meta.inner_steps": 3},
        "no expected F1": {"decode.expected_f1_spans": 1},
        "no length penalty": {"decode.fit_length_penalty": False},
        "a length penalty of 0.15": {
            "decode.fit_length_penalty": False,
            "decode.length_penalty": 0.15,
        },
    }
    source_ablations: dict[str, Overrides] = {
        "no expected F1": ablations["no expected F1"],
        "no replay": {"meta.replay": 0},
        "29% of the base stage": short_base,
    }
    roberta = {"model.name": "deepset/tinyroberta-squad2"}
    unadapted_roberta = Row("TinyRoBERTa, no adaptation", "reptile", _UNADAPTED.overrides | roberta)
    return [
        *_build_ablation_rows(_UNADAPTED, {"rereading": {"decode.reread_tokens": 150}}),
        *_build_ablation_rows(Row("Best", "best"), rereading_ablation),
        *_build_ablation_rows(make_source_row("Best, with a source", "best"), rereading_ablation),
        *_build_ablation_rows(Row("Quick", "best", _REDUCED_OVERRIDES), ablations),
        *_build_ablation_rows(
            make_source_row("Quick, with a source", "best", _REDUCED_OVERRIDES), source_ablations
        ),
        unadapted_roberta,
        Row(
            "TinyRoBERTa, quick",
            "best",
            _REDUCED_OVERRIDES | roberta,
            baseline=unadapted_roberta.name,
        ),
    ]


def _build_incremental_rows() -> list[Row]:
    """Adds the training components of `best` to standard fine-tuning, one at a time."""
    finetuning = {
        "model.frozen_layers": 4,
        "windows.max_without_answer": 0,
        "meta.epochs": 1,
        "meta.batch_size": 8,
        "meta.inner_lr": 1e-4,
        "meta.schedule": "linear",
    }
    all_occurrences = finetuning | {"windows.all_occurrences": True}
    robust_loss = {"loss.robustness": 0.3}
    distillation = {"distill.teacher": "deepset/roberta-base-squad2"}
    combined = all_occurrences | robust_loss | distillation
    reptile = {"meta.learner": "reptile", "meta.tasks": 2, "meta.inner_steps": 5}
    reptile |= {"meta.inner_lr": 2e-4, "meta.epochs": 2.5}
    variants: list[tuple[str, Overrides, str]] = [
        ("A. Fine-tuning", finetuning, ""),
        ("B. A + all occurrences", all_occurrences, "A"),
        ("C. B + robust loss", all_occurrences | robust_loss, "B"),
        ("D. B + teacher", all_occurrences | distillation, "B"),
        ("E. B + both", combined, "B"),
        ("F. E + windows without the answer", combined | {"windows.max_without_answer": 8}, "E"),
        ("G. E as Reptile, 2.5 epochs", combined | reptile, "E"),
    ]
    names_by_letter = {name[0]: name for name, _, _ in variants}
    rows = (
        Row(name, "multitask", overrides, baseline=names_by_letter.get(baseline_letter, ""))
        for name, overrides, baseline_letter in variants
    )
    return [_UNADAPTED, *rows]


def _build_label_count_study(overrides: Overrides) -> Study:
    methods: list[tuple[str, str, Overrides, float]] = [
        ("Multi-task", "multitask", overrides, 1e-4),
        ("Reptile", "reptile", overrides, 1e-4),
        ("Quick", "best", overrides | _REDUCED_OVERRIDES, 2e-4),
    ]
    series = {
        name: {count: f"{name}, {count} labels" for count in LABEL_COUNTS} for name, *_ in methods
    }
    rows = [
        Row(
            row_name,
            config_name,
            method_overrides | {"data.labels_per_domain": count},
            {"model.frozen_layers": 4, "meta.inner_lr": short_inner_lr},
        )
        for name, config_name, method_overrides, short_inner_lr in methods
        for count, row_name in series[name].items()
    ]
    return Study([_UNADAPTED, *rows], splits_data=True, plot=PlotSpec("labels", series))


_INNER_STEPS_PLOT = PlotSpec(
    "inner steps", {"Reptile": {1: "Reptile, K = 1", 3: "Reptile, K = 3", 5: "Reptile"}}
)

STUDIES = {
    "papers": Study(_build_papers_rows(), _BOTH_DECODERS, plot=_INNER_STEPS_PLOT),
    "best": Study(_build_best_rows(), _BOTH_DECODERS),
    "levers": Study(_build_incremental_rows()),
    "amazon": _build_label_count_study({}),
    "covid": _build_label_count_study({"windows.max_without_answer": 2}),
}
