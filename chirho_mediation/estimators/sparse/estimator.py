"""The estimator for mediators that are many for the rows."""

from dataclasses import replace

from chirho_mediation.defaults.choose import with_equations
from chirho_mediation.defaults.filling.copies import COSTLY_COPIES, filled
from chirho_mediation.defaults.terms.written import terms_notes
from chirho_mediation.effects.answer import Answer
from chirho_mediation.estimators.estimator import CONTRASTS, DESCRIPTIONS, GAPS, NO_EXTRAS, SCALES, Check
from chirho_mediation.estimators.sparse.fit import sparse_fit
from chirho_mediation.estimators.sparse.pool import without_mediators
from chirho_mediation.estimators.sparse.shares import shares_of
from chirho_mediation.estimators.sparse.sums import with_product_sums
from chirho_mediation.estimators.structural.assembly import assemble
from chirho_mediation.estimators.structural.estimators import Structural
from chirho_mediation.estimators.structural.fitting import outline_of
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.contrast import choose_arms
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.features import CENSORING


class Sparse(Structural):
    name = "sparse"
    noun = "a sparse prior"
    advice = "analyse the mediators that it picks"
    supports = frozenset(
        {*GAPS, *CONTRASTS, *SCALES, *NO_EXTRAS, "sparse", "blocks", "via", "shift", "disparity"}
        | {"average_over='sample'", "interaction=False", "inference='mcmc'", "intervals='model'"}
        | {"prevalence", CENSORING, "horizon", "scale='hazard_ratio'"}
        | {"coefficients()", "dose_response()", "e_values()", "result.model", "to_arviz()", *DESCRIPTIONS}
    )

    def with_equations(self, analysis: Analysis) -> Analysis:
        """The sums of the mediators are normal, and act along straight lines."""
        takes_products = analysis.stated.interaction is not False
        roles = analysis.roles
        equations = {
            roles.mediators[0]: EquationOptions(noise="normal", variance="constant"),
            roles.outcome: _outcome_equation(analysis),
        }
        analysis = replace(analysis, stated=replace(analysis.stated, equations=equations, interaction=False))
        narrow = replace(analysis, study=without_mediators(analysis.study))
        chosen = with_equations(narrow.with_roles(placeholders=roles.mediators), averages=False)
        # No equations could be written that would fix these terms.
        notes = (*chosen.notes, *terms_notes(chosen, has_fix=False))
        analysis = replace(analysis, equations=chosen.equations, notes=notes)
        return with_product_sums(analysis) if takes_products else analysis

    def fitted_for(self, analysis: Analysis) -> frozenset[float]:
        """Its prior favours the mediators that the first contrast moves, in whichever direction."""
        return frozenset(choose_arms(analysis.table[analysis.roles.treatment], analysis.question).values)

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        # The sampler has no way to leave an outcome open.
        to_fill = analysis.with_roles(mediators=()).study
        study = filled(to_fill, analysis.settings, unfilled=(), max_copies=COSTLY_COPIES)
        study = replace(study, roles=analysis.roles)
        assembled = assemble(replace(analysis, study=without_mediators(study)).with_settings(device="cpu"))
        check(outline_of(assembled))
        return sparse_fit(analysis, assembled, study.tables)

    def completed(self, fit: Fit, answer: Answer) -> Answer:
        if answer.question.via is False:
            return answer
        indirect = [effect for effect in answer.effects.values() if effect.key.name == "tnie"]
        # Each contrast has one for each horizon and readout.
        contrasts = [arms for arms in answer.contrasts for _ in range(len(indirect) // len(answer.contrasts))]
        for arms, effect in zip(contrasts, indirect, strict=True):
            answer = answer.with_effects(shares_of(fit, arms, effect, answer.question.level))
        return answer


def _outcome_equation(analysis: Analysis) -> EquationOptions:
    roles = analysis.roles
    if roles.event or roles.entry:
        return analysis.stated.equations[roles.outcome]
    if len(analysis.table[roles.outcome].distinct) != 2:
        return EquationOptions(variance="constant")
    # Only a logit keeps its slopes when the rows are sampled by their outcome.
    return EquationOptions(link="probit" if analysis.study.sampling.cases is None else "logit")
