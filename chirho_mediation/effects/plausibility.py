"""Comparing what the equations generate with what was observed, to catch a model that explodes."""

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

SIMULATED_ROWS = 2_000  # enough for the arms' means where the equations are linear
# In a nonlinear model a few extreme rows and rare noise can decide a mean. So the rows are repeated up to the first
# number, and thinned only beyond the second.
NONLINEAR_SIMULATED_ROWS = 30_000
MAX_PLAUSIBILITY_ROWS = 1_000_000
# An arm's generated mean is off only if it passes both of these.
MAX_STANDARD_ERRORS = 5.0
MAX_MEAN_GAP = 0.5  # of the observed sd or, under a log link, of the observed mean if that is less
NEAR_COPY_R_SQUARED = 0.8  # of a mediator on the treatment, at which two equal arms lie four sds apart


class _Simulated(NamedTuple):
    rows: np.ndarray  # repeated, where there are few
    values: dict[str, Tensor]
    means: dict[str, np.ndarray]  # each variable's expectation, given its simulated parents


def check_arm_means(fit: Fit) -> list[Note]:
    """Generate every variable from each row's own treatment and covariates, and compare the arms' means."""
    simulated = _simulate(fit)
    notes = weight_notes(fit.sampling)
    rows = np.unique(simulated.rows)
    treatment = fit.table[fit.roles.treatment]
    weights = fit.sampling.weights_of(rows)
    x = fit.filled(treatment.name, rows)[0]
    if len(treatment.distinct) <= MAX_ARMS:
        arms = {f"= {treatment.label(arm)}": x == arm for arm in treatment.distinct}
    else:
        arms = {"is low": x <= x.mean(), "is high": x > x.mean()}
    arms = {arm: in_arm for arm, in_arm in arms.items() if in_arm.sum() > 1}

    def arm_means(values: np.ndarray) -> dict[str, float]:
        return {arm: np.average(values[in_arm], weights=weights[in_arm]) for arm, in_arm in arms.items()}

    for name, expectations in simulated.means.items():
        equation = fit.model.equations[name]
        observed = fit.filled(name, rows)[0]
        observed_means = arm_means(observed)
        generated_means = arm_means(expectations.reshape(-1, len(rows)).mean(0))
        sd = observed.std()
        for arm, in_arm in arms.items():
            observed_mean = observed_means[arm]
            generated_mean = generated_means[arm]
            standard_error = sd * np.linalg.norm(weights[in_arm]) / weights[in_arm].sum()
            scale = min(sd, abs(observed_mean)) if equation.traits.positive else sd
            max_gap = MAX_MEAN_GAP * scale
            if not abs(generated_mean - observed_mean) > max(MAX_STANDARD_ERRORS * standard_error, max_gap):
                continue
            finding = (
                f"where {treatment.name} {arm}, the equations give {name} a mean of {generated_mean:.3g} against "
                f"{observed_mean:.3g} {'with its gaps filled' if fit.table[name].gaps.any() else 'observed'}"
            )
            cause = _cause_in_few_rows(fit) or _unobserved_level(fit, name)
            # A formula that leaves the treatment out pulls the arms together, which the user may assume. So only a
            # mean beyond those of all the arms is refused.
            lowest = min(observed_means.values()) - max_gap
            highest = max(observed_means.values()) + max_gap
            if _can_explode(fit, name) and not lowest <= generated_mean <= highest:
                _refuse(finding, cause or _equation_advice(fit, simulated, name))
            cause = cause or "A formula may lack a term"
            notes.append(Note("arm_means", f"The model does not fit the arms: {finding}. {cause}."))
            break
    return notes


