"""The fitting pipeline: mode, SVI, check, and MCMC where the check fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from chirho_mediation.errors import FitError, listing
from chirho_mediation.inference.hmc import run_hmc
from chirho_mediation.inference.importance import resample
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.model.block import Block


@dataclass(frozen=True, eq=False)
class Posterior:
    draws: Mapping[str, Tensor]  # by sample site, each [draws, size]
    effective: float  # how many independent draws they are worth
    checks: tuple[dict[str, Any], ...]  # one for each block
    fitted_on: str = "cpu"

    def __len__(self) -> int:
        return len(next(iter(self.draws.values())))

    @property
    def method(self) -> str:
        return "mcmc" if any(check["method"] == "mcmc" for check in self.checks) else "svi"


def sample_posterior(blocks: Sequence[Block], inference: str, draws: int, seed: int) -> Posterior:
    from chirho_mediation.inference.svi import fit_guides  # Lightning takes seconds to import

    for_guides, *for_blocks = np.random.default_rng([seed, 0]).spawn(len(blocks) + 1)
    guides = fit_guides(blocks, [find_mode(block) for block in blocks], for_guides)
    by_site: dict[str, Tensor] = {}
    checks, effective = [], float(draws)
    for block, guide, rng in zip(blocks, guides, for_blocks, strict=True):
        sampled = None if inference == "mcmc" else resample(block, guide, draws, rng)
        if sampled and not sampled.passed and inference == "svi":
            raise FitError(
                f"SVI failed its check for {listing(block.columns)} (importance sampling kept "
                f"{sampled.check['efficiency']:.0%} of its draws), so its intervals would be wrong; "
                "use inference='auto' or 'mcmc'"
            )
        if not (sampled and sampled.passed):
            sampled = run_hmc(block, guide, draws, rng)
        by_site |= block.by_site(sampled.theta)
        checks.append({"columns": list(block.columns), **sampled.check})
        effective = min(effective, sampled.effective)
    return Posterior(by_site, effective, tuple(checks), str(guides[0].mean.device))
