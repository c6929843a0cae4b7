"""The diagram of the model that was fitted, with its path coefficients and the effects that were asked for.

A few variables that cause one another stand on an arch, and any others in one column, so that no arrow between them
passes behind a box. All that is not caused stands below.
"""

from collections.abc import Iterator, Sequence
from textwrap import wrap

import numpy as np

from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.probable_terms import without_improbable
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.arrows import Arrow, arrows
from chirho_mediation.model.coefficients import RawFactor
from chirho_mediation.report.main_effects import effects_named, headline
from chirho_mediation.report.numbers import decimals_for, fixed, plain
from chirho_mediation.report.phrases import MAX_LISTED_COVARIATES, Phrases, with_commas
from chirho_mediation.report.plots.canvas import GREY, INK, Canvas, escaped, label
from chirho_mediation.report.plots.sketch import Box, Link, Point, Sketch, between
from chirho_mediation.report.wording import levels_sentence
from chirho_mediation.study.clusters import SIZE

# With more than these, the diagram could not be read.
MAX_BOXES_ON_ARCH = 4
MAX_BOXES_IN_COLUMN = 12
MAX_ARROWS_WITHIN_COLUMN = 10
MAX_MODERATOR_BOXES = 3
MAX_ITEM_BOXES = 6  # for each latent variable
MAX_SLOPE_TERMS = 3  # written on one arrow

# Sizes are in inches.
BOX_WIDTH = 1.9
BOX_HEIGHT = 0.7
SMALL_BOX_WIDTH = 1.5  # for a moderator or an instrument
ITEM_WIDTH = 0.78
ITEM_HEIGHT = 0.36
ITEM_ROW_HEIGHT = 0.8  # the room that a latent variable's items take above or below it
BOX_GAP = 0.3  # between the boxes of the bottom row
ARCH_RADII = (3.8, 4.4, 5.0, 6.3)  # of an arch whose chords clear one, two, three or four boxes

Links = dict[tuple[str, str], Link]  # by cause and effect


def diagram(fit: Fit, phrases: Phrases) -> Canvas:
    return _Diagram(without_improbable(fit), phrases).drawn()


