"""Simulated studies, with the options that analyse them.

The treatment is `treat`, the mediator `stress` and the outcome `score`. No relation needs their true effects.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from scipy.special import expit

import chirho_mediation as cm
from tests.common.coding import Coding

ROWS = 400
DRAWS = 600  # enough to keep four joint Monte Carlo errors of two plain fits under a quarter of an sd
SCHOOL_SIZE = 10
SIBLINGS = 3  # other candidates for a role in a screen: a stack takes four analyses or more
TIMES = ("flexible_hazard", "weibull")
AMOUNTS = ("lognormal", "gamma", "hurdle_gamma", "hurdle_lognormal")
COUNTS = ("poisson", "negative_binomial", "zero_inflated_poisson", "zero_inflated_negative_binomial")
KINDS = np.array(["bike", "ferry", "tram"])
ARMS = np.array(["placebo", "weak", "strong"])


@dataclass(frozen=True)
class Design:
    """What a feature can ask of the simulator."""

    analysis: str = "mediate"  # or effect
    treatment: str = "binary"  # or dose, arms, numbered arms
    assignment: str = "by row"  # or by school, offer, one-sided offer, front door, napkin
    is_trial: bool = False
    mediator: str = "gaussian"  # a family, or latent, or one arm
    peers: int = 0  # further mediators
    outcome: str = "gaussian"  # a family
    is_rare: bool = False
    follow_up: str = "plain"  # or competing, late entry
    has_covariates: bool = True
    has_moderator: bool = False
    has_latent_covariate: bool = False
    has_constant: bool = False
    clinics: str = "none"  # or text, numbers
    has_post_treatment: bool = False
    has_school_traits: bool = False
    has_gaps: bool = False
    missing: str = "model"  # or drop
    imputations: int = 0
    has_formulas: bool = False
    has_written_intercepts: bool = False
    has_graph: bool = False
    has_module: bool = False

    @property
    def has_offer(self) -> bool:
        return self.assignment in ("offer", "one-sided offer")


@dataclass(frozen=True)
class Study:
    """Rows and options under the simulator's names, which `coding` translates when they are used.

    An option's value may be a function of the study. `question` holds those that can be left to `query`.
    """

    design: Design
    data: pd.DataFrame
    siblings: dict[str, list[np.ndarray]]
    options: dict[str, Any] = field(default_factory=dict)
    question: dict[str, Any] = field(default_factory=dict)
    coding: Coding = field(default_factory=Coding)
    idle_covariates: tuple[str, ...] = ()
    is_shuffled: bool = False

    @property
    def mediators(self) -> list[str]:
        if self.design.analysis == "effect" and self.design.assignment != "front door":
            return []
        return ["stress", *(f"peer{number}" for number in range(self.design.peers))]

    @property
    def covariates(self) -> list[str]:
        design = self.design
        is_used = {
            "age": design.has_covariates,
            "sex": design.has_covariates,
            "site": design.has_covariates and not design.has_module,
            "mood": design.has_moderator,
            "skill": design.has_latent_covariate,
            "wave": design.has_constant,
            "clinic": design.clinics != "none",
        }
        return [*(name for name in is_used if is_used[name]), *self.idle_covariates]

    @property
    def parents(self) -> dict[str, list[str]]:
        """The causes of each variable that has an equation, in causal order."""
        earlier = ["treat", *self.covariates]
        parents = {}
        if self.design.has_post_treatment:
            parents["sleep"] = earlier
            earlier = [*earlier, "sleep"]
        for name in self.mediators:
            parents[name] = earlier
        parents["score"] = [*earlier, *self.mediators]
        return parents

    def with_options(self, **options: Any) -> "Study":
        return replace(self, options=self.options | options)

    def recoded(self, **parts: Any) -> "Study":
        return replace(self, coding=replace(self.coding, **parts))

    def table(self) -> pd.DataFrame:
        data = self.data
        if self.design.imputations:
            data = _stacked_imputations(data, self.design.imputations)
        if self.is_shuffled:
            data = data.sample(frac=1, random_state=0).iloc[:, ::-1].reset_index(drop=True)
        return self.coding.table(data)

    def coded(self, value: Any) -> Any:
        if callable(value):
            return self.coded(value(self))
        if isinstance(value, dict):
            return {self.coded(key): self.coded(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.coded(entry) for entry in value]
        if isinstance(value, str):
            return self.coding.name(value)
        return value

    def coded_options(self, with_question: bool = True) -> dict[str, Any]:
        options = _roles(self) | self.options
        if with_question:
            options |= self.question
        return self.coded(options)

    def arguments(self, with_question: bool = True) -> dict[str, Any]:
        return self.coded_options(with_question) | self.module()

    def module(self) -> dict[str, PyroModule]:
        """The `model` argument of `mediate` and `load`, if there is one."""
        if self.design.has_module:
            return {"model": Regressions(self)}
        return {}

    def fit(self, with_question: bool = True) -> Any:
        analyse = getattr(cm, self.design.analysis)
        return analyse(self.table(), **self.arguments(with_question))


def value(column: str, plain: Any) -> Callable[[Study], Any]:
    """A value of a column in an option, which follows the column's coding."""
    return lambda study: study.coding.value(column, plain)


