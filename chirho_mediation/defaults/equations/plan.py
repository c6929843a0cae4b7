"""The equations that the options ask for, with every default filled in, in causal order."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from chirho_mediation.defaults.equations.cluster_means import check_means, default_means
from chirho_mediation.defaults.equations.conflicts import (
    check_against_graph,
    check_exposure,
    check_interaction,
    check_offset,
    check_parts,
)
from chirho_mediation.defaults.equations.default_formula import default_formula
from chirho_mediation.errors import OptionError, listing
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Bernoulli, Categorical, FlexibleHazard, Gaussian
from chirho_mediation.model.families.family import Family, family_for
from chirho_mediation.model.point_masses import PointMass, find_point_masses, outside
from chirho_mediation.model.times import plan_times
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import is_cluster_level
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.equation_options import EquationOptions, formulas_of
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import COMPARISONS, Formula, columns_of, quote
from chirho_mediation.study.formula.tokens import substitute
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MIN_ARM_ROWS = 10


def plan_equations(analysis: Analysis) -> tuple[EquationPlan, ...]:
    """Return the equations as they are before the data add any terms."""
    stated = analysis.stated
    roles = analysis.roles
    _refuse_strays("equations", stated.equations.keys() - set(roles.items), roles)
    _refuse_strays("priors", stated.priors, roles)
    formulas = formulas_of(stated.equations, analysis.table.resolve)
    if stated.interaction is not None and roles.outcome in formulas:
        check_interaction(formulas[roles.outcome], roles, stated.interaction)
    plans = {name: _plan(name, formulas.get(name), analysis) for name in roles.modelled}
    return tuple(plans[name] for name in _causal_order(plans, roles))


def _plan(name: str, written: Formula | None, analysis: Analysis) -> EquationPlan:
    stated = analysis.stated
    roles = analysis.roles
    table = analysis.table
    wanted = stated.equations.get(name, EquationOptions())
    family = _family(name, wanted, analysis)
    exposure = wanted.exposure and table.resolve(wanted.exposure)
    trials = wanted.trials_column and table.resolve(wanted.trials_column)
    check_parts(name, family, wanted, roles, trials)

    has_cluster_effects = roles.cluster and not analysis.study.is_weighted
    per_cluster = bool(has_cluster_effects and is_cluster_level(table, name, str(roles.cluster)))
    if written:
        check_exposure(name, exposure, written)
        text = written.text
    else:
        means = default_means(name, family, per_cluster, analysis)
        text = default_formula(name, exposure or trials, per_cluster, means, analysis)
    formula = _completed(text, name, exposure, per_cluster, analysis)
    zero = _zero_part(name, wanted, analysis)

    if name in roles.predictors:
        check_against_graph(name, (*formula.columns, *(zero.columns if zero else ())), roles, trials)
    check_means(formula, name, roles, stated, table)
    check_offset(name, family, wanted, formula)
    times = plan_times(name, family, wanted, formula, _arms(formula, table[roles.treatment]), roles, table)

    # A family of levels or counts can come as near to a constant as the data ask. A continuous one cannot.
    can_be_constant = family.traits.continuous and name != roles.outcome
    masses: tuple[PointMass, ...] = ()
    if can_be_constant and not (per_cluster or name in roles.latent):
        masses = find_point_masses(table[name], table[roles.treatment], MAX_ARMS)
    plan = EquationPlan(
        column=name,
        formula=formula,
        family=family,
        optional={_by_level(part, name, analysis): chance for part, chance in wanted.optional.items()},
        link=wanted.link,
        event=wanted.event and roles.event,
        per_cluster=per_cluster,
        point_masses=masses,
        zero=zero,
        trials=trials,
        fixed_trials=wanted.trials if isinstance(wanted.trials, int) else None,
        times=times,
        origin=wanted.origin or 0.0,
    )
    plan = _with_noise(plan, wanted, roles, outside(masses, name, table), stated.flexible)
    if name == roles.outcome and family is Gaussian and not wanted.variance and _is_paired(analysis):
        plan = replace(plan, variance_by_arm=False)
    return with_stated_choices(plan, analysis)


def with_stated_choices(plan: EquationPlan, analysis: Analysis) -> EquationPlan:
    """Give a plan its priors, and say what the data may change of it."""
    stated = analysis.stated
    roles = analysis.roles
    wanted = stated.equations.get(plan.column, EquationOptions())
    is_open = stated.flexible and plan.column not in stated.priors
    is_measured = plan.column not in roles.latent
    is_shrunk = plan.family is Bernoulli and analysis.settings.intervals == "robust"
    return replace(
        plan,
        priors=stated.priors.get(plan.column, {}),
        prior_scale=stated.prior_scale,
        flexible=is_open and wanted.formula is None,
        default_family=is_open and wanted == EquationOptions() and is_measured and not roles.instrument,
        shrunk=roles.covariates if is_shrunk else (),
    )


def _family(name: str, wanted: EquationOptions, analysis: Analysis) -> type[Family]:
    is_latent = name in analysis.roles.latent
    usual: type[Family]
    if wanted.event or wanted.entry:
        usual = FlexibleHazard
    elif is_latent:
        usual = Gaussian
    elif name in analysis.demands.treatments_by_level:
        usual = Categorical
    else:
        usual = default_family(analysis.table[name])
    family = family_for(name, wanted.family or usual.name, wanted.link)
    if is_latent and (family is not Gaussian or wanted.noise == "observed"):
        raise OptionError(
            f"{name!r} is latent, so it is gaussian with normal noise; its items can have other families"
        )
    return family


def _completed(text: str, name: str, exposure: str | None, per_cluster: bool, analysis: Analysis) -> Formula:
    """Add the offset for an exposure, and the intercepts that `cluster` gives to every equation."""
    table = analysis.table
    cluster = analysis.roles.cluster
    text = _by_level(text, name, analysis)
    if exposure:
        text += f" + offset(log({quote(exposure)}))"
    formula = parse_formula(text, name, table.resolve)
    has_intercepts = any(varying.grouping == cluster for varying in formula.varying)
    if per_cluster and has_intercepts:
        raise OptionError(
            f"{name!r} is the same throughout each {cluster}, so its equation can have no cluster effects; "
            "leave those out of its formula"
        )
    named_cluster = analysis.stated.cluster
    if not named_cluster or per_cluster or has_intercepts or analysis.study.is_weighted:
        return formula
    return parse_formula(f"{text} + (1 | {quote(named_cluster)})", name, table.resolve)


def _zero_part(name: str, wanted: EquationOptions, analysis: Analysis) -> Formula | None:
    if not wanted.zero:
        return None
    zero = parse_formula(_by_level(wanted.zero, name, analysis), name, analysis.table.resolve)
    if zero.offset or zero.varying or zero.means:
        raise OptionError(f"the zero part of {name!r} takes no offset, cluster means or cluster effects")
    return zero


def _by_level(text: str, name: str, analysis: Analysis) -> str:
    resolve = analysis.table.resolve
    for treatment in analysis.demands.treatments_by_level:
        if not _computes_with(parse_formula(text, name, resolve), treatment):
            text = substitute(text, treatment, f"C({quote(treatment)})", resolve, in_calls=False)
    return text


def _with_noise(
    equation: EquationPlan, wanted: EquationOptions, roles: Roles, table: Table, flexible: bool
) -> EquationPlan:
    """A default gaussian equation gets a variance for each arm and, as a mediator, its observed residuals as noise.

    So does a lognormal one get a variance for each arm, because its mean depends on it.
    """
    name = equation.column
    treatment = table[roles.treatment]
    if not equation.family.traits.normal or (name == roles.outcome and wanted.noise == "observed"):
        if wanted.variance or wanted.noise:
            raise OptionError(
                f"variance is for gaussian and lognormal equations, and noise for such mediators; {name!r} is neither"
            )
        return equation
    by_default = wanted.formula is None and wanted.family is None
    by_arm = wanted.variance == "by_arm" or (
        (by_default or (flexible and equation.family.traits.positive))
        and not wanted.variance
        and treatment.name in equation.formula.columns
    )
    if by_arm and not arms_can_differ(name, equation.formula, treatment, table):
        if wanted.variance:
            raise OptionError(
                f"variance='by_arm' needs a treatment with at most {MAX_ARMS} levels, in each "
                f"of which {name!r} varies over at least {MIN_ARM_ROWS} rows"
            )
        by_arm = False
    by_arm &= len(treatment.distinct) > 1
    observed = name != roles.outcome and (wanted.noise == "observed" or (by_default and not wanted.noise))
    return replace(equation, variance_by_arm=by_arm, observed_noise=observed and name not in roles.latent)


def _is_paired(analysis: Analysis) -> bool:
    """Whether hardly any cluster has two rows in one arm. Its differences then show only the sum of two variances."""
    sampling = analysis.study.sampling
    if not (sampling.groupings and analysis.stated.flexible) or sampling.clusters is None:
        return False
    cells = np.column_stack([sampling.clusters, analysis.table[analysis.roles.treatment].values])
    return len(cells) - len(np.unique(cells, axis=0)) < MIN_ARM_ROWS


def _arms(formula: Formula, treatment: Column) -> tuple[float, ...]:
    """Return the treatment's values, unless they are many or the formula takes them as a line."""
    values = treatment.distinct
    is_line = treatment.kind == "number" and ("C", ("column", treatment.name)) not in formula.factors
    return () if len(values) > MAX_ARMS or (len(values) > 2 and is_line) else tuple(values.tolist())


