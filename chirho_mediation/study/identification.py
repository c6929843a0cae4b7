"""How a total effect is identified."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Identification:
    strategy: str
    reason: str
    by_adjustment: bool = True
    of: str = ""  # the distribution that the graph's formula gives
    formula: str | None = None
    expression: Any = None  # the same formula, to evaluate. It is not saved, since the graph gives it again.
    description: str = ""  # all of the graph's verdict, for a refusal
