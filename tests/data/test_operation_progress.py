"""The progress of `export` and the data commands."""

from types import SimpleNamespace

from podctl.views import progress


def test_a_pipe_gets_no_progress_line_in_the_first_seconds(monkeypatch):
    now, lines = 100, []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(progress.console, "note", lines.append)
    display = progress.OperationDisplay()

    for seconds in (0, 1, 6, 7):
        now = 100 + seconds
        display.advance({"bytes": seconds << 20, "total_bytes": 10 << 20})

    assert lines == ["60% of 10.0 MiB"]
