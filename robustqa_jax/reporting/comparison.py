"""The score tables of a run and of a sweep, and sweep.csv."""

import collections
import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustqa_jax.data.formats.writers import open_text_output
from robustqa_jax.evaluation.intervals import Interval
from robustqa_jax.evaluation.predictions import escape_spreadsheet_cell
from robustqa_jax.reporting.run_records import EM, F1, RunGroup, read_sweep
from robustqa_jax.reporting.summary import (
    MIN_TIME_INCREASE_PERCENT,
    Indices,
    Summary,
    select_best,
    summarize_groups,
)
from robustqa_jax.runtime.tables import Table

DIFFERENT_DATA_WARNING = (
    "These runs were scored on different val data. Only runs on the same data are paired."
)
_ABSTENTION_HEADER = ["answerable F1", "abstains"]


def format_run_table(workdir: Path) -> str:
    """Formats a finished run's scores before and after, for the terminal."""
    (group,) = read_sweep(Path(workdir)).groups
    return str(build_gain_table(Summary(group)))


def format_sweep_table(directory: Path) -> str:
    """Formats a sweep's scores, costs and paired differences, for the terminal."""
    groups = read_sweep(Path(directory)).groups
    partitions = summarize_groups(groups)
    blocks = [DIFFERENT_DATA_WARNING] if len(partitions) > 1 else []
    for summaries in partitions:
        blocks += [str(build_score_table(summaries)), str(build_difference_table(summaries))]
    if failures := build_failure_table(groups):
        blocks.append(str(failures))
    return "\n\n".join(blocks)


def write_sweep_csv(directory: Path) -> Path:
    """Writes a row for each run. An unfinished run has no scores."""
    sweep = read_sweep(Path(directory))
    result_keys = ["f1", "em", "seconds", "train_seconds", "windows", "selected_on"]
    header = [*sweep.fields, "seed", *result_keys, "status", "workdir"]
    path = Path(directory) / "sweep.csv"
    with open_text_output(path) as file:
        writer = csv.writer(file)
        writer.writerow([*header, "labels", "has_answer_f1", "abstention_rate"])
        for group in sweep.groups:
            values = [
                escape_spreadsheet_cell(value) if isinstance(value, str) else value
                for value in group.values.values()
            ]
            for run in group.runs:
                results = run.results if run.status == "finished" else {}
                row = [*values, run.seed, *map(results.get, result_keys), run.status]
                row += [
                    run.directory.resolve(),
                    sum(run.label_counts) if run.label_counts else None,
                ]
                row += [results.get("has_answer", {}).get("f1"), results.get("abstention_rate")]
                writer.writerow(row)
    return path


def build_gain_table(summary: Summary) -> Table:
    """Tabulates the scores before and after for each domain, with the gain."""

    def format_means(means: tuple[np.ndarray, np.ndarray]) -> list[str]:
        return [f"{scores[metric]:.2f}" for metric in (F1, EM) for scores in means]

    def build_row(name: str, indices: Indices) -> list[str]:
        count, means = len(indices or summary.examples), summary.compute_means(indices)
        return [
            name,
            str(count),
            *format_means(means),
            format_interval(summary.compute_gain(indices)),
        ]

    rows = [build_row(domain, indices) for domain, indices in summary.domains.items()]
    before, after = summary.compute_macro_means()
    rows.append(build_row("pooled *" if summary.selected_on else "pooled", None))
    rows.append(["macro mean", "", *format_means((before, after)), f"{(after - before)[F1]:+5.1f}"])
    notes = [_format_conclusion(summary)]
    if summary.unanswerable:
        subsets = {"answerable": summary.answerable, "unanswerable": summary.unanswerable}
        rows += [build_row(name, indices) for name, indices in subsets.items() if indices]
        rate_before, rate_after = summary.compute_abstention_rates()
        notes.append(
            f"Abstention rate: {rate_before:.0%} before, {rate_after:.0%} after. "
            + _format_abstention_baseline(summary)
        )
    header = ["domain", "questions", "F1 before", "F1 after", "EM before", "EM after"]
    return Table([*header, "F1 gain [95% interval]"], rows, 5, notes + _list_score_notes([summary]))


