"""The equations that some worlds run: the person's own, and a fresh copy for each group of mediators drawn."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from chirho_mediation.model.mechanism import Signature
from chirho_mediation.worlds.world import Group

Node = tuple[int, str]  # which copy, and the column


class Copied(NamedTuple):
    form: Signature
    parents: frozenset[Node]


def unroll(forms: Mapping[str, Signature], outcome: str, groups: Sequence[Group]) -> list[dict[Node, Copied]]:
    """Return each group's copy and then the person's own, each in causal order. The outcome is the last node."""
    copies = []
    for number, wanted in enumerate([*groups, (outcome,)]):
        source = (
            {name: copy for copy, group in enumerate(groups) for name in group} if outcome in wanted else {}
        )
        needed = _ancestors(forms, wanted, source)
        copies.append(
            {
                (number, name): Copied(
                    form, frozenset((source.get(p, number), p) for p in form.parents if p in forms)
                )
                for name, form in forms.items()
                if name in needed
            }
        )
    return copies


def _ancestors(forms: Mapping[str, Signature], of: Iterable[str], stop_at: Collection[str]) -> set[str]:
    needed = set(of)
    for name in reversed(list(forms)):
        if name in needed:
            needed.update(parent for parent in forms[name].parents if parent not in stop_at)
    return needed
