"""Total effects by an instrument: the ratio of its effect on the outcome to its effect on the treatment.

Both come from one fit, in which the instrument is the treatment and the treatment its mediator. With straight lines,
that is two-stage least squares.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.assembly import assemble, planned
from chirho_mediation.classical import linear, with_constant
from chirho_mediation.errors import DataError, FormulaError, OptionError, listing
from chirho_mediation.fitting import fit_assembled
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import Formula, columns_of, quote, write_terms
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.inference.rubin import for_interval
from chirho_mediation.model.coefficients import parameter_draws
from chirho_mediation.notes import Note
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.total_effect import TotalEffect
from chirho_mediation.spec.compliance import WEAK
from chirho_mediation.spec.contrast import choose_levels, only_arms
from chirho_mediation.spec.labels import Labels
from chirho_mediation.spec.options import EquationOptions, Options
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.spec.roles import Roles, named_columns, written_formulas
from chirho_mediation.spec.rows import read_columns
from chirho_mediation.study import study_of
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.tables.read import Source
from chirho_mediation.total.bounds import bound_effects
from chirho_mediation.worlds.answer import Answer, by_key, caveat_notes, draws_notes
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.readouts import plain_readout
from chirho_mediation.worlds.summary import Effect, summarise
from chirho_mediation.worlds.world import Estimand

_REFUSED = ("policy", "horizon", "priors", "latent", "prevalence", "standardize")
FURTHEST = 0.9  # of the first stage's t, for the draws beyond the interval


class _ReducedForm(Options):
    @property
    def is_weighted(self) -> bool:
        """The two equations' errors may go together in any way, which a bootstrap of their units keeps."""
        return self.intervals == "robust"


def by_instrument(
    data: Source, asked: EffectOptions, instrument: str, covariates: Sequence[str], verdict: Verdict
) -> TotalEffect:
    _check_options(asked)
    options = asked.as_options(asked.treatment[0]).model_copy(
        update={"instrument": instrument, "covariates": covariates}
    )
    read = read_columns(data, named_columns(options), options)
    treatment, outcome, offer = (read[name] for name in (options.treatment, options.outcome, instrument))
    arms, levels = (
        only_arms(treatment, options),
        choose_levels(outcome, len(outcome.distinct) == 2, options),
    )
    table = read.with_column(_as_number(offer, offer.distinct[-1])).with_column(
        _as_number(treatment, arms.treated)
    )
    table = table.with_column(_as_number(outcome, outcome.distinct[levels[0] if levels else -1]))
    if len(treatment.distinct) == 2 and {arms.control, arms.treated} != set(treatment.distinct):
        raise OptionError(f"control and treated must be the two values of {treatment.name!r}")
    _check_varies([table[name] for name in covariates], offer)
    _refuse_full_compliance(table[treatment.name], table[offer.name])
    labels = Labels(read, asked)
    fit = _fit(table, options, offer.name, treatment.name, outcome.name)

    on_treatment = _slope(fit, treatment.name, offer.name)
    direct = _slope(fit, outcome.name, offer.name)
    on_outcome = direct + _slope(fit, outcome.name, treatment.name) * on_treatment
    is_binary = len(treatment.distinct) == 2
    total = _ratio(
        on_outcome * (1 if is_binary else arms.treated - arms.control), on_treatment, asked.level, fit
    )
    effects, notes = [total], [*fit.notes, *draws_notes(asked.draws, asked.level)]
    if (strength := on_treatment.mean() ** 2 / on_treatment.var()) < WEAK:
        message = (
            f"{offer.name} is a weak instrument: its first-stage F is {strength:.1f}, under {WEAK:g}. The interval "
            "allows for that, but the estimate is a median that leans towards the confounded one."
        )
        effects, notes = (
            [replace(total, mean=None, sd=None, mcse=None)],
            [*notes, Note("weak_instrument", message)],
        )
    if is_binary and len(offer.distinct) == 2:
        share = Estimand(Key("compliers"), "share of compliers", f"those whom {offer.name} moves", {})
        effects.append(
            summarise(
                share,
                on_treatment * np.sign(on_treatment.mean()),
                asked.level,
                asked.draws,
                0.0,
                fit.pooled_imputations,
            )
        )
        if levels:
            bounds, more = bound_effects(fit, asked.level)
            effects, notes = effects + bounds, notes + more
    x, y, z = (labels(column.name) for column in (treatment, outcome, offer))
    given = (
        f"Given {listing(map(labels, fit.roles.covariates))}, nothing" if fit.roles.covariates else "Nothing"
    )
    assumed = (
        f"{given} confounds {z} with {x} or {y}.",
        f"The only path from {z} to {y} runs through {x}.",
        f"Nobody's {x} moves the other way with {z}, and the effect is that on those whom it moves."
        if is_binary
        else f"The effect of {x} on {y} follows a straight line, with the same slope for all.",
    )
    reason = f"{verdict.reason}; its first-stage F is {strength:,.1f}"
    notes += [replace(note, code="not_determined") for note in caveat_notes(effects)]
    readout = plain_readout(outcome, levels[0] if levels else None, labels)
    answer = Answer(options.question(), (arms,), (readout,), by_key(effects), tuple(notes))
    roles = Roles(treatment.name, (), outcome.name, fit.roles.covariates, instrument=offer.name)
    phrases = Phrases(
        read.take(np.isin(read.places, fit.table.places)), roles, answer, asked.intervals == "model"
    )
    return TotalEffect(asked, phrases, replace(verdict, reason=reason), fit.rows_read, fit, assumed)


