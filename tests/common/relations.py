"""Relations between answers, which hold whatever the true effects are.

A relation takes a `Run` and returns its worst `Finding`. It catches no refusal, so a refusal fails it.
"""

import math
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from bs4 import BeautifulSoup

import chirho_mediation as cm
from tests.common import changes
from tests.common.agreement import (
    NUMBER,
    Finding,
    agree,
    in_plain_units,
    in_plain_words,
    same_words,
    stem,
    worst,
)
from tests.common.cases import Case, is_possible, name_of
from tests.common.changes import Change
from tests.common.features import FEATURE_OF, VARIANTS, design_of, study_of
from tests.common.internals import estimator_for, estimator_that_fitted, single_fits
from tests.common.studies import Study, value

RECODINGS = (changes.other_names, changes.other_units, changes.other_order, changes.other_levels)
SENSITIVITY_OPTIONS = ("rho", "rho_prior", "rho_mediator", "reliability", "missing_shift")
TOTALS = ("te", "disparity")
ARROW_TOLERANCE = 0.06  # the diagram prints no sds: a quarter of 0.2, which is usual here, and the rounding
STACK_ROWS = 800  # more than the usual, since an analysis whose prior matters is fitted on its own
ONE_ROW_SDS = 1  # a row rightly moves an effect a little; the fault is a jump to another analysis


class Run:
    """A case on one seed, with the fits that its relations share."""

    def __init__(self, case: Case, seed: int = 0):
        self.case = case
        self.seed = (seed, zlib.crc32(name_of(case).encode()))
        self.study = study_of(case, self.seed)
        self.stacked: dict[str, int] = {}  # by relation, the analyses of its batch that did not fall back

    @cached_property
    def result(self) -> Any:
        result = self.study.fit()
        assert estimator_that_fitted(result) == estimator_for(self.study)
        return result

    @cached_property
    def shortcut(self) -> Finding | None:
        """One refit for two relations: recoded, saved, loaded, and only then asked its question.

        It is None if that fails in any way. Each relation then makes a refit of its own, which shows the culprit.
        """
        expected = self.result.effects
        recoded = changed(self.study, RECODINGS)
        try:
            finding = agree(expected, in_plain_units(recoded, asked_later(recoded).effects))
        except Exception:
            return None
        return finding if finding.holds else None


def changed(study: Study, steps: Iterable[Change]) -> Study:
    return reduce(lambda before, change: change(before), steps, study)


def _together(steps: Sequence[Change], check: Callable[..., Finding]) -> Finding:
    """Check all the changes in one refit. If that fails, name those that fail alone."""
    finding = check(*steps)
    if finding.holds:
        return finding
    if len(steps) == 1:
        return finding.blaming(steps[0].__name__)
    culprits = [step.__name__ for step in steps if not check(step).holds]
    return finding.blaming(" and ".join(culprits) or "all changes together, but none alone")


def _unmoved_by(steps: Sequence[Change], study: Study, expected: pd.DataFrame) -> Finding:
    def check(*chosen: Change) -> Finding:
        other = changed(study, chosen)
        return agree(expected, in_plain_units(other, other.fit().effects))

    return _together(steps, check)


def reloaded(result: Any, study: Study) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit.safetensors"
        result.save(path)
        return cm.load(path, **study.module())


def asked_later(study: Study) -> Any:
    return reloaded(study.fit(with_question=False), study).query(**study.coded(study.question))


def with_fixed_terms(study: Study) -> Study:
    """Any change of information can tip a test for a curve, which rightly moves the effects."""
    if estimator_for(study) in ("multiply_robust", "formula"):
        return study
    return study.with_options(flexible=False)


def without(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: entry for name, entry in options.items() if name not in names}


def allows(case: Case, name: str) -> bool:
    """Whether a variant could join the case, in place of any other of its feature."""
    return is_possible([*(member for member in case if FEATURE_OF[member] != FEATURE_OF[name]), name])


# Coding


def invariance(run: Run) -> Finding:
    """Names, units, the order of rows and the coding of levels change no effect."""
    return run.shortcut or _unmoved_by(RECODINGS, run.study, run.result.effects)


def _diagram_texts(study: Study) -> list[str]:
    labels = [label for axes in study.fit().plot("diagram").axes for label in axes.texts]
    return [in_plain_words(study, label.get_text()) for label in labels]


def _report_texts(study: Study) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        page = study.fit().report(folder, refit=False).read_text(encoding="utf-8")
    parts = BeautifulSoup(page, "html.parser").find_all(["p", "li", "caption", "figcaption"])
    return [in_plain_words(study, part.get_text()) for part in parts]


