"""The steps of an analysis, for tests that look inside it."""

import torch

from chirho_mediation.assembly import assemble
from chirho_mediation.fitting import fit_model
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.model.user.program import Program
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import named_columns
from chirho_mediation.study import study_of
from chirho_mediation.tables.read import read_table
from tests.studies import ROLES


def built(data, module=None, **given):
    """Return the model, its targets, and the columns as tensors."""
    options = Options.checked(ROLES | given)
    study = study_of(read_table(data, named_columns(options)), options)
    study, rows, model, *_ = assemble(study, torch.device("cpu"), module and Program(module))
    return model, factorise(model, rows, 0), dict(rows.columns(rows.values))


def fitted(data, **given):
    return fit_model(data, Options.checked(ROLES | given))
