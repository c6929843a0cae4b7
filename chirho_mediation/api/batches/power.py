"""Power, by simulating studies and analysing each."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Unpack

import pandas as pd
import torch

from chirho_mediation.api.batches.simulation import Simulate, from_fit, from_program
from chirho_mediation.api.batches.tally import Row, Tally, can_stack
from chirho_mediation.api.keywords import PowerKeywords
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.api.result import Result
from chirho_mediation.api.signatures import takes
from chirho_mediation.defaults.equations.plan import plan_equations
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.answer import require
from chirho_mediation.estimators.support import refuse_conflicts
from chirho_mediation.inference.devices import choose_device, tensor_work
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.model.user.program import Program, seeded
from chirho_mediation.progress import progress_bar
from chirho_mediation.study.contrast import choose_contrasts
from chirho_mediation.study.features import features_of
from chirho_mediation.study.moderator import listed_values, moderator_values
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import PowerOptions
from chirho_mediation.tables.column import Table

ROWS_SIMULATED_AT_ONCE = 2**20  # which bounds the memory. A GPU takes as many more as its own allows
EXAMPLE_ROWS = 10_000  # of a model's table from which the doses and a moderator's values are taken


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
    with isolated(), seeded(planned.seed):
        if isinstance(model, Result):
            simulate = from_fit(model._fit)
            example = model._fit.table
        else:
            simulate = from_program(Program(model), planned)
            (example,) = simulate(1, EXAMPLE_ROWS, torch.device("cpu")).tables([0])
    analyses = {"power": _with_fixed_values(planned, example)}
    outcome = planned.equations.get(planned.outcome)
    if planned.interaction is None and planned.estimator == "model" and not (outcome and outcome.formula):
        analyses["power_without_interaction"] = analyses["power"].changed(interaction=False)

    rows: dict[str, list[Row]] = {column: [] for column in analyses}
    with isolated(), progress_bar("Studies", asked.studies * len(asked.rows) * len(analyses)) as bar:
        work = len(analyses) * asked.studies * _work_of_one(simulate, asked.rows, analyses["power"])
        device = choose_device(planned.device, work)
        torch.empty(0, device=device)  # a GPU has no generator to seed until it has started
        with seeded(planned.seed):
            for size in asked.rows:
                tallies = {column: Tally(analysis, asked.studies) for column, analysis in analyses.items()}
                at_once = max(ROWS_SIMULATED_AT_ONCE // size, stack_size(device, size * len(example.columns)))
                for block in slices(asked.studies, at_once):
                    studies = simulate(block.stop - block.start, size, device)
                    for tally in tallies.values():
                        for finished in tally.add(studies, block.start):
                            bar.update(finished)
                for column, tally in tallies.items():
                    rows[column] += tally.rows(size)
    table = pd.DataFrame(rows.pop("power"))
    for column, other in rows.items():
        powers = pd.DataFrame(other)[["rows", "effect", "power"]]
        table = table.merge(powers.rename(columns={"power": column}), how="left")
    return table


def _work_of_one(simulate: Simulate, sizes: Sequence[int], options: Options) -> int:
    """Return the tensor work of one study of each size, in a stack. Studies that are fitted singly have none."""
    if options.device != "auto" or not can_stack(options):
        return 0
    with suppress(MediationError), seeded(options.seed):
        (table,) = simulate(1, max(sizes), torch.device("cpu")).tables([0])
        plans = plan_equations(before_equations(table, options))
        return sum(tensor_work(plans, size, options.draws) for size in sizes)
    return 0


def _with_fixed_values(options: Options, table: Table) -> Options:
    """Fix the doses and a moderator's values. Otherwise each study would choose its own, and report other effects."""
    has_percentiles = options.moderator and not listed_values(options)
    if options.treated == "all" and table[options.treatment].kind == "number":
        treatment = table[options.treatment]
        doses = tuple(treatment.label(arms.treated) for arms in choose_contrasts(treatment, options))
        options = options.changed(treated=doses)
    if not (has_percentiles and options.moderator and table.resolve(options.moderator) in table.columns):
        return options
    values = moderator_values(table[options.moderator], options)
    others = options.at[0] if options.at else {}
    return options.changed(at=[others | {options.moderator: value} for value in values])
