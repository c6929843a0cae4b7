"""Coordinates in which the posterior of a measurement model is nearly normal.

The first item alone sets a latent variable's scale, so the scale is uncertain, and every loading and path is a
multiple of it. An item's thresholds likewise grow with its loading. The posterior therefore lies along a curve, which
no normal guide follows. The standardised loadings, thresholds and paths hardly curve, so the guide is fitted and
checked in those. The model and its priors stay as they are.
"""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.latent_block import LatentBlock
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.model.items import LINK_SDS
from chirho_mediation.model.measurement import Item
from chirho_mediation.model.regression import Regression
from chirho_mediation.numerics.curvature import CENTRAL
from chirho_mediation.numerics.quasi_random import antithetic

# In sds of an item's error. Smaller loadings are taken as they are, and larger ones by their log.
LINEAR_LOADINGS = 0.5
GAP_SKEW = 1 / 3  # a gap is like a count, whose cube root is nearly normal
TRIAL_PAIRS = 12  # of points, on which the two sets of coordinates are compared
MAX_SKEW_RATIO = 1.5  # that comparison is rough, and counts a shift that the guide will follow anyway


class _Map:
    """A smooth one-to-one map from standardised coordinates to a target's own. At the mode it is the identity.

    Each of the matrices has a row for each latent variable or item, and a column for each coordinate.
    """

    def __init__(self, target: Target, block: LatentBlock, latent: list[str], mode: Tensor) -> None:
        """`mode` is [size]."""
        self.mode = mode
        places = np.split(np.arange(len(mode)), target.boundaries)
        self.places = dict(zip(target.priors, places, strict=True))
        self._set_scales(target, block, latent)
        self._set_items(block, latent)
        eye = torch.eye(len(mode), dtype=mode.dtype, device=mode.device)
        self.to_steps = torch.linalg.inv(CENTRAL.slopes(self._moved(CENTRAL.offsets(eye))[0]))

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Map [..., size] to the target's points, and give the log-determinant of that up to a constant, [...]."""
        return self._moved((points - self.mode) @ self.to_steps)

    def _set_scales(self, target: Target, block: LatentBlock, latent: list[str]) -> None:
        """Find how each latent variable's log sd follows from its equation, and which paths are multiples of it."""
        mode = self.mode.cpu().numpy()
        values = {**block.filled, **target.data.columns(block.latent)}
        by_sd, by_paths, causes, effects, means = np.zeros((5, len(latent), len(mode)))
        sds = []
        for number, name in enumerate(latent):
            equation = block.members[name].equation
            paths = self.places[equation.site("coefficients")]
            log_sds = self.places[equation.site("sd")]
            is_intercept = np.array([not product for product in equation.design.products])
            design = equation.design.matrix(values).cpu().numpy()
            centred = design - design.mean(0)
            explained = centred @ mode[paths]
            unexplained = np.exp(2 * mode[log_sds].mean())
            variance = unexplained + explained.var()
            by_sd[number, log_sds] = unexplained / variance / len(log_sds)
            by_paths[number, paths] = explained @ centred / len(centred) / variance
            causes[number, paths] = ~is_intercept
            means[number, paths] = is_intercept
            sds.append(np.sqrt(variance))
        for node in block.members.values():
            if isinstance(node, Regression):
                design = node.equation.design
                paths = self.places[node.equation.site("coefficients")].reshape(-1, design.width)
                for column, product in enumerate(design.products):
                    for factor in (design.factors[number] for number, _, _ in product):
                        if factor.is_linear and factor.columns[0] in latent:
                            effects[latent.index(factor.columns[0]), paths[:, column]] += 1
        tensor = self.mode.new_tensor
        self.sds = tensor(np.array(sds))
        self.scale_slopes = tensor(by_sd + by_paths)
        self.path_slopes = tensor(by_paths)
        self.paths_in = tensor(causes * mode)
        self.scale_powers = tensor(causes - effects)
        self.means = tensor(means)

    def _set_items(self, block: LatentBlock, latent: list[str]) -> None:
        nodes = block.members.values()
        items = [node.equation for node in nodes if isinstance(node, Item) and node.equation.of in latent]
        markers = [next(item for item in items if item.is_marker and item.of == name) for name in latent]
        others = [item for item in items if not item.is_marker]
        gaps = np.zeros((len(items), len(self.mode)))
        for number, item in enumerate([*markers, *others]):
            gaps[number, self.places.get(item.site("gap"), [])] = 1
        tensor = self.mode.new_tensor
        lines = np.array([self.places[item.site("line")] for item in others])
        self.intercepts, self.loadings = torch.as_tensor(lines.T.copy(), device=self.mode.device)
        self.latent_of = torch.as_tensor([latent.index(item.of) for item in others], device=self.mode.device)
        self.centres = tensor([marker.centre for marker in markers])
        self.gaps = tensor(gaps)
        self.is_gap = self.gaps.sum(0)
        # One over the sd of each item's error. It is 0 for a gaussian item, whose error is no unit of anything.
        self.precisions = tensor([1 / LINK_SDS.get(item.link, np.inf) for item in [*markers, *others]])

    def _moved(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Map standardised steps from the mode, [..., size], to points and log-determinants."""
        mode = self.mode
        log_scales = steps @ self.scale_slopes.T
        standard_steps = steps - log_scales @ self.paths_in
        log_determinant = (standard_steps @ self.path_slopes.T).log1p().sum(-1)

        # Loadings for one sd of the latent variable, and the log of the growth in the sd behind each item's levels.
        sds = self.sds * log_scales.exp()
        loadings_before = mode[self.loadings] * self.sds[self.latent_of]
        bend = (self.precisions[len(self.sds) :] / LINEAR_LOADINGS).clamp(min=1e-6)
        angles = bend * steps[..., self.loadings] + (bend * loadings_before).asinh()
        loadings = angles.sinh() / bend
        after = (torch.cat([sds, loadings], -1) * self.precisions).square().log1p()
        before = (torch.cat([self.sds, loadings_before]) * self.precisions).square().log1p()
        log_growth = (after - before) / 2
        of_markers, of_others = log_growth.tensor_split([len(self.sds)], -1)

        log_factors = log_scales @ self.scale_powers + of_markers @ self.means
        gap_steps = (steps * self.is_gap).square().add(1).sqrt()
        points = (
            (mode + standard_steps) * log_factors.exp() + log_growth @ self.gaps - GAP_SKEW * (gap_steps - 1)
        )
        log_slopes = log_factors + (-GAP_SKEW * self.is_gap * steps / gap_steps).log1p()

        # An intercept is taken at the latent variable's mean.
        slopes = loadings / sds[..., self.latent_of]
        offsets = (points @ self.means.T - self.centres)[..., self.latent_of]
        offsets_before = (self.means @ mode - self.centres)[self.latent_of]
        at_mean = points[..., self.intercepts] + mode[self.loadings] * offsets_before
        points = points.index_copy(-1, self.intercepts, at_mean * of_others.exp() - slopes * offsets)
        points = points.index_copy(-1, self.loadings, slopes)
        by_item = of_others + angles.cosh().log() - log_scales[..., self.latent_of]
        return points, log_determinant + log_slopes.sum(-1) + by_item.sum(-1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Standardised(Target):
    """The same posterior, as a density of standardised points."""

    plain: Target
    to_plain: _Map

    def log_prob(self, points: Tensor, batch: Likelihood | None = None) -> Tensor:
        points, log_determinant = self.to_plain(points)
        return self.plain.log_prob(points, batch) + log_determinant

    def parameters_at(self, points: Tensor) -> dict[str, Tensor]:
        return self.plain.parameters_at(self.to_plain(points)[0])

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        points, log_determinant = self.to_plain(points)
        parameters, log_jacobian = self.plain.constrain(points)
        return parameters, log_jacobian + log_determinant


def standardised(target: Target, laplace: Normal) -> Target:
    """Return the target in standardised coordinates, if it has a measurement model, unless it is more skewed in them.

    A tight prior on a path can make it so. The Laplace approximation is the same in both.
    """
    block = target.block
    if block is None or target.analyses > 1 or target.likelihood.remainder:
        return target
    items = (node.equation for node in block.members.values() if isinstance(node, Item))
    with_loadings = {item.of for item in items if not item.is_marker}
    latent = [name for name in block.scales if name in with_loadings]
    if not latent:
        return target
    shared = {field.name: getattr(target, field.name) for field in fields(Target)}
    candidate = _Standardised(**shared, plain=target, to_plain=_Map(target, block, latent, laplace.mean[0]))
    z = antithetic(np.random.default_rng(0).standard_normal((TRIAL_PAIRS, laplace.mean.shape[-1])))
    points = laplace(laplace.mean.new_tensor(z))

    def skew(trial: Target) -> Tensor:
        up, down = trial.log_prob(points).chunk(2, -1)
        return (up - down).abs().mean()

    return candidate if skew(candidate) < MAX_SKEW_RATIO * skew(target) else target


def plain_points(target: Target, points: Tensor) -> Tensor:
    """Map points of a target that `standardised` gave, [analyses, draws, size], to those of the one that it took."""
    return target.to_plain(points)[0] if isinstance(target, _Standardised) else points
