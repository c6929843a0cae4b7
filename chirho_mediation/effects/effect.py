"""One effect of one analysis: its draws, and the figures that sum them up."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from chirho_mediation.effects.keys import Key, Kind

FIGURES = ("mean", "median", "sd", "lower", "upper", "mcse")


@dataclass(frozen=True, eq=False)
class Effect:
    """The posterior of one effect.

    `mcse` is the Monte Carlo standard error. It combines the error from having finitely many draws and imputations
    with that of integrating over rows and noise.
    """

    key: Key
    title: str
    definition: str
    draws: np.ndarray
    mean: float | None
    median: float | None
    sd: float | None
    lower: float | None
    upper: float | None
    mcse: float | None
    caveat: str | None = None  # why the figures should not be interpreted
    is_ratio: bool = False
    simulation_error: float = 0.0  # as a share of the sd
    is_excess: bool = False  # an excess relative risk (a ratio minus 1), or a component of one
    imputations: int = 1  # how many imputations its draws pool

    @property
    def estimate(self) -> float | None:
        """The one number to print. A ratio's mean is pulled up by its long tail, so it is the median there."""
        return self.median if self.is_ratio or self.is_excess or self.mean is None else self.mean

    @property
    def is_clear(self) -> bool:
        """Whether its interval leaves out 0 or, for a ratio, 1."""
        if self.caveat or self.lower is None or self.upper is None:
            return False
        no_effect = 1 if self.is_ratio else 0
        return not self.lower <= no_effect <= self.upper

    def tagged(self, kind: Kind, text: str) -> "Effect":
        return replace(self, key=self.key.tagged(kind, text)) if text else self

    @property
    def is_ruled_out(self) -> bool:
        """Whether it is no effect in every draw, as when the model has no arrow to carry it."""
        no_effect = 1 if self.is_ratio else 0
        return self.sd == 0 and self.mean == no_effect


def by_key(effects: Iterable[Effect]) -> dict[str, Effect]:
    return {str(effect.key): effect for effect in effects}
