"""Putting the report together."""

from base64 import b64encode
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from chirho_mediation.errors import MediationError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.exports import coefficient_table, variance_components
from chirho_mediation.results.loadings import loadings
from chirho_mediation.results.model_check import ModelCheck, check
from chirho_mediation.results.plots.catalogue import plot, with_curve
from chirho_mediation.results.report import prose
from chirho_mediation.results.report.tables import effect_table, is_numeric, latex, readable, sample_table
from chirho_mediation.results.wording import assumptions, notation_sentence, percent, scale_sentence
from chirho_mediation.sensitivity.e_values import e_values
from chirho_mediation.sensitivity.robustness import robustness
from chirho_mediation.storage.files import check_folder, spreadsheet_csv, write_folder
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.keys import rho_tag

PAGE = "report.html"
_Part = TypeVar("_Part")


def write_report(fit: Fit, answer: Answer, folder: Path, refit: bool) -> Path:
    check_folder(folder, [PAGE, "config.yaml"], fit.digest())
    absent: dict[str, str] = {}

    def attempt(name: str, make: Callable[[], _Part]) -> _Part | None:
        """A part that does not apply to this fit is left out, with the reason."""
        try:
            return make()
        except MediationError as error:
            absent[name] = str(error)
            return None

    if refit:
        answer = attempt("The curve along rho", partial(with_curve, fit, answer)) or answer
    checked, effects = check(fit) if fit.has_equations else ModelCheck(()), list(answer.effects.values())
    varied = [effect for effect in effects if effect.key.is_sensitivity]
    e_table = attempt(
        "E-values", lambda: e_values(fit, answer.question).filter(regex="^(?!approximate)").reset_index()
    )
    variants = attempt("The robustness table", partial(robustness, fit, answer.question)) if refit else None
    counts = checked.counts()
    tables = {
        "sample": sample_table(fit),
        "effects": effect_table([effect for effect in effects if not effect.key.is_sensitivity]),
        "coefficients": attempt(
            "The table of coefficients", partial(coefficient_table, fit, answer.question.level)
        ),
        "variance_components": variance_components(fit, answer.question.level)
        if fit.model.cluster_effects
        else None,
        "loadings": loadings(fit, answer.question.level)
        if fit.roles.items and fit.model.regressions
        else None,
        "sensitivity": effect_table(
            [
                e
                for e in varied
                if e.key.tag("rho") in (None, rho_tag("prior")) or len(answer.question.rho) < 3
            ]
        ),
        "rho_curve": effect_table([effect for effect in varied if effect.key.tag("rho")]),
        "e_values": e_table,
        "robustness": None if variants is None else _main_rows(variants, answer),
        "checks": pd.DataFrame(counts[1:], columns=counts[0]),
    }
    written = {name: table for name, table in tables.items() if table is not None and len(table)}
    kinds = [
        "diagram",
        "forest",
        "densities",
        "predictive",
        *["sensitivity"] * (len(answer.question.rho) > 2),
    ]
    kinds += (
        ["overlap"] * bool(fit.roles.covariates)
        + ["missingness"] * any(fit.gaps.values())
        + ["clusters"] * bool(fit.model.cluster_effects)
        + ["curves", "time", "kaplan_meier"] * bool(answer.question.horizon)
        + ["dose"] * (len(answer.contrasts) > 1)
    )
    figures = {
        kind: figure
        for kind in kinds
        if (figure := attempt(f"The {kind} plot", partial(plot, fit, answer, kind, {})))
    }

    files = {
        f"figures/{kind}.{suffix}": figure.rendered(suffix)
        for kind, figure in figures.items()
        for suffix in ("svg", "pdf", "png")
    }
    files |= {
        f"tables/{name}.{suffix}": write(table)
        for name, table in written.items()
        for suffix, write in (("csv", spreadsheet_csv), ("tex", latex))
    }
    methods, references = prose.methods(fit, answer, "e_values" in written)
    config = prose.config(fit, answer)
    environment = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("page.html").render(
        roles=fit.roles,
        finding=prose.finding(fit, answer),
        notes=[note.message for note in (*fit.notes, *answer.notes) if note.code != "rho_yardstick"],
        yardstick=[note.message for note in answer.notes if note.code == "rho_yardstick"],
        assumptions=assumptions(fit),
        scale=scale_sentence(answer.question, answer.readouts, bool(fit.roles.instrument))
        + f" {notation_sentence(fit, answer)}",
        level=percent(answer.question.level),
        tables={name: (readable(table), is_numeric(table)) for name, table in written.items()},
        figures={kind: b64encode(files[f"figures/{kind}.svg"]).decode() for kind in figures},
        findings=[finding.message for finding in checked.findings if finding.fails],
        absent=absent,
        has_equations=fit.has_equations,
        is_weighted=fit.options.is_weighted,
        is_imputed=bool(fit.options.imputation),
        methods=methods,
        references=references,
        config=config,
        versions=fit.versions,
        digest=fit.table.digest(),
    )
    write_folder(folder, files | {"config.yaml": config.encode(), PAGE: page.encode()}, fit.digest())
    return folder / PAGE


def _main_rows(variants: pd.DataFrame, answer: Answer) -> pd.DataFrame:
    variants = variants.drop(columns="median" if answer.question.scale == "difference" else "mean")
    minor = variants["effect"].isin(
        [key for key, effect in answer.effects.items() if effect.key.name in ("tnde", "pnie")]
    )
    return variants[~minor].astype({"rows": "Int64"}).dropna(axis=1, how="all")
