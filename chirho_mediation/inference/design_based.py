"""Draws whose spread is that of repeated sampling under the design, for weighted rows.

A weighted likelihood has the right centre and an arbitrary spread. Each draw here is one Newton step
towards the fit under a Bayesian bootstrap of the sampling units, with the prior perturbed to match. All
equations, and later the average over rows, share each draw's bootstrap weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.bootstrap import Bootstrap, bootstrap_of
from chirho_mediation.inference.diagnostics import Diagnostics, Drawn
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.marginal import SumLikelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.scores import nearby_points, prior_precision, unit_scores
from chirho_mediation.numerics.curvature import CENTRAL, eigh, map_eigenvalues
from chirho_mediation.numerics.newton import Backtracking, Derivatives, maximise
from chirho_mediation.study.stated import Settings

MAX_KAPPA_STEPS = 10
KAPPA_SCORE_TOLERANCE = 0.1  # the length of the scores, in posterior sds
KAPPA_CURVATURE_RANGE = (
    0.4,
    2.5,
)  # the least and the most that kappa's may be, over that of the positive weights
MIN_COMPLIER_SHARE = 0.2  # of the compliers' estimated number, in a draw


def design_based(
    target: Target,
    guide: Normal,
    diagnostics: Sequence[Diagnostics],
    settings: Settings,
    rng: np.random.Generator,
) -> Drawn:
    data = target.data
    sampling = data.sampling
    draws = settings.draws
    tensor = guide.mean.new_tensor
    bootstrap = bootstrap_of(sampling, data.rows, settings.seed)
    weights = sampling.weights_of(np.arange(data.rows))
    if sampling.kappa is not None:
        guide = _under_kappa(target, guide, sampling.kappa)
        weights = sampling.kappa
    if settings.intervals == "robust":
        weights = _inflated(weights, target)
    nearby = nearby_points(guide)
    scores = unit_scores(target, nearby, bootstrap, tensor(weights[None]))
    # Estimating the chance of an offer takes out what goes with its scores.
    if sampling.offer_scores is not None:
        basis = tensor(np.linalg.qr(bootstrap.totals(sampling.offer_scores)).Q)
        scores = (scores - basis @ (basis.T @ scores)) / sqrt(1 - basis.shape[1] / len(basis))
    z = bootstrap.errors(scores, draws)
    if sampling.kappa is not None:
        # An estimate among compliers is a ratio, and its denominator varies too.
        shares = complier_shares(bootstrap, sampling.kappa, sampling.design_weights, draws)
        z /= tensor((shares / shares.mean()).clip(min=MIN_COMPLIER_SHARE)[:, None])

    # The prior is perturbed by noise whose covariance is its precision.
    eigenvalues, eigenvectors = eigh(prior_precision(target, nearby, guide))
    precision_root = eigenvalues.clamp(min=0).sqrt()[..., None] * eigenvectors.mT
    z += tensor(rng.standard_normal(z.shape[1:])) @ precision_root
    whitened_covariance = bootstrap.covariance(scores) + precision_root.mT @ precision_root
    covariance = guide.scale @ whitened_covariance @ guide.scale.mT
    z = z - z.mean(1, keepdim=True)
    if sampling.weights is not None and sampling.kappa is None:
        z += _centring(target, guide, whitened_covariance)
    return Drawn(guide(z), diagnostics, guide.scale, covariance)


def _centring(target: Target, guide: Normal, covariance: Tensor) -> Tensor:
    """Return the whitened shift, [analyses, 1, size], after which the draws' scores have a mean of 0.

    A posterior's have. Errors that are symmetric on the scale of a link would else give a cell with few events too
    high a mean, and too wide a spread. The mean is taken to second order, from a point each way along each direction.
    """
    root = map_eigenvalues(covariance, lambda variances: variances.clamp(min=0).sqrt())
    offsets = torch.cat([torch.zeros_like(root[:, :1]), root, -root], 1)
    gradients = target.with_gradient(guide(offsets))[1] @ guide.scale
    at_centre = gradients[:, :1]
    return at_centre + (gradients[:, 1:] - at_centre).sum(1, keepdim=True) / 2


def complier_shares(
    bootstrap: Bootstrap, kappa: np.ndarray, weights: np.ndarray | None, draws: int
) -> np.ndarray:
    """Draw the share of compliers, [draws]. `kappa` are Abadie's weights, and `weights` those of the design."""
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
    parts = []
    for part in target.by_row:
        counts = np.bincount(part.patterns.pattern, kappa[part.patterns.members])
        parts.append(replace(part, patterns=replace(part.patterns, counts=counts)))
    scores = _Scores(target, SumLikelihood(parts), guide, free=_free_directions(target, guide))
    start = torch.zeros_like(guide.mean[:, None])
    trust_radius = 1.01 * scores.length(start) / KAPPA_CURVATURE_RANGE[0]

    def should_stop(step: Tensor, _: Derivatives) -> bool:
        assert scores.z is not None
        distance = (scores.z + step).norm(dim=-1).max()
        return scores.last_length < KAPPA_SCORE_TOLERANCE or bool(distance > trust_radius)

    root = maximise(
        scores.derivatives,
        start,
        max_steps=MAX_KAPPA_STEPS,
        has_converged=should_stop,
        control=Backtracking(lambda z: -scores.length(z), divisor=3, max_trials=MAX_KAPPA_STEPS - 1),
        solve=lambda whitener, gradient: gradient @ whitener @ whitener,
    )
    # The last step is not taken, since nothing has shown that it brings the scores nearer to 0.
    return Normal(guide(root.previous)[:, 0], guide.scale @ root.derivatives.curvature)


