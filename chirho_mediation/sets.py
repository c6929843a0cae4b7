"""Splitting things into the groups that their shared ties join."""

from collections.abc import Callable, Hashable, Sequence, Set
from typing import TypeVar

_Item = TypeVar("_Item")


def connected(items: Sequence[_Item], ties: Callable[[_Item], Set[Hashable]]) -> list[list[_Item]]:
    """Return the connected components, where two items are joined if they have a tie in common.

    The order is kept within each group, and between the groups' first items.
    """
    groups: list[tuple[set[Hashable], list[int]]] = []  # each one's ties, and its items' positions
    for position, item in enumerate(items):
        joined_ties = set(ties(item))
        joined_positions = [position]
        separate = []
        for group_ties, positions in groups:
            if group_ties & joined_ties:  # groups share no ties, so only the item's own can match
                joined_ties |= group_ties
                joined_positions += positions
            else:
                separate.append((group_ties, positions))
        groups = [*separate, (joined_ties, sorted(joined_positions))]
    in_order = sorted(positions for _, positions in groups)
    return [[items[position] for position in positions] for positions in in_order]
