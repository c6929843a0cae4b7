"""The posterior of a mediator's noise distribution, from its arm's observed residuals.

Normal noise gives a wrong indirect effect when the mediator is skewed and the outcome is not linear in it. Each
draw gets a table of quantiles of the standardised residuals for each arm, centred at 0.
"""

from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.families.quantiles import BIN_EDGES, table_means
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.stack import Stack
from chirho_mediation.model.transforms import Values
from chirho_mediation.randomness import Stream

MIN_BAND_ROWS = 10  # a band with fewer takes the residuals of its whole arm
MAX_POOLED_RESIDUALS = 50_000  # as many imputations are pooled as give this many
MAX_ROWS_FOR_DESIGN_MEAN = 20_000


def residual_tables(fit: Fit) -> dict[str, Tensor]:
    """Return the draws of each `residuals` site."""
    rng = Stream.RESIDUALS.generator(fit.settings.seed)
    equations = (node.equation for node in fit.model.regressions.values())
    return {
        equation.site("residuals"): _tables(fit, equation, rng)
        for equation in equations
        if equation.observed_noise
    }


class _Residuals(NamedTuple):
    """An equation's residuals at the posterior mean. Each array is [rows], over all the pooled imputations."""

    values: np.ndarray
    weights: np.ndarray
    arm: np.ndarray
    table: np.ndarray  # the number of the table, by arm and band, to which each belongs
    columns: Values  # those that the equation reads
    imputations: int


def _residuals(fit: Fit, equation: FormulaEquation) -> _Residuals:
    # A row with neither this value nor the outcome was filled from the others alone, and says nothing of the noise.
    seen = ~(fit.table[equation.name].gaps & fit.table[fit.roles.outcome].gaps)
    rows = fit.free_rows(equation.name, np.flatnonzero(seen))
    # One set of a latent variable's plausible values would leave its chance shape in every draw.
    reads_latent = any(name in fit.model.latent for name in equation.columns)
    available = fit.imputations if reads_latent else fit.pooled_imputations
    imputations = min(available, ceil(MAX_POOLED_RESIDUALS / len(rows)))
    given = {}
    if imputations > 1:
        like = fit.posterior.draws[equation.site("sd")]
        given = {
            name: like.new_tensor(fit.filled(name, rows)[:imputations].ravel()) for name in equation.columns
        }
        rows = np.tile(rows, imputations)
        # A filled treatment may put a row in an arm that fixes the value.
        constant = equation.constant(given)
        if constant is not None:
            is_free = constant.isnan().cpu()
            given = {name: x[is_free] for name, x in given.items()}
            rows = rows[is_free.numpy()]

    weights = fit.sampling.weights_of(rows)
    if equation.per_cluster:
        clusters = fit.sampling.clusters_of(rows)
        weights = weights / np.bincount(clusters)[clusters]

    def by_row(x: Tensor) -> np.ndarray:
        return x.expand(len(rows)).cpu().numpy()

    conditional = fit.conditional(equation.name, fit.posterior_mean, rows, given)
    columns = conditional.values
    y = equation.family.linearised(equation.position(columns[equation.name]))
    eta = conditional.family.eta
    arm = equation.arm(columns)
    table = equation.residual_table(arm, eta)
    return _Residuals(by_row(y - eta), weights, by_row(arm), by_row(table), columns, imputations)


