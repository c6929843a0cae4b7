"""The fitting pipeline: mode, SVI, check, and MCMC where the check fails."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from chirho_mediation.errors import FitError, listing
from chirho_mediation.inference.averaging import averaged
from chirho_mediation.inference.bootstrap import sharing_bootstraps
from chirho_mediation.inference.carrying import Shape
from chirho_mediation.inference.coupling import coupled
from chirho_mediation.inference.design_based import design_based
from chirho_mediation.inference.diagnostics import METHODS, Diagnostics, Drawn, Sampled
from chirho_mediation.inference.heavy_weights import heavy_weights
from chirho_mediation.inference.hmc import run_hmc
from chirho_mediation.inference.importance import resample
from chirho_mediation.inference.likelihood.cluster_integral import ClusterLikelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.mode import find_mode, mode_near
from chirho_mediation.inference.remainder import sample_whole
from chirho_mediation.inference.sandwich import widened
from chirho_mediation.inference.standardised import plain_points, standardised
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.progress import tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.stated import Settings


@dataclass(frozen=True, eq=False)
class Posterior:
    draws: Mapping[str, Tensor]  # by parameter site, each [draws, size]
    diagnostics: tuple[Diagnostics, ...]  # one for each target
    fitted_on: str = "cpu"
    # The worlds' means under each split into folds, [splits, 4], where the draws centre on their average.
    by_split: np.ndarray | None = None
    # Where the draws are of the worlds' means, those that depend on combinations of values that no row has.
    undetermined_worlds: tuple[int, ...] = ()
    # By equation, the probability that each of its optional terms is in.
    inclusion: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.draws.values())))

    @property
    def effective(self) -> float:
        """How many independent draws they are worth."""
        return min((diagnostics.effective for diagnostics in self.diagnostics), default=len(self))

    @property
    def method(self) -> str:
        """Draws from a posterior that has a closed form need no check, and are `exact`."""
        methods = [diagnostics.method for diagnostics in self.diagnostics]
        return max(methods, key=METHODS.index, default="exact")


class Sampler:
    """Fits the same targets to each imputation of a table in turn, or to one table.

    Without `must_pass`, an analysis that fails its check is left as it is, and its diagnostics say so.
    """

    def __init__(self, settings: Settings, imputations: int = 1, must_pass: bool = True) -> None:
        self.settings = settings
        self.imputations = imputations
        self.must_pass = must_pass
        self.first_modes: list[Normal] = []
        self._first_clusters: list[ClusterLikelihood | None] = []
        self._shapes: list[Shape] = []

    def posterior(
        self, targets: Sequence[Target], earlier: Mapping[str, Tensor] = {}, together: Collection[str] = ()
    ) -> Posterior:
        """Fit the targets of one analysis. `earlier` draws of some sites say where to start.

        The errors of the equations named in `together` are correlated, which one bootstrap of the rows carries. Those
        of other parallel mediators may be too, so their draws are coupled, unless weights make all draws a bootstrap's.
        """
        settings = self.settings
        search = (find_mode(target, earlier) for target in tracked(targets, "Finding the mode"))
        starts = dict(zip(targets, self.modes(targets, search), strict=True))
        separate = [target for target in targets if target.nodes[0] not in together]
        bootstrapped = [target for target in targets if target.nodes[0] in together]
        samples = self.sample(separate, [starts[target] for target in separate])
        by_target = dict(zip(separate, samples, strict=True))
        rng = Stream.SIDE_BY_SIDE.generator(settings.seed)
        with sharing_bootstraps(targets[0].data.sampling):
            for target in tracked(bootstrapped, "Drawing"):
                diagnostics = [Diagnostics(target.columns, "bootstrap", settings.draws)]
                by_target[target] = design_based(target, starts[target], diagnostics, settings, rng)
        points = {target: by_target[target].points[0] for target in targets}
        parallel = parallel_nodes(targets[0].model)
        if set(parallel) - set(together) and targets[0].data.sampling.weights is None:
            points = coupled(points, starts, parallel, settings.seed)

        draws: dict[str, Tensor] = {}
        inclusion: dict[str, np.ndarray] = {}
        for target in targets:
            average = averaged(target, by_target[target]._replace(points=points[target][None]), settings.seed)
            draws |= target.parameters_at(average.points[0])
            inclusion |= {name: probabilities[0] for name, probabilities in average.inclusion.items()}
        return Posterior(
            draws,
            tuple(by_target[target].diagnostics[0] for target in targets),
            str(points[targets[0]].device),
            inclusion=inclusion,
        )

    def modes(self, targets: Sequence[Target], search: Iterable[Normal]) -> list[Normal]:
        """The `search` finds the first imputation's, and those of the others lie near them."""
        if not self.first_modes:
            self.first_modes = list(search)
            self._first_clusters = [target.clusters for target in targets]
            return self.first_modes
        for target, first in zip(targets, self._first_clusters, strict=True):
            if target.clusters and first:
                target.clusters.start_from(first)
        return [mode_near(target, first) for target, first in zip(targets, self.first_modes, strict=True)]

    def sample(self, targets: Sequence[Target], modes: Sequence[Normal]) -> list[Drawn]:
        """Draw with every optional term in."""
        settings = self.settings
        for_guides, *for_targets = Stream.POSTERIOR.generator(settings.seed).spawn(len(targets) + 1)
        rngs = dict(zip(targets, for_targets, strict=True))
        starts = dict(zip(targets, modes, strict=True))
        checked = {}
        for target, shape in zip(targets, self._shapes, strict=False):
            guide, sampled = shape.carried_to(target, starts[target])
            if not self.must_pass or all(diagnostics.passed for diagnostics in sampled.diagnostics):
                checked[target] = guide, sampled
        afresh = {target: starts[target] for target in targets if target not in checked}
        if afresh:
            checked |= self._afresh(afresh, for_guides, rngs)
        if self.imputations > 1 and not self._shapes:
            self._shapes = [Shape(target, starts[target], *checked[target]) for target in targets]
        return [_under_design(target, *checked[target], settings, rngs[target]) for target in targets]

    def _afresh(
        self,
        modes: Mapping[Target, Normal],
        for_guides: np.random.Generator,
        rngs: Mapping[Target, np.random.Generator],
    ) -> dict[Target, tuple[Normal, Sampled]]:
        from chirho_mediation.inference.svi import fit_guides  # Lightning takes seconds to import

        sampled_as = {target: standardised(target, mode) for target, mode in modes.items()}
        guides = fit_guides(list(sampled_as.values()), list(modes.values()), for_guides)
        if guides is None and self.settings.inference == "svi":
            raise FitError(
                "SVI met a likelihood that is not finite; use inference='auto', or standardise a module's inputs"
            )
        checked = {}
        for target, guide in zip(modes, guides or modes.values(), strict=True):
            points, diagnostics = _sample(
                sampled_as[target], guide, self.settings, rngs[target], self.must_pass
            )
            if guides is None:
                diagnostics = [replace(d, method="laplace") if d.method == "svi" else d for d in diagnostics]
            checked[target] = guide, Sampled(plain_points(sampled_as[target], points), diagnostics)
        return checked


