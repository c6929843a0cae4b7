"""From a user's module to nodes of the model: to be fitted to a table, or with its parameters as they stand."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from math import prod

import numpy as np
import pyro.distributions as dist
import torch

from chirho_mediation.errors import DataError, OptionError, listing, suggestion
from chirho_mediation.model.node import Node
from chirho_mediation.model.user.noise import support_of, translation, unwrapped
from chirho_mediation.model.user.parameters import ModuleParameters
from chirho_mediation.model.user.program import Program, seeded
from chirho_mediation.model.user.site import SiteNode
from chirho_mediation.model.user.structure import Structure, trace_structure
from chirho_mediation.notes import Note
from chirho_mediation.study.question import KnownQuestion
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MAX_CHECKED_PARAMETERS = 150  # a module with more is trained as a network
WEAK_PRIOR_SD = 5.0  # in units that the columns' sizes set
TRIAL_ROWS = 500  # on which a module is run to trace its structure


def check_program(program: Program, latent: Mapping[str, Sequence[str]]) -> None:
    """`latent` is the option of that name."""
    for name, items in latent.items():
        if items:
            raise OptionError(
                f"with model, the module's own sites measure {name!r}; write latent={{{name!r}: []}}"
            )
        if name not in program.variables:
            raise OptionError(
                f"latent names {name!r}, which is no sample site; {suggestion(name, program.variables, 'sites')}"
            )
    if program.stored:
        raise OptionError(
            f"the model keeps {listing(program.stored)} in pyro.param; make them parameters of the module"
        )


def with_latent_sites(table: Table, program: Program, latent: Sequence[str]) -> Table:
    """Give each latent site a column of values that it could have, on which the module's structure can be traced."""
    with seeded(0):
        people = program.simulate(latent, min(len(table), TRIAL_ROWS)) if latent else {}
    for name, values in people.items():
        table = table.with_column(Column(name, "number", np.resize(values.numpy(), len(table))))
    return table


def module_nodes(
    program: Program, roles: Roles, table: Table, inference: str, device: torch.device
) -> tuple[list[SiteNode], Roles, list[Note]]:
    """The roles that it returns name each latent site's proxies as its items."""
    site_of = {table.resolve(site): site for site in program.variables}
    for name in roles.columns:
        if name not in site_of:
            raise OptionError(
                f"the model has no sample site {name!r}; {suggestion(name, program.variables, 'sites')}"
            )
    for name, site in site_of.items():
        distribution = program.sites[site]["fn"]
        # The module may use a site with more than two levels as an index, so its values are checked too.
        if name in roles.modelled or len(support_of(unwrapped(distribution))) > 2:
            _check_support(name, distribution, table)
    structure = trace_structure(program, site_of, _trial_values(table, site_of))
    # The latent sites, and the sites that read them.
    hidden = set(roles.latent)
    hidden |= {name for name, site in structure.items() if hidden.intersection(site.equation.parents)}
    read = {parent for name in roles.modelled for parent in structure[name].equation.parents}
    proxies = [name for name in roles.covariates if name in hidden and name not in (*read, *roles.latent)]
    _check_paths(structure, roles, proxies)
    fitted = [site for name, site in structure.items() if name in roles.modelled or name in hidden]
    _check_latent(program, structure, roles)
    is_network = _is_network(program, fitted, inference)
    shared = ModuleParameters(program, _prior_sds(program, fitted, table, is_network), is_network)
    program.move(device)
    notes = _coding_notes(table, site_of)
    equations = (
        replace(equation, latent=equation.name in roles.latent, for_gaps=equation.name not in roles.modelled)
        for equation, _, _ in fitted
    )
    roles = replace(
        roles,
        covariates=tuple(name for name in roles.covariates if name not in proxies),
        latent={
            name: tuple(p for p in proxies if name in structure[p].equation.parents) for name in roles.latent
        },
    )
    return [SiteNode(equation, shared, roles.treatment) for equation in equations], roles, notes


