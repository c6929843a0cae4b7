"""The items that measure a latent variable: their families, a rough score, and whether they identify it.

The score stands in for the variable while terms are chosen and priors are scaled. The fit never reads it.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.families import Bernoulli, Gaussian, Ordinal
from chirho_mediation.model.families.family import Family, family_for
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.stated import Stated
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table

MAX_CORRELATION_P_VALUE = 0.001  # a less certain correlation cannot identify a measurement model
MAX_ITEM_CORRELATION = 0.999  # two items that correlate more are copies of each other
LINK_SDS = {"probit": 1.0, "logit": 1.8}  # of the error on each link's scale


class ItemPlan(NamedTuple):
    """Its linear predictor is about `intercept + loading x (the latent variable less its mean)`."""

    name: str
    family: type[Family]
    link: str
    intercept: float
    loading: float
    sd: float  # of its error


def plan_items(
    latent: str, table: Table, roles: Roles, stated: Stated, reliabilities: Mapping[str, float]
) -> list[ItemPlan]:
    """`reliabilities` are those of the latent variables that have one item."""
    items = roles.latent[latent]
    plans = []
    if len(items) > 1:
        loadings = _one_factor(_standardised(table, items))
    else:
        loadings = np.sqrt([_reliability(latent, reliabilities)])
    for name, loading in zip(items, loadings.tolist(), strict=True):
        column = table[name]
        family, link = _family(column, stated.equations.get(name, EquationOptions()))
        y = column.values[~column.gaps]
        unique_sd = np.sqrt(1 - loading**2)  # of the standardised item's error
        if family is Gaussian:
            centre = y.mean()
            sd = y.std(ddof=1)
        else:  # on the scale of the link
            prior = family.default_prior(np.searchsorted(column.distinct, y), link)
            centre = float(np.mean(prior.centre)) / unique_sd
            sd = LINK_SDS[link] / unique_sd
        plans.append(ItemPlan(name, family, link, centre, loading * sd, unique_sd * sd))
    if len(items) == 1 and plans[0].family is not Gaussian:
        raise OptionError(f"a reliability is for a gaussian item, and {items[0]!r} is {plans[0].family.name}")
    return plans


def _reliability(latent: str, reliabilities: Mapping[str, float]) -> float:
    if reliabilities.get(latent, 1) == 1:
        raise OptionError(
            f"the measurement model of {latent!r} is not identified: one item cannot tell its own error. Add items, "
            f"or state a reliability below 1, as reliability={{{latent!r}: 0.8}}"
        )
    return reliabilities[latent]


def with_scores(
    table: Table, coded_table: Table, roles: Roles, stated: Stated, reliabilities: Mapping[str, float]
) -> Table:
    """Add a column for each latent variable, on its first item's scale. `coded_table` has their levels in order."""
    for latent, items in roles.latent.items():
        if latent in table.columns:
            continue
        marker = plan_items(latent, coded_table, roles, stated, reliabilities)[0]
        z = _standardised(coded_table, items)
        loadings = _one_factor(z) if len(items) > 1 else np.array([0.9])
        weights = loadings / (1 - loadings**2)
        # Thomson's regression score, from the items that each row has.
        is_observed = ~np.isnan(z)
        score = np.nan_to_num(z) @ weights / (1 + is_observed @ (weights * loadings))
        score = (score - score.mean()) / (score.std() or 1)
        table = table.with_column(Column(latent, "number", marker.intercept + marker.loading * score))
    return table


