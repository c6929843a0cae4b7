"""The posterior of a mediator's noise distribution, from its arm's observed residuals.

Normal noise gives a wrong indirect effect when the mediator is skewed and the outcome is not linear in it. Each
draw gets a table of quantiles of the standardised residuals for each arm, centred at 0.
"""

from math import ceil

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
from chirho_mediation.randomness import Stream

MIN_ROWS = 10  # of a band
MAX_POOLED = 50_000  # residuals, of as many imputations as give that many
MAX_ROWS = 20_000  # for the design's mean


def residual_tables(fit: Fit) -> dict[str, Tensor]:
    """Return the draws of each `residuals` site."""
    rng = Stream.RESIDUALS.generator(fit.settings.seed)
    equations = (n.equation for n in fit.model.regressions.values())
    return {e.site("residuals"): _tables(fit, e, rng) for e in equations if e.observed_noise}


def _tables(fit: Fit, equation: FormulaEquation, rng: np.random.Generator) -> Tensor:
    coefficients, sds = (fit.posterior.draws[equation.site(name)] for name in ("coefficients", "sd"))
    # A row with neither this value nor the outcome was filled from the others alone, and says nothing of the noise.
    seen = ~(fit.table[equation.name].gaps & fit.table[fit.roles.outcome].gaps)
    rows = fit.free_rows(equation.name, np.flatnonzero(seen))
    copies = min(fit.pooled_imputations, ceil(MAX_POOLED / len(rows)))
    given = (
        {name: sds.new_tensor(fit.filled(name, rows)[:copies].ravel()) for name in equation.columns}
        if copies > 1
        else {}
    )
    rows = np.tile(rows, copies)
    if given:  # a filled treatment may put a row in an arm that fixes the value
        constant = equation.constant(given)
        is_free = torch.ones(len(rows), dtype=torch.bool) if constant is None else constant.isnan().cpu()
        given, rows = {name: x[is_free] for name, x in given.items()}, rows[is_free.numpy()]
    conditional = fit.conditional(equation.name, fit.posterior_mean, rows, given)
    values, weights = conditional.values, fit.sampling.weights_of(rows)
    if equation.per_cluster:
        weights = weights / np.bincount(fit.sampling.clusters_of(rows))[fit.sampling.clusters_of(rows)]
    y = equation.family.linearised(equation.position(values[equation.name]))
    eta, of_rows = conditional.family.eta, equation.arm(values)
    parts = y - eta, of_rows, equation.residual_table(of_rows, eta)
    residuals, arm, position = (x.expand(len(rows)).cpu().numpy() for x in parts)
    tables, bands = [], len(equation.bands[0]) + 1 if equation.bands else 1
    for place in range((len(equation.arms) or 1) * bands):
        in_arm = arm == (number := place // bands)
        members = np.flatnonzero(
            position == place if np.count_nonzero(position == place) >= MIN_ROWS * copies else in_arm
        )
        means, counts, sizes = _grouped(residuals[members], weights[members])
        if equation.varying and bands == 1:  # each cluster's own effect takes up some of its rows' noise
            means = means * sds[:, number].mean().item() / np.sqrt(np.cov(means, aweights=counts, ddof=0))
        sizes = counts if equation.per_cluster else sizes / copies
        shares = sds.new_tensor(rng.standard_gamma(sizes, (len(sds), len(sizes))) * (counts / sizes))
        table = _quantiles(sds.new_tensor(means), shares)
        # The coefficients already say where the arm's mean lies. A bootstrap's tail moves with its mean, so each
        # draw takes the one whose mean has the same rank as its own.
        some = torch.as_tensor(members[:: len(members) // MAX_ROWS + 1], device=sds.device)
        typical = equation.matrix({name: values[name][some] for name in equation.columns}).mean(0)
        by_mean = (shares @ sds.new_tensor(means) / shares.sum(-1)).argsort()
        table = table[by_mean[(coefficients @ typical).argsort().argsort()]] / sds[:, number, None]
        # What a band's mean has over its arm's is what the formula misses there.
        apart = np.average(means, weights=counts) - np.average(residuals[in_arm], weights=weights[in_arm])
        tables.append(table - table_means(table) + (apart if bands > 1 else 0.0) / sds[:, number, None])
    return torch.cat(tables, -1)


def stacked_tables(node: Regression, stack: Stack, centre: Parameters) -> Tensor:
    """Return one table for each analysis of a stack, [analyses, 1, entries], at its parameters [analyses, 1, size]."""
    equation, values = node.equation, stack.complete(node.equation)[1]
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
    below, integral = shares.cumsum(-1), (shares * points).cumsum(-1)
    edges = points.new_tensor(ndtr(BIN_EDGES)).expand(len(shares), -1).contiguous()
    group = torch.searchsorted(below, edges).clamp(max=points.shape[-1] - 1)
    last = points.expand(shares.shape).gather(-1, group)
    at_edges = integral.gather(-1, group) - (below.gather(-1, group) - edges) * last
    return at_edges.diff() / edges.diff()
