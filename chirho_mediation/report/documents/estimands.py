"""Which effects were estimated, as a journal's methods section says it."""

from collections.abc import Iterator

from chirho_mediation.report.phrases import Phrases, with_commas
from chirho_mediation.study.identification import Identification


def of_mediation(phrases: Phrases) -> str:
    return " ".join([*_decomposition(phrases), *_further_effects(phrases), *_scale(phrases)])


def _decomposition(phrases: Phrases) -> Iterator[str]:
    roles = phrases.roles
    treatment = phrases.name(roles.treatment)
    mediators = phrases.mediators
    outcome = phrases.name(roles.outcome)
    if phrases.answer.question.disparity:
        yield (
            f"We decomposed the disparity in {outcome} between groups of {treatment} into the part that would go if "
            f"they had the same distribution of {mediators}, and the part that would remain "
            f"(Jackson and VanderWeele, 2018). Only {mediators} would be intervened on."
        )
        if roles.post_treatment:
            yield (
                f"We allowed for confounding by {phrases.names(roles.post_treatment)}, in which the "
                "groups were left to differ."
            )
    elif roles.post_treatment:
        cited = "VanderWeele and Tchetgen Tchetgen, 2017" if roles.order else "VanderWeele et al., 2014"
        yield (
            f"Because {treatment} may affect {phrases.names(roles.post_treatment)}, which may confound the effect "
            f"of {mediators} on {outcome}, we estimated interventional direct and indirect effects ({cited}). "
            "These draw the mediators from their distribution under each treatment, and need not add up to the "
            "total effect."
        )
    else:
        yield (
            f"We decomposed the total effect of {treatment} on {outcome} into a natural direct effect and a natural "
            f"indirect effect through {mediators} (Pearl, 2001). The direct effect holds the mediators as they would "
            "be under control, and the indirect effect is the rest, so it includes any mediated interaction."
        )
    if roles.front_door:
        yield "The effects were identified by the front-door criterion (Pearl, 1995)."
    if roles.instrument:
        yield (
            f"With {phrases.name(roles.instrument)} as an instrument, the effects are those among compliers, estimated "
            "with kappa weights (Abadie, 2003)."
        )


def _further_effects(phrases: Phrases) -> Iterator[str]:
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
        four_way = ", and the four-way decomposition (VanderWeele, 2014)" if "int_med" in names else ""
        yield f"We also estimated controlled direct effects{four_way}."
    if phrases.moderator:
        moderator = phrases.name(phrases.moderator)
        yield f"We estimated conditional effects at fixed values of {moderator} (Preacher et al., 2007)."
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
    readouts = [readout for readout in answer.readouts if readout.tag != "rmst"]
    scale = phrases.scale(readouts)
    if answer.question.scale != "difference":
        scale = f"marginal {scale}"
    yield f"Estimates are {with_commas(scale, phrases.people)}."


def of_total(phrases: Phrases, identification: Identification) -> str:
    treatments = phrases.names([phrases.roles.treatment, *phrases.later])
    outcome = phrases.name(phrases.roles.outcome)
    strategy = _strategy(phrases, identification)
    sentences = [f"We estimated the average effect of {treatments} on {outcome} {strategy}."]
    names = {effect.key.name for effect in phrases.answer.effects.values()}
    if "ett" in names:
        sentences.append("We also estimated the effect on the treated.")
    if "bound" in names:
        sentences.append("We bounded the effect in the whole population (Balke and Pearl, 1997).")
    return " ".join([*sentences, *_scale(phrases)])


def _strategy(phrases: Phrases, identification: Identification) -> str:
    if identification.strategy == "front door":
        return "by the front-door criterion (Pearl, 1995)"
    if identification.strategy == "sequential back door":
        return "by sequential adjustment in the g-formula (Robins, 1986)"
    if identification.strategy == "instrument":
        return (
            f"with {phrases.name(str(phrases.roles.instrument))} as an instrument, by the ratio of its effects on the "
            "outcome and on the treatment, with an interval that is valid for a weak instrument "
            "(Anderson and Rubin, 1949)"
        )
    if identification.by_adjustment:
        return "by adjustment for confounders"
    return "from the causal graph (Pearl, 1995)"
