"""Chained equations: each incomplete column in turn is filled from the others."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chirho_mediation.defaults.filling.compatibility import Weighing
from chirho_mediation.defaults.filling.donors import donated
from chirho_mediation.defaults.filling.equations import Columns, within_bounds
from chirho_mediation.defaults.filling.exact import exact_function
from chirho_mediation.defaults.filling.gaps import Gaps
from chirho_mediation.defaults.filling.predictors import Imputation, Predictors
from chirho_mediation.defaults.filling.regressors import Regressors
from chirho_mediation.defaults.filling.setting import Setting
from chirho_mediation.progress import tick

BURN_IN = 2  # times the sweeps between two copies


class Chain:
    """Columns are [1 or analyses, rows]. The first sweep fills each from the complete ones and those before it."""

    def __init__(self, setting: Setting, columns: Columns, rng: np.random.Generator) -> None:
        self.setting = setting
        self.columns = columns
        self.rng = rng
        self.analyses = max(len(x) for x in (setting.weights, *columns.values()))
        predictors = Predictors(setting, columns)
        self.imputations, self.sweeps = predictors.imputations()
        self.regressors = Regressors(setting, columns)
        self.weighing = Weighing(self.regressors, rng)
        self.gaps = {name: self._gaps_of(name) for name in predictors.order}
        self.exact = {model.name: exact_function(model, setting, columns) for model in self.imputations}
        has_memory = any(
            imputation.equations or set(imputation.predictors).intersection(predictors.order[turn + 1 :])
            for turn, imputation in enumerate(self.imputations)
        )
        if has_memory:
            self._sweep(predictors.first_imputations())
            for _ in range(BURN_IN * self.sweeps - 1):
                self._sweep(self.imputations)

    def settled(self) -> Columns:
        """Return the columns, filled by models that no bootstrap has moved."""
        self._sweep(self.imputations)
        return self.regressors.values

    def copies(self, count: int) -> Iterator[dict[str, np.ndarray]]:
        """Yield the filled columns. Each copy's models are fitted under its own Bayesian bootstrap of the units.

        Between the copies, each unit's weights and each gap's quantiles form a Latin hypercube, so that their average
        has less error than that of independent ones.
        """
        units = self.setting.units
        of_units = self._strata(count, (units.max() + 1,))
        of_gaps = {name: self._strata(count, gaps.rows.shape) for name, gaps in self.gaps.items()}
        for _ in range(count):
            multipliers = 1e-9 - np.log1p(-next(of_units))[units]
            for _ in range(self.sweeps - 1):
                self._sweep(self.imputations, multipliers)
            self._sweep(
                self.imputations, multipliers, {name: next(strata) for name, strata in of_gaps.items()}
            )
            yield {name: self.regressors.values[name] for name in self.gaps}

    def _gaps_of(self, name: str) -> Gaps:
        setting = self.setting
        values = self.columns[name]
        if name in setting.per_cluster:
            grouping = setting.per_cluster[name]
            return Gaps(grouping.firsts(values), grouping.sizes[None], setting.codings[name])
        return Gaps(
            values, np.broadcast_to(setting.weights, (self.analyses, values.shape[1])), setting.codings[name]
        )

    def _strata(self, count: int, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        ranks = np.broadcast_to(np.arange(count, dtype=np.uint8), (*shape, count))
        for rank in np.moveaxis(self.rng.permuted(ranks, axis=-1), -1, 0):
            yield (rank + self.rng.random(shape)) / count

    def _sweep(
        self,
        imputations: Sequence[Imputation],
        multipliers: np.ndarray | float = 1.0,
        quantiles: Mapping[str, np.ndarray] = {},
    ) -> None:
        weights = self.setting.weights * multipliers
        self.weighing.refit()
        for imputation in imputations:
            tick()
            name = imputation.name
            function = self.exact[name]
            if function and set(function.parts) <= set(imputation.predictors):
                values = np.where(
                    np.isnan(self.columns[name]), function(self.regressors.values), self.columns[name]
                )
            else:
                values = self._drawn(imputation, weights, quantiles.get(name))
            self.regressors.set(name, self._in_bounds(name, values))

    def _drawn(self, imputation: Imputation, weights: np.ndarray, quantiles: np.ndarray | None) -> np.ndarray:
        gaps = self.gaps[imputation.name]
        choices = self.weighing.choices(imputation, gaps, weights[0]) if imputation.equations else None
        choices = choices or donated(imputation, gaps, self.regressors, weights, self.rng)
        values = gaps.filled(choices.at(self.rng.random(gaps.rows.shape) if quantiles is None else quantiles))
        grouping = self.setting.per_cluster.get(imputation.name)
        return values[:, grouping.index] if grouping else values

    def _in_bounds(self, name: str, values: np.ndarray) -> np.ndarray:
        if not any(name in pair for pair in self.setting.at_most):
            return values
        bounded = within_bounds(name, values, self.regressors.values, self.setting.at_most)
        return np.where(np.isnan(self.columns[name]), bounded, values)
