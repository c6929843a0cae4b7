"""Analyses with one gaussian mediator, a gaussian outcome and default equations, as one batch of tensors.

Effects do not depend on units, so each analysis is standardised, and they all share one structural model. Their
data, priors, guides and draws get a leading axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.batches.screening import path_p_values
from chirho_mediation.checks.regressions import coded
from chirho_mediation.fitting import prepare_equations, study_of
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.importance import MAX_WEIGHT, REFIT_BELOW, resampled, student_draws
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.likelihood.block import Block
from chirho_mediation.likelihood.sufficient import GaussianLikelihood
from chirho_mediation.model.build import EXACT
from chirho_mediation.model.form import Form
from chirho_mediation.model.prior import Prior, default_prior
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.spec.contrast import Arms, choose_arms
from chirho_mediation.spec.equations import MAX_ARMS
from chirho_mediation.spec.options import Options, ReadingOptions
from chirho_mediation.spec.roles import Roles
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.worlds.engine import Worlds
from chirho_mediation.worlds.estimands import split_effects
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.summary import Effect, proportions, summarise

_MAY_BE_SET = {
    "treatment",
    "mediators",
    "outcome",
    "covariates",
    "control",
    "treated",
    "interaction",
    "missing",
}
_MAY_BE_SET |= {"average_over", "level", "draws", "seed", "device", *ReadingOptions.model_fields}


def could_stack(options: Options) -> bool:
    plain = all(
        getattr(options, name) == field.default
        for name, field in Options.model_fields.items()
        if name not in _MAY_BE_SET
    )
    return (
        plain
        and len(options.mediators) == 1
        and not isinstance(options.treated, tuple)
        and options.treated != "all"
    )


def is_gaussian(column: Column) -> bool:
    return column.kind == "number" and not column.gaps.any() and len(column.distinct) > 2


@dataclass(frozen=True, eq=False)
class Design:
    """A treatment with the control at 0 and the treated at 1, [rows], and coded covariates, [rows, columns]."""

    treatment: np.ndarray
    covariates: np.ndarray

    @classmethod
    def of(cls, table: Table, options: Options) -> "Design | None":
        """Return None where the treatment enters by level, or the rows have gaps."""
        column, arms = table[options.treatment], choose_arms(table[options.treatment], options)
        by_level = len(column.distinct) > 2 and (column.kind == "text" or len(column.distinct) <= MAX_ARMS)
        if by_level or not table.observed([options.treatment, *options.covariates]).all():
            return None
        scaled = (column.values - arms.control) / (arms.treated - arms.control) + 0.0
        return cls(scaled, coded(table, options.covariates, np.arange(len(table))))


@dataclass(frozen=True, eq=False)
class Stacked:
    effects: list[Effect]
    p_values: tuple[float, float]


def fit_stacked(
    designs: Sequence[Design],
    mediators: np.ndarray,
    outcomes: np.ndarray,
    options: Options,
    device: torch.device,
) -> list[Stacked | None]:
    """`designs` holds one for all analyses or one for each; the others are [analyses, rows].

    An analysis that is degenerate or fails its check gives None, and must be fitted on its own.
    """
    from chirho_mediation.inference.svi import fit_guides  # Lightning takes seconds to import

    covariates = np.stack([design.covariates for design in designs])
    arrays = {
        name: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        for name, x in (("m", mediators), ("y", outcomes))
    }
    arrays |= {"x": np.stack([design.treatment for design in designs])}
    arrays |= {f"c{number}": covariates[..., number] for number in range(covariates.shape[-1])}
    roles = Roles("x", ("m",), "y", tuple(arrays)[3:])
    values = {name: torch.tensor(x, device=device) for name, x in arrays.items()}
    for_guides, *for_blocks = np.random.default_rng([options.seed, 0]).spawn(3)
    with isolated():
        blocks, sound = zip(*(_block(form, values) for form in _forms(arrays, roles, options)), strict=True)
        passed, theta, effective = sound[0] & sound[1], {}, list[Tensor]()
        for block, guide, rng in zip(
            blocks, fit_guides(blocks, list(map(find_mode, blocks)), for_guides), for_blocks, strict=True
        ):
            z, log_density = map(
                guide.mean.new_tensor, student_draws(2 * max(options.draws, 1000), guide.mean.shape[-1], rng)
            )
            weights = (block.log_density(guide(z)) - log_density).nan_to_num(-1e300).softmax(-1)
            passed &= (1 / weights.square().sum(-1) >= REFIT_BELOW * len(z)) & (weights.amax(-1) < MAX_WEIGHT)
            kept, worth = resampled(z, weights.where(passed[:, None], 1 / len(z)), options.draws, rng)
            theta[block.mechanisms[0].site], effective = guide(kept), [*effective, worth]
        model = StructuralModel("x", [block.mechanisms[0] for block in blocks])
        split = split_effects(roles, Arms(0.0, 1.0))
        worlds = list(dict.fromkeys(world for estimand in split.values() for world in estimand.signs))
        # The equations are linear in the covariates, so their mean row stands for all. Each draw has its own.
        given = _mean_rows(covariates, options, values["x"])
        engine = Worlds(model, "y", worlds, [Readout("")], batch_dims=2)
        means = engine({site: x[:, :, None] for site, x in theta.items()}, given, z.new_zeros(1, 1, 0))[
            ..., 0, 0
        ]
        signs = z.new_tensor(
            [[estimand.signs.get(world, 0) for world in worlds] for estimand in split.values()]
        )
        draws = torch.einsum("ew,wad->aed", signs, means).cpu().numpy() * outcomes.std(1)[:, None, None]
        # In linear equations any two rows show the paths.
        two_rows = dict.fromkeys(values, z.new_tensor([0.0, 1.0]))
        p_values = path_p_values(model, theta, two_rows, Arms(0.0, 1.0), mediators.shape[1])
    found: list[Stacked | None] = []
    for own, worth, sound_fit, *p in zip(
        draws, torch.minimum(*effective).tolist(), passed.tolist(), *p_values, strict=True
    ):
        effects = {
            key: summarise(split[key], x, options.level, worth, 0.0)
            for key, x in zip(split, own, strict=True)
        }
        found.append(
            Stacked([*effects.values(), *proportions(effects, options.level, worth)], (p[0], p[1]))
            if sound_fit
            else None
        )
    return found


def _forms(arrays: dict[str, np.ndarray], roles: Roles, options: Options) -> list[Form]:
    """The default equations for this design, built on stand-ins so that no one analysis can spoil them."""
    noise = dict(
        zip("my", np.random.default_rng([0, 10]).standard_normal((2, arrays["x"].shape[1])), strict=True)
    )
    columns = {name: Column(name, "number", noise.get(name, x[0]).copy()) for name, x in arrays.items()}
    names = {"treatment": "x", "mediators": ["m"], "outcome": "y", "covariates": roles.covariates}
    plain = Options.checked({**names, "control": 0, "treated": 1, "interaction": options.interaction})
    equations, _ = prepare_equations(
        study_of(Table(columns, np.arange(len(noise["m"]))), plain), torch.device("cpu")
    )
    return [form for equation in equations if isinstance(form := equation.mechanism.form, Form)]


def _block(form: Form, values: dict[str, Tensor]) -> tuple[Block, Tensor]:
    """Return the equation's block, and which analyses have a design of full rank and noise in every arm."""
    y, width = values[form.column], form.design.width
    whole = torch.cat([form.design.matrix(values), torch.ones_like(y)[..., None], y[..., None]], -1)
    arm = form.arm(values).expand(y.shape)
    roots = torch.stack(
        [torch.linalg.qr(whole * (arm == n)[..., None], mode="r").R for n in range(len(form.arms) or 1)], 1
    )
    pooled = torch.linalg.qr(
        roots.flatten(1, 2)[..., [*range(width), width + 1]], mode="r"
    ).R.cpu().numpy() / np.sqrt(y.shape[1])
    rows, totals = (roots[..., -2] * roots[..., column] for column in (-2, -1))
    within = roots[..., -1].square().sum(-1) - totals.sum(-1).square() / rows.sum(-1)
    sound = np.abs(np.diagonal(pooled, axis1=1, axis2=2)).min(1) > 10 * EXACT
    sound &= ((within > 1e-6) & (rows.sum(-1) > 2 * width + 4)).all(-1).cpu().numpy()
    # Stand-ins keep the unsound analyses from upsetting the others' arithmetic.
    pooled[~sound] = np.eye(width + 1)
    stand_in = torch.eye(width + 2, dtype=y.dtype, device=y.device) * np.sqrt(y.shape[1])
    roots = roots.where(torch.as_tensor(sound, device=y.device)[:, None, None, None], stand_in)

    defaults = form.family.defaults(np.array([-1.0, 1.0]))
    priors = [default_prior(form, root[:width, :width], np.eye(width)[0], defaults) for root in pooled]
    mean, scale = (np.stack([getattr(prior, name) for prior in priors]) for name in ("mean", "scale"))
    mechanism = Regression(form, Prior(mean[:, None], scale[:, None], np.zeros((0, form.size)))).to(y.device)
    least_squares = np.linalg.solve(pooled[:, :width, :width], pooled[:, :width, width:])[..., 0]
    start = np.hstack([least_squares, np.log(np.abs(pooled[:, -1, -1:])).repeat(form.extras, 1)])
    block = Block(
        [mechanism], GaussianLikelihood(mechanism.site, roots), y.new_tensor(start), y.new_tensor(scale)
    )
    return block, torch.as_tensor(sound, device=y.device)


def _mean_rows(covariates: np.ndarray, options: Options, like: Tensor) -> dict[str, Tensor]:
    """Return each covariate's mean, [1 or analyses, 1 or draws, 1]."""
    means, rows = covariates.mean(1, keepdims=True), covariates.shape[1]
    if options.average_over == "population" and covariates.size:
        bootstrap = Bootstrap(Sampling(), rows, options.seed)
        totals = np.zeros((len(bootstrap.mass), len(covariates), covariates.shape[-1]))
        np.add.at(totals, bootstrap.unit, covariates.swapaxes(0, 1) / rows)
        means = np.concatenate(
            [np.tensordot(pull, totals, 1) for _, pull in bootstrap.pulls(options.draws)]
        ).swapaxes(0, 1)
    return {
        "x": like.new_zeros(1),
        **{f"c{n}": like.new_tensor(means[..., n, None]) for n in range(means.shape[-1])},
    }
