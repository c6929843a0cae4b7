"""The likelihood of equations that gaps, cluster effects or shared parameters tie together."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from torch import Tensor

from chirho_mediation.likelihood.base import Likelihood, Thetas
from chirho_mediation.likelihood.clusters import Clustered
from chirho_mediation.likelihood.gaps import Gaps
from chirho_mediation.likelihood.piece import Piece


class Joint(Likelihood):
    """`plain` parts read no cluster effects. The `inside` pieces do, and with clusters so do the gaps."""

    def __init__(
        self,
        plain: Sequence[Likelihood],
        inside: Sequence[Piece],
        gaps: Gaps | None,
        clustered: Clustered | None,
    ) -> None:
        self.plain, self.inside, self.gaps, self.clustered = plain, inside, gaps, clustered
        self.completed: list[Piece] = []
        self.correction: dict[str, Tensor] = {}

    @property
    def parts(self) -> list[Likelihood]:
        return [*self.plain, *([self.clustered] if self.clustered else self.completed)]

    @property
    def cost(self) -> int:  # type: ignore[override]
        return sum(part.cost for part in self.parts)

    @property
    def cluster_modes(self) -> dict[str, Tensor]:
        return self.clustered.by_column(self.clustered.modes) if self.clustered else {}

    def __call__(self, thetas: Thetas) -> Tensor:
        # The few completions that are kept get the curvature right; this puts their slope right too.
        slopes = [
            (thetas[site] - self.reference[site]) @ lacking[0] for site, lacking in self.correction.items()
        ]
        return reduce(add, [part(thetas) for part in self.parts] + slopes)

    def adapt(self, thetas: Thetas) -> bool:
        self.reference = dict(thetas)
        moves = [part.adapt(thetas) for part in self.plain]
        if self.clustered:
            self._adapt_clusters(self.clustered, thetas)
        if self.gaps and not (self.gaps.is_exact and self.completed):
            self.completed, correction = self.gaps.complete(thetas, self.cluster_modes)
            self.correction = {} if self.gaps.is_exact else correction
            if self.clustered:
                self._adapt_clusters(self.clustered, thetas)
        return any(moves) or bool(self.clustered or self.correction)

    def _adapt_clusters(self, clustered: Clustered, thetas: Thetas) -> None:
        clustered.pieces = [*self.inside, *self.completed]
        clustered.adapt(thetas)
