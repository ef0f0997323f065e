"""Progress is a bar in a terminal, and leaves no clutter in a log file."""

import itertools
from types import SimpleNamespace

from gd2po_trl.common import processes


def test_a_log_gets_a_line_a_minute_and_no_bar(monkeypatch, capsys):
    clock, lines = SimpleNamespace(seconds=0), []
    monkeypatch.setattr(processes, "announce", lines.append)
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    for _ in processes.with_progress(itertools.repeat(None, 7), "Sampling", 1007, done=1000):
        clock.seconds += 25
    assert lines == ["Sampling: 1,003 of 1,007", "Sampling: 1,006 of 1,007"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert list(processes.with_progress("ab", "Sampling", 5, done=3)) == ["a", "b"]
    assert "3/5" in capsys.readouterr().err
