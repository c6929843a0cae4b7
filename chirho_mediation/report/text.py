"""The printed summary, and the details behind it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from textwrap import fill

import numpy as np

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import tipping_key
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.report.design import comparison_sentence, rows_phrase
from chirho_mediation.report.exports import paths_of, variance_components
from chirho_mediation.report.finding import finding
from chirho_mediation.report.loadings import loadings
from chirho_mediation.report.main_effects import Row, effect_rows, main_effect, main_table
from chirho_mediation.report.numbers import fixed, interval_decimals, percent, plain
from chirho_mediation.report.phrases import Phrases, figures
from chirho_mediation.report.wording import (
    adjusted_for,
    assumptions,
    check_sentence,
    contrast_sentence,
    equation_details,
    notation_sentence,
    strategy_sentence,
)

CONSOLE_WIDTH = 100
MAX_COMPONENTS = 15


_ONLY_IN_DETAILS = ("proportion_not_meaningful", "rho_yardstick", "auxiliary_unused")
MAX_VARIED = 8  # rows of a sensitivity analysis


class Text(str):
    """Shows as itself at a prompt, and in a notebook."""

    def __repr__(self) -> str:
        return self


def summary(fit: Fit, answer: Answer) -> str:
    phrases = Phrases.of(fit, answer)
    if fit.roles.total_only:
        rows = f"From {len(fit.table):,} rows{rows_phrase(fit.with_equations)}."
        basis = [paragraph(f"{rows} {strategy_sentence(fit, phrases)}")]
    else:
        basis = [paragraph(" ".join(_basis_of_mediation(fit, phrases)))]
    if fit.roles.items and fit.model.regressions:
        basis.append(_measurement(fit))
    return brief(phrases, basis, (*fit.notes, *answer.notes))


def _basis_of_mediation(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles = fit.roles
    rows = f"{len(fit.table):,}"
    if len(fit.table) < fit.study.rows_read:
        rows += f" of {fit.study.rows_read:,}"
    covariates = phrases.names(adjusted_for(fit), 12) or "no covariates"
    yield f"From {rows} rows{rows_phrase(fit)}, adjusted for {covariates}."
    yield from filter(None, [comparison_sentence(fit, phrases)])
    if fit.posterior.method != "svi":
        yield check_sentence(fit)
    if roles.from_graph:
        by_front_door = ", and identifies the effects by the front door" if roles.front_door else ""
        yield f"The causal graph is taken as right{by_front_door}."
        return
    is_disparity = phrases.answer.question.disparity
    subject = "The reduction is" if is_disparity else "The effects are"
    confounded = "the treatment, the mediators and the outcome"
    if is_disparity or roles.instrument:
        confounded = f"{phrases.mediators} with {phrases.name(roles.outcome)}"
    instrument = f", and {phrases.name(roles.instrument)} is a valid instrument" if roles.instrument else ""
    yield f"{subject} causal only if nothing else confounds {confounded}{instrument}."


def brief(phrases: Phrases, basis: Sequence[str], notes: Iterable[Note]) -> str:
    """The finding, the main effects, what they rest on, and what needs attention."""
    effects = phrases.answer.effects.values()
    main = main_effect(phrases.answer).key.name
    varied = [e for e in effects if e.key.is_sensitivity and e.key.name in (main, "rho_at_zero")]
    of_main = {tipping_key(e.key) for e in effects if e.key.name == main}
    tipping = [e for e in effects if e.key.without("missing_shift") in of_main]
    varied += [e for e in effects if e.key.name == "tipping_point" and not e.caveat]
    untipped = [
        paragraph(f"No tipping point for {e.key.of}{e.key.suffix}: {e.caveat}.") for e in tipping if e.caveat
    ]
    rows = effect_rows(
        phrases,
        varied
        if len(varied) <= MAX_VARIED
        else [e for e in varied if e.key.tag("rho") in (None, "rho=prior")],
    )
    parts = [
        paragraph(finding(phrases)),
        _table(main_table(phrases)),
        _table(rows) if rows else "",
        *untipped[:MAX_VARIED],
        *basis,
        bullets("Notes", [_short(note) for note in notes if note.code not in _ONLY_IN_DETAILS]),
        "details() has every effect, the equations and the assumptions.",
    ]
    return "\n\n".join(part for part in parts if part)


def _short(note: Note) -> str:
    if len(note.fix) > 3 * CONSOLE_WIDTH:
        return f"{note.finding} The details have them as equations to paste."
    return note.message


def _table(rows: Sequence[Row]) -> str:
    """A table of three effects is too wide for keys, and its later headers for their columns."""
    if len(rows[0].cells) == 2:
        return grid([[row.key, row.title, *row.cells] for row in rows], right=(2, 3))
    starts = [number for number, row in enumerate(rows) if row.is_header]
    blocks = (rows[start:end] for start, end in pairwise([*starts, len(rows)]))
    return "\n\n".join(grid([[row.title, *row.cells] for row in block], right=(1, 2, 3)) for block in blocks)


def details(fit: Fit, answer: Answer) -> Text:
    phrases = Phrases.of(fit, answer)
    parts = [
        paragraph(contrast_sentence(phrases)),
        effects_grid([*answer.effects.values(), *answer.means.values()], answer.question.level),
        _identification(fit, phrases) if fit.roles.total_only else paragraph(notation_sentence(phrases)),
        _paths(fit, answer),
        *fit_sections(fit.with_equations, phrases),
        bullets("Assumed", assumptions(fit, phrases)),
        bullets("Notes", [note.message for note in (*fit.notes, *answer.notes)]),
    ]
    return Text("\n\n".join(part for part in parts if part))


def _identification(fit: Fit, phrases: Phrases) -> str:
    how = strategy_sentence(fit, phrases)
    if fit.reduced_form:
        how += " The equations below only serve to form its ratio, and are not causal."
    identification = fit.analysis.identification
    if identification is None or identification.formula is None:
        return paragraph(how)
    formula = paragraph(f"P({identification.of}) = {identification.formula}", "  ", "    ")
    return f"{paragraph(how)}\n{formula}"


def _paths(fit: Fit, answer: Answer) -> str:
    try:
        table = paths_of(fit, answer)
    except OptionError:
        return ""
    rows = []
    for *names, coefficients, mean, _, lower, upper in table.itertuples(index=False):
        estimate, low, high = (fixed(x, interval_decimals(mean, lower, upper)) for x in (mean, lower, upper))
        rows.append([*names, " x ".join(map(plain, coefficients)), estimate, f"{low} to {high}"])
    return f"Paths\n{grid(rows, right=(len(table.columns) - 4, len(table.columns) - 3))}" if rows else ""


def fit_sections(fit: Fit, phrases: Phrases) -> list[str]:
    return [
        paragraph(
            f"Rows: {len(fit.table):,} used of {fit.study.rows_read:,} read{rows_phrase(fit)}", "", "  "
        )
        + "\n"
        + _columns(fit),
        *["Equations\n" + "\n".join(paragraph(line, "  ", "      ") for line in _equations(fit))]
        * fit.has_equations,
        *([_clusters(fit, phrases)] if fit.model.cluster_effects else []),
        *([_measurement(fit)] if fit.roles.items and fit.model.regressions else []),
        paragraph(check_sentence(fit)),
    ]


def _measurement(fit: Fit) -> str:
    lines = []
    for name, own in loadings(fit, fit.analysis.question.level).groupby("latent", sort=False):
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


def _clusters(fit: Fit, phrases: Phrases) -> str:
    table = variance_components(fit, phrases.answer.question.level).query("kind != 'covariance'")
    rows = [
        [
            cluster,
            kind,
            f"{first} with {second}" if second else first,
            fixed(mean, decimals := interval_decimals(mean, lower, upper)),
            f"{fixed(lower, decimals)} to {fixed(upper, decimals)}",
        ]
        for cluster, kind, first, second, mean, _, lower, upper in table.head(MAX_COMPONENTS).itertuples(
            index=False
        )
    ]
    more = f"\n  and {len(table) - len(rows):,} more in variance_components()" * (len(table) > len(rows))
    return f"Clusters\n{paragraph(comparison_sentence(fit, phrases), '  ', '  ')}\n{grid(rows, right=(3, 4))}{more}"


def effects_grid(effects: Iterable[Effect], level: float) -> str:
    rows = [["", "", "estimate", f"{percent(level)} interval", "definition"]]
    for effect in effects:
        cells = ("", "not meaningful") if effect.caveat else figures(effect)
        rows.append([str(effect.key), effect.title, *cells, effect.definition])
    return grid(rows, right=(2, 3))


def _columns(fit: Fit) -> str:
    rows = []
    for name, column in ((name, fit.table[name]) for name in fit.study.gaps):
        values = column.describe_values().removeprefix("the values ").removeprefix("values from ")
        shown = values if len(values) <= 60 else f"{len(column.distinct)} values: {values[:45]}..."
        spelt = f"{name} ({column.title})" if column.title not in ("", name) else name
        imputed = np.count_nonzero(~fit.is_known([name]) & ~column.gaps)
        rows.append(
            [
                spelt,
                column.kind,
                f"{imputed:,} imputed, " * bool(imputed) + f"{fit.study.gaps[name]:,} missing",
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
        CONSOLE_WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def bullets(title: str, items: Sequence[str]) -> str:
    return "\n".join([title, *(paragraph(item, "  - ", "    ") for item in items)]) if items else ""
