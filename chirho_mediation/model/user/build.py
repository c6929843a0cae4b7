"""From a user's module and a table to mechanisms: which site reads which, and what the priors are."""

from dataclasses import replace
from math import prod

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from chirho_mediation.errors import DataError, OptionError, listing, suggestion
from chirho_mediation.model.build import MAX_PARAMETERS, Prepared
from chirho_mediation.model.rows import rows_of
from chirho_mediation.model.user.distributions import noisy, support_of, unwrapped
from chirho_mediation.model.user.mechanism import SiteForm, SiteMechanism
from chirho_mediation.model.user.parameters import Layout, Parameters
from chirho_mediation.model.user.program import Program
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table

MAX_CHECKED = 150  # parameters
WEAK = 5.0  # prior sd, in units that the columns' sizes set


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


def prepare_module(
    program: Program, roles: Roles, table: Table, sampling: Sampling, options: Options, device: torch.device
) -> tuple[list[Prepared], list[Note]]:
    site_of = {table.resolve(site): site for site in program.variables}
    for name in roles.columns:
        if name not in site_of:
            raise OptionError(
                f"the model has no sample site {name!r}; {suggestion(name, program.variables, 'sites')}"
            )
    complete = np.flatnonzero(table.observed(roles.columns))
    values = {
        name: torch.from_numpy(table[name].values[complete[:: len(complete) // 500 + 1]]) for name in site_of
    }
    for name, site in site_of.items():
        if (
            name in roles.modelled or support_of(unwrapped(program.sites[site]["fn"]))[2:]
        ):  # the latter may index
            _check_support(name, program.sites[site]["fn"], table)
    forms, inputs = _trace_structure(program, site_of, values)
    _check_paths(forms, roles)
    forms = {name: form for name, form in forms.items() if name in roles.modelled}

    layout = _layout(program, {name: inputs[name] for name in forms}, forms, table, options)
    shared = Parameters(program, layout)
    start = _start(shared).to(device)
    if program.is_module:
        program.model.to(device)
    prepared = []
    for form in forms.values():
        mechanism = SiteMechanism(replace(form, size=layout.size), shared).to(device)
        names = (form.column, *form.parents)
        rows = rows_of(table, names, np.flatnonzero(table.observed(names)), sampling)
        observations = mechanism.observe(rows.values(table, names, device))
        prepared.append(
            Prepared(mechanism, rows, observations, start, torch.full_like(start, 0.01).diag_embed())
        )
    codings = [
        f"{name}: {listing(f'{level} = {code}' for code, level in enumerate(table[name].levels))}"
        for name in site_of
        if table[name].kind == "text"
    ]
    return prepared, [
        Note("levels_coded", f"The model sees text as numbers. {'; '.join(codings)}.")
    ] if codings else []


def _trace_structure(
    program: Program, site_of: dict[str, str], values: dict[str, Tensor]
) -> tuple[dict[str, SiteForm], dict[str, list[str]]]:
    """Find each site's parents, by changing the sites before it, and the plain parameters that it reads."""
    free = {name: tuple(x.shape) for name, x in program.parameters.items() if x.requires_grad}
    everything = Parameters(program, Layout(free, _sampled_shapes(program), np.zeros(0)))
    rng, start = np.random.default_rng(0), _start(everything)
    # Weights that start at 0 would hide an arrow, and large ones would saturate a sigmoid.
    trials = [start + size * torch.from_numpy(rng.standard_normal(len(start))) for size in (0.1, 1e-5)]
    forms: dict[str, SiteForm] = {}
    inputs: dict[str, list[str]] = {}
    for name, site in site_of.items():
        distribution = unwrapped(program.sites[site]["fn"])
        if program.sites[site]["value"].dim():
            raise OptionError(
                f"the site {site!r} must hold one number for a row; drop plates and trailing axes"
            )
        shared_noise = noisy(distribution)
        family = shared_noise.family if shared_noise else None
        earlier = tuple((site_of[other], other, values[other][0].item()) for other in forms)
        form = SiteForm(
            name, site, type(distribution).__name__, tuple(forms), earlier, support_of(distribution),
            bool(family and family.counts), family.noises if family else 1, len(start),
        )  # fmt: skip
        mechanism, own = (
            SiteMechanism(form, everything),
            program.sites[site]["value"].double().nan_to_num().expand(len(values[name])),
        )

        def score(
            theta: Tensor, given: dict[str, Tensor], m: SiteMechanism = mechanism, own: Tensor = own
        ) -> Tensor:
            return m(theta, given, theta.new_zeros(1, 1)).log_prob(own).nan_to_num()

        some = np.argsort(values[next(reversed(forms), name)].numpy())[: len(own) // 2 + 1]
        apart = score(trials[0], {other: x[some] for other, x in values.items()}, own=own[some])
        if not torch.allclose(apart, score(trials[0], values)[..., some]):
            raise OptionError(
                f"in the model, {site!r} depends on other rows, through something like x.mean() or x.std(), which "
                "would cancel the very changes that are asked about; centre and scale with fixed numbers"
            )
        parents = tuple(
            other
            for other in forms
            if any(
                not torch.equal(score(t, values), score(t, values | {other: _others(values[other])}))
                for t in trials
            )
        )
        with torch.enable_grad():
            theta = trials[0].clone().requires_grad_()
            total = score(theta, values).sum() + 0 * theta.sum()
            slopes = everything.unpack(torch.autograd.grad(total, theta)[0])[0]
        forms[name], inputs[name] = (
            replace(form, parents=parents),
            [p for p, slope in slopes.items() if slope.any()],
        )
    return forms, inputs


def _others(values: Tensor) -> Tensor:
    """Replace each value by another that occurs."""
    distinct, position = values.unique(return_inverse=True)
    return distinct.roll(len(distinct) // 2)[position]


def _check_paths(forms: dict[str, SiteForm], roles: Roles) -> None:
    changed = {roles.treatment}
    for name, form in forms.items():
        if changed.intersection(form.parents):
            changed.add(name)
    downstream = {roles.treatment, *roles.modelled}
    for name, form in forms.items():
        if name not in roles.modelled and (causes := downstream.intersection(form.parents)):
            raise OptionError(
                f"in the model, {name!r} depends on {listing(sorted(causes))}, so it cannot be "
                + (
                    "the treatment"
                    if name == roles.treatment
                    else "a covariate; list it in mediators or post_treatment"
                )
            )
        if name in roles.post_treatment and set(form.parents) & set(roles.mediators):
            raise OptionError(
                f"in the model, post_treatment {name!r} depends on a mediator, so list it as a mediator"
            )
    if roles.outcome not in changed:
        raise OptionError(
            f"in the model, the treatment {roles.treatment!r} has no path to the outcome {roles.outcome!r}, "
            "so every effect would be 0; make the outcome or a mediator of it read the treatment"
        )
    if [name for name in forms if name in roles.modelled][-1] != roles.outcome:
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


def _layout(
    program: Program, inputs: dict[str, list[str]], forms: dict[str, SiteForm], table: Table, options: Options
) -> Layout:
    """A plain parameter's prior is wide enough for any coefficient that the columns' units could call for."""
    approximate = options.inference == "approximate"
    spread: dict[str, float] = {}
    for name, form in forms.items():
        sizes = [(np.nanmean(x := table[parent].values), np.nanstd(x) or 1.0) for parent in form.parents]
        reach = max([1.0, *(max(1, abs(mean)) / sd for mean, sd in sizes)])
        unit = 1.0 if form.support or form.counts else max(1.0, np.sqrt(np.nanmean(table[name].values ** 2)))
        for parameter in inputs[name]:
            spread[parameter] = max(spread.get(parameter, 0.0), unit if approximate else WEAK * unit * reach)
    plain = {name: tuple(program.parameters[name].shape) for name in spread}
    layout = Layout(
        plain, _sampled_shapes(program), np.repeat(list(spread.values()), [prod(s) for s in plain.values()])
    )
    if not layout.size:
        raise OptionError(
            "the model has no parameters to fit; for a model with known parameters, use decompose"
        )
    if layout.size > MAX_PARAMETERS:
        raise OptionError(f"the model has {layout.size:,} parameters, past the limit of {MAX_PARAMETERS:,}")
    if layout.size > MAX_CHECKED and not approximate:
        raise OptionError(
            f"the model has {layout.size:,} parameters, too many for its fit to be checked (at most {MAX_CHECKED}). "
            "To accept intervals that may be too narrow, set inference='approximate'"
        )
    return layout


def _sampled_shapes(program: Program) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, site in program.priors.items():
        if site["fn"].support.is_discrete:
            raise OptionError(
                f"the PyroSample {name!r} is discrete; only continuous parameters can be fitted"
            )
        shapes[name] = tuple(
            torch.distributions.biject_to(site["fn"].support).inverse_shape(site["value"].shape)
        )
    return shapes


def _start(shared: Parameters) -> Tensor:
    plain = [shared.program.parameters[name].detach().cpu().flatten() for name in shared.layout.plain]
    sampled = shared.layout.size - sum(map(len, plain))
    return torch.cat([*plain, torch.from_numpy(0.1 * np.random.default_rng(0).standard_normal(sampled))])
