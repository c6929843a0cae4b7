"""Reading the plan of an equation back from the equation that was built and saved."""

from chirho_mediation.model.baseline import FollowUp, plan_baseline
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.times import Times
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula
from chirho_mediation.study.study import Study


def plan_of(equation: FormulaEquation, study: Study) -> EquationPlan:
    """It refuses nothing, since an older release may have fitted what this one would not."""

    def parsed(text: str) -> Formula | None:
        return parse_formula(text, equation.name, study.table.resolve) if text else None

    times = None
    if equation.traits.survival and equation.name == study.roles.outcome:
        baseline = equation.baseline
        if baseline is None:
            rows = FollowUp.of(
                study.table, study.roles, equation.causes, study.table.observed([equation.name])
            )
            baseline = plan_baseline(rows, len(equation.causes), ())
        time_varying = parsed(equation.time_varying_formula)
        times = Times(
            study.roles, equation.causes, equation.arms, baseline, equation.risks_from, time_varying
        )
    return EquationPlan(
        column=equation.name,
        formula=parse_formula(equation.formula, equation.name, study.table.resolve),
        family=equation.family,
        optional={term.text: term.chance for term in equation.optional},
        link=equation.link,
        event=equation.event,
        per_cluster=equation.per_cluster,
        variance_by_arm=bool(equation.arms) and times is None,
        observed_noise=equation.observed_noise,
        point_masses=equation.point_masses,
        zero=parsed(equation.zero_formula),
        trials=equation.trials if isinstance(equation.trials, str) else None,
        fixed_trials=equation.trials if isinstance(equation.trials, int) else None,
        times=times,
        origin=equation.origin,
        bands=equation.bands,
    )
