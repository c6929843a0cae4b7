"""One ordinary fit, whose model and notes a whole stack of analyses shares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import numpy as np
import torch

from chirho_mediation.assembly import assemble
from chirho_mediation.checks.departures import departure_notes
from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.checks.survival import hazard_notes
from chirho_mediation.filling.setting import Setting
from chirho_mediation.fitting import FEW_DRAWS, fit_assembled, fitted_plans
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.sensitivity.refit import split_under
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import cluster_columns
from chirho_mediation.study import Study
from chirho_mediation.tables.column import Table
from chirho_mediation.worlds.answer import answer, draws_notes, identification_notes
from chirho_mediation.worlds.groups import lack_of_overlap
from chirho_mediation.worlds.query import Outline, Query
from chirho_mediation.worlds.summary import Effect

_ALONE = (
    *("graph", "latent", "instrument", "imputation", "auxiliary", "priors", "sparse", "order"),
    *("rho", "rho_prior", "reliability", "missing_shift", "moderator", "standardize"),
)


def could_stack(options: Options) -> bool:
    """The others need a model or a refit of their own."""
    has_effects = cluster_columns(options) and not options.is_weighted
    is_usual = (
        options.estimator == "model" and options.inference in ("auto", "svi") and len(options.mediators) <= 4
    )
    return is_usual and not has_effects and not any(getattr(options, name) for name in _ALONE)


@dataclass(frozen=True, eq=False)
class Template:
    fit: Fit
    options: Options
    query: Query
    own_noise: bool = (
        False  # its analyses are to be averaged, so they must not share the error of their draws
    )

    @classmethod
    def of(cls, study: Study, stand_ins: Sequence[str]) -> "Template":
        """The `stand_ins` choose no terms, since the analyses have other values there."""
        rough = study.options.model_copy(update={"draws": FEW_DRAWS, "device": "cpu"})
        with isolated():
            roles = replace(study.roles, stand_ins=tuple(stand_ins))
            assembled = assemble(replace(study, roles=roles, options=rough), torch.device("cpu"))
            fit = fit_assembled(assembled)
        return cls(fit, study.options, Query(Outline.of(fit), study.options))

    @property
    def model(self) -> StructuralModel:
        return self.fit.model

    @cached_property
    def setting(self) -> Setting:
        """For filling the analyses' gaps."""
        fit = self.fit
        return Setting.of(fit.table, fit.roles, fit.sampling, fitted_plans(fit), fit.table_of(0))

    @cached_property
    def is_usable(self) -> bool:
        """Whether the data determine every effect, and each equation stands alone with a row for each row."""
        nodes, fit = self.model.nodes.values(), self.fit
        if parallel_nodes(fit.model) or any(node.equation.per_cluster for node in nodes):
            return False
        by_group = self.options.at or self.options.among or self.options.subgroups
        if not by_group and all(prior.null_space is None for node in nodes for prior in node.priors.values()):
            return True
        return all(note.code != "not_determined" for note in answer(fit, self.options).notes)

    def suits(self, table: Table) -> bool:
        """Whether an analysis of other rows has the same levels and groups, and both arms in each group."""
        if not all(
            np.array_equal(table[name].distinct, self.fit.table[name].distinct) for name in self._by_level
        ):
            return False
        return not any(
            lack_of_overlap(table, self.fit.roles, arms, people.at, people.among)
            for arms, people in product(self.query.contrasts, self.query.people)
        )

    @cached_property
    def _by_level(self) -> set[str]:
        equations = self.model.equations.values()
        names = {factor.columns[0] for equation in equations for factor in equation.factors if factor.levels}
        names |= {equation.name for equation in equations if equation.support}
        if self.options.subgroups:
            names |= self.query.people[0].among.keys()
        return names

    @cached_property
    def question_notes(self) -> list[Note]:
        options = self.options
        return [
            *identification_notes(self.fit.roles, options),
            *self.query.notes,
            *draws_notes(options.draws, options.level),
        ]

    @cached_property
    def notes(self) -> list[Note]:
        """Those that hold for every analysis of the same rows."""
        fit, effects_of = self.fit, partial(split_under, question=self.options)

        def effects() -> Iterator[Effect]:
            yield from effects_of(fit)

        return [
            *fit.notes,
            *overlap_notes(fit, self.query.contrasts),
            *departure_notes(fit, effects(), effects_of),
            *hazard_notes(fit),
            *self.question_notes,
        ]
