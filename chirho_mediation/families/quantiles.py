"""A distribution given by a table of its quantiles, as a function of standard normal noise."""

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

KNOTS = 33
_STEP = 0.2
_SCORES = (np.arange(KNOTS) - KNOTS // 2) * _STEP
BIN_EDGES = np.concatenate(
    [[-np.inf], _SCORES[1:] - _STEP / 2, [np.inf]]
)  # each entry is the mean of its bin


def _mean_weights() -> np.ndarray:
    edges = np.linspace(-8, 8, 3201)
    middles, mass = (edges[1:] + edges[:-1]) / 2, np.diff(ndtr(edges))
    return np.array([np.interp(middles, _SCORES, unit) @ mass for unit in np.eye(KNOTS)])


_MEAN_WEIGHTS = _mean_weights()


def recentred(tables: Tensor, mean: Tensor) -> Tensor:
    """Shift tables [..., KNOTS] so that interpolating them gives exactly this mean."""
    return tables + (mean - tables @ tables.new_tensor(_MEAN_WEIGHTS)[:, None])


def interpolate(tables: Tensor, which: Tensor, z: Tensor) -> Tensor:
    """`tables` is [..., 1, tables x KNOTS]. `which` picks a table, and broadcasts with the noise `z`, [..., rows]."""
    place = (z / _STEP + KNOTS // 2).clamp(0, KNOTS - 1)
    left = place.floor().clamp(max=KNOTS - 2)
    index, tables = (left + KNOTS * which).long(), tables[..., 0, :]
    shape = np.broadcast_shapes(index.shape[:-1], tables.shape[:-1])
    index = index.expand(*shape, -1)
    low, rise = (part.expand(*shape, -1).gather(-1, index) for part in (tables, tables.diff()))
    return torch.addcmul(low, rise, place - left)
