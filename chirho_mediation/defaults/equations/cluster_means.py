"""The cluster means that default equations take, so that slopes within clusters stand apart from those between."""

import pandas as pd

from chirho_mediation.errors import DataError, FormulaError, OptionError, listing
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.families.family import Family
from chirho_mediation.study.clusters import differs_between, is_cluster_level, varies_within
from chirho_mediation.study.formula.terms import Expression, Formula, columns_of, is_plain_mean, quote, spell
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.stated import Stated
from chirho_mediation.tables.column import Table

MAX_AVERAGED_LEVELS = 20
# The treatment varies within a few stray clusters if those are fewer than this number, and than this share.
MIN_MIXED_CLUSTERS = 10
MIN_MIXED_SHARE = 0.25


def treats_whole_clusters(roles: Roles, table: Table) -> bool:
    return bool(roles.cluster and is_cluster_level(table, roles.treatment, roles.cluster))


def mean_call(name: str, by_level: bool = False) -> Expression:
    return ("mean", ("C", ("column", name)) if by_level else ("column", name))


def can_take_mean(call: Expression, table: Table, cluster: str) -> bool:
    column = table[columns_of(call)[0]]
    return len(column.levels) <= MAX_AVERAGED_LEVELS and differs_between(call, table, cluster)


def default_means(name: str, family: type[Family], per_cluster: bool, analysis: Analysis) -> dict[str, str]:
    """Return the term for each column concerned. An equation that is `per_cluster` can read nothing else.

    Where the treatment varies within clusters, a mediator's mean only stands for the cluster's hidden traits. The
    correlation of the two intercepts does that too, and it stays exact under any link.
    """
    stated = analysis.stated
    roles = analysis.roles
    table = analysis.table
    is_correlated = stated.cluster_effects == "correlated"
    if not (roles.cluster and stated.cluster and (stated.flexible or is_correlated)):
        return {}
    is_weighted = analysis.study.is_weighted
    if is_weighted and not weighted_means_apply(analysis):
        return {}
    _refuse_stray_rows(roles.treatment, roles.cluster, table)
    lags = analysis.study.lags
    if lags and is_weighted:
        raise OptionError(
            f"last wave's values ({listing(lags)}) rule out cluster means, and a weighted fit has no cluster effects, "
            f"so nothing would allow for the hidden traits of each {roles.cluster}. Leave out either those "
            "covariates, or the weights and strata. If no hidden trait confounds the effects, write the formulas"
        )
    if lags and not per_cluster:
        # A cluster's mean would hold later waves, and with them the row's own response. The cluster effects then go
        # with the first wave's lags instead (Wooldridge, 2005).
        readable = roles.predictors.get(name, lags)
        return {lag: f"first({quote(lag)})" for lag in lags if lag in readable}
    earlier = roles.modelled[: roles.modelled.index(name)]
    compares_within = not (per_cluster or treats_whole_clusters(roles, table))
    has_correlated_intercepts = is_correlated and not is_weighted
    if has_correlated_intercepts and compares_within and family.links[0] != "identity":
        earlier = ()
    causes = (*earlier, *roles.covariates) if per_cluster else (roles.treatment, *earlier)
    calls = {
        other: mean_call(other, other in analysis.demands.treatments_by_level)
        for other in causes
        if other in roles.predictors.get(name, causes)
    }
    return {other: spell(call) for other, call in calls.items() if can_take_mean(call, table, roles.cluster)}


def weighted_means_apply(analysis: Analysis) -> bool:
    """Whether the clusters of a weighted study are compared within, as they would be without the weights.

    Where cases or compliers are weighted up, a cluster's mean would depend on its outcomes or on who complied. And the
    mean of a mismeasured variable would keep its error.
    """
    roles = analysis.roles
    if roles.instrument or analysis.study.prevalence is not None:
        return False
    if roles.latent or analysis.demands.has_reliability:
        return False
    return not _has_stray_rows(varies_within(analysis.table, roles.treatment, str(roles.cluster)))


def _has_stray_rows(varies: pd.Series) -> bool:
    return bool(0 < varies.sum() < min(MIN_MIXED_CLUSTERS, MIN_MIXED_SHARE * len(varies)))


def _refuse_stray_rows(treatment: str, cluster: str, table: Table) -> None:
    """A few crossovers in a trial of whole clusters would else carry the whole estimate, and change what it means."""
    varies = varies_within(table, treatment, cluster)
    if _has_stray_rows(varies):
        raise DataError(
            f"{treatment!r} is the same throughout {(~varies).sum():,} clusters of {cluster!r}, and varies only "
            f"within {listing(map(table[cluster].label, varies.index[varies]))}. If whole clusters were "
            "assigned, make the assigned arm the treatment, or correct those rows. If not, write the formulas: "
            f"with {spell(mean_call(treatment))} they compare within those clusters alone"
        )


def check_means(formula: Formula, name: str, roles: Roles, stated: Stated, table: Table) -> None:
    for call in formula.means:
        if len(roles.groupings) > 1 and not stated.cluster:
            raise FormulaError(
                f"with several grouping columns, say with cluster= in which one {spell(call)} is taken"
            )
        if not is_plain_mean(call):
            if not set(columns_of(call)) <= set(roles.covariates):
                raise FormulaError(
                    f"first() takes a covariate, so the formula for {name!r} cannot have {spell(call)}"
                )
            continue
        column = columns_of(call)[0]
        if roles.cluster and is_cluster_level(table, column, roles.cluster):
            raise FormulaError(
                f"{column!r} is the same throughout each {roles.cluster}, so in the formula for {name!r} "
                f"write it in place of {spell(call)}"
            )
