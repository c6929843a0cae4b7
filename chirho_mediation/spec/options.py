"""The options of `mediate`. Each has one name as a Python keyword, a YAML key and a command-line flag."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from chirho_mediation.errors import OptionError
from chirho_mediation.spec.checked import (
    Assignment,
    Assignments,
    Checked,
    Name,
    Names,
    Value,
    Values,
    listed,
    one_value_each,
    plain,
)
from chirho_mediation.tables.names import loose

MAX_DRAWS = 100_000
_NEED_EQUATIONS = (
    *("average_over", "horizon", "controlled", "at", "among", "subgroups", "via", "ordered", "worlds"),
    *("rho", "rho_prior", "reliability", "equations", "flexible", "intervals", "priors", "prior_scale"),
    *("missing_shift", "inference", "cluster_effects", "latent", "instrument", "order", "sparse"),
    *("moderator", "shift"),
)

Correlation = Annotated[float, Field(gt=-1, lt=1)]
Time = Annotated[float, Field(gt=0)]
Reliability = Annotated[float, Field(gt=0, le=1)]


def _graph(source: Any) -> str | None:
    if source is None:
        return None
    from chirho_mediation.graph.dagitty import graph_text  # networkx is slow to load, and seldom needed

    return graph_text(source)


def _trials(given: Any) -> Any:
    if isinstance(plain(given), bool):
        raise ValueError("it should be a column or a whole number")
    return plain(given)


class EquationOptions(Checked):
    """One variable's equation. What is left out takes its default."""

    formula: str | None = None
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
    mean: float
    sd: float = Field(gt=0)

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, str) and (call := re.fullmatch(r"(?i)\s*n(?:ormal)?\((.*),(.*)\)\s*", given)):
            given = [part.strip() for part in call.groups()]
        return dict(zip(("mean", "sd"), given, strict=True)) if isinstance(given, list | tuple) else given


def _bounds_first(prior: Any) -> Any:
    """A pair is always two bounds, and never falls back to a mean and an sd."""
    if isinstance(prior, list | tuple) and not (
        len(prior) == 2 and all(isinstance(x, int | float) and -1 < x < 1 for x in prior)
    ):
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
        Time | Annotated[tuple[Time, ...], Field(min_length=1)] | None, BeforeValidator(plain)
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
        if self.shift and any(getattr(self, arm, None) not in (None, ()) for arm in ("control", "treated")):
            raise ValueError("shift moves each row's own treatment, so it cannot go with control or treated")
        if self.standardize and self.scale != "difference":
            raise ValueError(f"standardize cannot go with scale={self.scale!r}, whose ratios have no units")
        return self


