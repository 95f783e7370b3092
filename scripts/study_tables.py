"""Formats a study's records as a Markdown table, and plots F1 against a numeric setting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustqa_jax.evaluation.intervals import (
    Interval,
    compute_paired_interval,
    compute_seed_differences,
)
from robustqa_jax.reporting import figures
from scripts.study_plans import PlotSpec, Row, Study
from scripts.study_records import StudyRecord


def _get_f1_by_seed(
    records: Sequence[StudyRecord], row_name: str, decoder: str
) -> dict[int, np.ndarray]:
    return {
        record.key.seed: np.array(record.f1)
        for record in records
        if (record.key.row, record.key.decoder) == (row_name, decoder)
    }


def _stack_f1(records: Sequence[StudyRecord], row_name: str, decoder: str) -> np.ndarray:
    """Returns F1 as [seed, question]."""
    return np.array(list(_get_f1_by_seed(records, row_name, decoder).values()))


def _compute_difference(
    records: Sequence[StudyRecord], row_name: str, baseline_name: str, decoder: str
) -> Interval | None:
    """Returns None for the baseline itself, and if either row is not recorded.

    A row with a single seed is paired with every seed of the other, so that the difference equals
    that of the two means.
    """
    rows = [_get_f1_by_seed(records, name, decoder) for name in (row_name, baseline_name)]
    if row_name == baseline_name or not all(rows):
        return None
    seeds = max(rows, key=len).keys()
    first, second = (dict.fromkeys(seeds, *f1.values()) if len(f1) == 1 else f1 for f1 in rows)
    differences = compute_seed_differences(first, second)
    return compute_paired_interval(differences, records[0].questions.passages)


def _format_cells(
    study: Study, records: Sequence[StudyRecord], row: Row, decoder: str
) -> list[str]:
    """Returns the F1 cell and the difference cell."""
    means = _stack_f1(records, row.name, decoder).mean(axis=-1)
    deviation = f" ± {means.std(ddof=1):.1f}" if len(means) > 1 else ""
    difference = _compute_difference(records, row.name, row.baseline or study.baseline, decoder)
    interval = "{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*difference) if difference else ""
    return [f"{means.mean():.1f}{deviation}", interval.replace("-", "−")]


def format_table(study: Study, records: Sequence[StudyRecord]) -> str:
    """Formats the rows that are recorded under every decoder of the study."""
    main_decoder, *other_decoders = study.decoders
    domains = np.array(records[0].questions.domains)
    domain_columns = np.unique(domains).tolist() if len(set(domains)) > 1 else []
    has_published = any(row.published_f1 for row in study.rows)
    header = ["Row", "Compared with", "Seeds", "F1", "Difference", *domain_columns]
    for decoder in other_decoders:
        header += [f"F1, {decoder} decoder", "Difference"]
    header += ["Published"] * has_published
    lines = [header, ["---"] * len(header)]
    for row in study.rows:
        if not all(_get_f1_by_seed(records, row.name, decoder) for decoder in study.decoders):
            continue
        f1 = _stack_f1(records, row.name, main_decoder)
        baseline = "" if row.name == study.baseline else row.baseline or study.baseline
        line = [row.name, baseline, str(len(f1)), *_format_cells(study, records, row, main_decoder)]
        line += [f"{f1[:, domains == domain].mean():.1f}" for domain in domain_columns]
        for decoder in other_decoders:
            line += _format_cells(study, records, row, decoder)
        lines.append(line + [row.published_f1] * has_published)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_plot(plot: PlotSpec, study: Study, records: Sequence[StudyRecord], path: Path) -> None:
    """Plots the first decoder's F1. An error bar is the interval of the gain over the baseline."""
    decoder, *_ = study.decoders
    baseline_f1 = _stack_f1(records, study.baseline, decoder).mean()
    x_values = sorted({x_value for row_names in plot.series.values() for x_value in row_names})
    with figures.apply_style():
        figure, (axes,) = figures.create_panels()
        baseline_line = axes.axhline(baseline_f1, color="#555555", ls="--")
        legend_entries: dict[str, Any] = {study.baseline: baseline_line}
        for index, (name, row_names) in enumerate(plot.series.items()):
            x_offset = 0.04 * (index - (len(plot.series) - 1) / 2)
            points = [
                (x_values.index(x_value) + x_offset, *gain)
                for x_value, row_name in row_names.items()
                if (gain := _compute_difference(records, row_name, study.baseline, decoder))
            ]
            if points:
                x, mean, _, high = np.array(points).T
                color = figures.COLORS[index]
                legend_entries[name] = axes.errorbar(
                    x, baseline_f1 + mean, high - mean, color=color, marker="o", capsize=3
                )
        axes.set(xlabel=plot.x_label, ylabel="F1")
        axes.set_xticks(range(len(x_values)), map(str, x_values))
        figures.add_legend(figure, legend_entries)
        figure.savefig(path, metadata={"Date": None})
