"""Posterior predictive checks: each equation's observed values beside values that it generates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr

from chirho_mediation.checks.residuals import Finding
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.randomness import Stream

REPLICATED_DATASETS = 200
MAX_REPLICATED_ROWS = 3000  # a larger table is sampled, since each row is generated in every replicate
MAX_SDS_FROM_REPLICATES = 4.0  # a statistic fails only this far from their mean, and outside their range


@dataclass(frozen=True, eq=False)
class Replicated:
    observed: np.ndarray  # [rows]
    generated: np.ndarray  # [replicates, rows]
    weights: np.ndarray
    treated: np.ndarray  # the rows in the upper part of the treatment's range


class _Statistic(NamedTuple):
    name: str
    compute: Callable[[np.ndarray], np.ndarray]  # maps [..., rows] to [...]
    is_gap: bool = False  # it is a difference between the arms' means


def replicate(fit: Fit) -> dict[str, Replicated]:
    """Generate each variable from its observed parents. A censored outcome is left out: its censoring has no model."""
    rng = Stream.PREDICTIVE.generator(fit.settings.seed)
    replicated = {}
    rows = sampled_rows(np.ones(len(fit.table), dtype=bool), MAX_REPLICATED_ROWS)
    count = min(REPLICATED_DATASETS, len(fit.posterior))
    parameters = {site: x[:count, None] for site, x in fit.draws.items()}
    if fit.is_cross_fitted:  # a network's gaps were not filled
        rows = rows[~fit.table[fit.roles.outcome].gaps[rows]]
    treatment = fit.filled(fit.roles.treatment, rows)[0]
    for name, equation in fit.model.equations.items():
        if equation.event or equation.entry:
            continue
        of_clusters = {
            latent: torch.as_tensor(
                rng.standard_normal((count, *fit.cluster_effects[latent].shape[1:])), device=fit.device
            )
            for latent in equation.cluster_nodes
        }
        noise = torch.as_tensor(rng.standard_normal((count, len(rows), equation.noises)), device=fit.device)
        with isolated():
            generated = fit.conditional(name, parameters, rows, noise=of_clusters).value(noise).cpu().numpy()
        replicated[name] = Replicated(
            fit.filled(name, rows)[0], generated, fit.sampling.weights_of(rows), treatment > treatment.mean()
        )
    return replicated


def predictive_findings(fit: Fit, replicated: dict[str, Replicated]) -> Iterator[Finding]:
    for name, data in replicated.items():
        for statistic in _statistics(fit, name, data):
            observed = statistic.compute(data.observed)
            generated = statistic.compute(data.generated)
            in_tail = min((generated >= observed).sum(), (generated <= observed).sum())
            p_value = min(1.0, 2 * (1 + in_tail) / (1 + len(generated)))
            is_outside = not generated.min() <= observed <= generated.max()
            distance = abs(observed - generated.mean())
            sd = generated.std()
            if is_outside and statistic.is_gap and sd > 0:
                # A difference of means is nearly normal, so its tail can be followed past the replicates.
                p_value = min(p_value, 2 * ndtr(-distance / sd))
            fails = is_outside and distance > MAX_SDS_FROM_REPLICATES * sd
            low, high = np.quantile(generated, [0.025, 0.975])
            message = (
                f"The {statistic.name} of {name} is {observed:.3g}, where its equation generates "
                f"{low:.3g} to {high:.3g}."
            )
            yield Finding(name, f"predictive {statistic.name}", float(p_value), bool(fails), message)


def _statistics(fit: Fit, name: str, data: Replicated) -> list[_Statistic]:
    equation = fit.model.equations[name]
    weights = data.weights

    def mean(x: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        return x @ (weights * among) / (weights * among).sum()

    def centred(x: np.ndarray) -> np.ndarray:
        return x - mean(x)[..., None]

    def gap(x: np.ndarray) -> np.ndarray:
        return mean(x, data.treated) - mean(x, ~data.treated)

    def gap_in_share(level: float, x: np.ndarray) -> np.ndarray:
        return gap(x == level)

    if equation.support:
        label = fit.table[name].label
        return [
            _Statistic(
                f"gap between arms in the share at {label(level)}", partial(gap_in_share, level), is_gap=True
            )
            for level in equation.support[1:6]
        ]
    statistics = [
        _Statistic("gap between arms in the mean", gap, is_gap=True),
        _Statistic("sd", lambda x: np.sqrt(mean(centred(x) ** 2))),
        _Statistic("skewness", lambda x: mean(centred(x) ** 3) / mean(centred(x) ** 2) ** 1.5),
    ]
    if equation.traits.counts:
        statistics.append(_Statistic("share of zeros", lambda x: mean(x == 0)))
    return statistics
