"""What a user can state of one equation, and of one prior."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from chirho_mediation.study.checked import Checked, Name, Values, as_builtin
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula


def _trials(given: Any) -> Any:
    if isinstance(as_builtin(given), bool):
        raise ValueError("it should be a column or a whole number")
    return as_builtin(given)


class EquationOptions(Checked):
    """One variable's equation. What is left out takes its default."""

    shorthand = "str"

    formula: str | None = None
    # Parts of the formula that the fit averages over, each with its prior chance.
    optional: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(default={})
    family: str | None = None
    link: str | None = None
    levels: Values = ()  # lowest first
    event: Name | None = None
    censored: Values = ()
    entry: Name | None = None
    time_varying: str | None = None
    exposure: Name | None = None
    trials: Annotated[Annotated[int, Field(ge=1)] | str | None, BeforeValidator(_trials)] = None
    zero: Annotated[str | None, BeforeValidator(lambda given: str(given) if given == 1 else given)] = None
    origin: float | None = None  # what a lognormal mediator is measured from
    variance: Literal["by_arm", "constant"] | None = None
    noise: Literal["observed", "normal"] | None = None

    @property
    def trials_column(self) -> str | None:
        return self.trials if isinstance(self.trials, str) else None

    @model_validator(mode="before")
    @classmethod
    def _formula_alone(cls, given: Any) -> Any:
        return {"formula": str(given)} if isinstance(given, str | int) else given


class NormalPrior(Checked):
    shorthand = "str | Iterable[float]"

    mean: float
    sd: float = Field(gt=0)

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, str):
            call = re.fullmatch(r"(?i)\s*n(?:ormal)?\((.*),(.*)\)\s*", given)
            if call:
                given = [part.strip() for part in call.groups()]
        if isinstance(given, list | tuple):
            return dict(zip(("mean", "sd"), given, strict=True))
        return given


def formulas_of(
    equations: Mapping[str, EquationOptions], resolve: Callable[[str], str]
) -> dict[str, Formula]:
    """Parse the formulas that were written, by column."""
    return {
        resolve(name): parse_formula(equation.formula, resolve(name), resolve)
        for name, equation in equations.items()
        if equation.formula is not None
    }
