"""Figures of the effects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator
from scipy.stats import gaussian_kde

from chirho_mediation.effects.answer import Answer, curves_of
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key, rho_tag, shift_tag, tipping_key
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.report.main_effects import MAIN_EFFECTS, headline, strata_of
from chirho_mediation.report.numbers import percent
from chirho_mediation.report.phrases import Phrases, with_commas
from chirho_mediation.report.plots.canvas import GREY, INK, PALE, Canvas, label, mark_null, panels

MAX_LABELLED_CLUSTERS = 25
MAX_FOREST_ROUTES = 25  # for each contrast or group
MAX_FOREST_ROWS = 50
RHO_POINTS = 60  # at which its curves are drawn
MAX_DENSITY_DRAWS = 5000  # more would slow the kernel estimate, and not change its look
MAX_RANKED_POINTS = 1000  # people or clusters. Of more, evenly spaced ranks are drawn
MAX_LABELLED_DISCOVERIES = 10


def parts_of(answer: Answer) -> tuple[str, ...]:
    """The effects that get a panel each: the direct and the indirect one, or a total effect that is not split."""
    return ("pnde", "tnie") if "tnie" in headline(answer) else ("te",)


def _untagged(key: Key) -> str:
    return str(replace(key, tags=()))


def _chosen(answer: Answer, keys: Sequence[str] | None, default: list[Effect]) -> list[Effect]:
    keys = [keys] if isinstance(keys, str) else keys
    wanted = [effect for key in keys or () for effect in _matching(answer, key)]
    meaningful = [effect for effect in wanted or default if not effect.caveat]
    if not meaningful:
        raise OptionError("none of these effects is meaningful, so there is nothing to draw")
    return meaningful


def _matching(answer: Answer, key: str) -> list[Effect]:
    if key in answer.effects:
        return [answer.effects[key]]
    # A key without its tags, such as te, stands for te in every group or at every dose.
    tagged = [effect for effect in answer.effects.values() if _untagged(effect.key) == key]
    if not tagged:
        raise OptionError(f"there is no effect {key!r}; {suggestion(key, answer.effects, 'effects')}")
    return tagged


def axis_title(phrases: Phrases, readouts: Sequence[Readout], width: int = 70) -> str:
    if len(readouts) > 1:
        return phrases.measure(readouts[0])
    text = phrases.scale(readouts, in_points=False).replace("differences", "difference", 1)
    if text.startswith("ratios"):
        text = text.replace("ratios of", "ratio of", 1)
    return label(text, width)


def _x_title(phrases: Phrases, effects: Iterable[Effect]) -> str:
    readouts = {phrases.readout(effect.key) for effect in effects}
    return axis_title(phrases, list(readouts))


def _y_title(phrases: Phrases, answer: Answer) -> str:
    return axis_title(phrases, answer.readouts[:1], 45)


def _forest_effects(answer: Answer) -> list[Effect]:
    """The effects that were asked for, as far as they share the question's scale."""
    asked = []
    for stratum in strata_of(answer):
        if not stratum.tag("comparison"):
            asked += stratum.named(*MAIN_EFFECTS)
            asked += stratum.routes(MAX_FOREST_ROUTES)
            asked += stratum.named("cde", "effect", "ett", "bound")
    is_ratio = answer.question.scale != "difference"
    return [effect for effect in asked if effect.is_ratio == is_ratio][:MAX_FOREST_ROWS]


def forest(phrases: Phrases, effects: Sequence[str] | None = None) -> Canvas:
    shown = _chosen(phrases.answer, effects, _forest_effects(phrases.answer))
    figure, (axes,) = panels(height=0.9 + 0.34 * len(shown))
    rows = np.arange(len(shown))
    axes.hlines(rows, [effect.lower for effect in shown], [effect.upper for effect in shown], color=INK)
    axes.plot([effect.estimate for effect in shown], rows, "o", color=INK)
    axes.set_yticks(rows, [label(phrases.full_title(effect), 44, 2) for effect in shown])
    axes.set_ylim(len(shown) - 0.5, -0.5)
    mark_null(axes, all(effect.is_ratio for effect in shown), "x")
    axes.set_xlabel(_x_title(phrases, shown), size=9)
    return figure


def densities(phrases: Phrases, effects: Sequence[str] | None = None) -> Canvas:
    shown = _chosen(phrases.answer, effects, list(headline(phrases.answer).values()))
    figure, grid = panels(len(shown), 2.4)
    for axes, effect in zip(grid, shown, strict=True):
        _draw_density(axes, effect)
        mark_null(axes, effect.is_ratio, "x")
        axes.set_title(label(phrases.full_title(effect), 30), size=9)
        axes.set(yticks=[], ylim=(0, None))
    figure.supxlabel(_x_title(phrases, shown), size=9)
    return figure


