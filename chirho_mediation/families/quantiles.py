"""Noise that follows a table of quantiles, as an increasing function of standard normal noise.

Tables are [..., 1, tables x KNOTS], and `which` picks one for each row. Beyond a table's ends, the function goes on
with slope 1, which leaves its mean as it is and gives every value a noise that produces it.
"""

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

KNOTS = 33
_STEP = 0.2
SCORES = (np.arange(KNOTS) - KNOTS // 2) * _STEP
# Each entry is the mean of its bin.
BIN_EDGES = np.concatenate([[-np.inf], SCORES[1:] - _STEP / 2, [np.inf]])
_APART = 1e4  # further than any standardised residual


def _mean_weights() -> np.ndarray:
    edges = np.linspace(-8, 8, 3201)
    middles, mass = (edges[1:] + edges[:-1]) / 2, np.diff(ndtr(edges))
    return np.array([np.interp(middles, SCORES, unit) @ mass for unit in np.eye(KNOTS)])


_MEAN_WEIGHTS = _mean_weights()


def table_means(tables: Tensor) -> Tensor:
    """Map [..., tables x KNOTS] to [..., tables]."""
    return tables.unflatten(-1, (-1, KNOTS)) @ tables.new_tensor(_MEAN_WEIGHTS)


def interpolate(tables: Tensor, which: Tensor, z: Tensor) -> Tensor:
    """`which` broadcasts with the noise `z`, [..., rows]."""
    place = z / _STEP + (KNOTS // 2 + 1)
    segment = place.floor().clamp(0, KNOTS)
    low, rise = _segments(_extended(tables), segment + (KNOTS + 2) * which)
    return torch.addcmul(low, rise, place - segment)


def invert(tables: Tensor, which: Tensor, value: Tensor) -> Tensor:
    """Return the noise that `interpolate` maps to `value`."""
    knots = _extended(tables)
    # Moved far apart, the tables form one sorted sequence, which a single search covers.
    apart = knots + _APART * (torch.arange(knots.shape[-1], device=knots.device) // (KNOTS + 2))
    sought = value.clamp(-_APART / 3, _APART / 3) + _APART * which
    shape = np.broadcast_shapes(sought.shape[:-1], knots.shape[:-1])
    found = torch.searchsorted(apart.expand(*shape, -1).contiguous(), sought.expand(*shape, -1).contiguous())
    segment = (found - 1 - (KNOTS + 2) * which).clamp(0, KNOTS)
    low, rise = _segments(knots, segment + (KNOTS + 2) * which)
    return (segment + ((value - low) / rise).where(rise > 1e-12, 0.5) - (KNOTS // 2 + 1)) * _STEP


def _extended(tables: Tensor) -> Tensor:
    each = tables[..., 0, :].unflatten(-1, (-1, KNOTS))
    return torch.cat([each[..., :1] - _STEP, each, each[..., -1:] + _STEP], -1).flatten(-2)


def _segments(knots: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    shape = np.broadcast_shapes(index.shape[:-1], knots.shape[:-1])
    index = index.long().expand(*shape, -1)
    low, rise = (part.expand(*shape, -1).gather(-1, index) for part in (knots, knots.diff()))
    return low, rise


def exponential_moments(tables: Tensor, sds: Tensor) -> Tensor:
    """Return the mean of exp(sd x noise), [..., 1, tables], for sds of that shape."""
    z = tables.new_tensor(np.arange(-64, 65) * _STEP / 2)
    weights = (-0.5 * z.square()).softmax(0)
    noises = (interpolate(tables, z.new_full((), number), z) for number in range(sds.shape[-1]))
    return torch.stack([(sd * x).exp() @ weights for sd, x in zip(sds.unbind(-1), noises, strict=True)], -1)[
        ..., None, :
    ]