def _tables(fit: Fit, equation: FormulaEquation, rng: np.random.Generator) -> Tensor:
    """Draw a table for each arm and band, by a Bayesian bootstrap. They lie side by side, [draws, entries]."""
    coefficients = fit.posterior.draws[equation.site("coefficients")]
    sds = fit.posterior.draws[equation.site("sd")]
    residuals = _residuals(fit, equation)
    bands = len(equation.bands[0]) + 1 if equation.bands else 1
    tables = []
    for number in range((len(equation.arms) or 1) * bands):
        arm = number // bands
        arm_sds = sds[:, arm, None]
        in_arm = residuals.arm == arm
        in_band = residuals.table == number
        has_rows_enough = np.count_nonzero(in_band) >= MIN_BAND_ROWS * residuals.imputations
        members = np.flatnonzero(in_band if has_rows_enough else in_arm)

        means, group_weights, sizes = _grouped(residuals.values[members], residuals.weights[members])
        # Each cluster's own effect takes up some of its rows' noise, so the residuals are stretched to the fitted sd.
        if equation.varying and bands == 1:
            means = means * sds[:, arm].mean().item() / np.sqrt(np.cov(means, aweights=group_weights, ddof=0))
        sizes = group_weights if equation.per_cluster else sizes / residuals.imputations
        shares = sds.new_tensor(rng.standard_gamma(sizes, (len(sds), len(sizes))) * (group_weights / sizes))
        table = _quantiles(sds.new_tensor(means), shares)

        # The coefficients already say where the arm's mean lies. A bootstrap's tail moves with its mean, so each
        # draw takes the one whose mean has the same rank as its own.
        thinned = torch.as_tensor(members[:: len(members) // MAX_ROWS_FOR_DESIGN_MEAN + 1], device=sds.device)
        design_mean = equation.matrix(
            {name: residuals.columns[name][thinned] for name in equation.columns}
        ).mean(0)
        ranks = (coefficients @ design_mean).argsort().argsort()
        by_bootstrap_mean = (shares @ sds.new_tensor(means) / shares.sum(-1)).argsort()
        table = table[by_bootstrap_mean[ranks]] / arm_sds

        # What a band's mean has over its arm's is what the formula misses there.
        band_offset = 0.0
        if bands > 1:
            arm_mean = np.average(residuals.values[in_arm], weights=residuals.weights[in_arm])
            band_offset = np.average(means, weights=group_weights) - arm_mean
        tables.append(table - table_means(table) + band_offset / arm_sds)
    return torch.cat(tables, -1)


def stacked_tables(node: Regression, stack: Stack, centre: Parameters) -> Tensor:
    """Return one table for each analysis of a stack, [analyses, 1, entries], at its parameters [analyses, 1, size]."""
    equation = node.equation
    _, values = stack.complete(equation)
    conditional = node.forward({site: x[..., None, :] for site, x in centre.items()}, values)
    residuals, order = conditional.noise_range(values[equation.name])[0][:, 0].sort()
    tables = []
    for number in range(len(equation.arms) or 1):
        counts = (stack.counts(equation) * (equation.arm(values) == number))[:, 0]
        table = _quantiles(residuals, counts.expand(order.shape).gather(-1, order))
        tables.append(table - table_means(table))
    return torch.cat(tables, -1)[:, None]


def _grouped(residuals: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort, and pool neighbours into about a hundred groups that are finest in the tails.

    Return each group's mean, its weight, and how many equally weighted rows it is worth.
    """
    order = np.argsort(residuals)
    starts = np.unique(np.append(0, ndtr(np.linspace(-4, 4, 97)) * len(order)).astype(int))
    counts = np.add.reduceat(weights[order], starts)
    means = np.add.reduceat((residuals * weights)[order], starts) / counts
    return means, counts, counts**2 / np.add.reduceat(weights[order] ** 2, starts)


def _quantiles(points: Tensor, shares: Tensor) -> Tensor:
    """For sorted points [..., groups] with weights [draws, groups], return the mean within each bin of ranks."""
    shares = shares / shares.sum(-1, keepdim=True)
    below = shares.cumsum(-1)
    # The integral of the quantile function up to each group. It is linear within a group.
    integral = (shares * points).cumsum(-1)
    edges = points.new_tensor(ndtr(BIN_EDGES)).expand(len(shares), -1).contiguous()
    group = torch.searchsorted(below, edges).clamp(max=points.shape[-1] - 1)
    last = points.expand(shares.shape).gather(-1, group)
    at_edges = integral.gather(-1, group) - (below.gather(-1, group) - edges) * last
    return at_edges.diff() / edges.diff()
