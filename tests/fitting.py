"""The steps of an analysis, for tests that look inside it."""

import torch

from chirho_mediation.analysis import fit_model
from chirho_mediation.model.build import build_model
from chirho_mediation.spec.equations import plan_equations
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import assign_roles, named_columns
from chirho_mediation.tables.read import read_table
from tests.studies import ROLES


def built(data, on="cpu", **given):
    """Return the model, its blocks, and the columns as tensors."""
    options = Options.checked(ROLES | given)
    table = read_table(data, named_columns(options))
    equations = plan_equations(options, assign_roles(options, table.resolve), table)
    model, blocks = build_model(equations, "x", table, torch.device(on))
    return model, blocks, {name: torch.tensor(column.values) for name, column in table.columns.items()}


def fitted(data, **given):
    return fit_model(data, Options.checked(ROLES | given))
