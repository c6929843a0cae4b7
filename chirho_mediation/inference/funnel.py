"""Bending a guide, so that the spread of many coefficients follows the sd of the noise."""

import torch
from torch import Tensor
from torch.distributions import ExpTransform

from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.numerics.curvature import FORWARD

WIDE = 100  # parameters; with fewer, a normal guide is close enough
MAX_SCALES = 8


class Funnel:
    """A change of the whitened variables of one analysis.

    Along each of the `axes`, [scales, size], which move the positive parameters, the posterior's curvature in the other
    directions changes. Those are stretched to match, at the rate found between one sd below the mean and one above.
    """

    def __init__(self, target: Target, guide: Normal, axes: Tensor) -> None:
        eye = axes.new_ones(axes.shape[-1]).diag()
        others = eye - axes.T @ axes

        offsets = FORWARD.offsets(eye)

        def curvature(z: Tensor) -> Tensor:
            """At a whitened point, [size], in the other directions, [size, size]."""
            gradients = target.with_gradient(guide(z + offsets))[1][0]
            return others @ FORWARD.curvature(gradients @ guide.scale[0]) @ others

        self.axes = axes
        # The two points lie two sds apart, and a log sd changes half as fast as the log of its curvature.
        rates = [(curvature(-axis) - curvature(axis)) / 4 for axis in axes]
        self.stretches = [torch.linalg.eigh(rate.nan_to_num(0, 0, 0)) for rate in rates]

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moved points, [proposals, size], and the log-determinant of the move."""
        log_jacobian = z.new_zeros(len(z))
        for axis, (rates, directions) in zip(self.axes, self.stretches, strict=True):
            log_stretch = (z @ axis)[:, None] * rates
            z = (z @ directions * log_stretch.exp()) @ directions.T
            log_jacobian += log_stretch.sum(-1)
        return z, log_jacobian


def find_funnel(target: Target, guide: Normal) -> Funnel | None:
    """A wide equation has one, unless it has latent values: their scales have no such simple effect."""
    if target.analyses > 1 or guide.mean.shape[-1] < WIDE or target.simpler or target.block:
        return None
    by_site = zip(target.priors.values(), guide.scale[0].tensor_split(target.boundaries), strict=True)
    scales = [rows for prior, rows in by_site if isinstance(prior.transform, ExpTransform)]
    if not 0 < sum(map(len, scales)) <= MAX_SCALES:
        return None
    return Funnel(target, guide, torch.linalg.qr(torch.cat(scales).T).Q.T)
