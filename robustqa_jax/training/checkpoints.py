"""A stage's Orbax checkpoints: its training state and its metric records."""

import contextlib
import json
import logging
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from robustqa_jax.errors import UserError
from robustqa_jax.runtime import sharding

type Records = list[dict[str, Any]]

# Checkpoints of release 0.4.0 use the weight names on the left.
_RENAMED_WEIGHTS = {"mix": "output_projection", "expand": "mlp_in", "contract": "mlp_out"}
# Orbax's errors for a missing, truncated or modified file. Storage errors can have these types.
_DECODING_ERRORS = (ValueError, KeyError, NotImplementedError, FileNotFoundError)
_TRANSIENT_STATUS = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED"
    "|CANCELLED|INTERNAL"
)

logger = logging.getLogger(__name__)


class _CorruptionError(Exception):
    """A checkpoint has missing files or invalid content."""


class Checkpoints:
    """Saves asynchronously and keeps the two latest steps. The caller must call `close`.

    Args:
        every_seconds: The minimum interval between saves.
        save_last_step: Whether the last step is saved even if the interval has not elapsed.
    """

    def __init__(self, directory: str, every_seconds: float, save_last_step: bool = True):
        self._directory = epath.Path(directory)
        self._every_seconds, self._save_last_step = every_seconds, save_last_step
        self._last_save_time = time.monotonic()
        self._manager: Any = None
        self._exit_stack = contextlib.ExitStack()

    def is_due(self, is_last_step: bool) -> bool:
        elapsed = time.monotonic() - self._last_save_time
        return (is_last_step and self._save_last_step) or elapsed >= self._every_seconds

    def save(self, state: Any, records: Records) -> None:
        """Starts saving `state` as step `records[-1]["step"]`."""
        import orbax.checkpoint as ocp  # Slow to import, and short runs may never save.

        leaves = _flatten_with_names(state)
        metadata = {
            "lines": list(records),
            "lines_checksum": _checksum_records(records),
            "checksum": _checksum_arrays(leaves, _sum_words_on_device),
        }
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(leaves), record=ocp.args.JsonSave(metadata)
        )
        with self._translate_write_errors():
            if self._manager is None:
                self._exit_stack.enter_context(_suppress_orbax_tracebacks())
                options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
                self._manager = ocp.CheckpointManager(self._directory, options=options)
            self._manager.save(records[-1]["step"], args=items)
        self._last_save_time = time.monotonic()

    def close(self) -> None:
        """Waits for the save in progress."""
        manager, self._manager = self._manager, None
        with self._exit_stack, self._translate_write_errors():
            if manager is not None:
                manager.close()

    def restore[State](self, template: State) -> tuple[State, Records] | None:
        """Returns the latest valid checkpoint, with the structure and sharding of `template`.

        A checkpoint is moved out of the directory only if every host finds it corrupt. Any other
        failure raises on all hosts.
        """
        while True:
            with self._translate_read_errors():
                paths = self._directory.iterdir() if self._directory.exists() else ()
                step = max((int(path.name) for path in paths if path.name.isdigit()), default=0)
            (step,) = sharding.broadcast_from_primary(step)
            if not step:
                return None
            corruption = ""
            with self._translate_read_errors():
                self._exit_stack.enter_context(_suppress_orbax_tracebacks())
                try:
                    arrays, records = _read_checkpoint(self._directory / str(step))
                    arrays = _match_arrays(arrays, _flatten_with_names(template))
                except _CorruptionError as error:
                    corruption = str(error)
            is_corrupt, is_valid = sharding.reduce_any(bool(corruption), not corruption)
            if not is_corrupt:
                logger.info("Resuming from step %d", step)
                state = jax.tree.unflatten(jax.tree.structure(template), arrays.values())
                return jax.tree.map(_shard_like, state, template), records
            with self._translate_read_errors():
                if is_valid:
                    raise OSError(f"only some hosts can decode step {step}")
                self._quarantine_step(step, corruption)

    def _quarantine_step(self, step: int, cause: str) -> None:
        name = f"corrupt-{self._directory.name}-{step}-{int(time.time())}"
        if jax.process_index() == 0:
            (self._directory / str(step)).rename(self._directory.parent / name)
            logger.warning(
                "The checkpoint of step %d is corrupt (%s) and was moved to %s. The run resumes "
                "from the previous checkpoint, if there is one.",
                step, cause, self._directory.parent / name,
            )  # fmt: skip

    @contextlib.contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        with sharding.synchronize_errors(f"Reading the checkpoints in {self._directory}"):
            try:
                yield
            except Exception as error:  # gcsfs's HttpError derives directly from Exception.
                raise UserError(
                    f"Cannot restore from {self._directory} ({_format_cause(error)}). The "
                    "checkpoints are unchanged; run the same command to retry."
                ) from error

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            self._manager = None
            raise UserError(
                f"Cannot write a checkpoint to {self._directory} ({_format_cause(error)}). Check "
                "the free disk space. The same command resumes from the previous checkpoint."
            ) from error


