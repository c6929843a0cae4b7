"""The printed summary, and the details behind it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from textwrap import fill

import numpy as np

from chirho_mediation.checks.plain_model import Disagreement
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import rho_tag, tipping_key
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.report.assumptions import adjusted_names, assumptions, strategy_sentence
from chirho_mediation.report.design import comparison_sentence, rows_phrase
from chirho_mediation.report.exports import paths_of, variance_components
from chirho_mediation.report.finding import finding
from chirho_mediation.report.loadings import loadings
from chirho_mediation.report.main_effects import Row, effect_row, effects_named, main_effect, main_table
from chirho_mediation.report.numbers import estimate_and_interval, percent, plain
from chirho_mediation.report.phrases import NOT_MEANINGFUL, Phrases, figures, with_commas
from chirho_mediation.report.wording import (
    check_sentence,
    contrast_sentence,
    equation_details,
    notation_sentence,
)

LINE_WIDTH = 100  # characters
MAX_FIX_LENGTH = 3 * LINE_WIDTH  # a note's longer equations are left to the details
MAX_VALUES_LENGTH = 60  # characters that list a column's values
MAX_VARIANCE_COMPONENTS = 15
MAX_SENSITIVITY_ROWS = 8
MAX_PLAIN_EFFECTS = 3
_NOTES_ONLY_IN_DETAILS = ("proportion_not_meaningful", "rho_yardstick", "auxiliary_unused")


class Text(str):
    """Shows as itself at a prompt, and in a notebook."""

    def __repr__(self) -> str:
        return self


def summary(fit: Fit, answer: Answer, disagreement: Disagreement | None) -> str:
    phrases = Phrases.of(fit, answer)
    if fit.roles.total_only:
        rows = f"From {len(fit.table):,} rows{rows_phrase(fit.with_equations)}."
        basis = [paragraph(f"{rows} {strategy_sentence(fit, phrases)}")]
    else:
        basis = [paragraph(" ".join(_basis_of_mediation(fit, phrases)))]
    if fit.roles.items and fit.model.regressions:
        basis.append(_measurement(fit))
    if disagreement:
        basis.insert(0, paragraph(plain_model_sentence(phrases, disagreement)))
    return brief(phrases, basis, (*fit.notes, *answer.notes))


def plain_model_sentence(phrases: Phrases, disagreement: Disagreement) -> str:
    answers = (
        f"{with_commas(phrases.title(effect), phrases.tags(effect.key.tags))} {phrases.cell(effect)}"
        for effect in disagreement.effects[:MAX_PLAIN_EFFECTS]
    )
    size = "slight, so the result is borderline either way. It is " if disagreement.is_slight else ""
    return (
        f"The plain model, with straight lines and no products, leads to another conclusion: {'; '.join(answers)}. "
        f"The difference is {size}mostly due to {disagreement.cause}, which the estimates above allow for."
    )


def _basis_of_mediation(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles = fit.roles
    rows = f"{len(fit.table):,}"
    if len(fit.table) < fit.study.rows_read:
        rows += f" of {fit.study.rows_read:,}"
    covariates = adjusted_names(fit, phrases) or "no covariates"
    yield f"From {rows} rows{rows_phrase(fit)}, adjusted for {covariates}."
    comparison = comparison_sentence(fit, phrases)
    if comparison:
        yield comparison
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
    sensitivity_rows = [effect_row(phrases, effect) for effect in _sensitivity_effects(phrases.answer)]
    parts = [
        paragraph(finding(phrases)),
        _table(main_table(phrases)),
        _table(sensitivity_rows) if sensitivity_rows else "",
        *_absent_tipping_points(phrases.answer)[:MAX_SENSITIVITY_ROWS],
        *basis,
        bullets("Notes", [_short(note) for note in notes if note.code not in _NOTES_ONLY_IN_DETAILS]),
        "details() has every effect, the equations and the assumptions.",
    ]
    return "\n\n".join(part for part in parts if part)


def _sensitivity_effects(answer: Answer) -> list[Effect]:
    """The main effect under other assumptions, and the tipping points. A long curve along rho is left out."""
    names = (main_effect(answer).key.name, "rho_at_zero")
    effects = [
        effect for effect in answer.effects.values() if effect.key.is_sensitivity and effect.key.name in names
    ]
    effects += [effect for effect in effects_named(answer, "tipping_point") if not effect.caveat]
    if len(effects) <= MAX_SENSITIVITY_ROWS:
        return effects
    return [effect for effect in effects if effect.key.tag("rho") in (None, rho_tag("prior"))]


def _absent_tipping_points(answer: Answer) -> list[str]:
    """Say why the main effect has no tipping point, wherever one was sought and not found."""
    main_effects = effects_named(answer, main_effect(answer).key.name)
    keys = {tipping_key(effect.key) for effect in main_effects}
    return [
        paragraph(f"No tipping point for {effect.key.of}{effect.key.suffix}: {effect.caveat}.")
        for effect in answer.effects.values()
        if effect.caveat and effect.key.without("missing_shift") in keys
    ]


def _short(note: Note) -> str:
    if len(note.fix) > MAX_FIX_LENGTH:
        return f"{note.finding} The details have them as equations to paste."
    return note.message


def _table(rows: Sequence[Row]) -> str:
    """A table with a column for each effect has no room for keys. Each of its headers starts a grid of its own."""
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
        product = " x ".join(map(plain, coefficients))
        rows.append([*names, product, *estimate_and_interval(mean, lower, upper)])
    if not rows:
        return ""
    last = len(rows[0]) - 1
    return f"Paths\n{grid(rows, right=(last - 1, last))}"


def fit_sections(fit: Fit, phrases: Phrases) -> list[str]:
    rows = f"Rows: {len(fit.table):,} used of {fit.study.rows_read:,} read{rows_phrase(fit)}"
    sections = [paragraph(rows, rest="  ") + "\n" + _columns(fit)]
    if fit.has_equations:
        sections.append(_section("Equations", _equations(fit)))
    if fit.model.cluster_effects:
        sections.append(_clusters(fit, phrases))
    if fit.roles.items and fit.model.regressions:
        sections.append(_measurement(fit))
    sections.append(paragraph(check_sentence(fit)))
    return sections


def _section(title: str, lines: Iterable[str]) -> str:
    return f"{title}\n" + "\n".join(paragraph(line, "  ", "      ") for line in lines)


def _measurement(fit: Fit) -> str:
    lines = []
    for latent, rows in loadings(fit, fit.analysis.question.level).groupby("latent", sort=False):
        standardised = rows[rows.kind == "standardised loading"].set_index("item")["mean"]
        items = ", ".join(f"{item} {loading:.2f}" for item, loading in standardised.items())
        reliability = rows[rows.kind == "reliability"]["mean"].item()
        lines.append(
            f"{latent}, on the scale of {standardised.index[0]}: reliability {reliability:.2f}; {items}"
        )
    return _section("Latent variables, with standardised loadings", lines)


def _clusters(fit: Fit, phrases: Phrases) -> str:
    table = variance_components(fit, phrases.answer.question.level).query("kind != 'covariance'")
    shown = table.head(MAX_VARIANCE_COMPONENTS)
    rows = []
    for cluster, kind, first, second, mean, _, lower, upper in shown.itertuples(index=False):
        terms = f"{first} with {second}" if second else first
        rows.append([cluster, kind, terms, *estimate_and_interval(mean, lower, upper)])
    lines = ["Clusters", paragraph(comparison_sentence(fit, phrases), "  ", "  "), grid(rows, right=(3, 4))]
    if len(shown) < len(table):
        lines.append(f"  and {len(table) - len(shown):,} more in variance_components()")
    return "\n".join(lines)


def effects_grid(effects: Iterable[Effect], level: float) -> str:
    rows = [["", "", "estimate", f"{percent(level)} interval", "definition"]]
    for effect in effects:
        cells = ("", NOT_MEANINGFUL) if effect.caveat else figures(effect)
        rows.append([str(effect.key), effect.title, *cells, effect.definition])
    return grid(rows, right=(2, 3))


def _columns(fit: Fit) -> str:
    rows = []
    for name, gap_count in fit.study.gaps.items():
        column = fit.table[name]
        title = name if column.title in ("", name) else f"{name} ({column.title})"
        gaps = f"{gap_count:,} missing"
        imputed_count = np.count_nonzero(~fit.is_known([name]) & ~column.gaps)
        if imputed_count:
            gaps = f"{imputed_count:,} imputed, {gaps}"
        values = column.describe_values().removeprefix("the values ").removeprefix("values from ")
        if len(values) > MAX_VALUES_LENGTH:
            values = f"{len(column.distinct)} values: {values[:45]}..."
        rows.append([title, column.kind, gaps, values])
    return grid(rows, right=(2,))


def _equations(fit: Fit) -> list[str]:
    lines = []
    for name, equation in fit.model.equations.items():
        family = equation.family_name
        if equation.link != "identity":
            family += f", {equation.link}"
        lines.append(f"{name} ~ {equation.formula}  ({family}{equation_details(fit, equation)})")
    return lines


def grid(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Line up cells in columns. `right` has the positions of those that are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.rjust(widths[position]) if position in right else cell.ljust(widths[position])
            for position, cell in enumerate(row)
        ]
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    return fill(
        text,
        LINE_WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def bullets(title: str, items: Sequence[str]) -> str:
    return "\n".join([title, *(paragraph(item, "  - ", "    ") for item in items)]) if items else ""
