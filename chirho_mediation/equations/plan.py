"""The equations that the options ask for, with every default filled in, in causal order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

import numpy as np

from chirho_mediation.equations.cluster_means import check_means, cluster_means
from chirho_mediation.equations.conflicts import check_against_graph, check_interaction, check_parts
from chirho_mediation.equations.default_formula import default_formula
from chirho_mediation.equations.point_masses import PointMass, find_point_masses, outside
from chirho_mediation.equations.times import Times, plan_times
from chirho_mediation.errors import OptionError, listing
from chirho_mediation.families import Bernoulli, Categorical, FlexibleHazard, Gaussian
from chirho_mediation.families.family import Family, family_for
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import COMPARISONS, Formula, Term, columns_of, quote
from chirho_mediation.formula.tokens import substitute
from chirho_mediation.notes import Note
from chirho_mediation.spec.clusters import is_cluster_level
from chirho_mediation.spec.contrast import (
    MAX_ARMS,
    asks_for_first_level,
    choose_contrasts,
    priors_of_second_level,
)
from chirho_mediation.spec.options import EquationOptions, NormalPrior, Options
from chirho_mediation.spec.roles import Roles, written_formulas
from chirho_mediation.tables.column import Column, Table

MIN_ARM_ROWS = 10
_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class EquationPlan:
    column: str
    formula: Formula
    family: type[Family]
    link: str | None = None
    event: str | None = None
    priors: Mapping[str, NormalPrior] = field(default_factory=dict)
    per_cluster: bool = False  # its response is a property of the cluster
    variance_by_arm: bool = False
    observed_noise: bool = False
    prior_scale: float = 1.0
    for_gaps: bool = False  # it only serves to model a latent variable
    point_masses: tuple[PointMass, ...] = ()
    zero: Formula | None = None  # if the zero part has a formula of its own
    trials: str | None = None
    fixed_trials: int | None = None  # in place of a column
    times: Times | None = None
    origin: float = 0.0
    bands: tuple[tuple[float, ...], ...] = ()
    shrunk: tuple[str, ...] = ()  # covariates that are too many for a logit's rows
    flexible: bool = False  # the data may add terms
    default_family: bool = False  # the data may change its family and its noise

    @property
    def zero_terms(self) -> tuple[Term, ...]:
        return (self.zero or self.formula).terms

    @property
    def parents(self) -> tuple[str, ...]:
        return (*self.formula.columns, *(self.zero.columns if self.zero else ()))


def plan_equations(options: Options, roles: Roles, table: Table) -> tuple[EquationPlan, ...]:
    own = {name: entry for name, entry in options.equations.items() if table.resolve(name) not in roles.items}
    given = _by_column(own, "equations", roles, table)
    priors = _by_column(priors_of_second_level(options, table), "priors", roles, table)
    formulas = written_formulas(options, table.resolve)
    if options.interaction is not None and roles.outcome in formulas:
        check_interaction(formulas[roles.outcome], roles, options.interaction)
    equations, arms = {}, _coded_arms(options, roles, table)
    for name in roles.modelled:
        wanted = given.get(name, EquationOptions())
        is_latent = name in roles.latent
        usual = Gaussian if is_latent else Categorical if name in arms else default_family(table[name])
        family = family_for(
            name,
            wanted.family or (FlexibleHazard if wanted.event or wanted.entry else usual).name,
            wanted.link,
        )
        if is_latent and (family is not Gaussian or wanted.noise == "observed"):
            raise OptionError(
                f"{name!r} is latent, so it is gaussian with normal noise; its items can have other families"
            )
        exposure, trials = (
            other and table.resolve(other) for other in (wanted.exposure, wanted.trials_column)
        )
        check_parts(name, family, wanted, roles, trials)
        once = bool(
            roles.cluster and not options.is_weighted and is_cluster_level(table, name, roles.cluster)
        )
        text = (
            formulas[name].text
            if name in formulas
            else default_formula(
                name,
                exposure or trials,
                roles,
                options,
                table,
                once,
                cluster_means(name, family, once, arms, roles, options, table),
            )
        )
        text = _by_level(text, name, arms, table)
        zero = (
            parse_formula(_by_level(wanted.zero, name, arms, table), name, table.resolve)
            if wanted.zero
            else None
        )
        if zero and (zero.offset or zero.varying or zero.means):
            raise OptionError(f"the zero part of {name!r} takes no offset, cluster means or cluster effects")
        if (
            exposure
            and name in formulas
            and (offset := formulas[name].offset)
            and table.resolve(exposure) in columns_of(offset)
        ):
            raise OptionError(
                f"the equation for {name!r} has {exposure!r} as its exposure and in an offset; keep one"
            )
        if exposure:
            text += f" + offset(log({quote(exposure)}))"
        grouped = {each.grouping for each in formulas[name].varying} if name in formulas else set()
        if options.cluster and not (once or options.is_weighted or roles.cluster in grouped):
            text += f" + (1 | {quote(options.cluster)})"
        formula = parse_formula(text, name, table.resolve)
        if once and any(each.grouping == roles.cluster for each in formula.varying):
            raise OptionError(
                f"{name!r} is the same throughout each {roles.cluster}, so its equation can have no cluster effects; "
                "leave those out of its formula"
            )
        if name in roles.predictors:
            check_against_graph(name, (*formula.columns, *(zero.columns if zero else ())), roles, trials)
        if formula.varying and options.is_weighted:
            raise OptionError(
                f"(... | {formula.varying[0].grouping}) cannot go with weights, strata, prevalence or an "
                "instrument. Use "
                f"cluster={roles.cluster!r}, "
                "which resamples the clusters"
            )
        check_means(formula, name, roles, options, table)
        times = plan_times(
            name, family, wanted, formula, _arms(formula, table[roles.treatment]), roles, table
        )
        if (exposure and (wanted.trials or not family.traits.counts)) or (
            formula.offset and not family.traits.ordered
        ):
            raise OptionError(
                f"the {family.name} family of {name!r} takes no {'exposure' if exposure else 'offset'}"
            )
        if formula.offset and name == roles.outcome and asks_for_first_level(table[name], options):
            raise OptionError(
                f"an offset for {name!r} cannot go with outcome_level={options.outcome_level!r}, since it would raise "
                f"the odds of the other level; code {options.outcome_level!r} as 1 and the other as 0"
            )
        equations[name] = EquationPlan(
            name, formula, family, wanted.link, wanted.event and roles.event, priors.get(name, {}), once
        )
        # A family of levels or counts can come as near to a constant as the data ask. A continuous one cannot.
        masses = (
            find_point_masses(table[name], table[roles.treatment], MAX_ARMS)
            if family.traits.continuous and name != roles.outcome and not (once or is_latent)
            else ()
        )
        equations[name] = replace(
            _with_noise(equations[name], wanted, roles, outside(masses, name, table), options.flexible),
            prior_scale=options.prior_scale,
            point_masses=masses,
            zero=zero,
            trials=trials,
            fixed_trials=wanted.trials if isinstance(wanted.trials, int) else None,
            times=times,
            origin=wanted.origin or 0.0,
            flexible=options.flexible and name not in formulas and name not in priors,
            default_family=options.flexible
            and wanted == EquationOptions()
            and not (name in priors or is_latent or roles.instrument),
            shrunk=roles.covariates if family is Bernoulli and options.intervals == "robust" else (),
        )
    return tuple(equations[name] for name in _causal_order(equations, roles))


def _by_level(text: str, name: str, treatments: list[str], table: Table) -> str:
    for treatment in treatments:
        if not _computes_with(parse_formula(text, name, table.resolve), treatment):
            text = substitute(text, treatment, f"C({quote(treatment)})", table.resolve, in_calls=False)
    return text


def _with_noise(
    equation: EquationPlan, wanted: EquationOptions, roles: Roles, table: Table, flexible: bool
) -> EquationPlan:
    """A default gaussian equation gets a variance for each arm and, as a mediator, its observed residuals as noise.

    So does a lognormal one get a variance for each arm, because its mean depends on it.
    """
    name, treatment = equation.column, table[roles.treatment]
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


def _arms(formula: Formula, treatment: Column) -> tuple[float, ...]:
    """Return the treatment's values, unless they are many or the formula takes them as a line."""
    values = treatment.distinct
    is_line = treatment.kind == "number" and ("C", ("column", treatment.name)) not in formula.factors
    return () if len(values) > MAX_ARMS or (len(values) > 2 and is_line) else tuple(values.tolist())


