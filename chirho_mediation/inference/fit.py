"""All that a question needs: the model, its posterior, and the rows to average over."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table


@dataclass(frozen=True, eq=False)
class Fit:
    options: Options
    roles: Roles
    table: Table  # the rows used
    rows_read: int
    gaps: Mapping[str, int]  # by column, among the rows read
    model: StructuralModel
    posterior: Posterior
    notes: tuple[Note, ...]

    @property
    def device(self) -> torch.device:
        return next(iter(self.posterior.draws.values())).device
