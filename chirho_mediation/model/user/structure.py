"""Finding which of a module's sites reads which, and which plain parameters."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from pyro.ops.provenance import ProvenanceTensor, get_provenance
from torch import Tensor

from chirho_mediation.errors import OptionError
from chirho_mediation.model.equation import site_prefix
from chirho_mediation.model.user.noise import support_of, traits_of, unwrapped
from chirho_mediation.model.user.parameters import PREFIX, ModuleParameters
from chirho_mediation.model.user.program import Program
from chirho_mediation.model.user.site import SiteEquation, SiteNode


class Structure(NamedTuple):
    equation: SiteEquation  # its parents are all that its code reads
    causes: tuple[str, ...]  # those among them that were seen to change it
    parameters: list[str]  # the plain ones that it reads


def trace_structure(
    program: Program, site_of: dict[str, str], values: dict[str, Tensor]
) -> dict[str, Structure]:
    """`values` are some rows for each site.

    A parent is any earlier site whose tensor flows into the distribution, which holds for any data. Changing each
    earlier site also finds those that reach it some other way, as through NumPy.
    """
    everything = ModuleParameters(
        program, {name: 1.0 for name, x in program.parameters.items() if x.requires_grad}
    )
    rng = np.random.default_rng(0)
    # Weights that start at 0 would hide an arrow, and large ones would saturate a sigmoid.
    trials = [
        {
            site: prior.transform(torch.from_numpy(prior.first + size * rng.standard_normal(prior.size)))
            for site, prior in everything.priors.items()
        }
        for size in (0.1, 1e-5)
    ]
    structures: dict[str, Structure] = {}
    for name, site in site_of.items():
        if program.sites[site]["value"].dim():
            raise OptionError(
                f"the site {site!r} must hold one number for a row; drop plates and trailing axes"
            )
        distribution = unwrapped(program.sites[site]["fn"])
        equation = SiteEquation(
            name=name,
            prefix=site_prefix(name, site_of),
            spelling=site,
            formula="",
            family_name=type(distribution).__name__,
            reads=tuple(structures),
            earlier=tuple((site_of[other], other, values[other][0].item()) for other in structures),
            support=support_of(distribution),
            site_traits=traits_of(distribution),
        )
        structures[name] = _traced(SiteNode(equation, everything, ""), trials, values)
    return structures


def _traced(node: SiteNode, trials: list[dict[str, Tensor]], values: dict[str, Tensor]) -> Structure:
    equation = node.equation
    shared = node.shared
    response = values[equation.name]
    earlier = equation.reads

    def score(parameters: dict[str, Tensor], given: dict[str, Tensor]) -> Tensor:
        return node.log_prob(parameters, given).nan_to_num()

    scores = [score(trial, values) for trial in trials]
    # Half of the rows, and not a typical half, must score as they do among all.
    half = np.argsort(values[(earlier or [equation.name])[-1]].numpy())[: len(response) // 2 + 1]
    if not torch.allclose(
        score(trials[0], {name: x[half] for name, x in values.items()}), scores[0][..., half]
    ):
        raise OptionError(
            f"in the model, {equation.spelling!r} depends on other rows, through something like x.mean() or x.std(), "
            "which would cancel the very changes that are asked about; centre and scale with fixed numbers"
        )

    def is_cause(name: str) -> bool:
        changed = values | {name: _others(values[name])}
        return any(not torch.equal(score(trial, changed), x) for trial, x in zip(trials, scores, strict=True))

    causes = tuple(filter(is_cause, earlier))
    tagged = {site: ProvenanceTensor(values[name], frozenset([name])) for site, name, _ in equation.earlier}
    vector = shared.flattened(trials[0], list(shared.shapes), response)[0]
    try:
        with shared.program.running():
            read = shared.at_site(
                equation.spelling, vector, tagged, lambda d: get_provenance(unwrapped(d).log_prob(response))
            )
    except OptionError:  # its code does not take tagged tensors, so nothing can be ruled out
        read = earlier
    with torch.enable_grad():
        leaves = {name: trials[0][PREFIX + name].clone().requires_grad_() for name in shared.spread}
        total = score(trials[0] | {PREFIX + name: x for name, x in leaves.items()}, values).sum()
        slopes = (
            torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
            if total.requires_grad
            else ()
        )
    parents = tuple(name for name in earlier if name in causes or name in read)
    return Structure(
        replace(equation, reads=parents, formula=f"module({', '.join(parents)})"),
        causes,
        [name for name, slope in zip(leaves, slopes, strict=False) if slope.any()],
    )


def _others(values: Tensor) -> Tensor:
    """Replace each value by another that occurs."""
    distinct, position = values.unique(return_inverse=True)
    return distinct.roll(len(distinct) // 2)[position]
