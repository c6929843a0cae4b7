"""Power, by simulating studies and analysing each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch

from chirho_mediation.analysis import analyse
from chirho_mediation.batches.stacked import Predictors, could_stack, fit_stacked, is_gaussian, stays_straight
from chirho_mediation.errors import MediationError, OptionError, suggestion
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.model.user.program import Program, seeded
from chirho_mediation.progress import progress_bar
from chirho_mediation.results.result import Result
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.other_options import PowerOptions
from chirho_mediation.spec.roles import named_columns
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.worlds.summary import Effect

Simulate = Callable[[int], Table]


def power(model: Any, **options: Any) -> pd.DataFrame:
    """Estimate the chance that each effect's interval leaves out 0 (or 1, for a ratio), at several sample sizes.

    Parameters
    ----------
    model
        A `Result`, whose posterior mean is taken as the truth and whose rows of treatment and covariates are
        resampled; or a Pyro model with known parameters, as for `decompose`.
    **options
        `rows` lists the sample sizes, and `studies` (200) is how many to simulate at each. The rest are options of
        `mediate` for the analysis. A `Result` supplies its own.

    Returns
    -------
    DataFrame
        For each size and effect: `power`, its standard error, and how many studies were `refused`. Those
        count as misses.
    """
    asked = PowerOptions.checked(
        {name: options.pop(name) for name in PowerOptions.model_fields if name in options}
    )
    own = (
        model._fit.options.model_dump() | model._answer.question.model_dump()
        if isinstance(model, Result)
        else {}
    )
    planned = Options.checked(own | options)
    if (
        planned.cluster
        or planned.is_weighted
        or planned.auxiliary
        or planned.latent
        or planned.imputation
        or any(e.event or e.entry for e in planned.equations.values())
    ):
        raise OptionError(
            "power simulates independent, complete rows: no clusters, strata, weights, prevalence, "
            "imputation, auxiliary or censoring"
        )
    rows = []
    with isolated():
        simulate = (
            _from_fit(model._fit) if isinstance(model, Result) else _from_program(Program(model), planned)
        )
    with isolated(), seeded(planned.seed), progress_bar("Studies", asked.studies * len(asked.rows)) as bar:
        for size in asked.rows:
            hits: dict[str, int] = {}
            refusals = []
            for found in _analysed(simulate, size, asked.studies, planned):
                refusals += [found] if isinstance(found, MediationError) else []
                for effect in (
                    () if isinstance(found, MediationError) else (e for e in found if e.mean is not None)
                ):
                    clear = not effect.caveat and not (effect.lower or 0) <= effect.is_ratio <= (
                        effect.upper or 0
                    )
                    hits[str(effect.key)] = hits.get(str(effect.key), 0) + clear
                bar.update()
            if not hits:
                raise refusals[0]
            for key, share in ((key, count / asked.studies) for key, count in hits.items()):
                rows.append((size, key, share, np.sqrt(share * (1 - share) / asked.studies), len(refusals)))
    return pd.DataFrame(rows, columns=["rows", "effect", "power", "se", "refused"])


def _analysed(
    simulate: Simulate, size: int, studies: int, options: Options
) -> Iterator[list[Effect] | MediationError]:
    device = choose_device(options.device, size * studies)
    for some in slices(
        studies, stack_size(device, max(size, 4 * options.draws) * (len(options.covariates) + 8))
    ):
        tables = [simulate(size) for _ in range(some.stop - some.start)]
        for table, effects in zip(tables, _stacked(tables, options, device), strict=True):
            try:
                yield effects or list(analyse(table, options)[1].effects.values())
            except MediationError as error:
                yield error


def _stacked(tables: list[Table], options: Options, device: torch.device) -> list[list[Effect] | None]:
    names, none = (options.mediators[0], options.outcome), [None] * len(tables)
    if not could_stack(options) or not all(is_gaussian(table[name]) for table in tables for name in names):
        return list(none)
    try:
        predictors = [own for table in tables if (own := Predictors.of(table, options))]
        if len(predictors) < len(tables) or len({own.covariates.shape for own in predictors}) > 1:
            return list(none)
        mediators, outcomes = (np.stack([table[name].values for table in tables]) for name in names)
        return [
            one.effects if one and stays_straight(table, options, len(tables)) else None
            for table, one in zip(
                tables, fit_stacked(predictors, mediators, outcomes, options, device), strict=True
            )
        ]
    except MediationError:
        return list(none)


def _from_fit(fit: Fit) -> Simulate:
    if not fit.model.regressions or fit.roles.cluster:
        raise OptionError(
            "power cannot start from a fit with cluster effects or of your own module; pass an assumed model"
        )
    people = fit.values((fit.roles.treatment, *fit.roles.covariates), np.arange(len(fit.table)))

    def simulate(size: int) -> Table:
        rows = torch.randint(len(fit.table), (size,))
        values = pyro.condition(fit.model, data=fit.posterior_mean)(
            {name: x[rows] for name, x in people.items()}
        )
        columns = {
            name: replace(fit.table[name], values=x.cpu().numpy().copy()).take(np.arange(size))
            for name, x in values.items()
        }
        return Table(columns, np.arange(1, size + 1), aliases=fit.table.aliases)

    return simulate


def _from_program(program: Program, options: Options) -> Simulate:
    names = named_columns(options)
    for name in (name for name in names if name not in program.sites):
        raise OptionError(f"the model has no site {name!r}; {suggestion(name, program.sites, 'sites')}")
    if program.priors:
        raise OptionError("power needs a model with known parameters, not PyroSample priors")

    def simulate(size: int) -> Table:
        columns = {
            name: Column(name, "number", x.numpy()) for name, x in program.simulate(names, size).items()
        }
        return Table(columns, np.arange(1, size + 1))

    return simulate
