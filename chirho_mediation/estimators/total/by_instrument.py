"""A total effect by an instrument: the ratio of its effect on the outcome to its effect on the treatment."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.estimands import share_of_compliers
from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.effects.summary import summarise
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.estimator import (
    CONTRASTS,
    GAPS,
    NO_EXTRAS,
    Check,
    Estimator,
    contrast_and_level,
)
from chirho_mediation.estimators.structural.assembly import assemble
from chirho_mediation.estimators.structural.fitting import fit_assembled
from chirho_mediation.estimators.total.bounds import bound_effects
from chirho_mediation.estimators.total.reduced_form import reduced_form, slopes, with_outcome_filled
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.notes import Note
from chirho_mediation.numerics.rubin import for_interval
from chirho_mediation.study.compliance import MIN_FIRST_STAGE_F
from chirho_mediation.study.features import GPU, TOTAL_EFFECT

SLOPES = "slopes"  # the site of those two effects
MAX_SHARE_OF_FIRST_STAGE_T = (
    0.9  # caps the statistic of the draws beyond the interval, which keeps them finite
)
NO_ENDS = "the instrument is so weak that the interval has no ends"


class ByInstrument(Estimator):
    name = "instrument"
    noun = "an instrument in effect"
    advice = "it gives one linear slope"
    identifies_means = False
    supports = frozenset(
        {*GAPS, *CONTRASTS, *NO_EXTRAS, TOTAL_EFFECT, "instrument", "shift", "standardize", GPU}
        | {"cluster", "strata", "weights", "equations", "prior_scale", "interaction=False"}
        | {"inference='svi'", "intervals='model'", "check()"}
    )

    def with_equations(self, analysis: Analysis) -> Analysis:
        return replace(analysis, reduced_form=reduced_form(analysis))

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        assert analysis.reduced_form is not None
        _sign_and_size(analysis)
        check(Outline.without_equations(analysis.study))
        reduced = fit_assembled(assemble(with_outcome_filled(analysis.reduced_form)))
        draws = {SLOPES: torch.from_numpy(np.column_stack(slopes(reduced)))}
        fit = Fit.of(analysis, analysis.study, replace(reduced.posterior, draws=draws))
        return replace(fit, reduced_form=reduced, findings=(*reduced.analysis.notes, *reduced.findings))

    def world_means(self, fit: Fit, request: Request) -> WorldMeans:
        """Only their difference is identified, so the means are taken from that under control."""
        question = request.query.question
        slope = _fieller(fit, question.level).draws
        effect = slope * _sign_and_size(replace(fit.analysis, question=question))
        baseline = request.split["te"].baseline
        means = [0 * effect if world == baseline else effect for world in request.worlds]
        return WorldMeans(request.worlds, torch.from_numpy(np.array(means))[:, None, None])

    def completed(self, fit: Fit, answer: Answer) -> Answer:
        total = answer.effects["te"]
        notes = []
        strength = first_stage_f(fit)
        if strength < MIN_FIRST_STAGE_F:
            message = (
                f"{fit.roles.instrument} is a weak instrument: its first-stage F is {strength:.1f}, "
                f"under {MIN_FIRST_STAGE_F:g}. "
                "The interval allows for that, but the estimate is a median that leans towards the confounded one."
            )
            notes.append(Note("weak_instrument", message))
            total = replace(total, mean=None, sd=None, mcse=None)
        if not _fieller(fit, answer.question.level).has_ends:
            total = replace(total, lower=-np.inf, upper=np.inf, caveat=NO_ENDS)
        for_compliers, about_them = _of_compliers(fit, answer)
        return answer.with_effects([total, *for_compliers], [*notes, *about_them])


def first_stage_f(fit: Fit) -> float:
    on_treatment = fit.posterior.draws[SLOPES][:, 0].numpy()
    return float(on_treatment.mean() ** 2 / on_treatment.var())


def _sign_and_size(analysis: Analysis) -> float:
    """Return the factor that turns the slope, in the reduced form's coding, into the effect that was asked for."""
    arms, level = contrast_and_level(analysis, "an instrument in effect")
    treatment = analysis.table[analysis.roles.treatment]
    outcome = analysis.table[analysis.roles.outcome]
    if level is not None and len(outcome.distinct) != 2:
        raise OptionError(
            f"with an instrument, outcome_level needs two levels, but {outcome.name!r} has {outcome.describe_values()}"
        )
    change = arms.treated - arms.control
    size = float(np.sign(change)) if len(treatment.distinct) == 2 else change
    return -size if level == 0 else size


def _of_compliers(fit: Fit, answer: Answer) -> tuple[list[Effect], list[Note]]:
    """With a binary instrument and treatment, their share and, for a binary outcome, bounds for everyone."""
    instrument = str(fit.roles.instrument)
    if any(len(fit.table[name].distinct) != 2 for name in (instrument, fit.roles.treatment)):
        return [], []
    reduced = fit.with_equations
    level = answer.question.level
    on_treatment = fit.posterior.draws[SLOPES][:, 0].numpy()
    shares = on_treatment * np.sign(on_treatment.mean())
    share = summarise(
        share_of_compliers(instrument), shares, level, len(shares), 0.0, reduced.pooled_imputations
    )
    if answer.readouts[0].is_mean:
        return [share], []
    is_reversed = _sign_and_size(replace(fit.analysis, question=answer.question)) < 0
    bounds, notes = bound_effects(reduced, level, is_reversed)
    return [share, *bounds], notes


class _Ratio(NamedTuple):
    draws: np.ndarray
    has_ends: bool


def _fieller(fit: Fit, level: float) -> _Ratio:
    """Each draw is the slope at which Anderson and Rubin's statistic takes that draw's value, as Fieller solved for it.

    So the interval is theirs, and holds however weak the instrument is. The plain ratio of the draws would not.
    """
    on_treatment, on_outcome = fit.posterior.draws[SLOPES].numpy().T
    first_stage = on_treatment.mean()
    estimate = on_outcome.mean() / first_stage
    errors = (on_outcome - estimate * on_treatment) / first_stage
    (variance, covariance), (_, first_stage_variance) = np.cov(errors, on_treatment / first_stage)
    z = for_interval(errors / np.sqrt(variance), level, fit.with_equations.pooled_imputations)

    # A statistic as large as the first stage's t is reached by no finite slope.
    first_stage_t = first_stage_variance**-0.5
    critical = np.abs(np.quantile(z, [(1 - level) / 2, (1 + level) / 2])).max()
    has_ends = bool(critical < first_stage_t)
    max_z = MAX_SHARE_OF_FIRST_STAGE_T * first_stage_t
    if has_ends:
        max_z = max(max_z, (critical + first_stage_t) / 2)
    z = z.clip(-max_z, max_z)
    denominator = 1 - z**2 * first_stage_variance
    root = np.sqrt(z**2 * covariance**2 + variance * denominator)
    return _Ratio(estimate + z * (root - z * covariance) / denominator, has_ends)
