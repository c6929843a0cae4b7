"""`batch`: many analyses, one table."""

import json
from collections.abc import Collection, Iterator
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from chirho_mediation.api.batches.combinations import (
    MIN_STACK,
    BatchPlan,
    Series,
    fingerprints,
    plan_analyses,
)
from chirho_mediation.api.batches.groups import Groups
from chirho_mediation.api.batches.outcomes import TEST_COLUMNS, refused
from chirho_mediation.api.batches.running import run_here, run_on_cluster
from chirho_mediation.api.batches.screening import q_values
from chirho_mediation.api.batches.screens import Tests, screen_tasks
from chirho_mediation.api.batches.tasks import Alone, of_group, read
from chirho_mediation.api.keywords import BatchKeywords
from chirho_mediation.api.signatures import takes
from chirho_mediation.effects.effect import FIGURES
from chirho_mediation.errors import MediationError, OptionError
from chirho_mediation.estimators.stacks.templates import could_stack
from chirho_mediation.inference.allocator import keeping_freed_memory
from chirho_mediation.inference.devices import check_device, check_device_name
from chirho_mediation.model.chunks import slices
from chirho_mediation.progress import progress_bar
from chirho_mediation.report.files import check_folder, spreadsheet_csv, write_atomically, write_folder
from chirho_mediation.study.features import features_of
from chirho_mediation.study.options.assign_roles import named_columns
from chirho_mediation.study.options.other_options import BatchOptions
from chirho_mediation.study.options.patterns import with_matches
from chirho_mediation.study.rows import read_columns
from chirho_mediation.tables.read import Source
from chirho_mediation.user_paths import user_path

TABLE_FILE = "batch.csv"
FINISHED_FOLDER = "finished"  # holds each task's results, so that an interrupted batch can resume
GROUPS_PER_TASK = 512


@takes("Batch")
def batch(data: Source | None = None, **given: Unpack[BatchKeywords]) -> pd.DataFrame:
    """Run `mediate` for every combination of some options.

    In `vary`, columns may be patterns such as `gene_*`. The options after `scheduler` are those of `mediate`.

    Parameters
    ----------
    data
        A path or a DataFrame, unless `vary` lists files under "data".

    Returns
    -------
    DataFrame
        A row for each analysis and effect. An analysis that is refused has one row, with its `error`.
    """
    options: dict[str, Any] = dict(given)
    asked = BatchOptions.checked(
        {name: options.pop(name) for name in BatchOptions.model_fields if name in options}
    )
    device = str(options.get("device", "auto"))
    if asked.scheduler:  # only its workers know their GPUs
        check_device_name(device)
    else:
        check_device(device)
    plan = plan_analyses(data, asked, options)
    folder = asked.out and user_path(asked.out)
    if asked.posteriors not in (None, "all") and not any(map(_is_screen_of_mediators, plan.series)):
        raise OptionError(
            "posteriors needs a screen: many single mediators, with options that can be stacked"
        )
    results: list[pd.DataFrame] = []  # each holds analyses of one series
    keys: list[str] = []
    if folder:
        check_folder(folder, [TABLE_FILE])
        keys = fingerprints(plan.series)
        results = _load_finished(folder, keys, plan)
    finished: dict[int, set[str]] = {}
    for table in results:
        finished.setdefault(_series_of(table), set()).update(table["member"])
    work = chain(*(_work(n, series, finished.get(n, set()), asked) for n, series in enumerate(plan.series)))
    remaining = len(plan.shown) - len(plan.errors) - sum(map(len, finished.values()))
    screens: list[Tests] = []
    on_cluster = remaining and (asked.workers or asked.scheduler)
    with keeping_freed_memory(), progress_bar("Analyses", remaining) as bar:
        for done in run_on_cluster(work, asked.workers, asked.scheduler) if on_cluster else run_here(work):
            if isinstance(done, Tests):
                screens.append(done)
                bar.total -= len(done.tested_only)
            elif len(done):
                results.append(done)
                if folder and "error" not in done:
                    _save_finished(folder, keys[_series_of(done)], done)
                bar.update(done["member"].nunique())
    table = _tidy(plan, results, screens)
    if folder:
        write_folder(folder, {TABLE_FILE: spreadsheet_csv(table)})
    return table


def _is_screen_of_mediators(series: Series) -> bool:
    return series.varies == "mediators" and _is_stacked(series)


def _is_stacked(series: Series) -> bool:
    """Outcomes cannot share a template whose weights or baseline hazard come from the outcome itself."""
    options = series.options
    if series.varies == "outcome" and (options.prevalence is not None or options.has_follow_up):
        return False
    return len(series.members) >= MIN_STACK and could_stack(features_of(options), len(options.mediators))