def build_score_table(summaries: Sequence[Summary]) -> Table:
    """Tabulates each point's scores and cost."""
    fastest = min(summaries, key=lambda summary: summary.train_seconds)
    label_counts = [_format_label_counts(summary) for summary in summaries]
    shows_labels = len(set(label_counts)) > 1

    def format_abstention(summary: Summary, model_index: int) -> list[str]:
        """`model_index` is 0 for the unadapted model and 1 for the adapted one."""
        if not summary.unanswerable:
            return []
        f1 = (
            summary.compute_means(summary.answerable)[model_index][F1]
            if summary.answerable
            else None
        )
        return [_format_f1(f1), f"{summary.compute_abstention_rates()[model_index]:.0%}"]

    header = ["point", "seeds", "F1", "EM", *_ABSTENTION_HEADER * bool(fastest.unanswerable)]
    header += [*["labels"] * shows_labels, "windows", "seconds", "ITC"]
    rows = []
    # A sweep over models or decoders has several unadapted scores.
    unadapted_by_score = {
        tuple(summary.compute_means()[0].round(6)): summary for summary in summaries
    }
    for (f1, em), summary in unadapted_by_score.items():
        name = (
            "unadapted"
            if len(unadapted_by_score) == 1
            else f"unadapted, as for {summary.group.label}"
        )
        row = [name, "", f"{f1:.2f}", f"{em:.2f}", *format_abstention(summary, 0)]
        rows.append(row + [""] * (len(header) - len(row)))
    for summary, labels in zip(summaries, label_counts, strict=True):
        finished_count, planned_count = len(summary.runs), len(summary.group.runs)
        itc = summary.compute_itc(fastest)
        rows.append(
            [
                summary.label,
                str(finished_count)
                if finished_count == planned_count
                else f"{finished_count} of {planned_count}",
                *(_format_mean_sd(summary.after[..., metric].mean(axis=1)) for metric in (F1, EM)),
                *format_abstention(summary, 1),
                *[labels] * shows_labels,
                f"{summary.window_count:,.0f}",
                f"{summary.train_seconds:,.1f}",
                "reference" if summary is fastest else "-" if itc is None else f"{itc:+.3f}",
            ]
        )
    notes = [
        f"Mean ± SD over seeds on {len(fastest.examples):,} questions. "
        "Seconds are the median training time." + " Labels are per domain." * shows_labels,
        "ITC is the % gain in F1 over the % increase in seconds "
        f"(- if under {MIN_TIME_INCREASE_PERCENT}%). "
        f"Its reference is the fastest point, {fastest.group.label}.",
    ]
    if fastest.unanswerable:
        notes.append(_format_abstention_baseline(fastest))
    return Table(header, rows, len(header) - 1, notes)


def build_difference_table(summaries: Sequence[Summary]) -> Table:
    """Compares each point with the unadapted model and with the best point."""
    best = select_best(summaries)
    rows = [
        [
            summary.label,
            format_interval(summary.gain),
            "best" if summary is best else format_interval(summary.compute_difference(best)),
        ]
        for summary in summaries
    ]
    notes = _list_score_notes(summaries)
    if len({len(summary.runs) for summary in summaries}) > 1:
        notes.append("Two points are compared on as many seeds as both have.")
    if len(summaries) > 1:
        notes.append("The best point was selected on these questions, so its score is optimistic.")
    header = ["point", "F1 against unadapted [95% interval]", "F1 against the best [95% interval]"]
    return Table(header, rows, 0, notes)


def build_domain_table(summaries: Sequence[Summary]) -> Table:
    """Tabulates each point's F1 and gain in each domain."""
    domains = summaries[0].domains
    rows = []
    for summary in summaries:
        means = [
            *map(summary.compute_means, [*domains.values(), None]),
            summary.compute_macro_means(),
        ]
        cells = [f"{after[F1]:.1f} ({after[F1] - before[F1]:+.1f})" for before, after in means]
        rows.append([summary.label, *cells])
    notes = ["Mean F1 over seeds, with the gain over the unadapted model in brackets."]
    return Table(["point", *domains, "pooled", "macro mean"], rows, len(domains) + 2, notes)