def first_stage_strength(
    data: Source, asked: EffectOptions, instrument: str, covariates: Sequence[str]
) -> float:
    """The share of the treatment's variance, beyond the covariates, that an instrument explains on complete rows."""
    names = [instrument, asked.treatment[0], *covariates]
    table = read_columns(data, [*names, *filter(None, [asked.imputation])], asked)
    rows = np.flatnonzero(table.observed(names))
    x = with_constant(coded(table, covariates, rows))
    both = np.column_stack([table[name].values[rows] for name in names[:2]])
    offer, treatment = (both - x @ linear(x, both, np.ones(len(rows)))).T
    return float((offer @ treatment) ** 2 / ((offer @ offer) * (treatment @ treatment) or 1))


def _check_options(asked: EffectOptions) -> None:
    refused = [name for name in _REFUSED if getattr(asked, name)]
    refused += ["scale"] * (asked.scale != "difference") + ["several treatments"] * (len(asked.treatment) > 1)
    refused += ["interaction"] * bool(asked.interaction) + ["average_over"] * (
        asked.average_over != "population"
    )
    refused += ["cluster with intervals='model'"] * bool(asked.cluster and asked.intervals == "model")
    if refused:
        raise OptionError(
            f"{listing(refused)} cannot go with an instrument in effect, which gives one linear slope"
        )
    for name, equation in asked.equations.items():
        if equation.family not in (None, "gaussian") or equation.model_dump(exclude_defaults=True).keys() - {
            "formula",
            "family",
        }:
            raise OptionError(
                f"with an instrument in effect the equation for {name!r} is linear, and takes only a formula; "
                "mediate takes any family among compliers"
            )


def _check_varies(covariates: Sequence[Column], offer: Column) -> None:
    for column in (each for each in covariates if each.kind == "text"):
        if pd.Series(offer.values).groupby(column.values).nunique().max() == 1:
            raise DataError(
                f"the instrument {offer.name!r} is the same throughout each {column.name}, so adjusting for "
                f"that leaves nothing of it; make {column.name!r} the cluster instead"
            )


def _refuse_full_compliance(treatment: Column, offer: Column) -> None:
    seen = ~(treatment.gaps | offer.gaps)
    if len(offer.distinct) > 2:
        return
    if pd.Series(treatment.values[seen]).groupby(offer.values[seen]).nunique().max() == 1:
        raise DataError(
            f"{offer.name!r} fixes {treatment.name!r} in every row, so everyone complies and there is nothing for an "
            "instrument to mend; leave out instrument, and the graph if there is one"
        )


def _as_number(column: Column, one: float) -> Column:
    """Two values become 0 and 1."""
    if len(column.distinct) == 2:
        return Column(
            column.name,
            "number",
            np.where(column.gaps, np.nan, column.values == one),
            title=column.title,
            description=column.description,
        )
    if column.kind == "text" or len(column.distinct) < 2:
        raise DataError(
            f"with an instrument, {column.name!r} must be a number or have two values, but it has "
            f"{column.describe_values()}"
        )
    return column


