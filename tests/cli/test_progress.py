"""Progress appears on a terminal while a step is slow, and never in a pipe."""

import io
import sys
import time

import pytest

from rgi_jax.cli import terminal


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(terminal, "PROGRESS_DELAY", 0.01)
    monkeypatch.setattr(terminal, "REFRESH_SECONDS", 0.01)


def test_a_slow_first_step_shows_a_clock_and_later_ones_a_count(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())

    def compute_items():
        deadline = time.monotonic() + 30
        while "Finding rooms: 00:" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        yield from "abc"

    assert list(terminal.with_progress(compute_items(), 3, "Finding rooms")) == list("abc")
    assert "Finding rooms: 00:" in stream.getvalue() and "2/3" in stream.getvalue()
    assert stream.getvalue().endswith("\r")


def test_a_pipe_gets_no_progress(capsys):
    assert list(terminal.with_progress("abc", 3, "Finding rooms")) == list("abc")
    assert not capsys.readouterr().err
