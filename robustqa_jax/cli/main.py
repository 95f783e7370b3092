"""Adapts a question-answering model to new domains from few labels.

  robustqa --config=NAME[:VARIANT] [--data=PATH] [--source=PATH] [--workdir=DIR]
           [--config.FIELD=VALUE]... [--sweep=FIELD=A,B,C]... [--seeds=N]
      Trains, and scores before and after. Configs: reptile, fomaml, multitask, baseline,
      eda, reptile_indomain, adapt, best, or a file. For your own labels, use adapt.
  robustqa predict --model=M --data=FILE --out=FILE [--top_k=K]
  robustqa predict --model=M --question=Q --context=TEXT [--top_k=K]
  robustqa score --data=PATH --predictions=FILE
  robustqa check --data=PATH [--out=clean.json]
  robustqa augment --data=FILE --out=FILE
  robustqa report DIR... [--out=FILE]
  robustqa cache [--clear]
  robustqa download

In a checkout, `python main.py` is the same as `robustqa`.
"""

import difflib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from robustqa_jax.cli.commands import COMMANDS, CONFIG_FLAG, Invocation
from robustqa_jax.config import DEFAULT_FIELDS
from robustqa_jax.errors import UserError

_INTERRUPTED_STATUS = 130
_PATH_FLAGS = {"config", "data", "source", "workdir", "model", "predictions", "out"}
_STRING_FLAGS = {
    "config": "A config name or file, with an optional :VARIANT.",
    "data": "A file or a directory of questions, or tfds:NAME.",
    "source": "Source data, for a base stage, replay or meta-training.",
    "workdir": "The run directory; by default a new one under runs/.",
    "columns": "Column names that aren't detected, as in question=Q,context=Text.",
    "blank_answers": "What a blank answer cell means: unanswerable or unlabelled.",
    "coordinator": "HOST:PORT of process 0, to run on several hosts.",
    "model": "A run directory, a model directory or a hub name.",
    "question": "One question to answer.",
    "context": "The passage for --question.",
    "predictions": "Answers to score: .jsonl, .csv or .json.",
    "out": "The output file.",
    "base_url": "The URL to download the MRQA files from.",
}


def define_flags() -> flags.FlagValues:
    """A separate registry, so that the flags of libraries don't appear in the help."""
    flag_values = flags.FlagValues()
    registry: dict[str, Any] = {"flag_values": flag_values}
    for name, description in _STRING_FLAGS.items():
        flags.DEFINE_string(name, None, description, **registry)
    flags.DEFINE_multi_string(
        "sweep", [], "FIELD=A,B,C, or a named sweep. Repeat for a grid.", **registry
    )
    flags.DEFINE_integer("seeds", None, "The number of seeds per sweep point.", 1, **registry)
    flags.DEFINE_bool("keep_models", False, "Keep a model for each run of a sweep.", **registry)
    flags.DEFINE_integer("num_processes", None, "The number of hosts.", 1, **registry)
    flags.DEFINE_integer("process_id", None, "This host's index, from 0.", 0, **registry)
    flags.DEFINE_integer("top_k", 1, "The number of answers per question.", 1, **registry)
    flags.DEFINE_bool("clear", False, "Delete all cache entries.", **registry)
    flags.DEFINE_integer("seed", DEFAULT_FIELDS["seed"], "The random seed.", 0, **registry)
    flags.DEFINE_integer("copies", 1, "EDA: the number of copies per question.", **registry)
    for define_flag, name, description in (
        (flags.DEFINE_string, "operations", "synonym, insert, swap, delete or A+B."),
        (flags.DEFINE_float, "alpha", "the fraction of words to change."),
        (flags.DEFINE_string, "target", "context, question or both."),
        (flags.DEFINE_bool, "normalize", "lowercase and strip the text outside the answer."),
    ):
        define_flag(name, DEFAULT_FIELDS[f"eda.{name}"], f"EDA: {description}", **registry)  # type: ignore[operator]
    return flag_values


def _extract_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.FIELD=VALUE` from the other arguments."""
    other_arguments, overrides, remaining_arguments = [], {}, list(arguments)
    while remaining_arguments:
        argument = remaining_arguments.pop(0)
        name, separator, value = argument.partition("=")
        if name.startswith("--noconfig."):
            overrides[name.removeprefix("--noconfig.")] = "false"
        elif name.startswith("--config."):
            if not separator:
                has_value = remaining_arguments and not remaining_arguments[0].startswith("--")
                value = remaining_arguments.pop(0) if has_value else "true"
            overrides[name.removeprefix("--config.")] = value
        else:
            other_arguments.append(argument)
    return other_arguments, overrides


def _print_help(flag_values: flags.FlagValues) -> None:
    print(f"{__doc__}\nFlags:")
    for name in flag_values:
        default = f" Default: {flag_values[name].default}." if flag_values[name].default else ""
        # absl appends a line to the help of repeatable flags.
        description = flag_values[name].help.partition(";\n")[0]
        print(f"  --{name:<15}{description}{default}")


def _dispatch_command(arguments: Sequence[str]) -> None:
    flag_values = define_flags()
    if not arguments or {"-h", "-help", "--help", "--helpfull"} & set(arguments):
        return _print_help(flag_values)
    other_arguments, overrides = _extract_overrides(arguments)
    try:
        _, *positionals = flag_values(["robustqa", *other_arguments])
    except flags.Error as error:
        raise UserError(str(error)) from error
    name = positionals.pop(0) if positionals else "train"
    if name not in COMMANDS:
        matches = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise UserError(f"Unknown command {name!r}.{hint}")
    command = COMMANDS[name]
    present_flags = {flag for flag in flag_values if flag_values[flag].present}
    if missing_flags := [flag for flag in command.required if not flag_values[flag].value]:
        raise UserError(f"{name} requires --{missing_flags[0]}. See --help.")
    accepted_flags = {*command.required, *command.optional}
    used_flags = present_flags.union([CONFIG_FLAG] if overrides else [])
    if unsupported_flags := sorted(used_flags - accepted_flags):
        raise UserError(f"{name} does not accept --{unsupported_flags[0]}. See --help.")
    if positionals and name != "report":
        raise UserError(f"Unexpected argument {positionals[0]!r}. Quote a value that has spaces.")
    empty_flags = [flag for flag in present_flags - {"context"} if flag_values[flag].value == ""]
    if empty_flags:
        raise UserError(f"--{empty_flags[0]} is empty.")
    for flag in present_flags & _PATH_FLAGS:  # A shell does not expand the ~ in --flag=~/path.
        flag_values[flag].value = os.path.expanduser(str(flag_values[flag].value))
    command.run(Invocation(flag_values, overrides, positionals))


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    logger = logging.getLogger("robustqa_jax")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl's root handler would print each record a second time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows isn't UTF-8.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _dispatch_command(sys.argv[1:] if arguments is None else arguments)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED_STATUS
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        logger.removeHandler(handler)
        logger.propagate = True
    return 0


def run() -> None:
    """The entry point of the `robustqa` script."""
    status = main()
    if status == _INTERRUPTED_STATUS:
        # Checkpoints are already closed. A normal exit would wait for the dispatched step.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
