"""The cluster effects of a working equation, each drawn given the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chirho_mediation.defaults.filling.cluster_parts import Grouping, drawn_slopes, rough_slopes
from chirho_mediation.defaults.filling.equations import Columns
from chirho_mediation.defaults.filling.setting import Setting


@dataclass
class _Effect:
    grouping: Grouping
    column: str | None  # None for the intercept
    within: np.ndarray  # what it multiplies in each row
    related: np.ndarray | None  # another slope of each row's cluster
    drawn: np.ndarray  # [responses, rows]

    def common(self, residuals: np.ndarray) -> np.ndarray:
        """How far the slope within clusters lies from the equation's, which takes in the differences between them."""
        if self.column is None:
            return np.zeros(1)
        return (residuals @ self.within)[:, None] / (self.within @ self.within + 1e-12)


class WorkingClusterEffects:
    """Each grouping has an intercept, and slopes on the `varying` columns about their cluster means. All start at 0."""

    def __init__(
        self, setting: Setting, varying: Sequence[str], values: Columns, shape: tuple[int, ...]
    ) -> None:
        self._zeros = np.zeros(shape)
        self._columns = {name: values[name][0] for name in varying}
        self._effects = []
        treatment = values[setting.roles.treatment][0]
        for grouping in setting.groupings:
            self._effects.append(_Effect(grouping, None, np.ones(shape[1]), None, self._zeros))
            for name, column in self._columns.items():
                within = (column - grouping.means(column)[grouping.index]) / column.std()
                first = None
                if name in setting.roles.modelled:
                    # The covariance of the two slopes on a mediator's path is part of the indirect effect.
                    first = rough_slopes(grouping, column, treatment)
                self._effects.append(_Effect(grouping, name, within, first, self._zeros))

    def draw(self, residuals: np.ndarray, rng: np.random.Generator) -> None:
        """Take a Gibbs step for each. The `residuals` are those of the equation's common terms."""
        everywhere = np.ones(residuals.shape[1])
        unexplained = residuals - self.total()
        for effect in self._effects:
            unexplained += effect.drawn * effect.within
            common = effect.common(unexplained)
            deviations = unexplained - common * effect.within
            effect.drawn = common + drawn_slopes(
                effect.grouping, deviations, effect.within, everywhere, rng, effect.related
            )
            unexplained -= effect.drawn * effect.within

    def total(self) -> np.ndarray:
        """What they add to each row's mean."""
        return sum((effect.drawn * effect.within for effect in self._effects), self._zeros)

    def slopes(self, name: str) -> np.ndarray:
        """In the column's units."""
        drawn = (effect.drawn for effect in self._effects if effect.column == name)
        return sum(drawn, self._zeros) / self._columns[name].std()

    def intercepts(self) -> np.ndarray:
        """Where the columns with slopes are 0."""
        return self.total() - sum(self.slopes(name) * column for name, column in self._columns.items())
