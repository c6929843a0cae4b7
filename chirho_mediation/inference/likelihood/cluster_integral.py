"""Integrating out cluster effects.

Given their effects, the rows of a normal equation have a quadratic log-likelihood, and the integral is exact. Other
rows are expanded to one around a reference point, with the gradient there put right. That costs nothing for each row,
so it is what the sampler sees. Its draws are then weighed by the `remainder`, which quadrature gives.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.expansion import Expansion, Rule, entries_read, rules
from chirho_mediation.inference.likelihood.frame import Frame
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.layout import EffectLayout
from chirho_mediation.inference.likelihood.normal_rows import ResidualProduct
from chirho_mediation.inference.likelihood.quadratic import EffectPosterior, Quadratics
from chirho_mediation.model.chunks import slices, summed
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.sets import connected

MAX_CLUSTER_MODE_STEPS = 40
CLUSTER_MODE_TOLERANCE = 0.03  # posterior sds of an effect
CLUSTER_MODE_TRUST_RADIUS = 1.0  # prior sds of an effect
CLUSTER_INTEGRAL_TOLERANCE = 0.04  # in the log-likelihood's change over a generous step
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
        layout = EffectLayout(latents, data.sampling.groupings, data.device)
        self.layout = layout
        self.normal = normal
        self.priors = {site: p for node in (*latents, *nodes) for site, p in node.priors.items()}
        self.exact = [part for product in normal for part in product.quadratics(layout, data)]
        self.expansions: list[Expansion] = []
        like = torch.zeros((), dtype=torch.float64, device=data.device)
        # The effects' posterior at the reference point.
        self.mean = like.new_zeros(layout.inner, 1, layout.clusters)
        self.outer = like.new_zeros(1, layout.components, layout.slots)
        self.root: Tensor | None = None
        self.rules: list[Rule] = []  # for each expansion, if they need not be chosen
        self.width = int(
            layout.clusters * layout.inner * (layout.inner + layout.slots)
            + layout.components * layout.slots**2
        )
        self.cost = self.width // 2 + 1

    def __call__(self, parameters: Parameters) -> Tensor:
        def total(particles: Parameters, _: slice) -> Tensor:
            x = self.frame.bounded(particles) if self.expansions else None
            log_integral = self.quadratics.log_integral(*self._weights_and_features(particles, x), particles)
            return log_integral if x is None else log_integral + self.in_parameters(x)

        # A call has a large fixed cost, so its chunks are larger than others.
        return summed(total, parameters, 1, self.width // 2 + 1)

    @property
    def remainder(self) -> Likelihood | None:
        return _Remainder(self) if self.expansions else None

    def modes(self) -> dict[str, Tensor]:
        """Return each node's standardised effects at the reference point, [clusters, effects]."""
        effects = self.layout.standardised(self.mean, self.outer, self.reference)
        return {name: x[0] for name, x in effects.items()}

    def draw(self, parameters: Parameters, rng: np.random.Generator | None) -> dict[str, Tensor]:
        """Draw each node's standardised effects, [particles, clusters, effects]. Without `rng`, give their means."""
        layout = self.layout
        parts = []
        particles = len(next(iter(parameters.values())))
        for chunk in slices(particles, 2**22 // self.width):
            chunk_parameters = {site: x[chunk] for site, x in parameters.items()}
            count = chunk.stop - chunk.start
            shapes = (layout.inner, count, layout.clusters), (count, layout.components, layout.slots)
            noise = [
                self.mean.new_tensor(rng.standard_normal(shape) if rng else np.zeros(shape))
                for shape in shapes
            ]
            posterior = self._posterior(chunk_parameters, self.frame.bounded(chunk_parameters))
            parts.append(layout.standardised(*posterior.draw(*noise), chunk_parameters))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def summary(self, draws: Parameters) -> dict[str, np.ndarray]:
        """Return each node's standardised effects at the mean of some draws, [mean and sd, clusters, effects]."""
        centre = {site: draws[site].mean(0, keepdim=True) for site in self.priors}
        copies = {site: x.expand(SUMMARY_DRAWS, -1) for site, x in centre.items()}
        drawn = self.draw(copies, np.random.default_rng(0))
        means = self.draw(centre, None)
        return {name: torch.stack([x[0], drawn[name].std(0)]).cpu().numpy() for name, x in means.items()}

    def start_from(self, other: "ClusterLikelihood") -> None:
        """Take the effects' posterior and the quadrature rules from another imputation of the same table."""
        self.mean = other.mean
        self.root = other.root
        self.outer = other.outer
        self.rules = [expansion.rule for expansion in other.expansions]

    def adapt_to(self, parts: Sequence[RowLikelihood], parameters: Parameters) -> None:
        """Take the likelihoods of the rows that are not normal, and expand them around these parameters."""
        self.reference = dict(parameters)
        self.frame = Frame(self.priors, parameters)
        blocks = connected(parts, lambda part: entries_read(part, self.layout))
        self.expansions = [Expansion(block, self.layout) for block in blocks]
        for _ in range(MAX_CLUSTER_MODE_STEPS):
            if self._step() or not self.expansions:
                break
        if self.expansions:
            self._expand(in_parameters=True)
            for number, expansion in enumerate(self.expansions):
                if len(self.rules) == len(self.expansions):
                    expansion.rule = self.rules[number]
                else:
                    self._choose_rule(expansion)
            with torch.enable_grad():
                x = torch.zeros_like(self.frame.centre).requires_grad_()
                level = self.rest(self.frame.parameters(x), self.expansions).sum()
                self.level = level.detach()
                self.slope = torch.autograd.grad(level, x)[0][0]

    def rest(self, parameters: Parameters, expansions: Sequence[Expansion]) -> Tensor:
        """Return what quadrature adds to the expansions' log-likelihood, [particles]."""
        x = self.frame.bounded(parameters)
        posterior = self._posterior(parameters, x)
        mean, root = posterior.inner(posterior.outer_mean)
        parts = [expansion.rest(parameters, x, mean, root, posterior.outer_mean) for expansion in expansions]
        return torch.stack(parts).sum(0)

    def in_parameters(self, x: Tensor) -> Tensor:
        """Map the frame's coordinates, [particles, size], to the expansion's terms with no effects, [particles]."""
        return sum((expansion.in_parameters(x) for expansion in self.expansions), self.level + x @ self.slope)

    def _posterior(self, parameters: Parameters, x: Tensor | None) -> EffectPosterior:
        return EffectPosterior(self.quadratics, *self._weights_and_features(parameters, x), parameters)

    def _weights_and_features(self, parameters: Parameters, x: Tensor | None) -> tuple[Tensor, Tensor]:
        normal = [product.weights_and_features(parameters) for product in self.normal]
        weights = [pair[0] for pair in normal]
        features = [pair[1] for pair in normal]
        if x is not None:
            weights += [x.new_ones(len(x), len(self.expansions))]
            features += [expansion.features(x) for expansion in self.expansions]
        return torch.cat(weights, -1), torch.cat(features, -1)

    def _expand(self, in_parameters: bool) -> None:
        parts = [
            expansion.expand(self.frame, self.mean, self.root, self.outer, in_parameters)
            for expansion in self.expansions
        ]
        self.quadratics = Quadratics([*self.exact, *parts])

    def _step(self) -> bool:
        """Move the effects' posterior by one Newton step, and say whether it has settled.

        The derivatives are averaged over that posterior, so its covariance moves with its mean.
        """
        self._expand(in_parameters=False)
        posterior = self._posterior(self.reference, torch.zeros_like(self.frame.centre))
        mean, root = posterior.inner(posterior.outer_mean)
        step = mean - self.mean
        outer_step = posterior.outer_mean - self.outer
        settled = False
        if self.root is not None:
            posterior_sds = root.square().sum(0).sqrt()
            settled = bool((step.abs() <= CLUSTER_MODE_TOLERANCE * posterior_sds).all())
        if self.expansions:
            inner_prior, outer_prior, _ = self.layout.precisions(self.reference)
            # The diagonal of a precision overstates how far strongly correlated effects move, so take the sds.
            sds, outer_sds = (torch.linalg.inv(x[0]).diagonal().sqrt() for x in (inner_prior, outer_prior))
            settled &= bool(
                (outer_step.abs() <= CLUSTER_MODE_TOLERANCE * CLUSTER_MODE_TOLERANCE * outer_sds).all()
            )
            step_lengths = (step / sds[:, None, None]).abs().amax(0)
            step = step / (step_lengths / CLUSTER_MODE_TRUST_RADIUS).clamp(min=1)
            outer_step = outer_step.clamp(
                -CLUSTER_MODE_TRUST_RADIUS * outer_sds, CLUSTER_MODE_TRUST_RADIUS * outer_sds
            )
        self.mean = self.mean + step
        self.root = root
        self.outer = self.outer + outer_step
        return settled

    def _choose_rule(self, expansion: Expansion) -> None:
        """Take the fewest nodes that more would not improve on. Small clusters with large effects need many."""
        # This is about two posterior sds of a log sd.
        step = float(np.clip(2 / np.sqrt(self.layout.clusters), 0.05, 0.5))
        # The three points are the reference, one with the other parameters moved, and one with the coefficients moved.
        points = {site: x.repeat(3, 1) for site, x in self.reference.items()}
        for site, prior in self.priors.items():
            if site.endswith("coefficients"):
                scale = prior.start[1]
                points[site][2] += points[site].new_tensor(0.2 * step * scale.sum(1) / np.sqrt(len(scale)))
            else:
                points[site][1] = prior.transform(prior.transform.inv(points[site][1]) + step)
        last = None
        for rule in rules(len(expansion.inner)):
            simpler = expansion.rule
            expansion.rule = rule
            values = self.rest(points, [expansion])
            change = values[1:] - values[0]
            if last is not None and (change - last).abs().max() < CLUSTER_INTEGRAL_TOLERANCE:
                expansion.rule = simpler
                return
            last = change


class _Remainder(Likelihood):
    def __init__(self, clusters: ClusterLikelihood) -> None:
        self.clusters = clusters
        self.cost = clusters.cost + sum(expansion.cost for expansion in clusters.expansions)

    def __call__(self, parameters: Parameters) -> Tensor:
        clusters = self.clusters

        def total(particles: Parameters, _: slice) -> Tensor:
            approximated = clusters.in_parameters(clusters.frame.bounded(particles))
            return clusters.rest(particles, clusters.expansions) - approximated

        return summed(total, parameters, 1, max(clusters.width, self.cost // 16))
