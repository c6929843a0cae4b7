"""The options. Each has one name as a Python keyword, a YAML key and a command-line flag."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from chirho_mediation.errors import OptionError, suggestion


def _plain(value: Any) -> Any:
    """Turn NumPy and pandas values, which users often have at hand, into Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        raise ValueError("a set has no order; give a list")
    value = _plain(value)
    return () if value is None else [value] if isinstance(value, str | int | float | Mapping) else value


def _name(value: Any) -> Any:
    return str(value) if type(_plain(value)) is int else value


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Value = Annotated[bool | int | float | str, BeforeValidator(_plain)]
Values = Annotated[tuple[Value, ...], BeforeValidator(_listed)]
Setting = Annotated[dict[Name, Value], Field(min_length=1)]
Settings = Annotated[tuple[Setting, ...], BeforeValidator(_listed)]


class Checked(BaseModel):
    """A frozen set of options whose faults come out as one `OptionError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(given))
        except ValidationError as error:
            # A misspelt option also leaves a required one missing; the spelling is the cause.
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            raise OptionError(cls._explain(fault)) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        # Pydantic also names the branches of a union that it tried.
        path = [
            str(part) for part in fault["loc"] if not re.search(r"\[.*\]$|^(bool|int|float|str)$", str(part))
        ]
        where = ".".join(path)
        if fault["type"] == "extra_forbidden":
            owner = cls if len(path) == 1 else _nested(cls.model_fields[path[0]].annotation)[0]
            return f"there is no option {where!r}; {suggestion(path[-1], owner.model_fields, 'options')}"
        if fault["type"] == "missing":
            return f"the option {where!r} is required"
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return f"the option {where!r} cannot be {fault['input']!r:.80}: {reason}" if path else reason


def _nested(annotation: Any) -> list[type[Checked]]:
    if isinstance(annotation, type) and issubclass(annotation, Checked):
        return [annotation]
    return [found for argument in get_args(annotation) for found in _nested(argument)]


class EquationOptions(Checked):
    """One variable's equation. What is left out takes its default."""

    formula: str | None = None
    family: str | None = None
    link: str | None = None
    levels: Values = ()  # lowest first
    event: Name | None = None
    exposure: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _formula_alone(cls, given: Any) -> Any:
        return {"formula": str(given)} if isinstance(given, str | int) else given


class NormalPrior(Checked):
    mean: float
    sd: float = Field(gt=0)

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, str) and (call := re.fullmatch(r"(?i)\s*n(?:ormal)?\((.*),(.*)\)\s*", given)):
            given = [part.strip() for part in call.groups()]
        return dict(zip(("mean", "sd"), given, strict=True)) if isinstance(given, list | tuple) else given


class WorldOptions(Checked):
    """A nested counterfactual: the treatment's value, the equations that see another, and the variables held fixed."""

    treatment: Value
    sees: dict[Name, Value] = {}
    fixed: dict[Name, Value] = {}


class Question(Checked):
    """The options that a fit can answer without being refitted."""

    control: Value | None = Field(None, description="the treatment value to compare against")
    treated: Annotated[Value | tuple[Value, ...] | None, BeforeValidator(_plain)] = Field(
        None, description="the treatment value whose effect is wanted; a list, or all, for several"
    )
    outcome_level: Value | None = Field(None, description="the outcome level whose probability is reported")
    average_over: Literal["population", "sample"] = Field(
        "population", description="population (the covariates' distribution is uncertain too) or sample"
    )
    horizon: float | None = Field(None, gt=0, description="for a time to an event: the time to survive to")
    controlled: Settings = Field(
        (), description="{mediator: value} for a controlled direct effect; repeat for several"
    )
    at: Settings = Field((), description="{covariate: value} to set in every row; repeat to compare")
    among: Annotated[tuple[Literal["treated", "control"] | Setting, ...], BeforeValidator(_listed)] = Field(
        (), description="treated, control, or {covariate: value}: the rows to average over; repeat to compare"
    )
    subgroups: Name | None = Field(None, description="a covariate for each of whose values effects are given")
    via: bool | None = Field(
        None, description="give the effect through each mediator (default: if there are several)"
    )
    ordered: bool | None = Field(
        None, description="the mediators are in causal order: give path-specific effects"
    )
    scale: Literal["difference", "ratio", "odds_ratio"] = Field(
        "difference", description="difference, ratio or odds_ratio"
    )
    worlds: dict[Name, WorldOptions] = Field(
        {}, description="{label: {treatment, sees, fixed}}: your own counterfactuals"
    )
    level: float = Field(0.95, gt=0, lt=1, description="the probability that an interval holds")

    def question(self) -> "Question":
        """Return these options alone, without those that a subclass adds."""
        return Question.model_construct(**{name: getattr(self, name) for name in Question.model_fields})


