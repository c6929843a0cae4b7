"""The printed summary."""

from collections.abc import Iterable, Sequence
from math import floor, log10
from textwrap import fill

import numpy as np

from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.design import comparison_sentence, rows_phrase
from chirho_mediation.results.exports import variance_components
from chirho_mediation.results.loadings import loadings
from chirho_mediation.results.wording import (
    assumptions,
    check_sentence,
    contrast_sentence,
    equation_details,
    notation_sentence,
    percent,
    scale_sentence,
)
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.summary import Effect

WIDTH = 100
MAX_COMPONENTS = 15


def summary(fit: Fit, answer: Answer) -> str:
    parts = [
        paragraph(contrast_sentence(fit, answer))
        + "\n"
        + paragraph(scale_sentence(answer.question, answer.readouts, bool(fit.roles.instrument))),
        effects_grid(answer.effects.values(), answer.question.level),
        paragraph(notation_sentence(fit, answer)),
        *fit_sections(fit),
        bullets("Assumed", assumptions(fit)),
        bullets("Notes", [note.message for note in (*fit.notes, *answer.notes)]),
    ]
    return "\n\n".join(part for part in parts if part)


def fit_sections(fit: Fit) -> list[str]:
    return [
        paragraph(f"Rows: {len(fit.table):,} used of {fit.rows_read:,} read{rows_phrase(fit)}", "", "  ")
        + "\n"
        + _columns(fit),
        *["Equations\n" + "\n".join(paragraph(line, "  ", "      ") for line in _equations(fit))]
        * fit.has_equations,
        *([_clusters(fit)] if fit.model.cluster_effects else []),
        *([_measurement(fit)] if fit.roles.items and fit.model.regressions else []),
        paragraph(check_sentence(fit)),
    ]


def _measurement(fit: Fit) -> str:
    lines = []
    for name, own in loadings(fit, fit.options.level).groupby("latent", sort=False):
        sizes = own[own.kind == "standardised loading"]
        items = ", ".join(
            f"{item} {size:.2f}" for item, size in zip(sizes["item"], sizes["mean"], strict=True)
        )
        reliability = own[own.kind == "reliability"]["mean"].item()
        lines.append(
            f"{name}, on the scale of {sizes['item'].iloc[0]}: reliability {reliability:.2f}; {items}"
        )
    return "Latent variables, with standardised loadings\n" + "\n".join(
        paragraph(line, "  ", "      ") for line in lines
    )


def _clusters(fit: Fit) -> str:
    table = variance_components(fit, fit.options.level).query("kind != 'covariance'")
    rows = [
        [
            cluster,
            kind,
            f"{first} with {second}" if second else first,
            f"{mean:z.3g}",
            f"{lower:z.3g} to {upper:z.3g}",
        ]
        for cluster, kind, first, second, mean, _, lower, upper in table.head(MAX_COMPONENTS).itertuples(
            index=False
        )
    ]
    more = f"\n  and {len(table) - len(rows):,} more in variance_components()" * (len(table) > len(rows))
    return f"Clusters\n{paragraph(comparison_sentence(fit), '  ', '  ')}\n{grid(rows, right=(3, 4))}{more}"


def effects_grid(effects: Iterable[Effect], level: float) -> str:
    rows = [["", "", "estimate", f"{percent(level)} interval", "definition"]]
    for effect in effects:
        figures = ["", "not meaningful"] if effect.caveat else list(estimate_and_interval(effect))
        rows.append([str(effect.key), effect.title, *figures, effect.definition])
    return grid(rows, right=(2, 3))


def estimate_and_interval(effect: Effect) -> tuple[str, str]:
    """Round to the precision that the interval's width justifies."""
    estimate = effect.estimate
    if estimate is None or effect.lower is None or effect.upper is None:
        return "" if estimate is None else f"{estimate:.3g}", ""
    width = effect.upper - effect.lower
    decimals = max(0, 2 - floor(log10(width / 2))) if width > 1e-9 * abs(estimate) else None
    style = ".4g" if decimals is None or decimals > 8 else f"z,.{decimals}f"
    return f"{estimate:{style}}", f"{effect.lower:{style}} to {effect.upper:{style}}"


def rounded(value: float, sd: float) -> str:
    """Keep the digits that reach the second of the sd."""
    decimals = 1 - floor(log10(sd)) if sd > 1e-9 * abs(value) and sd > 0 else None
    return f"{value:z.4g}" if decimals is None or decimals > 8 else f"{value:z,.{max(decimals, 0)}f}"


def estimate_with_interval(effect: Effect) -> str:
    return "not meaningful" if effect.caveat else "{} ({})".format(*estimate_and_interval(effect))


def _columns(fit: Fit) -> str:
    rows = []
    for name, column in ((name, fit.table[name]) for name in fit.gaps):
        values = column.describe_values().removeprefix("the values ").removeprefix("values from ")
        shown = values if len(values) <= 60 else f"{len(column.distinct)} values: {values[:45]}..."
        spelt = f"{name} ({column.title})" if column.title not in ("", name) else name
        imputed = np.count_nonzero(~fit.is_known([name]) & ~column.gaps)
        rows.append(
            [
                spelt,
                column.kind,
                f"{imputed:,} imputed, " * bool(imputed) + f"{fit.gaps[name]:,} missing",
                shown,
            ]
        )
    return grid(rows, right=(2,))


def _equations(fit: Fit) -> list[str]:
    return [
        f"{name} ~ {e.formula}  ({e.family_name}{f', {e.link}' * (e.link != 'identity')}{equation_details(fit, e)})"
        for name, e in fit.model.equations.items()
    ]


def grid(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  "
        + "  ".join(
            c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)
        ).rstrip()
        for row in rows
    )


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    return fill(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def bullets(title: str, items: Sequence[str]) -> str:
    return "\n".join([title, *(paragraph(item, "  - ", "    ") for item in items)]) if items else ""
