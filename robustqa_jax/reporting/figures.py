"""Shared plotting helpers: style, panels, legends and file output."""

import contextlib
import dataclasses
import logging
import math
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robustqa_jax import files
from robustqa_jax.runtime.tables import escape_control_characters

COLORS = [
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#6a3d9a", "#8c510a", "#999933", "#882255", "#44aa99", "#222222"),
]
MAX_PANELS = 12
_CREATOR = "robustqa_jax report"
_DATE_KEYS = {"pdf": "CreationDate", "svg": "Date"}  # The metadata key of each file format.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A domain may be called "$5 to $10".
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "svg.fonttype": "none",  # A browser's fonts cover more scripts than Matplotlib's.
    "svg.hashsalt": "robustqa",
}


@dataclasses.dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure

    def save(self, stem: Path) -> bytes:
        """Writes a PDF and an SVG file, and returns the SVG."""
        for extension, date_key in _DATE_KEYS.items():
            with files.write_atomically(f"{stem}.{extension}") as temporary_path:
                metadata = {"Creator": _CREATOR, date_key: None}
                self.figure.savefig(temporary_path, format=extension, metadata=metadata)
            self.figure.set_layout_engine(None)  # Layout is slow, so the second file reuses it.
        return Path(f"{stem}.svg").read_bytes()


def is_replaceable(stem: Path) -> bool:
    """Whether `Plot.save(stem)` would replace only plots of an earlier report."""
    if (stem.parent.parent / "run.json").is_file():  # Only reports write plots to a run directory.
        return True
    paths = (Path(f"{stem}.{extension}") for extension in _DATE_KEYS)
    return all(_CREATOR.encode() in path.read_bytes() for path in paths if path.exists())


@contextlib.contextmanager
def apply_style() -> Iterator[None]:
    """Applies the plot style, and logs Matplotlib's warnings once each."""
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # It logs every glyph that it embeds.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught_warnings:
        yield
    glyph_warnings = [
        warning for warning in caught_warnings if "missing from font" in str(warning.message)
    ]
    logger = logging.getLogger(__name__)
    if glyph_warnings:
        logger.warning(
            "The PDF plots' font lacks characters that the labels use. Use the SVG plots."
        )
    for message in {
        str(warning.message) for warning in caught_warnings if warning not in glyph_warnings
    }:
        logger.warning("While plotting: %s", message)


def create_panels(count: int = 1, *, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Creates a page-wide figure with up to three panels in a row."""
    column_count = 2 if count == 4 else min(count, 3)
    row_count = math.ceil(count / column_count)
    figure = Figure(figsize=(8, 1.2 + 2 * row_count), layout="constrained")
    axes: list[Axes] = []
    for index in range(count):
        shared_axes = axes[0] if sharey and axes else None
        axes.append(figure.add_subplot(row_count, column_count, index + 1, sharey=shared_axes))
    return figure, axes


def add_legend(figure: Figure, entries: dict[str, Any]) -> None:
    """Adds a legend below the panels, and increases the figure height to fit it."""
    if not entries:
        return
    labels = [wrap_label(label, 56) for label in entries]
    column_count = max(1, min(len(labels), 120 // (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(labels) / column_count))
    figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=column_count)


def wrap_label(value: object, width: int = 28) -> str:
    """Formats a user-supplied value in at most three lines."""
    return textwrap.fill(escape_control_characters(str(value)), width, max_lines=3, placeholder="…")


def format_omission(shown_count: int, total_count: int, description: str) -> str:
    """Returns a caption's sentence about omitted items, or "" if all are shown."""
    return f" Shown: {shown_count} of {total_count}, {description}." * (shown_count < total_count)
