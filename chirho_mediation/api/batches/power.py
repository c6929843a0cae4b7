"""Power, by simulating studies and analysing each."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyro
import torch

from chirho_mediation.api.answering import analyse
from chirho_mediation.api.batches.combinations import MIN_STACK
from chirho_mediation.api.batches.groups import fit_tables, shape_of
from chirho_mediation.api.batches.outcomes import stacked_figures
from chirho_mediation.api.keywords import PowerKeywords
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.api.result import Result
from chirho_mediation.api.signatures import takes
from chirho_mediation.errors import MediationError, OptionError, suggestion
from chirho_mediation.estimators.answer import require
from chirho_mediation.estimators.stacks.effects import Figures
from chirho_mediation.estimators.stacks.templates import could_stack
from chirho_mediation.estimators.support import refuse_conflicts
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.model.chunks import slices
from chirho_mediation.model.user.program import Program, seeded
from chirho_mediation.progress import progress_bar
from chirho_mediation.study.contrast import choose_contrasts
from chirho_mediation.study.features import features_of
from chirho_mediation.study.moderator import listed_values, moderator_values
from chirho_mediation.study.options.assign_roles import named_columns
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import PowerOptions
from chirho_mediation.tables.column import Column, Table

Simulate = Callable[[int], Table]
MAX_ROWS_SIMULATED_AT_ONCE = 2**20  # at once, which bounds the memory


@takes("Power")
def power(model: Any, **given: Unpack[PowerKeywords]) -> pd.DataFrame:
    """Estimate the chance that each effect's interval leaves out 0 (or 1, for a ratio), at several sample sizes.

    The options after `studies` are those of `mediate`, for the analysis. A `Result` supplies its own.

    Parameters
    ----------
    model
        A `Result`, whose posterior mean is taken as the truth and whose rows of treatment and covariates are
        resampled; or a Pyro model with known parameters, as for `decompose`.

    Returns
    -------
    DataFrame
        For each size and effect: `power`, its standard error, and how many studies were `refused`. Those
        count as misses. If the outcome's equation is the default, `power_without_interaction` is the power of the
        same studies under `interaction=False`.
    """
    options: dict[str, Any] = dict(given)
    asked = PowerOptions.checked(
        {name: options.pop(name) for name in PowerOptions.model_fields if name in options}
    )
    earlier: dict[str, Any] = {}
    if isinstance(model, Result):
        require(model._fit.analysis, "power()")
        earlier = dict(model._options)
    planned = Options.checked(earlier | options)
    refuse_conflicts(features_of(planned) | {"power()"})
    with isolated():
        simulate = (
            _from_fit(model._fit) if isinstance(model, Result) else _from_program(Program(model), planned)
        )
    analyses = {"power": _with_fixed_values(planned, model, simulate)}
    outcome = planned.equations.get(planned.outcome)
    if planned.interaction is None and planned.estimator == "model" and not (outcome and outcome.formula):
        analyses["power_without_interaction"] = analyses["power"].changed(interaction=False)
    tables = {}
    with isolated(), progress_bar("Studies", asked.studies * len(asked.rows) * len(analyses)) as bar:
        for column, analysis in analyses.items():
            with seeded(planned.seed):  # so both analyse the same studies
                rows = [
                    row
                    for size in asked.rows
                    for row in _power_rows(simulate, size, asked.studies, analysis, bar.update)
                ]
            tables[column] = pd.DataFrame(rows, columns=["rows", "effect", "power", "se", "refused"])
    table = tables.pop("power")
    for column, other in tables.items():
        table = table.merge(other[["rows", "effect", "power"]].rename(columns={"power": column}), how="left")
    return table


def _with_fixed_values(options: Options, model: Any, simulate: Simulate) -> Options:
    """Fix the doses and a moderator's values. Otherwise each study would choose its own, and report other effects."""
    has_percentiles = options.moderator and not listed_values(options)
    if not (has_percentiles or options.treated == "all"):
        return options
    with isolated(), seeded(options.seed):
        table = model._fit.table if isinstance(model, Result) else simulate(10_000)
    if options.treated == "all" and table[options.treatment].kind == "number":
        treatment = table[options.treatment]
        doses = tuple(treatment.label(arms.treated) for arms in choose_contrasts(treatment, options))
        options = options.changed(treated=doses)
    if not (has_percentiles and options.moderator and table.resolve(options.moderator) in table.columns):
        return options
    values = moderator_values(table[options.moderator], options)
    others = options.at[0] if options.at else {}
    return options.changed(at=[others | {options.moderator: value} for value in values])


