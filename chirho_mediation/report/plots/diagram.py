"""The diagram of the model that was fitted, with its path coefficients and the effects that were asked for.

A few variables that cause one another stand on an arch, and any others in one column, so that no arrow between them
passes behind a box. All that is not caused stands below.
"""

from textwrap import wrap

import numpy as np

from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.arrows import Arrow, arrows
from chirho_mediation.report.main_effects import headline
from chirho_mediation.report.numbers import decimals_for, fixed, plain
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.report.plots.canvas import GREY, INK, Canvas, label
from chirho_mediation.report.plots.sketch import Box, Link, Sketch, between
from chirho_mediation.report.wording import levels_sentence

MAX_ARCH, MAX_COLUMN, MAX_ARCS, MAX_MODERATORS, MAX_ITEMS = 4, 12, 10, 3, 6
WIDTH, HEIGHT, ITEM = 1.9, 0.7, (0.78, 0.36)  # inches
RADII = (3.8, 4.4, 5.0, 6.3)  # of an arch whose chords clear that many boxes


def diagram(fit: Fit, phrases: Phrases) -> Canvas:
    return _Diagram(fit, phrases).drawn()


class _Diagram:
    def __init__(self, fit: Fit, phrases: Phrases) -> None:
        self.fit, self.phrases, self.answer, self.roles, self.sketch = (
            fit,
            phrases,
            phrases.answer,
            fit.roles,
            Sketch(),
        )
        self.main, roles = headline(self.answer)[0], fit.roles
        self.tags = self.main["te"].key.suffix
        self.between = self._shown()
        ends = (roles.treatment, *self.between, roles.outcome)
        self.every = (
            list(arrows(fit.model, fit.table, fit.draws))
            or [  # with no equations, nothing is ruled out
                Arrow(cause, effect, (), None)
                for n, effect in enumerate(ends[1:])
                for cause in (*ends[: n + 1], *roles.covariates)
            ]
        )
        self.paths = [a for a in self.every if a.cause in ends and a.effect in ends]
        self.inner = [a for a in self.paths if a.cause in self.between and a.effect in self.between]
        self.is_arch = len(self.between) == 1 or (bool(self.inner) and len(self.between) <= MAX_ARCH)
        self.radius = RADII[len(self.between) - 1 if self.is_arch else 0]
        self.boxes, self.notes = self._boxes(), list[str]()

    def drawn(self) -> Canvas:
        groups = self.roles.treatment if self.answer.question.disparity else None
        links = {
            a[:2]: link._replace(has_head=a.cause != groups) for a in self.paths if (link := self._link(a))
        }
        self.sketch.boxes += self.boxes.values()
        self.sketch.links += links.values()
        self._below(links)
        for name in (name for name in self.roles.latent if name in self.boxes):
            self._items(self.boxes[name], self.roles.latent[name], 1 if name in self.between else -1)
        phrases, total = self.phrases, self.main["te"]
        indexes = [
            e for e in self.answer.effects.values() if e.key.name == "index" and e.key.tags == total.key.tags
        ]
        heading = [
            "; ".join(f"{phrases.title(effect)} {phrases.cell(effect)}" for effect in line)
            for line in ([total], [self.main["pnde"], self.main["tnie"]], indexes[:1])
            if line
        ]
        where = ", ".join(
            filter(None, (phrases.people, phrases.tags(t for t in total.key.tags if t.kind in ("group",))))
        )
        said = [
            f"For {phrases.contrast(phrases.arms(total.key))}{f', {where}' * bool(where)}. The figures are "
            f"{phrases.scale([phrases.readout(total.key)])}, with {phrases.interval}s.",
        ]
        if any(link.text for link in links.values()):
            said += [
                "Arrows carry their coefficients, in the variables' own units and through each equation's link.",
                levels_sentence(self.fit, phrases, self.boxes),
            ]
        if total.key.disparity:
            said.append("A line without a head is a difference between the groups.")
        lines = wrap(" ".join(filter(None, [*said, *self.notes])), int(30 * self.radius))
        return self.sketch.drawn(heading, [line.replace("$", r"\$") for line in lines])

    def _shown(self) -> list[str]:
        """Of very many mediators, keep those that carry most."""
        names = list(self.roles.modelled[:-1])
        sizes = {
            name: abs(getattr(self.answer.effects.get(f"via[{name}]{self.tags}"), "mean", 0) or 0)
            for name in names
        }
        kept = set(sorted(names, key=lambda name: -sizes[name])[:MAX_COLUMN])
        return [name for name in names if name in kept]

    def _boxes(self) -> dict[str, Box]:
        roles, count = self.roles, len(self.between)
        places = {roles.treatment: (-self.radius, 0.0), roles.outcome: (self.radius, 0.0)}
        height = 0.3
        for number, name in enumerate(self.between if self.is_arch else self.between[::-1], 1):
            angle, squash = np.pi * number / (count + 1), min(0.3 + 0.2 * count, 1)
            height += 0.9
            places[name] = (
                (-self.radius * np.cos(angle), squash * self.radius * np.sin(angle))
                if self.is_arch
                else (0, height)
            )
            height += 0.8 * bool(roles.latent.get(name))
        return {
            name: Box(
                *place,
                WIDTH
                * (
                    1.25
                    if name in self.between and (len(self.between) > 1 or "\n" in self._text(name))
                    else 1
                ),
                HEIGHT,
                self._text(name),
                "--" if name in roles.post_treatment else "-",
                name in roles.latent,
            )
            for name, place in places.items()
        }

    def _text(self, name: str) -> str:
        kind = "path" if self.answer.question.ordered else "via"
        own, shared = (self.answer.effects.get(f"{kind}[{of}]{self.tags}") for of in (name, f"mean({name})"))
        lines = (
            [f"{kind} {self.phrases.cell(own)}"]
            if own
            else ["confounder"] * (name in self.roles.post_treatment)
        )
        if own and shared:
            lines = [f"own {self.phrases.cell(own)}", f"cluster {self.phrases.cell(shared)}"]
        return "\n".join([label(self.phrases.name(name), 24, 3 - len(lines)), *lines])

    def _link(self, arrow: Arrow) -> Link | None:
        roles, cause, effect = self.roles, self.boxes[arrow.cause], self.boxes[arrow.effect]
        if roles.front_door and (arrow.cause, arrow.effect) == (roles.treatment, roles.outcome):
            self.notes.append("The dotted line stands for a hidden common cause.")
            return Link(*between(cause, effect), GREY, line=":")
        if self.is_arch:
            skips = (
                arrow not in self.inner and len(self.between) > 1 and abs(cause.x - effect.x) > self.radius
            )
            along = (
                0.5 if not skips or effect.y == cause.y else 0.3 if arrow.cause == roles.treatment else 0.7
            )
            return Link(*between(cause, effect), INK, _slope(arrow, self.phrases), along=along)
        if arrow in self.inner:
            if len(self.inner) > MAX_ARCS:
                self.notes = [f"The {len(self.inner)} arrows between the mediators are not drawn."]
                return None
            start, end = (
                np.array([box.x + box.width / 2, box.y + lift])
                for box, lift in ((cause, -0.15), (effect, 0.15))
            )
            return Link(start, end, GREY, bend=-min(0.6, 1.2 / (cause.y - effect.y)))
        start, end = (
            np.array([box.x + side * box.width / 2, box.y + 0.2 * (not box.y) * bool(cause.y or effect.y)])
            for box, side in ((cause, 1), (effect, -1))
        )
        along = 0.5 if cause.y == effect.y else 0.68 if effect.y else 0.32
        return Link(start, end, INK, _slope(arrow, self.phrases), along=along)

    def _below(self, links: dict[tuple[str, str], Link]) -> None:
        """The instrument, the moderators, latent covariates and then the other covariates, from left to right."""
        roles, readers = self.roles, dict[str, list[str]]()
        for arrow in (a for a in self.every if a.cause in roles.covariates and a.effect in self.boxes):
            readers.setdefault(arrow.cause, []).append(arrow.effect)
        moderators = [name for name in readers if any(name in a.moderators for a in self.paths)]
        if len(moderators) > MAX_MODERATORS:
            self.notes.append(f"Paths vary with {self.phrases.names(moderators, 12)}.")
            moderators = []
        apart = list(dict.fromkeys([*moderators, *(name for name in readers if name in roles.latent)]))
        others = [name for name in readers if name not in apart]
        groups = [[name] for name in apart] + [others] * bool(others)
        widths = [
            2.6 if roles.latent.get(group[0]) else 1.5 if group[0] in apart else 2.8 for group in groups
        ]
        lefts = np.cumsum([0, *widths]) + 0.3 * np.arange(len(widths) + 1)
        depth = -1.4 - 0.8 * any(roles.latent.get(name) for name in (roles.treatment, roles.outcome))
        for group, width, left in zip(groups, widths, lefts, strict=False):
            name, x = group[0], left + width / 2 - (lefts[-1] - 0.3) / 2
            box = Box(
                x,
                depth,
                min(width, WIDTH) if name in apart else width,
                HEIGHT,
                label(listing(map(self.phrases.name, group), 8), int(13 * min(width, 2.8))),
                "-" if name in apart else ":",
                name in roles.latent,
            )
            self.sketch.boxes.append(box)
            for effect in dict.fromkeys(effect for each in group for effect in readers[each]):
                if self.is_arch or effect in (self.between[-1], roles.outcome):
                    self.sketch.links.append(Link(*between(box, self.boxes[effect]), GREY))
            for arrow in (
                a for a in self.paths if name in a.moderators and name in moderators and a[:2] in links
            ):
                point = links[arrow[:2]].at(0.2 if links[arrow[:2]].along >= 0.5 else 0.8)
                self.sketch.links.append(Link(box.edge(tuple(point)), point, INK, line="--"))
            self._items(box, roles.latent.get(name, ()), -1)
        self.notes += ["A dashed arrow moderates the path that it meets."] * bool(moderators)
        self.notes += ["A grey arrow to the lowest mediator stands for those to the others too."] * (
            not self.is_arch and any(self.between[-1] in effects for effects in readers.values())
        )
        if hidden := len(roles.modelled) - 1 - len(self.between):
            self.notes.append(f"{hidden:,} mediators that carry less are not drawn.")
        if roles.instrument:
            self.sketch.boxes.append(
                box := Box(-self.radius, depth, 1.5, HEIGHT, label(self.phrases.name(roles.instrument), 19))
            )
            self.sketch.links.append(Link(*between(box, self.boxes[roles.treatment])))

    def _items(self, box: Box, items: tuple[str, ...], side: int) -> None:
        names = (
            [*items[: MAX_ITEMS - 1], f"{len(items) - MAX_ITEMS + 1} more"]
            if len(items) > MAX_ITEMS
            else items
        )
        for number, name in enumerate(names):
            item = Box(
                box.x + (number - (len(names) - 1) / 2) * (ITEM[0] + 0.06),
                box.y + side * 0.85,
                *ITEM,
                label(self.phrases.name(name), 12, 2),
            )
            self.sketch.boxes.append(item)
            top = np.array([item.x, item.y - side * item.height / 2])
            self.sketch.links.append(Link(box.edge(tuple(top)), top, GREY))