def _coding_notes(table: Table, names: Iterable[str]) -> list[Note]:
    """Say which number stands for each level of the text columns."""
    codings = []
    for name in names:
        if table[name].kind == "text":
            codes = listing(f"{level} = {code}" for code, level in enumerate(table[name].levels))
            codings.append(f"{name}: {codes}")
    if not codings:
        return []
    return [Note("levels_coded", f"The model sees text as numbers. {'; '.join(codings)}.")]


def _check_latent(program: Program, structure: dict[str, Structure], roles: Roles) -> None:
    for name in roles.latent:
        equation = structure[name].equation
        readers = [other for other, site in structure.items() if name in site.equation.parents]
        if len(readers) < 2:
            raise OptionError(
                f"the latent site {name!r} is not identified: "
                f"{'only ' + readers[0] if readers else 'no site'} reads it, "
                "so it cannot be told from noise; give it proxies"
            )
        distribution = unwrapped(program.sites[equation.spelling]["fn"])
        if not equation.support and (distribution.support.is_discrete or translation(distribution) is None):
            raise OptionError(
                f"the latent site {name!r} has a {equation.family_name} distribution, which cannot be integrated out; "
                "use a Bernoulli, a Categorical, or a continuous one with a quantile function"
            )


def _is_network(program: Program, fitted: list[Structure], inference: str) -> bool:
    """Whether to train the module as a network, as when it is large or has a hidden layer.

    A hidden layer's units can change places, so no one normal fits its posterior, and chains do not mix.
    """
    sampled = [tuple(site["value"].shape) for site in program.priors.values()]
    shapes = [
        [*(tuple(program.parameters[name].shape) for name in site.parameters), *sampled] for site in fitted
    ]
    # Two matrices form a hidden layer if one's outputs, more than two, are as many as the other's inputs.
    has_layers = any(
        len(first) > 1 and len(second) > 1 and 2 < first[0] == second[-1]
        for of_site in shapes
        for first, second in permutations(of_site, 2)
    )
    plain = {name for site in fitted for name in site.parameters}
    size = sum(program.parameters[name].numel() for name in plain) + sum(map(prod, sampled))
    if not size:
        raise OptionError(
            "the model has no parameters to fit; for a model with known parameters, use decompose"
        )
    if size > MAX_CHECKED_PARAMETERS and inference in ("svi", "mcmc"):
        raise OptionError(
            f"the model has {size:,} parameters, too many for its posterior to be checked "
            f"(at most {MAX_CHECKED_PARAMETERS}); leave inference out, to train it as a network"
        )
    return inference == "approximate" or (
        inference == "auto" and (has_layers or size > MAX_CHECKED_PARAMETERS)
    )


def known_nodes(program: Program, roles: Roles, question: KnownQuestion) -> list[Node]:
    """Every site up to the outcome is a node, but for the treatment, and deterministic ones that have no role."""
    if program.priors:
        raise OptionError(
            f"decompose needs known parameters, but {listing(program.priors)} have priors; fit them with mediate"
        )
    for name in roles.columns:
        if name not in program.sites:
            raise OptionError(f"the model has no site {name!r}; {suggestion(name, program.sites, 'sites')}")
    if len(set(roles.columns)) < len(roles.columns):
        raise OptionError(f"a site has two roles among {listing(roles.columns)}; give each one role")
    names = list(program.sites)[: list(program.sites).index(roles.outcome) + 1]
    if not {roles.treatment, *roles.mediators} <= set(names):
        raise OptionError(
            f"the outcome {roles.outcome!r} comes before the treatment or a mediator in the model"
        )
    settings = [setting for values in question.controlled for setting in values.items()]
    for name, value in settings:
        if name not in roles.mediators:
            raise OptionError(
                f"controlled names {name!r}, which is not a mediator; those are {listing(roles.mediators)}"
            )
        if not program.sites[name]["fn"].support.check(torch.tensor(value)).all():
            raise OptionError(f"controlled sets {name!r} to {value:g}, which its distribution cannot produce")
    names = [name for name in names if name in program.variables or name in roles.columns]
    with seeded(0):
        people = program.simulate(names, TRIAL_ROWS)
    shared = ModuleParameters(program, {})
    structure = trace_structure(program, dict(zip(names, names, strict=True)), people)
    return [
        SiteNode(structure[name].equation, shared, roles.treatment)
        for name in names
        if name != roles.treatment
    ]