def build_candidate_table(adapt: Mapping[str, Any]) -> Table:
    """Tabulates the `adapt` entry of results.json: the baselines, then the candidates."""
    start, *candidates = adapt["candidates"]
    baselines = [start, *adapt.get("baselines", [])]
    has_abstention = "abstention_rate" in start
    rows = []
    for index, entry in enumerate([*baselines, *candidates]):
        row = [entry["name"], _format_f1(entry["f1"])]
        if has_abstention:
            row += [_format_f1(entry["has_answer"]["f1"]), f"{entry['abstention_rate']:.0%}"]
        low, high = entry["interval"]
        gain = f"{entry['gain']:+.1f}" + ("" if low is None else f" [{low:+.1f}, {high:+.1f}]")
        if index < len(baselines):
            outcome = "kept" if entry is start and start["name"] == adapt["winner"] else "baseline"
        elif entry["name"] == adapt["winner"]:
            outcome = "winner"
        else:  # A run of release 0.4.0 has no rejection_reason.
            outcome = entry.get("rejection_reason", "not selected") or "accepted"
        rows.append([*row, gain if index else "", outcome])
    header = ["candidate", "F1", *_ABSTENTION_HEADER * has_abstention, "gain [95% interval]"]
    notes = ["Cross-validated scores on the training labels. Gains are over no adaptation."]
    return Table([*header, "outcome"], rows, len(header) - 1, notes, (0, len(header)))


def build_failure_table(groups: Sequence[RunGroup]) -> Table | None:
    """Lists the runs that have no scores, if there are any."""
    seeds = collections.defaultdict(list)
    for group in groups:
        for run in group.runs:
            if run.status != "finished":
                seeds[group.label, run.status].append(str(run.seed))
    rows = [[label, status, ", ".join(numbers)] for (label, status), numbers in seeds.items()]
    return Table(["runs without scores", "status", "seeds"], rows, 0) if rows else None


def classify_interval(interval: Interval) -> str:
    if not interval.is_bounded:
        return "too few passages to tell"
    if not interval.excludes_zero:
        return "no clear difference"
    return "clearly better" if interval.mean > 0 else "clearly worse"


def format_interval(interval: Interval) -> str:
    bounds = f" [{interval.low:+.1f}, {interval.high:+.1f}]" if interval.is_bounded else ""
    return f"{interval.mean:+5.1f}{bounds} {classify_interval(interval)}"


def _format_conclusion(summary: Summary) -> str:
    sentences = []
    for name, gain in ("F1", summary.gain), ("EM", summary.compute_gain(metric=EM)):
        change = f"{'decreased' if gain.mean < 0 else 'increased'} by {abs(gain.mean):.1f}"
        bounds = f" (95% interval {gain.low:+.1f} to {gain.high:+.1f})" if gain.is_bounded else ""
        sentences.append(
            f"{name} {change if gain.mean else 'is unchanged'}{bounds}: {classify_interval(gain)}."
        )
    return " ".join(sentences)


def _format_abstention_baseline(summary: Summary) -> str:
    f1 = 100 * len(summary.unanswerable) / len(summary.examples)
    return f"Always abstaining scores {f1:.1f} F1."


def _format_label_counts(summary: Summary) -> str:
    counts = [count for run in summary.runs for count in run.label_counts]
    return " to ".join(map(str, sorted({min(counts), max(counts)}))) if counts else "-"


def _format_f1(f1: float | None) -> str:
    return "-" if f1 is None else f"{f1:.2f}"


def _format_mean_sd(values: np.ndarray) -> str:
    return f"{values.mean():.2f}" + (f" ± {values.std(ddof=1):.2f}" if len(values) > 1 else "")


def _list_score_notes(summaries: Sequence[Summary]) -> list[str]:
    notes = [
        f"* Selected on {split}: these questions selected the model, so the score is optimistic."
        for split in sorted({split for summary in summaries for split in summary.selected_on})
    ]
    if any(len(summary.runs) == 1 for summary in summaries):
        notes.append("With one seed, intervals cover the sampling of passages but not of seeds.")
    return notes