def _same_texts(run: Run, steps: Sequence[Change], texts_of: Callable[[Study], list[str]]) -> Finding:
    study = changes.text_levels(with_fixed_terms(run.study))
    expected = texts_of(study)

    def check(*chosen: Change) -> Finding:
        return same_words(expected, texts_of(changed(study, chosen)))

    return _together(steps, check)


def diagram_names(run: Run) -> Finding:
    """Nor do they change the diagram's words."""
    return _same_texts(run, [changes.other_names], _diagram_texts)


def diagram_coding(run: Run) -> Finding:
    return _same_texts(run, [changes.other_units, changes.other_order, changes.other_levels], _diagram_texts)


def report(run: Run) -> Finding:
    """Nor the report's sentences."""
    return _same_texts(run, RECODINGS, _report_texts)


def diagram_numbers(run: Run) -> Finding:
    """With no products, which refer to a first level, the coding of levels leaves the arrows' coefficients."""
    study = changes.text_levels(with_fixed_terms(run.study)).with_options(interaction=False)

    def coefficients(study: Study) -> np.ndarray:
        return np.array([float(text) for text in _diagram_texts(study) if NUMBER.fullmatch(text)])

    before = coefficients(study)
    after = coefficients(changes.other_levels(study))
    text = f"the arrows had {before}, and have {after}"
    if not len(before) or len(before) != len(after):
        return Finding(math.inf, text)
    return Finding(np.abs(after - before).max() / ARROW_TOLERANCE, text)


# Questions


def query(run: Run) -> Finding:
    """`mediate(a).query(b)` equals `mediate(a, b)`, after `save` and `load`."""
    if run.shortcut:
        return run.shortcut
    alone = agree(run.result.effects, asked_later(run.study).effects)
    if not alone.holds:
        return alone
    recoded = changed(run.study, RECODINGS)
    return agree(recoded.fit().effects, asked_later(recoded).effects).blaming("when recoded")


def _asked_in_turn(result: Any, study: Study, questions: Iterable[dict[str, Any]]) -> Any:
    for question in filter(None, questions):
        result = result.query(**study.coded(question))
    return result


def earlier_questions(run: Run) -> Finding:
    """Other questions agree in either order. Once they are withdrawn, the case's own is asked a part at a time."""
    study = run.study
    opening = study
    others = [{"level": 0.8}]
    withdrawals = [{"level": 0.95}]
    rest = tuple(name for name in run.case if name != "numbered arms")
    if rest != run.case and allows(rest, "shift"):
        opening = replace(study, options=without(study.options, ("control", "treated")) | {"shift": 1})
        withdrawals.append({name: study.options[name] for name in ("control", "treated")})
    if study.design.outcome == "bernoulli":
        level = study.options.get("outcome_level", value("score", 1))
        opening = opening.with_options(outcome_level=level)
        others.append({"outcome_level": 1 - study.coded(level)})
        withdrawals.append({"outcome_level": level})
    if allows(run.case, "subgroups"):
        others.append({"subgroups": "sex"})
        withdrawals.append({"subgroups": None})
    first = opening.fit(with_question=False)
    forwards = _asked_in_turn(first, study, others)
    backwards = _asked_in_turn(first, study, reversed(others))
    parts = [without(VARIANTS[name].question, study.options) for name in reversed(run.case)]
    last = _asked_in_turn(forwards, study, [*withdrawals, *parts])
    return worst(
        [
            agree(backwards.effects, forwards.effects).blaming("in the other order"),
            agree(run.result.effects, last.effects).blaming("after other questions"),
        ]
    )


# The total effect


def _totals(effects: pd.DataFrame) -> pd.DataFrame:
    return effects[[stem(key) in TOTALS for key in effects.index]]


def total_under_sensitivity(run: Run) -> Finding:
    """`rho` and a mediator's `reliability` move the split, and leave the total."""
    totals = _totals(run.result.effects)
    plain_keys = totals.index.str.replace(r"\[(rho|reliability)=[^\]]*\]", "", regex=True)
    is_tagged = plain_keys != totals.index
    return agree(totals.loc[plain_keys[is_tagged]], totals[is_tagged]).blaming(
        "under " + ", ".join(totals.index[is_tagged][:2])
    )


def total_under_post_treatment(run: Run) -> Finding:
    study = with_fixed_terms(run.study)
    study = replace(study, question=without(study.question, SENSITIVITY_OPTIONS))
    design = replace(study.design, has_post_treatment=False)
    ignoring = replace(study, design=design, options=without(study.options, ["order"]))
    return agree(_totals(ignoring.fit().effects), _totals(study.fit().effects))