def _trial_values(table: Table, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Rows at random, with every column's extremes and some of each of its values. A gap takes any observed value."""
    columns = {}
    for name in names:
        values = table[name].values
        gaps = table[name].gaps
        columns[name] = np.where(gaps, np.resize(values[~gaps], len(values)), values)
    rows = [np.random.default_rng(0).permutation(len(table))[:TRIAL_ROWS]]
    for values in columns.values():
        first = np.unique(values, return_index=True)[1]
        rows += [first[:: len(first) // 100 + 1], first[-1:]]
    chosen = np.unique(np.concatenate(rows))
    return {name: torch.from_numpy(values[chosen]) for name, values in columns.items()}


def _check_paths(structure: dict[str, Structure], roles: Roles, proxies: list[str]) -> None:
    """Refuse a module whose arrows contradict the roles."""
    affected = {roles.treatment}  # the treatment and its descendants
    not_covariates = {roles.treatment, *roles.modelled}
    for name, site in structure.items():
        if affected.intersection(site.causes):
            affected.add(name)
        causes = not_covariates.intersection(site.causes)
        if causes and name not in (*roles.modelled, *proxies):
            role = "a covariate; list it in mediators or post_treatment"
            if name == roles.treatment:
                role = "the treatment"
            raise OptionError(
                f"in the model, {name!r} depends on {listing(sorted(causes))}, so it cannot be {role}"
            )
        if name in roles.post_treatment and set(site.causes) & set(roles.mediators) and not roles.order:
            raise OptionError(
                f"in the model, post_treatment {name!r} depends on a mediator, so list it as a mediator, "
                "or give their order"
            )
    if roles.outcome not in affected:
        raise OptionError(
            f"in the model, the treatment {roles.treatment!r} has no path to the outcome {roles.outcome!r}, "
            "so every effect would be 0; make the outcome or a mediator of it read the treatment"
        )
    if [name for name in structure if name in roles.modelled][-1] != roles.outcome:
        raise OptionError(
            f"in the model, a mediator comes after the outcome {roles.outcome!r}; sample the outcome last"
        )


def _check_support(name: str, distribution: dist.Distribution, table: Table) -> None:
    column = table[name]
    support = distribution.support
    kind = type(unwrapped(distribution)).__name__
    if kind == "Uniform":
        return  # its ends depend on the parameters
    outside = ~support.check(torch.from_numpy(column.values)).numpy() & ~column.gaps
    if outside.any():
        row = int(np.argmax(outside))
        raise DataError(
            f"the model's {kind} site cannot produce {column.label(column.values[row])}, which "
            f"{name!r} is on {table.place(row)}; recode the column (levels count from 0) or change the distribution"
        )


def _prior_sds(program: Program, fitted: list[Structure], table: Table, is_network: bool) -> dict[str, float]:
    """A plain parameter's prior is wide enough for any coefficient that the columns' units could call for."""
    prior_sds: dict[str, float] = {}
    for equation, _, parameters in fitted:
        # A parent with a small sd calls for a large slope, and one with a mean far from 0 for a large intercept.
        input_factor = 1.0
        for parent in equation.parents:
            values = table[parent].values
            sd = np.nanstd(values) or 1.0
            input_factor = max(input_factor, max(1, abs(np.nanmean(values))) / sd)
        response_size = 1.0
        if equation.traits.continuous:
            response_size = max(1.0, np.sqrt(np.nanmean(table[equation.name].values ** 2)))
        prior_sd = response_size if is_network else WEAK_PRIOR_SD * response_size * input_factor
        for name in parameters:
            prior_sds[name] = max(prior_sds.get(name, 0.0), float(prior_sd))
    return prior_sds
