"""Which column plays which part."""

from collections.abc import Callable
from dataclasses import dataclass

from chirho_mediation.errors import OptionError
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import Formula
from chirho_mediation.spec.options import Options


@dataclass(frozen=True)
class Roles:
    treatment: str
    mediators: tuple[str, ...]
    outcome: str
    covariates: tuple[str, ...]

    @property
    def modelled(self) -> tuple[str, ...]:
        """The variables that the treatment may change, each of which has an equation."""
        return (*self.mediators, self.outcome)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.treatment, *self.modelled, *self.covariates)


def written_formulas(options: Options, resolve: Callable[[str], str] = str) -> dict[str, Formula]:
    return {
        resolve(name): parse_formula(equation.formula, resolve(name), resolve)
        for name, equation in options.equations.items()
        if equation.formula is not None
    }


def named_columns(options: Options) -> list[str]:
    """List every column that the options name, as they spell it."""
    names = [name for _, name in _declared(options)] + list(options.equations)
    names += [name for formula in written_formulas(options).values() for name in formula.columns]
    return list(dict.fromkeys(names))


def assign_roles(options: Options, resolve: Callable[[str], str]) -> Roles:
    """Give each column one role. A column that only a formula names is a covariate."""
    role_of: dict[str, str] = {}
    for role, spelling in _declared(options):
        name = resolve(spelling)
        if role_of.get(name) == role:
            raise OptionError(f"{name!r} is listed twice as {role}; list it once")
        if name in role_of:
            raise OptionError(f"{name!r} is both {role_of[name]} and {role}; give each column one role")
        role_of[name] = role
    for formula in written_formulas(options, resolve).values():
        for name in formula.columns:
            role_of.setdefault(name, "a covariate")

    def having(role: str) -> tuple[str, ...]:
        return tuple(name for name in role_of if role_of[name] == role)

    return Roles(
        treatment=resolve(options.treatment),
        mediators=having("a mediator"),
        outcome=resolve(options.outcome),
        covariates=having("a covariate"),
    )


def _declared(options: Options) -> list[tuple[str, str]]:
    return [
        ("the treatment", options.treatment),
        *(("a mediator", name) for name in options.mediators),
        ("the outcome", options.outcome),
        *(("a covariate", name) for name in options.covariates),
    ]
