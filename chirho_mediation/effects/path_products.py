"""Every path from the treatment to the outcome, as a product of coefficients, where the equations are linear.

An arrow from the treatment is its effect with the other parents as under control. Any other is a slope under treatment.
So the paths add up to the total effect even where the treatment changes what a mediator does.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import islice, pairwise
from operator import mul

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.probable_terms import without_improbable
from chirho_mediation.effects.query import Outline, People, Query
from chirho_mediation.effects.standardize import sd_of, unit_in
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.chunks import slices
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.numerics.rubin import interval
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.labels import Labels

MAX_PATHS = 256  # their number can double with each mediator
MAX_AVERAGED_ROWS = 5000  # a larger table is sampled, since each row is evaluated under every draw
Arrow = tuple[str, str]


def path_table(fit: Fit, answer: Answer) -> pd.DataFrame:
    fit = without_improbable(fit, lambda design: not design.is_linear_in(set(fit.roles.modelled)))
    paths = _paths(fit)
    question = answer.question
    query = Query(Outline.of(fit), question)
    labels = Labels(fit.table, question)
    rows = []
    sds = {name: sd_of(fit, name) if question.standardize else 1.0 for name in fit.roles.modelled}
    for arms in query.contrasts:
        unit = unit_in(fit, question, arms)
        scales = sds | {fit.roles.treatment: unit * sds[fit.roles.outcome]}
        for people in filter(None, [query.everyone, *query.people]):
            with isolated():
                slopes, products = _averages(fit, arms, people, paths, question.average_over == "population")
            group = query.group_tag(people)
            for path, draws in zip(paths, products * unit, strict=True):
                coefficients = tuple(slopes[a, b] * scales[a] / scales[b] for a, b in pairwise(path))
                lower, upper = interval(draws, question.level, fit.pooled_imputations)
                figures = (draws.mean(), draws.std(ddof=1), lower, upper)
                arrows = " -> ".join(map(labels, path))
                rows.append((query.dose_tag(arms), group, arrows, coefficients, *figures))
    table = pd.DataFrame(
        rows, columns=["treated", "group", "path", "coefficients", "mean", "sd", "lower", "upper"]
    )
    return table.drop(columns=[name for name in ("treated", "group") if not table[name].any()])


def _paths(fit: Fit) -> list[list[str]]:
    roles = fit.roles
    model = fit.model
    if model.moving_means:
        raise OptionError("a table of paths cannot go with a cluster mean that moves")
    for name, node in model.regressions.items():
        # An arrow from the treatment is a difference of means, under any link.
        has_slopes = name == roles.outcome or not set(node.equation.parents).isdisjoint(roles.modelled)
        if has_slopes and not node.equation.is_linear_in(set(roles.modelled)):
            may_be_curved = node.equation.link == "identity" and fit.stated.flexible
            fix = "; flexible=False keeps straight lines" if may_be_curved else ""
            raise OptionError(f"a table of paths needs linear equations, and that of {name!r} is not{fix}")
        if any(set(terms.design.columns) & set(roles.modelled) for terms in node.equation.varying):
            raise OptionError(f"a table of paths needs fixed slopes, and those of {name!r} vary by cluster")
    graph = nx.DiGraph()
    graph.add_nodes_from((roles.treatment, *roles.modelled))
    for name, equation in model.equations.items():
        graph.add_edges_from((parent, name) for parent in equation.parents if parent in graph)
    paths = list(islice(nx.all_simple_paths(graph, roles.treatment, roles.outcome), MAX_PATHS + 1))
    if len(paths) > MAX_PATHS:
        raise OptionError(
            f"these equations have over {MAX_PATHS} paths; ordered=True sums them by their first mediator"
        )
    return sorted(paths, key=len)


def _averages(
    fit: Fit, arms: Arms, people: People, paths: list[list[str]], uncertain: bool
) -> tuple[dict[Arrow, float], np.ndarray]:
    """Return each arrow's mean coefficient, and draws of each path's product, [paths, draws], over the rows."""
    in_group = np.ones(len(fit.table), dtype=bool)
    for name, values in fit.values(people.among, np.arange(len(fit.table))).items():
        in_group &= values.cpu().numpy() == people.among[name]
    rows = sampled_rows(in_group, MAX_AVERAGED_ROWS)
    weights = fit.sampling.weights_of(rows)
    shares = weights / weights.sum()
    slopes: dict[Arrow, float] = {}
    products = np.zeros((len(paths), len(fit.posterior)))
    by_row = np.zeros((len(fit.table), len(paths)))  # each row's contribution to the posterior mean
    for chunk in slices(len(rows), 2**18 // len(fit.posterior)):
        row_slopes = dict(_slopes(fit, arms, people, rows[chunk]))
        share = next(iter(row_slopes.values())).new_tensor(shares[chunk])
        for arrow, slope in row_slopes.items():
            slopes[arrow] = slopes.get(arrow, 0.0) + (slope * share).sum(-1).mean().item()
        for number, path in enumerate(paths):
            contributions = reduce(mul, (row_slopes[arrow] for arrow in pairwise(path))) * share
            products[number] += contributions.sum(-1).cpu().numpy()
            by_row[rows[chunk], number] = contributions.mean(0).cpu().numpy()
    if uncertain:  # add the sampling error of the rows, by bootstrapping their centred contributions
        by_row[rows] -= shares[:, None] * by_row.sum(0)
        bootstrap = Bootstrap(fit.sampling, len(fit.table), fit.settings.seed)
        products += bootstrap.errors(torch.from_numpy(bootstrap.totals(by_row)), len(fit.posterior)).numpy().T
    return slopes, products


def _slopes(fit: Fit, arms: Arms, people: People, rows: np.ndarray) -> Iterator[tuple[Arrow, Tensor]]:
    """Yield each arrow with its coefficient in each row, [draws, rows]."""
    treatment = fit.roles.treatment
    parameters = {site: x[:, None] for site, x in fit.draws.items()}
    values = fit.values((treatment, *fit.given), rows)
    values |= {name: values[name].new_full((len(rows),), x) for name, x in people.at.items()}
    values[treatment], treated = arms.of_rows(values[treatment])
    for name, equation in fit.model.equations.items():
        under_control = fit.conditional(name, parameters, rows, values).mean
        under_treatment = fit.conditional(name, parameters, rows, values | {treatment: treated}).mean
        yield (treatment, name), under_treatment - under_control
        for parent in set(equation.parents) & fit.model.equations.keys():
            step = values | {treatment: treated, parent: values[parent] + 1}
            yield (parent, name), fit.conditional(name, parameters, rows, step).mean - under_treatment
        values[name] = under_control
