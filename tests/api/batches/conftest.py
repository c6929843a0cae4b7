import pytest

from chirho_mediation.api.batches.tasks import Alone


@pytest.fixture
def alone(monkeypatch):
    """The analyses that were fitted one at a time."""
    tasks, run = [], Alone.run
    monkeypatch.setattr(Alone, "run", lambda task: tasks.append(task) or run(task))
    return tasks
