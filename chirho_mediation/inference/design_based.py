"""Draws whose spread is that of repeated sampling under the design, for weighted rows.

A weighted likelihood has the right centre and an arbitrary spread. Each draw here is one Newton step
towards the fit under a Bayesian bootstrap of the sampling units, with the prior perturbed to match. All
equations, and later the average over rows, share each draw's bootstrap weights.
"""

from math import sqrt

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.mode import Normal
from chirho_mediation.likelihood.block import Block
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.spec.sampling import Sampling

NUDGE = 1e-4


def design_based(
    block: Block,
    guide: Normal,
    sampling: Sampling,
    bootstrap: Bootstrap,
    draws: int,
    rng: np.random.Generator,
) -> Tensor:
    size = guide.mean.shape[-1]
    eye = torch.eye(size, dtype=guide.mean.dtype, device=guide.mean.device)
    nearby = guide(NUDGE * torch.cat([eye, -eye]))
    scores = _unit_scores(block, nearby, sampling, bootstrap)
    z = np.concatenate([(pull - 1) @ scores for _, pull in bootstrap.pulls(draws)])

    # A variance from few units, or from a few heavy ones, is too small and itself unsure.
    squares = bootstrap.mass**2
    units = bootstrap.mass.sum() ** 2 / squares.sum()
    z *= sqrt((units + 1) / max(units - 1, 1))
    freedom = max(squares.sum() ** 2 / (squares**2).sum() - 1, 3)
    z /= np.sqrt(np.random.default_rng([bootstrap.seed, 4]).chisquare(freedom, (draws, 1)) / freedom)

    with torch.enable_grad():
        nearby.requires_grad_()
        slope = torch.autograd.grad(block.log_prior(nearby).sum(), nearby)[0] @ guide.scale
    values, vectors = np.linalg.eigh(((slope[size:] - slope[:size]) / (2 * NUDGE)).detach().cpu().numpy())
    z += rng.standard_normal(z.shape) * np.sqrt(values.clip(min=0)) @ vectors.T
    return guide(guide.mean.new_tensor(z - z.mean(0)))


def _unit_scores(block: Block, nearby: Tensor, sampling: Sampling, bootstrap: Bootstrap) -> np.ndarray:
    """Return each unit's weighted score in the whitened space, [units, size]."""
    size, thetas = nearby.shape[-1], block.by_site(nearby)
    scores = np.zeros((len(bootstrap.mass), size))
    # A row pulls the fit towards itself in proportion to its weight, so its residual understates its noise.
    weights = sampling.weights_of(np.arange(len(bootstrap.unit)))
    widest = max(mechanism.form.size for mechanism in block.mechanisms)
    weights = weights / (1 - widest * weights / weights.sum()).clip(min=0.5)
    for piece in block.pieces:
        rows = piece.rows
        share = sparse.csc_array(
            (weights[rows.members], (bootstrap.unit[rows.members], rows.pattern)),
            (len(scores), len(rows)),
        )
        for some in slices(len(rows), 4 * chunk_size(nearby.device) // (size * piece.width)):
            density = piece.by_row(thetas, some, {})
            scores += share[:, some] @ ((density[:size] - density[size:]) / (2 * NUDGE)).T.cpu().numpy()
    return scores
