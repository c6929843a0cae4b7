"""Building worlds with ChiRho's `do`, on as few axes as will serve.

Each equation reads the treatment through its own edge site. Stock ChiRho would give every intervened site an axis of
its own, so that k mediators need 3 x 2^k worlds. Here they share one, and a world is a row of a small table.
Only the outcome's edge may have a second axis, where that saves running the same mediators twice.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, cast

from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather
from chirho.interventional.handlers import do
from torch import Tensor

from chirho_mediation.effects.world import FromColumn, World
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values

WORLD = "world"
OUTCOME_ARM = "arm of the outcome"


class SharedAxis(MultiWorldCounterfactual):
    """Names every split alike, but those of the `crossed` sites.

    A split of constants is made once, since the same worlds are run many times.
    """

    def __init__(self, axis: int, crossed: Collection[str] = ()) -> None:
        super().__init__(first_available_dim=axis)
        self.crossed = crossed
        self.axes = {WORLD: axis, OUTCOME_ARM: axis - 1}
        # Keyed by the id of the actions. It holds on to them, so that the id is not reused.
        self.made: dict[int, tuple[object, Tensor]] = {}

    def _pyro_add_indices(self, message: dict[str, Any]) -> None:
        """ChiRho gives out axes in the order of the splits, and a run may lack the mediators' split."""
        for name in message["args"][0]:
            self.first_available_dim = self.axes[name]
        super()._pyro_add_indices(message)

    def _pyro_split(self, message: dict[str, Any]) -> None:
        name = OUTCOME_ARM if message["name"] in self.crossed else WORLD
        message["name"] = name
        message["kwargs"]["name"] = name
        made = self.made.get(id(message["args"][1]))
        if made:
            message["value"] = made[1]
            message["done"] = True

    def _pyro_post_split(self, message: dict[str, Any]) -> None:
        factual, actions = message["args"]
        if not factual.dim() and not any(action.dim() for action in actions):
            self.made[id(actions)] = actions, message["value"]


def factored(model: StructuralModel, worlds: Sequence[World]) -> tuple[list[World], list[float]]:
    """Write worlds as each of some with each of several treatments of the outcome, if they are just that.

    Return those worlds, and the treatments besides the one that they give the outcome. If there are none, the worlds
    are as they came.
    """
    outcome = model.generated[-1]
    arms = list(dict.fromkeys(world.seen_by(outcome) for world in worlds))
    upstream = list(dict.fromkeys(world.seeing(outcome, arms[0]) for world in worlds))
    is_constant = not any(isinstance(value, FromColumn) for world in worlds for _, value in world.sees)
    is_product = len(upstream) * len(arms) == len(worlds)
    if is_product and is_constant and worlds[0].is_plain:
        return upstream, cast(list[float], arms[1:])
    return list(worlds), []


class Interventions:
    """Runs a model in some worlds, which lie along `axis`.

    ChiRho keeps slot 0 for the factual world. A first world in which every equation sees the same value takes that
    slot, unless the rows' own treatment is wanted there, to be conditioned on.

    Any `outcome_arms` are further treatments for the outcome, in each of the worlds. They lie along the axis before.
    """

    def __init__(
        self,
        model: StructuralModel,
        worlds: Sequence[World],
        like: Tensor,
        axis: int,
        factual: bool = False,
        outcome_arms: Sequence[float] = (),
    ) -> None:
        self.model = model
        self.axis = axis
        self.like = like
        outcome_edges = model.nodes[model.generated[-1]].edges.values() if outcome_arms else ()
        self.crossed = dict.fromkeys(outcome_edges, self._actions(tuple(outcome_arms), {}))
        self.handler = SharedAxis(axis, self.crossed)
        by_row = factual or any(isinstance(value, FromColumn) for world in worlds for _, value in world.sees)
        # Whether slot 0 is an extra one, which holds none of the worlds.
        self.spare = by_row or not worlds[0].is_plain
        self.slots = [worlds[0], *worlds] if self.spare else list(worlds)
        first = worlds[0].sees[0][1]
        self.treatment = None if by_row or isinstance(first, FromColumn) else like.new_full((), first)
        seen = {
            edge: tuple(world.seen_by(name) for world in self.slots[1:])
            for name in model.generated
            for edge in model.nodes[name].edges.values()
        }
        self.seen = {edge: row for edge, row in seen.items() if by_row or set(row) - {first}}
        self.constants = {} if by_row else {row: self._actions(row, {}) for row in self.seen.values()}
        held = {name for world in worlds for name, _ in world.fixed}
        self.held = {name: self._holding(name) for name in held}
        # A mediator that is fixed is fixed for the whole cluster, and so its cluster mean is too.
        for mean, mediator in model.moving_means.items():
            if mediator in held:
                self.held[mean] = self._holding(mediator, model.nodes[mean].equation.level)

    def __call__(
        self, given: Values, only: Collection[str] | None, *handlers: AbstractContextManager[Any]
    ) -> dict[str, Tensor]:
        """`handlers` supply the sites' values, which the interventions may then replace."""
        actions = {
            edge: self.constants.get(row) or self._actions(row, given) for edge, row in self.seen.items()
        }
        if self.treatment is not None:
            # Without covariates, only the treatment's column tells the model how many rows there are.
            given = {**given, self.model.treatment: self.treatment, "<rows>": given[self.model.treatment]}
        with self.handler, do(actions=actions | self.crossed | self.held), ExitStack() as stack:
            for handler in handlers:
                stack.enter_context(handler)
            return self.model(given, only)

    def read(self, value: Tensor) -> Tensor:
        """Leave out the factual slot, unless it is one of the worlds."""
        wanted = IndexSet(**{WORLD: set(range(1, len(self.slots)))})
        return gather(value, wanted, name_to_dim={WORLD: self.axis}) if self.spare else value

    def _actions(self, row: tuple[float | FromColumn, ...], given: Values) -> tuple[Tensor, ...]:
        return tuple(
            given[x.name] + x.plus if isinstance(x, FromColumn) else self.like.new_full((), x) for x in row
        )

    def _holding(self, name: str, level: float | None = None) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """Return the action that sets a variable, or the indicator of its `level`, in the worlds that fix it.

        An action of None would copy the factual value, so the other worlds pass their natural value back.
        """
        values = [dict(world.fixed).get(name) for world in self.slots[1:]]
        if level is not None:
            values = [None if x is None else float(x == level) for x in values]
        return lambda natural: tuple(natural if x is None else natural.new_full((), x) for x in values)
