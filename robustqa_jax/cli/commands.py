"""The subcommands. Each imports its own dependencies, so that those without JAX start quickly."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from robustqa_jax.config import LayeredConfig, load_config, validate_config
from robustqa_jax.data.example import Example
from robustqa_jax.errors import UserError

CONFIG_FLAG = "config.FIELD"  # Matches every `--config.FIELD=VALUE` in a command's flag list.

_MAX_BUFFERED_CHARACTERS = 50_000_000
_FIELD_FLAGS = {
    "data": "data.target",
    "source": "data.source",
    "columns": "data.columns",
    "blank_answers": "data.blank_answers",
    "seed": "seed",
}
_EDA_FLAGS = ("alpha", "copies", "target", "normalize", "seed")
_SWEEP_FLAGS = ("sweep", "seeds", "keep_models")
_HOST_FLAGS = ("coordinator", "num_processes", "process_id")
_READER_FLAGS = ("columns", "blank_answers")

logger = logging.getLogger(__name__)


class Invocation(NamedTuple):
    flags: Any
    overrides: dict[str, str]  # From `--config.FIELD=VALUE`.
    positionals: list[str]

    @property
    def reader_options(self) -> dict[str, Any]:
        """The keyword arguments that every function that reads `--data` takes."""
        from robustqa_jax.data.formats.columns import parse_columns

        columns = parse_columns(self.flags.columns or "")
        return {"columns": columns, "blank_answers": self.flags.blank_answers or ""}


def run_train(invocation: Invocation) -> None:
    from robustqa_jax.experiment.grid import expand_grid

    flags = invocation.flags
    fields = {
        field: flags[flag].value for flag, field in _FIELD_FLAGS.items() if flags[flag].present
    }
    layers = LayeredConfig.from_config(load_config(flags.config))
    layers = layers.with_overrides(fields | invocation.overrides)
    points = expand_grid(flags.sweep, layers.resolve().seed, flags.seeds or 1)
    for point in points:
        validate_config(point.apply_to(layers).resolve())

    import jax

    from robustqa_jax.experiment.run import run_experiment
    from robustqa_jax.experiment.sweep import run_sweep
    from robustqa_jax.reporting import comparison
    from robustqa_jax.runtime.devices import initialize_distributed
    from robustqa_jax.storage.run_directory import RunDirectory, generate_workdir

    initialize_distributed(flags.coordinator, flags.num_processes, flags.process_id)
    if jax.process_index():
        logging.getLogger("robustqa_jax").setLevel(logging.WARNING)
    is_sweep = bool(flags.sweep or flags.seeds)
    prefix = Path(flags.config.split(":")[0]).stem + ("-sweep" if is_sweep else "")
    workdir = flags.workdir or generate_workdir(prefix)
    try:
        if is_sweep:
            run_sweep(layers, points, workdir, flags.keep_models)
        else:
            results = run_experiment(layers, workdir)
    except KeyboardInterrupt:
        logger.info("To resume, run the same command with --workdir=%s", workdir)
        raise
    if jax.process_index():
        return
    path = RunDirectory(workdir).path
    if is_sweep:
        print(f"{comparison.format_sweep_table(path)}\n\nSweep directory: {workdir}")
        print(f"Report: {workdir.rstrip('/')}/report.html")
    else:
        verdict = f"\n\n{results['adapt']['verdict']}" if "adapt" in results else ""
        print(f"{comparison.format_run_table(path)}{verdict}\n\nRun directory: {workdir}")


def run_predict(invocation: Invocation) -> None:
    flags = invocation.flags
    present_flags = {name for name in ("data", "out", "question", "context") if flags[name].present}
    if present_flags == {"data", "out"}:
        _predict_file(invocation)
    elif present_flags == {"question", "context"}:
        from robustqa_jax.inference.reader import Reader

        reader = Reader(flags.model, invocation.overrides)
        for answer in reader.answer(flags.question, flags.context, flags.top_k):
            print(answer.answer if flags.top_k == 1 else f"{answer.score:.3f}\t{answer.answer}")
    else:
        raise UserError("predict requires --data and --out, or --question and --context.")


def _predict_file(invocation: Invocation) -> None:
    from robustqa_jax.data import output_guard
    from robustqa_jax.data.dataset import stream_examples
    from robustqa_jax.evaluation.predictions import write_predictions
    from robustqa_jax.runtime.progress import Progress

    flags, options = invocation.flags, invocation.reader_options
    if flags.top_k > 1 and Path(flags.out).suffix != ".jsonl":
        raise UserError(f"--top_k={flags.top_k} requires a .jsonl file, not --out={flags.out}.")
    output_guard.check_output_path(flags.out, output_guard.PREDICTIONS, data=flags.data)

    def generate_rows() -> Any:
        question_count, examples = _prescan_examples(lambda: stream_examples(flags.data, **options))
        from robustqa_jax.inference.reader import Reader

        reader = Reader(flags.model, invocation.overrides)
        with Progress("Answering", "questions", question_count) as progress:
            yield from reader.predict(examples, flags.top_k, progress)

    write_predictions(generate_rows(), flags.out)
    logger.info("Wrote %s", flags.out)


def _prescan_examples(
    open_stream: Callable[[], Iterator[Example]],
) -> tuple[int, Iterable[Example]]:
    """Counts the examples, which also finds a malformed record before the model runs.

    Data that is too large to buffer is read a second time.
    """
    buffered_examples, example_count, character_count = [], 0, 0
    for example in open_stream():
        example_count += 1
        character_count += len(example.context) + len(example.question) + 200
        if character_count <= _MAX_BUFFERED_CHARACTERS:
            buffered_examples.append(example)

    def read_without_warnings() -> Iterator[Example]:
        data_logger = logging.getLogger("robustqa_jax.data")
        data_logger.setLevel(logging.ERROR)  # The first pass has logged them.
        try:
            yield from open_stream()
        finally:
            data_logger.setLevel(logging.NOTSET)

    is_buffered = len(buffered_examples) == example_count
    return example_count, buffered_examples if is_buffered else read_without_warnings()


def run_score(invocation: Invocation) -> None:
    from robustqa_jax.evaluation.predictions import score_file

    flags = invocation.flags
    print(json.dumps(score_file(flags.data, flags.predictions, **invocation.reader_options)))


def run_check(invocation: Invocation) -> None:
    from robustqa_jax.data.check import check

    print(check(invocation.flags.data, out=invocation.flags.out, **invocation.reader_options))


def run_augment(invocation: Invocation) -> None:
    from robustqa_jax.data import eda, output_guard
    from robustqa_jax.data.dataset import format_summary, load_dataset
    from robustqa_jax.data.formats.writers import write_squad

    flags = invocation.flags
    operations = eda.parse_operations(flags.operations)
    output_guard.check_output_path(flags.out, output_guard.EDA_COPIES, data=flags.data)
    dataset = load_dataset(
        flags.data, exclude=flags.out, for_training=True, **invocation.reader_options
    )
    if not dataset.train:
        raise UserError(f"{flags.data} has no train split, and val and test are never augmented.")
    logger.info("%s", format_summary(dataset))
    settings = {name: flags[name].value for name in _EDA_FLAGS}
    copies = eda.augment(dataset.train, operations=operations, **settings)
    write_squad(copies, flags.out)
    logger.info("Wrote %d copies of %d questions to %s", len(copies), len(dataset.train), flags.out)


def run_report(invocation: Invocation) -> None:
    if not invocation.positionals:
        raise UserError("report requires one or more run or sweep directories.")
    if urls := [path for path in invocation.positionals if "://" in path]:
        raise UserError(f"report reads local directories. Copy {urls[0]} to this machine first.")

    from robustqa_jax.reporting.report import write_report

    output_path = Path(invocation.flags.out) if invocation.flags.out else None
    print(write_report([Path(path) for path in invocation.positionals], output_path))


def run_cache(invocation: Invocation) -> None:
    from robustqa_jax.storage import cache

    if invocation.flags.clear:
        cache.clear_cache()
    sizes = dict(sorted(cache.get_cache_sizes().items()))
    for kind, size in (sizes | {"total": sum(sizes.values())}).items():
        print(f"{kind:<10}{size / 2**20:>10,.1f} MiB")


def run_download(invocation: Invocation) -> None:
    from robustqa_jax.data.sources.download import download_papers_data

    target, source = download_papers_data(invocation.flags.base_url)
    print(f"--data={target} --source={source}")


class Command(NamedTuple):
    run: Callable[[Invocation], None]
    required: tuple[str, ...]
    optional: tuple[str, ...]


COMMANDS = {
    "train": Command(
        run_train, ("config",), (*_FIELD_FLAGS, CONFIG_FLAG, "workdir", *_SWEEP_FLAGS, *_HOST_FLAGS)
    ),
    "predict": Command(
        run_predict,
        ("model",),
        ("data", *_READER_FLAGS, CONFIG_FLAG, "out", "question", "context", "top_k"),
    ),
    "score": Command(run_score, ("data", "predictions"), _READER_FLAGS),
    "check": Command(run_check, ("data",), (*_READER_FLAGS, "out")),
    "augment": Command(run_augment, ("data", "out"), (*_READER_FLAGS, "operations", *_EDA_FLAGS)),
    "report": Command(run_report, (), ("out",)),
    "cache": Command(run_cache, (), ("clear",)),
    "download": Command(run_download, (), ("base_url",)),
}
