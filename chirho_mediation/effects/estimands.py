"""The effects, each as a contrast of worlds."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, combinations

from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.world import Estimand, FromColumn, Group, Treatment, World, difference, signed
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.roles import Roles

# key, title, then each of the two worlds as (the outcome's arm, the mediators' arm)
_SPLIT = (
    ("te", "total effect", (1, 1), (0, 0)),
    ("pnde", "natural direct effect (NDE)", (1, 0), (0, 0)),
    ("tnie", "natural indirect effect (NIE)", (1, 1), (1, 0)),
    ("tnde", "total direct effect", (1, 1), (0, 1)),
    ("pnie", "pure indirect effect", (0, 1), (0, 0)),
)
_DISPARITY = (
    ("te", "disparity", "Y(1)", "Y(0)"),
    ("pnde", "disparity that would remain", "Y(1, G(0))", "Y(0)"),
    ("tnie", "disparity that would close", "Y(1)", "Y(1, G(0))"),
)
MAX_COMPARED = 4  # mediators or blocks
POLICY = FromColumn("<policy>")  # the treatment that a policy gives to each row


def sides(roles: Roles, arms: Arms) -> tuple[Treatment, Treatment]:
    """What the equations see under control, and under treatment."""
    if arms.is_shift:
        return FromColumn(roles.treatment, arms.control), FromColumn(roles.treatment, arms.treated)
    return arms.control, arms.treated


def under(roles: Roles, arm: Treatment, but: Mapping[str, Treatment] = {}) -> World:
    """At a front door the outcome keeps each row's own treatment, which stands for their hidden cause."""
    own: dict[str, Treatment] = {roles.outcome: FromColumn(roles.treatment)} if roles.front_door else {}
    return World.under(arm, roles.modelled, {**but, **own})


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

    if (
        disparity
    ):  # the groups stay as they are, and only the mediators are drawn (Jackson and VanderWeele, 2018)
        worlds = {"Y(0)": under(roles, value[0]), "Y(1, G(0))": world(1, 0), "Y(1)": under(roles, value[1])}
        return {
            key: difference(
                Key(key, disparity=True), title, f"{first} - {second}", worlds[first], worlds[second]
            )
            for key, title, first, second in _DISPARITY
        }
    return {
        key: difference(
            Key(key, interventional=drawn),
            "interventional " + title.removeprefix("natural ").partition(" (")[0] if drawn else title,
            " - ".join(f"Y({outer}, {'G' if drawn else 'M'}({inner}))" for outer, inner in pair),
            *(world(*arms) for arms in pair),
        )
        for key, title, *pair in _SPLIT
    }


def total_effect(roles: Roles, arms: Arms, later: Mapping[str, Arms] = {}) -> Estimand:
    """`later` has the values of a plan's other treatments."""
    control, treated = (under(roles, arm) for arm in sides(roles, arms))
    control = replace(control, fixed=tuple((name, values.control) for name, values in later.items()))
    treated = replace(treated, fixed=tuple((name, values.treated) for name, values in later.items()))
    return difference(Key("te"), "total effect", "Y(1) - Y(0)", treated, control)


def effect_on_treated(total: Estimand) -> Estimand:
    return replace(
        total, key=Key("ett"), title="effect on the treated", definition="Y(1) - Y(0), given treatment 1"
    )


def policy_effect(roles: Roles, total: Estimand, rule: str) -> Estimand:
    title = f"effect of treating those with {rule} rather than nobody"
    return difference(Key("te", "policy"), title, "Y(policy) - Y(0)", under(roles, POLICY), total.baseline)


def world_means(total: Estimand, indirect: Estimand | None = None) -> list[Estimand]:
    """The worlds that the total effect passes through, from control to treatment."""
    treated, *control = _means_of(total)
    between = _means_of(indirect)[1:] if indirect else []
    return [*control, *between, treated]


