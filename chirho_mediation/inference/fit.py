"""All that a question needs: the model, its posterior, and the rows to average over."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from platform import python_version

import torch

from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.version import __version__


@cache
def _installed() -> dict[str, str]:
    libraries = ("torch", "pyro-ppl", "chirho", "pytorch-lightning", "numpy", "scipy", "pandas")
    return {
        "chirho-mediation": __version__,
        "python": python_version(),
        **{name: version(name) for name in libraries},
    }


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
    versions: Mapping[str, str] = field(default_factory=lambda: dict(_installed()))

    @property
    def device(self) -> torch.device:
        return next(iter(self.posterior.draws.values())).device
