"""Integrating out cluster effects.

Given their effects, the rows of a normal equation have a quadratic log-likelihood, and the integral is exact. Other
rows are expanded to one around a reference point, with the gradient there put right. That costs nothing for each row,
so it is what the sampler sees. Its draws are then weighed by the `remainder`, which quadrature gives.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.likelihood.by_row import RowLikelihood
from chirho_mediation.likelihood.expansion import Expansion, entries_read, rules
from chirho_mediation.likelihood.frame import Frame
from chirho_mediation.likelihood.handler import Likelihood
from chirho_mediation.likelihood.layout import Layout
from chirho_mediation.likelihood.normal_rows import ResidualProduct
from chirho_mediation.likelihood.quadratic import EffectPosterior, Quadratics
from chirho_mediation.model.chunks import slices, summed
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.sets import connected

MAX_STEPS = 40
SETTLED = 0.03  # posterior sds of an effect
MAX_STEP = 1.0  # prior sds
TOLERANCE = 0.04  # in the log-likelihood's change over a generous step
SUMMARY_DRAWS = 64


class ClusterLikelihood(Likelihood):
    """For `normal` rows it is only what the effects add to their likelihood at effects of 0."""

    def __init__(
        self,
        latents: Sequence[ClusterEffects],
        normal: Sequence[ResidualProduct],
        nodes: Sequence[Node],
        data: Dataset,
    ) -> None:
        self.layout = layout = Layout(latents, data.sampling.groupings, data.device)
        self.normal, self.priors = (
            normal,
            {site: p for node in (*latents, *nodes) for site, p in node.priors.items()},
        )
        self.exact = [part for product in normal for part in product.quadratics(layout, data)]
        self.expansions: list[Expansion] = []
        like = torch.zeros((), dtype=torch.float64, device=data.device)
        # The effects' posterior at the reference point.
        self.mean, self.outer = (
            like.new_zeros(layout.inner, 1, layout.clusters),
            like.new_zeros(1, layout.components, layout.slots),
        )
        self.root: Tensor | None = None
        self.width = int(
            layout.clusters * layout.inner * (layout.inner + layout.slots)
            + layout.components * layout.slots**2
        )
        self.cost = self.width // 2 + 1

    def __call__(self, parameters: Parameters) -> Tensor:
        def total(some: Parameters, _: slice) -> Tensor:
            x = self.frame.bounded(some) if self.expansions else None
            log_integral = self._posterior(some, x).log_integral
            return log_integral if x is None else log_integral + self.in_parameters(x)

        return summed(total, parameters, 1, self.width)

    @property
    def remainder(self) -> Likelihood | None:
        return _Remainder(self) if self.expansions else None

    def modes(self) -> dict[str, Tensor]:
        """Return each node's standardised effects at the reference point, [clusters, effects]."""
        return {
            name: x[0] for name, x in self.layout.standardised(self.mean, self.outer, self.reference).items()
        }

    def draw(self, parameters: Parameters, rng: np.random.Generator | None) -> dict[str, Tensor]:
        """Draw each node's standardised effects, [particles, clusters, effects]. Without `rng`, give their means."""
        layout, parts = self.layout, []
        for some in slices(len(next(iter(parameters.values()))), 2**22 // self.width):
            own, count = {site: x[some] for site, x in parameters.items()}, some.stop - some.start
            shapes = (layout.inner, count, layout.clusters), (count, layout.components, layout.slots)
            noise = (
                self.mean.new_tensor(rng.standard_normal(shape) if rng else np.zeros(shape))
                for shape in shapes
            )
            parts.append(
                layout.standardised(*self._posterior(own, self.frame.bounded(own)).draw(*noise), own)
            )
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def summary(self) -> dict[str, np.ndarray]:
        """Return each node's standardised effects at the reference point, [mean and sd, clusters, effects]."""
        copies = {site: x.expand(SUMMARY_DRAWS, -1) for site, x in self.reference.items()}
        draws = self.draw(copies, np.random.default_rng(0))
        return {name: torch.stack([x, draws[name].std(0)]).cpu().numpy() for name, x in self.modes().items()}

    def adapt_to(self, parts: Sequence[RowLikelihood], parameters: Parameters) -> None:
        """Take the likelihoods of the rows that are not normal, and expand them around these parameters."""
        self.reference, self.frame = dict(parameters), Frame(self.priors, parameters)
        blocks = connected(parts, lambda part: entries_read(part, self.layout))
        self.expansions = [Expansion(block, self.layout) for block in blocks]
        for _ in range(MAX_STEPS):
            if self._step() or not self.expansions:
                break
        if self.expansions:
            self._expand(in_parameters=True)
            for expansion in self.expansions:
                self._choose_rule(expansion)
            with torch.enable_grad():
                x = torch.zeros_like(self.frame.centre).requires_grad_()
                level = self.rest(self.frame.parameters(x), self.expansions).sum()
                self.level, self.slope = level.detach(), torch.autograd.grad(level, x)[0][0]

    def rest(self, parameters: Parameters, expansions: Sequence[Expansion]) -> Tensor:
        x = self.frame.bounded(parameters)
        posterior = self._posterior(parameters, x)
        mean, root = posterior.inner(posterior.outer_mean)
        return torch.stack(
            [each.rest(parameters, x, mean, root, posterior.outer_mean) for each in expansions]
        ).sum(0)

    def in_parameters(self, x: Tensor) -> Tensor:
        return sum((expansion.in_parameters(x) for expansion in self.expansions), self.level + x @ self.slope)

    def _posterior(self, parameters: Parameters, x: Tensor | None) -> EffectPosterior:
        normal = [product.weights_and_features(parameters) for product in self.normal]
        weights, features = ([pair[side] for pair in normal] for side in (0, 1))
        if x is not None:
            weights += [x.new_ones(len(x), len(self.expansions))]
            features += [expansion.features(x) for expansion in self.expansions]
        return EffectPosterior(self.quadratics, torch.cat(weights, -1), torch.cat(features, -1), parameters)

    def _expand(self, in_parameters: bool) -> None:
        parts = [
            each.expand(self.frame, self.mean, self.root, self.outer, in_parameters)
            for each in self.expansions
        ]
        self.quadratics = Quadratics([*self.exact, *parts])

    def _step(self) -> bool:
        """Move the effects' posterior by one Newton step, and say whether it has settled."""
        self._expand(in_parameters=False)
        posterior = self._posterior(self.reference, torch.zeros_like(self.frame.centre))
        mean, root = posterior.inner(outer := posterior.outer_mean)
        step, outer_step = mean - self.mean, outer - self.outer
        settled = self.root is not None and bool((step.abs() <= SETTLED * root.square().sum(0).sqrt()).all())
        if self.expansions:
            inner_prior, outer_prior, _ = self.layout.precisions(self.reference)
            # The diagonal of a precision overstates how far strongly correlated effects move, so take the sds.
            sds, outer_sds = (torch.linalg.inv(x[0]).diagonal().sqrt() for x in (inner_prior, outer_prior))
            settled &= bool((outer_step.abs() <= SETTLED * SETTLED * outer_sds).all())
            step = step / ((step / sds[:, None, None]).abs().amax(0) / MAX_STEP).clamp(min=1)
            outer_step = outer_step.clamp(-MAX_STEP * outer_sds, MAX_STEP * outer_sds)
        self.mean, self.root, self.outer = self.mean + step, root, self.outer + outer_step
        return settled

    def _choose_rule(self, expansion: Expansion) -> None:
        """Take the fewest nodes that more would not improve on. Small clusters with large effects need many."""
        step = float(
            np.clip(2 / np.sqrt(self.layout.clusters), 0.05, 0.5)
        )  # about two posterior sds of a log sd
        points = {site: x.repeat(3, 1) for site, x in self.reference.items()}
        for site, prior in self.priors.items():
            if site.endswith("coefficients"):
                points[site][2] += points[site].new_tensor(
                    0.2 * step * prior.start[1].sum(1) / np.sqrt(len(prior.start[1]))
                )
            else:
                points[site][1] = prior.transform(prior.transform.inv(points[site][1]) + step)
        last = None
        for rule in rules(len(expansion.inner)):
            simpler, expansion.rule = expansion.rule, rule
            values = self.rest(points, [expansion])
            change = values[1:] - values[0]
            if last is not None and (change - last).abs().max() < TOLERANCE:
                expansion.rule = simpler
                return
            last = change


class _Remainder(Likelihood):
    def __init__(self, of: ClusterLikelihood) -> None:
        self.of, self.cost = of, of.cost + sum(expansion.cost for expansion in of.expansions)

    def __call__(self, parameters: Parameters) -> Tensor:
        def total(some: Parameters, _: slice) -> Tensor:
            return self.of.rest(some, self.of.expansions) - self.of.in_parameters(self.of.frame.bounded(some))

        return summed(total, parameters, 1, max(self.of.width, self.cost // 16))
