import io
import sys
from types import SimpleNamespace

import pytest

from chirho_mediation import progress
from tests.studies import linear, mediate


@pytest.mark.parametrize(
    ("terminal", "patience", "shown"), [(True, 0, True), (True, 1e6, False), (False, 0, False)]
)
def test_a_bar_appears_only_in_a_terminal_and_after_a_while(monkeypatch, terminal, patience, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    mediate(linear(50))
    assert ("Counterfactual worlds" in stream.getvalue()) == shown


def test_many_short_stages_show_the_time_that_they_take_together(monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.seconds)
    with progress.under_way():
        for _ in range(4):
            with progress.under_way(), progress.progress_bar("Stage", 1) as bar:
                clock.seconds += 0.6 * progress.PATIENCE_SECONDS
                bar.update()
    assert "Working: 00:02" in stream.getvalue()
    assert "Stage" not in stream.getvalue()
