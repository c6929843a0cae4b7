"""Tests of each equation's residuals, at the posterior mean."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from chirho_mediation.checks.departures import kind_of, searches
from chirho_mediation.checks.independence import p_of_zero_mean
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.joined_noise import joined_partners
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import sampled_rows

FALSE_ALARMS = 0.01  # for all of a fit's tests together
MIN_CORRELATION = 0.05  # with a great many rows, anything weaker is significant and harmless


class Finding(NamedTuple):
    """The result of one check of one equation. `message` says what a failure would mean."""

    equation: str
    check: str
    p_value: float
    fails: bool
    message: str


def formula_findings(fit: Fit) -> list[Finding]:
    """A missing term fails only if the fit's notes say that it moves the effects."""
    if not fit.model.regressions:
        return []
    moves_effects = any(note.code in ("curvature", "interaction") for note in fit.notes)
    findings = []
    for search in searches(fit):
        for test in search.tests():
            message = f"The formula for {test.equation} lacks {test.addition}."
            fails = moves_effects and test.is_admitted
            findings.append(Finding(test.equation, kind_of(test), test.p_value, fails, message))
        list(search.admitted())  # so that the pattern is what none of those terms explains
        pattern = search.pattern()
        if pattern:
            findings.append(
                Finding(pattern.equation, "pattern", pattern.p_value, pattern.is_fault, pattern.message)
            )
    return findings


def noise_findings(fit: Fit, max_rows: int) -> list[Finding]:
    """Test the residual variance where nothing allows for it already, and mediators that are declared independent."""
    rows = sampled_rows(np.ones(len(fit.table), dtype=bool), max_rows)
    pairs = _independent_pairs(fit)
    variance_tested = [name for name in fit.model.regressions if _relies_on_variance(fit, name)]
    with isolated():
        residuals = {
            name: _Residuals(fit, name, fit.free_rows(name, rows))
            for name in set(variance_tested).union(*pairs)
        }
    tests = [test for name in variance_tested for test in residuals[name].spread_tests()]
    for first, second in pairs:
        earlier = residuals[first]
        later = residuals[second]
        if np.array_equal(earlier.rows, later.rows):
            message = _dependence_message(fit, first, second)
            tests.append(later.test("dependent_mediators", later.mean, earlier.mean, message))
    # A test fails if its departure is sizeable, and significant after Bonferroni's correction.
    return [test._replace(fails=test.fails and test.p_value * len(tests) < FALSE_ALARMS) for test in tests]


def _relies_on_variance(fit: Fit, name: str) -> bool:
    """Whether the results would be wrong if the family misstated this variable's variance."""
    equation = fit.model.equations[name]
    if equation.support:
        return False
    # Robust intervals allow for a wrong variance, but the counts that a mediator takes in the worlds still follow it.
    is_count_mediator = equation.traits.counts and name != fit.roles.outcome
    return fit.settings.intervals == "model" or is_count_mediator


def _independent_pairs(fit: Fit) -> list[tuple[str, str]]:
    """Return the pairs of mediators with no arrow between them, where correlated residuals would do harm."""
    if fit.roles.side_by_side:
        return []
    mediators = [name for name in fit.model.regressions if name in fit.roles.mediators]
    return [
        (first, second)
        for first, second in combinations(mediators, 2)
        if first not in fit.model.equations[second].parents
        and (_share_cluster_effects(fit, first, second) or not _allows_for_dependence(fit, first, second))
    ]


def _dependence_message(fit: Fit, first: str, second: str) -> str:
    if _allows_for_dependence(fit, first, second):
        # The pair is then tested only because it shares cluster effects.
        return (
            f"The residuals of {first} and {second} are correlated within clusters. The effects allow for "
            "that, but variance_components() counts part of it as a correlation of their cluster effects. "
            "To tell the two apart, let the later one depend on the earlier."
        )
    where = " in the graph" if fit.roles.from_graph else ""
    return (
        f"{first} and {second} are declared independent, but their residuals are correlated. "
        f"Let the later one depend on the earlier{where}."
    )


