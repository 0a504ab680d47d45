"""The progress bar: silent for short work, whole lines in a log, and optional."""

import re
import sys
import threading
import time

import pytest

from muster.data import progress
from muster.data.progress import Progress


def work(steps):
    with Progress("testing", 1000) as shown:
        for _ in range(steps):
            shown.advance(100)
            time.sleep(0.06)


def test_short_work_shows_nothing_and_starts_no_thread(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    before = set(threading.enumerate())
    work(3)
    assert capsys.readouterr().err == ""
    assert set(threading.enumerate()) <= before


def test_a_log_gets_an_occasional_whole_line(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    work(6)
    assert re.fullmatch(r"muster: testing: +\d+%\|[^\r\n]+B/s\]\n", capsys.readouterr().err)


def test_a_terminal_is_left_with_a_clear_line(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work(4)
    assert re.fullmatch(r"(\rmuster: testing: [^\r\n]+)+\r +\r", capsys.readouterr().err)


def test_work_goes_on_without_tqdm(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    monkeypatch.setattr(progress, "_bar_class", progress._bar_class.__wrapped__)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    work(3)
    assert capsys.readouterr().err == ""


def test_abandoning_interrupts_the_threads_that_report():
    shown = Progress("testing", 1000)
    shown.abandon()
    with pytest.raises(KeyboardInterrupt):
        shown.advance(1)