def arms_can_differ(name: str, formula: Formula, treatment: Column, table: Table) -> bool:
    values = _arms(formula, treatment)
    if not values:
        return False
    seen = table.observed([name, treatment.name, *formula.columns])
    y = table[name].values
    width = sum(max(len(table[n].levels) - 1, 1) for n in formula.columns)
    by_arm = (y[seen & (treatment.values == value)] for value in values)
    # With no more rows than coefficients, an arm could be fitted exactly, and its sd would collapse.
    return all(len(part) >= max(MIN_ARM_ROWS, 2 * width + 4) and np.ptp(part) > 0 for part in by_arm)


def _refuse_strays(option: str, names: Iterable[str], roles: Roles) -> None:
    strays = sorted(set(names) - set(roles.modelled))
    if strays:
        raise OptionError(
            f"{option} has an entry for {strays[0]!r}, which is not a mediator or the outcome; "
            f"{option} can be given for {listing(roles.modelled)}"
        )


def default_family(column: Column) -> type[Family]:
    if len(column.distinct) == 2:
        return Bernoulli
    return Categorical if column.kind == "text" else Gaussian


def omission_notes(analysis: Analysis, plans: Sequence[EquationPlan]) -> list[Note]:
    """Say what the written formulas leave out. Where a graph chose the terms, that is no oversight."""
    if analysis.roles.from_graph:
        return []
    notes = []
    for plan in plans:
        absent = [name for name in analysis.stated.covariates if name not in (*plan.parents, plan.trials)]
        if absent:
            message = f"The formula for {plan.column} as written does not adjust for {listing(absent)}."
            notes.append(Note("covariate_unused", message))
    read = {name for plan in plans for name in plan.parents}
    unread = [name for name in analysis.roles.mediators if name not in read]
    if unread:
        message = f"No formula reads {listing(unread)}, so by assumption no effect runs through it."
        notes.append(Note("mediator_unused", message))
    return notes