def distance(column: str, plain: float) -> Callable[[Study], float]:
    return lambda study: plain * study.coding.factor(column)


class Regressions(PyroModule):
    """A user's module: one linear or logistic regression for each of a study's equations."""

    def __init__(self, study: Study):
        super().__init__()
        is_binary = {
            "stress": study.design.mediator == "bernoulli",
            "score": study.design.outcome == "bernoulli",
        }
        self.given = study.coded(["treat", *study.covariates])
        self.equations = []
        for name, parents in study.parents.items():
            setattr(self, f"{name}_line", torch.nn.Linear(len(parents), 1))
            line = getattr(self, f"{name}_line")
            torch.nn.init.zeros_(line.weight)
            torch.nn.init.zeros_(line.bias)
            if not is_binary.get(name):
                setattr(self, f"{name}_log_sd", torch.nn.Parameter(torch.zeros(())))
            self.equations.append((name, study.coded(name), study.coded(parents)))

    def forward(self):
        values = {site: pyro.sample(site, dist.Normal(0.0, 1.0)) for site in self.given}
        for name, site, parents in self.equations:
            inputs = torch.stack(torch.broadcast_tensors(*(values[parent] for parent in parents)), -1)
            line = getattr(self, f"{name}_line")(inputs)[..., 0]
            if hasattr(self, f"{name}_log_sd"):
                values[site] = pyro.sample(site, dist.Normal(line, getattr(self, f"{name}_log_sd").exp()))
            else:
                values[site] = pyro.sample(site, dist.Bernoulli(logits=line))


def _roles(study: Study) -> dict[str, Any]:
    """The options that follow from the design alone."""
    design = study.design
    options = {"treatment": "treat", "outcome": "score", "missing": design.missing, "draws": DRAWS}
    if design.analysis == "mediate":
        options["mediators"] = study.mediators
    if design.has_graph:
        options["graph"] = _graph(study)
    else:
        options["covariates"] = study.covariates
    if design.has_post_treatment and not design.has_graph:
        options["post_treatment"] = ["sleep"]
    if design.treatment == "binary" and "treat" in study.coding.levels:
        options["control"] = value("treat", 0)
    if design.outcome == "bernoulli" and "score" in study.coding.levels:
        options["outcome_level"] = value("score", 1)
    if design.outcome in TIMES:
        options["horizon"] = distance("score", 1.0)
    if design.has_offer:
        options["instrument"] = "offer"
    if design.imputations:
        options["imputation"] = "copy"
    latent = {}
    if design.mediator == "latent":
        latent["stress"] = items("stress")
    if design.has_latent_covariate:
        latent["skill"] = items("skill")
    if latent:
        options["latent"] = latent
    equations = {name: _equation(study, name) for name in ("stress", "score") if name in study.parents}
    if any(equations.values()):
        options["equations"] = {name: equation for name, equation in equations.items() if equation}
    return options