def _share_cluster_effects(fit: Fit, first: str, second: str) -> bool:
    """Whether their cluster effects are modelled jointly. That covariance then absorbs some of the residuals'."""
    equations = fit.model.equations
    return not set(equations[first].cluster_nodes).isdisjoint(equations[second].cluster_nodes)


def _allows_for_dependence(fit: Fit, *pair: str) -> bool:
    """Whether the effects stay right if the residuals of these two mediators are correlated.

    A graph asserts that they are not. And missing or latent values are inferred as if they were not, unless the
    likelihood joins the two noises.
    """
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
    """One equation's residuals, as standard normal scores: their `mean` and their mean `square`, each [rows, 1].

    For unordered levels there is only `mean`, [rows, levels]: each level's indicator less its probability. Gaps have
    the first imputation's values, which follow the equations, and so can hide part of a fault.
    """

    def __init__(self, fit: Fit, name: str, rows: np.ndarray) -> None:
        equation = fit.model.regressions[name].equation
        self.fit = fit
        self.rows = rows
        self.weights = fit.sampling.weights_of(rows)
        self.equation = equation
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
        is_exact = equation.traits.continuous and not equation.event
        points, weights = np.polynomial.hermite_e.hermegauss(1 if is_exact else 5)
        noise = given.recover_noise(y, y.new_tensor(points)[:, None, None]).cpu().numpy().clip(-30, 30)
        self.mean = np.average(noise, axis=0, weights=weights)
        self.square = np.average(noise**2, axis=0, weights=weights)

    def spread_tests(self) -> Iterator[Finding]:
        """Test a count for overdispersion, or another variable for a variance that differs by arm or with its mean."""
        equation = self.equation
        name = equation.name
        warning = ""
        if self.fit.settings.intervals == "model":
            warning = " The intervals may be too narrow; intervals: robust allows for it."
        if equation.traits.counts:
            wider = {
                "poisson": "negative_binomial",
                "zero_inflated_poisson": "zero_inflated_negative_binomial",
            }
            fix = f" Try family: {wider[equation.family_name]}." if equation.family_name in wider else ""
            message = f"{name} varies more than its {equation.family_name} family allows.{fix}{warning}"
            overdispersion = self.test(
                "overdispersion", self.square - 1, np.ones((len(self.rows), 1)), message
            )
            yield overdispersion._replace(
                fails=bool(np.average(self.square[:, 0], weights=self.weights) > 1.1)
            )
        elif not equation.event:
            predictors = np.c_[self._treatment_columns(), self.eta / (self.eta.std() or 1)]
            square = self.square.clip(max=9)  # so that a few outliers do not decide the test
            message = f"The spread of {name} is not constant.{warning}"
            yield self.test(
                "unequal_variance", square - square.mean(), predictors - predictors.mean(0), message
            )

    def _treatment_columns(self) -> np.ndarray:
        """Code the treatment as [rows, columns]. There are no columns if each arm has its own sd already."""
        treatment = self.fit.table[self.fit.roles.treatment]
        x = self.fit.filled(self.fit.roles.treatment, self.rows)[0][:, None]
        if self.equation.arms:
            return np.empty((len(x), 0))
        if treatment.levels:
            return x == treatment.distinct[1:6]
        return x / (x.std() or 1)

    def test(self, check: str, residuals: np.ndarray, directions: np.ndarray, message: str) -> Finding:
        """Test whether the residuals, [rows, any], are correlated with any of the directions, [rows, any].

        The finding `fails` if a correlation is sizeable. Its significance is left to the caller.
        """
        directions = directions[:, np.abs(directions).max(0) > 1e-6]
        if not directions.size:
            return Finding(self.equation.name, check, 1.0, False, message)
        products = (residuals[:, :, None] * directions[:, None]).reshape(len(self.rows), -1)
        products *= self.weights[:, None]
        correlations = np.abs(products.mean(0)) / (np.sqrt((products**2).mean(0)) + 1e-300)
        is_sizeable = bool(correlations.max() > MIN_CORRELATION)
        if self.fit.sampling.clusters is not None:
            cluster = self.fit.sampling.clusters_of(self.rows)
            products = np.column_stack([np.bincount(cluster, column) for column in products.T])
        return Finding(self.equation.name, check, p_of_zero_mean(products), is_sizeable, message)
