"""Figures of a time to an event."""

from dataclasses import replace

import numpy as np
from matplotlib.ticker import MaxNLocator

from chirho_mediation.checks.survival import at_risk, fitted_curve, follow_up, observed_curve, rows_by_arm
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.readouts import Readout, follow_up_range
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import answer
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.main_effects import world_titles
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.report.plots.canvas import GREY, INK, STYLES, Canvas, label, panels
from chirho_mediation.report.plots.effects import band, figures_along, parts_of

TIMES = 16
MIN_AT_RISK = 10


def _readouts(fit: Fit, asked: Answer, count: int) -> tuple[np.ndarray, list[Readout]]:
    """Return even times from the start to the horizon or to each arm's last few rows, and the later ones' readouts."""
    if asked.readouts[0].horizon is None:
        raise OptionError("this plot needs a time to an event, and a horizon")
    first, last, _ = follow_up_range(fit.table, fit.roles, asked.contrasts[:1])
    thin = min(
        np.sort(follow_up(fit, rows).time)[-min(MIN_AT_RISK, len(rows))] for rows in rows_by_arm(fit).values()
    )
    times = np.linspace(
        first, max(min(thin, last), *(readout.horizon or 0 for readout in asked.readouts)), count + 1
    )
    return times, [
        replace(asked.readouts[0], horizon=t, horizon_tag=str(n)) for n, t in enumerate(times[1:].tolist())
    ]


def _along_time(fit: Fit, asked: Answer, scale: str) -> tuple[np.ndarray, list[list[Effect]]]:
    """Also return, for each effect and each world's risk, its value at each time."""
    times, readouts = _readouts(fit, asked, TIMES)
    found = answer(fit, asked.question.bare().changed(scale=scale), readouts=readouts)
    by_key: dict[object, list[Effect]] = {}
    for effect in (*found.effects.values(), *found.means.values()):
        by_key.setdefault(effect.key.without("horizon"), []).append(effect)
    return times, list(by_key.values())


def _quantity(phrases: Phrases) -> str:
    """What is drawn, without its horizon."""
    readout = phrases.answer.readouts[0]
    if not readout.is_risk:
        return "survival"
    when = phrases.name.quantity(phrases.roles.outcome, readout.horizon or 0)
    return (
        (readout.risk or readout.description)
        .removeprefix("the ")
        .removesuffix(f" by {when}")
        .removesuffix(f" to {when}")
    )


def curves(fit: Fit, phrases: Phrases) -> Canvas:
    asked = phrases.answer
    (times, found), (figure, (axes,)) = _along_time(fit, asked, "difference"), panels(height=4)
    worlds = [each for each in found if each[0].key.name == "risk"][:3]
    for effects, title, style in zip(
        worlds, world_titles(phrases, [each[0] for each in worlds]), STYLES, strict=False
    ):
        risks = np.pad(figures_along(effects), ((0, 0), (1, 0)))
        middle, lower, upper = risks if asked.readouts[0].is_risk else 1 - risks
        axes.fill_between(times, lower, upper, color=GREY, alpha=0.22, linewidth=0)
        axes.plot(times, middle, color=INK, linestyle=style, label=label(title, 60))
    axes.legend(axes.lines, [line.get_label() for line in axes.lines], frameon=False, fontsize=8)
    axes.set(
        xlabel=label(phrases.name.axis(fit.roles.outcome), 70),
        ylabel=label(_quantity(phrases), 45),
        xlim=times[[0, -1]],
    )
    return figure


def effects_in_time(fit: Fit, phrases: Phrases) -> Canvas:
    asked = phrases.answer
    times, found = _along_time(fit, asked, asked.question.scale)
    names = dict.fromkeys(("te", *parts_of(asked)))
    figure, grid = panels(len(names))
    for axes, name in zip(grid, names, strict=True):
        effects = next(each for each in found if each[0].key.name == name)
        band(axes, times[1:], figures_along(effects), effects[0].is_ratio)
        axes.set_title(phrases.noun(effects[0].key), size=10)
    figure.supxlabel(label(phrases.name.axis(fit.roles.outcome), 70), size=9)
    what = "" if asked.question.scale == "hazard_ratio" else f", {_quantity(phrases)}"
    figure.supylabel(label(phrases.measure(asked.readouts[0]) + what, 45), size=9)
    return figure


def fitted_over_observed(fit: Fit, phrases: Phrases) -> Canvas:
    asked = phrases.answer
    (times, readouts), arms, cause = _readouts(fit, asked, 60), rows_by_arm(fit), asked.readouts[0].cause
    arms = {
        arm.replace(fit.roles.treatment, phrases.name(fit.roles.treatment), 1): rows
        for arm, rows in arms.items()
    }
    figure = Canvas(figsize=(7.5, 4 + 0.25 * len(arms)), layout="constrained")
    axes, table = figure.subplots(2, height_ratios=[3.5, 0.25 * len(arms)], sharex=True)
    start, ticks = (
        float(cause is None),
        [t for t in MaxNLocator(7).tick_values(*times[[0, -1]]) if times[0] <= t <= times[-1]],
    )
    for number, (arm, some) in enumerate(arms.items()):
        rows = follow_up(fit, some)
        when, seen = observed_curve(rows, cause, times[0])
        shown = when <= times[-1]
        axes.step(
            np.r_[times[0], when[shown], times[-1]],
            np.r_[start, seen[shown], np.r_[start, seen[shown]][-1]],
            where="post",
            color=GREY,
            linewidth=0.8,
        )
        axes.plot(
            times,
            np.r_[start, fitted_curve(fit, some, readouts)],
            color=INK,
            linestyle=STYLES[number % len(STYLES)],
            label=label(arm),
        )
        # Those who enter at the very start count there.
        for tick, count in zip(
            ticks,
            at_risk(
                rows, np.maximum(ticks, np.nextafter(times[0], np.inf) * (times[0] > 0)), np.ones(len(some))
            ),
            strict=True,
        ):
            table.text(tick, number, f"{count:,.0f}", ha="center", va="center", size=8)
    axes.plot(
        [],
        [],
        color=GREY,
        linewidth=0.8,
        label="Kaplan-Meier"
        if len(fit.model.equations[fit.roles.outcome].causes) == 1 or cause is None
        else "Aalen-Johansen",
    )
    axes.legend(frameon=False, fontsize=8)
    axes.set(
        xticks=ticks,
        xlabel=label(phrases.name.axis(fit.roles.outcome), 70),
        ylabel=label(_quantity(phrases), 45),
    )
    axes.tick_params(labelsize=8, labelbottom=True)
    axes.spines[["top", "right"]].set_visible(False)
    table.set_yticks(range(len(arms)), [label(arm, 24, 1) for arm in arms], size=8)
    table.set(ylim=(len(arms) - 0.5, -0.5), frame_on=False)
    table.set_title("number at risk", size=8, loc="left")
    table.tick_params(length=0, labelbottom=False)
    return figure