def _under_design(
    target: Target, guide: Normal, sampled: Sampled, settings: Settings, rng: np.random.Generator
) -> Drawn:
    """Give a posterior the spread that weights call for, or that of the sandwich."""
    points, diagnostics = sampled
    if target.data.sampling.weights is not None:
        diagnostics = [replace(d, method="bootstrap", resampled=False) for d in diagnostics]
        return design_based(target, Normal(points.mean(1), guide.scale), diagnostics, settings, rng)
    drawn = Drawn(points, diagnostics, guide.scale, guide.scale @ guide.scale.mT)
    return widened(target, guide, drawn, settings.seed) if settings.intervals == "robust" else drawn


def _sample(
    target: Target, guide: Normal, settings: Settings, rng: np.random.Generator, must_pass: bool
) -> Sampled:
    def checked(rough: Target, guide: Normal, draws: int) -> Sampled:
        return _checked(rough, guide, replace(settings, draws=draws), rng, must_pass)

    if target.likelihood.remainder:
        return sample_whole(target, guide, settings.draws, checked, rng)
    return _checked(target, guide, settings, rng, must_pass)


def _first_failure(sampled: Sampled) -> Diagnostics | None:
    return next((diagnostics for diagnostics in sampled.diagnostics if not diagnostics.passed), None)


def _checked(
    target: Target, guide: Normal, settings: Settings, rng: np.random.Generator, must_pass: bool
) -> Sampled:
    draws = settings.draws
    columns = listing(target.columns)
    if settings.inference != "mcmc":
        sampled = resample(target, guide, draws, rng)
        failed = _first_failure(sampled)
        if failed is None or not must_pass:
            return sampled
        if settings.inference == "svi":
            raise FitError(
                f"SVI failed its check for {columns} (importance sampling kept {failed.efficiency:.0%} of its draws), "
                "so its intervals would be wrong; use inference='auto'"
            )
    sampled = run_hmc(target, guide, draws, rng)
    failed = _first_failure(sampled)
    if failed is not None:
        advice = (
            heavy_weights(target.data.sampling)
            or "The data say too little about this equation: use fewer terms, or merge rare levels"
        )
        raise FitError(
            f"MCMC did not converge for {columns}: R-hat {failed.r_hat:.3f}, {failed.ess:.0f} effective draws, "
            f"{failed.divergent:.1%} divergent. {advice}"
        )
    return sampled
