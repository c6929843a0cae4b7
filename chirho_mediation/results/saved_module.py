"""What is saved of a user's module: its structure and a fingerprint, and never its code."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import OptionError, StorageError
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.mechanism import SiteForm, SiteMechanism
from chirho_mediation.model.user.parameters import Layout, Parameters
from chirho_mediation.model.user.program import Program
from chirho_mediation.tables.column import Table


@dataclass(frozen=True, eq=False)
class SavedModule:
    forms: tuple[SiteForm, ...]
    layout: Layout
    fingerprint: (
        np.ndarray
    )  # the log-likelihood of some rows under one draw, which other code would not match


def describe_module(model: StructuralModel, draws: Mapping[str, Tensor], table: Table) -> SavedModule | None:
    if not isinstance(model.mechanisms[0], SiteMechanism):
        return None
    forms = tuple(mechanism.form for mechanism in model.mechanisms)
    return SavedModule(forms, model.mechanisms[0].shared.layout, _fingerprint(model, draws, table))


def restore_module(
    saved: SavedModule, module: object, treatment: str, draws: Mapping[str, Tensor], table: Table
) -> StructuralModel:
    differs = "model is not the module that was fitted: its sites, its parameters or its likelihood differ"
    with isolated():
        program = Program(module)
    shapes = {name: tuple(parameter.shape) for name, parameter in program.parameters.items()}
    if not (
        saved.layout.plain.items() <= shapes.items()
        and saved.layout.sampled.keys() == program.priors.keys()
        and all(form.site in program.variables for form in saved.forms)
    ):
        raise StorageError(differs)
    shared = Parameters(program, saved.layout)
    model = StructuralModel(treatment, [SiteMechanism(form, shared) for form in saved.forms])
    try:
        if np.allclose(_fingerprint(model, draws, table), saved.fingerprint):
            return model
    except OptionError:
        pass
    raise StorageError(differs)


def _fingerprint(model: StructuralModel, draws: Mapping[str, Tensor], table: Table) -> np.ndarray:
    theta, names = draws[SiteMechanism.site][:1], list(table.columns)
    rows = np.flatnonzero(
        table.observed([n for form in model.forms.values() for n in (form.column, *form.parents)])
    )
    values = {name: theta.new_tensor(table[name].values[rows[:: len(rows) // 50 + 1]]) for name in names}
    with isolated():
        return (
            torch.cat([m.observe(values).log_prob(theta, slice(None)) for m in model.mechanisms])
            .cpu()
            .numpy()
        )
