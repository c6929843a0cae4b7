"""What every estimator offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.readouts import observed_readout
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.contrast import Arms, only_arms

Check = Callable[[Outline], object]

# Groups of features that several estimators support.
GAPS = frozenset({"missing='drop'", "auxiliary", "imputation"})
DESIGNS = frozenset({"cluster", "strata", "weights", "prevalence"})
CONTRASTS = frozenset({"control", "treated", "outcome_level"})
SCALES = frozenset({"scale='ratio'", "scale='odds_ratio'", "standardize"})
GROUPS = frozenset({"at", "among", "subgroups", "moderator", "plot('moderator')"})
DESCRIPTIONS = frozenset({"overlap()", "plot('diagram')"})  # of the rows and the roles
# These ask for no more than an estimator does that chooses no terms and fits no cluster effects.
NO_EXTRAS = frozenset({"flexible=False", "cluster_effects='independent'"})


class Estimator(ABC):
    """It fits an analysis, and gives the outcome's mean in counterfactual worlds. All else follows from those."""

    name: ClassVar[str]
    noun: ClassVar[str]  # what refusals call it
    supports: ClassVar[frozenset[str]]  # any other feature is refused
    advice: ClassVar[str] = ""  # what to do then
    identifies_means: ClassVar[bool] = True  # and not only their difference

    def with_equations(self, analysis: Analysis) -> Analysis:
        """Make the choices that the data decide."""
        return analysis

    def fitted_for(self, analysis: Analysis) -> object:
        """Return the part of the question that a fit is tied to. Another value needs another fit."""
        return None

    @abstractmethod
    def fit(self, analysis: Analysis, check: Check) -> Fit:
        """`check` may refuse the question, and is called before any time goes into the fit."""

    @abstractmethod
    def world_means(self, fit: Fit, request: Request) -> WorldMeans: ...

    def completed(self, fit: Fit, answer: Answer) -> Answer:
        """Add the effects and notes that are no contrast of worlds."""
        return answer


def contrast_and_level(analysis: Analysis, what: str) -> tuple[Arms, int | None]:
    """For an estimator that is fitted to one contrast, and to the outcome's mean or one of its levels."""
    roles = analysis.roles
    arms = only_arms(analysis.table[roles.treatment], analysis.question, what)
    return arms, observed_readout(analysis.table, roles.outcome, analysis.question).level
