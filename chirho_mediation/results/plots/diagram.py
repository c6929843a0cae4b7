"""The causal diagram, with the effects on it.

Everything between treatment and outcome stands in one column, and arrows meet boxes at their sides. So arrows run
only through the gaps between columns, and none passes behind a box.
"""

from typing import Any

from matplotlib.patches import FancyArrowPatch, Rectangle

from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.plots.canvas import GREY, INK, Canvas, label
from chirho_mediation.results.text import estimate_with_interval
from chirho_mediation.results.wording import headline
from chirho_mediation.worlds.answer import Answer

WIDTH, ROW = 9.0, 0.78  # inches
LEFT, MIDDLE, RIGHT = (0.1, 1.9), (3.1, 5.9), (7.1, 8.9)
MAX_ARCS = 10


def diagram(fit: Fit, answer: Answer) -> Canvas:
    roles, (main, tags) = fit.roles, headline(answer)
    parents = {name: equation.parents for name, equation in fit.model.equations.items()} or (
        dict.fromkeys(roles.mediators, (roles.treatment,))
        | {roles.outcome: (roles.treatment, *roles.mediators)}
    )
    between = roles.modelled[:-1]
    floor, top = -1.9 if roles.covariates else -0.9, 0.75 + ROW * len(between)
    figure = Canvas(figsize=(WIDTH, top + 0.95 - floor))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(floor, top + 0.95))
    axes.set_axis_off()

    def figures(key: str) -> str:
        return estimate_with_interval(main[key])

    height = {name: top - ROW * (position + 0.5) for position, name in enumerate(between)}
    _box(axes, LEFT, 0, label(roles.treatment, 20))
    _box(axes, RIGHT, 0, label(roles.outcome, 20))
    for name in between:
        via = answer.effects.get(f"via[{name}]{tags}")
        more = (
            estimate_with_interval(via)
            if via
            else "confounder, after treatment"
            if name in roles.post_treatment
            else ""
        )
        if shared := answer.effects.get(f"via[mean({name})]{tags}"):
            more = f"own {more}\ncluster's {estimate_with_interval(shared)}"
        _box(
            axes,
            MIDDLE,
            height[name],
            f"{label(name, 34, 2)}\n{more}".strip(),
            "--" if name in roles.post_treatment else "-",
        )
        if roles.treatment in parents[name]:
            _arrow(axes, (LEFT[1], 0.2), (MIDDLE[0], height[name]))
        if name in (fit.model.moving_means.get(parent, parent) for parent in parents[roles.outcome]):
            _arrow(axes, (MIDDLE[1], height[name]), (RIGHT[0], 0.2))
    arcs = [(cause, name) for name in between for cause in parents[name] if cause in between]
    for cause, name in arcs if len(arcs) <= MAX_ARCS else ():
        bend = -min(0.6, 1.2 / (height[cause] - height[name]))
        _arrow(axes, (MIDDLE[1], height[cause] - 0.15), (MIDDLE[1], height[name] + 0.15), GREY, bend)
    if roles.treatment in parents[roles.outcome]:
        _arrow(axes, (LEFT[1], 0), (RIGHT[0], 0))
    centre = sum(MIDDLE) / 2
    axes.text(centre - 0.9, -0.1, f"direct {figures('pnde')}", ha="center", va="top", size=9)
    dependence = f" ({len(arcs)} arrows between mediators are not drawn)" if len(arcs) > MAX_ARCS else ""
    axes.text(centre, top + 0.1, f"indirect {figures('tnie')}{dependence}", ha="center", size=9)
    axes.text(
        centre,
        top + 0.55,
        label(f"total {figures('te')} {tags}", 100, 1),
        ha="center",
        size=10,
        weight="bold",
    )
    if roles.covariates:
        _box(axes, (2.2, 6.8), -1.35, label(listing(roles.covariates, 8), 58), ":")
        for start, end in (
            ((2.2, -1.35), (1.0, -0.32)),
            ((6.8, -1.35), (8.0, -0.32)),
            ((5.7, -1.03), (5.7, min(height.values()) - 0.32)),
        ):
            _arrow(axes, start, end, GREY)
    return figure


def _box(axes: Any, sides: tuple[float, float], height: float, text: str, line: str = "-") -> None:
    axes.add_patch(
        Rectangle(
            (sides[0], height - 0.32),
            sides[1] - sides[0],
            0.64,
            facecolor="white",
            edgecolor=INK,
            linestyle=line,
        )
    )
    axes.text(sum(sides) / 2, height, text, ha="center", va="center", size=9)


def _arrow(
    axes: Any, start: tuple[float, float], end: tuple[float, float], shade: str = INK, bend: float = 0.0
) -> None:
    style = {
        "arrowstyle": "-|>",
        "mutation_scale": 10,
        "linewidth": 0.8,
        "connectionstyle": f"arc3,rad={bend}",
    }
    axes.add_patch(FancyArrowPatch(start, end, color=shade, **style))  # type: ignore[arg-type]
