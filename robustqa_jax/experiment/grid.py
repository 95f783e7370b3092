"""Expands `--sweep` and `--seeds` into the config of each run."""

import itertools
import math
import runpy
from collections.abc import Sequence
from typing import Any, NamedTuple

from robustqa_jax.config import LayeredConfig, get_configs_directory, parse_fields
from robustqa_jax.errors import UserError

MAX_RUNS = 5000


class GridPoint(NamedTuple):
    """The values of the swept fields, and the seed, of one run."""

    values: dict[str, Any]
    seed: int

    @property
    def name(self) -> str:
        items = [*sorted(self.values.items()), ("seed", self.seed)]
        return ",".join(f"{field}={value}" for field, value in items)

    def apply_to(self, layers: LayeredConfig) -> LayeredConfig:
        return layers.with_overrides(self.values | {"seed": self.seed})


def _parse_axis(text: str) -> list[dict[str, Any]]:
    """The distinct assignments of `FIELD=A,B,C`, or of a named sweep."""
    field, separator, values = text.partition("=")
    if separator:
        axis = [{field.strip().removeprefix("config."): value} for value in values.split(",")]
    else:
        named_sweeps = runpy.run_path(str(get_configs_directory() / "sweeps.py"))["SWEEPS"]
        if text not in named_sweeps:
            raise UserError(
                f"--sweep must be FIELD=A,B,C or one of {', '.join(named_sweeps)}, not {text!r}."
            )
        axis = named_sweeps[text]
    return list({tuple(fields.items()): fields for fields in map(parse_fields, axis)}.values())


def expand_grid(sweeps: Sequence[str], first_seed: int, seed_count: int) -> list[GridPoint]:
    """Ordered by seed, so that an interrupted sweep has already covered every setting."""
    axes = [_parse_axis(text) for text in sweeps]
    fields = [field for axis in axes for field in axis[0]]
    if repeated_fields := [field for field in fields if fields.count(field) > 1]:
        raise UserError(f"{repeated_fields[0]} is swept twice.")
    if "seed" in fields and seed_count > 1:
        raise UserError(f"--seeds={seed_count} can't be combined with --sweep=seed=….")
    if (run_count := seed_count * math.prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"The sweep has {run_count:,} runs; the limit is {MAX_RUNS:,}.")
    points = []
    for offset, assignments in itertools.product(range(seed_count), itertools.product(*axes)):
        values = {field: value for fields in assignments for field, value in fields.items()}
        seed = values.pop("seed", first_seed + offset)
        points.append(GridPoint(values, seed))
    return points
