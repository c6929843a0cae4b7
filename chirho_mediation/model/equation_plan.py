"""All the choices that make one equation, before it is built on the rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from chirho_mediation.model.families.family import Family
from chirho_mediation.model.point_masses import PointMass
from chirho_mediation.model.times import Times
from chirho_mediation.study.clusters import with_means
from chirho_mediation.study.equation_options import NormalPrior
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula, Term
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table


@dataclass(frozen=True)
class EquationPlan:
    column: str
    formula: Formula
    family: type[Family]
    # The parts of the formula that the fit averages over, each with its prior chance.
    optional: Mapping[str, float] = field(default_factory=dict)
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

    @property
    def form(self) -> tuple[object, ...]:
        """What the defaults may choose of it. On the same rows, plans of one form give the same equation."""
        time_varying = self.times.time_varying if self.times else None
        return (
            self.column,
            self.formula.text,
            tuple(self.optional.items()),
            self.family,
            self.origin,
            self.variance_by_arm,
            self.observed_noise,
            self.bands,
            time_varying.text if time_varying else "",
        )

    def with_formula(self, text: str, table: Table) -> "EquationPlan":
        return replace(self, formula=parse_formula(text, self.column, table.resolve))

    def with_terms(self, terms: Iterable[str], table: Table) -> "EquationPlan":
        return self.with_formula(" + ".join([self.formula.text, *terms]), table)


def with_cluster_means(study: Study, plans: Sequence[EquationPlan]) -> Study:
    """Give each table a column for each cluster mean that the equations read."""
    calls = dict.fromkeys(call for plan in plans for call in plan.formula.means)
    return study.with_tables(
        lambda table: with_means(table, calls, study.sampling.clusters, study.roles, list(study.gaps))
    )
