"""What a reader must know to take a result at its worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """A finding about the data or the fit: a stable `code` for programs, a `message` for people."""

    code: str
    message: str


TO_FIX = " To fix them as they are, write "  # in a note on added terms, what comes before the equations