def trial(run: Run) -> Finding:
    """In a trial `te` is the arms' difference, and with an offer it is the Wald ratio."""
    study = with_fixed_terms(study_of(run.case, run.seed, is_trial=True))
    data = study.data
    weights = data["weight"] if "weights" in study.options else pd.Series(1.0, data.index)
    is_offered = data["offer" if study.design.has_offer else "treat"] == 1

    def difference(column: str) -> float:
        offered = np.average(data[column][is_offered], weights=weights[is_offered])
        return offered - np.average(data[column][~is_offered], weights=weights[~is_offered])

    actual = study.fit(with_question=False).effects.loc[["te"]]
    return agree(actual.assign(mean=difference("score") / difference("treat"), mcse=0.0), actual)


def is_plain_trial(case: Case) -> bool:
    """Other families, gaps, priors and reweighted cases rightly give an estimate that is not the raw difference."""
    design = design_of(case)
    if any(VARIANTS[name].question for name in case) or design.has_gaps or design.imputations:
        return False
    if {"prevalence", "priors", "subpopulation"}.intersection(case):
        return False
    is_randomised = design.treatment == "binary" and (design.assignment == "by row" or design.has_offer)
    return (
        is_randomised
        and design.outcome in ("gaussian", "bernoulli")
        and design.mediator in ("gaussian", "bernoulli", "one arm")
    )


# Small changes to the data


def equal_weights(run: Run) -> Finding:
    """With weights the tests for terms take robust variances, which can tip one."""
    study = with_fixed_terms(run.study)
    return _unmoved_by([changes.equal_weights], study, study.fit().effects)


def identical_imputations(run: Run) -> Finding:
    return _unmoved_by([changes.identical_imputations], run.study, run.result.effects)


def gaps_and_idle_covariate(run: Run) -> Finding:
    study = with_fixed_terms(run.study)
    return _unmoved_by([changes.an_idle_covariate, changes.a_few_gaps], study, study.fit().effects)


def one_row(run: Run) -> Finding:
    study = with_fixed_terms(run.study)
    before = study.fit().effects
    after = changes.one_row_changed(study).fit().effects
    # One row can determine an effect that no row did, with an interval to match.
    determined = before.index[before["meaningful"]]
    return agree(before.loc[determined], after.loc[determined], sds=ONE_ROW_SDS, width_factor=2)


# Stacks


def _like_a_loop(
    run: Run, relation: str, column: str, loop: dict[str, Any], data: pd.DataFrame, options: dict[str, Any]
) -> Finding:
    """`loop` has the result of `mediate` for each value of the batch's `column`."""
    with single_fits() as fallback:
        table = cm.batch(data, **options)
    run.stacked[relation] = len(loop) - fallback.call_count
    errors = table["error"].dropna()
    if len(errors):
        return Finding(math.inf, f"the batch refused an analysis: {errors.iloc[0]}")
    findings = []
    for member, result in loop.items():
        rows = table[table[column] == member].set_index("effect")
        if list(rows.index) != list(result.effects.index):
            return Finding(
                math.inf, f"{member} has {list(rows.index)}, and alone {list(result.effects.index)}"
            )
        if set(rows["rows"]) != {result.to_dict()["rows"]["used"]}:
            return Finding(math.inf, f"{member} used other rows than it does alone")
        findings.append(agree(result.effects, rows).blaming(member))
    return worst(findings)


def stack_of_groups(run: Run) -> Finding:
    """The groups differ in size. Where there are clinics, a further group is the largest, and has the fewest."""
    studies = [
        study_of(run.case, (*run.seed, number), more_rows=STACK_ROWS + 20 * number) for number in range(4)
    ]
    if run.study.design.clinics != "none":
        studies.append(study_of(run.case, (*run.seed, 4), more_rows=STACK_ROWS + 80, clinics=7))
    groups = {f"group {number}": study for number, study in enumerate(studies)}
    data = pd.concat([study.table().assign(region=name) for name, study in groups.items()], ignore_index=True)
    loop = {name: study.fit() for name, study in groups.items()}
    return _like_a_loop(run, "stack_of_groups", "group", loop, data, run.study.arguments() | {"by": "region"})


def batch_of_one(run: Run) -> Finding:
    """For the features that never stack too: groups and patterns find the columns that `mediate` does."""
    data = run.study.table().assign(region="all")
    options = without(run.study.arguments(), ["treatment"]) | {"by": "region", "vary": {"treatment": "trea*"}}
    return _like_a_loop(run, "batch_of_one", "group", {"all": run.result}, data, options)


