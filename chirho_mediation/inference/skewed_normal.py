"""A normal approximation whose margins are skewed, as the log of a variance that may be near 0 is."""

from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor

from chirho_mediation.inference.likelihood.target import Normal
from chirho_mediation.model.chunks import in_order

TAIL = 0.05  # the share beyond each of the two quantiles that the margins are fitted to
MAX_SKEW = 0.75  # at which one tail is 7 times as long as the other
SKEW_BY_CHANCE = 2.5  # over the root of the number of points
POINTS_A_PARAMETER = 10  # at which their correlations count as much as the earlier ones
_TAIL_SCORE = float(-ndtri(TAIL))


class SkewedNormal(NamedTuple):
    """The distribution of `centre + spread * bent(root @ z)`, for standard normal z.

    `bent(u)` is `u - skew * (sqrt(1 + u^2) - 1)`, with slopes of 1 + skew far left and 1 - skew far right.
    """

    centre: Tensor  # [analyses, 1, size]
    spread: Tensor
    skew: Tensor
    root: Tensor  # of a correlation matrix, [analyses, size, size]

    @classmethod
    def of(cls, normal: Normal) -> "SkewedNormal":
        sds = normal.scale.norm(dim=-1, keepdim=True)
        return cls(normal.mean[:, None], sds.mT, torch.zeros_like(sds.mT), normal.scale / sds)

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map z, [analyses, points, size], to points. Also return the first two derivatives of each `bent`."""
        u = z @ self.root.mT
        hypotenuse = u.square().add_(1).sqrt_()
        points = self.centre.addcmul(self.spread, u.addcmul(self.skew, 1 - hypotenuse))
        return points, 1 - self.skew * u / hypotenuse, -self.skew / hypotenuse.pow(3)

    def whitened(self, points: Tensor) -> Tensor:
        return torch.linalg.solve(self.root, self._unbent(points).mT).mT

    def refitted(self, points: Tensor) -> "SkewedNormal":
        """Move to the margins and the correlations of some points, as far as their number can be trusted."""
        _, count, size = points.shape
        in_turn = in_order(points.mT.contiguous()).mT
        places = (round(share * (count - 1)) for share in (TAIL, 0.5, 1 - TAIL))
        low, median, high = (in_turn[:, place, None] for place in places)
        # A chain that has not yet moved must not leave a width of 0.
        spread = ((high - low) / (2 * _TAIL_SCORE)).maximum(self.spread / 10)
        skew = (2 * median - low - high) / (2 * spread * ((1 + _TAIL_SCORE**2) ** 0.5 - 1))
        skew = torch.nn.functional.softshrink(skew, SKEW_BY_CHANCE / count**0.5).clamp(-MAX_SKEW, MAX_SKEW)
        margins = self._replace(centre=median, spread=spread, skew=skew)
        u = margins._unbent(points)
        u = u - u.mean(1, keepdim=True)
        u = u / (u.norm(dim=1, keepdim=True) + 1e-300)
        trust = count / (count + POINTS_A_PARAMETER * size)
        # The two roots side by side are a root of the mixture, whose QR keeps the digits of strong correlations.
        roots = torch.cat([trust**0.5 * u, (1 - trust) ** 0.5 * self.root.mT], 1)
        return margins._replace(root=torch.linalg.qr(roots, mode="r").R.mT)

    def _unbent(self, points: Tensor) -> Tensor:
        shifted = (points - self.centre) / self.spread - self.skew
        room = 1 - self.skew.square()
        return (shifted + self.skew * (shifted.square() + room).sqrt()) / room
