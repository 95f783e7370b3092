"""Runs the points of a grid in one process, with shared caches and equal window budgets."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from robustqa_jax.config import DEFAULT_FIELDS, LayeredConfig
from robustqa_jax.errors import DivergenceError
from robustqa_jax.experiment.grid import GridPoint
from robustqa_jax.experiment.resume import apply_stored_settings, log_stored_settings
from robustqa_jax.experiment.run import RunPlan, execute_run, plan_run
from robustqa_jax.experiment.run_cache import RunCache
from robustqa_jax.experiment.setup import create_experiment
from robustqa_jax.experiment.stage_runner import get_training_key
from robustqa_jax.runtime import sharding
from robustqa_jax.runtime.progress import format_duration
from robustqa_jax.storage.run_directory import RunDirectory, escape_path_component

_TARGET_FIELDS = {
    "data.target",
    "data.papers",
    "data.columns",
    "data.blank_answers",
    "data.hold_out",
    "adapt.folds",
}
# The fields that each hash of `Experiment.identity` depends on.
_HASH_DEPENDENCIES = {
    "data": _TARGET_FIELDS,
    "source": _TARGET_FIELDS | {"data.source"},
    "model": {"model.name"},
    "teacher": {"distill.teacher"},
}

logger = logging.getLogger(__name__)


def run_sweep(
    layers: LayeredConfig, points: Sequence[GridPoint], workdir: str, keep_models: bool
) -> None:
    directory, fields = RunDirectory(workdir), list(points[0].values)
    directory.check_separate_from_data(layers.resolve())
    # Swept values may differ between commands on one directory. All other fields must not.
    common_layers = layers.with_overrides(
        {field: DEFAULT_FIELDS[field] for field in (*fields, "seed")}
    )
    stored = directory.read_settings()
    common_layers = apply_stored_settings(common_layers, stored)
    log_stored_settings(common_layers, directory.name)
    configs = [point.apply_to(common_layers) for point in points]
    cache = RunCache(len(points), max(config.resolve().meta.inner_steps for config in configs))
    plans = [plan_run(create_experiment(config, cache)) for config in configs]
    with directory.lock():
        directory.initialize(
            common_layers.resolve(), common_layers, _get_sweep_identity(plans, fields)
        )
        manifest = directory.read_json("sweep.json") if directory.contains("sweep.json") else {}
        entries, budgets = manifest.get("runs", []), manifest.get("budgets", {})
        plans = [
            _restore_plan(*pair, entries, directory) for pair in zip(plans, points, strict=True)
        ]
        # The budgets that release 0.4.0 stored, without a preset name, exclude query windows.
        counts_queries = stored is None or stored.preset_name is not None
        plans = _equalize_budgets(plans, budgets, counts_queries)
        runs = []
        for point, plan in zip(points, plans, strict=True):
            name = f"runs/{escape_path_component(point.name)}"
            run_directory = directory.get_subdirectory(name)
            run_directory.check_identity(plan.experiment.config, plan.experiment.identity)
            entry = {"values": point.values, "seed": point.seed, "workdir": name}
            entries += [] if entry in entries else [entry]
            if not any(map(run_directory.contains, ("results.json", "diverged.json"))):
                runs.append((point, plan, run_directory))
        directory.write_json("sweep.json", {"fields": fields, "budgets": budgets, "runs": entries})
        if len(runs) < len(points):
            logger.info("%d of %d runs are already finished.", len(points) - len(runs), len(points))
        _execute_runs(runs, keep_models)
        with sharding.synchronize_errors(f"Writing the report of {directory.name}"):
            if directory.is_primary:
                from robustqa_jax.reporting.comparison import write_sweep_csv
                from robustqa_jax.reporting.report import write_report

                write_sweep_csv(directory.path)
                write_report([directory.path])
            directory.publish()


def _get_sweep_identity(plans: Sequence[RunPlan], fields: Sequence[str]) -> dict[str, Any]:
    """The swept fields, and the hashes that none of them affects."""
    identity: dict[str, Any] = {"swept": sorted(fields)}
    for name, dependencies in _HASH_DEPENDENCIES.items():
        if dependencies.isdisjoint(fields):
            hashes = (plan.experiment.identity.get(name) for plan in plans)
            identity[name] = next(filter(None, hashes), None)
    return identity


def _rebuild_plan(plan: RunPlan, layers: LayeredConfig) -> RunPlan:
    experiment = plan.experiment
    return (
        plan
        if layers == experiment.layers
        else plan_run(create_experiment(layers, experiment.cache))
    )


def _restore_plan(
    plan: RunPlan, point: GridPoint, entries: Sequence[dict[str, Any]], directory: RunDirectory
) -> RunPlan:
    """Applies the stored settings of the point's own run or, for a new seed, of another seed."""
    point_entries = [entry for entry in entries if entry["values"] == point.values]
    for entry in sorted(point_entries, key=lambda entry: entry["seed"] != point.seed):
        if stored := directory.get_subdirectory(entry["workdir"]).read_settings():
            if entry["seed"] != point.seed:  # Its step budget can depend on the seed.
                steps = plan.experiment.config.meta.steps
                stored = stored._replace(fields={**stored.fields, "meta.steps": steps})
            return _rebuild_plan(plan, apply_stored_settings(plan.experiment.layers, stored))
    return plan