def _screen(run: Run, relation: str, role: str, column: str) -> Finding:
    """With terms to choose, a discovery would be fitted on its own, and leave too few candidates for a stack."""
    study = with_fixed_terms(study_of(run.case, run.seed, more_rows=STACK_ROWS))
    data = study.data.drop(columns=column)
    loop = {}
    for number, values in enumerate([study.data[column], *study.siblings[column]]):
        name = f"{column}_{number}"
        data[name] = pd.Series(values).mask(study.data[column].isna())
        alone = replace(study, data=study.data.assign(**{column: data[name]}))
        loop[name] = alone.recoded(names={column: name}).fit()
    pattern = f"{column}_*"
    options = without(study.recoded(names={column: pattern}).arguments(), [role]) | {"vary": {role: pattern}}
    return _like_a_loop(run, relation, role, loop, replace(study, data=data).table(), options)


def stack_of_mediators(run: Run) -> Finding:
    return _screen(run, "stack_of_mediators", "mediators", "stress")


def stack_of_outcomes(run: Run) -> Finding:
    return _screen(run, "stack_of_outcomes", "outcome", "score")


def _is_batched(case: Case) -> bool:
    design = design_of(case)
    return design.analysis == "mediate" and not design.has_module


def _is_screened(case: Case) -> bool:
    """A graph names its columns, and the simulator imputes the case's own outcome only."""
    design = design_of(case)
    return _is_batched(case) and not design.has_graph and not design.imputations


def _has_one_mediator(case: Case) -> bool:
    """Not every option that names a column can name a screen's pattern."""
    design = design_of(case)
    return _is_screened(case) and not design.peers and design.mediator != "latent" and "worlds" not in case


def _has_unnamed_outcome(case: Case) -> bool:
    return _is_screened(case) and not {"presentation", "priors"}.intersection(case)


def _keeps_its_total(case: Case) -> bool:
    """A front door finds the total through the mediator, and a narrow prior's pull changes with the noise.

    And `rho` bends a Weibull only in an arm whose mediator varies, which one shape for both arms cannot follow.
    """
    if {"weibull times", "mediator constant in an arm"} <= set(case):
        return False
    return _has("hidden confounder", "reliability")(case) and not {"front door", "priors"}.intersection(case)


def _has_diagram(case: Case) -> bool:
    return design_of(case).analysis == "mediate"


def _takes_equal_weights(case: Case) -> bool:
    """Weights rightly replace cluster effects by a resampling of the clusters, which is another estimator."""
    if _has("clusters")(case) or {"weights", "sampling units"}.intersection(case):
        return False
    return allows(case, "weights")


def _names_no_first_level(case: Case) -> bool:
    """A product with the site or the arms is rightly worded against their first level, whichever that is."""
    return _has_diagram(case) and not {"among", "named arms"}.intersection(case)


def _has_plain_arrows(case: Case) -> bool:
    """Whether one number can stand for each arrow."""
    has_products = _has("moderator", "groups", "several arms")(case)
    has_parts = _has("sparse", "time to event", "outcome family", "mediator family")(case)
    return allows(case, "no interaction") and not has_products and not has_parts


@dataclass(frozen=True)
class Relation:
    check: Callable[[Run], Finding]
    applies: Callable[[Case], bool] = lambda case: True


def _has(*features: str) -> Callable[[Case], bool]:
    return lambda case: any(FEATURE_OF[name] in features for name in case)


RELATIONS = {
    relation.check.__name__: relation
    for relation in (
        Relation(invariance),
        Relation(query),
        Relation(diagram_names, _has_diagram),
        Relation(diagram_coding, _names_no_first_level),
        Relation(diagram_numbers, _has_plain_arrows),
        Relation(report),
        Relation(earlier_questions),
        Relation(total_under_sensitivity, _keeps_its_total),
        Relation(total_under_post_treatment, _has("later confounders")),
        Relation(trial, is_plain_trial),
        Relation(equal_weights, _takes_equal_weights),
        Relation(identical_imputations, lambda case: "imputation" not in case),
        Relation(gaps_and_idle_covariate),
        Relation(one_row),
        Relation(batch_of_one, _is_batched),
        Relation(stack_of_groups, _is_batched),
        Relation(stack_of_mediators, _has_one_mediator),
        Relation(stack_of_outcomes, _has_unnamed_outcome),
    )
}
