"""Times commands from process start to exit. They have no PyTorch counterpart."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from robustqa_jax.defaults import make_config

ROOT = Path(__file__).parents[1]

# Exits when the first step would be dispatched.
_UNTIL_FIRST_STEP = (
    "import os; from robustqa_jax.cli import main as cli;"
    "from robustqa_jax.training import trainer;"
    "trainer.Trainer.run_step = lambda *_: os._exit(0); raise SystemExit(cli.main() or 1)"
)


def get_peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _build_commands(
    data: str, model: str, overrides: list[str], temporary_directory: Path
) -> dict[str, list[str]]:
    main, data_flag, answers = (
        str(ROOT / "main.py"),
        f"--data={data}",
        temporary_directory / "answers.jsonl",
    )

    def build_run_flags(name: str, config: str, *flags: str) -> list[str]:
        return [
            f"--config={config}",
            data_flag,
            f"--workdir={temporary_directory / name}",
            *overrides,
            *flags,
        ]

    base = f"--source={data}", "--config.base.epochs=1", "--config.finetune.epochs=0"
    return {
        "help": [main, "--help"],
        "cold_start": ["-c", _UNTIL_FIRST_STEP, *build_run_flags("cold", "reptile")],
        "warm_start": ["-c", _UNTIL_FIRST_STEP, *build_run_flags("warm", "reptile")],
        "check": [main, "check", data_flag],
        "augment": [
            main,
            "augment",
            data_flag,
            f"--out={temporary_directory / 'eda.json'}",
            "--copies=16",
        ],
        "predict": [main, "predict", f"--model={model}", data_flag, f"--out={answers}"],
        "score": [main, "score", data_flag, f"--predictions={answers}"],
        "base": [main, *build_run_flags("base", "baseline", *base)],
        "adapt": [main, *build_run_flags("adapt", "adapt")],
        "sweep": [
            main,
            *build_run_flags("sweep", "reptile", "--sweep=meta.inner_steps=1,3,5", "--seeds=3"),
        ],
    }


def time_commands(settings: dict[str, str], selected: Sequence[str] | None) -> list[list[str]]:
    """Runs the commands in order with a new cache, so `score` needs `predict` before it."""
    data = os.path.abspath(settings["data.target"] or ROOT / "robustqa_jax" / "sample")
    overrides = [f"--config.{field}={v}" for field, v in settings.items() if field != "data.target"]
    model = settings.get("model.name", make_config().model.name)
    rows = [["Command", "Seconds", "Peak GiB"]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = os.environ | {
            "ROBUSTQA_CACHE": f"{temporary_directory}/cache",
            "PYTHONPATH": str(ROOT),
        }
        for name, arguments in _build_commands(
            data, model, overrides, Path(temporary_directory)
        ).items():
            if selected and name not in selected:
                continue
            start_time, command = time.perf_counter(), [sys.executable, *arguments]
            process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = "failed" if status else f"{time.perf_counter() - start_time:.2f}"
            rows.append([name, seconds, f"{get_peak_bytes(usage) / 2**30:.2f}"])
    return rows
