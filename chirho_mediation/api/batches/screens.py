"""Series in which one role takes many columns in turn.

Their shared columns are read once, and the candidates a block at a time. Mediators are all tested first. Those that are
to have effects are then fitted in stacks, and the discoveries on their own, as `mediate` would.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirho_mediation.api.batches import outcomes
from chirho_mediation.api.batches.candidates import Candidates, template_for
from chirho_mediation.api.batches.combinations import Series
from chirho_mediation.api.batches.path_tests import PathTests
from chirho_mediation.api.batches.screening import q_values
from chirho_mediation.api.batches.tasks import Alone, Task, of_group, read
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.progress import progress_bar
from chirho_mediation.study.rows import reading_of
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.wide import Read, number_columns

ALL_UP_TO, STRONGEST = (
    5_000,
    1_000,
)  # candidates: by default, how many all get effects, and how many of more do
DISCOVERY = 0.1  # the q-value under which a candidate is fitted on its own
TASK_NUMBERS = 2**22


@dataclass(frozen=True, eq=False)
class Tests:
    """Of all the plain candidates. Those that are `left` get no effects."""

    table: pd.DataFrame
    left: Sequence[str]


def screen_tasks(
    number: int, series: Series, finished: Collection[str], posteriors: int | str | None
) -> Iterator[Task | Tests | pd.DataFrame]:
    options, names = series.options, np.array(series.members, dtype=object)
    try:
        table = read(series.data, options, series.by, but=series.placeholder)
        table = table if series.by is None else of_group(table, series.by, series.group)
    except MediationError as error:
        yield outcomes.refused(number, series.members, str(error))
        return
    device = choose_device(options.device, len(names) * len(table))
    screen = Candidates(
        number, replace(series, data=table, members=(), numbers=series.numbers[:0]), len(names), str(device)
    )
    is_open = ~pd.Index(names).isin(finished)
    with number_columns(series.data, series.members, table, reading_of(options)) as read_block:

        def plain_block(which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, plain = read_block(which)
            return values, plain & ~pd.Index(names[which]).isin([*table.columns, *table.aliases])

        is_discovery = np.zeros(len(names), dtype=bool)
        if series.is_tested and series.varies == "mediators":
            try:
                template = template_for(screen, plain_block(np.arange(min(len(names), 64))))
            except MediationError:
                template = None
            if template:
                tests, evidence, q = _test_all(number, template, table, plain_block, names, device)
                most = (
                    len(names)
                    if posteriors == "all" or (posteriors is None and len(names) <= ALL_UP_TO)
                    else posteriors
                )
                is_wanted = np.isnan(evidence) | (
                    evidence.argsort(kind="stable").argsort() < int(STRONGEST if most is None else most)
                )
                is_wanted |= (q < DISCOVERY) & (posteriors is None)
                yield Tests(tests, names[~is_wanted & is_open].tolist())
                is_open, is_discovery = is_open & is_wanted, (q < DISCOVERY) & options.flexible
                screen = replace(screen, standard=template if screen.is_affine else None)
        wanted = np.flatnonzero(is_open)
        for some in slices(len(wanted), max(TASK_NUMBERS // len(table), stack_size(device, 16 * len(table)))):
            which = wanted[some]
            values, plain = plain_block(which)
            usual = plain & ~is_discovery[which]
            every = replace(screen, names=names[which].tolist(), values=values)
            yield from (every.alone(place) for place in np.flatnonzero(plain & ~usual).tolist())
            if usual.any():
                yield (
                    every
                    if usual.all()
                    else replace(every, names=names[which][usual].tolist(), values=values[usual])
                )
            yield from (Alone.of(number, series, name) for name in names[which][~plain])


def _test_all(
    number: int, template: Template, table: Table, read_block: Read, names: np.ndarray, device: torch.device
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the tests, and each candidate's least p-value and q-value, which are NaN where it has no test."""
    fit = template.fit
    rows, parts, marks = np.isin(table.places, fit.table.places), list[Tensor](), []
    with isolated(), progress_bar("Testing", len(names)) as bar:
        tests = PathTests(fit, template.query, fit.table, fit.sampling)
        for some in slices(len(names), stack_size(device, 8 * len(table))):
            values, plain = read_block(np.arange(some.start, some.stop))
            x = torch.as_tensor(values if rows.all() else values[:, rows], device=device)
            low, high = x.nan_to_num(torch.inf).amin(-1), x.nan_to_num(-torch.inf).amax(-1)
            marks.append(plain & ((low < high) & ~x.isinf().any(-1)).cpu().numpy() & bool(tests.keys))
            parts.append(tests(x).cpu())
            bar.update(len(x))
    is_tested = np.concatenate(marks)
    p_values, (evidence, q) = torch.cat(parts).numpy()[is_tested], np.full((2, len(names)), np.nan)
    if is_tested.any():
        evidence[is_tested] = p_values.max(-1).min(-1)
        q[is_tested] = q_values(*p_values.reshape(-1, 2).T).reshape(len(p_values), -1).min(-1)
    return outcomes.tested(number, names[is_tested].tolist(), tests.keys, p_values), evidence, q
