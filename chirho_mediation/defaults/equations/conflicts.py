"""Refusing an equation that conflicts with its family, the graph or `interaction`."""

from chirho_mediation.errors import GraphError, OptionError, listing
from chirho_mediation.model.families import LogNormal
from chirho_mediation.model.families.family import Family
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.formula.terms import Formula, columns_of
from chirho_mediation.study.roles import Roles


def check_parts(
    name: str, family: type[Family], wanted: EquationOptions, roles: Roles, trials: str | None
) -> None:
    if family.traits.trials and not wanted.trials:
        raise OptionError(
            f"the binomial family of {name!r} needs trials: a column or a number; for two values, use bernoulli"
        )
    if wanted.optional and wanted.formula is None:
        raise OptionError(
            f"optional lists terms of a written formula, and the equation for {name!r} has none"
        )
    fits = {
        "trials": family.traits.trials,
        "zero": family.traits.zero_part,
        "origin": family is LogNormal and name != roles.outcome,
    }
    for option in (option for option in fits if getattr(wanted, option) is not None and not fits[option]):
        owner = {
            "trials": "the binomial family",
            "zero": "a family with a zero part",
            "origin": "lognormal mediators",
        }
        raise OptionError(
            f"{option} is for {owner[option]}, so the {family.name} equation of {name!r} cannot take it"
        )
    if trials and trials not in roles.covariates:
        raise OptionError(f"trials stay as they are in every world, so {trials!r} can have no other role")


def check_against_graph(name: str, columns: tuple[str, ...], roles: Roles, trials: str | None) -> None:
    wanted = roles.predictors[name]
    lacks = [other for other in wanted if other not in (*columns, trials)]
    adds = [other for other in columns if other not in wanted and other not in roles.covariates]
    if lacks or adds:
        fault = f"it lacks {listing(lacks)}" if lacks else f"it reads {listing(adds)}"
        raise GraphError(
            f"the formula for {name!r} conflicts with the graph: {fault}. By the graph it reads "
            f"{listing(wanted) or 'nothing'}"
        )


def check_interaction(formula: Formula, roles: Roles, wanted: bool) -> None:
    reads = [set(Formula("", (term,)).columns) for term in formula.terms]
    if wanted != any(roles.treatment in names and names & set(roles.mediators) for names in reads):
        raise OptionError(
            f"interaction={str(wanted).lower()} contradicts the formula for {roles.outcome!r}, which is "
            "taken as written; leave interaction out, or change the formula"
        )


def check_exposure(name: str, exposure: str | None, written: Formula) -> None:
    if exposure and written.offset and exposure in columns_of(written.offset):
        raise OptionError(
            f"the equation for {name!r} has {exposure!r} as its exposure and in an offset; keep one"
        )


def check_offset(name: str, family: type[Family], wanted: EquationOptions, formula: Formula) -> None:
    if wanted.exposure and (wanted.trials or not family.traits.counts):
        raise OptionError(f"the {family.name} family of {name!r} takes no exposure")
    if formula.offset and not family.traits.ordered:
        raise OptionError(f"the {family.name} family of {name!r} takes no offset")
