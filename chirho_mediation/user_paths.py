"""Paths as users type them."""

import os
from pathlib import Path


def user_path(typed: str | os.PathLike[str]) -> Path:
    """Expand a home folder. Unlike `Path.expanduser`, this lets a file's name start with a tilde."""
    return Path(os.path.expanduser(typed))
