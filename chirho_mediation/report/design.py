"""Sentences about how the rows were gathered: clusters, surveys and imputations."""

from collections.abc import Mapping
from itertools import combinations, product

import numpy as np

from chirho_mediation.defaults.equations.cluster_means import treats_whole_clusters
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.study.clusters import SIZE, cluster_means, is_nested, varies_within

NEGLIGIBLE_SD_SHARE = 1e-9  # of a column's sd. Variation below it is rounding error


def rows_phrase(fit: Fit) -> str:
    """What follows the number of rows, each part after a comma."""
    sampling = fit.sampling
    groupings = _groupings(fit)
    parts = []
    if groupings:
        counts = (f"{index.max() + 1:,} clusters of {name}" for name, index in groupings.items())
        parts.append(f"in {' and '.join(counts)}")
    coarsest_first = sorted(groupings, key=lambda name: groupings[name].max())
    for outer, inner in combinations(coarsest_first, 2):
        relation = "nested in" if is_nested(groupings[inner], groupings[outer]) else "crossed with"
        parts.append(f"{inner} {relation} {outer}")
    if sampling.strata is not None:
        strata_count = len(np.unique(sampling.strata))
        parts.append(f"in {strata_count:,} strata ({sampling.design_freedom:,} design degrees of freedom)")
    if fit.study.imputation:
        parts.append(f"in each of {fit.imputations:,} imputations")
    return "".join(f", {part}" for part in parts)


def _groupings(fit: Fit) -> Mapping[str, np.ndarray]:
    """Those that have cluster effects or, in a weighted study, the sampling units."""
    sampling = fit.sampling
    if not sampling.groupings and fit.roles.cluster and sampling.clusters is not None:
        return {fit.roles.cluster: sampling.clusters}
    return sampling.groupings


def comparison_sentence(fit: Fit, phrases: Phrases) -> str:
    """Say whether the effects come from within the clusters or from between them."""
    has_equations_in_clusters = fit.roles.cluster and fit.model.regressions and not fit.roles.pooled
    if not (fit.model.cluster_effects or fit.model.moving_means or has_equations_in_clusters):
        return ""
    if treats_whole_clusters(fit.roles, fit.table):
        comparison = _between_clusters_sentence(fit, phrases)
    else:
        comparison = _within_clusters_sentence(fit, phrases)
    if np.ptp(np.bincount(fit.sampling.clusters_of(np.arange(len(fit.table))))) == 0:
        return comparison
    if fit.roles.weights:
        return f"{comparison} They are averages over the rows, so a cluster counts by the sum of its weights."
    return f"{comparison} They are averages over the rows, so a larger cluster counts for more."


def _within_clusters_sentence(fit: Fit, phrases: Phrases) -> str:
    roles = fit.roles
    cluster = phrases.name(str(roles.cluster))
    varying_count = varies_within(fit.table, roles.treatment, str(roles.cluster)).sum()
    count = fit.sampling.cluster_count
    where = f"each {cluster}"
    if varying_count != count:
        where = f"{varying_count:,} of the {count:,} clusters of {cluster}"
    source = "come from comparisons within clusters"
    if roles.cluster in _compared_between_clusters(fit):
        source = "mix comparisons within clusters with those between them"
        if any(name.startswith("first(") for name in fit.model.given) and fit.study.lags:
            source += f", because last wave's values ({phrases.names(fit.study.lags)}) rule out cluster means"
    return f"Since {phrases.name(roles.treatment)} varies within {where}, the estimates {source}."


def _between_clusters_sentence(fit: Fit, phrases: Phrases) -> str:
    roles = fit.roles
    text = (
        f"Since {phrases.name(roles.treatment)} is the same throughout each {phrases.name(str(roles.cluster))}, "
        "the estimates come from comparisons between clusters."
    )
    mediators = [name for name in _with_moving_means(fit) if name in roles.mediators]
    if mediators:
        text += (
            f" The cluster's mean of {phrases.names(mediators)} moves too, and its path is told apart "
            "from one's own."
        )
    return text


