"""From a user's module to nodes of the model: to be fitted to a table, or with its parameters as they stand."""

import numpy as np
import pyro.distributions as dist
import torch

from chirho_mediation.errors import DataError, OptionError, listing, suggestion
from chirho_mediation.model.build import MAX_PARAMETERS
from chirho_mediation.model.node import Node
from chirho_mediation.model.user.noise import support_of, unwrapped
from chirho_mediation.model.user.parameters import ModuleParameters
from chirho_mediation.model.user.program import Program, seeded
from chirho_mediation.model.user.site import SiteNode
from chirho_mediation.model.user.structure import Structure, trace_structure
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.other_options import KnownOptions
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table

MAX_CHECKED = 150  # parameters
WEAK = 5.0  # prior sd, in units that the columns' sizes set
TRIAL_ROWS = 500


def check_options(options: Options, program: Program) -> None:
    for name in ("equations", "priors", "interaction", "graph", "prior_scale"):
        if getattr(options, name) not in (None, {}, 1.0) or (name == "interaction" and options.interaction):
            raise OptionError(f"{name} cannot go with model, which states the equations and priors itself")
    if options.cluster and not options.is_weighted:
        raise OptionError("cluster cannot go with model: cluster effects need equations")
    if options.inference == "approximate" and options.is_weighted:
        raise OptionError("inference='approximate' cannot go with weights or prevalence")
    if program.stored:
        raise OptionError(
            f"the model keeps {listing(program.stored)} in pyro.param; make them parameters of the module"
        )


def module_nodes(
    program: Program, roles: Roles, table: Table, options: Options, device: torch.device
) -> tuple[list[Node], list[Note]]:
    site_of = {table.resolve(site): site for site in program.variables}
    for name in (name for name in roles.columns if name not in site_of):
        raise OptionError(
            f"the model has no sample site {name!r}; {suggestion(name, program.variables, 'sites')}"
        )
    for name, site in site_of.items():
        # The latter may index.
        if name in roles.modelled or support_of(unwrapped(program.sites[site]["fn"]))[2:]:
            _check_support(name, program.sites[site]["fn"], table)
    rows = _trial_rows(table, roles)
    structure = trace_structure(
        program, site_of, {name: torch.from_numpy(table[name].values[rows]) for name in site_of}
    )
    _check_paths(structure, roles)
    fitted = [site for name, site in structure.items() if name in roles.modelled]
    shared = ModuleParameters(program, _prior_sds(program, fitted, table, options))
    if program.is_module:
        program.model.to(device)
    codings = "; ".join(
        f"{name}: {listing(f'{level} = {code}' for code, level in enumerate(table[name].levels))}"
        for name in site_of
        if table[name].kind == "text"
    )
    notes = [Note("levels_coded", f"The model sees text as numbers. {codings}.")] * bool(codings)
    return [SiteNode(site.equation, shared, roles.treatment) for site in fitted], notes


def known_nodes(program: Program, roles: Roles, options: KnownOptions) -> list[Node]:
    """Every site up to the outcome is a node, but for the treatment, and deterministic ones that have no role."""
    if program.priors:
        raise OptionError(
            f"decompose needs known parameters, but {listing(program.priors)} have priors; fit them with mediate"
        )
    for name in (name for name in roles.columns if name not in program.sites):
        raise OptionError(f"the model has no site {name!r}; {suggestion(name, program.sites, 'sites')}")
    if len(set(roles.columns)) < len(roles.columns):
        raise OptionError(f"a site has two roles among {listing(roles.columns)}; give each one role")
    names = list(program.sites)[: list(program.sites).index(roles.outcome) + 1]
    if not {roles.treatment, *roles.mediators} <= set(names):
        raise OptionError(
            f"the outcome {roles.outcome!r} comes before the treatment or a mediator in the model"
        )
    for name, value in (item for values in options.controlled for item in values.items()):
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


def _trial_rows(table: Table, roles: Roles) -> np.ndarray:
    """Complete rows at random, with every column's extremes and some of each of its values."""
    complete = np.flatnonzero(table.observed(roles.columns))
    rows = [np.random.default_rng(0).permutation(complete)[:TRIAL_ROWS]]
    for name in roles.columns:
        first = complete[np.unique(table[name].values[complete], return_index=True)[1]]
        rows += [first[:: len(first) // 100 + 1], first[-1:]]
    return np.unique(np.concatenate(rows))


def _check_paths(structure: dict[str, Structure], roles: Roles) -> None:
    changed, downstream = {roles.treatment}, {roles.treatment, *roles.modelled}
    for name, site in structure.items():
        if changed.intersection(site.causes):
            changed.add(name)
        if name not in roles.modelled and (causes := downstream.intersection(site.causes)):
            role = (
                "the treatment"
                if name == roles.treatment
                else "a covariate; list it in mediators or post_treatment"
            )
            raise OptionError(
                f"in the model, {name!r} depends on {listing(sorted(causes))}, so it cannot be {role}"
            )
        if name in roles.post_treatment and set(site.causes) & set(roles.mediators):
            raise OptionError(
                f"in the model, post_treatment {name!r} depends on a mediator, so list it as a mediator"
            )
    if roles.outcome not in changed:
        raise OptionError(
            f"in the model, the treatment {roles.treatment!r} has no path to the outcome {roles.outcome!r}, "
            "so every effect would be 0; make the outcome or a mediator of it read the treatment"
        )
    if [name for name in structure if name in roles.modelled][-1] != roles.outcome:
        raise OptionError(
            f"in the model, a mediator comes after the outcome {roles.outcome!r}; sample the outcome last"
        )


def _check_support(name: str, distribution: dist.Distribution, table: Table) -> None:
    column, support, kind = table[name], distribution.support, type(unwrapped(distribution)).__name__
    if kind == "Uniform":
        return  # its ends depend on the parameters
    outside = ~support.check(torch.from_numpy(column.values)).numpy() & ~column.gaps
    if outside.any():
        row = int(np.argmax(outside))
        raise DataError(
            f"the model's {kind} site cannot produce {column.label(column.values[row])}, which "
            f"{name!r} is on {table.place(row)}; recode the column (levels count from 0) or change the distribution"
        )


def _prior_sds(program: Program, fitted: list[Structure], table: Table, options: Options) -> dict[str, float]:
    """A plain parameter's prior is wide enough for any coefficient that the columns' units could call for."""
    approximate, spread = options.inference == "approximate", dict[str, float]()
    for equation, _, parameters in fitted:
        sizes = [(np.nanmean(x := table[parent].values), np.nanstd(x) or 1.0) for parent in equation.parents]
        reach = max([1.0, *(max(1, abs(mean)) / sd for mean, sd in sizes)])
        unit = (
            max(1.0, np.sqrt(np.nanmean(table[equation.name].values ** 2)))
            if equation.traits.continuous
            else 1.0
        )
        for name in parameters:
            spread[name] = max(spread.get(name, 0.0), float(unit if approximate else WEAK * unit * reach))
    size = sum(program.parameters[name].numel() for name in spread) + sum(
        x["value"].numel() for x in program.priors.values()
    )
    if not size:
        raise OptionError(
            "the model has no parameters to fit; for a model with known parameters, use decompose"
        )
    if size > MAX_PARAMETERS:
        raise OptionError(f"the model has {size:,} parameters, past the limit of {MAX_PARAMETERS:,}")
    if size > MAX_CHECKED and not approximate:
        raise OptionError(
            f"the model has {size:,} parameters, too many for its fit to be checked (at most {MAX_CHECKED}). "
            "To accept intervals that may be too narrow, set inference='approximate'"
        )
    return spread
