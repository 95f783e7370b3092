"""Copies a run's training curves to TensorBoard's format."""

import importlib.util
from pathlib import Path

from robustqa_jax.errors import UserError
from robustqa_jax.reporting.run_records import read_metrics

_CURVES = ("loss", "query_loss", "f1", "em")


def require_tensorboard() -> None:
    """Raises UserError if tensorboardX is missing, so that a run fails before training."""
    if importlib.util.find_spec("tensorboardX") is None:
        raise UserError(
            'log.tensorboard needs tensorboardX. Install it with: pip install ".[tensorboard]"'
        )


def write_curves(workdir: Path) -> Path:
    """Writes all of metrics.jsonl to `workdir`/tensorboard, replacing earlier curves."""
    require_tensorboard()
    from tensorboardX import SummaryWriter

    records = read_metrics(Path(workdir))
    directory = Path(workdir).resolve() / "tensorboard"
    for event_file in directory.glob("events.out.tfevents.*"):
        event_file.unlink()
    with SummaryWriter(str(directory)) as writer:
        for record in records:
            values = {name: record[name] for name in _CURVES if record.get(name) is not None}
            for step, loss in enumerate(record.get("inner_losses") or (), 1):
                values[f"inner_loss_{step}"] = loss
            for name, value in values.items():
                writer.add_scalar(f"{record['stage']}/{name}", value, record["step"])
    return directory