def _work(number: int, series: Series, finished: Collection[str], asked: BatchOptions) -> Iterator[Any]:
    """Yield the tasks of a series. The split never depends on the number of workers, so neither do the results."""
    members = [name for name in series.members if name not in finished]
    options = series.options
    if _is_stacked(series):
        if series.varies != "group":
            device_here = "cpu" if asked.workers or asked.scheduler else options.device
            yield from screen_tasks(number, series, finished, asked.posteriors, device_here)
            return
        if series.by and members and not options.is_weighted:
            try:
                whole = read(series.data, options, series.by)
                options = with_matches(whole, options)
                by = whole.resolve(series.by)
            except MediationError as error:
                yield refused(number, members, str(error))
                return
            for block in slices(len(members), GROUPS_PER_TASK):
                tables = {
                    name: read_columns(of_group(whole, by, name), named_columns(options), options)
                    for name in members[block]
                }
                yield Groups(number, tables, options, series.is_tested, len(series.members))
            return
    yield from (Alone.of(number, series, member) for member in members)


def _series_of(table: pd.DataFrame) -> int:
    return table["series"].iloc[0]


def _save_finished(folder: Path, key: str, table: pd.DataFrame) -> None:
    content = json.dumps({"series": key, "table": table.drop(columns="series").to_dict("list")}).encode()
    write_atomically({folder / FINISHED_FOLDER / f"{sha256(content).hexdigest()}.json": content})


def _load_finished(folder: Path, keys: list[str], plan: BatchPlan) -> list[pd.DataFrame]:
    """Each file is named by its own hash, so one that is damaged or not ours is passed over."""
    by_key: dict[str, list[pd.DataFrame]] = {}
    for path in sorted((folder / FINISHED_FOLDER).glob("*.json")):
        content = path.read_bytes()
        if sha256(content).hexdigest() != path.stem:
            continue
        saved = json.loads(content)
        if "series" in saved:
            by_key.setdefault(saved["series"], []).append(pd.DataFrame(saved["table"]))
    tables = []
    for number, key in enumerate(keys):
        if key not in by_key:
            continue
        table = pd.concat(by_key[key]).drop_duplicates(["member", "effect"]).assign(series=number)
        table = table[table["member"].isin(plan.series[number].members)]
        if len(table):
            tables.append(table)
    return tables


def _tidy(plan: BatchPlan, results: list[pd.DataFrame], screens: list[Tests]) -> pd.DataFrame:
    """Join all results into one table, in the order of the analyses, with q-values over all their tests."""
    indexes = [pd.Index(series.members) for series in plan.series]

    def numbered(table: pd.DataFrame) -> pd.DataFrame:
        number = _series_of(table)
        analysis = plan.series[number].numbers[indexes[number].get_indexer(table["member"])]
        return table.drop(columns=["series", "member"]).assign(analysis=analysis)

    without_effects = (
        screen.table[screen.table["member"].isin(screen.tested_only)].assign(notes="tested_only")
        for screen in screens
    )
    parts = [numbered(table) for table in (*results, *without_effects) if len(table)]
    if plan.errors:
        parts.append(pd.DataFrame({"analysis": list(plan.errors), "error": list(plan.errors.values())}))
    columns = ["effect", *FIGURES, "meaningful", "rows", "notes", "error"]
    table = pd.concat(parts).reindex(columns=["analysis", *columns, *TEST_COLUMNS])
    table = table.sort_values("analysis", kind="stable")
    table = table.astype({**dict.fromkeys(FIGURES, float), "rows": "Int64", "meaningful": "boolean"})
    errors = table["error"].astype(object).where(table["error"].notna(), None).tolist()
    table = table.reset_index(drop=True).assign(error=errors)

    # A screen's test takes the place of any that the analysis made on its own.
    screened = [numbered(screen.table) for screen in screens if len(screen.table)]
    if screened:
        keys = table[["analysis", "effect"]].astype({"effect": object})
        from_screens = keys.merge(pd.concat(screened), how="left")[TEST_COLUMNS]
        table[TEST_COLUMNS] = from_screens.where(from_screens["test"].notna(), table[TEST_COLUMNS], axis=0)
    tests = table.dropna(subset="test").drop_duplicates(["analysis", "test"])
    if len(tests):
        first = tests["first"].to_numpy()
        second = tests["second"].to_numpy()
        rates = tests[["analysis", "test"]].assign(
            p_value=np.maximum(first, second), q_value=q_values(first, second)
        )
        table = table.merge(rates, how="left")
        columns += ["p_value", "q_value"]
    shown = plan.shown.take(table["analysis"]).reset_index(drop=True)
    return pd.concat([table["analysis"], shown, table[columns]], axis=1)