def _equalize_budgets(
    plans: Sequence[RunPlan], budgets: dict[str, int], counts_queries: bool
) -> list[RunPlan]:
    """Sets `meta.steps` so that runs that request equally many windows train on equally many.

    The run with the most windows per step sets the budget. It is added to
    `budgets`, so that values added to the sweep later match the finished runs.
    """
    plans = list(plans)
    stages = {
        index: stage
        for index, plan in enumerate(plans)
        for stage in plan.stages
        if stage.name == "meta"
        and stage.step_fraction == 1  # A fractional step is not rounded.
        and not (plan.experiment.config.meta.steps or plan.cross_validation)
    }
    window_counts = {
        index: stage.trained_windows_per_step
        if counts_queries
        else stage.episodes.config.windows_per_step
        for index, stage in stages.items()
    }
    for index in sorted(stages, key=lambda index: -window_counts[index]):
        stage, experiment = stages[index], plans[index].experiment
        episodes, windows_per_step = stage.episodes, window_counts[index]
        epochs = experiment.config.meta.epochs
        requested_windows = epochs * episodes.steps_per_epoch * episodes.config.windows_per_step
        budget = budgets.setdefault(f"{requested_windows:.1f}", stage.steps * windows_per_step)
        if (steps := max(1, round(budget / windows_per_step))) != stage.steps:
            plans[index] = _rebuild_plan(
                plans[index], experiment.layers.with_stored({"meta.steps": steps})
            )
    return plans


def _execute_runs(
    runs: Sequence[tuple[GridPoint, RunPlan, RunDirectory]], keep_models: bool
) -> None:
    # Runs that differ only in decoding become adjacent, so that they train once.
    groups: dict[object, list[tuple[GridPoint, RunPlan, RunDirectory]]] = {}
    for run in runs:
        groups.setdefault(get_training_key(run[1].experiment), []).append(run)
    start_time = time.perf_counter()
    ordered_runs = (run for group in groups.values() for run in group)
    for index, (point, plan, directory) in enumerate(ordered_runs):
        remaining_seconds = (time.perf_counter() - start_time) / max(index, 1) * (len(runs) - index)
        estimate = f" (about {format_duration(remaining_seconds)} remaining)" if index else ""
        logger.info("Run %d of %d: %s%s", index + 1, len(runs), point.name, estimate)
        try:
            execute_run(plan, directory, keep_models)
        except DivergenceError as error:
            logger.warning("%s", error)
