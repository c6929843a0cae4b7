"""Pooling the fits of a user's imputations.

Their draws alone would have the variance W + B (M - 1) / M, where Rubin's rules give W + B (M + 1) / M. So each draw
keeps its distance from its own imputation's mean, and takes a fresh part for B. `rubin.py` adds his Student-t tails to
each interval: in the parameters' draws they would explode through a log link.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.diagnostics import METHODS
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.inference.rubin import mixing
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.spec.options import Options


def pool(parts: Sequence[Tensor]) -> Tensor:
    """Each part is unconstrained, [..., draws, size]. Draw i is from part i modulo their number."""
    if (count := len(parts)) == 1:
        return parts[0]
    stacked = torch.stack(list(parts), -3)
    draws = stacked.shape[-2]
    number = np.arange(draws)
    means = stacked.mean(-2)
    within = (stacked - means[..., None, :])[..., number % count, number, :]
    centre = means.mean(-2, keepdim=True)
    errors = within + means.new_tensor(mixing(count, draws)) @ (means - centre)
    return centre + errors - errors.mean(-2, keepdim=True)


def pooled_posterior(parts: Sequence[Posterior], model: StructuralModel) -> Posterior:
    if len(parts) == 1:
        return parts[0]
    transforms = {
        site: prior.transform for node in model.nodes.values() for site, prior in node.priors.items()
    }
    draws = {
        site: transforms[site](pool([transforms[site].inv(part.draws[site]) for part in parts]))
        for site in parts[0].draws
    }
    diagnostics = []
    for each in zip(*(part.diagnostics for part in parts), strict=True):
        worst = min(each, key=lambda found: (-METHODS.index(found.method), found.effective))
        widened = tuple(dict.fromkeys(name for found in each for name in found.widened))
        diagnostics.append(replace(worst, widened=widened))
    return replace(parts[0], draws=draws, diagnostics=tuple(diagnostics))


def pooled_fit(fits: Sequence[Fit], options: Options) -> Fit:
    first = fits[0]
    columns = {name: np.array([fit.table[name].values for fit in fits]) for name in first.table.columns}
    differ = {
        name: x for name, x in columns.items() if not np.array_equal(x, x[[0] * len(x)], equal_nan=True)
    }
    return replace(
        first,
        options=options,
        posterior=pooled_posterior([fit.posterior for fit in fits], first.model),
        imputed={name: np.array([fit.imputed[name][0] for fit in fits]) for name in first.imputed},
        stacked=differ
        or {first.roles.outcome: columns[first.roles.outcome]},  # which also keeps their number
    )
