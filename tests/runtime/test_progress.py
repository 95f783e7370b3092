import io
import logging
import re
import time

import pytest

from robustqa_jax.runtime import progress
from robustqa_jax.runtime.progress import Progress, format_duration


@pytest.fixture
def clock(monkeypatch, caplog):
    """The time that tqdm reads, in seconds, as a one-element list."""
    caplog.set_level(logging.INFO, "robustqa_jax")
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0, "0:00"), (59.6, "1:00"), (754, "12:34"), (36061, "10:01:01")]
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected


def test_log_lines_estimate_from_the_units_since_the_resume(clock, monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "_FIRST_LOG_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    with Progress("meta", "steps", 1010, initial_count=1000) as display:
        clock[0] = 20
        display.advance(2, note="loss 0.5")
        deadline = time.monotonic() + 60
        while (
            "meta: 1,002/1,010 steps, loss 0.5, 00:20, about 01:20 remaining" not in caplog.messages
        ):
            assert time.monotonic() < deadline, caplog.messages[-1:]
            time.sleep(0.01)
        for _ in range(80):
            display.advance(0.1)
    assert caplog.messages[-1] == "meta: 1,010/1,010 steps, 00:20"
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("quiet", "expected"), [(False, ["a: 3 rows, 00:05"]), (True, [])])
@pytest.mark.parametrize("total", [None, 0])
def test_final_line_without_a_total(clock, caplog, total, quiet, expected):
    with Progress("a", "rows", total, quiet=quiet) as display:
        display.advance(3)
        clock[0] = 5
    assert caplog.messages == expected


def test_terminal_bar_is_drawn_and_cleared(clock, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    with Progress("meta", "steps", 4) as display:
        clock[0] = 10
        display.advance()
    assert re.search(r"\rmeta: 1/4 steps, 00:10<00:30 \|.*\r +\r$", terminal.getvalue())
