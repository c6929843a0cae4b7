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
from chirho_mediation.study.contrast import MAX_ARMS, Arms
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table

HEAVY_TAILS = 6.0  # the kurtosis of residuals; a normal's is 3
AS_GOOD = 0.02  # in the share of variance that a regression leaves
REFILLS = 3  # rounds that fill a candidate's gaps with its fitted values


class _Null(NamedTuple):
    """A regression without the mediator, on some of the table's rows."""

    rows: np.ndarray
    model: WorkingModel
    clusters: np.ndarray | None

    def p_values(self, scores: Tensor, seen: Tensor | None) -> Tensor:
        model, rows = self.model, torch.as_tensor(self.rows, device=scores.device)
        roots, basis, residuals, noise = map(
            scores.new_tensor, (model.root_weights, model.basis, model.residuals, model.noise)
        )
        z = (scores if len(rows) == scores.shape[-1] else scores[:, rows]) * roots
        fitted = z @ basis.T @ basis
        for _ in range(0 if seen is None else REFILLS):
            z = z.where(seen[:, rows], fitted)  # type: ignore[index]
            fitted = z @ basis.T @ basis
        left = z - fitted if seen is None else (z - fitted) * seen[:, rows]
        if self.clusters is None:
            variance = left.square() @ noise.square().expand(len(rows))
        else:
            index = torch.as_tensor(self.clusters, device=z.device)
            variance = left.new_zeros(len(z), self.clusters.max() + 1).index_add_(1, index, left * residuals)
            variance = variance.square().sum(-1)
        varies = left.square().sum(-1) > 1e-8 * z.square().sum(-1)
        return separate_tests((left @ residuals).double(), variance.double() + 1e-300, varies).p_value


