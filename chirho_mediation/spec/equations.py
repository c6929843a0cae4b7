"""The equations that the options ask for, with every default filled in, in causal order."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import Formula, quote
from chirho_mediation.notes import Note
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.options import EquationOptions, Options
from chirho_mediation.spec.roles import Roles, written_formulas
from chirho_mediation.tables.column import Column, Table

MAX_ARMS = 6


@dataclass(frozen=True)
class Equation:
    column: str
    formula: Formula
    family: str
    link: str | None = None


def plan_equations(options: Options, roles: Roles, table: Table) -> tuple[Equation, ...]:
    given = {table.resolve(name): equation for name, equation in options.equations.items()}
    if len(given) < len(options.equations):
        raise OptionError(f"equations names one column twice, among {listing(options.equations)}")
    if strays := [name for name in given if name not in roles.modelled]:
        raise OptionError(
            f"equations has an entry for {strays[0]!r}, which is not a mediator or the outcome; "
            f"equations can be given for {listing(roles.modelled)}"
        )
    formulas = written_formulas(options, table.resolve)
    if options.interaction is not None and roles.outcome in formulas:
        _check_interaction(formulas[roles.outcome], roles, options.interaction)
    equations, treatment = {}, _treatment_term(table[roles.treatment], options)
    for name in roles.modelled:
        wanted = given.get(name, EquationOptions())
        formula = formulas.get(name) or parse_formula(_default_formula(name, treatment, roles, options), name)
        equations[name] = Equation(name, formula, wanted.family or default_family(table[name]), wanted.link)
    return tuple(equations[name] for name in _causal_order(equations, roles))


def default_family(column: Column) -> str:
    if len(column.distinct) == 2:
        return "bernoulli"
    return "categorical" if column.kind == "text" else "gaussian"


def omitted_covariates(options: Options, equations: tuple[Equation, ...], table: Table) -> list[Note]:
    notes = []
    for equation in equations:
        if absent := [
            name for name in options.covariates if table.resolve(name) not in equation.formula.columns
        ]:
            message = f"The formula for {equation.column} as written does not adjust for {listing(absent)}."
            notes.append(Note("covariate_unused", message))
    return notes


def _treatment_term(column: Column, options: Options) -> str:
    """A few whole numbers may be the names of arms. As levels they are right either way; as a line, only as doses."""
    arms, values = choose_arms(column, options), column.distinct
    few = column.kind == "number" and 2 < len(values) <= MAX_ARMS and not (values % 1).any()
    return (
        f"C({quote(column.name)})"
        if few and {arms.control, arms.treated} <= set(values)
        else quote(column.name)
    )


def _default_formula(name: str, treatment: str, roles: Roles, options: Options) -> str:
    earlier = [quote(other) for other in roles.modelled[: roles.modelled.index(name)]]
    covariates = [quote(covariate) for covariate in roles.covariates]
    if name != roles.outcome or options.interaction is False:
        return " + ".join([treatment, *earlier, *covariates])
    mediators = earlier[0] if len(earlier) == 1 else f"({' + '.join(earlier)})"
    return " + ".join([f"{treatment} * {mediators}", *covariates])


def _check_interaction(formula: Formula, roles: Roles, wanted: bool) -> None:
    reads = [set(Formula("", (term,)).columns) for term in formula.terms]
    if wanted != any(roles.treatment in names and names & set(roles.mediators) for names in reads):
        raise OptionError(
            f"interaction={str(wanted).lower()} contradicts the formula for {roles.outcome!r}, which is "
            "taken as written; leave interaction out, or change the formula"
        )


def _causal_order(equations: dict[str, Equation], roles: Roles) -> list[str]:
    parents = {
        name: [parent for parent in equation.formula.columns if parent in equations]
        for name, equation in equations.items()
    }
    for name in equations:
        if name in parents[name] or roles.outcome in parents[name]:
            culprit = "itself" if name in parents[name] else f"the outcome {roles.outcome!r}"
            raise OptionError(f"the formula for {name!r} names {culprit}; list only its causes")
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
