"""The people that effects average over, and the uncertainty about who they are."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from chirho_mediation.effects.calibration import covariate_columns
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.chunks import slices
from chirho_mediation.tables.patterns import equal_rows

MAX_CODED_PATTERNS = 200_000  # beyond this many, the coded covariates would take too much memory to help


class Population:
    """The distinct rows of covariates, called patterns, each with its share of the people.

    Two things make the shares uncertain. A row with a gap in its covariates has one pattern in each imputation,
    and the draws take the imputations in turn. And for a population, the draws bootstrap the sampling units.
    """

    def __init__(
        self,
        fit: Fit,
        uncertain: bool,
        at: Mapping[str, float] | None = None,
        among: Mapping[str, float] | None = None,
        with_treatment: bool = False,
    ) -> None:
        """`at` sets covariates in every row, and `among` keeps the rows that have these values.

        If `uncertain`, the rows are a sample of a larger population. `with_treatment` keeps each row's treatment.
        """
        self.model = fit.model
        self.with_treatment = with_treatment
        self._is_pooled = fit.pooled_imputations > 1
        at = at or {}
        among = among or {}
        columns = (*fit.given, fit.roles.treatment) if with_treatment else fit.given
        free = [name for name in columns if name not in at]

        # List each complete row once, and then the incomplete rows once for each imputation.
        is_complete = fit.is_known([*free, *among])
        complete = np.flatnonzero(is_complete)
        incomplete = np.flatnonzero(~is_complete)
        imputations = fit.imputations if len(incomplete) else 1
        row = np.concatenate([complete, np.tile(incomplete, imputations)])
        # The imputation that each entry belongs to. A complete row belongs to all, and is marked -1.
        imputation = np.concatenate(
            [np.full(len(complete), -1), np.repeat(np.arange(imputations), len(incomplete))]
        )
        values = {name: fit.table[name].values for name in (*free, *among)}
        if len(incomplete):
            values = {
                name: np.append(x[complete], fit.filled(name, incomplete)) for name, x in values.items()
            }
        if among:
            in_subgroup = np.all([values[name] == value for name, value in among.items()], axis=0)
            row = row[in_subgroup]
            imputation = imputation[in_subgroup]
            values = {name: x[in_subgroup] for name, x in values.items()}

        example, pattern = equal_rows((values[name] for name in free), len(row))
        constants = {fit.roles.treatment: 0.0, **at}
        given = {name: np.full(len(example), value) for name, value in constants.items()}
        given |= {name: values[name][example] for name in free}
        self.given = {name: torch.as_tensor(x, device=fit.device) for name, x in given.items()}

        weight = fit.sampling.weights_of(row)
        share = np.bincount(pattern, np.where(imputation < 0, weight, weight / imputations))
        self.share = share / share.sum()
        self.bootstrap: Bootstrap | None = None
        if uncertain and len(self) > 1:
            self.bootstrap = Bootstrap(fit.sampling, len(fit.table), fit.settings.seed)
        # Each sampling unit's weight in each pattern, [units, patterns]: of the complete rows, then of each imputation.
        self._members: list[sparse.csr_array] = []
        if self.bootstrap or len(incomplete):
            unit = self.bootstrap.unit[row] if self.bootstrap else np.zeros_like(row)
            shape = (len(self.bootstrap.mass) if self.bootstrap else 1, len(self))
            starts = np.searchsorted(imputation, np.arange(imputations))
            for part in np.split(np.arange(len(row)), starts):
                self._members.append(sparse.csr_array((weight[part], (unit[part], pattern[part])), shape))

    def __len__(self) -> int:
        return len(self.share)

    @cached_property
    def centred_covariates(self) -> np.ndarray:
        """As the equations code them, [columns, patterns]. There are none if they would be too large to be of use."""
        if len(self) > MAX_CODED_PATTERNS:
            return np.empty((0, len(self)))
        columns = covariate_columns(self.model, self.given, self.with_treatment)
        if not columns:
            return np.empty((0, len(self)))
        coded = torch.stack(columns).cpu().numpy()
        centred = coded - (coded @ self.share)[:, None]
        return centred[np.ptp(coded, axis=1) > 0]

    def rows(self, which: np.ndarray) -> dict[str, Tensor]:
        index = torch.as_tensor(which, device=next(iter(self.given.values())).device)
        return {name: values[index] for name, values in self.given.items()}

    def resampled(
        self, values: np.ndarray, draws: int, order: np.ndarray | None
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray | None]]:
        """Average `values`, [cells, patterns], under each draw's own shares of the patterns.

        Yield a chunk of the draws, their means [draws, cells], and their shares [draws, patterns] in the given `order`.
        The shares are None if `order` is, or if they are the same in every draw.
        """
        if not self._members:
            yield from ((chunk, values @ self.share, None) for chunk in slices(draws, 1024))
            return
        totals = self._totals(values)
        imputations = len(totals) - 1
        members = [] if order is None else [part[:, order] for part in self._members]
        no_resampling = ((chunk, np.ones((chunk.stop - chunk.start, 1))) for chunk in slices(draws, 256))
        unit_weights = self.bootstrap.weights(draws) if self.bootstrap else no_resampling
        for chunk, multipliers in unit_weights:
            # Every draw has the complete rows, and the incomplete ones of one imputation.
            sums = multipliers @ totals[0]
            shares = multipliers @ members[0] if members else None
            for number in range(1, len(totals)):
                if not self._members[number].nnz:
                    continue
                its_draws = slice((number - 1 - chunk.start) % imputations, None, imputations)
                sums[its_draws] += multipliers[its_draws] @ totals[number]
                if shares is not None:
                    shares[its_draws] += multipliers[its_draws] @ members[number]
            total_weight = sums[:, -1:]
            means = sums[:, :-1] / total_weight
            if shares is not None:
                shares = shares / total_weight
            if self.bootstrap and self.bootstrap.is_stratified:
                inflation = self.bootstrap.stretch(draws)[chunk] - 1
                means = means + inflation * (means - values @ self.share)
                if shares is not None:
                    shares = shares + inflation * (shares - self.share[order])
            yield chunk, means, shares

    def imputation_error(self, values: np.ndarray) -> np.ndarray:
        """Return the error, from having few imputations, in the mean of each row of `values` [rows, patterns]."""
        if len(self._members) <= 2 or self._is_pooled:  # in a pooled fit, Rubin's rules count it
            return np.zeros(len(values))
        of_complete_rows, *imputed = (totals.sum(0) for totals in self._totals(values))
        sums = of_complete_rows + np.array(imputed)
        return (sums[:, :-1] / sums[:, -1:]).std(0, ddof=1) / np.sqrt(len(imputed))

    def _totals(self, values: np.ndarray) -> list[np.ndarray]:
        """Sum `values`, [cells, patterns], by unit, for each of `_members`: [units, cells + 1], the weights last."""
        stacked = np.column_stack([values.T, np.ones(len(self))])
        return [members @ stacked for members in self._members]
