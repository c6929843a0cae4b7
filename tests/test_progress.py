import io
import sys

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
