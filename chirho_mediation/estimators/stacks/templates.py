"""One ordinary fit, whose model and notes a whole stack of analyses shares."""

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from chirho_mediation.defaults.choose import with_equations
from chirho_mediation.defaults.filling.setting import Setting
from chirho_mediation.defaults.terms.written import terms_notes
from chirho_mediation.effects.groups import lack_of_overlap
from chirho_mediation.effects.query import Outline, People, Query
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.answer import answer
from chirho_mediation.estimators.estimator import CONTRASTS, DESIGNS, GROUPS, NO_EXTRAS, SCALES
from chirho_mediation.estimators.structural.assembly import assemble
from chirho_mediation.estimators.structural.fitting import fit_assembled
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.model.stack import distinct_values
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.study.features import CENSORING, GPU
from chirho_mediation.study.moderator import moderator_values
from chirho_mediation.study.question import Question
from chirho_mediation.study.stated import Settings
from chirho_mediation.tables.column import Table

MAX_STACKED_MEDIATORS = 4
FEW_DRAWS = 100  # of a template, whose own effects are only looked at for their caveats
# Any other feature needs a model or a refit of each analysis's own.
SUPPORTED = frozenset(
    {*DESIGNS, *CONTRASTS, *SCALES, *GROUPS, *NO_EXTRAS, GPU, "missing='drop'", "inference='svi'"}
    | {"equations", "prior_scale", "interaction", "interaction=False", "intervals='model'"}
    | {CENSORING, "horizon", "scale='hazard_ratio'", "shift", "average_over='sample'", "disparity"}
    | {"blocks", "post_treatment", "controlled", "via", "ordered", "worlds"}
)


def could_stack(features: Set[str], mediators: int) -> bool:
    return features <= SUPPORTED and mediators <= MAX_STACKED_MEDIATORS


def searched(analysis: Analysis) -> Analysis:
    """Give an analysis its equations. The note is on the sure terms: a stack weighs the optional ones itself."""
    with isolated():
        chosen = with_equations(analysis)
    return replace(chosen, notes=(*chosen.notes, *terms_notes(chosen)))


def choices_of(chosen: Analysis) -> Hashable:
    """What `searched` analyses must have in common to share a stack: their equations, and the notes on them."""
    forms = tuple(
        (frozenset(plan.formula.terms), frozenset(plan.optional.items()), _apart_from_terms(plan))
        for plan in chosen.equations
    )
    return forms, frozenset(note.code for note in chosen.notes)


def _apart_from_terms(plan: EquationPlan) -> Hashable:
    """Its formula's text has the terms in the order in which they were found, which is of no account."""
    return replace(plan, formula=replace(plan.formula, text=""), optional={}).form


@dataclass(frozen=True, eq=False)
class Template:
    fit: Fit
    settings: Settings  # of the stack
    query: Query
    # Analyses that are to be averaged must not share the error of their draws.
    independent_draws: bool = False

    @classmethod
    def of(cls, analysis: Analysis, placeholders: Sequence[str]) -> "Template":
        """The analysis has no equations yet. The `placeholders` choose no terms: the stack has other values there."""
        rough = analysis.with_roles(placeholders=tuple(placeholders)).with_settings(
            draws=FEW_DRAWS, device="cpu"
        )
        with isolated():
            fit = fit_assembled(assemble(searched(rough)))
        return cls(fit, analysis.settings, Query(Outline.of(fit), analysis.question))

    def with_terms_of(self, chosen: Analysis) -> "Template":
        """Return the template of the same rows under the equations of another analysis, which is `searched`."""
        analysis = replace(
            self.fit.analysis, equations=chosen.equations, reasons=chosen.reasons, notes=chosen.notes
        )
        with isolated():
            fit = fit_assembled(assemble(analysis))
        return replace(self, fit=fit, query=Query(Outline.of(fit), analysis.question))

    @property
    def question(self) -> Question:
        return self.query.question

    @property
    def model(self) -> StructuralModel:
        return self.fit.model

    @cached_property
    def setting(self) -> Setting:
        """For filling the analyses' gaps."""
        fit = self.fit
        return Setting.of(fit.table, fit.roles, fit.sampling, fit.analysis.equations, fit.table_of(0))

    @cached_property
    def is_usable(self) -> bool:
        """Whether the data determine every effect, and each equation stands alone with a row for each row."""
        nodes = self.model.nodes.values()
        fit = self.fit
        if parallel_nodes(fit.model) or any(node.equation.per_cluster for node in nodes):
            return False
        if any(plan.formula.means for plan in fit.analysis.equations):  # they would be the template's own
            return False
        if not self.is_by_group and all(
            prior.null_space is None for node in nodes for prior in node.priors.values()
        ):
            return True
        return all(note.code != "not_determined" for note in answer(fit, self.question).notes)

    def has_levels_of(self, columns: Mapping[str, Tensor]) -> Tensor:
        """Mark the analyses of other rows that have the same levels, [analyses]. Columns are [analyses, 1, rows]."""
        like = next(iter(columns.values()))
        marks = like.new_ones(len(like), dtype=torch.bool)
        for name in self._by_level:
            levels = like.new_tensor(self.fit.table[name].distinct)
            marks &= (distinct_values(columns[name][:, 0], len(levels)) == levels).all(-1)
        return marks

    @property
    def is_by_group(self) -> bool:
        return self.query.people != [People()]

    def has_groups_of(self, table: Table) -> bool:
        """Whether an analysis of other rows has the same groups of people, and both arms in each."""
        if self.question.moderator and len(self.moderator_values(table)) != len(self.query.people):
            return False
        return not any(
            lack_of_overlap(table, self.fit.roles, arms, people.at, people.among)
            for arms, people in product(self.query.contrasts, self.query.people)
        )

    def has_terms_of(self, analysis: Analysis) -> bool:
        """Whether an analysis with no equations yet would make the same choices."""
        try:
            return choices_of(searched(analysis)) == choices_of(self.fit.analysis)
        except MediationError:
            return False

    def differs_only_in_terms(self, chosen: Analysis) -> bool:
        return all(
            _apart_from_terms(plan) == _apart_from_terms(ours)
            for plan, ours in zip(chosen.equations, self.fit.analysis.equations, strict=True)
        )

    def moderator_values(self, table: Table) -> list[float]:
        """Those at which an analysis of other rows gives its effects."""
        column = table[self.query.moderator]
        try:
            return [column.encode(value, "at") for value in moderator_values(column, self.question)]
        except MediationError:  # on its own, it gets the message
            return []

    @cached_property
    def _by_level(self) -> set[str]:
        equations = self.model.equations.values()
        names = {factor.columns[0] for equation in equations for factor in equation.factors if factor.levels}
        names |= {equation.name for equation in equations if equation.support}
        if self.question.subgroups:
            names |= self.query.people[0].among.keys()
        return names
