"""Posterior predictive checks: each equation's observed values beside values that it generates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr

from chirho_mediation.checks.residuals import Finding
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.numerics.regressions import some_rows
from chirho_mediation.randomness import Stream

REPLICATES = 200
MAX_ROWS = 3000
MAX_SDS = 4.0
GAP = "gap between arms"


@dataclass(frozen=True, eq=False)
class Replicated:
    observed: np.ndarray  # [rows]
    generated: np.ndarray  # [replicates, rows]
    weights: np.ndarray
    treated: np.ndarray  # the rows in the upper part of the treatment's range


def replicate(fit: Fit) -> dict[str, Replicated]:
    """Generate each variable from its observed parents. A censored outcome is left out: its censoring has no model."""
    rng, found = Stream.PREDICTIVE.generator(fit.settings.seed), {}
    rows = some_rows(np.ones(len(fit.table), dtype=bool), MAX_ROWS)
    count = min(REPLICATES, len(fit.posterior))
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
        found[name] = Replicated(
            fit.filled(name, rows)[0], generated, fit.sampling.weights_of(rows), treatment > treatment.mean()
        )
    return found


def predictive_findings(fit: Fit, replicated: dict[str, Replicated]) -> Iterator[Finding]:
    for name, data in replicated.items():
        for what, statistic in _statistics(fit, name, data).items():
            seen, generated = statistic(data.observed), statistic(data.generated)
            p_value = min(
                1.0,
                2 * (1 + min((generated >= seen).sum(), (generated <= seen).sum())) / (1 + len(generated)),
            )
            is_outside = not generated.min() <= seen <= generated.max()
            distance = abs(seen - generated.mean())
            sd = generated.std()
            if is_outside and what.startswith(GAP) and sd > 0:
                # A difference of means is nearly normal, so its tail can be followed past the replicates.
                p_value = min(p_value, 2 * ndtr(-distance / sd))
            beyond = is_outside and distance > MAX_SDS * sd
            low, high = np.quantile(generated, [0.025, 0.975])
            message = (
                f"The {what} of {name} is {seen:.3g}, where its equation generates {low:.3g} to {high:.3g}."
            )
            yield Finding(name, f"predictive {what}", float(p_value), bool(beyond), message)


def _statistics(fit: Fit, name: str, data: Replicated) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    equation, weights = fit.model.equations[name], data.weights

    def mean(x: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        return x @ (weights * among) / (weights * among).sum()

    def centred(x: np.ndarray) -> np.ndarray:
        return x - mean(x)[..., None]

    if equation.support:
        label = fit.table[name].label
        return {
            f"{GAP} in the share at {label(level)}": lambda x, level=level: (
                mean(x == level, data.treated) - mean(x == level, ~data.treated)
            )  # type: ignore[misc]
            for level in equation.support[1:6]
        }
    return {
        f"{GAP} in the mean": lambda x: mean(x, data.treated) - mean(x, ~data.treated),
        "sd": lambda x: np.sqrt(mean(centred(x) ** 2)),
        "skewness": lambda x: mean(centred(x) ** 3) / mean(centred(x) ** 2) ** 1.5,
        **({"share of zeros": lambda x: mean(x == 0)} if equation.traits.counts else {}),
    }