def _means_of(effect: Estimand) -> list[Estimand]:
    labels = effect.definition.split(" - ")
    return [
        Estimand(Key("mean", label), "mean in one world", label, {world: 1}, "mean", is_world_mean=True)
        for world, label in zip(effect.signs, labels, strict=False)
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
    found: list[Estimand] = []
    excess: list[Estimand] = []
    for label, values in settings.items():
        pair = (replace(under(roles, arm), fixed=tuple(values.items())) for arm in sides(roles, arms)[::-1])
        found.append(
            direct := difference(Key("cde", label), "controlled direct effect", "Y(1, m) - Y(0, m)", *pair)
        )
        if values.keys() == set(roles.mediators):
            reference = difference(
                Key("int_ref", label, drawn), "interaction only", "pnde - cde", split["pnde"], direct
            )
            found.append(replace(reference, kind="excess"))
            excess.append(direct)
    if not excess:
        return found
    both = difference(
        Key("int_med", interventional=drawn),
        "interaction and mediation",
        "tnie - pnie",
        split["tnie"],
        split["pnie"],
    )
    found.append(replace(both, kind="excess"))
    if as_ratio:  # ratios multiply, so the other parts need an additive form too
        for part in (*excess, split["pnie"], split["te"]):
            found.append(
                replace(
                    part,
                    key=replace(part.key, excess=True),
                    title=f"{part.title}, as an excess",
                    kind="excess",
                )
            )
    return found


def via_paths(roles: Roles, model: StructuralModel) -> dict[str, Group]:
    """Name each mediator or block, and then its cluster mean if that moves, with the nodes concerned."""
    paths: dict[str, Group] = {}
    for name, members in roles.routes.items():
        means = tuple(mean for mean, of in model.moving_means.items() if of in members)
        paths |= {name: members} | ({f"mean({name})": means} if means else {})
    return paths


def via_effects(roles: Roles, arms: Arms, indirect: Estimand, model: StructuralModel) -> list[Estimand]:
    """The effect through each mediator's own distribution."""
    paths, outcome = via_paths(roles, model), model.equations[roles.outcome]
    reached = {
        parent for name in (*roles.post_treatment, roles.outcome) for parent in model.equations[name].parents
    }
    read = {name: nodes for name, nodes in paths.items() if set(nodes) & reached}
    later = any(set(model.equations[name].parents) & set(roles.mediators) for name in roles.post_treatment)
    untreated, arm = sides(roles, arms)
    treated = under(roles, arm)
    splits = not later and outcome.splits_by(set(model.generated[:-1]) - model.cluster_effects.keys())

    def world(at_control: str | None) -> World:
        drawn = tuple((nodes, untreated if name == at_control else arm) for name, nodes in read.items())
        return replace(treated, drawn=drawn)

    def signs(name: str) -> dict[World, int]:
        """Where the outcome is a sum of parts, a mediator's own part feels no other."""
        if splits:
            return {replace(each, part=paths[name]): sign for each, sign in indirect.signs.items()}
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
    moving = {node for nodes in paths.values() for node in nodes}.union(
        roles.post_treatment * indirect.key.disparity
    )
    rest = (
        {}
        if outcome.is_additive_in(moving) and not later
        else signed((1, indirect), *((-1, part) for part in parts))
    )
    return [
        *parts,
        Estimand(Key("via_remainder"), "through their dependence", f"{indirect.key} - the sum of via", rest),
        *_differences(roles, parts),
    ]


def compared_routes(roles: Roles) -> list[tuple[str, str]]:
    return list(combinations(roles.routes, 2)) if len(roles.routes) <= MAX_COMPARED else []


def difference_names(name: str, first: str, second: str) -> tuple[Key, str, str]:
    return (
        Key(name, first, versus=second),
        "difference between mediators",
        f"{name}[{first}] - {name}[{second}]",
    )


def _differences(roles: Roles, parts: list[Estimand]) -> list[Estimand]:
    own = {part.key.of: part for part in parts}
    return [
        difference(*difference_names(own[a].key.name, a, b), own[a], own[b])
        for a, b in compared_routes(roles)
    ]


def path_effects(roles: Roles, arms: Arms) -> list[Estimand]:
    """From Y(1, M(0)), the mediators' equations switch to the treated value, the last first."""
    control, treated = sides(roles, arms)
    worlds = [
        under(roles, treated, dict.fromkeys(roles.mediators[:count], control))
        for count in accumulate(map(len, roles.routes.values()), initial=0)
    ]
    paths = [
        difference(
            Key("path", name), "path-specific effect", f"paths that start with {name}", *worlds[i : i + 2]
        )
        for i, name in enumerate(roles.routes)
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
            f"{label} - {labels[0]}",
            worlds[label],
            worlds[labels[0]],
        )
        for label in labels[1:]
    ]


def share_of_compliers(instrument: str) -> Estimand:
    return Estimand(Key("compliers"), "share of compliers", f"those whom {instrument} moves", {})