def items(construct: str) -> list[str]:
    return [f"{construct}_item{number}" for number in range(3)]


def _graph(study: Study) -> str:
    if study.design.assignment == "napkin":
        return study.coding.quoted("root -> lever -> treat -> score; root <-> treat; root <-> score", '"')
    arrows = [f"{name} -> treat" for name in study.covariates]
    for name, parents in study.parents.items():
        arrows += [f"{parent} -> {name}" for parent in parents]
    if study.design.assignment == "front door":
        arrows.remove("treat -> score")
        arrows.append("treat <-> score")
    if study.design.has_offer:
        arrows += ["offer -> treat", "treat <-> score"]
    return study.coding.quoted("; ".join(arrows), '"')


def _equation(study: Study, name: str) -> dict[str, Any]:
    design = study.design
    family = design.outcome if name == "score" else design.mediator
    equation = {}
    if family not in ("gaussian", "bernoulli", "latent", "one arm"):
        equation["family"] = family
    if family == "binomial":
        equation["trials"] = 6
    if name == "score" and family in TIMES:
        equation["event"] = "ended"
        if design.follow_up == "late entry":
            equation["entry"] = "entered"
    if design.has_formulas:
        spelled = {"clinic": "C(clinic)", "mood": "mood + treat:mood"}
        if design.clinics == "none":  # a group's own knots would keep it out of a stack, whatever its clinics
            spelled["age"] = "ns(age, df=2)"
        terms = [spelled.get(parent, parent) for parent in study.parents[name]]
        has_product = design.mediator != "one arm" and design.assignment != "front door"
        if "stress" in terms and has_product:
            terms.append("treat:stress")
        if design.has_written_intercepts:
            terms.append("(1 | school)")
        equation["formula"] = study.coding.quoted(" + ".join(terms), "`")
    return equation


def _stacked_imputations(data: pd.DataFrame, count: int) -> pd.DataFrame:
    """In the copies after the first, the rows marked `imputed` exchange their ages and outcomes."""
    rows = np.flatnonzero(data["imputed"])
    columns = data.columns.intersection(["age", "score", "ended", "entered"])
    copies = []
    for number in range(count):
        copy = data.assign(copy=number + 1)
        copy[".id"] = np.arange(len(data))
        for column in columns:
            copy.loc[rows, column] = np.roll(data[column].to_numpy()[rows], number)
        copies.append(copy)
    return pd.concat(copies, ignore_index=True)


