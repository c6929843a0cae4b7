"""Splitting things into the groups that their shared ties join."""

from collections.abc import Callable, Hashable, Sequence, Set
from typing import TypeVar

_Item = TypeVar("_Item")


def connected(items: Sequence[_Item], ties: Callable[[_Item], Set[Hashable]]) -> list[list[_Item]]:
    """Keep the order within each group, and between the groups' first items."""
    groups: list[tuple[set[Hashable], list[int]]] = []
    for number, item in enumerate(items):
        own = set(ties(item))
        joined = [group for group in groups if group[0] & own]
        groups = [group for group in groups if not group[0] & own]
        groups.append(
            (own.union(*(g[0] for g in joined)), sorted([number, *(n for g in joined for n in g[1])]))
        )
    return [[items[number] for number in numbers] for numbers in sorted(numbers for _, numbers in groups)]