def check_world_means(fit: Fit, means: np.ndarray) -> None:
    """Refuse worlds [draws, worlds] whose mean outcome is far beyond any observed, or is set by a few wild draws."""
    name = fit.roles.outcome
    if not _can_explode(fit, name):
        return
    observed = fit.table[name].values
    low = np.nanmin(observed)
    high = np.nanmax(observed)
    mean = means.mean(0)
    wild = np.abs(mean - np.median(means, axis=0)) > np.nanstd(observed)
    if any(fit.model.equations[other].traits.positive for other in fit.roles.modelled):
        wild |= np.abs(mean - (low + high) / 2) > 1.5 * (high - low)
    if wild.any():
        worst = mean[wild][np.abs(mean[wild]).argmax()]
        finding = (
            f"in a counterfactual world the mean of {name} is {worst:.3g}, and it was observed from "
            f"{low:g} to {high:g}"
        )
        if low <= worst <= high:
            finding = f"in a counterfactual world a few wild draws set the mean of {name}, at {worst:.3g}"
        _refuse(finding, cause_in_data(fit) or _equation_advice(fit, _simulate(fit), name))


def cause_in_data(fit: Fit) -> str | None:
    """Say what in the data would send a counterfactual world far astray, whatever the families."""
    return _cause_in_few_rows(fit) or _near_copy(fit)


def _cause_in_few_rows(fit: Fit) -> str | None:
    return heavy_weights(fit.sampling) or far_value_advice(fit.notes)


def _unobserved_level(fit: Fit, name: str) -> str | None:
    """Name a level of a covariate at which the variable is always missing, if there is one."""
    seen = ~fit.table[name].gaps
    for column in (fit.table[other] for other in fit.roles.covariates if fit.table[other].levels):
        for level in np.setdiff1d(column.distinct, column.values[seen]):
            return (
                f"No row with {column.name} = {column.label(level)} has {name}, so nothing shows what it is there. "
                "Leave those rows out, or join that level to another"
            )
    return None


def _near_copy(fit: Fit) -> str | None:
    """Name a mediator that the treatment all but determines, if there is one."""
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
        if explained > NEAR_COPY_R_SQUARED:
            return (
                f"{name} nearly copies {treatment.name}, which explains {explained:.1%} of its variance. Hardly any "
                f"row has one value of {treatment.name} with the {name} of another, so the data cannot tell the "
                f"direct effect from the indirect one. Leave {name} out, or estimate only the total with effect()"
            )
    return None


def _can_explode(fit: Fit, name: str) -> bool:
    """Whether the variable's mean is unbounded and nonlinear in modelled variables, directly or through its parents."""
    equations = fit.model.equations
    upstream = {name}
    for equation in reversed(equations.values()):
        if equation.name in upstream and not equation.support:
            modelled_parents = set(equation.parents) & equations.keys()
            if not equation.is_linear_in(modelled_parents):
                return True
            upstream |= modelled_parents
    return False