def _format_cause(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0].partition(" [source")[0]
    return (f"{line[:60]} ... {line[-100:]}" if len(line) > 165 else line) or type(error).__name__


def _flatten_with_names(tree: Any) -> dict[str, Any]:
    """Names leaves by field, so that checkpoints do not depend on optax's class names."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _sum_words(arrays: list[Any]) -> list[Any]:
    return [array.view(np.uint32).sum(dtype=np.uint32) for array in arrays]


_sum_words_on_device = jax.jit(_sum_words)


def _checksum_arrays(arrays: dict[str, Any], sum_words: Callable[..., Any] = _sum_words) -> int:
    """Orbax detects missing and truncated files, but not every modified byte."""
    return sum(map(int, jax.device_get(sum_words(list(arrays.values()))))) % 2**32


def _checksum_records(records: Records) -> int:
    return zlib.crc32(json.dumps(records, sort_keys=True).encode())


def _read_checkpoint(path: epath.Path) -> tuple[dict[str, np.ndarray], Records]:
    """Raises `_CorruptionError` only if decoding fails twice although every file is readable."""
    try:
        return _decode_checkpoint(path)
    except _CorruptionError:
        _read_all_files(path)
        return _decode_checkpoint(path)


def _read_all_files(directory: epath.Path) -> None:
    for path in directory.iterdir():
        _read_all_files(path) if path.is_dir() else path.read_bytes()


def _decode_checkpoint(path: epath.Path) -> tuple[dict[str, np.ndarray], Records]:
    """Reads into host memory. `ocp.Checkpointer` is avoided: it ends in a multi-host barrier."""
    import orbax.checkpoint as ocp

    try:
        metadata = ocp.JsonCheckpointHandler().restore(path / "record")
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            names = handler.metadata(path / "state").tree
            restore_args = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            args = ocp.args.PyTreeRestore(restore_args=restore_args)
            arrays = handler.restore(path / "state", args=args)
        records, checksum = metadata["lines"], metadata["checksum"]
    except Exception as error:
        cause = error.__cause__ or error  # Orbax wraps TensorStore's errors in an Exception.
        if isinstance(cause, _DECODING_ERRORS) and not _TRANSIENT_STATUS.search(str(cause)):
            raise _CorruptionError(_format_cause(cause)) from error
        raise
    if _checksum_arrays(arrays) != checksum:
        raise _CorruptionError("checksum mismatch in the training state")
    if metadata.get("lines_checksum") not in (None, _checksum_records(records)):
        raise _CorruptionError("checksum mismatch in the metric records")
    return arrays, records


def _match_arrays(stored: dict[str, np.ndarray], expected: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns the stored arrays under their current names, in the order of `expected`."""
    arrays = {
        ".".join(_RENAMED_WEIGHTS.get(component, component) for component in name.split(".")): array
        for name, array in stored.items()
    }
    for name in sorted(arrays.keys() | expected.keys()):
        shapes = [tree[name].shape if name in tree else "absent" for tree in (arrays, expected)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} is {shapes[0]} in the checkpoint and {shapes[1]} in this run")
    return {name: arrays[name] for name in expected}


def _shard_like(array: np.ndarray, template: jax.Array) -> jax.Array:
    return jax.make_array_from_callback(
        template.shape, template.sharding, array.__getitem__, template.dtype
    )


@contextlib.contextmanager
def _suppress_orbax_tracebacks() -> Iterator[None]:
    """Orbax's threads log one traceback per array of a failed operation, which is reported once."""
    import orbax.checkpoint  # noqa: F401  absl must create its logger before `getLogger` does.

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    def is_late_callback(error: BaseException | None) -> bool:
        # Raised by each TensorStore operation that completes after Orbax closed its event loop.
        return isinstance(error, RuntimeError) and str(error) == "Event loop is closed"

    unraisablehook, excepthook = sys.unraisablehook, sys.excepthook
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(vars(sys).update, unraisablehook=unraisablehook, excepthook=excepthook)
        sys.unraisablehook = lambda info: is_late_callback(info.exc_value) or unraisablehook(info)
        sys.excepthook = lambda *info: is_late_callback(info[1]) or excepthook(*info)
        for name in "absl", "asyncio":
            logging.getLogger(name).addFilter(reject_record)
            cleanup.callback(logging.getLogger(name).removeFilter, reject_record)
        if not logging.root.handlers and logging.lastResort:  # absl would call basicConfig().
            logging.root.addHandler(logging.lastResort)
            cleanup.callback(logging.root.removeHandler, logging.lastResort)
        yield
