"""A counterfactual world, and an effect as a contrast of worlds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

Group = tuple[str, ...]

# In place of a value, an equation may see each row's own treatment, or the one that a policy gives it.
OBSERVED, POLICY = float("inf"), float("-inf")
POLICY_COLUMN = "<policy>"


@dataclass(frozen=True)
class World:
    """Which treatment value each equation sees. Y(1, M(0)) is `{M: 0, Y: 1}`.

    `fixed` sets variables to values. Each group in `drawn` is not the person's own: it is drawn afresh, given
    the covariates, as it would be under a treatment value.
    """

    sees: tuple[tuple[str, float], ...]
    fixed: tuple[tuple[str, float], ...] = ()
    drawn: tuple[tuple[Group, float], ...] = ()

    @classmethod
    def under(cls, arm: float, columns: Iterable[str], but: Mapping[str, float] | None = None) -> "World":
        """Every equation sees `arm`, but for those named."""
        return cls(tuple((name, (but or {}).get(name, arm)) for name in columns))


@dataclass(frozen=True)
class Estimand:
    """A signed sum of the outcome's means in some worlds.

    On a ratio scale an `effect` becomes a product of powers, an `excess` is divided by the mean under control,
    and a `mean` stays as it is.
    """

    key: str
    title: str
    definition: str
    signs: Mapping[World, int]
    kind: Literal["effect", "excess", "mean"] = "effect"


def signed(*parts: tuple[int, World | Estimand]) -> dict[World, int]:
    """Add and subtract worlds and estimands. Worlds that cancel are left out."""
    signs: dict[World, int] = {}
    for sign, part in parts:
        for world, own in ({part: 1} if isinstance(part, World) else part.signs).items():
            signs[world] = signs.get(world, 0) + sign * own
    return {world: sign for world, sign in signs.items() if sign}


def difference(
    key: str, title: str, definition: str, first: World | Estimand, second: World | Estimand
) -> Estimand:
    return Estimand(key, title, definition, signed((1, first), (-1, second)))
