"""What made a target's draws, and the evidence that they can be trusted."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

# From the least to the most that a reader must be told about. A fit is known by the last that it used.
METHODS = ("svi", "laplace", "mcmc", "bootstrap", "approximate", "multiply_robust")


@dataclass(frozen=True)
class Diagnostics:
    columns: tuple[str, ...]
    method: Literal["svi", "laplace", "mcmc", "bootstrap", "approximate", "multiply_robust"]
    effective: float  # how many independent draws they are worth
    passed: bool = True
    resampled: bool = False  # the draws are importance-resampled from around the guide, and not its own
    efficiency: float | None = None  # of importance sampling
    largest_weight: float | None = None
    pareto_k: float | None = None
    r_hat: float | None = None
    ess: float | None = None
    divergent: float | None = None  # the share of transitions
    widened: tuple[str, ...] = ()  # the equations whose draws were stretched to the sandwich variance

    def to_dict(self) -> dict[str, Any]:
        figures = {name: x for name, x in asdict(self).items() if x is not None}
        return figures | {"columns": list(self.columns), "widened": list(self.widened)}


class Sampled(NamedTuple):
    points: Tensor  # [analyses, draws, size]
    diagnostics: Sequence[Diagnostics]  # for each analysis


class Drawn(NamedTuple):
    """Checked draws with the spread that the design calls for, and their normal approximation."""

    points: Tensor  # [analyses, draws, size]
    diagnostics: Sequence[Diagnostics]  # for each analysis
    curvature_scale: Tensor  # a root of the posterior's inverse curvature, [analyses, size, size]
    covariance: Tensor  # of the points, without their Monte Carlo error, [analyses, size, size]