def _with_moving_means(fit: Fit) -> list[str]:
    """The variables whose cluster means the treatment moves."""
    return list(dict.fromkeys(fit.model.moving_means.values()))


def cluster_assumptions(fit: Fit, phrases: Phrases) -> list[str]:
    roles = fit.roles
    if not roles.cluster:
        return []
    cluster = phrases.name(roles.cluster)
    if not fit.model.cluster_effects:
        # `gaps` has an entry for every column of the user's, so a column without one was made here.
        means = [
            name for name in fit.table.columns if name.startswith("mean(") and name not in fit.study.gaps
        ]
        opening = f"No hidden trait of any {cluster} confounds these"
        if means:
            return [f"{opening}, beyond what {listing(means)} stand for."]
        return [f"{opening}: the clusters only widen the intervals."]

    groupings = dict.fromkeys(node.equation.grouping for node in fit.model.cluster_effects.values())
    beyond_size = f" beyond the terms in {SIZE}" if SIZE in fit.model.given else ""
    assumed = [
        f"The effects of {phrases.names(groupings)} are normal, {fit.stated.cluster_effects} between equations, and "
        f"unrelated to a cluster's size{beyond_size}."
    ]
    by_grouping = _compared_between_clusters(fit)
    for name in _with_moving_means(fit):
        by_grouping.setdefault(roles.cluster, []).append(f"the mean of {phrases.name(name)}")
    for grouping, causes in by_grouping.items():
        # A disparity makes no causal claim about the groups.
        if phrases.answer.question.disparity:
            causes = [name for name in causes if name != roles.treatment]
        if causes:
            any_cause = " or ".join(map(phrases.name, causes))
            assumed.append(
                f"No hidden trait of any {phrases.name(grouping)} confounds the effect of {any_cause}."
            )
    if roles.cluster not in by_grouping:
        assumed.append(
            f"Hidden traits of each {cluster} are allowed for, since the comparisons are within clusters."
        )
    return assumed


def _compared_between_clusters(fit: Fit) -> dict[str, list[str]]:
    """By grouping, list the causes whose effects a hidden trait of the clusters could confound."""
    causes = dict.fromkeys((fit.roles.treatment, *fit.roles.modelled))
    by_grouping: dict[str, list[str]] = {}
    for grouping, cause in product(_groupings(fit), causes):
        if _is_compared_between(fit, cause, grouping):
            by_grouping.setdefault(grouping, []).append(cause)
    return by_grouping


def _is_compared_between(fit: Fit, cause: str, grouping: str) -> bool:
    """Whether some equation learns a cause's slope from differences between the clusters.

    It does not if the cause has the same mean in every cluster, if the equation adjusts for the cluster's mean of the
    cause, or if its cluster effects are correlated with those of the cause.
    """
    equations = {name: node.equation for name, node in fit.model.regressions.items()}
    index = _groupings(fit)[grouping]
    values = fit.table[cause].values
    means = cluster_means(values, index)
    negligible_sd = NEGLIGIBLE_SD_SHARE * np.nanstd(values)
    is_balanced = np.nanstd(means) <= negligible_sd
    is_constant_within = np.nanstd(values - means) <= negligible_sd
    effects_of_cause = set()
    if cause in equations:
        effects_of_cause = {terms.node for terms in equations[cause].varying if terms.grouping == grouping}
    # Means are taken over the study's clusters, so they adjust only for a grouping that holds those whole.
    holds_clusters = is_nested(fit.sampling.clusters_of(np.arange(len(values))), index)
    mean_prefixes = (f"mean({cause})", f"mean({cause}[")
    for equation in equations.values():
        if cause not in equation.parents:
            continue
        has_mean = holds_clusters and any(parent.startswith(mean_prefixes) for parent in equation.parents)
        is_correlated = not effects_of_cause.isdisjoint(equation.cluster_nodes)
        if is_constant_within or not (is_balanced or has_mean or is_correlated):
            return True
    return False
