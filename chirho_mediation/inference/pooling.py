"""Pooling the fits of a table's imputations, whether they are the user's or our own.

Their draws alone would have the variance W + B (M - 1) / M, where Rubin's rules give W + B (M + 1) / M. So each draw
keeps its distance from its own imputation's mean, and takes a fresh part for B. `rubin.py` adds his Student-t tails to
each interval: in the parameters' draws they would explode through a log link.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.diagnostics import METHODS, Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.numerics.rubin import mixing
from chirho_mediation.tables.column import Table


class Pool:
    """Takes one imputation's unconstrained draws after another, [..., draws, size], and keeps only what it needs.

    Draw i is from imputation i modulo their number.
    """

    def __init__(self, imputations: int) -> None:
        self.imputations = imputations
        self.means: list[Tensor] = []

    def add(self, draws: Tensor) -> None:
        turns = slice(len(self.means), None, self.imputations)
        if self.means:
            self.by_turns[..., turns, :] = draws[..., turns, :]
        else:
            self.by_turns: Tensor = draws.clone() if self.imputations > 1 else draws
        self.means.append(draws.mean(-2))

    def pooled(self) -> Tensor:
        if self.imputations == 1:
            return self.by_turns
        draws = self.by_turns.shape[-2]
        means = torch.stack(self.means, -2)
        centre = means.mean(-2, keepdim=True)
        in_turn = np.eye(self.imputations)[np.arange(draws) % self.imputations]
        # Each draw gives up its own imputation's mean, and takes a mixture of them all.
        mean_weights = means.new_tensor(mixing(self.imputations, draws) - in_turn)
        points = self.by_turns + mean_weights @ (means - centre)
        return points.add_(centre - points.mean(-2, keepdim=True))


def pool(parts: Sequence[Tensor]) -> Tensor:
    together = Pool(len(parts))
    for part in parts:
        together.add(part)
    return together.pooled()


def pool_shifted(draws: Tensor, shifts: Tensor) -> Tensor:
    """Pool imputations whose draws are the same but for their `shifts`, [analyses, imputations, size]."""
    centre = shifts.mean(-2, keepdim=True)
    weights = mixing(shifts.shape[-2], draws.shape[-2])
    return (draws.new_tensor(weights - weights.mean(0)) @ (shifts - centre)).add_(draws).add_(centre)


def pooled_fit(fits: Iterator[Fit], imputations: int, filled: Mapping[str, np.ndarray]) -> Fit:
    """`filled` marks the gaps that were filled to make their tables."""
    first = next(fits)
    if imputations == 1:
        return first
    transforms = {
        site: prior.transform for node in first.model.nodes.values() for site, prior in node.priors.items()
    }
    pools = {site: Pool(imputations) for site in first.posterior.draws}
    kept = []
    for fit in chain([first], fits):
        for site, draws in fit.posterior.draws.items():
            pools[site].add(transforms[site].inv(draws))
        kept.append(replace(fit, posterior=replace(fit.posterior, draws={})))
    posterior = replace(
        first.posterior,
        draws={site: transforms[site](of_site.pooled()) for site, of_site in pools.items()},
        inclusion={
            name: np.mean([fit.posterior.inclusion[name] for fit in kept], 0)
            for name in first.posterior.inclusion
        },
        diagnostics=tuple(map(_worst, zip(*(fit.posterior.diagnostics for fit in kept), strict=True))),
    )
    pooled = replace(
        first,
        posterior=posterior,
        imputed={name: np.array([fit.imputed[name][0] for fit in kept]) for name in first.imputed},
        cluster_effects={
            name: _mixed(np.array([fit.cluster_effects[name] for fit in kept]))
            for name in first.cluster_effects
        },
    )
    return with_tables(pooled, [fit.table for fit in kept], filled)


def _worst(by_imputation: Sequence[Diagnostics]) -> Diagnostics:
    worst = min(
        by_imputation, key=lambda diagnostics: (-METHODS.index(diagnostics.method), diagnostics.effective)
    )
    widened = dict.fromkeys(name for diagnostics in by_imputation for name in diagnostics.widened)
    return replace(worst, widened=tuple(widened))


def _mixed(summaries: np.ndarray) -> np.ndarray:
    """From each imputation's means and sds, [imputations, 2, ...], to those over them all."""
    means, sds = summaries.swapaxes(0, 1)
    return np.array([means.mean(0), np.sqrt(np.square(sds).mean(0) + means.var(0))])


def with_tables(fit: Fit, tables: Sequence[Table], filled: Mapping[str, np.ndarray]) -> Fit:
    """Keep the first table with its gaps open again, the values that filled them, and whatever else differs."""
    if len(tables) == 1:
        return fit
    table = tables[0]
    imputed = dict(fit.imputed)
    stacked = {}
    for name, column in tables[0].columns.items():
        by_table = [copy[name].values for copy in tables]
        if name in filled:
            imputed[name] = np.array([values[filled[name]] for values in by_table])
            by_table = [np.where(filled[name], np.nan, values) for values in by_table]
            table = table.with_column(replace(column, values=by_table[0]))
        if not all(x is by_table[0] or np.array_equal(x, by_table[0], equal_nan=True) for x in by_table):
            stacked[name] = np.array(by_table)
    # Even if the tables are all alike, the fit must record how many there are.
    if not (imputed or stacked):
        stacked[fit.roles.outcome] = np.tile(table[fit.roles.outcome].values, (len(tables), 1))
    return replace(fit, table=table, imputed=imputed, stacked=stacked, filled_columns=tuple(filled))
