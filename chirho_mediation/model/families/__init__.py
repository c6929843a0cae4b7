"""The distributions that a variable may follow. A new family is one file, and one line here."""

from chirho_mediation.model.families.bernoulli import Bernoulli as Bernoulli
from chirho_mediation.model.families.beta import Beta as Beta
from chirho_mediation.model.families.binomial import Binomial as Binomial
from chirho_mediation.model.families.categorical import Categorical as Categorical
from chirho_mediation.model.families.gamma import Gamma as Gamma
from chirho_mediation.model.families.gaussian import Gaussian as Gaussian
from chirho_mediation.model.families.hazard import FlexibleHazard as FlexibleHazard
from chirho_mediation.model.families.hurdle import HurdleGamma as HurdleGamma
from chirho_mediation.model.families.hurdle import HurdleLogNormal as HurdleLogNormal
from chirho_mediation.model.families.lognormal import LogNormal as LogNormal
from chirho_mediation.model.families.negative_binomial import NegativeBinomial as NegativeBinomial
from chirho_mediation.model.families.ordinal import Ordinal as Ordinal
from chirho_mediation.model.families.poisson import Poisson as Poisson
from chirho_mediation.model.families.weibull import Weibull as Weibull
from chirho_mediation.model.families.zero_inflated import (
    ZeroInflatedNegativeBinomial as ZeroInflatedNegativeBinomial,
)
from chirho_mediation.model.families.zero_inflated import ZeroInflatedPoisson as ZeroInflatedPoisson
