"""The effects, each as a contrast of worlds."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, combinations, pairwise

from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.world import (
    Estimand,
    FromColumn,
    Group,
    Labels,
    Treatment,
    World,
    contrast_in_words,
    difference,
    signed,
)
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.roles import Roles

# key, title, title after "interventional", then each of the two worlds as (the outcome's arm, the mediators' arm)
_DECOMPOSITION = (
    ("te", "total effect", "total effect", (1, 1), (0, 0)),
    ("pnde", "natural direct effect (NDE)", "direct effect", (1, 0), (0, 0)),
    ("tnie", "natural indirect effect (NIE)", "indirect effect", (1, 1), (1, 0)),
    ("tnde", "total direct effect", "total direct effect", (1, 1), (0, 1)),
    ("pnie", "pure indirect effect", "pure indirect effect", (0, 1), (0, 0)),
)
_DISPARITY = (
    ("te", "disparity", "Y(1)", "Y(0)"),
    ("pnde", "disparity that would remain", "Y(1, G(0))", "Y(0)"),
    ("tnie", "disparity that would close", "Y(1)", "Y(1, G(0))"),
)
ALL_ROUTES = "all via together"
MAX_COMPARED = 4  # mediators or blocks. With more, their pairwise differences are left out
POLICY = FromColumn("<policy>")  # the treatment that a policy gives to each row


def sides(roles: Roles, arms: Arms) -> tuple[Treatment, Treatment]:
    """What the equations see under control, and under treatment."""
    if arms.is_shift:
        return FromColumn(roles.treatment, arms.control), FromColumn(roles.treatment, arms.treated)
    return arms.control, arms.treated


def under(roles: Roles, arm: Treatment, but: Mapping[str, Treatment] = {}) -> World:
    """Return the world in which every equation sees `arm`, except those to which `but` gives another value.

    At a front door the outcome keeps each row's observed treatment, which stands for the hidden confounder.
    """
    exceptions = dict(but)
    if roles.front_door:
        exceptions[roles.outcome] = FromColumn(roles.treatment)
    return World.under(arm, roles.modelled, exceptions)


def split_effects(
    roles: Roles, arms: Arms, disparity: bool = False, confounded: bool = False
) -> dict[str, Estimand]:
    """The natural effects or, where a post-treatment confounder rules them out, the interventional ones.

    The result is keyed by the natural effects' names. A disparity's mediators are drawn afresh, but each person's own
    give the same mean for less work, unless their noise is `confounded` with the outcome's.
    """
    value = sides(roles, arms)
    drawn = bool(roles.post_treatment) or (disparity and confounded)

    def world(outer: int, inner: int) -> World:
        if drawn:
            return replace(under(roles, value[outer]), drawn=((roles.mediators, value[inner]),))
        return under(roles, value[outer], dict.fromkeys(roles.mediators, value[inner]))

    if disparity:
        # The groups stay as they are, and only the mediators are drawn (Jackson and VanderWeele, 2018).
        worlds = {"Y(0)": under(roles, value[0]), "Y(1, G(0))": world(1, 0), "Y(1)": under(roles, value[1])}
        return {
            key: difference(Key(key, disparity=True), title, (first, second), worlds[first], worlds[second])
            for key, title, first, second in _DISPARITY
        }
    mediators = "G" if drawn else "M"

    def label(outer: int, inner: int) -> str:
        return f"Y({outer}, {mediators}({inner}))"

    effects = {}
    for key, natural_title, interventional_title, first, second in _DECOMPOSITION:
        title = f"interventional {interventional_title}" if drawn else natural_title
        labels = (label(*first), label(*second))
        effects[key] = difference(
            Key(key, interventional=drawn), title, labels, world(*first), world(*second)
        )
    return effects


def total_effect(roles: Roles, arms: Arms, later: Mapping[str, Arms] = {}) -> Estimand:
    """`later` has the values of a plan's other treatments."""
    control, treated = (under(roles, arm) for arm in sides(roles, arms))
    control = replace(control, fixed=tuple((name, values.control) for name, values in later.items()))
    treated = replace(treated, fixed=tuple((name, values.treated) for name, values in later.items()))
    return difference(Key("te"), "total effect", ("Y(1)", "Y(0)"), treated, control)


