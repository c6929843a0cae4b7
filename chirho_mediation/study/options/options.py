"""The options of `mediate`. Each has one name as a Python keyword, a YAML key and a command-line flag."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chirho_mediation.study.checked import (
    Accepts,
    Checked,
    Name,
    Names,
    Value,
    Values,
    as_builtin,
    listed,
)
from chirho_mediation.study.equation_options import EquationOptions, NormalPrior
from chirho_mediation.study.question import MAX_DRAWS, Question, TotalQuestion


def _graph(source: Any) -> str | None:
    if source is None:
        return None
    from chirho_mediation.study.graph.dagitty import graph_text  # networkx is slow to load, and seldom needed

    return graph_text(source)


def _line_ranges(given: Any) -> Any:
    """Write each entry as `first-last`, whether it was 7, "122-130" or "7, 122-130"."""
    ranges = []
    parts = [part for entry in listed(given) for part in str(entry).split(",")]
    for part in parts:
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
    skip_lines: Annotated[
        tuple[str, ...], BeforeValidator(_line_ranges), Accepts("int | str | Iterable[int | str]")
    ] = Field((), description="a line that is not data, or a range such as 122-130; repeat for several")


class FitOptions(ReadingOptions):
    """What `mediate` and `effect` share about the model and its fit."""

    outcome: Name = Field(description="the outcome's column")
    covariates: Names = Field((), description="a column to adjust for; repeat for several")
    graph: Annotated[str | None, BeforeValidator(_graph), Accepts("object")] = Field(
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
        None,
        description="true puts treatment x mediator in for sure and false leaves it out; by default it is averaged",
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
    device: Annotated[str, BeforeValidator(str), Accepts("object")] = Field(
        "auto", description="auto, cpu, cuda or cuda:N"
    )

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


class Options(Question, FitOptions):
    """Everything that `mediate` takes besides the data."""

    treatment: Name = Field(description="the treatment's column")
    mediators: Annotated[Names, Accepts("str | Iterable[str] | Mapping[str, Iterable[str]]")] = Field(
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
    learner: Annotated[str | None, Accepts("object")] = Field(
        None,
        description="for multiply_robust: stack (the default), linear, boosting, forest, or a scikit-learn estimator",
    )

    @model_validator(mode="before")
    @classmethod
    def _blocks_as_mediators(cls, given: Any) -> Any:
        blocks = as_builtin(given.get("mediators")) or given.get("blocks")
        if not isinstance(blocks, Mapping):
            return given
        if given.get("blocks") not in (None, blocks):
            raise ValueError("give the blocks once, as mediators or as blocks")
        mediators = [name for members in blocks.values() for name in listed(members)]
        return given | {"blocks": blocks, "mediators": mediators}

    @model_validator(mode="after")
    def _learner(self) -> Self:
        if self.estimator == "model" and self.learner:
            raise ValueError("learner needs estimator='multiply_robust'")
        return self


class TotalOptions(TotalQuestion, Options):
    """The options of `effect`, for its first treatment. Its `mediators` are only steps on the way to the outcome."""

    mediators: Names = ()
