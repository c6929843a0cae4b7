"""Hamiltonian Monte Carlo with many chains as one batch, for posteriors that no normal fits."""

from math import ceil, pi, sqrt

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import listing
from chirho_mediation.inference.diagnostics import Diagnostics, Sampled
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.progress import progress_bar

CHAINS = 16
WARM_UP = (30, 50, 30)  # the space is whitened again between stages
TRANSITIONS_A_ROUND = 100
MAX_HMC_ROUNDS = 80
MAX_LEAPFROG_STEPS = 48
TARGET_ACCEPTANCE = 0.85
DIVERGENCE_THRESHOLD = 1000.0  # of the error in the energy
MAX_R_HAT = 1.01
MIN_HMC_ESS = 400
MAX_DIVERGENT = 0.01
HOPELESS = (
    MAX_R_HAT - 1
) * MAX_HMC_ROUNDS  # R-hat - 1 falls as 1 / rounds; past this product it won't get there


class _Chains:
    """Chains [analyses, chains, size], in the space in which `frame` makes the posterior near standard normal."""

    def __init__(self, target: Target, frame: Normal, rng: np.random.Generator) -> None:
        self.target = target
        self.rng = rng
        analyses, size = frame.mean.shape
        self.step_size = np.full((analyses, 1, 1), 0.6 * size**-0.25)
        self.place(frame, frame.mean.new_tensor(rng.standard_normal((analyses, CHAINS, size))))

    def place(self, frame: Normal, z: Tensor) -> None:
        self.frame = frame
        self.z = z
        self.density, self.gradient = self._evaluate(z)

    def advance(self) -> Tensor:
        """Make one transition, and return each chain's error in the energy."""
        leapfrog_steps = min(ceil(self.rng.uniform(0.3, 0.7) * pi / self.step_size.min()), MAX_LEAPFROG_STEPS)
        step = self.z.new_tensor(self.step_size * self.rng.uniform(0.6, 1.2, (CHAINS, 1)))
        momentum = self.z.new_tensor(self.rng.standard_normal(self.z.shape))
        before = self.density - 0.5 * momentum.square().sum(-1)
        z = self.z
        gradient = self.gradient
        for _ in range(leapfrog_steps):
            momentum = momentum + 0.5 * step * gradient
            z = z + step * momentum
            density, gradient = self._evaluate(z)
            momentum = momentum + 0.5 * step * gradient
        error = (before - density + 0.5 * momentum.square().sum(-1)).nan_to_num(torch.inf)
        accept = error < z.new_tensor(self.rng.standard_exponential(error.shape))
        self.z = z.where(accept[..., None], self.z)
        self.gradient = gradient.where(accept[..., None], self.gradient)
        self.density = density.where(accept, self.density)
        return error

    def warm_up(self, iterations: int) -> Tensor:
        """Tune the step size. Return the points of the last two thirds, [analyses, points, size]."""
        visited = []
        for iteration in range(iterations):
            errors = self.advance()
            acceptance = (-errors).exp().clamp(max=1).mean(-1).cpu().numpy()[:, None, None]
            self.step_size *= np.exp(2 * (acceptance - TARGET_ACCEPTANCE) / sqrt(1 + iteration))
            visited.append(self.z)
        return torch.cat(visited[iterations // 3 :], 1)

    def rewhiten(self, visited: Tensor) -> None:
        _, count, size = visited.shape
        centred = visited - visited.mean(1, keepdim=True)
        trust = count / (count + 10 * size)  # few points say little about many covariances
        variances = (centred.var(1) + 0.01).diag_embed()
        covariance = trust * centred.mT @ centred / (count - 1) + (1 - trust) * variances
        factor = torch.linalg.cholesky(covariance)
        z = torch.linalg.solve_triangular(factor, self.z.mT, upper=False).mT
        self.place(Normal(self.frame.mean, self.frame.scale @ factor), z)

    def _evaluate(self, z: Tensor) -> tuple[Tensor, Tensor]:
        density, gradient = self.target.with_gradient(self.frame(z))
        return density, gradient @ self.frame.scale


def run_hmc(target: Target, frame: Normal, draws: int, rng: np.random.Generator) -> Sampled:
    """Sample until R-hat and the effective sample size pass in every analysis, or until they never will."""
    chains = _Chains(target, frame, rng)
    kept = []
    errors = []
    with progress_bar(f"MCMC for {listing(target.columns, 3)}") as bar:
        for stage, iterations in enumerate(WARM_UP, start=1):
            visited = chains.warm_up(iterations)
            if stage < len(WARM_UP):
                chains.rewhiten(visited)
            bar.update(iterations)
        for rounds in range(1, MAX_HMC_ROUNDS + 1):
            for _ in range(max(TRANSITIONS_A_ROUND, ceil(draws / CHAINS))):
                errors.append(chains.advance())
                kept.append(chains.z)
                bar.update()
            z = torch.stack(kept, dim=2)
            r_hat, ess = _diagnose(z.cpu().numpy())
            has_passed = (r_hat <= MAX_R_HAT) & (ess >= max(MIN_HMC_ESS, draws))
            is_hopeless = (r_hat - 1) * rounds > HOPELESS
            if (has_passed | is_hopeless).all():
                break
    divergent = (torch.cat(errors, -1) > DIVERGENCE_THRESHOLD).double().mean(-1).tolist()
    diagnostics = [
        Diagnostics(
            target.columns,
            "mcmc",
            min(n, draws),
            r <= MAX_R_HAT and n >= MIN_HMC_ESS and d <= MAX_DIVERGENT,
            r_hat=r,
            ess=n,
            divergent=d,
        )
        for r, n, d in zip(r_hat.tolist(), ess.tolist(), divergent, strict=True)
    ]
    z = z.flatten(1, 2)
    evenly_spaced = np.linspace(0, z.shape[1] - 1, draws).round().astype(int)
    thinned = z[:, rng.permutation(evenly_spaced)]
    # The thinned draws take the mean of all, which has less Monte Carlo error.
    return Sampled(chains.frame(thinned + (z.mean(1) - thinned.mean(1))[:, None]), diagnostics)


def _diagnose(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each analysis's worst rank-normalised R-hat and bulk ESS, for [analyses, chains, iterations, size]."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        r_hat = array_stats.rhat(z, chain_axis=1, draw_axis=2)
        ess = array_stats.ess(z, chain_axis=1, draw_axis=2)
    return r_hat.max(-1), ess.min(-1)
