"""A counterfactual world, and an effect as a contrast of worlds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from chirho_mediation.effects.keys import Key

Group = tuple[str, ...]
Labels = tuple[str, str]  # of the two things that an effect compares


@dataclass(frozen=True)
class FromColumn:
    """A treatment value that differs by row: the column `name` (the observed treatment, or a policy's) plus a shift."""

    name: str
    plus: float = 0.0


Treatment = float | FromColumn


@dataclass(frozen=True)
class World:
    """Which treatment value each equation sees. Y(1, M(0)) is `{M: 0, Y: 1}`.

    `fixed` sets variables to values. Each group in `drawn` is not the person's own: it is drawn afresh, given
    the covariates, as it would be under a treatment value. With `part`, only the outcome's terms that read
    those variables count.
    """

    sees: tuple[tuple[str, Treatment], ...]
    fixed: tuple[tuple[str, float], ...] = ()
    drawn: tuple[tuple[Group, Treatment], ...] = ()
    part: Group = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.sees, self.fixed, self.drawn, self.part))

    @cached_property
    def _seen(self) -> dict[str, Treatment]:
        return dict(self.sees)

    @classmethod
    def under(
        cls, arm: Treatment, columns: Iterable[str], but: Mapping[str, Treatment] | None = None
    ) -> "World":
        """Return the world in which every equation sees `arm`, except those to which `but` gives another value."""
        exceptions = but or {}
        return cls(tuple((name, exceptions.get(name, arm)) for name in columns))

    @property
    def is_plain(self) -> bool:
        """Whether it only sets the treatment, to one value for every equation."""
        return not self.fixed and len({value for _, value in self.sees}) == 1

    def seen_by(self, name: str) -> Treatment:
        return self._seen[name]

    def seeing(self, name: str, treatment: Treatment) -> "World":
        """Return the same world, but for what one equation sees."""
        return replace(self, sees=tuple((self._seen | {name: treatment}).items()))


@dataclass(frozen=True)
class Estimand:
    """A signed sum of the outcome's means in some worlds.

    On a ratio scale an `effect` becomes a product of powers, an `excess` is divided by the mean under control,
    and a `mean` stays as it is.
    """

    key: Key
    title: str
    definition: str
    signs: Mapping[World, int]
    kind: Literal["effect", "excess", "mean"] = "effect"
    is_world_mean: bool = False  # it is shown beside the effects, and not among them
    labels: Labels | None = None  # if its definition is one thing less another

    @property
    def baseline(self) -> World:
        """Of a difference between two worlds, the one that is subtracted."""
        return next(world for world, sign in self.signs.items() if sign < 0)


def signed(*parts: tuple[int, World | Estimand]) -> dict[World, int]:
    """Add and subtract worlds and estimands. Worlds that cancel are left out."""
    signs: dict[World, int] = {}
    for sign, part in parts:
        part_signs = {part: 1} if isinstance(part, World) else part.signs
        for world, sign_in_part in part_signs.items():
            signs[world] = signs.get(world, 0) + sign * sign_in_part
    return {world: sign for world, sign in signs.items() if sign}


def contrast_in_words(labels: Labels, is_ratio: bool = False) -> str:
    first, second = labels
    return f"{first} / {second}" if is_ratio else f"{first} - {second}"


def difference(
    key: Key, title: str, labels: Labels, first: World | Estimand, second: World | Estimand
) -> Estimand:
    signs = signed((1, first), (-1, second))
    return Estimand(key, title, contrast_in_words(labels), signs, labels=labels)
