"""Effects of a Pyro program with known parameters, by simulating people who share their noise between worlds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyro
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from chirho_mediation.errors import FitError, OptionError, listing, suggestion
from chirho_mediation.model.user.distributions import noisy, support_of, unwrapped
from chirho_mediation.model.user.program import Program, Site, is_deterministic
from chirho_mediation.spec.contrast import Arms, label_of
from chirho_mediation.spec.other_options import KnownOptions
from chirho_mediation.spec.roles import Roles
from chirho_mediation.worlds.engine import split_worlds
from chirho_mediation.worlds.estimands import controlled_effects, split_effects, total_effect
from chirho_mediation.worlds.summary import Effect, proportions
from chirho_mediation.worlds.world import World

PEOPLE = 2**14
REPLICATES = 8


def known_effects(program: Program, options: KnownOptions) -> dict[str, Effect]:
    roles = Roles(
        options.treatment,
        options.mediators,
        options.outcome,
        options.covariates,
        post_treatment=options.post_treatment,
    )
    _check(program, roles, options)
    arms = Arms(options.control, options.treated)
    split = split_effects(roles, arms)
    settings = {label_of(values): values for values in options.controlled}
    estimands = [*[total_effect(roles, arms)] * bool(roles.post_treatment), *split.values()]
    estimands += controlled_effects(roles, arms, settings, split, as_ratio=False)
    worlds = list(dict.fromkeys(world for estimand in estimands for world in estimand.signs))
    simulation = _Simulation(program, roles, options.outcome_level)
    means = np.array(
        [simulation.means(worlds, arms, rng) for rng in np.random.default_rng(options.seed).spawn(REPLICATES)]
    )
    if not np.isfinite(means).all():
        raise FitError(
            f"{roles.outcome!r} has no finite mean in some world; for a categorical one, name an outcome_level"
        )
    effects = {}
    for estimand in estimands:
        values = means @ [estimand.signs.get(world, 0) for world in worlds]
        value, error = float(values.mean()), float(values.std(ddof=1) / np.sqrt(REPLICATES))
        value = value if abs(value) > 1e-12 * np.abs(means).max() else 0.0
        effects[estimand.key] = Effect(
            estimand.key,
            estimand.title,
            estimand.definition,
            np.array([value]),
            value,
            value,
            0.0,
            value,
            value,
            error,
        )
    for share in proportions({key: effects[estimand.key] for key, estimand in split.items()}, 0.95, 1):
        total = effects[split["te"].key]
        unsure = abs(total.draws[0]) <= 3 * (total.mcse or 0)
        effects[share.key] = replace(
            share, mean=share.median, caveat="the total effect is 0" if unsure else share.caveat
        )
    return effects


def _check(program: Program, roles: Roles, options: KnownOptions) -> None:
    if program.priors:
        raise OptionError(
            f"decompose needs known parameters, but {listing(program.priors)} have priors; fit them with mediate"
        )
    for name in roles.columns:
        if name not in program.sites:
            raise OptionError(f"the model has no site {name!r}; {suggestion(name, program.sites, 'sites')}")
    if len(set(roles.columns)) < len(roles.columns):
        raise OptionError(f"a site has two roles among {listing(roles.columns)}; give each one role")
    order = list(program.sites)
    if (
        not order.index(roles.treatment)
        < order.index(roles.outcome)
        >= max(map(order.index, roles.mediators))
    ):
        raise OptionError(
            f"the outcome {roles.outcome!r} comes before the treatment or a mediator in the model"
        )
    if options.control == options.treated:
        raise OptionError(f"control and treated are both {options.control:g}")
    for name, value in (item for values in options.controlled for item in values.items()):
        if name not in roles.mediators:
            raise OptionError(
                f"controlled names {name!r}, which is not a mediator; those are {listing(roles.mediators)}"
            )
        if not program.sites[name]["fn"].support.check(torch.tensor(value)).all():
            raise OptionError(f"controlled sets {name!r} to {value:g}, which its distribution cannot produce")


class _Simulation:
    def __init__(self, program: Program, roles: Roles, level: float | None) -> None:
        self.program, self.roles, self.level = program, roles, level
        sizes = {
            name: max(len(support_of(unwrapped(program.sites[name]["fn"]))), 1) for name in program.variables
        }
        self.dims = {
            name: slice(end - sizes[name], end)
            for name, end in zip(sizes, accumulate(sizes.values()), strict=True)
        }
        self.size = sum(sizes.values())

    def means(self, worlds: Sequence[World], arms: Arms, rng: np.random.Generator) -> np.ndarray:
        roles, both = self.roles, (arms.control, arms.treated)
        noise = torch.from_numpy(ndtri(qmc.Sobol(2 * self.size, rng=rng).random(PEOPLE) + 2.0**-31))
        own, other = noise[:, : self.size], noise[:, self.size :]
        source = self._run(own, both, {})
        if roles.post_treatment:  # another person with the same covariates
            source = self._run(other, both, {name: list(source[name]) for name in roles.covariates})

        def mediator(world: World, name: str) -> Tensor:
            if world.drawn:
                return source[name][both.index(world.drawn[0][1])]
            if world.fixed or roles.post_treatment:
                return torch.full((PEOPLE,), dict(world.fixed).get(name, torch.nan), dtype=torch.float64)
            return source[name][both.index(dict(world.sees)[name])]

        settings = {name: [mediator(world, name) for world in worlds] for name in roles.mediators}
        outcome = self._run(own, [dict(world.sees)[roles.outcome] for world in worlds], settings)[
            roles.outcome
        ]
        return outcome.mean(-1).numpy()

    def _run(
        self, noise: Tensor, arms: Sequence[float], settings: Mapping[str, Sequence[Tensor]]
    ) -> dict[str, Tensor]:
        """Return each site's values, [worlds, people]. A setting of NaN leaves a site alone."""
        settings = {**settings, self.roles.treatment: [noise.new_full((PEOPLE,), arm) for arm in arms]}
        values: dict[str, Tensor] = {}

        def visit(site: Site) -> None:
            name = site["name"]
            value = self._natural(site, noise).double().expand(len(arms), PEOPLE)
            if name in settings:
                wanted = split_worlds([part.double() for part in settings[name]])
                value = value.where(wanted.isnan(), wanted)
            values[name], like = value, self.program.sites[name]["value"]
            site["value"], site["is_observed"] = (
                value if like.is_floating_point() else value.to(like.dtype),
                True,
            )

        with self.program.running(), pyro.poutine.block(), MultiWorldCounterfactual(first_available_dim=-2):
            self.program.visit(visit)
        return values

    def _natural(self, site: Site, noise: Tensor) -> Tensor:
        name, distribution = site["name"], unwrapped(site["fn"])
        if name == self.roles.outcome and self.level is not None:
            level = noise.new_tensor(self.level)
            return site["value"] == level if is_deterministic(site) else distribution.log_prob(level).exp()
        if is_deterministic(site):
            return site["value"]
        if name == self.roles.outcome:
            return distribution.mean
        shared = noisy(distribution)
        if shared is None or self.program.sites[name]["value"].dim():
            raise OptionError(
                f"the noise of the site {name!r} cannot be shared between worlds; give it one number for each person, "
                "from a distribution that docs/own-model.md lists"
            )
        return shared.value(shared.parts(distribution), noise[:, self.dims[name]])
