"""Figures of a time to an event."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from chirho_mediation.checks.survival import at_risk, fitted_curve, follow_up, observed_curve, rows_by_arm
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.readouts import Readout, follow_up_range
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import answer
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.baseline import FollowUp
from chirho_mediation.report.main_effects import world_titles
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.report.plots.canvas import GREY, INK, STYLES, Canvas, label, panels
from chirho_mediation.report.plots.effects import band, figures_along, parts_of

EFFECT_TIMES = 16  # at which effects are computed. Each is another readout to integrate
FITTED_CURVE_TIMES = 60
MIN_AT_RISK = 10  # past the horizon, curves stop when an arm has fewer rows left


def _readouts(fit: Fit, asked: Answer, count: int) -> tuple[np.ndarray, list[Readout]]:
    """Return evenly spaced times from the start, and a readout at each of them but the first.

    They run to the last horizon, and further while every arm has enough rows at risk.
    """
    if asked.readouts[0].horizon is None:
        raise OptionError("this plot needs a time to an event, and a horizon")
    start, end, _ = follow_up_range(fit.table, fit.roles, asked.contrasts[:1])
    for rows in rows_by_arm(fit).values():
        longest = np.sort(follow_up(fit, rows).time)[-MIN_AT_RISK:]
        end = min(end, longest[0])
    last_horizon = max(readout.horizon or 0 for readout in asked.readouts)
    times = np.linspace(start, max(end, last_horizon), count + 1)
    readouts = [
        replace(asked.readouts[0], horizon=time, horizon_tag=str(number))
        for number, time in enumerate(times[1:].tolist())
    ]
    return times, readouts


def _along_time(fit: Fit, asked: Answer, scale: str) -> tuple[np.ndarray, list[list[Effect]]]:
    """Return the times and, for each effect and each world's risk, its value at each time but the first."""
    times, readouts = _readouts(fit, asked, EFFECT_TIMES)
    at_times = answer(fit, asked.question.bare().changed(scale=scale), readouts=readouts)
    by_key: dict[object, list[Effect]] = {}
    for effect in (*at_times.effects.values(), *at_times.means.values()):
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
    times, all_series = _along_time(fit, asked, "difference")
    # The first three are the worlds of the first contrast.
    worlds = [series for series in all_series if series[0].key.name == "risk"][:3]
    titles = world_titles(phrases, [series[0] for series in worlds])
    figure, (axes,) = panels(height=4)
    for effects, title, style in zip(worlds, titles, STYLES, strict=False):
        # Every risk is 0 at the start.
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
    times, all_series = _along_time(fit, asked, asked.question.scale)
    names = dict.fromkeys(("te", *parts_of(asked)))
    figure, grid = panels(len(names))
    for axes, name in zip(grid, names, strict=True):
        effects = next(series for series in all_series if series[0].key.name == name)
        band(axes, times[1:], figures_along(effects), effects[0].is_ratio)
        axes.set_title(phrases.noun(effects[0].key), size=10)
    figure.supxlabel(label(phrases.name.axis(fit.roles.outcome), 70), size=9)
    title = phrases.measure(asked.readouts[0])
    if asked.question.scale != "hazard_ratio":
        title += f", {_quantity(phrases)}"
    figure.supylabel(label(title, 45), size=9)
    return figure


def fitted_over_observed(fit: Fit, phrases: Phrases) -> Canvas:
    """Each arm's fitted curve over its nonparametric one, above a table of the numbers at risk."""
    times, readouts = _readouts(fit, phrases.answer, FITTED_CURVE_TIMES)
    cause = phrases.answer.readouts[0].cause
    arms = {
        arm.replace(fit.roles.treatment, phrases.name(fit.roles.treatment), 1): rows
        for arm, rows in rows_by_arm(fit).items()
    }
    follow_ups = {arm: follow_up(fit, rows) for arm, rows in arms.items()}
    figure = Canvas(figsize=(7.5, 4 + 0.25 * len(arms)), layout="constrained")
    axes, table = figure.subplots(2, height_ratios=[3.5, 0.25 * len(arms)], sharex=True)

    # Survival starts at 1, and the risk of one cause at 0.
    at_start = 1.0 if cause is None else 0.0
    for number, (arm, rows) in enumerate(arms.items()):
        event_times, observed = observed_curve(follow_ups[arm], cause, times[0])
        is_shown = event_times <= times[-1]
        step_times = np.r_[times[0], event_times[is_shown], times[-1]]
        steps = np.r_[at_start, observed[is_shown]]
        axes.step(step_times, np.r_[steps, steps[-1]], where="post", color=GREY, linewidth=0.8)
        fitted = np.r_[at_start, fitted_curve(fit, rows, readouts)]
        axes.plot(times, fitted, color=INK, linestyle=STYLES[number % len(STYLES)], label=label(arm))

    # An empty line gives the observed curves one entry in the legend.
    has_one_cause = len(fit.model.equations[fit.roles.outcome].causes) == 1
    estimator = "Kaplan-Meier" if has_one_cause or cause is None else "Aalen-Johansen"
    axes.plot([], [], color=GREY, linewidth=0.8, label=estimator)
    axes.legend(frameon=False, fontsize=8)
    ticks = [
        tick for tick in MaxNLocator(7).tick_values(times[0], times[-1]) if times[0] <= tick <= times[-1]
    ]
    axes.set(
        xticks=ticks,
        xlabel=label(phrases.name.axis(fit.roles.outcome), 70),
        ylabel=label(_quantity(phrases), 45),
    )
    axes.tick_params(labelsize=8, labelbottom=True)
    axes.spines[["top", "right"]].set_visible(False)
    _draw_numbers_at_risk(table, follow_ups, ticks, times[0])
    return figure


def _draw_numbers_at_risk(axes: Any, arms: dict[str, FollowUp], ticks: list[float], start: float) -> None:
    # Those who enter at the very start count there.
    earliest = np.nextafter(start, np.inf) if start > 0 else 0.0
    for line, rows in enumerate(arms.values()):
        counts = at_risk(rows, np.maximum(ticks, earliest), np.ones(len(rows.time)))
        for tick, count in zip(ticks, counts, strict=True):
            axes.text(tick, line, f"{count:,.0f}", ha="center", va="center", size=8)
    axes.set_yticks(range(len(arms)), [label(arm, 24, 1) for arm in arms], size=8)
    axes.set(ylim=(len(arms) - 0.5, -0.5), frame_on=False)
    axes.set_title("number at risk", size=8, loc="left")
    axes.tick_params(length=0, labelbottom=False)
