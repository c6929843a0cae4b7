"""Changes to a study that should leave its answers alone. Each takes a study and returns another."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from tests.common.studies import AMOUNTS, ARMS, KINDS, TIMES, Study, is_control, items

Change = Callable[[Study], Study]

# They sort in another order, and hold what formulas, graphs and keys give a meaning to.
AWKWARD_NAMES = {
    "treat": "Rx (a=1)",
    "stress": "z: T2",
    "score": "Größe [cm]",
    "age": "yrs^2",
    "sex": "m+f",
    "site": "a.b-c",
    "mood": "PHQ 9",
    "sleep": "h/night",
    "peer0": "B&B",
    "school": "class no",
    "weight": "1/p",
    "offer": "lot~",
    "ended": "how it went",
}


def other_names(study: Study) -> Study:
    return study.recoded(names=AWKWARD_NAMES)


def other_order(study: Study) -> Study:
    """Of the rows, and of the columns."""
    return replace(study, is_shuffled=True)


def other_levels(study: Study) -> Study:
    """Levels sort in another order, unless their order is that of the effects' rows, or gives `rho` its sign."""
    design = study.design
    levels = {
        "site": {"north": "zz top", "south": "Émile", "west": "a/b"},
        "sex": {"female": "Frau", "male": "Herr"},
        "school": {school: f"room {37 * school % 101}" for school in study.data["school"].unique()},
        "stratum": dict(enumerate(["zone p", "zone k", "zone q", "zone j"])),
    }
    # A stated prior refers to the first arm, and a module reads the arms' positions.
    keeps_first_arm = "priors" in study.options or (design.has_module and design.treatment == "arms")
    if design.treatment == "binary" and not keeps_first_arm:
        levels["treat"] = {0: "wait list", 1: "coached"}
    if design.treatment == "arms" and not keeps_first_arm:
        levels["treat"] = dict(zip(ARMS, ["zero mg", "some mg", "more mg"], strict=True))
    if design.mediator == "bernoulli":
        levels["stress"] = {0: "calm", 1: "tense"}
    if design.mediator == "categorical":
        levels["stress"] = dict(zip(KINDS, ["velo", "boat", "rail"], strict=True))
    if design.outcome == "bernoulli":
        levels["score"] = {0: "unharmed", 1: "ailing"}
    if design.outcome == "categorical":
        levels["score"] = dict(zip(KINDS, ["cycled", "sailed", "trained"], strict=True))
    return study.recoded(levels={**study.coding.levels, **levels})


def text_levels(study: Study) -> Study:
    """Words for 0 and 1 that sort as those do. Sentences rightly say more about words than about 0 and 1."""
    levels = {}
    if study.design.treatment == "binary":
        levels["treat"] = {0: "drug free", 1: "drug given"}
    if study.design.mediator == "bernoulli":
        levels["stress"] = {0: "at ease", 1: "on edge"}
    if study.design.outcome == "bernoulli":
        levels["score"] = {0: "alive", 1: "deceased"}
    return study.recoded(levels=levels)


def other_units(study: Study) -> Study:
    design = study.design
    if study.options.get("inference") == "approximate":  # a network's author standardises its inputs
        return study
    factors = {"age": 365.25, "weight": 1e4, "proxy": -0.01, "sleep": 60, "peer0": -5}
    offsets = {"age": 5e4, "mood": 100, "wave": 2016, "sleep": 400}
    if design.treatment == "dose":
        factors["treat"] = 8
        offsets["treat"] = 100
    if design.mediator in ("gaussian", "one arm", "weibull", *AMOUNTS):
        factors["stress"] = 1e-3
    if design.mediator == "gaussian":
        offsets["stress"] = 0.05
    for construct in ("stress", "skill"):
        first, second, _ = items(construct)
        factors |= {first: 20, second: -3}
        offsets |= {first: 50}
    if design.outcome in ("gaussian", *AMOUNTS, *TIMES):
        factors |= {"score": 250, "entered": 250}
    if design.outcome == "gaussian":
        offsets["score"] = -3e3
    if "priors" in study.options:  # beside a product, the coefficient that it names depends on where 0 lies
        offsets = {}
    return study.recoded(factors=factors, offsets=offsets)


def equal_weights(study: Study) -> Study:
    return replace(study, data=study.data.assign(weight=7.0)).with_options(weights="weight")


def identical_imputations(study: Study) -> Study:
    return replace(study, design=replace(study.design, imputations=2), data=study.data.assign(imputed=False))


def _typical_rows(study: Study) -> pd.Index:
    """The third of the rows that lie nearest the middle, in random order. One far row can move an effect by itself."""
    data = study.data
    columns = data.columns.intersection(["age", "stress", "score", *items("stress")])
    ranks = data[columns].rank(pct=True)
    distance = (ranks - 0.5).pow(2).sum(axis=1, skipna=False)
    return distance.nsmallest(len(data) // 3).sample(frac=1, random_state=0).index


def a_few_gaps(study: Study) -> Study:
    """One gap in each of three columns. More would lose enough information to move effects by a quarter of an sd."""
    data = study.data.copy()
    mediator = items("stress")[1] if study.design.mediator == "latent" else "stress"
    for column, row in zip(("age", mediator, "score"), _typical_rows(study), strict=False):
        data[column] = data[column].mask(data.index == row)
    return replace(study, data=data)


def an_idle_covariate(study: Study) -> Study:
    """It has no chance correlation with any column in either arm, as that would rightly move the effects."""
    data = study.data
    columns = pd.get_dummies(data, dtype=float).astype(float)
    columns = columns.fillna(columns.mean()).assign(one=1.0).to_numpy()
    columns = np.hstack([columns, columns * is_control(data).to_numpy()[:, None]])
    noise = np.random.default_rng(0).normal(size=len(data))
    idle = noise - columns @ np.linalg.lstsq(columns, noise)[0]
    return replace(study, data=data.assign(idle=idle), idle_covariates=("idle",))


def one_row_changed(study: Study) -> Study:
    """A control takes a treated row's mediator and outcome and, beside an offer, its treatment.

    That ends a mediator's being constant in an arm, and an offer's being one-sided.
    """
    data = study.data.copy()
    rows = data.loc[_typical_rows(study)]
    if study.design.has_offer:
        is_untreated = rows["offer"].eq(0) & rows["treat"].le(0)
        is_treated = rows["treat"].gt(0)
    else:
        is_untreated = is_control(rows)
        is_treated = ~is_untreated
    columns = ["stress", *items("stress"), "score", "ended", "entered"]
    if study.design.has_offer:
        columns.append("treat")
    for column in data.columns.intersection(columns):
        data.loc[rows.index[is_untreated][0], column] = rows.loc[is_treated, column].iloc[0]
    return replace(study, data=data)
