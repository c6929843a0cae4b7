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


def pool(parts: Sequence[Tensor], draws: int) -> Tensor:
    """Each part is unconstrained, [..., its draws, size]. Draw i is from part i modulo their number."""
    if (count := len(parts)) == 1:
        return parts[0]
    stacked = torch.stack(list(parts), -3)
    number = np.arange(draws)
    means = stacked.mean(-2)
    within = (stacked - means[..., None, :])[
        ..., number % count, number if parts[0].shape[-2] == draws else number // count, :
    ]
    centre = means.mean(-2, keepdim=True)
    errors = within + means.new_tensor(mixing(count, draws)) @ (means - centre)
    return centre + errors - errors.mean(-2, keepdim=True)


def pooled_posterior(parts: Sequence[Posterior], model: StructuralModel, options: Options) -> Posterior:
    if len(parts) == 1:
        return parts[0]
    transforms = {
        site: prior.transform for node in model.nodes.values() for site, prior in node.priors.items()
    }
    draws = {
        site: transforms[site](
            pool([transforms[site].inv(part.draws[site]) for part in parts], options.draws)
        )
        for site in parts[0].draws
    }
    diagnostics = []
    for each in zip(*(part.diagnostics for part in parts), strict=True):
        worst = min(each, key=lambda found: (-METHODS.index(found.method), found.effective))
        widened = tuple(dict.fromkeys(name for found in each for name in found.widened))
        diagnostics.append(
            replace(worst, effective=worst.effective * options.draws / len(parts[0]), widened=widened)
        )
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
        posterior=pooled_posterior([fit.posterior for fit in fits], first.model, options),
        imputed={name: np.array([fit.imputed[name][0] for fit in fits]) for name in first.imputed},
        stacked=differ
        or {first.roles.outcome: columns[first.roles.outcome]},  # which also keeps their number
    )