def effect_on_treated(total: Estimand) -> Estimand:
    labels = ("Y(1)", "Y(0), given treatment 1")
    return Estimand(
        Key("ett"), "effect on the treated", contrast_in_words(labels), total.signs, labels=labels
    )


def policy_effect(roles: Roles, total: Estimand, rule: str) -> Estimand:
    title = f"effect of treating those with {rule} rather than nobody"
    return difference(Key("te", "policy"), title, ("Y(policy)", "Y(0)"), under(roles, POLICY), total.baseline)


def world_means(total: Estimand, indirect: Estimand | None = None) -> list[Estimand]:
    """The worlds that the total effect passes through, from control to treatment."""
    treated, *control = _means_of(total)
    between = _means_of(indirect)[1:] if indirect else []
    return [*control, *between, treated]


def _means_of(effect: Estimand) -> list[Estimand]:
    return [
        Estimand(Key("mean", label), "mean in one world", label, {world: 1}, "mean", is_world_mean=True)
        for world, label in zip(effect.signs, effect.labels or (), strict=False)
    ]


def controlled_effects(
    roles: Roles,
    arms: Arms,
    settings: Mapping[str, Mapping[str, float]],
    split: Mapping[str, Estimand],
    as_ratio: bool,
) -> list[Estimand]:
    """A controlled direct effect for each labelled setting and, if one sets every mediator, the four-way split."""
    drawn = bool(roles.post_treatment)
    control, treated = (under(roles, arm) for arm in sides(roles, arms))
    estimands: list[Estimand] = []
    with_all_fixed: list[Estimand] = []  # the controlled direct effects that set every mediator
    for label, values in settings.items():
        fixed = tuple(values.items())
        direct = difference(
            Key("cde", label),
            "controlled direct effect",
            ("Y(1, m)", "Y(0, m)"),
            replace(treated, fixed=fixed),
            replace(control, fixed=fixed),
        )
        estimands.append(direct)
        if values.keys() == set(roles.mediators):
            reference_interaction = difference(
                Key("int_ref", label, drawn), "interaction only", ("pnde", "cde"), split["pnde"], direct
            )
            estimands.append(replace(reference_interaction, kind="excess"))
            with_all_fixed.append(direct)
    if not with_all_fixed:
        return estimands
    mediated_interaction = difference(
        Key("int_med", interventional=drawn),
        "interaction and mediation",
        ("tnie", "pnie"),
        split["tnie"],
        split["pnie"],
    )
    estimands.append(replace(mediated_interaction, kind="excess"))
    if as_ratio:  # ratios multiply, so the other parts need an additive form too
        for part in (*with_all_fixed, split["pnie"], split["te"]):
            key = replace(part.key, excess=True)
            estimands.append(replace(part, key=key, title=f"{part.title}, as an excess", kind="excess"))
    return estimands


def via_paths(roles: Roles, model: StructuralModel) -> dict[str, Group]:
    """Name each mediator or block, and then its cluster mean if that moves, with the nodes concerned."""
    paths: dict[str, Group] = {}
    for name, members in roles.routes.items():
        paths[name] = members
        means = tuple(mean for mean, mediator in model.moving_means.items() if mediator in members)
        if means:
            paths[f"mean({name})"] = means
    return paths


