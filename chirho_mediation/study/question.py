"""The question: what is compared, for whom, and how it is reported."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from chirho_mediation.study.checked import (
    SETTINGS,
    Accepts,
    Assignment,
    Assignments,
    Checked,
    Name,
    Names,
    Value,
    as_builtin,
    listed,
    one_value_each,
)
from chirho_mediation.study.equation_options import NormalPrior
from chirho_mediation.tables.names import loose

MAX_DRAWS = 100_000

Correlation = Annotated[float, Field(gt=-1, lt=1)]
Time = Annotated[float, Field(gt=0)]
Reliability = Annotated[float, Field(gt=0, le=1)]
Shifts = dict[Name, Annotated[tuple[FiniteFloat, ...], BeforeValidator(listed), Field(min_length=1)]]


def _bounds_first(prior: Any) -> Any:
    """A pair is always two bounds, and never falls back to a mean and an sd."""
    if isinstance(prior, list | tuple):
        are_correlations = all(isinstance(x, int | float) and -1 < x < 1 for x in prior)
        if len(prior) != 2 or not are_correlations:
            raise ValueError("its bounds must be two numbers between -1 and 1")
    return tuple(prior) if isinstance(prior, list) else prior


class WorldOptions(Checked):
    """A nested counterfactual: the treatment's value, the equations that see another, and the variables held fixed."""

    treatment: Value
    sees: dict[Name, Value] = Field({})
    fixed: dict[Name, Value] = Field({})


class Summary(Checked):
    """What is reported of the outcome, and how."""

    outcome_level: Value | None = Field(
        None, description="the outcome level, or the event, whose probability is reported"
    )
    average_over: Literal["population", "sample"] = Field(
        "population", description="population (the covariates' distribution is uncertain too) or sample"
    )
    horizon: Annotated[
        Time | Annotated[tuple[Time, ...], Field(min_length=1)] | None, BeforeValidator(as_builtin)
    ] = Field(None, description="for a time to an event: the time at which effects are taken, or a list")
    scale: Literal["difference", "ratio", "odds_ratio", "hazard_ratio"] = Field(
        "difference", description="difference, ratio, odds_ratio or hazard_ratio"
    )
    level: float = Field(0.95, gt=0, lt=1, description="the probability that an interval holds")
    shift: float | None = Field(
        None,
        description="raise everyone's treatment by this much (default: 1, if it is continuous and no value is named)",
    )
    standardize: bool = Field(
        False,
        description="effects in sds of the outcome and, for a continuous treatment, for each of its sds",
    )
    labels: dict[Name, Name] = Field(
        {}, description="{column: text}: what the summary, plots and report call it"
    )
    units: dict[Name, Name] = Field({}, description="{column: text}: its unit, such as mmHg")

    @model_validator(mode="after")
    def _shift(self) -> Self:
        if self.shift == 0:
            raise ValueError("a shift of 0 changes nothing")
        return self