def _draw(family: str, line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Values that rise with `line`. Log links are kept gentle, so that no mean rests on a far tail."""
    rows = len(line)
    mean = np.exp(0.3 * line)
    is_above_zero = rng.random(rows) < 0.75
    match family:
        case "gaussian" | "latent" | "one arm":
            return line + rng.normal(size=rows)
        case "bernoulli":
            return rng.binomial(1, expit(1.3 * line))
        case "ordinal":
            return np.digitize(1.3 * line + rng.logistic(size=rows), [-0.8, 0.8])
        case "categorical":
            return KINDS[(np.outer(line, [-0.7, 0, 0.7]) + rng.gumbel(size=(rows, 3))).argmax(1)]
        case "binomial":
            return rng.binomial(6, expit(0.6 * line))
        case "beta":
            return rng.beta(12 * expit(0.5 * line), 12 * expit(-0.5 * line))
        case "poisson":
            return rng.poisson(5 * mean)
        case "negative_binomial":
            return rng.poisson(5 * mean * rng.gamma(6, 1 / 6, rows))
        case "zero_inflated_poisson":
            return np.where(is_above_zero, _draw("poisson", line, rng), 0)
        case "zero_inflated_negative_binomial":
            return np.where(is_above_zero, _draw("negative_binomial", line, rng), 0)
        case "lognormal":
            return mean * rng.lognormal(0, 0.3, rows)
        case "gamma":
            return mean * rng.gamma(10, 0.1, rows)
        case "hurdle_lognormal":
            return np.where(is_above_zero, _draw("lognormal", line, rng), 0)
        case "hurdle_gamma":
            return np.where(is_above_zero, _draw("gamma", line, rng), 0)
        case "weibull":
            return mean * rng.weibull(3, rows)
    raise ValueError(f"the simulator has no {family} family")


def _baseline(design: Design, rows: int, clinics: int, rng: np.random.Generator) -> pd.DataFrame:
    """What precedes the treatment. In a trial, neighbouring rows are twins, so the arms are balanced exactly."""
    school = np.arange(rows) // SCHOOL_SIZE
    sex = rng.choice(["female", "male"], rows)
    data = pd.DataFrame(
        {
            # With few values there are few kinds of row to average over, which is most of a fit's time under a link.
            "age": rng.choice([-1.3, -0.45, 0.45, 1.3], rows),
            "mood": rng.choice([-1.2, 0.1, 1.2], rows),
            "skill": rng.normal(size=rows),
            "sex": sex,
            "site": rng.choice(["north", "south", "west"], rows),
            # The last clinic sees no men.
            "clinic": 1 + rng.integers(np.where(sex == "male", clinics - 1, clinics)),
            "wave": 3.0,
            "school": school,
            "stratum": school % 4,
            "weight": rng.uniform(1, 3, rows),
            "eligible": np.where(rng.random(rows) < 0.8, 1, 0),
        }
    )
    if design.is_trial:
        return data.iloc[np.arange(rows) // 2 * 2].reset_index(drop=True)
    return data


def _assign(
    design: Design, data: pd.DataFrame, lean: np.ndarray, hidden: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Add the treatment to `data`, and return how strongly it acts on each row."""
    rows = len(data)
    if design.assignment == "by school":
        urge = np.where(data["school"] // 4 % 2, 1, -1) * rng.uniform(0.1, 2, rows)[data["school"]]
    elif design.is_trial:
        urge = np.where(np.arange(rows) % 2, 1.0, -1.0)
    else:
        urge = 0.3 * lean + 0.4 * hidden + rng.normal(size=rows)
    if design.has_offer:
        data["offer"] = rng.permuted(np.tile([0, 1], (rows // 2, 1)), axis=1).ravel()
        urge = np.where(data["offer"], 1.5, -1.5) + 0.4 * hidden + rng.normal(size=rows)
    if design.assignment == "napkin":
        data["root"] = rng.binomial(1, expit(hidden))
        data["lever"] = rng.binomial(1, 0.35 + 0.3 * data["root"])
        urge = 0.6 * data["lever"].to_numpy() - 0.3 + rng.normal(size=rows)
    if design.assignment == "one-sided offer":
        urge = np.where(data["offer"], urge, -1.5)
    if design.treatment == "dose":
        data["treat"] = urge
        return 0.5 * urge
    if design.treatment == "binary":
        data["treat"] = np.where(urge > 0, 1, 0)
        return data["treat"].to_numpy() - 0.5
    arm = np.digitize(urge, [-0.5, 0.5])
    data["treat"] = ARMS[arm] if design.treatment == "arms" else arm
    return np.array([-0.7, 0.3, 0.4])[arm]


def _mediator(design: Design, data: pd.DataFrame, line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    values = _draw(design.mediator, line, rng)
    if design.mediator == "one arm":
        return np.where(is_control(data), 0, 3 + 0.7 * values)
    return values


def is_control(data: pd.DataFrame) -> pd.Series:
    """Of a dose, the lower half counts as control."""
    if pd.api.types.is_numeric_dtype(data["treat"]):
        return data["treat"] <= 0
    return data["treat"] == ARMS[0]


def _outcome(design: Design, line: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    rows = len(line)
    if design.outcome not in TIMES:
        return {"score": _draw(design.outcome, line - 2.2 if design.is_rare else line, rng)}
    time = rng.exponential((12 if design.is_rare else 1.5) * np.exp(-0.6 * line))
    rival = rng.exponential(4, rows) if design.follow_up == "competing" else np.full(rows, np.inf)
    censoring = rng.uniform(1, 4, rows)
    times = np.stack([censoring, time, rival])
    columns = {"score": times.min(0), "ended": times.argmin(0)}
    if design.follow_up == "late entry":
        columns["entered"] = np.where(rng.random(rows) < 0.5, 0, rng.uniform(0, 0.4, rows))
        columns["score"] += columns["entered"]
    return columns


def _standardised(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U":
        values = np.searchsorted(KINDS, values)
    return (values - values.mean()) / values.std()


def simulate(design: Design, seed: Any, more_rows: int = 0, clinics: int = 9) -> Study:
    rng = np.random.default_rng(seed)
    rows = (3 * ROWS // 2 if design.is_rare else ROWS) + more_rows
    data = _baseline(design, rows, clinics, rng)
    lean = np.zeros(rows)
    if design.has_covariates:
        lean += 0.6 * data["age"].to_numpy() + np.where(data["site"] == "west", 0.4, -0.2)
    if design.has_latent_covariate:
        lean += 0.5 * data["skill"].to_numpy()
    if design.clinics != "none":
        lean += np.array([0, 0.3, -0.3, 0.3, -0.3, 0, 0, 0, 2, -2])[data["clinic"]]
    if design.clinics == "text":
        data["clinic"] = "clinic " + data["clinic"].astype(str)
    is_confounded = design.has_offer or design.assignment in ("front door", "napkin")
    hidden = rng.normal(size=rows) if is_confounded else np.zeros(rows)
    traits = rng.normal(0, 0.6 if design.has_school_traits else 0, (2, rows))[:, data["school"]]
    action = _assign(design, data, lean, hidden, rng)

    mediator_line = 0.9 * action + 0.4 * lean + traits[0]
    outcome_line = 0.4 * lean + 0.3 * hidden + traits[1]
    if design.assignment != "front door":
        outcome_line += 0.5 * action
    if design.has_moderator:
        mediator_line += 0.3 * action * data["mood"].to_numpy()
    if design.has_post_treatment:
        data["sleep"] = 0.5 * action + rng.normal(size=rows)
        mediator_line += 0.3 * data["sleep"].to_numpy()
        outcome_line += 0.2 * data["sleep"].to_numpy()
    for number in range(design.peers):
        data[f"peer{number}"] = rng.normal(size=rows) + (0.7 * action if number < 2 else 0)
    if design.peers:
        outcome_line += 0.4 * data["peer0"].to_numpy()
    stress = _mediator(design, data, mediator_line, rng)
    outcome_line += 0.5 * _standardised(stress)
    data = data.assign(stress=stress, **_outcome(design, outcome_line, rng))
    data["proxy"] = outcome_line + rng.normal(size=rows)
    data["imputed"] = np.arange(rows) % (rows // 4) == 1

    siblings = {"stress": [], "score": []}
    for number in range(SIBLINGS):
        siblings["stress"].append(_mediator(design, data, mediator_line, rng))
        siblings["score"].append(_sibling_outcome(design, data, outcome_line + 0.1 * (number + 1), rng))
    for construct, is_latent in (
        ("stress", design.mediator == "latent"),
        ("skill", design.has_latent_covariate),
    ):
        if is_latent:
            truth = data.pop(construct)
            for item in items(construct):
                data[item] = truth + rng.normal(0, 0.6, rows)
    if design.has_gaps:
        for column in ("age", items("stress")[1] if design.mediator == "latent" else "stress", "score"):
            data[column] = data[column].mask((rng.random(rows) < 0.025) & ~data["imputed"])
    return Study(design, data, siblings)


def _sibling_outcome(
    design: Design, data: pd.DataFrame, line: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if design.outcome in TIMES:  # it shares the columns of events and entries
        return data["score"].to_numpy() * rng.uniform(1, 1.3, len(data))
    return _outcome(design, line, rng)["score"]