def via_effects(roles: Roles, arms: Arms, indirect: Estimand, model: StructuralModel) -> list[Estimand]:
    """The effect through each mediator's own distribution."""
    paths = via_paths(roles, model)
    outcome = model.equations[roles.outcome]
    parents = {
        parent for name in (*roles.post_treatment, roles.outcome) for parent in model.equations[name].parents
    }
    active_paths = {name: nodes for name, nodes in paths.items() if set(nodes) & parents}
    confounder_reads_mediator = any(
        set(model.equations[name].parents) & set(roles.mediators) for name in roles.post_treatment
    )
    control, treated = sides(roles, arms)
    treated_world = under(roles, treated)
    row_variables = set(model.generated[:-1]) - model.cluster_effects.keys()
    is_sum_of_parts = not confounder_reads_mediator and outcome.splits_by(row_variables)

    def world(at_control: str | None) -> World:
        """Draw each mediator independently: the one that is named as under control, the others as under treatment."""
        drawn = tuple(
            (nodes, control if name == at_control else treated) for name, nodes in active_paths.items()
        )
        return replace(treated_world, drawn=drawn)

    def signs(name: str) -> dict[World, int]:
        if is_sum_of_parts:  # the effect through a mediator is then the indirect effect on its terms alone
            return {replace(whole, part=paths[name]): sign for whole, sign in indirect.signs.items()}
        return signed((1, world(None)), (-1, world(name)))

    parts = [
        Estimand(
            Key("via", name),
            f"{'part' if indirect.key.disparity else 'effect'} through {name}",
            "its distribution moves from 0 to 1",
            signs(name),
        )
        for name in paths
    ]
    # Where the mediators' effects add up, their dependence carries nothing, and there is nothing to simulate.
    moving = {node for nodes in paths.values() for node in nodes}
    if indirect.key.disparity:
        moving.update(roles.post_treatment)
    remainder: dict[World, int] = {}
    if not outcome.is_additive_in(moving) or confounder_reads_mediator:
        remainder = signed((1, indirect), *((-1, part) for part in parts))
    labels = (str(indirect.key), ALL_ROUTES)
    through_dependence = Estimand(
        Key("via_remainder"), "through their dependence", contrast_in_words(labels), remainder, labels=labels
    )
    return [*parts, through_dependence, *_differences(roles, parts)]


def compared_routes(roles: Roles) -> list[tuple[str, str]]:
    return list(combinations(roles.routes, 2)) if len(roles.routes) <= MAX_COMPARED else []


def difference_names(name: str, first: str, second: str) -> tuple[Key, str, Labels]:
    return (
        Key(name, first, versus=second),
        "difference between mediators",
        (f"{name}[{first}]", f"{name}[{second}]"),
    )


def _differences(roles: Roles, parts: list[Estimand]) -> list[Estimand]:
    by_route = {part.key.of: part for part in parts}
    differences = []
    for first, second in compared_routes(roles):
        key, title, labels = difference_names(by_route[first].key.name, first, second)
        differences.append(difference(key, title, labels, by_route[first], by_route[second]))
    return differences


def path_effects(roles: Roles, arms: Arms) -> list[Estimand]:
    """The path-specific effects of ordered mediators.

    Starting from Y(1, M(0)), the mediators' equations switch to the treated value one at a time, from last to first.
    """
    control, treated = sides(roles, arms)
    worlds = [
        under(roles, treated, dict.fromkeys(roles.mediators[:count], control))
        for count in accumulate(map(len, roles.routes.values()), initial=0)
    ]
    paths = [
        Estimand(
            Key("path", name),
            "path-specific effect",
            f"paths that start with {name}",
            signed((1, switched), (-1, not_switched)),
        )
        for name, (switched, not_switched) in zip(roles.routes, pairwise(worlds), strict=True)
    ]
    return paths + _differences(roles, paths)


def written_effects(worlds: Mapping[str, World]) -> list[Estimand]:
    """The outcome's mean in each world that the user wrote, and each later one against the first."""
    labels = list(worlds)
    means = [
        Estimand(Key("mean", label), "mean in a stated world", "", {worlds[label]: 1}, "mean")
        for label in labels
    ]
    return means + [
        difference(
            Key("effect", label),
            "effect of a stated world",
            (label, labels[0]),
            worlds[label],
            worlds[labels[0]],
        )
        for label in labels[1:]
    ]


def share_of_compliers(instrument: str) -> Estimand:
    return Estimand(Key("compliers"), "share of compliers", f"those whom {instrument} moves", {})
