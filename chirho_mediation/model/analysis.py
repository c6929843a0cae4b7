"""An analysis: every choice that was made, before anything is fitted."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.user.program import Program
from chirho_mediation.model.user.site import SiteNode
from chirho_mediation.notes import Note
from chirho_mediation.study.demands import Demands
from chirho_mediation.study.identification import Identification
from chirho_mediation.study.question import Question
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.stated import Settings, Stated
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table


class Restraint(IntEnum):
    """How far the default equations are held back. Each step includes those before it."""

    NONE = 0
    OWN_SCALES = 1  # no mediator changes its family
    STRAIGHT_PATHS = 2  # of the terms that read the treatment or a mediator, only their product is added
    PLAIN = 3  # only what the question demands is added


@dataclass(frozen=True, eq=False)
class Analysis:
    """All that an estimator is told. To refit under another choice, replace a field."""

    study: Study
    question: Question
    settings: Settings
    stated: Stated
    demands: Demands  # what the question demands of the equations
    features: frozenset[str]  # those that its estimator must support
    equations: tuple[EquationPlan, ...] = ()  # in causal order
    reasons: tuple[str, ...] = ()  # for what the defaults took for sure, where that probably matters
    restraint: Restraint = Restraint.NONE
    # If the terms were chosen on a table with its gaps filled, the fills take their levels and knots from that one.
    chosen_on: Table | None = None
    sites: tuple[SiteNode, ...] = ()  # of a user's module, in place of equations
    identification: Identification | None = None  # of a total effect
    reduced_form: "Analysis | None" = None  # of an instrument's effects on the treatment and the outcome
    notes: tuple[Note, ...] = ()  # on the equations and the graph

    @property
    def roles(self) -> Roles:
        return self.study.roles

    @property
    def table(self) -> Table:
        return self.study.table

    @property
    def program(self) -> Program | None:
        return self.sites[0].shared.program if self.sites else None

    @property
    def is_searched(self) -> bool:
        """Whether the data chose the terms of every equation."""
        return self.stated.flexible and not self.stated.has_formulas_or_priors

    @property
    def can_be_restrained(self) -> bool:
        """Whether the data chose the terms of any equation that gives the effects."""
        return self.settings.estimator == "equations" and any(plan.flexible for plan in self.equations)

    def with_roles(self, **changes: Any) -> "Analysis":
        return self.with_study(roles=replace(self.roles, **changes))

    def with_study(self, **changes: Any) -> "Analysis":
        return replace(self, study=replace(self.study, **changes))

    def with_settings(self, **changes: Any) -> "Analysis":
        return replace(self, settings=replace(self.settings, **changes))

    def has_the_model_of(self, other: "Analysis") -> bool:
        """Whether it would be fitted as another analysis of the same table would, whatever their questions."""
        return (
            self.roles == other.roles
            and np.array_equal(self.table.places, other.table.places)
            and self.settings.estimator == other.settings.estimator
            and self.demands.item_reliabilities == other.demands.item_reliabilities
            and [plan.form for plan in self.equations] == [plan.form for plan in other.equations]
        )
