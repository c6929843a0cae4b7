"""What every result that holds effects offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from html import escape
from math import inf
from typing import Any

import pandas as pd

from chirho_mediation.effects.effect import FIGURES, Effect


def figures_of(effects: Mapping[str, Effect], strict: bool = True) -> dict[str, dict[str, Any]]:
    """`strict` JSON has no infinity, so an interval with no ends has None."""
    by_key = {}
    for key, effect in effects.items():
        figures = {name: getattr(effect, name) for name in FIGURES}
        if strict:
            figures = {name: None if value in (inf, -inf) else value for name, value in figures.items()}
        by_key[key] = figures | {"meaningful": effect.caveat is None}
    return by_key


def frame_of(effects: Mapping[str, Effect], index: str) -> pd.DataFrame:
    frame = pd.DataFrame.from_dict(
        figures_of(effects, strict=False), orient="index", columns=[*FIGURES, "meaningful"]
    )
    return frame.rename_axis(index).astype(dict.fromkeys(FIGURES, float))


class Estimates(ABC):
    @property
    @abstractmethod
    def _effects(self) -> Mapping[str, Effect]: ...

    @property
    def effects(self) -> pd.DataFrame:
        """A row for each effect: mean, median, sd, lower, upper, mcse, and whether it is `meaningful`."""
        return frame_of(self._effects, "effect")

    @property
    def draws(self) -> pd.DataFrame:
        """A row for each posterior draw, and a column for each effect."""
        return pd.DataFrame({key: effect.draws for key, effect in self._effects.items()}).rename_axis("draw")

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{escape(repr(self))}</pre>'