def arms_can_differ(name: str, formula: Formula, treatment: Column, table: Table) -> bool:
    if not (values := _arms(formula, treatment)):
        return False
    seen = table.observed([name, treatment.name, *formula.columns])
    y, width = table[name].values, sum(max(len(table[n].levels) - 1, 1) for n in formula.columns)
    by_arm = (y[seen & (treatment.values == value)] for value in values)
    # With no more rows than coefficients, an arm could be fitted exactly, and its sd would collapse.
    return all(len(part) >= max(MIN_ARM_ROWS, 2 * width + 4) and np.ptp(part) > 0 for part in by_arm)


def _by_column(entries: Mapping[str, _Entry], option: str, roles: Roles, table: Table) -> dict[str, _Entry]:
    resolved = {table.resolve(name): entry for name, entry in entries.items()}
    if len(resolved) < len(entries):
        raise OptionError(f"{option} names one column twice, among {listing(entries)}")
    if strays := [name for name in resolved if name not in roles.modelled]:
        raise OptionError(
            f"{option} has an entry for {strays[0]!r}, which is not a mediator or the outcome; "
            f"{option} can be given for {listing(roles.modelled)}"
        )
    return resolved


def default_family(column: Column) -> type[Family]:
    if len(column.distinct) == 2:
        return Bernoulli
    return Categorical if column.kind == "text" else Gaussian


