"""The distributions that a variable may follow. A new family is one file and one line of `FAMILIES`."""

from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.families.base import Family
from chirho_mediation.families.bernoulli import Bernoulli
from chirho_mediation.families.categorical import Categorical
from chirho_mediation.families.gamma import Gamma
from chirho_mediation.families.gaussian import Gaussian
from chirho_mediation.families.lognormal import LogNormal
from chirho_mediation.families.negative_binomial import NegativeBinomial
from chirho_mediation.families.ordinal import Ordinal
from chirho_mediation.families.poisson import Poisson
from chirho_mediation.families.weibull import Weibull

FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
    "ordinal": Ordinal,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "lognormal": LogNormal,
    "gamma": Gamma,
    "weibull": Weibull,
}


def family_for(column: str, name: str, link: str | None, levels: int) -> Family:
    """Look a family up by name, for a column with `levels` distinct values."""
    if name not in FAMILIES:
        advice = "use bernoulli" if name == "binomial" else suggestion(name, FAMILIES, "families")
        raise OptionError(f"the equation for {column!r} names the unknown family {name!r}; {advice}")
    kind = FAMILIES[name]
    if link is not None and link not in kind.links:
        raise OptionError(f"the {name} family of {column!r} has no link {link!r}; use {listing(kind.links)}")
    return kind(link or kind.links[0], levels if kind.has_levels else 0)