def check_identified(table: Table, roles: Roles) -> None:
    """Three items that correlate identify a measurement model, and so do two that correlate with something else."""
    for latent, items in roles.latent.items():
        if len(items) <= 1:
            continue
        refusal = f"the measurement model of {latent!r} is not identified"
        z = dict(zip(items, _standardised(table, items).T, strict=True))
        for first, second in combinations(items, 2):
            correlation, _ = _correlation(z[first], z[second])
            if abs(correlation) > MAX_ITEM_CORRELATION:
                raise DataError(f"{refusal}: {first!r} and {second!r} are copies; leave one out")
        related = [
            name
            for name in items
            if _correlates_with_any(z[name], [z[other] for other in items if other != name])
        ]
        if len(related) < 2:
            raise DataError(f"{refusal}: its items, {listing(items)}, show no correlation with each other")
        if items[0] not in related:
            raise DataError(
                f"{refusal}: its first item, {items[0]!r}, sets its scale but shows no correlation with the others; "
                f"list {related[0]!r} first"
            )
        others = coded(table, [name for name in roles.columns if name != latent], np.arange(len(table))).T
        if len(related) == 2 and not all(_correlates_with_any(z[name], list(others)) for name in related):
            raise DataError(
                f"{refusal}: only two items, {listing(related)}, clearly correlate, so both must correlate with "
                "another variable of the model. Add a third that does, or give the items' mean a reliability"
            )


def _family(column: Column, wanted: EquationOptions) -> tuple[type[Family], str]:
    if len(column.distinct) < 2:
        raise DataError(
            f"the item {column.name!r} has {column.describe_values() or 'no values'} only; leave it out"
        )
    usual: type[Family] = Gaussian
    if len(column.distinct) == 2:
        usual = Bernoulli
    elif column.kind == "text":
        usual = Ordinal
    family = family_for(column.name, wanted.family or usual.name, wanted.link)
    has_other_options = wanted.changed(family=None, link=None, levels=()) != EquationOptions()
    if family not in (Gaussian, Bernoulli, Ordinal) or has_other_options:
        raise OptionError(
            f"{column.name!r} is an item, so its equation takes only a gaussian, bernoulli or ordinal family, "
            "a link and levels"
        )
    if len(column.distinct) > 2 and column.kind == "text" and not (column.ordered and family is Ordinal):
        raise OptionError(
            f"the item {column.name!r} has {column.describe_values()}; state their order in its equation, "
            "as {family: ordinal, levels: [lowest, ..., highest]}"
        )
    if family is Bernoulli and len(column.distinct) > 2:
        raise DataError(
            f"the bernoulli family takes two values, but {column.name!r} has {column.describe_values()}"
        )
    if family is Gaussian:
        return family, "identity"
    return family, wanted.link or "probit"


def _standardised(table: Table, items: Sequence[str]) -> np.ndarray:
    """Return [rows, items], with NaN for a gap."""
    x = np.ma.masked_invalid(np.column_stack([table[name].values for name in items]))
    return ((x - x.mean(0)) / x.std(0)).filled(np.nan)


def _one_factor(z: np.ndarray) -> np.ndarray:
    """Map standardised items, [rows, items], to their loadings, [items], by iterated principal axes.

    The first loading is positive.
    """
    is_observed = 1.0 * ~np.isnan(z)
    z = np.nan_to_num(z)
    pair_counts = is_observed.T @ is_observed
    correlations = z.T @ z / pair_counts.clip(min=1)
    loadings = np.full(z.shape[1], 0.7)
    for _ in range(20):
        np.fill_diagonal(correlations, loadings**2)
        values, vectors = np.linalg.eigh(correlations)
        loadings = (vectors[:, -1] * np.sqrt(max(values[-1], 0))).clip(-0.95, 0.95)
    loadings = loadings * (1 if loadings[0] >= 0 else -1)
    return np.r_[max(loadings[0], 0.05), loadings[1:]]


def _correlation(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the correlation over the rows that have both, and the p-value of its t test."""
    both = ~np.isnan(x + y)
    if both.sum() < 4 or not (np.ptp(x[both]) and np.ptp(y[both])):
        return 0.0, 1.0
    r = np.corrcoef(x[both], y[both])[0, 1]
    degrees_of_freedom = both.sum() - 2
    t = abs(r) * np.sqrt(degrees_of_freedom / max(1 - r * r, 1e-12))
    return r, 2 * stdtr(degrees_of_freedom, -t)


def _correlates_with_any(x: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    return any(_correlation(x, other)[1] < MAX_CORRELATION_P_VALUE for other in others)


def item_plans(analysis: Analysis, table: Table) -> dict[str, list[ItemPlan]]:
    roles = analysis.roles
    reliabilities = analysis.demands.item_reliabilities
    return {name: plan_items(name, table, roles, analysis.stated, reliabilities) for name in roles.latent}
