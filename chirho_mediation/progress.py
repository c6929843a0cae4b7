"""A progress bar that appears only where someone watches, and only on work that lasts."""

import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

PATIENCE_SECONDS = 1.0  # work that ends sooner shows no bar
_Item = TypeVar("_Item")


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the fit


def progress_bar(label: str, total: int | None = None) -> tqdm:
    """Return a bar on standard error, to be used as a context manager and advanced with `update`."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    layout = "{l_bar}{bar}| {remaining} left" if total else "{desc}: {n_fmt} steps, {elapsed}"
    return _Bar(
        desc=label, total=total, delay=PATIENCE_SECONDS, leave=False, disable=not watched, bar_format=layout
    )


def tracked(items: Collection[_Item], label: str) -> Iterator[_Item]:
    with progress_bar(label, len(items)) as bar:
        for item in items:
            yield item
            bar.update()