def _simulate(fit: Fit) -> _Simulated:
    """Run the model at the posterior mean, with each cluster's likeliest effects."""
    roles = fit.roles
    model = fit.model
    rng = Stream.ARM_MEANS.generator(fit.settings.seed)
    count = len(fit.table)
    if any(_can_explode(fit, name) for name in roles.modelled):
        thinned = np.arange(0, count, count // MAX_PLAUSIBILITY_ROWS + 1)
        rows = np.tile(thinned, max(NONLINEAR_SIMULATED_ROWS // count, 1))
    else:
        rows = np.sort(rng.choice(count, min(count, SIMULATED_ROWS), replace=False))
    site_values = dict(fit.posterior_mean)
    like = next(iter(site_values.values()))
    earlier = model.generated[:-1]
    compared = [name for name in model.equations if _has_comparable_mean(fit, name)]
    parts: list[dict[str, Tensor]] = []
    expectations: list[dict[str, Tensor]] = []
    for chunk in slices(len(rows), 2**16):
        chunk_rows = rows[chunk]
        for equation in (model.nodes[name].equation for name in earlier):
            noise = rng.standard_normal((len(chunk_rows), equation.noises))
            if equation.name in fit.cluster_effects:
                noise = fit.cluster_effects[equation.name][0, fit.clusters_of(equation.name, chunk_rows)]
            site_values[equation.site("noise")] = like.new_tensor(noise)
        given = fit.values((roles.treatment, *fit.given), chunk_rows)
        generated = pyro.condition(model, data=site_values)(given, earlier)
        values = {name: x for name, x in generated.items() if name not in fit.cluster_effects}
        parts.append(values)
        expectations.append(
            {name: _mean(fit, name, values, chunk_rows).expand(len(chunk_rows)) for name in compared}
        )
    return _Simulated(
        rows,
        {name: torch.cat([part[name] for part in parts]) for name in parts[0]},
        {name: torch.cat([part[name] for part in expectations]).cpu().numpy() for name in expectations[0]},
    )


def _has_comparable_mean(fit: Fit, name: str) -> bool:
    """Whether the column's mean estimates the variable's: it is no survival outcome, text, or set of many levels."""
    equation = fit.model.equations[name]
    is_survival_outcome = equation.traits.survival and name == fit.roles.outcome
    return not is_survival_outcome and fit.table[name].kind != "text" and len(equation.support) <= 2


def _mean(fit: Fit, name: str, values: Mapping[str, Tensor], rows: np.ndarray) -> Tensor:
    """Return the variable's expectation given its parents' `values`, at the posterior mean. It broadcasts to [rows]."""
    return fit.conditional(name, fit.posterior_mean, rows, values).mean


def _refuse(finding: str, advice: str) -> NoReturn:
    raise FitError(f"the model explodes: {finding}. {advice}")


def _equation_advice(fit: Fit, simulated: _Simulated, name: str) -> str:
    fixes = list(_steep_terms(fit, simulated, name))
    if fixes:
        return f"Its mean grows too fast with {'; and with '.join(fixes)}"
    return f"The {fit.model.equations[name].family_name} family may not suit it; try another"


def _steep_terms(fit: Fit, simulated: _Simulated, name: str) -> Iterator[str]:
    """Yield advice on the parents whose extreme values move a variable's mean most, and then on their parents."""
    equation = fit.model.equations[name]
    values = simulated.values
    means = _mean(fit, name, values, simulated.rows).nan_to_num()
    relative_changes = {}  # in the mean, if one parent is winsorised
    for parent in equation.parents:
        if parent not in fit.roles.columns:
            continue
        column = fit.table[parent]
        if column.kind != "number" or len(column.distinct) <= 2:
            continue
        winsorised = values[parent].clamp(*np.nanquantile(column.values, [0.05, 0.95]))
        winsorised_means = _mean(fit, name, values | {parent: winsorised}, simulated.rows).nan_to_num()
        change = (means - winsorised_means).mean().abs() / means.abs().mean()
        relative_changes[parent] = change.nan_to_num(1.0).item()
    threshold = 0.5 * max([*relative_changes.values(), 0.1])
    for parent in relative_changes:
        if relative_changes[parent] <= threshold:
            continue
        if not equation.is_linear_in({parent}):
            yield f"{parent} in the formula for {name}, so write {_flatter_term(fit, name, parent)} there"
        if parent in fit.model.equations:
            yield from _steep_terms(fit, simulated, parent)


def _flatter_term(fit: Fit, name: str, parent: str) -> str:
    """Suggest a term that grows more slowly than the parent: its log where that is defined, and otherwise a spline."""
    parent_equation = fit.model.equations.get(parent)
    smallest = fit.table[parent].distinct[0]
    never_negative = smallest >= 0 and (parent_equation is None or parent_equation.traits.positive)
    if not (fit.model.equations[name].traits.positive and never_negative):
        return f"ns({quote(parent)})"
    is_count = parent_equation is not None and parent_equation.traits.counts
    if smallest > 0 and not is_count:
        return f"log({quote(parent)})"
    return f"log({quote(parent)} + 1)"
