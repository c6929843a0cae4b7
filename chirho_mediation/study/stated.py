"""What the user stated of the equations and of the fit, under the columns' own names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from chirho_mediation.study.equation_options import EquationOptions, NormalPrior


@dataclass(frozen=True)
class Stated:
    """What was stated of the equations. The defaults fill in the rest."""

    equations: Mapping[str, EquationOptions] = field(default_factory=dict)
    # An equation with two levels is fitted to the odds of the second, and these priors are about those.
    priors: Mapping[str, Mapping[str, NormalPrior]] = field(default_factory=dict)
    prior_scale: float = 1.0
    flexible: bool = True
    interaction: bool | None = None
    cluster: str | None = None  # the column that `cluster` names, and not one that only a formula does
    cluster_effects: Literal["correlated", "independent"] = "correlated"
    covariates: tuple[str, ...] = ()  # those that were listed, and not those that only a formula reads

    @property
    def has_formulas_or_priors(self) -> bool:
        return bool(self.priors) or any(equation.formula for equation in self.equations.values())


@dataclass(frozen=True)
class Settings:
    """How an analysis is fitted."""

    estimator: str = "equations"
    inference: str = "auto"
    intervals: str = "robust"
    draws: int = 1000
    seed: int = 0
    device: str = "auto"
    learner: str | None = None
    own_learner: Any = None  # the object behind that name, if the user brought one. It is never saved.


def priors_of_other_level(stated: Stated, outcome: str) -> Mapping[str, Mapping[str, NormalPrior]]:
    """Restate the priors of a binary outcome for the odds of its other level."""
    family = stated.equations.get(outcome, EquationOptions()).family
    # A categorical family's coefficients have their level in their names.
    if outcome not in stated.priors or family == "categorical":
        return stated.priors
    reversed_priors = {
        term: NormalPrior(mean=-prior.mean, sd=prior.sd) for term, prior in stated.priors[outcome].items()
    }
    return {**stated.priors, outcome: reversed_priors}
