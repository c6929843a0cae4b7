"""Completing a model with what its cluster means call for in the counterfactual worlds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.cluster_mean import ClusterMean, MeanEquation
from chirho_mediation.model.node import Node
from chirho_mediation.model.regression import Regression
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.study.clusters import Mean, cluster_means, stated_weights
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table

# A share of the largest singular value. Centring within clusters leaves rounding where a column was constant.
WITHIN_CLUSTER_RANK_TOLERANCE = 1e-9


def with_moving_means(
    nodes: Sequence[Node], means: Sequence[Mean], roles: Roles, table: Table, cluster: np.ndarray
) -> tuple[list[Node], list[Column]]:
    """Where whole clusters are treated, put a node for each mediator's mean after the mediator's own.

    Also return the columns that those nodes read.
    """
    weights = stated_weights(table, roles)
    effective_sizes = np.bincount(cluster, weights) ** 2 / np.bincount(cluster, weights**2)  # Kish's
    size = Column(f"size({roles.cluster})", "number", effective_sizes[cluster].clip(min=1))
    mean_of = {mean.of: mean.name for mean in means if mean.level is None}
    extended = []
    columns: dict[str, Column] = {}
    for node in nodes:
        extended.append(node)
        if not isinstance(node, Regression):
            continue
        for mean in means:
            if mean.of != node.equation.name:
                continue
            _refuse_copies(mean, roles, table)
            earlier = [name for name in node.equation.parents if name in roles.modelled and name in mean_of]
            covariates = _coded(table, [name for name in roles.covariates if name in node.equation.parents])
            x = _within(
                np.column_stack([*(table[name].values for name in earlier), covariates]), cluster, weights
            )
            y = _within(mean.terms(table)[:, None], cluster, weights)[:, 0]
            slopes = least_squares(x, y, WITHIN_CLUSTER_RANK_TOLERANCE)
            degrees_of_freedom = max(len(y) - len(np.unique(cluster)), 1)
            correction = Column(f"{mean.name}.apart", "number", x[:, len(earlier) :] @ slopes[len(earlier) :])
            equation = MeanEquation(
                name=mean.name,
                prefix=f"{mean.name}.",
                mediator=node.equation,
                level=mean.level,
                size=size.name,
                apart=correction.name,
                slopes=tuple(
                    (name, mean_of[name], float(slope)) for name, slope in zip(earlier, slopes, strict=False)
                ),
                sd=float(np.sqrt(np.square(y - x @ slopes).sum() / degrees_of_freedom)),
            )
            extended.append(ClusterMean(equation, node))
            columns |= {size.name: size, correction.name: correction}
    return extended, list(columns.values())


def with_known_intercepts(
    nodes: Sequence[Node], means: Sequence[Mean], roles: Roles, table: Table, cluster: np.ndarray
) -> tuple[list[Node], list[Column]]:
    """Where a mediator's mean stays as observed, its intercept in the worlds must go with that mean.

    Only an equation with a link can tell. The intercept's noise is then the standardised residual of the mean.
    """
    by_name = {node.equation.name: node for node in nodes}
    columns = []
    with_link = [n for n in nodes if isinstance(n, Regression) and n.equation.link != "identity"]
    linked = {parent for node in with_link for parent in node.equation.parents}
    for mean in means:
        if mean.name not in linked or mean.of not in roles.modelled or mean.level is not None:
            continue
        equation = by_name[mean.of].equation
        for terms in equation.varying:
            if terms.grouping != roles.cluster or () not in terms.design.products:
                continue
            x = _coded(table, [name for name in equation.parents if name not in roles.modelled])
            x = np.column_stack([np.ones(len(x)), x - _within(x, cluster)])
            y = table[mean.name].values
            residuals = y - x @ least_squares(x, y, WITHIN_CLUSTER_RANK_TOLERANCE)
            score = Column(f"{mean.name}.score", "number", residuals / (residuals.std() or 1))
            columns.append(score)
            latent = by_name[terms.node]
            assert isinstance(latent, ClusterEffects)
            intercept = terms.start + terms.design.products.index(())
            known = (*latent.equation.known, (intercept, score.name))
            by_name[terms.node] = ClusterEffects(replace(latent.equation, known=known), latent.priors)
    return list(by_name.values()), columns


def _coded(table: Table, names: Sequence[str]) -> np.ndarray:
    return coded(table, names, np.arange(len(table)))


def _within(x: np.ndarray, cluster: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Centre each column in its cluster."""
    means = np.array([cluster_means(column, cluster, weights) for column in x.T])
    return x - means.reshape(x.shape[::-1]).T


def _refuse_copies(mean: Mean, roles: Roles, table: Table) -> None:
    computed = table[mean.name].values
    for name in roles.covariates:
        if table[name].kind != "number":
            continue
        covariate = table[name].values
        if np.ptp(covariate) and np.ptp(computed) and abs(np.corrcoef(covariate, computed)[0, 1]) > 0.999:
            raise DataError(
                f"{name!r} is the mean of {mean.of!r} in each {roles.cluster}. As a covariate it would "
                "stay put while the "
                f"treatment moves {mean.of!r}; leave it out, and let the term {mean.name} compute it"
            )
