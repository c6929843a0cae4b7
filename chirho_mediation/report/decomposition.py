"""What `decompose` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from chirho_mediation.effects.effect import Effect
from chirho_mediation.errors import listing
from chirho_mediation.report.estimates import Estimates, figures_of
from chirho_mediation.report.numbers import plain
from chirho_mediation.report.phrases import NOT_MEANINGFUL
from chirho_mediation.report.text import grid, paragraph
from chirho_mediation.study.question import KnownQuestion


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(Estimates):
    """The effects of a model with known parameters. There is no posterior: `sd` is 0, and `mcse` is the only error."""

    _question: KnownQuestion
    _known: Mapping[str, Effect]

    @property
    def _effects(self) -> Mapping[str, Effect]:
        return self._known

    def to_dict(self) -> dict[str, Any]:
        return {
            "effects": figures_of(self._effects),
            "inference": {"method": "simulation", "device": "cpu"},
            "notes": [],
        }

    def __repr__(self) -> str:
        asked = self._question
        rows = [["", "", "value", "mcse", "definition"]]
        for effect in self._known.values():
            if effect.caveat:
                figures = ["", NOT_MEANINGFUL]
            else:
                figures = [plain(effect.median or 0, 4), plain(effect.mcse or 0, 1)]
            rows.append([str(effect.key), effect.title, *figures, effect.definition])
        heading = (
            f"Effect of {asked.treatment} = {asked.treated:g} against {asked.treatment} = {asked.control:g} on "
            f"{asked.outcome}, through {listing(asked.mediators)}, in a model with known parameters."
        )
        return f"{paragraph(heading)}\n\n{grid(rows, right=(2, 3))}"
