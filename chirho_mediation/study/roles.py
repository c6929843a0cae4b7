"""Which column plays which part."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Roles:
    treatment: str
    mediators: tuple[str, ...]
    outcome: str
    covariates: tuple[str, ...]
    auxiliary: tuple[str, ...] = ()
    event: str | None = None
    cluster: str | None = None
    weights: str | None = None
    post_treatment: tuple[str, ...] = ()
    predictors: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for each equation, if a graph says
    mediators_confounded: bool = False  # with one another, if a graph says
    later_treatments: tuple[str, ...] = ()  # in a plan, the mediators that are treatments
    groupings: tuple[tuple[str, ...], ...] = ()  # the columns after each bar in the formulas
    strata: str | None = None
    entry: str | None = None
    latent: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each with its items
    instrument: str | None = None
    order: tuple[str, ...] = ()  # the mediators and post_treatment, if it is not the usual one
    front_door: bool = False  # the outcome reads the treatment only as a stand-in for their hidden cause
    blocks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    side_by_side: bool = False  # no mediator reads another, and their noises are correlated instead
    pooled: tuple[str, ...] = ()  # under a sparse prior, the columns whose weighted sums are the mediators
    # The columns that only hold a place for others, so that no terms may be chosen from their values.
    placeholders: tuple[str, ...] = ()
    subpopulation: tuple[str, ...] = ()  # the columns of `among` that only pick the rows to fit
    total_only: bool = False  # the effect is not split, and the mediators are only steps on the way to it

    @property
    def from_graph(self) -> bool:
        return bool(self.predictors)

    @property
    def has_compliers(self) -> bool:
        """Whether the effects are split among those whose treatment follows an instrument."""
        return bool(self.instrument) and not self.total_only

    @property
    def graph_orders_mediators(self) -> bool:
        """Whether a graph identifies the effect along each of several mediators."""
        has_several = len(self.mediators) > 1 and not self.total_only
        return self.from_graph and has_several and not (self.post_treatment or self.mediators_confounded)

    @property
    def routes(self) -> dict[str, tuple[str, ...]]:
        """The blocks, and the mediators that are in none, each with its columns, in the mediators' order."""
        block_of = {name: block for block, names in self.blocks.items() for name in names}
        routes = {}
        for name in self.pooled or self.mediators:
            if name in block_of:
                routes[block_of[name]] = self.blocks[block_of[name]]
            else:
                routes[name] = (name,)
        return routes

    @property
    def items(self) -> tuple[str, ...]:
        return tuple(item for items in self.latent.values() for item in items)

    @property
    def modelled(self) -> tuple[str, ...]:
        """The variables that the treatment may change, each of which has an equation."""
        return (*(self.order or (*self.post_treatment, *self.mediators)), self.outcome)

    @property
    def columns(self) -> tuple[str, ...]:
        """The variables of the structural model."""
        return (self.treatment, *self.modelled, *self.covariates)

    @property
    def measured(self) -> tuple[str, ...]:
        """The table's columns that hold measurements, as opposed to those that describe the sampling design."""
        names = (*self.columns, *self.items, *self.auxiliary, *filter(None, (self.event, self.entry)))
        return tuple(name for name in names if name not in self.latent)
