"""Tests of a mediator's two paths that hold far out in the tails, where a screen needs them.

Each is a score test of the mediator's ranks, as normal scores, against a regression that leaves the mediator out. Its
variance comes from its own terms, so that a few extreme rows cannot make it large (Efron, 1969). That regression is the
same for all candidates, so a test costs a sort and a few products.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import rankdata
from torch import Tensor

from chirho_mediation.defaults.terms.sample import Sample, of_rows
from chirho_mediation.defaults.terms.working_model import Response, WorkingModel
from chirho_mediation.effects.estimands import split_effects
from chirho_mediation.effects.groups import lack_of_overlap
from chirho_mediation.effects.query import Query
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.chunks import order_of
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families.gaussian import Gaussian
from chirho_mediation.numerics.score_test import separate_tests
from chirho_mediation.numerics.tensor_least_squares import rough_dtype
from chirho_mediation.study.contrast import MAX_ARMS, Arms
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table

HEAVY_TAIL_KURTOSIS = 6.0  # of residuals; a normal's is 3
MAX_LOSS_BY_RANKS = 0.02  # how much more of the variance a regression of ranks may leave unexplained
FILLING_ROUNDS = 3  # each fills a candidate's gaps with its fitted values


class _NullModel(NamedTuple):
    """A regression without the mediator, on some of the table's rows."""

    rows: np.ndarray
    model: WorkingModel
    clusters: np.ndarray | None

    def p_values(self, scores: Tensor, seen: Tensor | None) -> Tensor:
        """Map normal scores, [candidates, rows], to [candidates]. `seen` marks the observed ones, if any has gaps."""
        rows = torch.as_tensor(self.rows, device=scores.device)
        root_weights = scores.new_tensor(self.model.root_weights)
        basis = scores.new_tensor(self.model.basis)
        residuals = scores.new_tensor(self.model.residuals)
        noise = scores.new_tensor(self.model.noise)
        z = (scores if len(rows) == scores.shape[-1] else scores[:, rows]) * root_weights
        fitted = z @ basis.T @ basis
        if seen is None:
            unexplained = z - fitted
        else:
            seen = seen[:, rows]
            for _ in range(FILLING_ROUNDS):
                z = z.where(seen, fitted)
                fitted = z @ basis.T @ basis
            unexplained = (z - fitted) * seen
        if self.clusters is None:
            variance = unexplained.square() @ noise.square().expand(len(rows))
        else:
            index = torch.as_tensor(self.clusters, device=z.device)
            by_cluster = unexplained.new_zeros(len(z), self.clusters.max() + 1)
            by_cluster.index_add_(1, index, unexplained * residuals)
            variance = by_cluster.square().sum(-1)
        varies = unexplained.square().sum(-1) > 1e-8 * z.square().sum(-1)
        return separate_tests((unexplained @ residuals).double(), variance.double() + 1e-300, varies).p_value


