"""Initializes JAX: multi-host startup, the compilation cache and accelerator detection."""

import contextlib
import functools
import glob
import logging
import os
import re
from importlib.util import find_spec
from pathlib import Path

import jax
from jax._src import compilation_cache

from robustqa_jax import files
from robustqa_jax.errors import UserError

_ACCELERATOR_DEVICE_FILES = {"cuda": "/dev/nvidia[0-9]*", "tpu": "/dev/accel[0-9]*"}
_GOOGLE_PCI_VENDOR = "0x1ae0"

logger = logging.getLogger(__name__)


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Joins the cluster given by the arguments, or else a Slurm step or a TPU pod, if any."""
    # The preemption service would replace Python's SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None and process_count is None and process_id is None:
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            jax.distributed.initialize(local_device_ids=_select_slurm_device_ids())
        elif _is_tpu_vm():
            with contextlib.suppress(ValueError):  # No cluster was detected, as in a notebook.
                jax.distributed.initialize()
        return
    if coordinator is None or process_count is None or process_id is None:
        raise UserError("--coordinator, --num_processes and --process_id must be given together.")
    if not coordinator.rpartition(":")[2].isdigit():
        raise UserError(f"--coordinator ({coordinator!r}) must be HOST:PORT.")
    if not 0 <= process_id < process_count:
        raise UserError(f"--process_id ({process_id}) must be < --num_processes ({process_count}).")
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # The default is every interface.
    )


def _select_slurm_device_ids() -> list[int] | None:
    """Divides a node's GPUs among its tasks. JAX's default is one GPU per task."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    gpu_count = len(visible_devices.split(",") if visible_devices else _list_device_files("cuda"))
    tasks_per_node = [  # The format is "2(x3),1".
        int(tasks)
        for tasks, repeats in re.findall(
            r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
        )
        for _ in range(int(repeats or 1))
    ]
    if not gpu_count or not tasks_per_node:
        return None
    task_count = tasks_per_node[int(os.environ["SLURM_NODEID"])]
    gpus_per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if gpus_per_task == str(gpu_count) or gpu_count < task_count:  # Slurm has divided them.
        return list(range(gpu_count))
    return list(range(int(os.environ["SLURM_LOCALID"]), gpu_count, task_count))


def _is_tpu_vm() -> bool:
    """Only `jax.distributed.initialize` can detect a pod, and it also accepts a single host."""
    is_cpu_forced = os.environ.get("JAX_PLATFORMS") == "cpu"
    return not is_cpu_forced and "tpu" in detect_accelerators() and find_spec("libtpu") is not None


def _list_device_files(kind: str) -> list[str]:
    return glob.glob(_ACCELERATOR_DEVICE_FILES[kind])


def detect_accelerators() -> list[str]:
    """Returns the kinds of accelerator in this machine, whether or not JAX can use them."""
    kinds = set(filter(_list_device_files, _ACCELERATOR_DEVICE_FILES))
    vendor_files = Path("/sys/bus/pci/drivers/vfio-pci").glob("*/vendor")  # Newer TPUs use VFIO.
    if any(path.read_text().strip() == _GOOGLE_PCI_VENDOR for path in vendor_files):
        kinds.add("tpu")
    return sorted(kinds)


class _ChecksummedCompilationCache:
    """Replaces JAX's store, which has no checksum and never overwrites a truncated entry."""

    def __init__(self, directory: Path):
        self._path = directory  # JAX reads this attribute.

    def get(self, key: str) -> bytes | None:
        return files.read_with_checksum(self._path / key)

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            files.write_with_checksum(self._path / key, value)


@functools.cache
def configure_jax(cache_directory: Path) -> None:
    """Enables the compilation cache unless it is configured, and warns of an unused accelerator."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # There is no public hook. If JAX renames this attribute, it uses its own store again.
        vars(compilation_cache)["_cache"] = _ChecksummedCompilationCache(cache_directory)
        if jax.process_count() > 1:
            logger.info(
                "Only host 0 writes the compilation cache. If the hosts do not share %s, set "
                "JAX_COMPILATION_CACHE_DIR to a shared or gs:// directory.",
                cache_directory,
            )
    if jax.default_backend() == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        for kind in detect_accelerators():
            logger.warning(
                'This machine has an accelerator, but JAX runs on its CPU: pip install ".[%s]"',
                kind,
            )


def describe_devices() -> str:
    kind, host_count = jax.devices()[0].device_kind, jax.process_count()
    return f"{jax.device_count()} × {kind}" + (f" on {host_count} hosts" if host_count > 1 else "")
