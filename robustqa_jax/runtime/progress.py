"""Progress display: a tqdm bar on a terminal, and periodic log lines elsewhere."""

import logging
import sys
import threading
from typing import Any, Self

from tqdm import tqdm

_REDRAW_SECONDS = 1.0
_FIRST_LOG_SECONDS, _LOG_SECONDS = 10.0, 30.0

logger = logging.getLogger(__name__)


class _Bar(tqdm):
    monitor_interval = 0  # `Progress` has its own refresh thread.
    _lock = threading.RLock()  # The default is a semaphore, reported as leaked after `os._exit`.


def format_duration(seconds: float) -> str:
    """Returns M:SS or H:MM:SS."""
    return tqdm.format_interval(round(seconds)).removeprefix("0")


class Progress:
    """Shows the count, elapsed time and remaining time, also during a step that takes minutes.

    Args:
        total: None if unknown.
        initial_count: The number of units completed before a resume.
        quiet: Suppresses the final log line.
    """

    def __init__(
        self, label: str, unit: str, total: int | None, initial_count: int = 0, quiet: bool = False
    ):
        self._is_terminal = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
        self._quiet = quiet
        count = "{n:,.0f}/{total:,}" if total else "{n:,.0f}"
        self._line_format = f"{{desc}}: {count} {{unit}}{{postfix}}, {{elapsed}}"
        self._bar = _Bar(
            desc=label,
            unit=unit,
            total=total,
            initial=initial_count,
            bar_format=self._line_format + ("<{remaining} |{bar}|" if total else ""),
            leave=False,
            dynamic_ncols=True,
            smoothing=0,
            disable=False,
            delay=0 if self._is_terminal else float("inf"),  # Keeps statistics, but never draws.
        )
        self._finished = threading.Event()
        self._refresh_thread = threading.Thread(target=self._refresh_periodically, daemon=True)

    def __enter__(self) -> Self:
        self._refresh_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._refresh_thread.join()
        elapsed, line = self._bar.format_dict["elapsed"], self._format_line()
        self._bar.close()
        if elapsed > 1 and not self._quiet:
            logger.info("%s", line)

    def advance(self, units: float = 1, note: str = "") -> None:
        self._bar.set_postfix_str(note, refresh=False)
        # Fractional units can sum to slightly more than the total, which tqdm then discards.
        self._bar.update(min(units, self._bar.total - self._bar.n) if self._bar.total else units)

    def _refresh_periodically(self) -> None:
        interval = _REDRAW_SECONDS if self._is_terminal else _FIRST_LOG_SECONDS
        while not self._finished.wait(interval):
            if self._is_terminal:
                self._bar.refresh()
            else:
                logger.info("%s", self._format_line())
                interval = _LOG_SECONDS

    def _format_line(self) -> str:
        bar = self._bar
        has_estimate = bar.total and bar.initial < bar.n and round(bar.n) < bar.total
        line_format = self._line_format + (", about {remaining} remaining" if has_estimate else "")
        fields: dict[str, Any] = {**bar.format_dict, "bar_format": line_format, "ncols": None}
        return tqdm.format_meter(**fields)
