"""What the package knows of a node of the model, whether a formula or a user's code is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from chirho_mediation.model.factors import Factor
from chirho_mediation.model.families.family import FAMILIES, Traits
from chirho_mediation.model.point_masses import PointMass


def site_prefix(column: str, columns: Collection[str]) -> str:
    """Return `m.`, with more dots if a site such as `m.sd` would have the name of a column."""
    endings = {
        "coefficients",
        "residuals",
        "noise",
        "measured",
        "line",
        "zero",
        "partners",
        "baseline",
        "time_varying",
    }
    endings |= {parameter.name for family in FAMILIES.values() for parameter in family.parameters}
    prefix = f"{column}."
    while any(prefix + ending in columns for ending in endings):
        prefix += "."
    return prefix


def edge_site(treatment: str, child: str) -> str:
    return f"{treatment}->{child}"


@dataclass(frozen=True, kw_only=True)
class Equation(ABC):
    name: str
    prefix: str  # of its own sites' names
    support: tuple[float, ...] = ()  # with levels: the value that stands for each
    latent: bool = False  # no column holds it
    per_cluster: bool = False  # it is a property of the cluster, and not of the row
    for_gaps: bool = False  # it only serves to model a latent variable
    event: str | None = None  # the column that says whether its value is censored
    causes: tuple[float, ...] = (1.0,)  # that column's values where it is not
    entry: str | None = None  # the column with the time from which a row was observed
    risks_from: float = 0.0  # its risks are those of people who have had no event by this time
    arms: tuple[float, ...] = ()  # the treatment's values, if each has its own residual sd or baseline hazard
    observed_noise: bool = False  # its noise follows its residuals, and not the normal
    point_masses: tuple[PointMass, ...] = ()  # the arms in which it is a constant
    # Of its noise with that of each earlier node that has any, and then the 1 with itself.
    correlations: tuple[float, ...] = ()

    @property
    @abstractmethod
    def parents(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def cluster_nodes(self) -> tuple[str, ...]:
        """The latent nodes of its cluster effects, which are parents too."""
        return ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.parents, *self.cluster_nodes)

    @property
    def responses(self) -> tuple[str, ...]:
        return (self.name, *filter(None, (self.event, self.entry)))

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a row needs, to be scored."""
        return (*self.responses, *self.parents)

    @property
    def noises(self) -> int:
        return 1 if self.traits.ordered else len(self.support)

    @property
    def width(self) -> int:
        """About how many numbers it holds for a row and a draw."""
        return self.noises

    @property
    def cost(self) -> int:
        """About how many densities it takes to score a row under a draw."""
        return self.width

    @property
    def factors(self) -> tuple[Factor, ...]:
        return ()

    def site(self, ending: str) -> str:
        return self.prefix + ending

    def is_linear_in(self, names: set[str]) -> bool:
        """Whether its mean is linear in these inputs, jointly."""
        return False

    def splits_by(self, names: set[str]) -> bool:
        """Whether it is additive in these, and its conditional distribution can give the `parts` of its mean."""
        return False

    def is_additive_in(self, names: set[str]) -> bool:
        """Whether its mean is a sum of parts, each of which reads at most one of these."""
        return False


@dataclass(frozen=True, kw_only=True)
class ColumnEquation(Equation):
    """The equation of a variable that users see, with the words that describe it."""

    formula: str
    family_name: str
    link: str = "identity"
