"""Which mediator a sensitivity analysis concerns."""

from chirho_mediation.effects.query import Outline
from chirho_mediation.errors import OptionError, listing, suggestion


def named_mediator(outline: Outline, name: str | None, fix: str) -> str:
    mediators = outline.roles.mediators
    if name is None and len(mediators) > 1:
        raise OptionError(f"there are several mediators, {listing(mediators)}; name the one concerned {fix}")
    mediator = mediators[0] if name is None else outline.table.resolve(name)
    if mediator not in mediators:
        raise OptionError(f"{name!r} is not a mediator; {suggestion(mediator, mediators, 'mediators')}")
    return mediator