def _free_directions(target: Target, guide: Normal) -> Tensor:
    """Return the projection, [analyses, size, size], on the whitened directions that move no gaussian's sd."""
    sd_sites = set()
    if not target.block:
        for name in target.nodes:
            equation = target.model.nodes[name].equation
            if equation.traits.normal and not equation.traits.positive:
                sd_sites.add(equation.site("sd"))
    is_sd = [site in sd_sites for site, prior in target.priors.items() for _ in range(prior.size)]
    fixed = torch.linalg.qr(guide.scale[:, is_sd].mT).Q
    identity = guide.mean.new_ones(len(is_sd)).diag()
    return identity - fixed @ fixed.mT


class _Scores:
    """The log posterior's gradient in the `free` directions, at points [analyses, 1, size] that `guide` whitens."""

    def __init__(self, target: Target, likelihood: Likelihood, guide: Normal, free: Tensor) -> None:
        self.target = target
        self.likelihood = likelihood
        self.guide = guide
        self.free = free
        self.z: Tensor | None = None  # the last point that was evaluated

    def length(self, z: Tensor) -> float:
        self._evaluate(z)
        return self.last_length

    def derivatives(self, z: Tensor) -> Derivatives:
        """In place of the curvature, give its inverse root."""
        self._evaluate(z)
        free = self.free
        fixed = free.new_ones(free.shape[-1]).diag() - free
        curvature = free @ CENTRAL.curvature(self.nearby_gradients) @ free + fixed
        whitener = map_eigenvalues(curvature, lambda values: values.clamp(*KAPPA_CURVATURE_RANGE).rsqrt())
        return Derivatives(self.gradient, whitener)

    def _evaluate(self, z: Tensor) -> None:
        if z is self.z:
            return
        self.z = z
        scale = self.guide.scale
        nearby = nearby_points(Normal(self.guide(z)[:, 0], scale))
        self.nearby_gradients = self.target.with_gradient(nearby, self.likelihood)[1] @ scale
        self.gradient = self.nearby_gradients.mean(1, keepdim=True) @ self.free
        self.last_length = self.gradient.norm(dim=-1).max().item()


def _inflated(weights: np.ndarray, target: Target) -> np.ndarray:
    """A row draws the fit towards itself in proportion to its weight, so its residual understates its noise."""
    widest = max(
        sum(prior.size for prior in target.model.nodes[name].priors.values()) for name in target.nodes
    )
    return weights / (1 - widest * np.abs(weights) / weights.sum()).clip(min=0.5)