def _fit(table: Table, asked: Options, offer: str, treatment: str, outcome: str) -> Fit:
    """Both equations take the same terms in the covariates: as written, or as the data call for."""
    written = written_formulas(asked, table.resolve)
    if strays := written.keys() - {outcome}:
        raise OptionError(
            f"with an instrument only the outcome takes a formula, and not {listing(sorted(strays))}"
        )
    shared: dict[str, Any] = dict(asked) | {
        "instrument": None,
        "treatment": offer,
        "graph": None,
        "outcome_level": None,
        "shift": None,
    }
    shared |= dict(zip(("control", "treated"), table[offer].distinct[[0, -1]].tolist(), strict=True))
    if outcome in written:
        terms, notes = _other_terms(written[outcome], treatment, offer), []
    else:
        gaussian = {outcome: EquationOptions(family="gaussian")}
        plain = _ReducedForm.model_construct(**shared).model_copy(
            update={"equations": gaussian, "interaction": False}
        )
        formula = planned(study_of(table, plain))[1][-1].formula
        terms = write_terms([term for term in formula.terms if offer not in columns_of(*term)])
        added = [term for term in terms if term not in map(quote, map(table.resolve, asked.covariates))]
        notes = [Note("terms_added", f"The default equations took these: {listing(added)}.")] * bool(added)
    # A few whole numbers would else enter by level.
    line = f"I({quote(offer)} * 1)" if len(table[offer].distinct) > 2 else quote(offer)
    equations = {
        name: EquationOptions(formula=" + ".join([*own, *terms]), family="gaussian", noise="normal")
        for name, own in ((treatment, [line]), (outcome, [line, quote(treatment)]))
    }
    options = _ReducedForm.model_construct(**shared).model_copy(
        update={"mediators": (treatment,), "equations": equations, "interaction": None}
    )
    with isolated():
        study = study_of(table, options)
        device = choose_device(options.device, len(study.table))
        # The first stage is one line through all rows, also where nobody without an offer takes the treatment.
        fit = fit_assembled(assemble(study, device, point_masses=False))
    return replace(fit, notes=(*fit.notes, *notes))


def _slope(fit: Fit, response: str, column: str) -> np.ndarray:
    """Return the draws of the one coefficient that a column has in an equation."""
    factors = fit.model.regressions[response].equation.design.factors
    (label,) = (factor.label for factor in factors if factor.columns == (column,))
    return parameter_draws(fit.model, response, fit.table, fit.draws)[label]


def _other_terms(formula: Formula, treatment: str, offer: str) -> list[str]:
    own = [term for term in formula.terms if {treatment, offer}.intersection(columns_of(*term))]
    if (
        own != [parse_formula(quote(treatment), "").terms[-1]]
        or formula.offset
        or formula.varying
        or formula.means
    ):
        raise FormulaError(
            f"with an instrument, the outcome's formula takes {treatment!r} as a straight line, and plain terms in "
            "the covariates"
        )
    return write_terms([term for term in formula.terms if term not in own])


def _ratio(top: np.ndarray, bottom: np.ndarray, level: float, fit: Fit) -> Effect:
    """Each draw is the slope at which Anderson and Rubin's statistic takes that draw's value, as Fieller solved for it.

    So the interval is theirs, and holds however weak the instrument is. The plain ratio of the draws would not.
    """
    estimate = top.mean() / bottom.mean()
    errors = (top - estimate * bottom) / bottom.mean()
    (variance, covariance), (_, noise) = np.cov(errors, bottom / bottom.mean())
    z = for_interval(errors / np.sqrt(variance), level, fit.pooled_imputations)
    limit = noise**-0.5
    needed = np.abs(np.quantile(z, [(1 - level) / 2, (1 + level) / 2])).max()
    furthest = max(FURTHEST * limit, (needed + limit) / 2) if needed < limit else FURTHEST * limit
    z = z.clip(-furthest, furthest)
    room = 1 - z**2 * noise
    draws = estimate + z * (np.sqrt(z**2 * covariance**2 + variance * room) - z * covariance) / room
    effect = summarise(
        Estimand(Key("te"), "total effect", "Y(1) - Y(0)", {}), draws, level, fit.posterior.effective, 0.0
    )
    if needed < limit:
        return effect
    caveat = "the instrument is so weak that the interval has no ends"
    return replace(effect, lower=-np.inf, upper=np.inf, caveat=caveat)