def _computes_with(formula: Formula, name: str) -> bool:
    """Whether it takes a power, a logarithm or the like of a column, which shows that the column is a quantity."""
    return any(
        factor[0] not in ("column", "C", "mean", *COMPARISONS) and name in columns_of(factor)
        for factor in formula.factors
    )


def _causal_order(equations: dict[str, EquationPlan], roles: Roles) -> list[str]:
    parents = {
        name: [parent for parent in equation.parents if parent in equations]
        for name, equation in equations.items()
    }
    for name in equations:
        if name in parents[name] or roles.outcome in parents[name]:
            culprit = "itself" if name in parents[name] else f"the outcome {roles.outcome!r}"
            raise OptionError(f"the formula for {name!r} names {culprit}; list only its causes")
        later = set(parents[name]) - set(roles.modelled[: roles.modelled.index(name)])
        if roles.order and later:
            raise OptionError(
                f"the formula for {name!r} reads {listing(sorted(later))}, which order puts after it"
            )
        read = set(parents[name]) & set(roles.mediators)
        if name in roles.post_treatment and read and not roles.order:
            raise OptionError(
                f"post_treatment {name!r} depends on the mediator {min(read)!r}, so list it as a mediator or, if "
                "it comes between two of them, give their order"
            )
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        raise OptionError(
            f"the equations run in a circle, {' -> '.join(error.args[1])}. A mediator without a formula "
            "depends on those listed before it: list the mediators in causal order"
        ) from None
    order: list[str] = []
    while len(order) < len(equations):  # the listed order, wherever the formulas allow it
        order.append(next(n for n in equations if n not in order and set(parents[n]) <= set(order)))
    return order