def _draw_density(axes: Any, effect: Effect) -> None:
    """A ratio's density is that of its logarithm, to suit its axis. Draws that do not vary have none."""
    draws = np.log(effect.draws) if effect.is_ratio else effect.draws
    if not np.ptp(draws) > 0:
        return
    x = np.linspace(np.quantile(draws, 0.001), np.quantile(draws, 0.999), 200)
    density = gaussian_kde(draws[:MAX_DENSITY_DRAWS])(x)
    if effect.is_ratio:
        x = np.exp(x)
    axes.fill_between(x, density, where=(x >= effect.lower) & (x <= effect.upper), color=PALE)
    axes.plot(x, density, color=INK)


def sensitivity(phrases: Phrases) -> Canvas:
    answer = phrases.answer
    main = headline(answer)
    rhos = sorted(set(answer.question.rho))
    figure, grid = panels(2)
    for axes, key in zip(grid, (main[name].key for name in parts_of(answer)), strict=True):
        curve = [answer.effects[str(key.tagged("rho", rho_tag(rho)))] for rho in rhos]
        band(axes, *_between_rhos(rhos, figures_along(curve)), curve[0].is_ratio)
        axes.set_title(phrases.noun(key), size=10)
    tipping = answer.effects.get(f"rho_at_zero{main['tnie'].key.suffix}")
    if tipping and not tipping.caveat:
        grid[1].axvline(
            tipping.estimate,
            color=INK,
            linestyle=":",
            label=f"no effect at rho = {phrases.figures(tipping)[0]}",
        )
        grid[1].legend(frameon=False, fontsize=8)
    figure.supxlabel("rho: the correlation of the mediator's and the outcome's residuals", size=9)
    figure.supylabel(_y_title(phrases, answer), size=9)
    return figure


