"""Hamiltonian Monte Carlo for posteriors that no normal fits.

A step of many chains costs hardly more than a step of one, so there are many, and they are short.
"""

from math import ceil, pi, sqrt

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import listing
from chirho_mediation.inference.convergence import convergence
from chirho_mediation.inference.diagnostics import Diagnostics, Sampled
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.skewed_normal import SkewedNormal
from chirho_mediation.progress import progress_bar

SUPERCHAINS = 4  # groups of chains that share a start
CHAINS = (16, 128)  # the fewest and the most
# Warm-up is paid for by every chain, and Python's overhead by every step. They balance at this many chains squared,
# times a particle's cost.
BALANCE = 8e6
WARM_UP = (5, 6, 1)  # transitions; the space is whitened again between stages
FIRST_STEP = 0.5  # as an angle
FIRST_DRAWS = 1500  # over all chains, before the first look at them
MIN_TRANSITIONS = 12
MAX_TRANSITIONS = 4000
MAX_LEAPFROG_STEPS = 48
TARGET_ACCEPTANCE = 0.85
DIVERGENCE_THRESHOLD = 1000.0  # of the error in the energy
MAX_R_HAT = 1.01
UNSETTLED_R_HAT = 1.05  # past this, the draws so far serve as more warm-up
MIN_HMC_ESS = 400
MIN_ESS_SHARE = 1 / 3  # of the draws, for the slowest parameter. The others have several times as much
MAX_DIVERGENT = 0.01


class _Chains:
    """Chains [analyses, chains, size], in the space in which `frame` makes the posterior near standard normal.

    The motion under a standard normal is a rotation, which is taken exactly (Shahbaba et al., 2014). Only the rest
    of the density kicks the momentum, so directions that are normal do not limit the step.
    """

    def __init__(self, target: Target, frame: Normal, count: int, rng: np.random.Generator) -> None:
        self.target = target
        self.rng = rng
        analyses, size = frame.mean.shape
        self.step_size = np.full((analyses, 1, 1), FIRST_STEP)
        starts = rng.standard_normal((analyses, SUPERCHAINS, size))
        self.place(SkewedNormal.of(frame), frame.mean.new_tensor(starts.repeat(count // SUPERCHAINS, 1)))

    def place(self, frame: SkewedNormal, z: Tensor) -> None:
        self.frame = frame
        self.z = z
        self.density, self.force = self._evaluate(z)

    def advance(self) -> Tensor:
        """Make one transition, of about a quarter turn. Return each chain's error in the energy."""
        leapfrog_steps = min(ceil(self.rng.uniform(0.4, 0.6) * pi / self.step_size.min()), MAX_LEAPFROG_STEPS)
        step = self.z.new_tensor(self.step_size * self.rng.uniform(0.6, 1.2, (self.z.shape[1], 1)))
        cosine = step.cos()
        sine = step.sin()
        momentum = self.z.new_tensor(self.rng.standard_normal(self.z.shape))
        before = self.density - 0.5 * momentum.square().sum(-1)
        z = self.z
        force = self.force
        for _ in range(leapfrog_steps):
            kicked = momentum.addcmul(step, force, value=0.5)
            momentum = (cosine * kicked).addcmul_(sine, z, value=-1)
            z = (cosine * z).addcmul_(sine, kicked)
            density, force = self._evaluate(z)
            momentum.addcmul_(step, force, value=0.5)
        error = (before - density + 0.5 * momentum.square().sum(-1)).nan_to_num(torch.inf)
        accept = error < z.new_tensor(self.rng.standard_exponential(error.shape))
        self.z = z.where(accept[..., None], self.z)
        self.force = force.where(accept[..., None], self.force)
        self.density = density.where(accept, self.density)
        return error

    def warm_up(self, transitions: int) -> Tensor:
        """Tune the step size. Return the points of the last two thirds, [analyses, points, size]."""
        visited = []
        for number in range(transitions):
            errors = self.advance()
            acceptance = (-errors).exp().clamp(max=1).mean(-1).cpu().numpy()[:, None, None]
            self.step_size *= np.exp(1.5 * (acceptance - TARGET_ACCEPTANCE) / sqrt(1 + number))
            self.step_size = self.step_size.clip(max=pi / 2)
            visited.append(self.points)
        return torch.cat(visited[transitions // 3 :], 1)

    @property
    def points(self) -> Tensor:
        return self.frame(self.z)[0]

    def rewhiten(self, visited: Tensor) -> None:
        """Fit the frame to some points, [analyses, points, size]."""
        frame = self.frame.refitted(visited)
        self.place(frame, frame.whitened(self.points))

    def _evaluate(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-density of z, and the gradient of its ratio to the standard normal's."""
        frame = self.frame
        points, slopes, bends = frame(z)
        density, gradient = self.target.with_gradient(points)
        gradient = (gradient * frame.spread * slopes).addcdiv_(bends, slopes)
        return density + slopes.log().sum(-1), (gradient @ frame.root).add_(z)


def run_hmc(target: Target, frame: Normal, draws: int, rng: np.random.Generator) -> Sampled:
    """Sample until R-hat and the effective sample size pass in every analysis, or until they never will."""
    count = _chain_count(target)
    chains = _Chains(target, frame, count, rng)
    transitions = max(ceil(max(FIRST_DRAWS, draws) / count), MIN_TRANSITIONS)
    kept: list[Tensor] = []
    errors = []
    with progress_bar(f"MCMC for {listing(target.columns, 3)}") as bar:
        for stage, length in enumerate(WARM_UP, start=1):
            visited = chains.warm_up(length)
            if stage < len(WARM_UP):
                chains.rewhiten(visited)
            bar.update(length)
        while True:
            while len(kept) < transitions:
                errors.append(chains.advance())
                kept.append(chains.points)
                bar.update()
            points = torch.stack(kept, dim=2)
            r_hat, ess = _worst_figures(points)
            has_passed = (r_hat <= MAX_R_HAT) & (ess >= max(MIN_HMC_ESS, MIN_ESS_SHARE * draws))
            # R-hat - 1 falls in inverse proportion to the length.
            is_hopeless = (r_hat - 1) * transitions > (MAX_R_HAT - 1) * MAX_TRANSITIONS
            if (has_passed | is_hopeless).all() or transitions >= MAX_TRANSITIONS:
                break
            if r_hat.max() > UNSETTLED_R_HAT:
                chains.rewhiten(points.flatten(1, 2))
                chains.warm_up(transitions // 2)
                kept = []
                errors = []
                transitions *= 2
            else:
                transitions = ceil(1.3 * transitions)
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
    points = points.flatten(1, 2)
    evenly_spaced = np.linspace(0, points.shape[1] - 1, draws).round().astype(int)
    thinned = points[:, rng.permutation(evenly_spaced)]
    # The thinned draws take the mean of all, which has less Monte Carlo error.
    return Sampled(thinned + (points.mean(1) - thinned.mean(1))[:, None], diagnostics)


def _chain_count(target: Target) -> int:
    balanced = sqrt(BALANCE / (target.likelihood.cost * target.analyses))
    return SUPERCHAINS * round(np.clip(balanced, *CHAINS) / SUPERCHAINS)


def _worst_figures(points: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return each analysis's largest R-hat and least ESS, for draws [analyses, chains, iterations, size]."""
    by_parameter = points.movedim(-1, 1).unflatten(2, (SUPERCHAINS, -1)).contiguous()
    r_hat, ess = convergence(by_parameter.cpu().numpy())
    return r_hat.max(-1), ess.min(-1)