class ReadingOptions(Checked):
    """How to read a table, where it leaves any doubt."""

    missing_values: Annotated[tuple[Value | dict[Name, Values], ...], BeforeValidator(_listed)] = Field(
        (), description="a code for a gap, such as -99, or {column: codes}; repeat for several"
    )
    types: dict[Name, Literal["number", "text"]] = Field({}, description="{column: number or text}")
    letter_case: Literal["keep", "merge"] | None = Field(
        None, description="keep or merge levels that differ only in case"
    )
    decimal: Literal[".", ","] | None = Field(None, description="the decimal mark, a point or a comma")
    sheet: str | int | None = Field(None, description="a workbook's sheet, by name or counting from 1")
    encoding: str | None = Field(None, description="the file's encoding, such as cp1250")


class Options(Question, ReadingOptions):
    """Everything that `mediate` takes besides the data."""

    treatment: Name = Field(description="the treatment's column")
    mediators: Names = Field(min_length=1, description="a mediator's column; repeat for several")
    outcome: Name = Field(description="the outcome's column")
    covariates: Names = Field((), description="a column to adjust for; repeat for several")
    post_treatment: Names = Field((), description="a mediator-outcome confounder that the treatment affects")
    equations: dict[Name, EquationOptions] = Field(
        {}, description="{column: formula} or {column: {formula, family, link}}"
    )
    interaction: bool | None = Field(
        None, description="false leaves treatment x mediator out of the default outcome equation"
    )
    priors: dict[Name, dict[Name, NormalPrior]] = Field(
        {}, description="{column: {coefficient: [mean, sd]}}, on the columns' own scale"
    )
    missing: Literal["model", "drop"] = Field(
        "model", description="model the gaps and use every row, or drop incomplete rows"
    )
    auxiliary: Names = Field((), description="a column that only helps to predict gaps; repeat for several")
    cluster: Name | None = Field(None, description="the column that names each row's cluster")
    weights: Name | None = Field(None, description="a column of sampling weights")
    prevalence: float | None = Field(
        None, gt=0, lt=1, description="the outcome's prevalence, in a case-control study"
    )
    inference: Literal["auto", "svi", "mcmc", "approximate"] = Field(
        "auto",
        description="svi, mcmc, auto (SVI, then MCMC if its check fails), or approximate (for a large module)",
    )
    draws: int = Field(1000, ge=20, le=100_000, description="the number of posterior draws")
    seed: int = Field(0, ge=0, description="the same seed gives the same numbers")
    device: Annotated[str, BeforeValidator(str)] = Field("auto", description="auto, cpu, cuda or cuda:N")

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None or self.prevalence is not None

    @model_validator(mode="after")
    def _combinations(self) -> Self:
        if self.auxiliary and self.missing == "drop":
            raise ValueError("auxiliary columns help to model gaps, so they cannot go with missing='drop'")
        if self.is_weighted and self.inference == "mcmc":
            raise ValueError(
                "with weights or prevalence the draws come from a bootstrap, so inference cannot be 'mcmc'"
            )
        return self


class KnownOptions(Checked):
    """What `decompose` takes besides the model."""

    treatment: Name
    mediators: Names = Field(min_length=1)
    outcome: Name
    control: float = 0.0
    treated: float = 1.0
    outcome_level: float | None = None
    controlled: Annotated[tuple[dict[Name, float], ...], BeforeValidator(_listed)] = ()
    post_treatment: Names = ()
    covariates: Names = ()
    seed: int = Field(0, ge=0)