class Question(Summary):
    """The options that a fit can answer without being refitted."""

    control: Value | None = Field(None, description="the treatment value to compare against")
    treated: Annotated[Value | tuple[Value, ...] | None, BeforeValidator(as_builtin)] = Field(
        None, description="the treatment value whose effect is wanted; a list, or all, for several"
    )
    controlled: Assignments = Field(
        (), description="{mediator: value} for a controlled direct effect; repeat for several"
    )
    at: Assignments = Field((), description="{covariate: value} to set in every row; repeat to compare")
    among: Annotated[
        tuple[Literal["treated", "control"] | Assignment, ...],
        BeforeValidator(one_value_each),
        Accepts(f"str | {SETTINGS} | Iterable[str | {SETTINGS}]"),
    ] = Field(
        (), description="treated, control, or {column: value}: the rows to average over; repeat to compare"
    )
    subgroups: Name | None = Field(None, description="a covariate for each of whose values effects are given")
    moderator: Name | None = Field(None, description="a column along which the effects may vary")
    disparity: bool = Field(
        False, description="the treatment is a group that nobody assigns, such as race or sex"
    )
    via: bool | None = Field(
        None, description="give the effect through each mediator (default: if there are several)"
    )
    ordered: bool | None = Field(
        None, description="the mediators are in causal order: give path-specific effects"
    )
    rho: Annotated[tuple[Correlation, ...], BeforeValidator(listed)] = Field(
        (), description="a correlation of the mediator's and the outcome's noise; repeat for a curve"
    )
    rho_prior: Annotated[
        tuple[Correlation, Correlation] | NormalPrior | None, BeforeValidator(_bounds_first)
    ] = Field(None, description="a prior on rho: [low, high] for a uniform, or {mean, sd}")
    rho_mediator: Name | None = Field(
        None, description="the mediator that rho concerns, if there are several"
    )
    reliability: Reliability | dict[Name, Reliability] | None = Field(
        None,
        description="the share of the mediator's variance that is not measurement error, or {column: share}",
    )
    missing_shift: Shifts = Field(
        {},
        description="{column: [shift, ...]}: how much higher its missing values may be than if missing at random",
    )
    worlds: dict[Name, WorldOptions] = Field(
        {}, description="{label: {treatment, sees, fixed}}: your own counterfactuals"
    )

    @model_validator(mode="after")
    def _rho(self) -> Self:
        if self.rho_mediator and not (self.rho or self.rho_prior):
            raise ValueError("rho_mediator needs rho or rho_prior")
        if isinstance(self.rho_prior, NormalPrior) and not abs(self.rho_prior.mean) < 1:
            raise ValueError("the mean of rho_prior must lie between -1 and 1")
        return self

    def bare(self) -> Self:
        """Return the question of the total, direct and indirect effects alone, for the same people."""
        at = self.at
        if self.moderator:
            first = at[0] if at else {}
            others = {name: value for name, value in first.items() if loose(name) != loose(self.moderator)}
            at = (others,) if others else ()
        return self.changed(controlled=(), worlds={}, via=False, ordered=False, moderator=None, at=at)

    def question(self) -> "Question":
        """Return the question alone, without the options that a subclass adds."""
        return Question.taken_from(self)


class TotalQuestion(Question):
    """The question of a total effect, which is not split."""

    policy: str | Assignment | None = None
    # In a plan over time, the control and the treated value of each treatment after the first.
    later_treatments: dict[Name, tuple[Value | None, Value | None]] = Field({})

    def bare(self) -> Self:
        return super().bare().changed(policy=None)

    def question(self) -> "Question":
        return TotalQuestion.taken_from(self)

    def of_treatment(self, name: str) -> "TotalQuestion":
        """Return the question whose control and treated values are those of a later treatment."""
        control, treated = self.later_treatments[name]
        return self.changed(control=control, treated=treated)


def is_plan(question: Question) -> bool:
    """Whether it compares two plans of several treatments."""
    return isinstance(question, TotalQuestion) and bool(question.later_treatments)


class KnownQuestion(Checked):
    """What `decompose` takes besides the model."""

    treatment: Name = Field(description="the treatment's site")
    mediators: Names = Field(min_length=1, description="the mediators' sites")
    outcome: Name = Field(description="the outcome's site")
    control: float = Field(0.0, description="the treatment value to compare against")
    treated: float = Field(1.0, description="the treatment value whose effect is wanted")
    outcome_level: float | None = Field(None, description="the outcome level whose probability is reported")
    controlled: Annotated[tuple[dict[Name, float], ...], BeforeValidator(listed)] = Field(
        (), description="{mediator: value} for a controlled direct effect"
    )
    post_treatment: Names = Field((), description="mediator-outcome confounders that the treatment affects")
    covariates: Names = Field(
        (), description="with post_treatment, the sites that the mediators are drawn given"
    )
    seed: int = Field(0, ge=0, description="the same seed gives the same numbers")

    @model_validator(mode="after")
    def _two_arms(self) -> Self:
        if self.control == self.treated:
            raise ValueError(f"control and treated are both {self.control:g}")
        return self
