"""The steps of an analysis, for tests that look inside it."""

import torch

from chirho_mediation.fitting import fit_model, prepare_equations, study_of
from chirho_mediation.likelihood.assemble import assemble
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import named_columns
from chirho_mediation.tables.read import read_table
from tests.studies import ROLES


def built(data, **given):
    """Return the model, its blocks, and the columns as tensors."""
    options = Options.checked(ROLES | given)
    study = study_of(read_table(data, named_columns(options)), options)
    equations, _ = prepare_equations(study, torch.device("cpu"))
    model = StructuralModel("x", [equation.mechanism for equation in equations if not equation.for_gaps])
    values = {name: torch.tensor(column.values) for name, column in study.table.columns.items()}
    return model, assemble(equations, study.table, study.sampling, 0), values


def fitted(data, **given):
    return fit_model(data, Options.checked(ROLES | given))