class PathTests:
    """There is a test for each contrast and each unordered level. `keys` gives each `tnie` the number of its test."""

    def __init__(self, fit: Fit, query: Query, table: Table, sampling: Sampling) -> None:
        """`table` has the columns of the fit, and may have other rows."""
        roles = fit.roles
        self.keys: dict[str, int] = {}
        # For each test, the null models of the path to the mediator and of the path from it.
        self.nulls: list[tuple[list[_NullModel], list[_NullModel]]] = []
        self.sampling = sampling if sampling.weights is not None else Sampling()
        self.table = table
        self.treatment = table[roles.treatment]
        self.has_arms = bool(self.treatment.levels) or len(self.treatment.distinct) <= MAX_ARMS
        people = query.everyone or query.people[0]
        if len(query.people) > 1 and not query.everyone:
            return
        in_group = [table[name].values == value for name, value in people.among.items()]
        self.is_eligible = np.all([~self.treatment.gaps, *in_group], 0)
        plans = {plan.column: plan for plan in fit.analysis.equations}
        (mediator,) = (plans[name] for name in roles.mediators)
        outcome = plans[roles.outcome]
        if mediator.column not in outcome.parents:  # then there is no effect to test
            return
        confounders = replace(_without(mediator, {*roles.modelled, roles.treatment}).formula, offset=None)
        of_treatment = EquationPlan(roles.treatment, confounders, Gaussian)
        of_outcome = _without(outcome, {mediator.column})
        has_interaction = any(
            {roles.treatment, mediator.column} <= set(columns_of(*term)) for term in outcome.formula.terms
        )
        by_level = not outcome.family.traits.ordered
        for arms in query.contrasts:
            if lack_of_overlap(table, roles, arms, people.at, people.among):
                continue
            # A mediator that is fixed in one arm is moved by design, so that path needs no test.
            to_mediator = [] if mediator.point_masses else self._treatment_nulls(of_treatment, arms)
            # With an interaction, `tnie` depends on the mediator's slope among the treated only.
            arm = arms.treated if has_interaction and self.has_arms and not arms.is_shift else None
            for number, readout in enumerate(query.readouts):
                if by_level or number == 0:
                    level = table[roles.outcome].distinct[readout.level or 0] if by_level else None
                    self.nulls.append((to_mediator, self._outcome_nulls(of_outcome, arm, level)))
                key = split_effects(roles, arms, query.question.disparity)["tnie"].key
                key = readout.tagged(key).tagged("dose", query.dose_tag(arms))
                self.keys[str(key)] = len(self.nulls) - 1

    def __call__(self, candidates: Tensor) -> Tensor:
        """Map values [candidates, rows] to the two paths' p-values, [candidates, tests, 2]."""
        seen = ~candidates.isnan()
        scores = _normal_scores(candidates, seen)
        seen_if_gaps = None if seen.all() else seen
        p_values = candidates.new_zeros(len(candidates), len(self.nulls), 2)
        for number, paths in enumerate(self.nulls):
            for path, nulls in enumerate(paths):
                if nulls:  # Bonferroni's correction for several
                    smallest = torch.stack([null.p_values(scores, seen_if_gaps) for null in nulls]).amin(0)
                    p_values[:, number, path] = (smallest * len(nulls)).nan_to_num(1.0).clamp(max=1)
        return p_values

    def _treatment_nulls(self, plan: EquationPlan, arms: Arms) -> list[_NullModel]:
        """Regress the treatment on the confounders: by a logit for two arms, and linearly for a dose."""
        sample = Sample(plan, self.table, self.sampling)
        (response,) = sample.responses
        x = sample.values[plan.column]
        if not (self.has_arms and arms.occur_in(self.treatment)):
            return [self._null(sample, response, np.ones(len(x), dtype=bool))]
        response = Response(1.0 * (x == arms.treated), "logit", response.weights, is_binary=True)
        return [self._null(sample, response, np.isin(x, [arms.control, arms.treated]))]

    def _outcome_nulls(self, plan: EquationPlan, arm: float | None, level: float | None) -> list[_NullModel]:
        """Regress the outcome, or the indicator of one `level`, on all but the mediator, in one `arm` or in all."""
        sample = Sample(plan, self.table, self.sampling)
        responses = sample.responses
        x = self.treatment.values[sample.rows]
        if level is not None:
            weights = sample.sampling.weights_of(np.arange(sample.count))
            responses = [
                Response(1.0 * (sample.values[plan.column] == level), "logit", weights, is_binary=True)
            ]
        rows = x == arm if arm in self.treatment.distinct else np.ones(len(x), dtype=bool)
        return [self._null(sample, response, rows) for response in responses]

    def _null(self, sample: Sample, response: Response, rows: np.ndarray) -> _NullModel:
        rows = rows & self.is_eligible[sample.rows] & (response.weights > 0)
        sampling = of_rows(sample.sampling, rows)
        response = response.take(rows)
        design = sample.design(sample.plan.formula)[1][:, rows]
        model = WorkingModel(response, design, sampling)
        if response.link == "identity" and _kurtosis(model.residuals) > HEAVY_TAIL_KURTOSIS:
            # A few extreme outcomes would be all that the test sees. Use their ranks, if those fit no worse.
            scores = ndtri((rankdata(response.y) - 0.5) / len(response.y))
            ranked = WorkingModel(replace(response, y=scores), design, sampling)
            unexplained = np.var(model.residuals) / np.var(response.y)
            unexplained_in_ranks = np.var(ranked.residuals) / np.var(scores)
            if unexplained_in_ranks < unexplained + MAX_LOSS_BY_RANKS:
                model = ranked
        return _NullModel(np.flatnonzero(sample.rows)[rows], model, sampling.clusters)


def _kurtosis(x: np.ndarray) -> float:
    return float(np.mean(x**4) / (np.mean(x**2) ** 2 + 1e-300))


def _without(plan: EquationPlan, names: set[str]) -> EquationPlan:
    terms = tuple(term for term in plan.formula.terms if names.isdisjoint(columns_of(*term)))
    return replace(
        plan, formula=replace(plan.formula, terms=terms or ((),), varying=()), zero=None, per_cluster=False
    )


def _normal_scores(x: Tensor, seen: Tensor) -> Tensor:
    """Map [candidates, rows] to normal scores of their mid-ranks, in single precision and up to scale. A gap gets 0."""
    x = x.nan_to_num(torch.inf)  # so that gaps sort last
    order = order_of(x)
    ordered = x.gather(-1, order)
    ranks = torch.arange(x.shape[-1], device=x.device, dtype=rough_dtype(x.device)).expand(x.shape)
    tied = (ordered[:, 1:] == ordered[:, :-1]) & ordered[:, 1:].isfinite()
    if tied.any():  # a run of equal values shares the mean of its first and last rank
        equals_previous = torch.nn.functional.pad(tied, (1, 0))
        equals_next = torch.nn.functional.pad(tied, (0, 1))
        first = ranks.masked_fill(equals_previous, 0).cummax(-1).values
        last = ranks.masked_fill(equals_next, torch.inf).flip(-1).cummin(-1).values.flip(-1)
        ranks = (first + last) / 2
    scores = ((2 * ranks + 1) / seen.sum(-1, keepdim=True) - 1).erfinv_()
    return torch.empty_like(scores).scatter_(-1, order, scores).where(seen, 0.0)
