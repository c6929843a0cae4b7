"""The study behind a sparse fit: its mediators, and one column that holds the place of their sum."""

from dataclasses import replace

import numpy as np

from chirho_mediation.randomness import Stream
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.rows import gap_notes
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Column, Table

POOL = "the mediators"


def with_placeholder(read: Table, roles: Roles, imputations: int) -> tuple[Table, Roles]:
    """Add a column of noise, and make it the one mediator."""
    name = f"{POOL}_" if POOL in read.columns else POOL
    has_values = ~read.empty(roles.measured)
    noise = Stream.TEMPLATE.generator(0).standard_normal(has_values.sum() // imputations)
    values = np.full(len(read), np.nan)
    values[has_values] = np.resize(noise, has_values.sum())
    return read.with_column(Column(name, "number", values)), replace(roles, mediators=(name,), blocks={})


def as_pooled(study: Study, read: Table, roles: Roles) -> Study:
    """Say in the study of the placeholder which mediators it stands for. `roles` are those that name them."""
    notes = [note for note in study.notes if note.code not in ("gaps_modelled", "auxiliary_unused")]
    notes += gap_notes(study.table, roles.columns, roles)
    hidden = {*study.roles.mediators, *roles.mediators}
    # With two arms no question needs another fit, so the mediators, which may be very many, are not kept.
    has_two_arms = len(study.table[roles.treatment].distinct) == 2
    return replace(
        study,
        roles=replace(study.roles, pooled=roles.mediators, blocks=roles.blocks),
        notes=tuple(notes),
        gaps={name: count for name, count in study.gaps.items() if name not in hidden},
        source=None if has_two_arms else read,
    )


def without_mediators(study: Study) -> Study:
    mediators = set(study.roles.pooled)

    def narrowed(table: Table) -> Table:
        return replace(table, columns={name: table[name] for name in table.columns if name not in mediators})

    return study.with_tables(narrowed)
