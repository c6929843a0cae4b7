"""The worlds' means under a fitted structural model."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.effects.average import ALL_ROWS, NoFiniteMean, average
from chirho_mediation.effects.estimands import POLICY
from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.effects.plausibility import cause_in_data, check_world_means
from chirho_mediation.effects.population import Population
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.errors import FitError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.least_squares import RANK_TOLERANCE
from chirho_mediation.randomness import Stream

# As a share of the posterior sd: how far an effect may move along parameters that only the prior determines.
MAX_FROM_PRIOR = 0.5
MAX_NULL_SPACE_STEPS = 32


def simulated_means(fit: Fit, request: Request) -> WorldMeans:
    readouts = request.readouts
    population = _population(fit, request)
    for_moves, for_average = Stream.WORLDS.generator(fit.settings.seed).spawn(2)
    with isolated():
        evaluate = AnyWorlds.of(fit, request.worlds, readouts, population)
        contrasts = np.kron(request.signs(evaluate.worlds), np.eye(len(readouts)))
        moves = _null_space_moves(fit, for_moves)
        try:
            averages = average(evaluate, fit.draws, population, contrasts, moves, for_average, ALL_ROWS)
        except NoFiniteMean:
            cause = cause_in_data(fit)
            if cause is None:
                raise
            raise FitError(f"the outcome has no finite mean in a counterfactual world. {cause}") from None
        if request.within_data and readouts[0].is_mean:
            check_world_means(fit, averages.means[:, [not world.part for world in evaluate.worlds]])

    # Each contrast's simulation error and dependence on unseen cells, beside its posterior sd.
    rounding = 1e-11 * np.abs(averages.means).max() + 1e-300
    sd = (averages.means @ contrasts.T).std(0) + rounding
    from_prior = np.sqrt(np.square(averages.others).sum(0) / max(len(averages.others), 1))
    sd = sd.reshape(-1, len(readouts))
    # An sd that is mostly extrapolation would hide the prior's part, so the total effect's is a yardstick too.
    total_sd = sd[request.estimands.index(request.split["te"])]
    is_from_prior = from_prior.reshape(sd.shape) > MAX_FROM_PRIOR * np.minimum(sd, total_sd)
    return WorldMeans(
        worlds=evaluate.worlds,
        draws=torch.from_numpy(averages.means.T.copy()).unflatten(0, (-1, len(readouts)))[:, :, None],
        errors=averages.error.reshape(sd.shape) / sd,
        # The readouts are of one distribution. A middle level's chance may hardly move, though all the rest does.
        undetermined=is_from_prior.any(1, keepdims=True).repeat(len(readouts), 1),
    )


def _population(fit: Fit, request: Request) -> Population:
    query = request.query
    arms = request.arms
    is_uncertain = query.question.average_over == "population"
    keeps_own_treatment = fit.roles.front_door or arms.is_shift
    population = Population(fit, is_uncertain, request.people.at, request.people.among, keeps_own_treatment)
    if query.policy:
        treated = torch.full_like(population.given[fit.roles.treatment], arms.treated)
        population.given[POLICY.name] = treated.where(query.policy.treats(population.given), arms.control)
    return population


def _null_space_moves(fit: Fit, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return steps in each design's null space, [steps, size] by site.

    They change no observed row's prediction, so an effect that they do change is determined only by the prior.
    Up to `MAX_NULL_SPACE_STEPS` directions in all, their second moments are exactly the prior's.
    """
    spaces = {
        site: _without_optional_moderators(prior.null_space, site, node.equation, fit.roles.covariates)
        for node in (fit.model.nodes[name] for name in fit.model.equations)
        for site, prior in node.priors.items()
        if prior.null_space is not None
    }
    spaces = {site: x for site, x in spaces.items() if len(x)}
    if not spaces:
        return {}
    ends = np.cumsum([len(x) for x in spaces.values()])
    directions = int(ends[-1])
    if directions <= MAX_NULL_SPACE_STEPS:
        # Each step mixes all directions, so that none goes farther out than a draw from the prior would.
        mixtures = np.sqrt(directions) * np.linalg.qr(rng.standard_normal((directions, directions))).Q
    else:
        mixtures = rng.standard_normal((MAX_NULL_SPACE_STEPS, directions))
    by_site = zip(spaces.items(), np.split(mixtures, ends[:-1], axis=1), strict=True)
    return {site: fit.draws[site].new_tensor(mixture @ x) for (site, x), mixture in by_site}


def _without_optional_moderators(
    steps: np.ndarray, site: str, equation: Equation, covariates: Collection[str]
) -> np.ndarray:
    """Keep the combinations of steps, [steps, size], that move no optional product with a covariate.

    Where such a product has no rows, its prior takes it to be like the rest of it, and the intervals allow for that.
    """
    if not isinstance(equation, FormulaEquation):
        return steps
    places = [
        place
        for term in equation.optional
        if not term.columns(equation.design).isdisjoint(covariates)
        for place in equation.positions_of(term).get(site, ())
    ]
    if not places:
        return steps
    left, singular, _ = np.linalg.svd(steps[:, places])
    moving = np.count_nonzero(singular > RANK_TOLERANCE * np.abs(steps).max())
    return left[:, moving:].T @ steps