class Question(Summary):
    """The options that a fit can answer without being refitted."""

    control: Value | None = Field(None, description="the treatment value to compare against")
    treated: Annotated[Value | tuple[Value, ...] | None, BeforeValidator(plain)] = Field(
        None, description="the treatment value whose effect is wanted; a list, or all, for several"
    )
    controlled: Assignments = Field(
        (), description="{mediator: value} for a controlled direct effect; repeat for several"
    )
    at: Assignments = Field((), description="{covariate: value} to set in every row; repeat to compare")
    among: Annotated[
        tuple[Literal["treated", "control"] | Assignment, ...], BeforeValidator(one_value_each)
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
    missing_shift: dict[
        Name, Annotated[tuple[FiniteFloat, ...], BeforeValidator(listed), Field(min_length=1)]
    ] = Field(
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

    @model_validator(mode="after")
    def _disparity(self) -> Self:
        for name in ("controlled", "ordered", "worlds", "shift", "graph", "instrument") * self.disparity:
            if getattr(self, name, None):
                raise ValueError(f"{name} cannot go with disparity, in which nobody's group is changed")
        return self

    def bare(self) -> Self:
        """Return the question of the total, direct and indirect effects alone, for the same people."""
        changes = {"controlled": (), "worlds": {}, "via": False, "ordered": False, "moderator": None}
        if self.moderator:
            others = (
                {n: x for n, x in at.items() if loose(n) != loose(self.moderator)} for at in self.at[:1]
            )
            changes["at"] = tuple(filter(None, others))
        return self.model_copy(update=changes)

    def check_without_equations(self, what: str = "estimator='multiply_robust'") -> None:
        """Refuse the options that only equations can honour."""
        for name, field in type(self).model_fields.items():
            if name in _NEED_EQUATIONS and (getattr(self, name) or None) != (field.default or None):
                raise OptionError(f"{name} cannot go with {what}, whose effects do not come from equations")

    def question(self) -> "Question":
        """Return these options alone, without those that a subclass adds."""
        return Question.model_construct(**{name: getattr(self, name) for name in Question.model_fields})


def _line_ranges(given: Any) -> Any:
    """Write each entry as `first-last`, whether it was 7, "122-130" or "7, 122-130"."""
    ranges = []
    for part in (part for entry in listed(given) for part in str(entry).split(",")):
        ends = re.fullmatch(r"\s*([0-9]{1,12})\s*(?:[-–:]\s*([0-9]{1,12})\s*)?", part)
        if not ends or not 1 <= int(ends[1]) <= int(ends[2] or ends[1]):
            raise ValueError("each entry is a line, counting from 1, or a range such as 122-130")
        ranges.append(f"{int(ends[1])}-{int(ends[2] or ends[1])}")
    return ranges


class ReadingOptions(Checked):
    """How to read a table, where it leaves any doubt."""

    missing_values: Annotated[tuple[Value | dict[Name, Values], ...], BeforeValidator(listed)] = Field(
        (), description="a code for a gap, such as -99, or {column: codes}; repeat for several"
    )
    types: dict[Name, Literal["number", "text"]] = Field({}, description="{column: number or text}")
    letter_case: Literal["keep", "merge"] | None = Field(
        None, description="keep or merge levels that differ only in case"
    )
    decimal: Literal[".", ","] | None = Field(None, description="the decimal mark, a point or a comma")
    sheet: str | int | None = Field(
        None, description="a workbook's sheet or an R file's data frame, by name or counting from 1"
    )
    encoding: str | None = Field(None, description="the file's encoding, such as cp1250")
    skip_lines: Annotated[tuple[str, ...], BeforeValidator(_line_ranges)] = Field(
        (), description="a line that is not data, or a range such as 122-130; repeat for several"
    )


class FitOptions(ReadingOptions):
    """What `mediate` and `effect` share about the model and its fit."""

    outcome: Name = Field(description="the outcome's column")
    covariates: Names = Field((), description="a column to adjust for; repeat for several")
    graph: Annotated[str | None, BeforeValidator(_graph)] = Field(
        None, description="dagitty text, or a file of it"
    )
    equations: dict[Name, EquationOptions] = Field(
        {}, description="{column: formula} or {column: {formula, family, link}}"
    )
    flexible: bool = Field(
        True, description="false keeps default equations to straight lines and treatment x mediator"
    )
    intervals: Literal["robust", "model"] = Field(
        "robust", description="robust (wider where the spread is not what the family says) or model"
    )
    interaction: bool | None = Field(
        None, description="false leaves treatment x mediator out of the default outcome equation"
    )
    priors: dict[Name, dict[Name, NormalPrior]] = Field(
        {}, description="{column: {coefficient: [mean, sd]}}, on the columns' own scale"
    )
    prior_scale: float = Field(1.0, gt=0, le=100, description="a factor on the sds of the default priors")
    missing: Literal["model", "drop"] = Field(
        "model", description="fill the gaps and use every row, or drop incomplete rows"
    )
    auxiliary: Names = Field((), description="a column that only helps to predict gaps; repeat for several")
    latent: dict[Name, Names] = Field(
        {}, description="{name: [item, ...]}: a variable that its items measure"
    )
    instrument: Name | None = Field(
        None, description="a column, such as a random offer, that acts only through the treatment"
    )
    cluster: Name | None = Field(None, description="the column that names each row's cluster")
    cluster_effects: Literal["correlated", "independent"] = Field(
        "correlated", description="correlated across equations, or independent"
    )
    strata: Name | None = Field(None, description="a survey's strata, within which cluster may be numbered")
    imputation: Name | None = Field(None, description="the column that numbers stacked imputations")
    weights: Name | None = Field(None, description="a column of sampling weights")
    prevalence: float | None = Field(
        None, gt=0, lt=1, description="the outcome's prevalence, in a case-control study"
    )
    inference: Literal["auto", "svi", "mcmc", "approximate"] = Field(
        "auto",
        description="svi, mcmc, auto (SVI, then MCMC if its check fails), or approximate (for a network)",
    )
    draws: int = Field(1000, ge=20, le=MAX_DRAWS, description="the number of posterior draws")
    seed: int = Field(0, ge=0, description="the same seed gives the same numbers")
    device: Annotated[str, BeforeValidator(str)] = Field("auto", description="auto, cpu, cuda or cuda:N")

    @property
    def has_follow_up(self) -> bool:
        """Whether an equation names an event or an entry."""
        return any(equation.event or equation.entry for equation in self.equations.values())

    @property
    def is_weighted(self) -> bool:
        """Whether its inference is design-based. Strata without weights weigh all rows alike."""
        return any(
            option is not None for option in (self.weights, self.prevalence, self.strata, self.instrument)
        )

    @model_validator(mode="after")
    def _combinations(self) -> Self:
        if self.auxiliary and self.missing == "drop":
            raise ValueError("auxiliary columns help to model gaps, so they cannot go with missing='drop'")
        if (self.weights or self.prevalence or self.strata) and self.intervals == "model":
            raise ValueError(
                "with weights, strata or prevalence the model's own intervals are arbitrary; use intervals='robust'"
            )
        if self.is_weighted and self.inference == "mcmc":
            raise ValueError(
                "with weights, strata, prevalence or an instrument the draws come from a bootstrap, so inference "
                "cannot be 'mcmc'"
            )
        return self


class Options(Question, FitOptions):
    """Everything that `mediate` takes besides the data."""

    treatment: Name = Field(description="the treatment's column")
    mediators: Names = Field(
        min_length=1, description="a mediator's column, or a pattern such as cg*; repeat for several"
    )
    blocks: dict[Name, Annotated[Names, Field(min_length=1)]] = Field(
        {}, description="{name: [mediator, ...]}: mediators whose effect is taken together"
    )
    sparse: bool | None = Field(
        None, description="a prior under which few mediators matter (default: if they are many for the rows)"
    )
    post_treatment: Names = Field((), description="a mediator-outcome confounder that the treatment affects")
    order: Names = Field((), description="the mediators and post_treatment in time order, if they alternate")
    estimator: Literal["model", "multiply_robust"] = Field(
        "model", description="model, or multiply_robust: a second opinion that needs no equations"
    )
    learner: str | None = Field(
        None, description="for multiply_robust: stack (the default), linear, boosting or forest"
    )

    @model_validator(mode="before")
    @classmethod
    def _blocks_as_mediators(cls, given: Any) -> Any:
        blocks = plain(given.get("mediators")) or given.get("blocks")
        if not isinstance(blocks, Mapping):
            return given
        if given.get("blocks") not in (None, blocks):
            raise ValueError("give the blocks once, as mediators or as blocks")
        return given | {
            "blocks": blocks,
            "mediators": [name for each in blocks.values() for name in listed(each)],
        }

    @model_validator(mode="after")
    def _estimator(self) -> Self:
        if self.instrument and self.graph:
            raise ValueError("instrument cannot go with graph in mediate; name the covariates, or use effect")
        if self.estimator == "model" and self.learner:
            raise ValueError("learner needs estimator='multiply_robust'")
        if self.estimator == "multiply_robust":
            self.check_without_equations()
            if self.interaction is False or self.device not in ("auto", "cpu"):
                name = "interaction" if self.interaction is False else "device"
                raise ValueError(f"{name} cannot go with estimator='multiply_robust'")
        return self


class PlanOptions(Options):
    """For one treatment of a plan, which may be the same on both sides."""
