"""Tests of each equation's residuals, at the posterior mean."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from chirho_mediation.checks.departures import departure_tests, kind_of
from chirho_mediation.checks.independence import p_of_zero_mean
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.joined_noise import joined_partners
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import some_rows

FALSE_ALARMS = 0.01  # for all of a fit's tests together
MIN_CORRELATION = 0.05  # with a great many rows, anything weaker is significant and harmless


class Finding(NamedTuple):
    equation: str
    check: str
    p_value: float
    fails: bool
    message: str


def formula_findings(fit: Fit) -> list[Finding]:
    """A missing term fails only if the fit's notes say that it moves the effects."""
    matters = any(note.code in ("curvature", "interaction") for note in fit.notes)
    return [
        Finding(
            t.equation,
            kind_of(t),
            t.p_value,
            matters and t.is_admitted,
            f"The formula for {t.equation} lacks {t.addition}.",
        )
        for t in (departure_tests(fit) if fit.model.regressions else ())
    ]


def noise_findings(fit: Fit, most_rows: int) -> list[Finding]:
    """Test the spread where nothing allows for it already, and mediators that are declared independent."""
    rows, equations = some_rows(np.ones(len(fit.table), dtype=bool), most_rows), fit.model.equations
    mediators = [name for name in fit.model.regressions if name in fit.roles.mediators]
    apart = [
        (first, second)
        for first, second in combinations(() if fit.roles.side_by_side else mediators, 2)
        if first not in equations[second].parents
        and (_share_cluster_effects(fit, first, second) or not _allows_for_dependence(fit, first, second))
    ]
    # The sandwich mends an equation's intervals, but not the counts that a mediator takes in the worlds.
    exposed = [
        name
        for name in fit.model.regressions
        if not equations[name].support
        and (
            fit.settings.intervals == "model" or (equations[name].traits.counts and name != fit.roles.outcome)
        )
    ]
    with isolated():
        residuals = {
            name: _Residuals(fit, name, fit.free_rows(name, rows)) for name in {*exposed}.union(*apart)
        }
    tests = [test for name in exposed for test in residuals[name].spread_tests()]
    for first, second in apart:
        if np.array_equal(residuals[first].rows, residuals[second].rows):
            message = (
                f"{first} and {second} are declared independent, but their residuals are correlated. "
                f"Let the later one depend on the earlier{' in the graph' * bool(fit.roles.from_graph)}."
            )
            if _allows_for_dependence(fit, first, second):  # so it is here for its cluster effects
                message = (
                    f"The residuals of {first} and {second} are correlated within clusters. The effects allow for "
                    "that, but variance_components() counts part of it as a correlation of their cluster effects. "
                    "To tell the two apart, let the later one depend on the earlier."
                )
            tests.append(
                residuals[second].test(
                    "dependent_mediators", residuals[second].mean, residuals[first].mean, message
                )
            )
    return [test._replace(fails=test.fails and test.p_value * len(tests) < FALSE_ALARMS) for test in tests]


def _share_cluster_effects(fit: Fit, first: str, second: str) -> bool:
    """If they do, the covariance of those effects takes in that of their rows."""
    equations = fit.model.equations
    return not set(equations[first].cluster_nodes).isdisjoint(equations[second].cluster_nodes)


def _allows_for_dependence(fit: Fit, *pair: str) -> bool:
    """A graph says that there is none. Unless joined, mediators' unseen values are inferred as if there were none."""
    if fit.roles.from_graph:
        return False
    is_seen = fit.roles.latent.keys().isdisjoint(pair) and fit.table_of(0).observed(pair).all()
    if not (is_seen or set(pair) <= joined_partners(fit.model).keys()):
        return False
    if not set(pair) <= set(parallel_nodes(fit.model)):
        return False
    is_additive = fit.model.equations[fit.roles.outcome].is_additive_in(set(fit.roles.modelled))
    return is_additive or set(pair) <= set(fit.model.correlated)


def noise_notes(fit: Fit) -> list[Note]:
    return [Note(finding.check, finding.message) for finding in noise_findings(fit, 2000) if finding.fails]


class _Residuals:
    """Gaps have the first imputation's values, which follow the equations, and so can hide part of a fault."""

    def __init__(self, fit: Fit, name: str, rows: np.ndarray) -> None:
        self.fit, self.rows, self.weights = fit, rows, fit.sampling.weights_of(rows)
        self.equation = equation = fit.model.regressions[name].equation
        # Residuals are judged against the family, and not against a table of themselves.
        parameters = {site: x for site, x in fit.posterior_mean.items() if site != equation.site("residuals")}
        given = fit.conditional(name, parameters, rows)
        y = given.values[name]
        if not equation.traits.ordered:
            levels = range(1, min(len(equation.support), 6))
            errors = [(y == equation.support[i]).double() - given.probability(i) for i in levels]
            self.mean = torch.stack(errors, -1).cpu().numpy()
            return
        self.eta = given.family.eta.expand(len(rows)).cpu().numpy()
        # The first two moments of each row's noise, given what was seen of it.
        points, weights = np.polynomial.hermite_e.hermegauss(
            1 if equation.traits.continuous and not equation.event else 5
        )
        noise = given.recover_noise(y, y.new_tensor(points)[:, None, None]).cpu().numpy().clip(-30, 30)
        self.mean, self.square = (np.average(noise**power, axis=0, weights=weights) for power in (1, 2))

    def spread_tests(self) -> Iterator[Finding]:
        equation, fit, name = self.equation, self.fit, self.equation.name
        unsafe = " The intervals may be too narrow; intervals: robust allows for it." * (
            fit.settings.intervals == "model"
        )
        if equation.traits.counts:
            wider = {
                "poisson": "negative_binomial",
                "zero_inflated_poisson": "zero_inflated_negative_binomial",
            }
            fix = f" Try family: {wider[equation.family_name]}." if equation.family_name in wider else ""
            message = f"{name} varies more than its {equation.family_name} family allows.{fix}{unsafe}"
            excess = self.test("overdispersion", self.square - 1, np.ones((len(self.rows), 1)), message)
            yield excess._replace(fails=bool(np.average(self.square[:, 0], weights=self.weights) > 1.1))
        elif not equation.event:
            column, x = fit.table[fit.roles.treatment], fit.filled(fit.roles.treatment, self.rows)[0][:, None]
            arms = (
                np.empty((len(x), 0))
                if equation.arms
                else x == column.distinct[1:6]
                if column.levels
                else x / (x.std() or 1)
            )
            drivers, square = np.c_[arms, self.eta / (self.eta.std() or 1)], self.square.clip(max=9)
            message = f"The spread of {name} is not constant.{unsafe}"
            yield self.test("unequal_variance", square - square.mean(), drivers - drivers.mean(0), message)

    def test(self, check: str, residuals: np.ndarray, directions: np.ndarray, message: str) -> Finding:
        """Test whether the residuals go with any of the directions. So far, it `fails` if that is sizeable."""
        directions = directions[:, np.abs(directions).max(0) > 1e-6]
        if not directions.size:
            return Finding(self.equation.name, check, 1.0, False, message)
        products = (residuals[:, :, None] * directions[:, None]).reshape(len(self.rows), -1)
        products *= self.weights[:, None]
        size = np.abs(products.mean(0)) / (np.sqrt((products**2).mean(0)) + 1e-300)
        if self.fit.sampling.clusters is not None:
            cluster = self.fit.sampling.clusters_of(self.rows)
            products = np.column_stack([np.bincount(cluster, column) for column in products.T])
        return Finding(
            self.equation.name, check, p_of_zero_mean(products), bool(size.max() > MIN_CORRELATION), message
        )
