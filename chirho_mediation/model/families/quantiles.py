"""Noise that follows a table of quantiles, as an increasing function of standard normal noise.

Tables are [..., 1, tables x TABLE_KNOTS], and `which` picks one for each row. Beyond a table's ends, the function
goes on with slope 1, which leaves its mean as it is and gives every value a noise that produces it.
"""

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from chirho_mediation.model.families.normal import MAX_SCORE

TABLE_KNOTS = 33
_STEP = 0.2  # between the knots' normal scores, which run from -3.2 to 3.2
SCORES = (np.arange(TABLE_KNOTS) - TABLE_KNOTS // 2) * _STEP
# Each entry is the mean of its bin.
BIN_EDGES = np.concatenate([[-np.inf], SCORES[1:] - _STEP / 2, [np.inf]])
_APART = 1e4  # further than any standardised residual
_EXTENDED_KNOTS = TABLE_KNOTS + 2  # with one more at each end, for the slope beyond it
_CENTRE = TABLE_KNOTS // 2 + 1  # the position of the score 0 among those


def _mean_weights() -> np.ndarray:
    """Return each knot's weight in the mean of the interpolated noise, by the midpoint rule, [TABLE_KNOTS]."""
    edges = np.linspace(-MAX_SCORE, MAX_SCORE, 3201)
    middles = (edges[1:] + edges[:-1]) / 2
    mass = np.diff(ndtr(edges))
    return np.array([np.interp(middles, SCORES, unit) @ mass for unit in np.eye(TABLE_KNOTS)])


_MEAN_WEIGHTS = _mean_weights()


def table_means(tables: Tensor) -> Tensor:
    """Map [..., tables x TABLE_KNOTS] to [..., tables]."""
    return tables.unflatten(-1, (-1, TABLE_KNOTS)) @ tables.new_tensor(_MEAN_WEIGHTS)


def interpolate(tables: Tensor, which: Tensor, z: Tensor) -> Tensor:
    """Map standard normal noise `z`, [..., rows], to noise that follows the tables. `which` broadcasts with `z`."""
    position = z / _STEP + _CENTRE
    segment = position.floor().clamp(0, TABLE_KNOTS)
    low, rise = _segments(_extended(tables), segment + _EXTENDED_KNOTS * which)
    return torch.addcmul(low, rise, position - segment)


def invert(tables: Tensor, which: Tensor, value: Tensor) -> Tensor:
    """Return the noise that `interpolate` maps to `value`, [..., rows]."""
    knots = _extended(tables)
    # Moved far apart, the tables form one sorted sequence, which a single search covers.
    table_of_knot = torch.arange(knots.shape[-1], device=knots.device) // _EXTENDED_KNOTS
    apart = knots + _APART * table_of_knot
    sought = value.clamp(-_APART / 3, _APART / 3) + _APART * which
    shape = np.broadcast_shapes(sought.shape[:-1], knots.shape[:-1])
    knots_below = torch.searchsorted(
        apart.expand(*shape, -1).contiguous(), sought.expand(*shape, -1).contiguous()
    )
    first_knot = _EXTENDED_KNOTS * which
    segment = (knots_below - 1 - first_knot).clamp(0, TABLE_KNOTS)
    low, rise = _segments(knots, segment + first_knot)
    fraction = ((value - low) / rise).where(rise > 1e-12, 0.5)  # in a flat segment, take the middle
    return (segment + fraction - _CENTRE) * _STEP


def _extended(tables: Tensor) -> Tensor:
    """Map [..., 1, tables x TABLE_KNOTS] to [..., tables x _EXTENDED_KNOTS]."""
    by_table = tables[..., 0, :].unflatten(-1, (-1, TABLE_KNOTS))
    return torch.cat([by_table[..., :1] - _STEP, by_table, by_table[..., -1:] + _STEP], -1).flatten(-2)


def _segments(knots: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value at each knot of `index`, [..., rows], and the rise from there to the next."""
    shape = np.broadcast_shapes(index.shape[:-1], knots.shape[:-1])
    index = index.long().expand(*shape, -1)
    rises = knots.diff()
    low = knots.expand(*shape, -1).gather(-1, index)
    rise = rises.expand(*shape, -1).gather(-1, index)
    return low, rise


def exponential_moments(tables: Tensor, sds: Tensor) -> Tensor:
    """Return the mean of exp(sd x noise), [..., 1, tables], for sds of that shape."""
    z = tables.new_tensor(np.arange(-64, 65) * _STEP / 2)
    weights = (-0.5 * z.square()).softmax(0)
    moments = []
    for number, sd in enumerate(sds.unbind(-1)):
        noise = interpolate(tables, z.new_full((), number), z)
        moments.append((sd * noise).exp() @ weights)
    return torch.stack(moments, -1)[..., None, :]
