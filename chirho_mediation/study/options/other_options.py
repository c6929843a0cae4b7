"""The options of `effect`, `attribute`, `decompose`, `batch` and `power`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chirho_mediation.study.checked import (
    Accepts,
    Assignment,
    Checked,
    Name,
    Names,
    Value,
    Values,
    as_builtin,
    listed,
)
from chirho_mediation.study.options.options import FitOptions, Options, TotalOptions
from chirho_mediation.study.question import Question, Reliability, Shifts, Summary


class EffectOptions(Summary, FitOptions):
    """Everything that `effect` takes besides the data."""

    treatment: Names = Field(min_length=1, description="the treatment's column; repeat for a plan over time")
    control: Values = Field((), description="the value to compare against; one, or one for each treatment")
    treated: Values = Field(
        (), description="the value whose effect is wanted; one, or one for each treatment"
    )
    policy: str | Assignment | None = Field(
        None, description="whom to treat: a comparison such as 'age > 50', or {column: value}"
    )
    reliability: dict[Name, Reliability] | None = Field(
        None, description="{column: the share of its variance that is not measurement error}"
    )
    missing_shift: Shifts = Field({}, description=Question.model_fields["missing_shift"].description)

    @model_validator(mode="after")
    def _one_value_each(self) -> Self:
        if {len(self.control), len(self.treated)} - {0, 1, len(self.treatment)}:
            raise ValueError("control and treated take one value, or one for each treatment")
        if self.control and self.control == self.treated:
            raise ValueError("control and treated are the same")
        return self

    def starting_with(self, first: str, **changes: Any) -> TotalOptions:
        """Return the options of the analysis whose first treatment is this one."""
        arms = {name: self._arms_of(name) for name in self.treatment}
        control, treated = arms.pop(first)
        resolved = {"treatment": first, "control": control, "treated": treated, "later_treatments": arms}
        return TotalOptions.checked(dict(self) | resolved | changes)

    def _arms_of(self, treatment: str) -> tuple[Value | None, Value | None]:
        position = self.treatment.index(treatment)
        control = self.control[position % len(self.control)] if self.control else None
        treated = self.treated[position % len(self.treated)] if self.treated else None
        return control, treated


AnyOptions = Options | EffectOptions


class Counts(Checked):
    """The events and the size of each arm."""

    treated: Annotated[tuple[int, int], BeforeValidator(as_builtin)]
    control: Annotated[tuple[int, int], BeforeValidator(as_builtin)]

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if not all(0 <= events <= size > 0 for events, size in (self.treated, self.control)):
            raise ValueError("each arm is [events, n], with n above 0 and events from 0 to n")
        return self


class AttributionOptions(Checked):
    """What `attribute` takes."""

    observational: Counts | None = Field(
        None, description="{treated: [events, n], control: [events, n]} among people who chose"
    )
    experimental: Counts | None = Field(None, description="the same from a randomised trial")
    monotonic: bool = Field(False, description="the treatment prevents the outcome in nobody")
    exogenous: bool = Field(False, description="nothing confounds the observational study")
    level: float = Field(0.95, gt=0, lt=1, description="the probability that an interval holds")
    seed: int = Field(0, ge=0, description="the same seed gives the same numbers")

    @model_validator(mode="after")
    def _studies(self) -> Self:
        if not (self.observational or self.experimental):
            raise ValueError("give observational or experimental counts, or both")
        if self.exogenous and self.experimental:
            raise ValueError(
                "exogenous lets an observational study stand for an experiment, so it cannot go with one"
            )
        return self


class BatchOptions(Checked):
    """What `batch` takes besides the options of `mediate`."""

    vary: dict[str, Annotated[tuple[Any, ...], BeforeValidator(listed), Field(min_length=1)]] = Field(
        {}, description="{option: [value, ...]}: every combination is run"
    )
    by: Name | None = Field(None, description="a column whose groups are analysed apart")
    posteriors: Annotated[int, Field(ge=0)] | Literal["all"] | None = Field(
        None,
        description="how many of a screen's strongest candidates get effects, or all (default: up to 5,000)",
    )
    out: Annotated[Path | None, Accepts("str | PathLike[str]")] = Field(
        None, description="a folder that keeps finished work, so that the batch can resume"
    )
    workers: int | None = Field(
        None, ge=1, le=1024, description="start this many Dask workers on this machine"
    )
    scheduler: str | None = Field(None, description="the address of your own Dask scheduler")

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.workers and self.scheduler:
            raise ValueError("workers starts a cluster, so it cannot go with scheduler")
        return self


class PowerOptions(Checked):
    """What `power` takes besides the options of `mediate`."""

    rows: Annotated[tuple[Annotated[int, Field(ge=10, le=10**7)], ...], BeforeValidator(listed)] = Field(
        min_length=1, description="the sample sizes"
    )
    studies: int = Field(200, ge=1, le=100_000, description="how many studies to simulate at each size")
