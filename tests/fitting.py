"""The steps of an analysis, for tests that look inside it."""

from chirho_mediation.api.resolve import before_equations, resolve
from chirho_mediation.estimators.answer import fit_analysis
from chirho_mediation.estimators.structural.assembly import assemble, assemble_module
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.model.user.program import Program
from chirho_mediation.study.options.options import Options
from tests.studies import ROLES


def resolved(data, module=None, **given):
    return resolve(data, Options.checked(ROLES | given), module and Program(module))


def study_of(data, **given):
    return before_equations(data, Options.checked(ROLES | given)).study


def assembled(data, module=None, **given):
    with isolated():
        return (assemble_module if module else assemble)(resolved(data, module, **given))


def built(data, module=None, **given):
    """Return the model, its targets, and the columns as tensors."""
    _, _, rows, model = assembled(data, module, **given)
    return model, factorise(model, rows, 0), dict(rows.columns(rows.values))


def fitted(data, **given):
    return fit_analysis(resolved(data, **given))