def _power_rows(
    simulate: Simulate, size: int, studies: int, options: Options, advance: Callable[[int], object]
) -> Iterator[tuple[int, str, float, float, int]]:
    """Yield for each effect the sample size, its key, its power, that power's standard error, and the refusals."""
    rejections: dict[str, int] = {}
    refusals = []
    for figures in _analysed(simulate, size, studies, options):
        if isinstance(figures, MediationError):
            refusals.append(figures)
            advance(1)
            continue
        mean, _, _, lower, upper, _, meaningful = np.moveaxis(figures.values, -1, 0)  # [studies, effects]
        null = np.where(figures.is_ratio, 1.0, 0.0)
        rejects = (meaningful > 0) & ((lower > null) | (upper < null))
        for key, count, has_mean in zip(figures.keys, rejects.sum(0), np.isfinite(mean).any(0), strict=True):
            if has_mean:
                rejections[str(key)] = rejections.get(str(key), 0) + count
        advance(len(mean))
    if not rejections:
        raise refusals[0]
    for name, count in rejections.items():
        share = count / studies
        yield size, name, share, np.sqrt(share * (1 - share) / studies), len(refusals)


def _analysed(
    simulate: Simulate, size: int, studies: int, options: Options
) -> Iterator[Figures | MediationError]:
    """Simulate studies, and analyse them in stacks where that is possible, and otherwise one at a time."""
    device = choose_device(options.device, size * studies)
    for block in slices(studies, MAX_ROWS_SIMULATED_AT_ONCE // size):
        tables = _simulated_studies(simulate, size, block.stop - block.start)
        alike: dict[object, list[int]] = {}
        if could_stack(features_of(options), len(options.mediators)):
            for number, table in enumerate(tables):
                alike.setdefault(shape_of(table), []).append(number)
        is_done = np.zeros(len(tables), dtype=bool)
        for numbers in alike.values():
            if len(numbers) < MIN_STACK:
                continue
            with suppress(MediationError):
                members = [tables[number] for number in numbers]
                first = before_equations(members[0], options)
                if first.roles.subpopulation:  # a stack would be fitted to the other rows too
                    continue
                for stack in fit_tables(first, members, studies, device, independent_draws=True):
                    is_done[np.array(numbers)[stack.tables]] = True
                    yield stack.figures
        for number in np.flatnonzero(~is_done).tolist():
            reseeded = options.changed(seed=options.seed + block.start + number)
            try:
                _, answer = analyse(tables[number], reseeded)
                yield stacked_figures(list(answer.effects.values()))
            except MediationError as error:
                yield error


def _simulated_studies(simulate: Simulate, size: int, count: int) -> list[Table]:
    """Simulate the rows of `count` studies at once, and cut them into a table for each."""
    whole = simulate(size * count)
    places = np.arange(1, size + 1)
    tables = []
    for number in range(count):
        rows = np.arange(size) + size * number
        columns = {name: column.take(rows) for name, column in whole.columns.items()}
        tables.append(replace(whole, columns=columns, places=places))
    return tables


def _from_fit(fit: Fit) -> Simulate:
    given = (fit.roles.treatment, *fit.roles.covariates, *fit.roles.subpopulation)
    people = fit.values(given, np.arange(len(fit.table)))

    def simulate(size: int) -> Table:
        rows = torch.randint(len(fit.table), (size,))
        at_truth = pyro.condition(fit.model, data=fit.posterior_mean)
        values = at_truth({name: x[rows] for name, x in people.items()})
        columns = {
            name: replace(fit.table[name], values=x.cpu().numpy().copy()) for name, x in values.items()
        }
        return Table(columns, np.arange(1, size + 1), aliases=fit.table.aliases)

    return simulate


def _from_program(program: Program, options: Options) -> Simulate:
    names = named_columns(options)
    for name in names:
        if name not in program.sites:
            raise OptionError(f"the model has no site {name!r}; {suggestion(name, program.sites, 'sites')}")
    if program.priors:
        raise OptionError("power needs a model with known parameters, not PyroSample priors")

    def simulate(size: int) -> Table:
        columns = {
            name: Column(name, "number", x.numpy()) for name, x in program.simulate(names, size).items()
        }
        return Table(columns, np.arange(1, size + 1))

    return simulate