class PathTests:
    """There is a test for each contrast and each unordered level. `keys` gives each `tnie` its own."""

    def __init__(self, fit: Fit, query: Query, table: Table, sampling: Sampling) -> None:
        """`table` has the columns of the fit, and may have other rows."""
        roles, plans = fit.roles, {plan.column: plan for plan in fit.analysis.equations}
        self.keys: dict[str, int] = {}
        self.nulls: list[tuple[list[_Null], list[_Null]]] = []
        self.sampling = sampling if sampling.weights is not None else Sampling()
        self.table, self.treatment = table, table[roles.treatment]
        self.has_arms = bool(self.treatment.levels) or len(self.treatment.distinct) <= MAX_ARMS
        people = query.everyone or query.people[0]
        if len(query.people) > 1 and not query.everyone:
            return
        self.inside = np.all(
            [~self.treatment.gaps, *(table[n].values == x for n, x in people.among.items())], 0
        )
        (mediator,), outcome = (plans[name] for name in roles.mediators), plans[roles.outcome]
        if mediator.column not in outcome.parents:  # then there is no effect to test
            return
        confounders = replace(_without(mediator, {*roles.modelled, roles.treatment}).formula, offset=None)
        of_treatment = EquationPlan(roles.treatment, confounders, Gaussian)
        is_crossed = any(
            {roles.treatment, mediator.column} <= set(columns_of(*t)) for t in outcome.formula.terms
        )
        by_level = not outcome.family.traits.ordered
        for arms in query.contrasts:
            if lack_of_overlap(table, roles, arms, people.at, people.among):
                continue
            first = [] if mediator.point_masses else self._first(of_treatment, arms)
            for number, readout in enumerate(query.readouts):
                if by_level or not number:
                    level = table[roles.outcome].distinct[readout.level or 0] if by_level else None
                    arm = arms.treated if is_crossed and self.has_arms and not arms.is_shift else None
                    self.nulls.append((first, self._second(_without(outcome, {mediator.column}), arm, level)))
                key = split_effects(roles, arms, query.question.disparity)["tnie"].key
                key = readout.tagged(key).tagged("dose", query.dose_tag(arms))
                self.keys[str(key)] = len(self.nulls) - 1

    def __call__(self, candidates: Tensor) -> Tensor:
        """Map values [candidates, rows] to the two paths' p-values, [candidates, tests, 2]."""
        seen = ~candidates.isnan()
        scores, gaps = _normal_scores(candidates, seen), None if seen.all() else seen
        found = candidates.new_zeros(len(candidates), len(self.nulls), 2)
        for number, paths in enumerate(self.nulls):
            for path, nulls in ((path, nulls) for path, nulls in enumerate(paths) if nulls):
                least = torch.stack([null.p_values(scores, gaps) for null in nulls]).amin(0)
                found[:, number, path] = (least * len(nulls)).nan_to_num(1.0).clamp(max=1)
        return found

    def _first(self, plan: EquationPlan, arms: Arms) -> list[_Null]:
        sample = Sample(plan, self.table, self.sampling)
        (response,), x = sample.responses, sample.values[plan.column]
        if not (self.has_arms and arms.occur_in(self.treatment)):
            return [self._null(sample, response, np.ones(len(x), dtype=bool))]
        response = Response(1.0 * (x == arms.treated), "logit", response.weights, is_binary=True)
        return [self._null(sample, response, np.isin(x, [arms.control, arms.treated]))]

    def _second(self, plan: EquationPlan, arm: float | None, level: float | None) -> list[_Null]:
        sample = Sample(plan, self.table, self.sampling)
        responses, x = sample.responses, self.treatment.values[sample.rows]
        if level is not None:
            weights = sample.sampling.weights_of(np.arange(sample.count))
            responses = [
                Response(1.0 * (sample.values[plan.column] == level), "logit", weights, is_binary=True)
            ]
        rows = x == arm if arm in self.treatment.distinct else np.ones(len(x), dtype=bool)
        return [self._null(sample, response, rows) for response in responses]

    def _null(self, sample: Sample, response: Response, rows: np.ndarray) -> _Null:
        rows = rows & self.inside[sample.rows] & (response.weights > 0)
        sampling = of_rows(sample.sampling, rows)
        response, design = response.take(rows), sample.design(sample.plan.formula)[1][:, rows]
        model = WorkingModel(response, design, sampling)
        if response.link == "identity" and _kurtosis(model.residuals) > HEAVY_TAILS:
            # A few extreme outcomes would be all that the test sees. Their ranks stand in, if those fit no worse.
            scores = ndtri((rankdata(response.y) - 0.5) / len(response.y))
            ranked = WorkingModel(replace(response, y=scores), design, sampling)
            if (
                np.var(ranked.residuals) / np.var(scores)
                < np.var(model.residuals) / np.var(response.y) + AS_GOOD
            ):
                model = ranked
        return _Null(np.flatnonzero(sample.rows)[rows], model, sampling.clusters)


def _kurtosis(x: np.ndarray) -> float:
    return float(np.mean(x**4) / (np.mean(x**2) ** 2 + 1e-300))


def _without(plan: EquationPlan, names: set[str]) -> EquationPlan:
    terms = tuple(term for term in plan.formula.terms if names.isdisjoint(columns_of(*term)))
    return replace(
        plan, formula=replace(plan.formula, terms=terms or ((),), varying=()), zero=None, per_cluster=False
    )


def _normal_scores(x: Tensor, seen: Tensor) -> Tensor:
    """By mid-rank, in single precision, with 0 for a gap."""
    order = order_of(x := x.nan_to_num(torch.inf))
    ordered, ranks = x.gather(-1, order), torch.arange(x.shape[-1], device=x.device).float().expand(x.shape)
    if (tied := (ordered[:, 1:] == ordered[:, :-1]) & ordered[:, 1:].isfinite()).any():
        first = ranks.masked_fill(torch.nn.functional.pad(tied, (1, 0)), 0).cummax(-1).values
        last = (
            ranks.masked_fill(torch.nn.functional.pad(tied, (0, 1)), torch.inf)
            .flip(-1)
            .cummin(-1)
            .values.flip(-1)
        )
        ranks = (first + last) / 2
    scores = ((2 * ranks + 1) / seen.sum(-1, keepdim=True) - 1).erfinv_()
    return torch.empty_like(scores).scatter_(-1, order, scores).where(seen, 0.0)
