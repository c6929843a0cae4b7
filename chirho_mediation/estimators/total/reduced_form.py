"""An instrument's reduced form: an ordinary analysis of its effects on the treatment and on the outcome.

Both equations take the same terms in the covariates. With straight lines, the ratio of the two effects is two-stage
least squares.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from chirho_mediation.defaults.choose import with_equations
from chirho_mediation.defaults.filling.copies import filled
from chirho_mediation.errors import DataError, FormulaError, OptionError, listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.coefficients import parameter_draws
from chirho_mediation.notes import Note
from chirho_mediation.study.demands import demands_of
from chirho_mediation.study.equation_options import EquationOptions, formulas_of
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula, columns_of, quote, write_terms
from chirho_mediation.study.question import TotalQuestion
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Column, Table


def reduced_form(analysis: Analysis) -> Analysis:
    """Return the analysis whose treatment is the instrument, and whose mediator is the treatment.

    A column with two values becomes 0 and 1.
    """
    roles = analysis.roles
    instrument = str(roles.instrument)
    _check_stated(analysis)
    study = analysis.study.with_tables(
        partial(_as_numbers, names=(instrument, roles.treatment, roles.outcome))
    )
    table = study.table
    _check_varies([table[name] for name in roles.covariates], table[instrument])
    _refuse_full_compliance(table[roles.treatment], table[instrument])

    # The two equations' errors may go together in any way, which a bootstrap of their units keeps.
    sampling = study.sampling if analysis.settings.intervals == "robust" else Sampling()
    of_instrument = replace(roles, treatment=instrument, instrument=None)
    question = highest_against_lowest(table[instrument])
    on_outcome = replace(
        analysis.with_settings(estimator="equations"),
        study=replace(study, roles=of_instrument, sampling=sampling),
        question=question,
        demands=demands_of(question, of_instrument, table),
        identification=None,
    )
    terms, notes = _covariate_terms(on_outcome, roles.treatment)

    # Without I(), an instrument with a few whole numbers would enter by level.
    line = f"I({quote(instrument)} * 1)" if len(table[instrument].distinct) > 2 else quote(instrument)
    causes = {roles.treatment: [line], roles.outcome: [line, quote(roles.treatment)]}
    equations = {
        name: EquationOptions(formula=" + ".join([*causes[name], *terms]), family="gaussian", noise="normal")
        for name in causes
    }
    stated = replace(analysis.stated, equations=equations, interaction=None)
    on_both = with_equations(replace(on_outcome.with_roles(mediators=(roles.treatment,)), stated=stated))
    # The first stage is one line through all rows, also where nobody without an offer takes the treatment.
    plans = tuple(replace(plan, point_masses=()) for plan in on_both.equations)
    return replace(on_both, equations=plans, notes=(*on_both.notes, *notes))


def with_outcome_filled(reduced: Analysis) -> Analysis:
    """The outcome's equation is only a projection of whole rows, so its likelihood cannot stand in for gaps."""
    study = filled(
        reduced.study, reduced.settings, reduced.equations, unfilled=(), coded_on=reduced.chosen_on
    )
    return replace(reduced, study=study)


def highest_against_lowest(instrument: Column) -> TotalQuestion:
    """The reduced form's question: the effect of the instrument's highest value against its lowest."""
    lowest, highest = instrument.distinct[[0, -1]].tolist()
    return TotalQuestion.checked({"control": lowest, "treated": highest})


def slopes(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """From the fit of a reduced form, draw the instrument's effect on the treatment and on the outcome."""
    instrument = fit.roles.treatment
    treatment, outcome = fit.roles.modelled
    on_treatment = _slope(fit, treatment, instrument)
    through_treatment = _slope(fit, outcome, treatment) * on_treatment
    return on_treatment, _slope(fit, outcome, instrument) + through_treatment


def _covariate_terms(on_outcome: Analysis, treatment: str) -> tuple[list[str], list[Note]]:
    """Return the terms as they were written, or as the data call for."""
    instrument = on_outcome.roles.treatment
    outcome = on_outcome.roles.outcome
    written = formulas_of(on_outcome.stated.equations, on_outcome.table.resolve)
    if outcome in written:
        return _other_terms(written[outcome], treatment, instrument), []
    stated = replace(
        on_outcome.stated, equations={outcome: EquationOptions(family="gaussian")}, interaction=False
    )
    (plan,) = with_equations(replace(on_outcome, stated=stated), averages=False).equations
    terms = write_terms([term for term in plan.formula.terms if instrument not in columns_of(*term)])
    added = [term for term in terms if term not in map(quote, on_outcome.roles.covariates)]
    note = Note("terms_added", f"The default equations took these: {listing(added)}.")
    return terms, [note] if added else []


def _check_stated(analysis: Analysis) -> None:
    if analysis.roles.cluster and analysis.settings.intervals == "model":
        raise OptionError(
            "with an instrument in effect, only robust intervals allow for cluster; leave out intervals='model'"
        )
    for name, equation in analysis.stated.equations.items():
        if equation.formula and name != analysis.roles.outcome:
            raise OptionError(f"with an instrument only the outcome takes a formula, and not {name}")
        is_plain = equation.changed(formula=None, family=None) == EquationOptions()
        if not is_plain or equation.family not in (None, "gaussian"):
            raise OptionError(
                f"with an instrument in effect the equation for {name!r} is linear, and takes only a formula; "
                "mediate takes any family among compliers"
            )


def _check_varies(covariates: Sequence[Column], offer: Column) -> None:
    for column in covariates:
        if column.kind == "text" and pd.Series(offer.values).groupby(column.values).nunique().max() == 1:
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


def _as_numbers(table: Table, names: Sequence[str]) -> Table:
    for column in (table[name] for name in names):
        if len(column.distinct) == 2:
            values = np.where(column.gaps, np.nan, column.values == column.distinct[1])
            table = table.with_column(replace(column, kind="number", values=values, levels=(), codes={}))
        elif column.kind == "text" or len(column.distinct) < 2:
            raise DataError(
                f"with an instrument, {column.name!r} must be a number or have two values, but it has "
                f"{column.describe_values()}"
            )
    return table


def _slope(fit: Fit, response: str, column: str) -> np.ndarray:
    """Return the draws of the one coefficient that a column has in an equation."""
    factors = fit.model.regressions[response].equation.design.factors
    (label,) = (factor.label for factor in factors if factor.columns == (column,))
    return parameter_draws(fit.model, response, fit.table, fit.draws)[label]


def _other_terms(formula: Formula, treatment: str, offer: str) -> list[str]:
    of_causes = [term for term in formula.terms if {treatment, offer}.intersection(columns_of(*term))]
    line = parse_formula(quote(treatment), "").terms[-1]
    if of_causes != [line] or formula.offset or formula.varying or formula.means:
        raise FormulaError(
            f"with an instrument, the outcome's formula takes {treatment!r} as a straight line, and plain terms in "
            "the covariates"
        )
    return write_terms([term for term in formula.terms if term not in of_causes])
