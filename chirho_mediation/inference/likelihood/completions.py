"""Ways to complete rows that lack the same variables of a user's module.

Levels are enumerated. Other gaps are drawn from their own equations, with quasi-random noise, and
weighed by the rest of the row: this needs no normality, and copes with any family and any transform.
More are drawn for rows whose weights are uneven. A few completions of each row are then kept.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import log, prod

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.numerics.quasi_random import sobol_grid

MAX_ENUMERATED_COMBINATIONS = 64
MAX_SAMPLES = 2**14
# Each goes before a variable's name.
LACKED = "<lacked> "
COUNTS = "<counts> "
WIDER = 1.4  # the noise's sd in the proposal, so that rows far out are still covered


@dataclass(frozen=True, eq=False)
class Completed:
    """Some rows of a group, with the completions that are kept, each [rows, completions]."""

    rows: np.ndarray
    values: dict[str, Tensor]
    log_weights: Tensor
    gradient: dict[str, Tensor]  # of their weighted log-likelihood, from all the completions drawn
    effective: Tensor  # [rows]: the effective number of those


class Completer:
    def __init__(self, involved: Sequence[Node], latent: Sequence[str], kept: int, seed: int) -> None:
        """`involved` are the equations that read or give a `latent` variable, in causal order."""
        self.involved = involved
        self.seed = seed
        equations = {node.equation.name: node.equation for node in involved}
        self.summed: dict[str, tuple[float, ...]] = {}
        for name in sorted(latent, key=lambda name: len(equations[name].support)):
            combinations = len(equations[name].support) * prod(map(len, self.summed.values()))
            if 0 < combinations <= MAX_ENUMERATED_COMBINATIONS:
                self.summed[name] = equations[name].support
        self.latent = latent
        self.noises = sum(equations[name].noises for name in latent if name not in self.summed)
        self.combinations = list(product(*self.summed.values()))
        simple = self.noises == 1 and not self.summed
        if not self.noises:
            self.kept = len(self.combinations)
        else:
            self.kept = kept if simple else 2 * kept
        # A row starts with so many samples, and gets more until its weights are worth `enough` even ones.
        self.first_samples = 64 if self.noises == 1 else 256
        self.enough = 16 if self.noises == 1 else 48

    def enumerated(self, like: Tensor, rows: int) -> Completed:
        """With nothing to draw, the completions are exact, whatever the parameters."""
        values = {name: grid.T.expand(rows, -1) for name, grid in self._grid(like, 1).items()}
        return Completed(
            np.arange(rows), values, like.new_zeros(rows, self.kept), {}, like.new_full((rows,), torch.inf)
        )

    def drawn(
        self, parameters: Parameters, known: Mapping[str, Tensor], counts: Tensor
    ) -> Iterator[Completed]:
        """`known` holds [rows] for the other variables."""
        # Each row shifts the shared points by its own amounts. The first shift is for thinning.
        shifts = counts.new_tensor(np.random.default_rng(self.seed).random((len(counts), self.noises + 1)))
        pending = np.arange(len(counts))
        samples = self.first_samples
        while len(pending):
            points = counts.new_tensor(sobol_grid(self.noises, samples))
            is_last_round = samples >= MAX_SAMPLES
            unsettled = []
            rows_at_once = 2 * chunk_size(counts.device) // (samples * len(self.combinations))
            for chunk in slices(len(pending), rows_at_once):
                rows = torch.as_tensor(pending[chunk], device=counts.device)
                given = {name: x[rows] for name, x in known.items()}
                values, base = self._propose(parameters, given, (points[:, None] + shifts[rows, 1:]) % 1)
                log_weights = base + self._density(parameters, given | values)
                log_weights = log_weights.nan_to_num(-1e300, -1e300, -1e300)
                effective = 1 / log_weights.softmax(0).square().sum(0)
                done = (effective >= self.enough) & (log_weights.amax(0) > -1e299) | is_last_round
                unsettled.append(pending[chunk][~done.cpu().numpy()])
                if not done.any():
                    continue
                # An impossible completion takes the likeliest one's values and no weight, to keep gradients finite.
                likeliest = log_weights.argmax(0, keepdim=True)
                usable = log_weights > -1e299
                values = {
                    name: x.where(usable, x.gather(0, likeliest))[:, done] for name, x in values.items()
                }
                base = base.where(usable, -1e300)[:, done]
                given = {name: x[done] for name, x in given.items()}
                gradient = self._gradient(parameters, given | values, base, counts[rows][done])
                kept = self._thin(values, base, log_weights[:, done], shifts[rows, 0][done])
                yield Completed(pending[chunk][done.cpu().numpy()], *kept, gradient, effective[done])
            pending = np.concatenate(unsettled)
            samples *= 4

    def _grid(self, like: Tensor, samples: int) -> dict[str, Tensor]:
        grid = like.new_tensor(self.combinations).repeat_interleave(samples, 0)
        return {name: grid[:, position, None] for position, name in enumerate(self.summed)}

    def _propose(
        self, parameters: Parameters, given: dict[str, Tensor], uniform: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Map `uniform`, [samples, rows, noises], to latent values and log weights, each [completions, rows]."""
        noise = (WIDER * torch.special.ndtri(uniform.clamp(min=1e-12))).repeat(len(self.combinations), 1, 1)
        # This is the noise's density over the proposal's.
        log_ratio = -0.5 * (1 - WIDER**-2) * noise.square().sum(-1)
        base = log_ratio + self.noises * log(WIDER) - log(len(uniform))
        values = self._grid(uniform, len(uniform))
        used = 0
        for node in self.involved:
            name = node.equation.name
            if name in self.latent and name not in self.summed:
                node_noise = noise[..., used : used + node.equation.noises]
                used += node.equation.noises
                conditional = node.forward(parameters, given | values)
                values[name] = conditional.value(node_noise)
                base = base - conditional.log_prob(values[name])
        return {name: x.expand(base.shape) for name, x in values.items()}, base

    def _density(self, parameters: Parameters, values: dict[str, Tensor]) -> Tensor:
        first, *others = (self._scored(node, parameters, values) for node in self.involved)
        return sum(others, first)

    def _scored(self, node: Node, parameters: Parameters, values: dict[str, Tensor]) -> Tensor:
        return node.log_prob(parameters, values)

    def _gradient(
        self, parameters: Parameters, values: dict[str, Tensor], base: Tensor, counts: Tensor
    ) -> dict[str, Tensor]:
        with torch.enable_grad():
            leaves = {site: x.clone().requires_grad_() for site, x in parameters.items()}
            total = (base + self._density(leaves, values)).logsumexp(0) @ counts
            gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            return dict(zip(leaves, gradients, strict=True))

    def _thin(
        self, values: dict[str, Tensor], base: Tensor, log_weights: Tensor, offset: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Sample systematically by the weights' square roots, which keeps the tails that other parameters need."""
        log_chance = (0.5 * log_weights).log_softmax(0).T
        marks = (torch.arange(self.kept, device=base.device) + offset[:, None]) / self.kept
        chosen = torch.searchsorted(log_chance.exp().cumsum(1).contiguous(), marks).clamp(max=len(base) - 1)
        # Each row is scaled to its likelihood under all the completions.
        level = log_weights.logsumexp(0) - (log_weights.T - log_chance).gather(1, chosen).logsumexp(1)
        kept = {name: x.T.gather(1, chosen) for name, x in values.items()}
        return kept, (base.T - log_chance).gather(1, chosen) + level[:, None]


class MixedCompleter(Completer):
    """For rows that each lack other variables, since a round of calls for each rare pattern would cost too much.

    `known` has every variable, with any value in its gaps. It marks where each is `LACKED`, and where it `COUNTS`.
    """

    def __init__(
        self, involved: Sequence[Node], latent: Sequence[str], kept: int, seed: int, noises: int
    ) -> None:
        """`noises` is the most that any row needs."""
        super().__init__(involved, latent, kept, seed)
        self.summed = {}
        self.combinations = [()]
        self.noises = noises
        self.kept = kept
        self.enough = 16
        self.first_samples = 64

    def _propose(
        self, parameters: Parameters, given: dict[str, Tensor], uniform: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """A row's first gap takes the first dimensions of noise, which are the most even."""
        noise = WIDER * torch.special.ndtri(uniform.clamp(min=1e-12))
        values: dict[str, Tensor] = {}
        base = uniform.new_full(uniform.shape[:2], -log(len(uniform)))
        used = uniform.new_zeros(uniform.shape[1]).long()
        for node in self.involved:
            name = node.equation.name
            if name not in self.latent:
                continue
            count = node.equation.noises
            rows = given[LACKED + name].nonzero()[:, 0]
            values[name] = given[name].expand(base.shape).clone()
            dimensions = used[rows, None] + torch.arange(count, device=rows.device)
            node_noise = noise[:, rows[:, None], dimensions]
            parents = {n: (given | values)[n][..., rows] for n in (name, *node.equation.parents)}
            conditional = node.forward(parameters, parents)
            drawn = conditional.value(node_noise)
            values[name][:, rows] = drawn
            log_ratio = count * log(WIDER) - 0.5 * (1 - WIDER**-2) * node_noise.square().sum(-1)
            base[:, rows] += log_ratio - conditional.log_prob(drawn)
            used[rows] += count
        return values, base

    def _scored(self, node: Node, parameters: Parameters, values: dict[str, Tensor]) -> Tensor:
        return node.log_prob(parameters, values).where(values[COUNTS + node.equation.name], 0.0)
