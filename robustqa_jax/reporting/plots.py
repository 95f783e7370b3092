"""Plots of scores: against swept fields, by domain and against time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from robustqa_jax.reporting.figures import (
    COLORS,
    MAX_PANELS,
    Plot,
    add_legend,
    create_panels,
    format_omission,
    wrap_label,
)
from robustqa_jax.reporting.run_records import F1, format_values
from robustqa_jax.reporting.summary import Indices, Summary

_UNADAPTED_STYLE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 1}
_ERROR_BAR_CAPTION = (
    "Bars are 95% intervals of the paired gain: one that crosses the unadapted model's dashed line "
    "is no clear difference."
)


def plot_field(summaries: Sequence[Summary], field: str) -> Plot:
    """Plots F1 against one field, with a line for each setting of the other fields."""
    figure, (axes,) = create_panels()
    positions = _assign_positions(summaries, field)
    lines: dict[str, list[Summary]] = {}
    for summary in summaries:
        other_values = {
            name: value for name, value in summary.group.values.items() if name != field
        }
        lines.setdefault(format_values(other_values), []).append(summary)
    ranked_names = sorted(lines, key=lambda name: -max(summary.f1 for summary in lines[name]))
    names = [name for name in lines if name in ranked_names[: len(COLORS)]]
    entries = _draw_unadapted_lines(axes, summaries)
    for name, color, offset in zip(names, COLORS, _compute_offsets(len(names), 0.3), strict=False):
        points = (
            (positions[str(summary.group.values[field])] + offset, summary.f1, summary)
            for summary in lines[name]
        )
        line = sorted(points, key=lambda point: point[0])
        for x, _, summary in line:
            seeds = summary.after[..., F1].mean(axis=1)
            axes.plot([x + 0.025] * len(seeds), seeds, ".", color=color, alpha=0.4, markersize=5)
            entries[name or "adapted"] = _draw_score(axes, x, summary, color)
        if _is_numeric(summaries, field):
            axes.plot([x for x, _, _ in line], [f1 for _, f1, _ in line], color=color, linewidth=1)
    axes.set_xticks(
        range(len(positions)),
        [wrap_label(value, max(100 // len(positions), 8)) for value in positions],
    )
    axes.set(
        xlabel=wrap_label(field, 80),
        ylabel=_format_f1_label(summaries),
        xlim=(-0.5, len(positions) - 0.5),
    )
    add_legend(figure, entries)
    caption = f"F1 against {field}. Small dots are seeds. {_ERROR_BAR_CAPTION}"
    return Plot(
        f"f1-{field}", caption + format_omission(len(names), len(lines), "the best lines"), figure
    )


def plot_heat_map(summaries: Sequence[Summary], fields: Sequence[str]) -> Plot:
    """Plots F1 over the grid of two fields."""
    figure, (axes,) = create_panels()
    rows, columns = (_assign_positions(summaries, field) for field in fields)
    figure.set_figheight(max(2.4, 0.8 + 0.55 * len(rows)))
    gains = np.full((len(rows), len(columns)), np.nan)
    # The colour range is capped, so that one outlier does not hide the other differences.
    color_limit = min(max(1, *(abs(summary.gain.mean) for summary in summaries)), 15)
    for summary in summaries:
        first, second = map(str, summary.group.values.values())
        row, column, gain = rows[first], columns[second], summary.gain
        gains[row, column] = gain.mean
        margin = f" ± {gain.high - gain.mean:.1f}" if gain.is_bounded else ""
        text = f"{summary.f1:.1f}\n{gain.mean:+.1f}{margin}"
        weight = "bold" if gain.excludes_zero else "normal"
        axes.text(column, row, text, ha="center", va="center", weight=weight)
    # Only the central half of the colour map is used, on which black text is legible.
    edges = (np.arange(len(positions) + 1) - 0.5 for positions in (columns, rows))
    colors = np.clip(gains / color_limit, -1, 1)
    axes.pcolormesh(*edges, colors, cmap="RdBu", vmin=-2, vmax=2, edgecolors="white")
    axes.set_xticks(range(len(columns)), [wrap_label(value, 16) for value in columns])
    axes.set_yticks(range(len(rows)), [wrap_label(value, 16) for value in rows])
    axes.set(
        ylabel=wrap_label(fields[0]),
        xlabel=wrap_label(fields[1], 80),
        title=_format_f1_label(summaries),
    )
    axes.grid(False)
    caption = (
        "F1, and below it the gain over the unadapted model with its 95% interval. "
        "Blue is a gain, red a loss, and bold a clear difference. An empty cell has no scores."
    )
    return Plot("heat-map", caption, figure)


def plot_domains(summaries: Sequence[Summary]) -> Plot:
    figure, (axes,) = create_panels()
    sizes = {domain: len(indices) for domain, indices in summaries[0].domains.items()}
    domains = sorted(sorted(sizes, key=lambda domain: -sizes[domain])[:MAX_PANELS])
    entries = {}
    for summary, color, offset in zip(
        summaries, COLORS, _compute_offsets(len(summaries), 0.7), strict=False
    ):
        for position, domain in enumerate(domains):
            x, half_width = position + offset, 0.35 / len(summaries)
            before = summary.compute_means(summary.domains[domain])[0][F1]
            (entries["unadapted"],) = axes.plot(
                [x - half_width, x + half_width], [before] * 2, **_UNADAPTED_STYLE
            )
            entries[summary.label] = _draw_score(axes, x, summary, color, summary.domains[domain])
    axes.set_xticks(range(len(domains)), [wrap_label(name, 96 // len(domains)) for name in domains])
    axes.set(ylabel=_format_f1_label(summaries), xlim=(-0.5, len(domains) - 0.5))
    add_legend(figure, entries)
    caption = f"F1 in each domain. {_ERROR_BAR_CAPTION}" + format_omission(
        len(domains), len(sizes), "the largest domains"
    )
    return Plot("domains", caption, figure)


def plot_time(summaries: Sequence[Summary]) -> Plot:
    figure, (axes,) = create_panels()
    entries = _draw_unadapted_lines(axes, summaries)
    for summary, color in zip(summaries, COLORS, strict=False):
        entries[summary.label] = _draw_score(axes, summary.train_seconds, summary, color)
    axes.set(xlabel="training seconds", ylabel=_format_f1_label(summaries))
    add_legend(figure, entries)
    return Plot("time", f"F1 against the median training time. {_ERROR_BAR_CAPTION}", figure)


def _draw_score(axes: Axes, x: float, summary: Summary, color: str, indices: Indices = None) -> Any:
    gain = summary.gain if indices is None else summary.compute_gain(indices)
    before, after = (scores[F1] for scores in summary.compute_means(indices))
    if gain.is_bounded:
        bar = np.clip([before + gain.low, before + gain.high], 0, 100)
        axes.plot([x, x], bar, color=color, marker="_", linewidth=1.2)
    return axes.plot(x, after, "o", color=color, markersize=5)[0]


def _draw_unadapted_lines(axes: Axes, summaries: Sequence[Summary]) -> dict[str, Any]:
    scores = sorted({round(summary.compute_means()[0][F1], 6) for summary in summaries})
    return {"unadapted": [axes.axhline(score, **_UNADAPTED_STYLE) for score in scores][0]}


def _assign_positions(summaries: Sequence[Summary], field: str) -> dict[str, int]:
    """Assigns evenly spaced axis positions, which suit counts, learning rates and names."""
    values = [summary.group.values[field] for summary in summaries]
    ordered = sorted(values) if _is_numeric(summaries, field) else values
    return {value: position for position, value in enumerate(dict.fromkeys(map(str, ordered)))}


def _is_numeric(summaries: Sequence[Summary], field: str) -> bool:
    return all(type(summary.group.values[field]) in (int, float) for summary in summaries)


def _compute_offsets(count: int, width: float) -> np.ndarray:
    """Returns x offsets that keep the error bars of several lines from overlapping."""
    return width * ((np.arange(count) + 0.5) / count - 0.5)


def _format_f1_label(summaries: Sequence[Summary]) -> str:
    selected = sorted({split for summary in summaries for split in summary.selected_on})
    return f"F1 (* selected on {' and '.join(selected)})" if selected else "F1"
