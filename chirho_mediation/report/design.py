"""Sentences about how the rows were gathered: clusters, surveys and imputations."""

from itertools import combinations, product

import numpy as np

from chirho_mediation.defaults.equations.cluster_means import treats_whole_clusters
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.study.clusters import cluster_means, is_nested, varies_within


def rows_phrase(fit: Fit) -> str:
    """What follows the number of rows, each part after a comma."""
    roles, sampling = fit.roles, fit.sampling
    groupings = dict(sampling.groupings) or (
        {roles.cluster: sampling.clusters} if roles.cluster and sampling.clusters is not None else {}
    )
    said = [
        f"in {' and '.join(f'{index.max() + 1:,} clusters of {name}' for name, index in groupings.items())}"
    ] * bool(groupings)
    for outer, inner in combinations(sorted(groupings, key=lambda name: groupings[name].max()), 2):
        said.append(
            f"{inner} {'nested in' if is_nested(groupings[inner], groupings[outer]) else 'crossed with'} {outer}"
        )
    if sampling.strata is not None:
        said.append(
            f"in {len(np.unique(sampling.strata)):,} strata ({sampling.design_freedom:,} design degrees of freedom)"
        )
    said += [f"in each of {fit.imputations:,} imputations"] * bool(fit.study.imputation)
    return "".join(f", {part}" for part in said)


def comparison_sentence(fit: Fit, phrases: Phrases) -> str:
    """Say whether the effects come from within the clusters or from between them."""
    roles, means = fit.roles, list(dict.fromkeys(fit.model.moving_means.values()))
    if not (fit.model.cluster_effects or means):
        return ""
    treatment, cluster = phrases.name(roles.treatment), phrases.name(str(roles.cluster))
    if not treats_whole_clusters(roles, fit.table):
        how = (
            "mix comparisons within clusters with those between them"
            if roles.cluster in _exposed(fit)
            else "come from comparisons within clusters"
        )
        varies, count = (
            varies_within(fit.table, roles.treatment, str(roles.cluster)).sum(),
            fit.sampling.cluster_count,
        )
        where = f"each {cluster}" if varies == count else f"{varies:,} of the {count:,} clusters of {cluster}"
        return f"Since {treatment} varies within {where}, the estimates {how}."
    said = (
        f"Since {treatment} is the same throughout each {cluster}, the estimates come from comparisons "
        "between clusters."
    )
    if shown := [name for name in means if name in roles.mediators]:
        said += f" The cluster's mean of {phrases.names(shown)} moves too, and its path is told apart from one's own."
    return said


def cluster_assumptions(fit: Fit, phrases: Phrases) -> list[str]:
    roles, name, means = fit.roles, phrases.name, list(dict.fromkeys(fit.model.moving_means.values()))
    if not roles.cluster:
        return []
    if not fit.model.cluster_effects:
        held = listing(
            each for each in fit.table.columns if each.startswith("mean(") and each not in fit.study.gaps
        )
        return [
            f"No hidden trait of any {name(roles.cluster)} confounds these"
            + (f", beyond what {held} stand for." if held else ": the clusters only widen the intervals.")
        ]
    groupings = phrases.names(
        dict.fromkeys(node.equation.grouping for node in fit.model.cluster_effects.values())
    )
    said = [
        f"The effects of {groupings} are normal, {fit.stated.cluster_effects} between equations, and "
        "unrelated to a cluster's size."
    ]
    exposed = _exposed(fit)
    if means:
        exposed[roles.cluster] = [
            *exposed.get(roles.cluster, ()),
            *(f"the mean of {name(each)}" for each in means),
        ]
    for grouping, names in exposed.items():
        if causes := [
            name(each)
            for each in names
            if not (each == roles.treatment and phrases.answer.question.disparity)
        ]:
            said.append(
                f"No hidden trait of any {name(grouping)} confounds the effect of {' or '.join(causes)}."
            )
    if roles.cluster not in exposed:
        said.append(
            f"Hidden traits of each {name(roles.cluster)} are allowed for, since the comparisons are within clusters."
        )
    return said


def _exposed(fit: Fit) -> dict[str, list[str]]:
    """By grouping, list the causes that are compared between clusters with no mean or correlation as a shield."""
    roles, found = fit.roles, dict[str, list[str]]()
    equations = {name: node.equation for name, node in fit.model.regressions.items()}
    for (grouping, index), name in product(
        fit.sampling.groupings.items(), (roles.treatment, *roles.modelled)
    ):
        x = fit.table[name].values
        means, mean = cluster_means(x, index), (f"mean({name})", f"mean({name}[")
        is_balanced, is_constant = (np.nanstd(part) <= 1e-9 * np.nanstd(x) for part in (means, x - means))
        own = (
            {each.node for each in equations[name].varying if each.grouping == grouping}
            if name in equations
            else set()
        )
        holds_cluster = is_nested(fit.sampling.clusters_of(np.arange(len(x))), index)
        for equation in (equation for equation in equations.values() if name in equation.parents):
            has_mean = holds_cluster and any(parent.startswith(mean) for parent in equation.parents)
            if is_constant or not (is_balanced or has_mean or own.intersection(equation.cluster_nodes)):
                found[grouping] = list(dict.fromkeys([*found.get(grouping, ()), name]))
    return found
