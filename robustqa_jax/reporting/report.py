"""Writes a self-contained HTML page about runs and sweeps, and its plots as files."""

import base64
import importlib.resources
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from robustqa_jax.data import output_guard
from robustqa_jax.data.formats.writers import open_text_output
from robustqa_jax.errors import UserError
from robustqa_jax.reporting import comparison, curves, figures, plots
from robustqa_jax.reporting.changes import find_largest_changes
from robustqa_jax.reporting.run_records import SweepRecord, read_sweep
from robustqa_jax.reporting.summary import Summary, select_best, summarize_groups


def write_report(directories: Sequence[Path], out: Path | None = None) -> Path:
    """Writes `out` (by default report.html in the first directory), and plots/ next to it."""
    paths = [Path(directory) for directory in directories]
    sweeps = _read_sweeps(paths)
    out = paths[0] / "report.html" if out is None else Path(out)
    if out.is_dir():
        out /= "report.html"
    output_guard.check_output_path(out, output_guard.REPORT)
    groups = [group for sweep in sweeps for group in sweep.groups]
    partitions = summarize_groups(groups)
    source = importlib.resources.files(__package__).joinpath("report.html.jinja")
    template = jinja2.Template(
        source.read_text(encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    try:
        with figures.apply_style():
            plot_writer = _PlotWriter(out.parent / "plots")
            sections = [_build_section(summaries, sweeps, plot_writer) for summaries in partitions]
        page = template.render(
            title=", ".join(sweep.name for sweep in sweeps),
            warning=comparison.DIFFERENT_DATA_WARNING if len(partitions) > 1 else "",
            failures=comparison.build_failure_table(groups),
            sections=sections,
        )
        with open_text_output(out) as file:
            file.write(page)
    except OSError as error:
        raise UserError(f"Can't write the report to {out}: {error.strerror}.") from error
    return out


def _read_sweeps(directories: Sequence[Path]) -> list[SweepRecord]:
    distinct_directories = {directory.resolve(): directory for directory in directories}
    if not distinct_directories:
        raise UserError("A report needs a run or sweep directory.")
    # Paths relative to the common parent distinguish runs/a/seed0 from runs/b/seed0.
    root = os.path.commonpath([path.parent for path in distinct_directories])
    sweeps = []
    for path, directory in distinct_directories.items():
        sweep = read_sweep(
            directory, os.path.relpath(path, root) if len(distinct_directories) > 1 else ""
        )
        if all(run.status == "unfinished" for group in sweep.groups for run in group.runs):
            raise UserError(f"No run of the sweep in {directory} has finished. Resume it first.")
        sweeps.append(sweep)
    return sweeps


class _PlotWriter:
    """Saves plots under unique names, and returns their template variables."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._names: set[str] = set()

    def save_plots(
        self, *candidates: figures.Plot | None, source: str = ""
    ) -> list[dict[str, str]]:
        images = []
        for plot in filter(None, candidates):
            name = self._reserve_name(re.sub(r"[^\w.-]", "_", plot.name))
            svg = base64.b64encode(plot.save(self._directory / name)).decode()
            images.append({"name": name, "caption": plot.caption, "source": source, "svg": svg})
        return images

    def _reserve_name(self, stem: str) -> str:
        """Numbers a name that this report has used, or that another program's file has."""
        name, number = stem, 1
        while name in self._names or not figures.is_replaceable(self._directory / name):
            number += 1
            name = f"{stem}-{number}"
        self._names.add(name)
        return name


def _build_section(
    summaries: list[Summary], sweeps: list[SweepRecord], writer: _PlotWriter
) -> dict[str, Any]:
    """Returns the template variables for the points that answered one set of questions."""
    best = select_best(summaries)
    other_summaries = [summary for summary in summaries if summary is not best]
    top_summaries = sorted(summaries, key=lambda summary: -summary.f1)[: len(figures.COLORS)]
    plotted_summaries = [summary for summary in summaries if summary in top_summaries]
    field_plots = []
    for sweep in sweeps:
        labels = {group.label for group in sweep.groups}
        if members := [summary for summary in summaries if summary.group.label in labels]:
            field_plots += writer.save_plots(
                plots.plot_heat_map(members, sweep.fields) if len(sweep.fields) == 2 else None,
                *(plots.plot_field(members, field) for field in sweep.fields),
                source=sweep.name if len(sweeps) > 1 else "",
            )
    run = best.runs[0]
    adapt = run.results.get("adapt")
    return {
        "best": best,
        "run": run,
        "adapt": adapt,
        "candidates": comparison.build_candidate_table(adapt) if adapt else None,
        "f1_before": best.compute_means()[0][0],
        "gain_class": comparison.classify_interval(best.gain),
        "other_count": len(other_summaries),
        "tie_count": sum(
            not other.compute_difference(best).excludes_zero for other in other_summaries
        ),
        "scores": comparison.build_score_table(summaries),
        "differences": comparison.build_difference_table(summaries),
        "domains": comparison.build_domain_table(summaries),
        "gains": comparison.build_gain_table(best),
        "omission_note": figures.format_omission(
            len(plotted_summaries), len(summaries), "the points with the highest F1"
        ),
        "field_plots": field_plots,
        "domain_plots": writer.save_plots(plots.plot_domains(plotted_summaries)),
        "training_plots": writer.save_plots(
            plots.plot_time(plotted_summaries),
            curves.plot_inner_loop(plotted_summaries),
            curves.plot_training(plotted_summaries),
        ),
        "changes": {
            "improved": find_largest_changes(run, 1),
            "regressed": find_largest_changes(run, -1),
        },
        "config": json.dumps(run.config, indent=2, ensure_ascii=False),
    }
