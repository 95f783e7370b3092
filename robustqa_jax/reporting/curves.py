"""Plots of training: the loss inside the inner loop, and each stage's loss and F1."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.ticker import MaxNLocator

from robustqa_jax.reporting.figures import (
    COLORS,
    MAX_PANELS,
    Plot,
    add_legend,
    create_panels,
    format_omission,
    wrap_label,
)
from robustqa_jax.reporting.summary import Summary

_MAX_EPOCHS = 6
_MAX_POINTS = 200


def compute_inner_losses(summary: Summary) -> dict[int, np.ndarray]:
    """Returns the mean loss at each inner step, by epoch (from 1), over meta-steps and seeds."""
    epochs = collections.defaultdict(list)
    for run in summary.runs:
        for record in run.metrics:
            if record["stage"] == "meta" and record.get("inner_losses"):
                epochs[int(record["epoch"]) + 1].append(record["inner_losses"])
    return {epoch: np.mean(epochs[epoch], axis=0) for epoch in sorted(epochs)}


def compute_stage_curves(summary: Summary) -> dict[tuple[str, str], np.ndarray]:
    """Returns rows of (step within the stage, mean over seeds) for each stage and metric."""
    values: dict[tuple[str, str], dict[int, list[float]]] = {}
    for run in summary.runs:
        first_steps: dict[str, int] = {}
        for record in run.metrics:
            step = record["step"] - first_steps.setdefault(record["stage"], record["step"] - 1)
            for key, metric in ("loss", "loss"), ("f1", "val F1"):
                if record.get(key) is not None:
                    curve = values.setdefault((record["stage"], metric), {})
                    curve.setdefault(step, []).append(record[key])
    return {key: _downsample_curve(curve) for key, curve in values.items()}


def _downsample_curve(curve: dict[int, list[float]]) -> np.ndarray:
    rows = np.array([(step, statistics.fmean(samples)) for step, samples in sorted(curve.items())])
    chunks = np.array_split(rows, min(len(rows), _MAX_POINTS))
    return np.array([chunk.mean(axis=0) for chunk in chunks])


def plot_inner_loop(summaries: Sequence[Summary]) -> Plot | None:
    curves = [
        (summary, losses) for summary in summaries if (losses := compute_inner_losses(summary))
    ]
    if not curves:
        return None
    figure, all_axes = create_panels(len(curves), sharey=True)
    last_epoch = max(max(losses) for _, losses in curves)
    legend_entries = {}
    for axes, (summary, losses) in zip(all_axes, curves, strict=True):
        indices = np.linspace(0, len(losses) - 1, min(len(losses), _MAX_EPOCHS)).round().astype(int)
        for epoch in np.array(list(losses))[indices]:
            color = matplotlib.colormaps["viridis"](0.85 * (epoch - 1) / max(last_epoch - 1, 1))
            steps = range(1, len(losses[epoch]) + 1)
            (legend_entries[epoch],) = axes.plot(steps, losses[epoch], ".-", color=color)
        axes.set(title=wrap_label(summary.group.label), xlabel="inner step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    add_legend(
        figure, {f"epoch {epoch}": legend_entries[epoch] for epoch in sorted(legend_entries)}
    )
    caption = (
        "The loss at each step of the inner loop, averaged over the tasks, meta-steps and seeds "
        f"of an epoch, for up to {_MAX_EPOCHS} epochs from the first to the last."
    )
    return Plot("inner-loop", caption, figure)


def plot_training(summaries: Sequence[Summary]) -> Plot | None:
    curves = [compute_stage_curves(summary) for summary in summaries]
    all_keys = list(dict.fromkeys(key for curve in curves for key in curve))
    keys = all_keys[:MAX_PANELS]
    if not keys:
        return None
    figure, all_axes = create_panels(len(keys))
    legend_entries: dict[str, Any] = {}
    for axes, key in zip(all_axes, keys, strict=True):
        for summary, curve, color in zip(summaries, curves, COLORS, strict=False):
            if key in curve:
                marker = "." if len(curve[key]) < 30 else ""
                (legend_entries[summary.label],) = axes.plot(
                    *curve[key].T, color=color, marker=marker
                )
        axes.set(title=wrap_label(key[0]), xlabel="step", ylabel=key[1])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    add_legend(figure, legend_entries)
    caption = "Each stage's training loss, and val F1 where it was measured, averaged over seeds."
    return Plot(
        "training", caption + format_omission(len(keys), len(all_keys), "the first curves"), figure
    )
