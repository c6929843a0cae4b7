"""Analyses with one gaussian mediator, a gaussian outcome and default equations, as one batch of tensors.

Effects do not depend on units, so each analysis is standardised, and they all share one structural model. Their
data, priors, guides and draws get a leading axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.batches.screening import path_p_values
from chirho_mediation.equations.plan import MAX_ARMS, plan_equations
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.posterior import sample_targets
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.model.build import EXACT, build_equation, build_node
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.least_squares import least_squares, r_factors
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.randomness import Stream
from chirho_mediation.selection.flexible import Selection
from chirho_mediation.spec.contrast import Arms, choose_arms
from chirho_mediation.spec.options import Options, ReadingOptions
from chirho_mediation.spec.roles import assign_roles
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.study import Study, study_of
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.worlds.engine import Worlds
from chirho_mediation.worlds.estimands import split_effects
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.summary import Effect, proportions, summarise

FEW = 10  # analyses
_MAY_BE_SET = {
    "treatment",
    "mediators",
    "outcome",
    "covariates",
    "control",
    "treated",
    "interaction",
    "missing",
    "flexible",
    "intervals",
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


def stays_straight(table: Table, options: Options, analyses: int) -> bool:
    """Whether an analysis can be stacked, because its default equations take no more terms.

    Among many, a term must be that much clearer, or chance alone would send half of them to be fitted on their own.
    """
    if not options.flexible:
        return True
    roles = assign_roles(options, table.resolve)
    table = replace(table, columns={name: table[name] for name in roles.columns})
    selection = Selection(plan_equations(options, roles, table), options, roles, table, Sampling())
    selection.choose(max(analyses / FEW, 1))
    return not selection.reasons


def is_gaussian(column: Column) -> bool:
    return column.kind == "number" and not column.gaps.any() and len(column.distinct) > 2


@dataclass(frozen=True, eq=False)
class Predictors:
    """A treatment with the control at 0 and the treated at 1, [rows], and coded covariates, [rows, columns]."""

    treatment: np.ndarray
    covariates: np.ndarray

    @classmethod
    def of(cls, table: Table, options: Options) -> "Predictors | None":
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
    predictors: Sequence[Predictors],
    mediators: np.ndarray,
    outcomes: np.ndarray,
    options: Options,
    device: torch.device,
) -> list[Stacked | None]:
    """`predictors` holds one for all analyses or one for each; the others are [analyses, rows].

    An analysis that is degenerate or fails its check gives None, and must be fitted on its own.
    """
    covariates = np.stack([own.covariates for own in predictors])
    arrays = {
        "x": np.stack([own.treatment for own in predictors]),
        "m": _standardised(mediators),
        "y": _standardised(outcomes),
    }
    arrays |= {f"c{number}": covariates[..., number] for number in range(covariates.shape[-1])}
    study = _template(arrays, options)
    data = Dataset({name: x[:, None] for name, x in arrays.items()}, Sampling(), device)
    with isolated():
        plans = plan_equations(study.options, study.roles, study.table)
        equations = [build_equation(plan, "x", study.table) for plan in plans]
        if not (sound := np.all([_is_sound(equation, data) for equation in equations], axis=0)).all():
            some = predictors if len(predictors) == 1 else list(compress(predictors, sound))
            rest = iter(
                fit_stacked(some, mediators[sound], outcomes[sound], options, device) if sound.any() else ()
            )
            return [next(rest) if is_sound else None for is_sound in sound]
        nodes = [
            build_node(equation, plan, study.table, data)
            for equation, plan in zip(equations, plans, strict=True)
        ]
        model = StructuralModel("x", nodes)
        targets = factorise(model, data, options.seed)
        sampled = sample_targets(targets, list(map(find_mode, targets)), options, must_pass=False)
        draws = {
            site: x
            for target, (points, _) in zip(targets, sampled, strict=True)
            for site, x in target.constrain(points)[0].items()
        }

        split, like = split_effects(study.roles, Arms(0.0, 1.0)), sampled[0].points
        worlds = list(dict.fromkeys(world for estimand in split.values() for world in estimand.signs))
        engine = Worlds(model, worlds, [Readout("")], like, batch_dims=2)
        # The equations are linear in the covariates, so their mean row stands for all. Each draw has its own.
        given = _mean_rows(covariates, options, like)
        means = engine({site: x[:, :, None] for site, x in draws.items()}, given, like.new_zeros(1, 1, 0))[
            ..., 0, 0
        ]
        signs = like.new_tensor(
            [[estimand.signs.get(world, 0) for world in engine.worlds] for estimand in split.values()]
        )
        effect_draws = (
            torch.einsum("ew,wad->aed", signs, means).cpu().numpy() * outcomes.std(1)[:, None, None]
        )
        # In linear equations, any two show the paths.
        two_rows = dict.fromkeys(arrays, like.new_tensor([0.0, 1.0]))
        p_values = np.transpose(path_p_values(model, draws, two_rows, Arms(0.0, 1.0), data.rows))
    found: list[Stacked | None] = []
    for own, (first, second), *checks in zip(
        effect_draws, p_values, *(each.diagnostics for each in sampled), strict=True
    ):
        worth = min(check.effective for check in checks)
        effects = {
            key: summarise(split[key], x, options.level, worth, 0.0)
            for key, x in zip(split, own, strict=True)
        }
        stacked = Stacked([*effects.values(), *proportions(effects, options.level, worth)], (first, second))
        found.append(stacked if all(check.passed for check in checks) else None)
    return found


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


def _template(arrays: dict[str, np.ndarray], options: Options) -> Study:
    """The study that sets the equations. It has stand-ins for m and y, so that no one analysis can spoil them."""
    noise = dict(
        zip(
            "my",
            _standardised(Stream.TEMPLATE.generator(0).standard_normal((2, arrays["x"].shape[1]))),
            strict=True,
        )
    )
    columns = {name: Column(name, "number", noise.get(name, x[0]).copy()) for name, x in arrays.items()}
    names = {"treatment": "x", "mediators": ["m"], "outcome": "y", "covariates": list(arrays)[3:]}
    plain = Options.checked({**names, "control": 0, "treated": 1, "interaction": options.interaction})
    return study_of(Table(columns, np.arange(len(noise["m"]))), plain)


def _is_sound(equation: FormulaEquation, data: Dataset) -> np.ndarray:
    """Mark the analyses that have a design of full rank, and in every arm noise and rows enough."""
    factors = r_factors(equation, data)
    pooled, ones, y = least_squares(factors), *(factors[..., column].cpu().numpy() for column in (-2, -1))
    rows = np.square(ones).sum(-1)
    within = np.square(y).sum(-1) - np.square((ones * y).sum(-1)) / rows.clip(min=1)
    least = np.minimum(np.abs(np.diagonal(pooled.r_factor, axis1=-2, axis2=-1)).min(-1), pooled.residual_sd)
    return ((least > 10 * EXACT) & ((within > 1e-6) & (rows > 2 * equation.design.width + 4)).all(-1))[:, 0]


def _mean_rows(covariates: np.ndarray, options: Options, like: Tensor) -> dict[str, Tensor]:
    """Return each covariate's mean, [1 or analyses, 1 or draws, 1]."""
    means, rows = covariates.mean(1, keepdims=True), covariates.shape[1]
    if options.average_over == "population" and covariates.size:
        bootstrap = Bootstrap(Sampling(), rows, options.seed)
        totals = np.zeros((len(bootstrap.mass), len(covariates), covariates.shape[-1]))
        np.add.at(totals, bootstrap.unit, covariates.swapaxes(0, 1) / rows)
        means = np.concatenate(
            [np.tensordot(multipliers, totals, 1) for _, multipliers in bootstrap.weights(options.draws)]
        ).swapaxes(0, 1)
    return {
        "x": like.new_zeros(1),
        **{f"c{n}": like.new_tensor(means[..., n, None]) for n in range(means.shape[-1])},
    }