def omission_notes(options: Options, equations: Sequence[EquationPlan], table: Table) -> list[Note]:
    notes = []
    for equation in equations:
        if absent := [
            name
            for name in options.covariates
            if table.resolve(name) not in (*equation.parents, equation.trials)
        ]:
            message = f"The formula for {equation.column} as written does not adjust for {listing(absent)}."
            notes.append(Note("covariate_unused", message))
    read = {name for equation in equations for name in equation.parents}
    if unread := [name for name in map(table.resolve, options.mediators) if name not in read]:
        notes.append(
            Note(
                "mediator_unused",
                f"No formula reads {listing(unread)}, so by assumption no effect runs through it.",
            )
        )
    return notes


def _coded_arms(options: Options, roles: Roles, table: Table) -> list[str]:
    """List the treatments that are a few whole numbers: levels are right for arms and doses, a line only for doses."""
    contrasts = choose_contrasts(table[roles.treatment], options)
    named = {roles.treatment: {value for arms in contrasts for value in arms.values}}
    return [
        column.name
        for column in (table[name] for name in (roles.treatment, *roles.later_treatments))
        if not contrasts[0].is_shift
        and column.kind == "number"
        and 2 < len(column.distinct) <= MAX_ARMS
        and not (column.distinct % 1).any()
        and named.get(column.name, set()) <= set(column.distinct)
    ]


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
        if roles.order and (later := set(parents[name]) - set(roles.modelled[: roles.modelled.index(name)])):
            raise OptionError(
                f"the formula for {name!r} reads {listing(sorted(later))}, which order puts after it"
            )
        if (
            name in roles.post_treatment
            and not roles.order
            and (read := set(parents[name]) & set(roles.mediators))
        ):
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
