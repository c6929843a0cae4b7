"""From a planned equation and the data to its nodes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.errors import DataError, listing
from chirho_mediation.model.cluster_effects import ClusterEffects, ClusterEquation, cluster_priors
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.default_priors import (
    coefficient_prior,
    family_priors,
    hazard_priors,
    outlier_weights,
)
from chirho_mediation.model.design import build_design
from chirho_mediation.model.equation import site_prefix
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.factors import build_factor
from chirho_mediation.model.families import FlexibleHazard
from chirho_mediation.model.families.family import DefaultPrior
from chirho_mediation.model.formula_equation import FormulaEquation, VaryingTerms
from chirho_mediation.model.least_squares import (
    RANK_TOLERANCE,
    LeastSquares,
    pooled_least_squares,
    r_factor,
    r_factors,
    regression_columns,
)
from chirho_mediation.model.node import Node
from chirho_mediation.model.optional import optional_terms
from chirho_mediation.model.point_masses import outside
from chirho_mediation.model.prior import Prior, scaled_priors
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.shrinkage import shrunk_prior
from chirho_mediation.model.stated_priors import with_stated
from chirho_mediation.tables.column import Column, Table

MAX_PARAMETERS = 2_000
USUAL_CLUSTER_SIZE = 20
EXACT = 1e-5  # residual sd over the response's sd: below this, only rounding is left


def build_equation(plan: EquationPlan, treatment: str, table: Table) -> FormulaEquation:
    table = outside(plan.point_masses, plan.column, table)
    formula = plan.formula
    column = table[plan.column]
    optional = optional_terms(plan.optional, formula, plan.column, table.resolve)
    if plan.point_masses and len(table[treatment].distinct) == 1:
        formula = formula.without(treatment)  # one arm is left, so there is nothing to compare
    if len(column.distinct) < 2:
        raise DataError(
            f"{column.name!r} has {column.describe_values()} only, in the rows used; "
            "a mediator or an outcome must vary"
        )
    _check_support(plan, table)
    offset = None
    if formula.offset:
        offset = build_factor(("+", formula.offset, ("number", 0.0)), table).expression
    design = build_design(formula.terms, table, column.name)
    equation = FormulaEquation(
        name=column.name,
        prefix=site_prefix(column.name, table.columns),
        treatment=treatment,
        formula=formula.text,
        family_name=plan.family.name,
        link=plan.link or plan.family.links[0],
        design=design,
        optional=tuple(term for term in optional if term.positions(design)),
        support=tuple(column.distinct.tolist()) if plan.family.traits.has_levels else (),
        offset=offset,
        varying=tuple(
            VaryingTerms(part.grouping, build_design(part.terms, table, column.name))
            for part in formula.varying
        ),
        zero=build_design(plan.zero_terms, table, column.name) if plan.family.traits.zero_part else None,
        zero_formula=plan.zero.text if plan.zero else "",
        trials=plan.trials or plan.fixed_trials,
        origin=plan.origin,
        bands=plan.bands,
        arms=tuple(table[treatment].distinct.tolist()) if plan.variance_by_arm else (),
        event=plan.event,
        per_cluster=plan.per_cluster,
        for_gaps=plan.for_gaps,
        observed_noise=plan.observed_noise,
        point_masses=plan.point_masses,
    )
    times = plan.times
    if times:
        equation = replace(
            equation, causes=times.causes, entry=times.roles.entry, risks_from=times.risks_from
        )
    if times and plan.family is FlexibleHazard:
        varying = times.time_varying if times.baseline.periods.any() else None
        if times.time_varying and not varying:
            raise DataError(
                f"the events in {column.name!r} all come at one time, so no term can vary with time"
            )
        in_time = build_design(dict.fromkeys([(), *varying.terms]), table, column.name) if varying else None
        equation = replace(
            equation,
            baseline=times.baseline,
            arms=times.arms,
            time_varying=in_time,
            time_varying_formula=varying.text if varying else "",
        )
    effects = equation.predictors * sum(part.design.width for part in equation.varying)
    size = equation.predictors * equation.design.width + len(equation.support) + effects * (effects + 1) // 2
    if size > MAX_PARAMETERS:
        raise DataError(
            f"the equation for {column.name!r} has {size:,} parameters, past the limit of "
            f"{MAX_PARAMETERS:,}; group its levels or drop terms"
        )
    return equation


def _check_support(plan: EquationPlan, table: Table) -> None:
    family = plan.family
    name = plan.column
    column = table[plan.column]
    takes = f"the {family.name} family takes {family.accepts}"
    if plan.origin:
        takes += f" once {plan.origin:g} is taken off"
    if column.kind == "text" and not family.traits.has_levels:
        raise DataError(f"{takes}, but {name!r} has {column.describe_values()}; choose a family with levels")
    rows = np.flatnonzero(~column.gaps)
    y = column.values[rows]
    fits = family.supports(
        np.searchsorted(column.distinct, y) if family.traits.has_levels else y - plan.origin
    )
    if not fits.all():
        row = rows[np.argmin(fits)]
        raise DataError(
            f"{takes}, but {name!r} is {column.label(column.values[row])} on {table.place(row)}; "
            "correct the value or choose another family"
        )
    if family.traits.zero_part and len(np.unique(y[y > 0])) < 2:
        raise DataError(
            f"the {family.name} family needs values above 0 that vary, and {name!r} has none; use bernoulli"
        )
    if plan.trials:
        _check_trials(column, table[plan.trials], table)
    if plan.fixed_trials and y.max() > plan.fixed_trials:
        raise DataError(
            f"{name!r} is {y.max():g} on {table.place(rows[y.argmax()])}, which is more than its "
            f"{plan.fixed_trials:,} trials; correct the value or the trials"
        )


def _check_trials(successes: Column, trials: Column, table: Table) -> None:
    wrong = (
        (trials.values % 1 != 0) | (trials.values < np.nan_to_num(successes.values)) | (trials.kind == "text")
    )
    if wrong.any():
        raise DataError(
            f"the trials must be whole numbers, and no fewer than {successes.name!r}, but {trials.name!r} is "
            f"{trials.label(trials.values[wrong][0])} on {table.place(int(wrong.argmax()))}"
        )


def build_nodes(
    plans: Sequence[EquationPlan],
    equations: Sequence[FormulaEquation],
    latents: Sequence[ClusterEquation],
    table: Table,
    data: Dataset,
) -> list[Node]:
    """Return the nodes in causal order, each one of cluster effects just before the first that reads it."""
    typical: dict[str, list[float]] = {latent.name: [] for latent in latents}
    nodes: list[Node] = []
    for plan, equation in zip(plans, equations, strict=True):
        nodes.append(build_node(equation, plan, table, data))
        for terms in equation.varying:
            # A typical sd of a cluster effect is 0.3 sds of the response, or 0.4 logits.
            sd = _default_prior(equation, table, data).spread * (0.06 if equation.traits.normal else 0.16)
            # The rows of a small cluster, such as one person's, are more alike (Smith, 1938).
            size = data.rows / (data.sampling.groupings[terms.grouping].max() + 1)
            sd *= max(USUAL_CLUSTER_SIZE / size, 1) ** 0.25
            typical[terms.node] += [sd] * equation.predictors * terms.design.width
    priors = (
        scaled_priors(cluster_priors(e, np.array(typical[e.name])), plans[0].prior_scale) for e in latents
    )
    effects = {node.equation.name: node for node in map(ClusterEffects, latents, priors)}
    in_order: list[Node] = []
    for node in nodes:
        in_order += [effects[name] for name in node.equation.cluster_nodes]
        in_order.append(node)
    return list(dict.fromkeys(in_order))


def build_node(equation: FormulaEquation, plan: EquationPlan, table: Table, data: Dataset) -> Regression:
    """Give an equation its priors."""
    patterns, values = data.complete(equation)
    if not len(patterns):
        raise DataError(
            f"no row has all of {listing(equation.columns)}, so nothing shows how they relate; leave out "
            "those with most gaps"
        )
    linear = pooled_least_squares(r_factors(equation, data))
    if not equation.trials:
        _refuse_exact(equation, linear, len(patterns.members))

    default = _default_prior(equation, table, data)
    bulk = linear  # the fit that sets the prior's scale, in which far rows are weighed down
    weights = None if equation.traits.normal else outlier_weights(equation.design, values)
    if weights is not None:
        weights = weights * weights.new_tensor(patterns.counts)
        factor = r_factor(regression_columns(equation, values), weights).cpu().numpy()
        bulk = linear._replace(r_factor=factor[..., :-2, :-2] / np.sqrt(patterns.counts.sum()))
    priors = {
        equation.site("coefficients"): coefficient_prior(equation, bulk.r_factor, linear.constant, default)
    }
    if equation.zero:
        priors[equation.site("zero")] = _zero_prior(equation, default, data)
    if equation.baseline:
        priors |= hazard_priors(equation, equation.baseline)
    if plan.shrunk and data.sampling.weights is None:
        site = equation.site("coefficients")
        priors[site] = shrunk_prior(priors[site], equation, plan.shrunk, data)
    priors = scaled_priors(priors | family_priors(equation, default), plan.prior_scale)
    priors = with_stated(priors, plan.priors, equation, table)
    if equation.traits.normal:
        log_sd = np.log(linear.residual_sd)[..., None].repeat(len(equation.arms) or 1, -1)
        for site, start in (
            (equation.site("coefficients"), linear.coefficients),
            (equation.site("sd"), log_sd),
        ):
            priors[site] = replace(priors[site], initial=(start, priors[site].scale))
    return Regression(equation, priors)


def _zero_prior(equation: FormulaEquation, default: DefaultPrior, data: Dataset) -> Prior:
    assert equation.zero is not None
    patterns, values = data.complete(equation)
    x = equation.zero.matrix(values)
    linear = pooled_least_squares(r_factor([x, x.new_ones(len(x), 2)], x.new_tensor(patterns.counts))[None])
    as_logit = replace(equation, design=equation.zero)
    return coefficient_prior(
        as_logit, linear.r_factor, linear.constant, DefaultPrior(*default.others["zero"])
    )


def _default_prior(equation: FormulaEquation, table: Table, data: Dataset) -> DefaultPrior:
    table = outside(equation.point_masses, equation.name, table)
    seen = table.observed(equation.responses)
    y = equation.position(torch.from_numpy(table[equation.name].values[seen])).numpy()
    if equation.event:  # the time at risk for each event
        y = y / np.isin(table[equation.event].values[seen], equation.causes).mean()
    if isinstance(equation.trials, str):
        y = y / table[equation.trials].values[seen].mean()
    elif equation.trials:
        y = y / equation.trials
    default = equation.family.default_prior(y, equation.link)
    if equation.baseline:
        default = default._replace(centre=np.zeros(equation.predictors))
    if not equation.offset:
        return default
    offset = equation.offset_of(data.complete(equation)[1])
    typical = offset.exp().mean().log() if equation.link == "log" else offset.mean()
    return default._replace(centre=default.centre - typical.item())


def _refuse_exact(equation: FormulaEquation, linear: LeastSquares, rows: int) -> None:
    rounding = EXACT * linear.response_sd + 1e-13 * np.abs(linear.coefficients).max(-1)
    exact = np.argwhere(linear.residual_sd <= rounding)
    if not len(exact):
        return
    name = equation.name
    design = equation.design
    factor, coefficients, sd = (
        x[tuple(exact[0])] for x in (linear.r_factor, linear.coefficients, linear.response_sd)
    )
    if rows <= np.linalg.matrix_rank(factor, rtol=RANK_TOLERANCE):
        raise DataError(
            f"the equation for {name!r} has {design.width} coefficients and only {rows} rows that are "
            "complete; use fewer terms or more rows"
        )
    used = [
        product
        for product, c in zip(design.products, coefficients, strict=True)
        if abs(c) > 1e-3 * sd + 1e-12
    ]
    names = dict.fromkeys(
        column for product in used for f, _, _ in product for column in design.factors[f].columns
    )
    if not names:
        raise DataError(f"{name!r} does not vary in the rows where its predictors were observed")
    raise DataError(
        f"{name!r} is an exact function of {listing(names)}, so it has no variation of its own to "
        "explain. Leave out any column that was computed from it, or that it was computed from"
    )
