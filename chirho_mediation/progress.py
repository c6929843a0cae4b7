"""A progress bar that appears only where someone watches, and only on work that lasts."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

PATIENCE_SECONDS = 1.0  # work that ends sooner shows no bar
_Item = TypeVar("_Item")
_whole: ContextVar[tqdm | None] = ContextVar("whole", default=None)


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the fit


class _Stage(_Bar):
    def update(self, n: float | None = 1) -> None:
        super().update(n)
        tick()


def progress_bar(label: str, total: int | None = None) -> tqdm:
    """Return a bar on standard error, to be used as a context manager and advanced with `update`."""
    layout = "{l_bar}{bar}| {remaining} left" if total else "{desc}: {n_fmt} steps, {elapsed}"
    return _Stage(desc=label, total=total, bar_format=layout, **_manner())


@contextmanager
def under_way() -> Iterator[None]:
    """Show the time that some work has taken, even if none of its stages lasts long enough for a bar of its own."""
    if _whole.get() is not None:
        yield
        return
    with _Bar(bar_format="Working: {elapsed}", miniters=1, **_manner()) as bar:
        token = _whole.set(bar)
        try:
            yield
        finally:
            _whole.reset(token)


def tick() -> None:
    """Keep the clock of the work that is `under_way` going."""
    bar = _whole.get()
    if bar is not None:
        bar.update()


def _manner() -> dict[str, Any]:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return {"delay": PATIENCE_SECONDS, "leave": False, "disable": not watched}


def tracked(items: Collection[_Item], label: str) -> Iterator[_Item]:
    with progress_bar(label, len(items)) as bar:
        for item in items:
            yield item
            bar.update()
