"""What a saved fit holds.

The field names of `Saved`, and of the dataclasses inside it, are the file format. Changing one needs a
default for older files or a new format version with a migration; the fixtures in tests/ hold us to that.
"""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from chirho_mediation.errors import StorageError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.mechanism import Form, Mechanism
from chirho_mediation.model.prior import Prior
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.results.archive import is_archive, pack, unpack
from chirho_mediation.results.files import FIT_FILE, write_atomically, write_folder
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.worlds.answer import Answer


@with_config(ConfigDict(arbitrary_types_allowed=True))
@dataclass(frozen=True, eq=False)
class Saved:
    versions: dict[str, str]
    data_sha256: str
    options: Options
    roles: Roles
    table: Table
    rows_read: int
    gaps: dict[str, int]
    equations: tuple[tuple[Form, Prior], ...]
    draws: dict[str, np.ndarray]
    effective: float
    checks: tuple[dict[str, object], ...]
    device: str
    notes: tuple[Note, ...]
    answer: Answer  # kept, so that a later release prints the same numbers


def packed(fit: Fit, answer: Answer) -> bytes:
    saved = Saved(
        versions=dict(fit.versions),
        data_sha256=fit.table.digest(),
        options=fit.options,
        roles=fit.roles,
        table=fit.table,
        rows_read=fit.rows_read,
        gaps=dict(fit.gaps),
        equations=tuple((mechanism.form, mechanism.prior) for mechanism in fit.model.mechanisms),
        draws={site: draws.cpu().numpy() for site, draws in fit.posterior.draws.items()},
        effective=fit.posterior.effective,
        checks=fit.posterior.checks,
        device=fit.posterior.fitted_on,
        notes=fit.notes,
        answer=answer,
    )
    return pack(saved)


def save_fit(fit: Fit, answer: Answer, path: Path) -> None:
    if path.is_dir():
        write_folder(path, {FIT_FILE: packed(fit, answer)})
    elif os.path.lexists(path) and not is_archive(path):
        raise StorageError(
            f"{path} exists, and is not a fit that we saved, so it is not overwritten; choose another name"
        )
    else:
        write_atomically({path: packed(fit, answer)})


def load_fit(path: Path) -> tuple[Fit, Answer]:
    path = path / FIT_FILE if path.is_dir() else path
    try:
        saved = _schema().validate_python(unpack(path))
    except ValidationError as error:
        raise StorageError(
            f"{path} is not a saved fit that this release can read: {error.errors()[0]['msg']}"
        ) from None
    model = StructuralModel(
        saved.roles.treatment, [Mechanism(form, prior) for form, prior in saved.equations]
    )
    draws = {site: torch.from_numpy(values) for site, values in saved.draws.items()}
    posterior = Posterior(draws, saved.effective, saved.checks, saved.device)
    fit = Fit(
        saved.options,
        saved.roles,
        saved.table,
        saved.rows_read,
        saved.gaps,
        model,
        posterior,
        saved.notes,
        saved.versions,
    )
    return fit, saved.answer


@cache
def _schema() -> TypeAdapter[Saved]:
    return TypeAdapter(Saved)
