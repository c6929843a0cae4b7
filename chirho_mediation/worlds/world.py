"""A counterfactual world, and an effect as a contrast of worlds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class World:
    """Which treatment value each equation sees. Y(1, M(0)) is `{M: 0, Y: 1}`."""

    sees: tuple[tuple[str, float], ...]

    @classmethod
    def nested(cls, outcome: str, outer: float, mediators: Iterable[str], inner: float) -> "World":
        """Y(outer, M(inner))."""
        return cls((*((mediator, inner) for mediator in mediators), (outcome, outer)))


@dataclass(frozen=True)
class Estimand:
    """A signed sum of the outcome's means in some worlds."""

    key: str
    title: str
    definition: str
    signs: Mapping[World, int]


def difference(key: str, title: str, definition: str, first: World, second: World) -> Estimand:
    return Estimand(key, title, definition, {} if first == second else {first: 1, second: -1})
