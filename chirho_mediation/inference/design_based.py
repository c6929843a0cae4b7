"""Draws whose spread is that of repeated sampling under the design, for weighted rows.

A weighted likelihood has the right centre and an arbitrary spread. Each draw here is one Newton step
towards the fit under a Bayesian bootstrap of the sampling units, with the prior perturbed to match. All
equations, and later the average over rows, share each draw's bootstrap weights.
"""

from dataclasses import replace
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.bootstrap import Bootstrap, bootstrap_of
from chirho_mediation.inference.scores import NUDGE, nearby_points, prior_precision, unit_scores
from chirho_mediation.likelihood.marginal import SumLikelihood
from chirho_mediation.likelihood.target import Normal, Target
from chirho_mediation.spec.stated import Settings

MAX_STEPS = 10
CURVATURES = (0.4, 2.5)  # the least and the most that kappa's may be, over that of the positive weights
MIN_SHARE = 0.2  # of the compliers' estimated number, in a draw


def design_based(target: Target, guide: Normal, settings: Settings, rng: np.random.Generator) -> Tensor:
    """Return [analyses, draws, size]."""
    data, draws, tensor = target.data, settings.draws, guide.mean.new_tensor
    sampling, bootstrap = data.sampling, bootstrap_of(data.sampling, data.rows, settings.seed)
    weights = sampling.weights_of(np.arange(data.rows))
    if sampling.kappa is not None:
        guide, weights = _under_kappa(target, guide, sampling.kappa), sampling.kappa
    nearby, weights = (
        nearby_points(guide),
        _inflated(weights, target) if settings.intervals == "robust" else weights,
    )
    scores = unit_scores(target, nearby, bootstrap, tensor(weights[None]))
    # Estimating the chance of an offer takes out what goes with its scores.
    if sampling.offer_scores is not None:
        basis = tensor(np.linalg.qr(bootstrap.totals(sampling.offer_scores)).Q)
        scores = (scores - basis @ (basis.T @ scores)) / sqrt(1 - basis.shape[1] / len(basis))
    z = bootstrap.errors(scores, draws)
    if sampling.kappa is not None:  # it is a ratio, and its denominator varies too
        shares = complier_shares(bootstrap, sampling.kappa, sampling.design_weights, draws)
        z /= tensor((shares / shares.mean()).clip(min=MIN_SHARE)[:, None])
    values, vectors = torch.linalg.eigh(prior_precision(target, nearby, guide))
    z += tensor(rng.standard_normal(z.shape[1:])) @ (values.clamp(min=0).sqrt()[..., None] * vectors.mT)
    return guide(z - z.mean(1, keepdim=True))


def complier_shares(
    bootstrap: Bootstrap, kappa: np.ndarray, weights: np.ndarray | None, draws: int
) -> np.ndarray:
    assert weights is not None
    share = kappa.sum() / weights.sum()
    totals = bootstrap.totals((kappa - share * weights)[:, None]) / weights.sum()
    errors = bootstrap.errors(torch.from_numpy(totals), draws)[:, 0].numpy()
    return share + errors - errors.mean()


def _under_kappa(target: Target, guide: Normal, kappa: np.ndarray) -> Normal:
    """Move the fit under each row's chance of being a complier to the root of the scores under kappa.

    Negative weights can leave a likelihood with no top. So its curvature is held near that of the positive ones, a step
    counts only if it brings the scores nearer to 0, and the steps go no farther in all than that curvature allows. A
    gaussian's sd, on which the root does not depend, stays put.
    """
    likelihood = SumLikelihood(
        [
            replace(
                part,
                patterns=replace(
                    part.patterns, counts=np.bincount(part.patterns.pattern, kappa[part.patterns.members])
                ),
            )
            for part in target.by_row
        ]
    )
    equations = (target.model.nodes[name].equation for name in target.nodes if not target.block)
    sds = {e.site("sd") for e in equations if e.traits.normal and not e.traits.positive}
    held = [site in sds for site, prior in target.priors.items() for _ in range(prior.size)]
    fixed = torch.linalg.qr(guide.scale[:, held].mT).Q
    eye = guide.mean.new_ones(len(held)).diag()
    free, best, least, step = eye - fixed @ fixed.mT, guide, torch.inf, 0 * guide.mean[:, None]
    gone, reach = step, 0.0
    for _ in range(MAX_STEPS):
        trial = Normal(best.mean + (step @ guide.scale.mT)[:, 0], guide.scale)
        up, down = (target.with_gradient(nearby_points(trial), likelihood)[1] @ guide.scale).chunk(2, 1)
        gradient = (up + down).mean(1, keepdim=True) / 2 @ free
        if not (length := gradient.norm(dim=-1).max().item()) < least:
            step = step / 3
            continue
        curvature = free @ (down - up + (down - up).mT) @ free / (4 * NUDGE) + eye - free
        values, vectors = torch.linalg.eigh(curvature)
        whitener = (vectors * values.clamp(*CURVATURES).rsqrt()[:, None]) @ vectors.mT
        gone, reach = gone + step, reach or 1.01 * length / CURVATURES[0]
        best, least, step = Normal(trial.mean, guide.scale @ whitener), length, gradient @ whitener @ whitener
        if length < 0.1 or (gone + step).norm(dim=-1).max() > reach:
            break
    return best


def _inflated(weights: np.ndarray, target: Target) -> np.ndarray:
    """A row draws the fit towards itself in proportion to its weight, so its residual understates its noise."""
    widest = max(
        sum(prior.size for prior in target.model.nodes[name].priors.values()) for name in target.nodes
    )
    return weights / (1 - widest * np.abs(weights) / weights.sum()).clip(min=0.5)
