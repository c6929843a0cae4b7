"""Holding what the equations generate against what was observed, to catch a model that explodes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import pyro
import torch
from torch import Tensor

from chirho_mediation.errors import FitError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.heavy_weights import heavy_weights, weight_notes
from chirho_mediation.model.chunks import slices
from chirho_mediation.notes import Note, far_value_advice
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.formula.terms import quote

POINTS = 2_000
MANY_POINTS = 30_000  # where a few extreme rows and rare noise can decide a mean
MAX_ROWS = 1_000_000
MAX_STANDARD_ERRORS = 5.0
MAX_GAP = 0.5  # of the observed sd or, under a log link, of the observed mean if that is less
NEAR_COPY = 0.8  # R-squared on the treatment, at which two equal arms lie four sds apart


class _Simulated(NamedTuple):
    rows: np.ndarray  # repeated, where there are few
    values: dict[str, Tensor]
    means: dict[str, np.ndarray]  # each variable's expectation, given its simulated parents


def check_arm_means(fit: Fit) -> list[Note]:
    """Generate every variable from each row's own treatment and covariates, and compare the arms' means."""
    simulated = _simulate(fit)
    notes = weight_notes(fit.sampling)
    rows = np.unique(simulated.rows)
    treatment, weights = fit.table[fit.roles.treatment], fit.sampling.weights_of(rows)
    x = fit.filled(treatment.name, rows)[0]
    if len(treatment.distinct) <= MAX_ARMS:
        arms = {f"= {treatment.label(arm)}": x == arm for arm in treatment.distinct}
    else:
        arms = {"is low": x <= x.mean(), "is high": x > x.mean()}
    for name, by_point in simulated.means.items():
        equation, observed = fit.model.equations[name], fit.filled(name, rows)[0]
        generated = by_point.reshape(-1, len(rows)).mean(0)
        means = {
            arm: [np.average(y[inside], weights=weights[inside]) for y in (observed, generated)]
            for arm, inside in arms.items()
            if inside.sum() > 1
        }
        sd = observed.std()
        for arm, (seen, made) in means.items():
            error = sd * np.linalg.norm(weights[arms[arm]]) / weights[arms[arm]].sum()
            size = min(sd, abs(seen)) if equation.traits.positive else sd
            if not abs(made - seen) > max(MAX_STANDARD_ERRORS * error, MAX_GAP * size):
                continue
            found = (
                f"where {treatment.name} {arm}, the equations give {name} a mean of {made:.3g} against "
                f"{seen:.3g} {'with its gaps filled' if fit.table[name].gaps.any() else 'observed'}"
            )
            cause = _cause_in_few_rows(fit) or _level_without(fit, name)
            # A formula that leaves the treatment out pulls the arms together, and that is the user's to assume.
            ends = [pair[0] for pair in means.values()]
            if (
                _can_explode(fit, name)
                and not min(ends) - MAX_GAP * size <= made <= max(ends) + MAX_GAP * size
            ):
                _refuse(found, cause or _equation_advice(fit, simulated, name))
            cause = cause or "A formula may lack a term"
            notes.append(Note("arm_means", f"The model does not fit the arms: {found}. {cause}."))
            break
    return notes


def check_world_means(fit: Fit, means: np.ndarray) -> None:
    """Refuse worlds [draws, worlds] whose mean outcome is far beyond any observed, or is set by a few wild draws."""
    name = fit.roles.outcome
    if not _can_explode(fit, name):
        return
    observed, mean = fit.table[name].values, means.mean(0)
    low, high = np.nanmin(observed), np.nanmax(observed)
    wild = (np.abs(mean - (low + high) / 2) > 1.5 * (high - low)) & any(
        fit.model.equations[other].traits.positive for other in fit.roles.modelled
    )
    wild |= np.abs(mean - np.median(means, axis=0)) > np.nanstd(observed)
    if wild.any():
        worst = mean[wild][np.abs(mean[wild]).argmax()]
        found = (
            f"in a counterfactual world the mean of {name} is {worst:.3g}, and it was observed from "
            f"{low:g} to {high:g}"
        )
        if low <= worst <= high:
            found = f"in a counterfactual world a few wild draws set the mean of {name}, at {worst:.3g}"
        advice = cause_in_data(fit) or _equation_advice(fit, _simulate(fit), name)
        if any(note.code == "terms_added" for note in fit.notes):
            advice += ". With flexible=False the equations take no curves"
        _refuse(found, advice)


def cause_in_data(fit: Fit) -> str | None:
    """Say what in the data would send a counterfactual world far astray, whatever the families."""
    return _cause_in_few_rows(fit) or _near_copy(fit)


def _cause_in_few_rows(fit: Fit) -> str | None:
    return heavy_weights(fit.sampling) or far_value_advice(fit.notes)


def _level_without(fit: Fit, name: str) -> str | None:
    seen = ~fit.table[name].gaps
    for column in (fit.table[other] for other in fit.roles.covariates if fit.table[other].levels):
        for level in np.setdiff1d(column.distinct, column.values[seen]):
            return (
                f"No row with {column.name} = {column.label(level)} has {name}, so nothing shows what it is there. "
                "Leave those rows out, or join that level to another"
            )
    return None


def _near_copy(fit: Fit) -> str | None:
    treatment = fit.table[fit.roles.treatment]
    for name in fit.roles.modelled:
        if name == fit.roles.outcome or name not in fit.table.columns or fit.table[name].kind != "number":
            continue
        seen = fit.table.observed([treatment.name, name])
        x = treatment.values[seen]
        mediator = fit.table[name].values[seen]
        if not seen.any() or not np.ptp(mediator):
            continue
        if len(treatment.distinct) <= MAX_ARMS:
            design = (x[:, None] == treatment.distinct).astype(float)
        else:
            design = np.column_stack([np.ones(len(x)), x])
        explained = (design @ least_squares(design, mediator)).var() / mediator.var()
        if explained > NEAR_COPY:
            return (
                f"{name} nearly copies {treatment.name}, which explains {explained:.1%} of its variance. Hardly any "
                f"row has one value of {treatment.name} with the {name} of another, so the data cannot tell the "
                f"direct effect from the indirect one. Leave {name} out, or estimate only the total with effect()"
            )
    return None


def _can_explode(fit: Fit, name: str) -> bool:
    equations, reached = fit.model.equations, {name}
    for equation in reversed(equations.values()):
        if equation.name in reached and not equation.support:
            moving = set(equation.parents) & equations.keys()
            if not equation.is_linear_in(moving):
                return True
            reached |= moving
    return False


def _simulate(fit: Fit) -> _Simulated:
    """Run the model at the posterior mean, with each cluster's likeliest effects."""
    roles, rng, count = fit.roles, Stream.ARM_MEANS.generator(fit.settings.seed), len(fit.table)
    if any(_can_explode(fit, name) for name in roles.modelled):
        rows = np.tile(np.arange(0, count, count // MAX_ROWS + 1), max(MANY_POINTS // count, 1))
    else:
        rows = np.sort(rng.choice(count, min(count, POINTS), replace=False))
    known, model = dict(fit.posterior_mean), fit.model
    like, earlier = next(iter(known.values())), model.generated[:-1]
    compared = [
        n
        for n, e in model.equations.items()
        if not (e.traits.survival and n == roles.outcome)
        and fit.table[n].kind != "text"
        and len(e.support) <= 2
    ]
    parts: list[dict[str, Tensor]] = []
    expectations: list[dict[str, Tensor]] = []
    for some in (rows[part] for part in slices(len(rows), 2**16)):
        for equation in (model.nodes[name].equation for name in earlier):
            noise = rng.standard_normal((len(some), equation.noises))
            if equation.name in fit.cluster_effects:
                noise = fit.cluster_effects[equation.name][0, fit.clusters_of(equation.name, some)]
            known[equation.site("noise")] = like.new_tensor(noise)
        given = fit.values((roles.treatment, *fit.given), some)
        values = pyro.condition(model, data=known)(given, earlier)
        parts.append({name: x for name, x in values.items() if name not in fit.cluster_effects})
        expectations.append({name: _mean(fit, name, parts[-1], some).expand(len(some)) for name in compared})
    return _Simulated(
        rows,
        {name: torch.cat([part[name] for part in parts]) for name in parts[0]},
        {name: torch.cat([part[name] for part in expectations]).cpu().numpy() for name in expectations[0]},
    )


def _mean(fit: Fit, name: str, values: Mapping[str, Tensor], rows: np.ndarray) -> Tensor:
    return fit.conditional(name, fit.posterior_mean, rows, values).mean


def _refuse(found: str, advice: str) -> NoReturn:
    raise FitError(f"the model explodes: {found}. {advice}")


def _equation_advice(fit: Fit, simulated: _Simulated, name: str) -> str:
    fixes = list(_steep_terms(fit, simulated, name))
    if fixes:
        return f"Its mean grows too fast with {'; and with '.join(fixes)}"
    return f"The {fit.model.equations[name].family_name} family may not suit it; try another"


def _steep_terms(fit: Fit, simulated: _Simulated, name: str) -> Iterator[str]:
    """Follow the blame upstream, to the parents whose most extreme values move a variable's mean most."""
    equation, values = fit.model.equations[name], simulated.values
    full, moves = _mean(fit, name, values, simulated.rows).nan_to_num(), {}
    for parent in (
        p
        for p in equation.parents
        if p in fit.roles.columns and fit.table[p].kind == "number" and len(fit.table[p].distinct) > 2
    ):
        usual = values[parent].clamp(*np.nanquantile(fit.table[parent].values, [0.05, 0.95]))
        tamed = _mean(fit, name, values | {parent: usual}, simulated.rows).nan_to_num()
        moves[parent] = ((full - tamed).mean().abs() / full.abs().mean()).nan_to_num(1.0).item()
    for parent in (parent for parent in moves if moves[parent] > 0.5 * max(*moves.values(), 0.1)):
        if not equation.is_linear_in({parent}):
            own, least = fit.model.equations.get(parent), fit.table[parent].distinct[0]
            can_log = equation.traits.positive and least >= 0 and (own is None or own.traits.positive)
            term = (
                ("log({})" if least > 0 and not (own and own.traits.counts) else "log({} + 1)")
                if can_log
                else "ns({})"
            )
            yield f"{parent} in the formula for {name}, so write {term.format(quote(parent))} there"
        if parent in fit.model.equations:
            yield from _steep_terms(fit, simulated, parent)
