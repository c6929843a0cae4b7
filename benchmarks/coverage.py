"""Coverage, width and power of the defaults beside the plain model's: ``python -m benchmarks.coverage [FIRST LAST]``.

Each seed is a population of its own, from which one study is drawn and analysed.
"""

import argparse
import json
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import torch

import chirho_mediation as cm
from benchmarks.populations import TRAITS, Population
from benchmarks.timing import markdown

KEYS = ["te", "pnde", "tnie"]
MODELS = {"default": {}, "plain": {"flexible": False, "interaction": False}}


def analysed(seed: int) -> list[dict[str, Any]]:
    """Return a record for each model and effect. Those of a refused analysis have no figures."""
    torch.set_num_threads(1)
    population = Population(seed)
    table, options = population.study()
    truths = population.truth()
    records = []
    for model, model_options in MODELS.items():
        start = perf_counter()
        try:
            effects = cm.mediate(table, **options, **model_options).effects
            figures = effects.loc[effects["meaningful"], ["median", "sd", "lower", "upper"]].to_dict("index")
        except cm.MediationError as error:
            figures = {key: {"refusal": str(error)} for key in KEYS}
        about = {"seed": seed, **population.traits, "model": model, "seconds": perf_counter() - start}
        records += [
            about | {"effect": key, "truth": truth} | figures.get(key, {})
            for key, truth in zip(KEYS, truths.tolist(), strict=True)
        ]
    return records


def tally(records: pd.DataFrame) -> dict[str, str]:
    """An analysis that was refused counts as a miss. Width and power are those of the indirect effect."""
    covers = (records["lower"] <= records["truth"]) & (records["truth"] <= records["upper"])
    coverage = covers.groupby(records["model"]).mean()
    indirect = records[records["effect"] == "tnie"].set_index(["model", "seed"])
    widths = indirect["upper"] - indirect["lower"]
    finds_the_sign = np.where(indirect["truth"] > 0, indirect["lower"] > 0, indirect["upper"] < 0)
    power = pd.Series(finds_the_sign, indirect.index).groupby("model").mean()
    return {
        "Studies": f"{records['seed'].nunique():,}",
        "Coverage": f"{coverage['default']:.1%}",
        "Plain coverage": f"{coverage['plain']:.1%}",
        "Width over plain": f"{(widths['default'] / widths['plain']).median():.2f}",
        "Power": f"{power['default']:.0%}",
        "Plain power": f"{power['plain']:.0%}",
    }


def report(records: pd.DataFrame) -> str:
    rows = [{"Populations": "all", **tally(records)}]
    for trait, kinds in TRAITS.items():
        for kind in kinds:
            of_kind = records[records[trait] == kind]
            if len(of_kind):
                rows.append({"Populations": f"{trait}: {kind}", **tally(of_kind)})
    default = records[records["model"] == "default"]
    errors = (default["median"] - default["truth"]) / default["sd"]
    unanswered = default.loc[errors.isna(), "seed"].unique().tolist()
    return (
        f"{markdown(rows)}\n\nThe defaults' errors have a spread of {np.sqrt((errors**2).mean()):.2f} posterior sds, "
        f"and {(errors.abs() > 4).mean():.2%} are over 4. Seeds with an effect that was not given: {unanswered}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[3000, 3600], metavar="SEED")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--log", type=Path, help="a file that gets every record, as a line of JSON")
    arguments = parser.parse_args()
    records = []
    with get_context("spawn").Pool(arguments.workers) as pool:
        for of_study in pool.imap_unordered(analysed, range(*arguments.seeds)):
            records += of_study
            if arguments.log:
                with arguments.log.open("a") as log:
                    log.writelines(f"{json.dumps(record)}\n" for record in of_study)
    print(report(pd.DataFrame(records)))


if __name__ == "__main__":
    main()
