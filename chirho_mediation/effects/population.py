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

MAX_CODED = 200_000  # patterns


class Population:
    """Distinct covariate rows, the patterns, with their shares.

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
        """`at` sets covariates in every row, and `among` keeps the rows that have these values."""
        self.model, self.with_treatment, at, among = fit.model, with_treatment, at or {}, among or {}
        self._is_pooled = fit.pooled_imputations > 1
        free = [name for name in (*fit.given, *[fit.roles.treatment] * with_treatment) if name not in at]
        complete = fit.is_known([*free, *among])
        whole, holed = np.flatnonzero(complete), np.flatnonzero(~complete)
        copies = fit.imputations if len(holed) else 1
        row = np.concatenate([whole, *[holed] * copies])
        # -1: in every imputation.
        copy = np.repeat(np.arange(-1, copies), [len(whole), *[len(holed)] * copies])
        values = {name: fit.table[name].values for name in (*free, *among)}
        if len(holed):
            values = {name: np.append(x[whole], fit.filled(name, holed)) for name, x in values.items()}
        if among:
            inside = np.all([values[name] == value for name, value in among.items()], axis=0)
            row, copy, values = row[inside], copy[inside], {name: x[inside] for name, x in values.items()}
        example, pattern = equal_rows((values[name] for name in free), len(row))
        given = {
            name: np.full(len(example), value) for name, value in {fit.roles.treatment: 0.0, **at}.items()
        }
        given |= {name: values[name][example] for name in free}
        self.given = {name: torch.as_tensor(x, device=fit.device) for name, x in given.items()}

        weight = fit.sampling.weights_of(row)
        share = np.bincount(pattern, np.where(copy < 0, weight, weight / copies))
        self.share = share / share.sum()
        self.bootstrap = (
            Bootstrap(fit.sampling, len(fit.table), fit.settings.seed)
            if uncertain and len(self) > 1
            else None
        )
        # [units, patterns]: the complete rows, then each imputation.
        self._members: list[sparse.csr_array] = []
        if self.bootstrap or len(holed):
            unit = self.bootstrap.unit[row] if self.bootstrap else np.zeros_like(row)
            shape = (len(self.bootstrap.mass) if self.bootstrap else 1, len(self))
            for part in np.split(np.arange(len(row)), np.searchsorted(copy, np.arange(copies))):
                self._members.append(sparse.csr_array((weight[part], (unit[part], pattern[part])), shape))

    def __len__(self) -> int:
        return len(self.share)

    @cached_property
    def centred_covariates(self) -> np.ndarray:
        """As the equations code them, [columns, patterns]. There are none if they would be too large to be of use."""
        if len(self) > MAX_CODED or not (
            columns := covariate_columns(self.model, self.given, self.with_treatment)
        ):
            return np.empty((0, len(self)))
        coded = torch.stack(columns).cpu().numpy()
        return (coded - (coded @ self.share)[:, None])[np.ptp(coded, axis=1) > 0]

    def rows(self, which: np.ndarray) -> dict[str, Tensor]:
        index = torch.as_tensor(which, device=next(iter(self.given.values())).device)
        return {name: values[index] for name, values in self.given.items()}

    def resampled(
        self, values: np.ndarray, draws: int, order: np.ndarray | None
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray | None]]:
        """Yield some draws, their means [draws, cells] of `values` [cells, patterns], and their shares.

        The shares, [draws, patterns], are in the given order. They are None if that is None or they are fixed.
        """
        if not self._members:
            yield from ((some, values @ self.share, None) for some in slices(draws, 1024))
            return
        always, *imputed = totals = self._totals(values)
        members = [] if order is None else [part[:, order] for part in self._members]
        fixed = ((some, np.ones((some.stop - some.start, 1))) for some in slices(draws, 256))
        for some, multipliers in self.bootstrap.weights(draws) if self.bootstrap else fixed:
            sums, shares = multipliers @ always, multipliers @ members[0] if members else None
            for number in (number for number in range(1, len(totals)) if self._members[number].nnz):
                turn = slice((number - 1 - some.start) % len(imputed), None, len(imputed))
                sums[turn] += multipliers[turn] @ totals[number]
                if shares is not None:
                    shares[turn] += multipliers[turn] @ members[number]
            mass = sums[:, -1:]
            means, shares = sums[:, :-1] / mass, None if shares is None else shares / mass
            if self.bootstrap and self.bootstrap.is_stratified:
                more = self.bootstrap.stretch(draws)[some] - 1
                means = means + more * (means - values @ self.share)
                shares = None if shares is None else shares + more * (shares - self.share[order])
            yield some, means, shares

    def imputation_error(self, values: np.ndarray) -> np.ndarray:
        """Return the error, from having few imputations, in the mean of each row of `values` [rows, patterns]."""
        if len(self._members) <= 2 or self._is_pooled:  # Rubin's rules then have it
            return np.zeros(len(values))
        always, *imputed = (totals.sum(0) for totals in self._totals(values))
        sums = always + np.array(imputed)
        return (sums[:, :-1] / sums[:, -1:]).std(0, ddof=1) / np.sqrt(len(imputed))

    def _totals(self, values: np.ndarray) -> list[np.ndarray]:
        """Sum the values, and in a last column the weights, by unit."""
        stacked = np.column_stack([values.T, np.ones(len(self))])
        return [members @ stacked for members in self._members]