class _Diagram:
    """The treatment stands at (-radius, 0) and the outcome at (radius, 0), with the intermediate variables above."""

    def __init__(self, fit: Fit, phrases: Phrases) -> None:
        self.fit = fit
        self.phrases = phrases
        self.answer = phrases.answer
        self.roles = fit.roles
        self.main = headline(self.answer)
        self.intermediates = self._intermediates()
        variables = (self.roles.treatment, *self.intermediates, self.roles.outcome)
        self.arrows = list(arrows(fit.model, fit.table, fit.draws)) or self._possible_arrows(variables)
        if fit.roles.pooled and len(fit.roles.mediators) > 1:  # no one slope belongs to their several sums
            self.arrows = [arrow._replace(moderators=(), slope=None) for arrow in self.arrows]
        self.paths = self._arrows_among(variables)
        self.inner_paths = self._arrows_among(self.intermediates)
        count = len(self.intermediates)
        self.is_arch = count == 1 or (bool(self.inner_paths) and count <= MAX_BOXES_ON_ARCH)
        self.radius = ARCH_RADII[count - 1] if self.is_arch else ARCH_RADII[0]
        self.boxes = {name: self._box(name, centre) for name, centre in self._centres().items()}
        self.sketch = Sketch()
        self.notes: list[str] = []

    def drawn(self) -> Canvas:
        links = self._path_links()
        self.sketch.boxes += self.boxes.values()
        self.sketch.links += links.values()
        self._add_covariates(links)
        hidden_count = len(self.roles.modelled[:-1]) - len(self.intermediates)
        if hidden_count and not self.roles.pooled:
            self.notes.append(f"{hidden_count:,} mediators that carry less are not drawn.")
        self._add_instrument()
        for name, items in self.roles.latent.items():
            if name in self.boxes:
                self._add_items(self.boxes[name], items, is_above=name in self.intermediates)
        return self.sketch.drawn(self._heading(), self._footing(links))

    def _heading(self) -> list[str]:
        total = self.main["te"]
        lines = [[total], [self.main["pnde"], self.main["tnie"]]]
        indexes = [index for index in effects_named(self.answer, "index") if index.key.tags == total.key.tags]
        if indexes:
            lines.append([indexes[0]])
        return [
            "; ".join(f"{self.phrases.title(effect)} {self.phrases.cell(effect)}" for effect in line)
            for line in lines
        ]

    def _footing(self, links: Links) -> list[str]:
        phrases = self.phrases
        key = self.main["te"].key
        group = phrases.tags(tag for tag in key.tags if tag.kind == "group")
        subject = with_commas(phrases.contrast(phrases.arms(key)), phrases.people, group)
        scale = phrases.scale([phrases.readout(key)])
        sentences = [f"For {subject}. The figures are {scale}, with {phrases.interval}s."]
        if any(link.text for link in links.values()):
            sentences += [
                "Arrows carry their coefficients, in the variables' own units and through each equation's link.",
                levels_sentence(self.fit, phrases, self.boxes),
            ]
            if any(link.shade == INK and not link.text for link in links.values()):
                sentences.append("A bare arrow has no single slope.")
        if key.disparity:
            sentences.append("A line without a head is a difference between the groups.")
        text = " ".join(filter(None, [*sentences, *self.notes]))
        return [escaped(line) for line in wrap(text, int(30 * self.radius))]

    def _route_effect(self, kind: str, mediator: str) -> Effect | None:
        """The `via` or `path` effect of a mediator, for the contrast and the group that are drawn."""
        return self.answer.effects.get(f"{kind}[{mediator}]{self.main['te'].key.suffix}")

    def _intermediates(self) -> list[str]:
        """The variables between the treatment and the outcome. Of very many, keep those that carry most."""

        def size(name: str) -> float:
            effect = self._route_effect("via", name)
            return abs(effect.mean or 0) if effect else 0

        if self.roles.pooled:  # one box stands for all of their sums
            return list(self.roles.mediators[:1])
        names = self.roles.modelled[:-1]
        largest = sorted(names, key=size, reverse=True)[:MAX_BOXES_IN_COLUMN]
        return [name for name in names if name in largest]

    def _possible_arrows(self, variables: Sequence[str]) -> list[Arrow]:
        """With no equations nothing is ruled out, so each variable has arrows from all that come before it."""
        possible = []
        for position in range(1, len(variables)):
            causes = (*variables[:position], *self.roles.covariates)
            possible += [Arrow(cause, variables[position], (), None) for cause in causes]
        return possible

    def _arrows_among(self, names: Sequence[str]) -> list[Arrow]:
        return [arrow for arrow in self.arrows if arrow.cause in names and arrow.effect in names]

    def _centres(self) -> dict[str, Point]:
        centres = {self.roles.treatment: (-self.radius, 0.0), self.roles.outcome: (self.radius, 0.0)}
        if self.is_arch:
            count = len(self.intermediates)
            # An arch with few boxes is flatter than a half circle.
            height = min(0.3 + 0.2 * count, 1) * self.radius
            for number, name in enumerate(self.intermediates, 1):
                angle = np.pi * number / (count + 1)
                centres[name] = (-self.radius * np.cos(angle), height * np.sin(angle))
            return centres
        # The column is built from the bottom, so that the first variable is on top.
        y = 0.3
        for name in reversed(self.intermediates):
            y += 0.9
            centres[name] = (0, y)
            if self.roles.latent.get(name):
                y += ITEM_ROW_HEIGHT
        return centres

    def _box(self, name: str, centre: Point) -> Box:
        text = self._box_text(name)
        is_wide = name in self.intermediates and (len(self.intermediates) > 1 or "\n" in text)
        width = 1.25 * BOX_WIDTH if is_wide else BOX_WIDTH
        line = "--" if name in self.roles.post_treatment else "-"
        return Box(*centre, width, BOX_HEIGHT, text, line, is_round=name in self.roles.latent)

    def _box_text(self, name: str) -> str:
        """A variable's name and, under it, the effect that runs through it. A box has room for three lines."""
        kind = "path" if self.answer.question.ordered else "via"
        individual = self._route_effect(kind, name)
        of_cluster_mean = self._route_effect(kind, f"mean({name})")
        lines = []
        if individual and of_cluster_mean:
            lines = [f"own {self.phrases.cell(individual)}", f"cluster {self.phrases.cell(of_cluster_mean)}"]
        elif individual:
            lines = [f"{kind} {self.phrases.cell(individual)}"]
        elif name in self.roles.post_treatment:
            lines = ["confounder"]
        return "\n".join([label(self.phrases.name(name), 24, 3 - len(lines)), *lines])

    def _path_links(self) -> Links:
        """Lay out the arrows among the treatment, the intermediate variables and the outcome."""
        roles = self.roles
        is_crowded = not self.is_arch and len(self.inner_paths) > MAX_ARROWS_WITHIN_COLUMN
        links = {}
        for arrow in self.paths:
            if roles.front_door and (arrow.cause, arrow.effect) == (roles.treatment, roles.outcome):
                self.notes.append("The dotted line stands for a hidden common cause.")
                link = Link(*between(self.boxes[arrow.cause], self.boxes[arrow.effect]), GREY, line=":")
            elif self.is_arch:
                link = self._link_on_arch(arrow)
            elif arrow not in self.inner_paths:
                link = self._link_across(arrow)
            elif is_crowded:
                self.notes = [f"The {len(self.inner_paths)} arrows between the mediators are not drawn."]
                continue
            else:
                link = self._link_within_column(arrow)
            # The groups of a disparity are not taken to cause anything.
            if self.answer.question.disparity and arrow.cause == roles.treatment:
                link = link._replace(has_head=False)
            links[arrow.cause, arrow.effect] = link
        return links

    def _link_on_arch(self, arrow: Arrow) -> Link:
        cause = self.boxes[arrow.cause]
        effect = self.boxes[arrow.effect]
        is_long = len(self.intermediates) > 1 and abs(cause.x - effect.x) > self.radius
        # Long slanting arrows cross near the middle, so their text moves towards the treatment or the outcome.
        along = 0.5
        if is_long and arrow not in self.inner_paths and effect.y != cause.y:
            along = 0.3 if arrow.cause == self.roles.treatment else 0.7
        return Link(*between(cause, effect), INK, self._slope_text(arrow), along=along)

    def _link_within_column(self, arrow: Arrow) -> Link:
        """An arc on the right of the column."""
        cause = self.boxes[arrow.cause]
        effect = self.boxes[arrow.effect]
        start = np.array([cause.x + cause.width / 2, cause.y - 0.15])
        end = np.array([effect.x + effect.width / 2, effect.y + 0.15])
        return Link(start, end, GREY, bend=-min(0.6, 1.2 / (cause.y - effect.y)))

    def _link_across(self, arrow: Arrow) -> Link:
        """An arrow into the column, out of it or under it, from the right of one box to the left of another."""
        cause = self.boxes[arrow.cause]
        effect = self.boxes[arrow.effect]
        start = np.array([cause.x + cause.width / 2, cause.y])
        end = np.array([effect.x - effect.width / 2, effect.y])
        # An arrow of the column keeps above the direct one, and has its text near the column, where there is room.
        along = 0.5
        if arrow.effect in self.intermediates:
            start[1] += 0.2
            along = 0.68
        elif arrow.cause in self.intermediates:
            end[1] += 0.2
            along = 0.32
        return Link(start, end, INK, self._slope_text(arrow), along=along)

    def _slope_text(self, arrow: Arrow) -> str:
        return _slope(arrow, self.phrases)

    def _bottom_row_y(self) -> float:
        has_items = any(self.roles.latent.get(name) for name in (self.roles.treatment, self.roles.outcome))
        return -1.4 - ITEM_ROW_HEIGHT if has_items else -1.4

    def _add_covariates(self, links: Links) -> None:
        """Moderators and latent covariates get a box each, and all other covariates share one."""
        roles = self.roles
        children: dict[str, list[str]] = {}
        for arrow in self.arrows:
            if arrow.cause in roles.covariates and arrow.effect in self.boxes:
                children.setdefault(arrow.cause, []).append(arrow.effect)
        moderators = [name for name in children if any(name in arrow.moderators for arrow in self.paths)]
        if len(moderators) > MAX_MODERATOR_BOXES:
            self.notes.append(f"Paths vary with {self.phrases.names(moderators, MAX_LISTED_COVARIATES)}.")
            moderators = []
        latent = [name for name in children if name in roles.latent and name not in moderators]
        separate = [*moderators, *latent]
        others = [name for name in children if name not in separate]

        for names, box in self._covariate_boxes(separate, others):
            self.sketch.boxes.append(box)
            for child in dict.fromkeys(child for name in names for child in children[name]):
                # An arrow to a higher box of the column would pass behind the lower ones.
                if self.is_arch or child in (self.intermediates[-1], roles.outcome):
                    self.sketch.links.append(Link(*between(box, self.boxes[child]), GREY))
            if names[0] in moderators:
                self._add_moderation(names[0], box, links)
            self._add_items(box, roles.latent.get(names[0], ()), is_above=False)

        if moderators:
            self.notes.append("A dashed arrow moderates the path that it meets.")
        if not self.is_arch and any(self.intermediates[-1] in names for names in children.values()):
            self.notes.append("A grey arrow to the lowest mediator stands for those to the others too.")

    def _covariate_boxes(self, separate: list[str], others: list[str]) -> Iterator[tuple[list[str], Box]]:
        """Lay out the bottom row from left to right, centred under the diagram."""
        groups = [[name] for name in separate]
        # A latent variable needs room for its items.
        widths = [2.6 if self.roles.latent.get(name) else SMALL_BOX_WIDTH for name in separate]
        if others:
            groups.append(others)
            widths.append(2.8)
        lefts = np.cumsum([0, *widths]) + BOX_GAP * np.arange(len(widths) + 1)
        row_width = lefts[-1] - BOX_GAP
        y = self._bottom_row_y()
        for names, width, left in zip(groups, widths, lefts[:-1], strict=True):
            x = left + width / 2 - row_width / 2
            text = label(listing(map(self.phrases.name, names), 8), int(13 * width))
            if names is others:
                yield names, Box(x, y, width, BOX_HEIGHT, text, line=":")
            else:
                is_latent = names[0] in self.roles.latent
                yield names, Box(x, y, min(width, BOX_WIDTH), BOX_HEIGHT, text, is_round=is_latent)

    def _add_moderation(self, moderator: str, box: Box, links: Links) -> None:
        """Draw a dashed arrow to each path that the moderator changes, away from that path's text."""
        for arrow in self.paths:
            link = links.get((arrow.cause, arrow.effect))
            if link and moderator in arrow.moderators:
                point = link.at(0.2 if link.along >= 0.5 else 0.8)
                self.sketch.links.append(Link(box.edge(tuple(point)), point, INK, line="--"))

    def _add_instrument(self) -> None:
        if not self.roles.instrument:
            return
        text = label(self.phrases.name(self.roles.instrument), 19)
        box = Box(-self.radius, self._bottom_row_y(), SMALL_BOX_WIDTH, BOX_HEIGHT, text)
        self.sketch.boxes.append(box)
        self.sketch.links.append(Link(*between(box, self.boxes[self.roles.treatment])))

    def _add_items(self, box: Box, items: Sequence[str], is_above: bool) -> None:
        """Draw the items that measure a latent variable in a row above or below its box."""
        if len(items) > MAX_ITEM_BOXES:
            named = items[: MAX_ITEM_BOXES - 1]
            items = [*named, f"{len(items) - len(named)} more"]
        direction = 1 if is_above else -1
        y = box.y + direction * 0.85
        for position, name in enumerate(items):
            steps_from_middle = position - (len(items) - 1) / 2
            x = box.x + steps_from_middle * (ITEM_WIDTH + 0.06)
            self.sketch.boxes.append(
                Box(x, y, ITEM_WIDTH, ITEM_HEIGHT, label(self.phrases.name(name), 12, 2))
            )
            near_side = np.array([x, y - direction * ITEM_HEIGHT / 2])
            self.sketch.links.append(Link(box.edge(tuple(near_side)), near_side, GREY))


