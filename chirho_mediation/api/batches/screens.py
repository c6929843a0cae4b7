"""Series in which one role takes many columns in turn.

Their shared columns are read once, and the candidates a block at a time. Mediators are all tested first. Those that are
to have effects are then fitted in stacks. A discovery first gets the search for terms that `mediate` would make.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirho_mediation.api.batches import outcomes
from chirho_mediation.api.batches.candidates import Candidates, observed_range, template_for
from chirho_mediation.api.batches.combinations import Series
from chirho_mediation.api.batches.path_tests import PathTests
from chirho_mediation.api.batches.screening import q_values
from chirho_mediation.api.batches.tasks import Alone, Task, of_group, read
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.inference.devices import choose_device
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.progress import progress_bar
from chirho_mediation.study.rows import reading_of
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.wide import Read, number_columns

# By default every candidate gets effects if there are at most ALL_UP_TO, and otherwise only the STRONGEST do.
ALL_UP_TO = 5_000
STRONGEST = 1_000
DISCOVERY_Q_VALUE = 0.1  # under this, a candidate gets the full search for terms
VALUES_PER_TASK = 2**22  # candidates times rows
EXAMPLE_CANDIDATES = 64  # the first ones, among which one is sought to fit the template to


@dataclass(frozen=True, eq=False)
class Tests:
    """The path tests of all of a screen's plain candidates, which are those that hold nothing but numbers."""

    table: pd.DataFrame
    tested_only: Sequence[str]  # the candidates that get no effects


def screen_tasks(
    number: int, series: Series, finished: Collection[str], posteriors: int | str | None, device_here: str
) -> Iterator[Task | Tests | pd.DataFrame]:
    """The tests run in this process, on `device_here`. A task chooses its device where it runs."""
    options = series.options
    names = np.array(series.members, dtype=object)
    try:
        table = read(series.data, options, series.by, but=series.placeholder)
        table = table if series.by is None else of_group(table, series.by, series.group)
    except MediationError as error:
        yield outcomes.refused(number, series.members, str(error))
        return
    screen = Candidates(
        number, replace(series, data=table, members=(), numbers=series.numbers[:0]), len(names)
    )
    needs_fit = ~pd.Index(names).isin(finished)
    with number_columns(series.data, series.members, table, reading_of(options)) as read_block:

        def read_candidates(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return values, [candidates, rows], and mark the plain candidates that have no other role."""
            values, is_plain = read_block(places)
            return values, is_plain & ~pd.Index(names[places]).isin([*table.columns, *table.aliases])

        values, is_plain = read_candidates(np.arange(min(len(names), EXAMPLE_CANDIDATES)))
        examples = values[is_plain]
        is_discovery = np.zeros(len(names), dtype=bool)
        if series.is_tested and series.varies == "mediators":
            try:
                template = template_for(screen, examples)
            except MediationError:
                template = None
            if template:
                device = choose_device(device_here, len(names) * len(table))
                tests, p, q = _test_all(number, template, table, read_candidates, names, device)
                gets_effects = _chosen_for_effects(p, q, posteriors)
                yield Tests(tests, names[~gets_effects & needs_fit].tolist())
                needs_fit = needs_fit & gets_effects
                if options.flexible:
                    is_discovery = q < DISCOVERY_Q_VALUE
                screen = replace(screen, standard=template if screen.is_affine else None)

        to_fit = np.flatnonzero(needs_fit)
        work = len(to_fit) * screen.work_of_one(examples)
        screen = replace(screen, work=work, discoveries=frozenset(names[is_discovery]))
        device = choose_device(device_here, work)
        per_task = max(VALUES_PER_TASK // len(table), stack_size(device, 16 * len(table)))
        for part in slices(len(to_fit), per_task):
            places = to_fit[part]
            values, is_plain = read_candidates(places)
            can_stack = is_plain.copy()
            discovered = is_discovery[places]
            can_stack[discovered] &= _need_only_a_search(screen, values[discovered])
            block = replace(screen, names=names[places].tolist(), values=values)
            yield from (block.alone(place) for place in np.flatnonzero(is_plain & ~can_stack).tolist())
            if can_stack.all():
                yield block
            elif can_stack.any():
                yield replace(block, names=names[places][can_stack].tolist(), values=values[can_stack])
            yield from (Alone.of(number, series, name) for name in names[places][~is_plain])


def _need_only_a_search(screen: Candidates, values: np.ndarray) -> np.ndarray:
    """Mark the discoveries, [candidates, rows], to which a fit of their own would add nothing but the search for terms.

    It would fill gaps with more care, and check what a user's formulas and the model's own intervals take for granted.
    """
    options = screen.shared.options
    is_checked = options.equations or options.interaction is False or options.intervals == "model"
    if is_checked or any(column.gaps.any() for column in screen.table.columns.values()):
        return np.zeros(len(values), dtype=bool)
    return ~np.isnan(values).any(1)


def _chosen_for_effects(p: np.ndarray, q: np.ndarray, posteriors: int | str | None) -> np.ndarray:
    """Mark the candidates that get effects: the strongest, those without a test, and by default all discoveries."""
    if posteriors is None:
        count = len(p) if len(p) <= ALL_UP_TO else STRONGEST
    else:
        count = len(p) if posteriors == "all" else int(posteriors)
    ranks = p.argsort(kind="stable").argsort()
    marks = np.isnan(p) | (ranks < count)
    if posteriors is None:
        marks |= q < DISCOVERY_Q_VALUE
    return marks


def _test_all(
    number: int, template: Template, table: Table, read_block: Read, names: np.ndarray, device: torch.device
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the tests, and each candidate's smallest p-value and q-value, which are NaN where it has no test."""
    fit = template.fit
    rows = np.isin(table.places, fit.table.places)
    block_p_values: list[Tensor] = []
    block_is_tested = []
    with isolated(), progress_bar("Testing", len(names)) as bar:
        tests = PathTests(fit, template.query, fit.table, fit.sampling)
        for block in slices(len(names), stack_size(device, 8 * len(table))):
            values, is_plain = read_block(np.arange(block.start, block.stop))
            x = torch.as_tensor(values if rows.all() else values[:, rows], device=device)
            low, high = observed_range(x)
            is_testable = ((low < high) & ~x.isinf().any(-1)).cpu().numpy()
            block_is_tested.append(is_plain & is_testable & bool(tests.keys))
            block_p_values.append(tests(x).cpu())
            bar.update(len(x))
    is_tested = np.concatenate(block_is_tested)
    p_values = torch.cat(block_p_values).numpy()[is_tested]  # [tested candidates, tests, 2]
    p = np.full(len(names), np.nan)
    q = np.full(len(names), np.nan)
    if is_tested.any():
        p[is_tested] = p_values.max(-1).min(-1)
        q[is_tested] = q_values(*p_values.reshape(-1, 2).T).reshape(len(p_values), -1).min(-1)
    return outcomes.tested(number, names[is_tested].tolist(), tests.keys, p_values), p, q
