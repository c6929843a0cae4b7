"""What a reader must know to take a result at its worth."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """A finding about the data or the fit: a stable `code` for programs, a `message` for people."""

    code: str
    finding: str
    fix: str = ""  # in a note on added terms, the option that would fix the equations as they are

    @property
    def message(self) -> str:
        return f"{self.finding} To fix them as they are, write {self.fix}." if self.fix else self.finding

    def to_dict(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message}


def far_value_advice(notes: Iterable[Note]) -> str | None:
    """What the notes say of a value far from the rest of its column, which is the likeliest cause of a failed fit."""
    messages = [note.message for note in notes if note.code in ("lone_value", "possible_missing_code")]
    return " ".join(messages).removesuffix(".") or None
