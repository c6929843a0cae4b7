"""Figures of the effects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gaussian_kde

from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.results.plots.canvas import GREY, INK, PALE, Canvas, label, panels
from chirho_mediation.results.wording import SCALE_WORDS, headline, percent
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.keys import rho_tag
from chirho_mediation.worlds.summary import Effect

MAX_NAMED = 25  # clusters
NAMES = {"pnde": "direct effect", "tnie": "indirect effect"}


def _chosen(answer: Answer, keys: Sequence[str] | None, default: list[Effect]) -> list[Effect]:
    keys = [keys] if isinstance(keys, str) else keys
    wanted = []
    for key in keys or ():
        # A key without its tags, such as te, stands for te in every group or at every dose.
        tagged = [e for e in answer.effects.values() if str(replace(e.key, tags=())) == key]
        wanted += [answer.effects[key]] if key in answer.effects else tagged
        if key not in answer.effects and not tagged:
            raise OptionError(f"there is no effect {key!r}; {suggestion(key, answer.effects, 'effects')}")
    found = [effect for effect in wanted or default if not effect.caveat]
    if not found:
        raise OptionError("none of these effects is meaningful, so there is nothing to draw")
    return found


def _axis_title(answer: Answer, first_only: bool = True) -> str:
    kind = SCALE_WORDS[answer.question.scale][0]
    is_one = len(answer.readouts) == 1 or first_only
    return label(f"{kind} {answer.readouts[0].description if is_one else 'what each key names'}", 70)


def forest(answer: Answer, effects: Sequence[str] | None = None) -> Canvas:
    is_ratio = answer.question.scale != "difference"
    comparable = [
        e
        for e in answer.effects.values()
        if e.mean is not None and e.is_ratio == is_ratio and not e.key.is_sensitivity
    ]
    shown = _chosen(
        answer,
        effects,
        [effect for effect in comparable if effect.key.name not in ("mean", "risk", "compliers")],
    )
    labels = [label(e.key if e.key.name == "via" else f"{e.title}: {e.key}", 44, 2) for e in shown]
    figure, (axes,) = panels(height=0.9 + 0.34 * len(shown))
    rows = np.arange(len(shown))
    axes.axvline(float(is_ratio), color=GREY, linewidth=0.8)
    axes.hlines(rows, [effect.lower for effect in shown], [effect.upper for effect in shown], color=INK)
    axes.plot([effect.estimate for effect in shown], rows, "o", color=INK)
    axes.set_yticks(rows, labels)
    axes.set(ylim=(len(shown) - 0.5, -0.5), xscale="log" if is_ratio else "linear")
    axes.set_xlabel(_axis_title(answer, False), size=9)
    return figure


def densities(answer: Answer, effects: Sequence[str] | None = None) -> Canvas:
    shown = _chosen(answer, effects, list(headline(answer)[0].values()))
    figure, grid = panels(len(shown), 2.4)
    for axes, effect in zip(grid, shown, strict=True):
        axes.axvline(float(effect.is_ratio), color=GREY, linewidth=0.8)
        if np.ptp(effect.draws) > 0:
            x = np.linspace(np.quantile(effect.draws, 0.001), np.quantile(effect.draws, 0.999), 200)
            density = gaussian_kde(effect.draws[:5000])(x)
            axes.fill_between(x, density, where=(x >= effect.lower) & (x <= effect.upper), color=PALE)
            axes.plot(x, density, color=INK)
        axes.set_title(label(f"{effect.title}: {effect.key}", 30), size=9)
        axes.set(yticks=[], ylim=(0, None))
    figure.supxlabel(_axis_title(answer, False), size=9)
    return figure


def sensitivity(answer: Answer) -> Canvas:
    (main, tags), rhos = headline(answer), sorted(set(answer.question.rho))
    figure, grid = panels(2)
    for axes, (key, name) in zip(grid, NAMES.items(), strict=True):
        curve = [answer.effects[str(main[key].key.tagged("rho", rho_tag(rho)))] for rho in rhos]
        band(
            axes,
            rhos,
            ([getattr(effect, figure) for effect in curve] for figure in ("estimate", "lower", "upper")),
            main[key].is_ratio,
        )
        axes.set_title(name, size=10)
    tipping = answer.effects.get(f"rho_at_zero{tags}")
    if tipping and not tipping.caveat:
        grid[1].axvline(tipping.median, color=INK, linestyle=":", label=f"0 at rho = {tipping.median:.2f}")
        grid[1].legend(frameon=False, fontsize=8)
    figure.supxlabel("rho: the correlation of the mediator's and the outcome's noise", size=9)
    figure.supylabel(label(_axis_title(answer).replace(r"\$", "$"), 45), size=9)
    return figure


def against(name: str, values: Sequence[Any], answers: Sequence[Answer]) -> Canvas:
    """The direct and indirect effects at several doses, or at several values of a moderator."""
    figure, grid = panels(2)
    for axes, (key, title) in zip(grid, NAMES.items(), strict=True):
        effects = [headline(answer)[0][key] for answer in answers]
        mean, lower, upper = np.array(
            [[np.nan] * 3 if e.caveat else [e.estimate, e.lower, e.upper] for e in effects]
        ).T
        if isinstance(values[0], str):
            axes.axhline(float(effects[0].is_ratio), color=GREY, linewidth=0.8)
            axes.vlines(range(len(values)), lower, upper, color=INK)
            axes.plot(mean, "o", color=INK)
            axes.set_xticks(
                range(len(values)),
                [label(value, 14) for value in values],
                rotation=90 if len(values) > 3 else 0,
            )
            axes.set_xlim(-0.5, len(values) - 0.5)
        else:
            band(axes, values, (mean, lower, upper), effects[0].is_ratio)
        axes.set_title(title, size=10)
    figure.supxlabel(label(name, 70), size=9)
    figure.supylabel(label(_axis_title(answers[0]).replace(r"\$", "$"), 45), size=9)
    return figure


def individuals(people: pd.DataFrame, kind: str) -> Canvas:
    keys = [key for key in people if key.removeprefix("interventional_") in NAMES] or ["te"]
    figure, grid = panels(len(keys))
    for axes, key in zip(grid, keys, strict=True):
        ranked = people.sort_values(key).iloc[:: len(people) // 1000 + 1]
        band(
            axes,
            np.linspace(0, 100, len(ranked)),
            (ranked[key + end] for end in ("", "_lower", "_upper")),
            False,
        )
        axes.set_title(f"{kind} {NAMES.get(key.removeprefix('interventional_'), 'total effect')}", size=10)
    figure.supxlabel("people, ranked by their effect (%)", size=9)
    return figure


def clusters(table: pd.DataFrame, answer: Answer) -> Canvas:
    (figure, grid), main = panels(2), headline(answer)[0]
    for axes, (key, title) in zip(grid, NAMES.items(), strict=True):
        column = str(replace(main[key].key, tags=()))
        ranked = table.sort_values(column).iloc[:: len(table) // 1000 + 1]
        places, few = np.arange(1, len(ranked) + 1) * len(table) / len(ranked), len(table) <= MAX_NAMED
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.vlines(
            places,
            ranked[f"{column}_lower"],
            ranked[f"{column}_upper"],
            color=GREY if few else PALE,
            linewidth=1,
        )
        axes.plot(places, ranked[column], "o", color=INK, markersize=4 if few else 1.5)
        axes.axhline(main[key].estimate, color=INK, linestyle=":", label="over all clusters")
        if few:
            axes.set_xticks(places, [label(name, 12, 1) for name in ranked.index], rotation=90)
        axes.set_title(title, size=10)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper right", frameon=False, fontsize=8)
    figure.supxlabel(label(f"{table.index.name}, ranked by its own effect", 70), size=9)
    figure.supylabel(label(_axis_title(answer).replace(r"\$", "$"), 45), size=9)
    return figure


def plot_screen(table: pd.DataFrame, rate: float = 0.05) -> Canvas:
    """Draw a `batch` over mediators: each indirect effect against its evidence. Discoveries at this rate are filled."""
    if "q_value" not in table:
        raise OptionError("plot_screen takes the table of a batch that varies single mediators")
    tested = table.dropna(subset="q_value").assign(
        evidence=lambda rows: -np.log10(rows["p_value"].clip(lower=1e-300))
    )
    found = tested["q_value"] <= rate
    figure, (axes,) = panels(height=4.2)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.plot(
        "median",
        "evidence",
        "o",
        data=tested[~found],
        markerfacecolor="none",
        color=GREY,
        markersize=3,
        label="others",
    )
    axes.plot(
        "median",
        "evidence",
        "o",
        data=tested[found],
        color=INK,
        markersize=4,
        label=f"discoveries at {percent(rate)}",
    )
    strongest = tested[found].nlargest(10, "evidence")
    for place, row in zip(np.linspace(0.97, 0.03, 10), strongest.itertuples(), strict=False):
        line = {"arrowstyle": "-", "color": PALE, "relpos": (0, 0.5)}
        axes.annotate(
            label(row.mediators, 24, 2),
            (row.median, row.evidence),
            (1.03, place),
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
    axes.axhline(float(is_ratio), color=GREY, linewidth=0.8)
    axes.plot(x, mean, color=INK, marker="o" if len(x) == 1 else "")
