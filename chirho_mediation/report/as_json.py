"""A result as strict JSON values."""

from collections.abc import Sequence
from typing import Any

from chirho_mediation.effects.answer import Answer
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.equation import ColumnEquation
from chirho_mediation.report.assumptions import assumptions
from chirho_mediation.report.estimates import figures_of
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.study.contrast import Arms
from chirho_mediation.tables.column import Column


def as_json(fit: Fit, answer: Answer) -> dict[str, Any]:
    question = answer.question
    phrases = Phrases.of(fit, answer)
    roles = phrases.roles
    gaps = fit.study.gaps
    return {
        "treatment": _treatment(fit.table[roles.treatment], answer.contrasts),
        "mediators": list(roles.pooled or roles.mediators),
        "outcome": {
            "column": roles.outcome,
            "effects_on": [readout.description for readout in answer.readouts],
        },
        "covariates": list(roles.covariates),
        **_identification(fit),
        "rows": fit.with_equations.row_counts,
        "columns": {
            name: {"type": column.kind, "levels": list(column.levels), "missing": gaps[name]}
            for name, column in fit.table.columns.items()
            if name in gaps
        },
        "equations": {name: _equation(fit, equation) for name, equation in fit.model.equations.items()},
        "average_over": question.average_over,
        "post_treatment": list(roles.post_treatment),
        "scale": question.scale,
        "standardize": question.standardize,
        "moderator": question.moderator,
        "at": [dict(values) for values in question.at],
        "among": [entry if isinstance(entry, str) else dict(entry) for entry in question.among],
        "level": question.level,
        "effects": figures_of(answer.effects),
        "means": figures_of(answer.means),
        "inference": {
            "method": fit.posterior.method,
            "device": fit.posterior.fitted_on,
            "draws": len(fit.posterior),
            "seed": fit.settings.seed,
            "checks": [diagnostics.to_dict() for diagnostics in fit.posterior.diagnostics],
        },
        "versions": dict(fit.versions),
        "assumptions": assumptions(fit, phrases),
        "notes": [note.to_dict() for note in (*fit.notes, *answer.notes)],
    }


def _equation(fit: Fit, equation: ColumnEquation) -> dict[str, Any]:
    described: dict[str, Any] = {
        "formula": equation.formula,
        "family": equation.family_name,
        "link": equation.link,
    }
    optional = {
        weighed.term.text: weighed.probability
        for weighed in fit.weighed_terms
        if weighed.equation == equation.name
    }
    return described | {"probabilities": optional} if optional else described


def _treatment(column: Column, contrasts: Sequence[Arms]) -> dict[str, Any]:
    first = contrasts[0]
    if first.is_shift:
        return {"column": column.name, "control": None, "treated": None, "shift": first.treated}
    treated = [column.label(arms.treated) for arms in contrasts]
    return {
        "column": column.name,
        "control": column.label(first.control),
        "treated": treated if len(treated) > 1 else treated[0],
    }


def _identification(fit: Fit) -> dict[str, Any]:
    identification = fit.analysis.identification
    if identification is None:
        return {}
    described = {
        "strategy": identification.strategy,
        "formula": identification.formula,
        "adjust": list(fit.roles.covariates),
    }
    return {"identification": described}