def _slope(arrow: Arrow, phrases: Phrases) -> str:
    """Write a slope as `0.41 + 0.05 age`, where that is short. One of two arms is that of the treated one."""
    if arrow.slope is None or len(arrow.slope) > MAX_SLOPE_TERMS:
        return ""
    if any(factor.column is None for term in arrow.slope for factor in term):
        return ""
    arms = phrases.answer.contrasts[0]
    treatment = phrases.table[phrases.roles.treatment]
    is_reversed = (
        arrow.cause == treatment.name and len(treatment.distinct) == 2 and arms.treated < arms.control
    )

    def in_words(factor: RawFactor) -> str:
        name = "cluster size" if factor.column == SIZE else phrases.name(str(factor.column))
        return name if factor.level is None else f"if {name} = {factor.level}"

    lines = []
    for term in sorted(arrow.slope, key=len):
        draws = -arrow.slope[term] if is_reversed else arrow.slope[term]
        moderators = label(" ".join(map(in_words, term)), 26, 1)
        lines.append(f"{_coefficient(draws)} {moderators}".strip())
    return "\n+ ".join(lines).replace("\n+ -", "\n- ")


def _coefficient(draws: np.ndarray) -> str:
    """No interval stands beside it, so it keeps a digit, and its sign, however uncertain it is."""
    mean = float(draws.mean())
    decimals = decimals_for(2 * draws.std(), mean)
    if decimals is not None and round(mean, decimals) == 0:
        return plain(mean, 1)
    return fixed(mean, decimals)
