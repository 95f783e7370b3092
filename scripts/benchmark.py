"""Times this package and PyTorch on the same windows, and times commands. See docs/performance.md.

    pip install ".[benchmark]"
    python scripts/benchmark.py --data=PATH [--only=reptile,predict] [--set=meta.tasks=3]

Each implementation runs in its own process, which isolates its device use and peak memory.
"""

import concurrent.futures
import importlib
import multiprocessing
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

sys.path.insert(0, str(Path(__file__).parents[1]))  # Imports the checkout, not an installed copy.

from robustqa_jax.errors import UserError
from scripts import benchmark_commands
from scripts.benchmark_work import parse_settings

LEARNERS = ("reptile", "fomaml", "multitask")
BENCHMARKS = (*LEARNERS, "predict", "commands")
PEER_NAMES = ("tuned", "starter")

DATA = flags.DEFINE_string("data", "", "Data with train and val splits; by default the sample.")
ONLY = flags.DEFINE_list("only", list(BENCHMARKS), "The benchmarks to run.")
PEERS = flags.DEFINE_list("peers", list(PEER_NAMES), "The PyTorch peers for training.")
SET = flags.DEFINE_multi_string(
    "set", [], "FIELD=VALUE: a config override for all implementations."
)
REPEATS = flags.DEFINE_integer("repeats", 3, "Timed steps or passes after the warm-up.", 1)
COMMANDS = flags.DEFINE_list("commands", None, "The commands to time; by default all.")


def _call_function(module: str, function: str, arguments: Sequence[Any]) -> dict[str, Any]:
    result = getattr(importlib.import_module(f"scripts.{module}"), function)(*arguments)
    host_bytes = benchmark_commands.get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    return result | {"peak_bytes": result.get("peak_bytes") or host_bytes}


def run_in_subprocess(module: str, function: str, *arguments: Any) -> dict[str, Any]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_function, module, function, arguments).result()


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(row)} |", flush=True)


def compare_training(config_name: str, settings: dict[str, str]) -> None:
    function = "benchmark_training"
    jax_result = run_in_subprocess("benchmark_jax", function, config_name, settings, REPEATS.value)
    results = {"robustqa_jax": jax_result} | {
        peer: run_in_subprocess("benchmark_peers", function, jax_result["workload"], peer)
        for peer in PEERS.value
    }
    header = [
        "Implementation",
        "s per step",
        "Relative time",
        "Non-padding tokens/s",
        "Fraction of peak",
    ]
    rows = [[*header, "Compile s", "Peak GiB", "Final loss"]]
    for name, result in results.items():
        seconds = result["seconds"]
        rows.append(
            [
                name,
                f"{seconds:.4f}",
                f"{seconds / jax_result['seconds']:.2f}×",
                f"{jax_result['tokens'] / seconds:,.0f}",
                f"{jax_result['flops'] / seconds / jax_result['peak_flops']:.0%}",
                f"{result['compile_seconds']:.1f}",
                f"{result['peak_bytes'] / 2**30:.1f}",
                f"{result['loss']:.4f}",
            ]
        )
    title = (
        f"{config_name}: {jax_result['description']}, "
        f"peak {jax_result['peak_flops'] / 1e9:,.0f} GFLOP/s, "
        f"input preparation {1e3 * jax_result['host_seconds']:.1f} ms, "
        f"initial loss {jax_result['initial_loss']:.4f}"
    )
    print_table(title, rows)
    # The implementations draw different dropout masks, so their losses are only close.
    tolerance = 0.05 + 0.25 * abs(jax_result["initial_loss"] - jax_result["loss"])
    for name, result in results.items():
        if not abs(result["loss"] - jax_result["loss"]) <= tolerance:
            sys.exit(f"The final loss of {name} differs by more than {tolerance:.3f}.")


def compare_prediction(settings: dict[str, str]) -> None:
    function = "benchmark_prediction"
    jax_result = run_in_subprocess("benchmark_jax", function, settings, REPEATS.value)
    peer_result = run_in_subprocess(
        "benchmark_peers", function, jax_result["workload"], REPEATS.value
    )
    rows = [["Workload", "robustqa_jax, text to answers, s", "PyTorch, forward pass, s", "Speedup"]]
    for name, seconds in jax_result["seconds"].items():
        peer_seconds = peer_result["seconds"][name]
        rows.append(
            [name, f"{seconds:.4f}", f"{peer_seconds:.4f}", f"{peer_seconds / seconds:.2f}×"]
        )
    print_table(f"Prediction: {jax_result['description']}", rows)


def run_benchmarks() -> None:
    for flag, choices in ((ONLY, BENCHMARKS), (PEERS, PEER_NAMES)):
        if unknown := set(flag.value) - set(choices):
            raise UserError(f"--{flag.name} has {unknown.pop()!r}; expected {', '.join(choices)}.")
    settings = parse_settings(DATA.value, SET.value)
    for name in ONLY.value:
        if name in LEARNERS:
            compare_training(name, settings)
        elif name == "predict":
            compare_prediction(settings)
        else:
            print_table("Commands", benchmark_commands.time_commands(settings, COMMANDS.value))


def main(_: Sequence[str]) -> None:
    try:
        run_benchmarks()
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    app.run(main)
