"""Evaluating worlds over rows and draws in pieces that fit in cache, with quasi-random noise."""

from collections.abc import Iterator
from math import ceil
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.effects.population import Population
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.transforms import Values
from chirho_mediation.numerics.quasi_random import SobolNormal, power_of_two
from chirho_mediation.progress import tick


class Evaluator(Protocol):
    """What `Worlds` offers, whichever kind of model is behind it."""

    noises: int
    nodes: int
    width: int
    cost: int

    def __call__(self, draws: Parameters, given: Values, noise: Tensor) -> Tensor: ...


def sweep(
    evaluate: Evaluator,
    parameters: Parameters,
    population: Population,
    rows: np.ndarray,
    samples: int,
    seed: int,
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (some draws, some of `rows`, values [cells, draws, rows]).

    A row's noise is a run of a scrambled Sobol sequence and its mirror image, so errors cancel both
    within a row and between neighbouring rows. It depends on the seed, and not on the draws.
    """
    like = next(iter(parameters.values()))
    draws = like.shape[-2]
    budget = max(2 * chunk_size(like.device) // (evaluate.width * samples), 1)
    rows_at_once = max(budget // min(draws, 16), 1)
    # A run of a Sobol sequence is balanced only if its length is a power of two.
    step = min(2 ** int(np.log2(rows_at_once)), power_of_two(len(rows)))
    sobol = SobolNormal(evaluate.noises, seed) if evaluate.noises else None
    for row_chunk in slices(len(rows), step):
        given = population.rows(rows[row_chunk])
        count = row_chunk.stop - row_chunk.start
        noise = like.new_zeros(1, count, 0)
        if sobol:
            by_row = sobol.draw(step * samples // 2).reshape(step, samples // 2, -1)[:count]
            # Rows lie side by side in memory, which the kernels that read the noise need.
            half = like.new_tensor(by_row.transpose(2, 1, 0).copy())
            noise = torch.cat([half, -half], dim=1).permute(1, 2, 0)
        # Each call has a fixed cost, so a few draws more than fit do not get one of their own.
        calls = max(round(draws * count / budget), 1)
        for draw_chunk in slices(draws, ceil(draws / calls)):
            part = {site: values[..., draw_chunk, :] for site, values in parameters.items()}
            tick()
            yield draw_chunk, row_chunk, evaluate(part, given, noise)
