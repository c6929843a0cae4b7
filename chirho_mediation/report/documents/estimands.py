"""Which effects were estimated, as a journal's methods section says it."""

from collections.abc import Iterator

from chirho_mediation.report.phrases import Phrases
from chirho_mediation.study.identification import Identification


def of_mediation(phrases: Phrases) -> str:
    return " ".join([*_split(phrases), *_parts(phrases), *_scale(phrases)])


def _split(phrases: Phrases) -> Iterator[str]:
    roles, mediators = phrases.roles, phrases.mediators
    x, y = phrases.name(roles.treatment), phrases.name(roles.outcome)
    if phrases.answer.question.disparity:
        yield (
            f"We decomposed the disparity in {y} between groups of {x} into the part that would go if "
            "they had the same "
            f"distribution of {mediators}, and the part that would remain (Jackson and VanderWeele, 2018). Only "
            f"{mediators} would be intervened on."
        )
        if roles.post_treatment:
            yield (
                f"We allowed for confounding by {phrases.names(roles.post_treatment)}, in which the "
                "groups were left to differ."
            )
    elif roles.post_treatment:
        cited = "VanderWeele and Tchetgen Tchetgen, 2017" if roles.order else "VanderWeele et al., 2014"
        yield (
            f"Because {x} may affect {phrases.names(roles.post_treatment)}, which may confound the effect "
            f"of {mediators} "
            f"on {y}, we estimated interventional direct and indirect effects ({cited}). These draw the mediators from "
            "their distribution under each treatment, and need not add up to the total effect."
        )
    else:
        yield (
            f"We decomposed the total effect of {x} on {y} into a natural direct effect and a natural indirect effect "
            f"through {mediators} (Pearl, 2001). The direct effect holds the mediators as they would be under control, "
            "and the indirect effect is the rest, so it includes any mediated interaction."
        )
    if roles.front_door:
        yield "The effects were identified by the front-door criterion (Pearl, 1995)."
    if roles.instrument:
        yield (
            f"With {phrases.name(roles.instrument)} as an instrument, the effects are those among compliers, estimated "
            "with kappa weights (Abadie, 2003)."
        )


def _parts(phrases: Phrases) -> Iterator[str]:
    answer = phrases.answer
    names = {effect.key.name for effect in answer.effects.values()}
    if "path" in names:
        yield (
            "Taking the mediators in the causal order given, we split the indirect effect into path-specific effects, "
            "each for all paths that start with one of them (Daniel et al., 2015)."
        )
    elif phrases.roles.pooled and "via" in names:
        yield "Each mediator's part is its share of the indirect effect."
    elif "via" in names:
        yield (
            "The part through each mediator is interventional, and assumes no order among them "
            "(Vansteelandt and Daniel, 2017)."
        )
    if "cde" in names:
        four_way = ", and the four-way decomposition (VanderWeele, 2014)" * ("int_med" in names)
        yield f"We also estimated controlled direct effects{four_way}."
    if moderator := phrases.moderator:
        yield f"We estimated conditional effects at fixed values of {phrases.name(moderator)} (Preacher et al., 2007)."
        if "index" in names:
            yield (
                "The index of moderated mediation is the slope between the lowest and the highest of "
                "those (Hayes, 2015)."
            )
        if answer.curves:
            yield "The Johnson-Neyman range was sought between the moderator's 1st and 99th percentiles."
    elif any(effect.key.tag("comparison") for effect in answer.effects.values()):
        yield "We estimated them for each group, and compared each with the first."


def _scale(phrases: Phrases) -> Iterator[str]:
    answer = phrases.answer
    if answer.contrasts[0].is_shift:
        yield (
            f"The intervention shifts each person's own {phrases.name(phrases.roles.treatment)} by the same amount "
            "(Haneuse and Rotnitzky, 2013), and the control leaves it as observed."
        )
    marginal = "marginal " * (answer.question.scale != "difference")
    readouts = [readout for readout in answer.readouts if readout.tag != "rmst"]
    yield f"Estimates are {marginal}{phrases.scale(readouts)}{f', {phrases.people}' * bool(phrases.people)}."


def of_total(phrases: Phrases, identification: Identification) -> str:
    roles, names = phrases.roles, {effect.key.name for effect in phrases.answer.effects.values()}
    how = {
        "front door": "by the front-door criterion (Pearl, 1995)",
        "sequential back door": "by sequential adjustment in the g-formula (Robins, 1986)",
        "instrument": f"with {phrases.name(str(roles.instrument))} as an instrument, by the ratio of its "
        "effects on the "
        "outcome and on the treatment, with an interval that is valid for a weak instrument (Anderson and Rubin, 1949)",
    }
    usual = (
        "by adjustment for confounders"
        if identification.by_adjustment
        else "from the causal graph (Pearl, 1995)"
    )
    said = [
        f"We estimated the average effect of {phrases.names([roles.treatment, *phrases.later])} on "
        f"{phrases.name(roles.outcome)} {how.get(identification.strategy, usual)}."
    ]
    said += ["We also estimated the effect on the treated."] * ("ett" in names)
    said += ["We bounded the effect in the whole population (Balke and Pearl, 1997)."] * ("bound" in names)
    return " ".join([*said, *_scale(phrases)])