def _between_rhos(rhos: Sequence[float], figures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill in curves, [curves, rhos], by monotone cubics in rho / sqrt(1 - rho^2), where they bend least."""
    if len(rhos) < 2 or not np.isfinite(figures).all():
        return np.array(rhos), figures
    points = np.union1d(rhos, np.linspace(rhos[0], rhos[-1], RHO_POINTS))
    curves = PchipInterpolator(np.tan(np.arcsin(rhos)), figures, axis=1)
    return points, curves(np.tan(np.arcsin(points)))


def missing_shift(phrases: Phrases) -> Canvas:
    """The question shifts one column."""
    answer = phrases.answer
    ((name, shifts),) = answer.question.missing_shift.items()
    keys = [headline(answer)[part].key for part in parts_of(answer)]
    figure, grid = panels(len(keys))
    for axes, key in zip(grid, keys, strict=True):
        curve = [answer.effects[str(key.tagged("missing_shift", shift_tag(shift)))] for shift in shifts]
        band(axes, shifts, figures_along(curve), curve[0].is_ratio)
        title = with_commas(phrases.noun(key), phrases.tags(key.tags))
        axes.set_title(label(title, 35), size=10)
        tipping = answer.effects[str(tipping_key(key))]
        if not tipping.caveat:
            legend = f"in doubt from {phrases.figures(tipping)[0]}"
            axes.axvline(tipping.estimate, color=INK, linestyle=":", label=legend)
            axes.legend(fontsize=8, edgecolor="none", framealpha=1)
    shifted = "log odds" if len(phrases.table[name].distinct) == 2 else "values"
    figure.supxlabel(label(f"shift in the missing {shifted} of {phrases.name.axis(name)}", 70), size=9)
    figure.supylabel(_y_title(phrases, answer), size=9)
    return figure


def against(phrases: Phrases, name: str, values: Sequence[Any], answers: Sequence[Answer]) -> Canvas:
    """The direct and indirect effects at several doses, or at several values of a moderator."""
    parts = parts_of(answers[0])
    figure, grid = panels(len(parts))
    for axes, key in zip(grid, parts, strict=True):
        effects = [headline(answer)[key] for answer in answers]
        mean, lower, upper = figures_along(effects)
        if isinstance(values[0], str):
            axes.vlines(range(len(values)), lower, upper, color=INK)
            axes.plot(mean, "o", color=INK)
            axes.set_xticks(
                range(len(values)),
                [label(value, 14) for value in values],
                rotation=90 if len(values) > 3 else 0,
            )
            axes.set_xlim(-0.5, len(values) - 0.5)
            mark_null(axes, effects[0].is_ratio)
        else:
            band(axes, values, (mean, lower, upper), effects[0].is_ratio)
        axes.set_title(phrases.noun(effects[0].key), size=10)
    figure.supxlabel(label(name, 70), size=9)
    figure.supylabel(_y_title(phrases, answers[0]), size=9)
    return figure


def johnson_neyman(phrases: Phrases) -> Canvas:
    """The indirect effect along the moderator, darker where its interval leaves out no effect."""
    key, curve = next(iter(curves_of(phrases.answer).items()))
    figure, (axes,) = panels(height=3.8)
    band(axes, curve.values, (curve.estimate, curve.lower, curve.upper), curve.is_ratio)
    for start, end, _ in curve.ranges():
        inside = (curve.values >= start) & (curve.values <= end)
        axes.fill_between(curve.values, curve.lower, curve.upper, where=inside, color="0.65", linewidth=0)
        for edge in {start, end} - {*curve.values[[0, -1]]}:
            axes.axvline(edge, color=INK, linestyle=":", linewidth=0.9)
    axes.set_xlim(curve.values[[0, -1]])
    axes.set_title(label(phrases.full_title(phrases.answer.effects[key]), 80), size=10)
    axes.set_xlabel(label(phrases.name.axis(str(phrases.moderator)), 70), size=9)
    axes.set_ylabel(_y_title(phrases, phrases.answer), size=9)
    return figure


def _ranked(table: pd.DataFrame, column: str) -> pd.DataFrame:
    step = len(table) // MAX_RANKED_POINTS + 1
    return table.sort_values(column).iloc[::step]


def individuals(phrases: Phrases, people: pd.DataFrame, kind: str) -> Canvas:
    keys = {_untagged(effect.key): effect.key for effect in headline(phrases.answer).values()}
    columns = [column for column in keys if column in people and column != "te"] or ["te"]
    figure, grid = panels(len(columns))
    for axes, column in zip(grid, columns, strict=True):
        ranked = _ranked(people, column)
        percentiles = np.linspace(0, 100, len(ranked))
        curves = (ranked[column], ranked[f"{column}_lower"], ranked[f"{column}_upper"])
        band(axes, percentiles, curves, is_ratio=False)
        axes.set_title(f"{kind} {phrases.noun(keys[column])}", size=10)
    figure.supxlabel("people, ranked by their effect (%)", size=9)
    return figure


def clusters(phrases: Phrases, table: pd.DataFrame) -> Canvas:
    figure, grid = panels(2)
    are_few = len(table) <= MAX_LABELLED_CLUSTERS
    for axes, part in zip(grid, parts_of(phrases.answer), strict=True):
        overall = headline(phrases.answer)[part]
        column = _untagged(overall.key)
        ranked = _ranked(table, column)
        ranks = np.arange(1, len(ranked) + 1) * len(table) / len(ranked)
        axes.axhline(0, color=GREY, linewidth=0.8)
        shade = GREY if are_few else PALE
        axes.vlines(ranks, ranked[f"{column}_lower"], ranked[f"{column}_upper"], color=shade, linewidth=1)
        axes.plot(ranks, ranked[column], "o", color=INK, markersize=4 if are_few else 1.5)
        axes.axhline(overall.estimate, color=INK, linestyle=":", label="over all clusters")
        if are_few:
            axes.set_xticks(ranks, [label(name, 12, 1) for name in ranked.index], rotation=90)
        axes.set_title(phrases.noun(overall.key), size=10)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper right", frameon=False, fontsize=8)
    figure.supxlabel(label(f"{phrases.name(table.index.name)}, ranked by its own effect", 70), size=9)
    figure.supylabel(_y_title(phrases, phrases.answer), size=9)
    return figure


def plot_screen(table: pd.DataFrame, rate: float = 0.05) -> Canvas:
    """Draw a `batch` over mediators: each indirect effect against its evidence. Discoveries at this rate are filled."""
    if "q_value" not in table:
        raise OptionError("plot_screen takes the table of a batch that varies single mediators")
    tested = table.dropna(subset=["q_value", "median"]).assign(
        evidence=lambda rows: -np.log10(rows["p_value"].clip(lower=1e-300))
    )
    is_discovery = tested["q_value"] <= rate
    figure, (axes,) = panels(height=4.2)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.plot(
        "median",
        "evidence",
        "o",
        data=tested[~is_discovery],
        markerfacecolor="none",
        color=GREY,
        markersize=3,
        label="others",
    )
    axes.plot(
        "median",
        "evidence",
        "o",
        data=tested[is_discovery],
        color=INK,
        markersize=4,
        label=f"discoveries at {percent(rate)}",
    )
    strongest = tested[is_discovery].nlargest(MAX_LABELLED_DISCOVERIES, "evidence")
    heights = np.linspace(0.97, 0.03, MAX_LABELLED_DISCOVERIES)
    for height, row in zip(heights, strongest.itertuples(), strict=False):
        line = {"arrowstyle": "-", "color": PALE, "relpos": (0, 0.5)}
        axes.annotate(
            label(row.mediators, 24, 2),
            (row.median, row.evidence),
            (1.03, height),
            textcoords="axes fraction",
            size=8,
            va="center",
            arrowprops=line,
        )
    axes.set(xlabel="indirect effect", ylabel="-log10 p, for the weaker of its two paths")
    axes.legend(frameon=False, fontsize=8)
    return figure


def band(axes: Any, x: Any, curves: Iterable[Any], is_ratio: bool) -> None:
    mean, lower, upper = curves
    axes.fill_between(x, lower, upper, color=PALE, linewidth=0)
    axes.plot(x, mean, color=INK, marker="o" if len(x) == 1 else "")
    mark_null(axes, is_ratio)


def figures_along(effects: Iterable[Effect]) -> np.ndarray:
    """Return the estimates, the lower limits and the upper limits, with NaN where they are not meaningful."""
    undefined = [np.nan, np.nan, np.nan]
    rows = [
        undefined if effect.caveat else [effect.estimate, effect.lower, effect.upper] for effect in effects
    ]
    return np.array(rows).T