def _slope(arrow: Arrow, phrases: Phrases) -> str:
    """Write a slope as `0.41 + 0.05 age`, where that is short. One of two arms is that of the treated one."""
    if arrow.slope is None or len(arrow.slope) > 3 or any("(" in name for name in arrow.slope):
        return ""
    arms, treatment = phrases.answer.contrasts[0], phrases.table[phrases.roles.treatment]
    is_reversed = (
        arrow.cause == treatment.name and len(treatment.distinct) == 2 and arms.treated < arms.control
    )

    def said(part: str) -> str:
        name, _, level = part.removesuffix("]").partition("[")
        is_level = level and part not in phrases.table.columns
        return f"if {phrases.name(name)} = {level}" if is_level else phrases.name(part)

    terms = (
        f"{_coefficient(-x if is_reversed else x)} "
        + label(" ".join(map(said, [name] if name in phrases.table.columns else name.split(":"))), 26, 1)
        for name, x in sorted(arrow.slope.items())
    )
    return "\n+ ".join(map(str.strip, terms)).replace("\n+ -", "\n- ")


def _coefficient(draws: np.ndarray) -> str:
    """No interval stands beside it, so it keeps a digit, and its sign, however uncertain it is."""
    mean = float(draws.mean())
    decimals = decimals_for(2 * draws.std(), mean)
    return fixed(mean, decimals) if decimals is None or round(mean, decimals) else plain(mean, 1)
