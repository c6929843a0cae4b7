"""How well the items measure each latent variable."""

import numpy as np
import pandas as pd
import torch

from chirho_mediation.effects.copies import ancestors
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.measurement import Item
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.randomness import Stream
from chirho_mediation.report.exports import summary_of

MAX_SIMULATED_ROWS = 1000  # on which a latent variable's variance is worked out, each with two noises
# The error variance of the continuous response that underlies a binary or ordinal item.
LINK_VARIANCES = {"probit": 1.0, "logit": np.pi**2 / 3}


def loadings(fit: Fit, level: float) -> pd.DataFrame:
    """Reliability is McDonald's omega for the items' sum, with reversed items turned round."""
    items = [node.equation for node in fit.model.nodes.values() if isinstance(node, Item)]
    if not items:
        raise OptionError("this fit has no items, so it has no loadings; name them with latent")
    draws = {site: values.cpu().numpy() for site, values in fit.posterior.draws.items()}
    quantities = []
    for latent, variance in _variances(fit).items():
        latent_sd = np.sqrt(variance)
        loadings_per_sd = []
        error_variances = []
        for item in items:
            if item.of != latent:
                continue
            loading = np.ones(len(variance)) if item.is_marker else draws[item.site("line")][:, 1]
            if item.link in LINK_VARIANCES:
                error_variance = LINK_VARIANCES[item.link]
            else:
                error_variance = (item.sd or draws[item.site("sd")][:, 0]) ** 2
            per_sd = loading * latent_sd
            standardised = per_sd / np.sqrt(per_sd**2 + error_variance)
            quantities.append((latent, item.name, "loading", loading))
            quantities.append((latent, item.name, "standardised loading", standardised))
            loadings_per_sd.append(per_sd)
            error_variances.append(error_variance)
        common_variance = np.square(sum(per_sd * np.sign(per_sd.mean()) for per_sd in loadings_per_sd))
        omega = common_variance / (common_variance + sum(error_variances))
        quantities.append((latent, "", "reliability", omega))
        quantities.append((latent, "", "sd", latent_sd))
    rows = [
        (latent, name, kind, *summary_of(fit, values, level, is_positive=kind == "sd"))
        for latent, name, kind, values in quantities
    ]
    return pd.DataFrame(rows, columns=["latent", "item", "kind", "mean", "sd", "lower", "upper"])


def _variances(fit: Fit) -> dict[str, np.ndarray]:
    """Return each latent variable's variance under each draw, [draws], by generating it from its causes."""
    model = fit.model
    generated = {
        name: model.nodes[name].equation
        for name in model.nodes
        if name in (*model.generated, *fit.roles.latent)
    }
    needed = ancestors(generated, fit.roles.latent)
    names = [name for name in generated if name in needed]

    # A small table is repeated whole. Then all rows come twice, to take noises of opposite signs.
    sample = sampled_rows(np.ones(len(fit.table), dtype=bool), MAX_SIMULATED_ROWS)
    repeats = max(MAX_SIMULATED_ROWS // len(fit.table), 1)
    pair_count = repeats * min(len(fit.table), MAX_SIMULATED_ROWS)
    rows = np.resize(sample, 2 * pair_count)
    noise_counts = [generated[name].noises for name in names]
    noises = _antithetic_noise(fit, pair_count, sum(noise_counts)).split(noise_counts, -1)

    values = fit.values(fit.table.columns, rows)
    parameters = {site: draws[:, None] for site, draws in fit.posterior.draws.items()}
    with isolated():
        for name, noise in zip(names, noises, strict=True):
            values[name] = model.nodes[name](parameters, values).value(noise)
    weights = fit.sampling.weights_of(rows)
    variances = {}
    for name in fit.roles.latent:
        latent = values[name].cpu().numpy()
        mean = np.average(latent, axis=1, weights=weights, keepdims=True)
        variances[name] = np.average(np.square(latent - mean), axis=1, weights=weights)
    return variances


def _antithetic_noise(fit: Fit, pair_count: int, width: int) -> torch.Tensor:
    """Return noise [2 * pairs, width] with exact moments: mean 0, variance 1 and no correlation.

    The second half is minus the first, so the noise is also unrelated to rows that come in both halves.
    """
    rng = Stream.LOADINGS.generator(fit.settings.seed)
    orthonormal = np.linalg.qr(rng.standard_normal((pair_count, width))).Q
    noise = np.vstack([orthonormal, -orthonormal]) * np.sqrt(len(orthonormal))
    return torch.as_tensor(noise, device=fit.device)
