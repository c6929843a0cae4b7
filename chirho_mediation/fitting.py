"""From a table and options to a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from chirho_mediation.equations.for_gaps import gap_equations
from chirho_mediation.equations.ordering import code_levels
from chirho_mediation.equations.plan import EquationPlan, omitted_covariates, plan_equations
from chirho_mediation.errors import FitError, OptionError
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.imputation import impute
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.inference.mixtures import with_doubt, with_fixed_mixtures
from chirho_mediation.inference.posterior import sample_posterior
from chirho_mediation.inference.residual_tables import residual_tables
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.model.build import build_equation, build_nodes
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.domains import check_domains
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Node
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.nodes import check_options, module_nodes
from chirho_mediation.model.user.program import Program
from chirho_mediation.notes import Note
from chirho_mediation.randomness import Stream
from chirho_mediation.selection.bands import with_bands
from chirho_mediation.selection.flexible import Selection
from chirho_mediation.selection.gaps import flexible_gap_plans, with_mixtures
from chirho_mediation.spec.comparable import check_arms_have_rows, check_identifiers, check_overlap
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.derived import check_derived
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles, assign_roles, named_columns
from chirho_mediation.spec.rows import choose_rows, read_columns
from chirho_mediation.spec.sampling import Sampling, plan_sampling
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.plausibility import check_arm_means
from chirho_mediation.worlds.query import Outline

MAX_LOW_ESS = 0.01  # of the rows


@dataclass(frozen=True, eq=False)
class Study:
    """The rows to fit, checked, with their roles."""

    options: Options
    roles: Roles
    table: Table
    sampling: Sampling
    rows_read: int
    gaps: dict[str, int]
    notes: tuple[Note, ...]
    source: Table | None = None


def fit_model(
    data: Source,
    options: Options,
    module: object = None,
    plan: RegressionPlan | None = None,
    check: Callable[[Outline], object] = lambda outline: None,
) -> Fit:
    """`plan` is what a graph says of the equations. `check` may refuse them before any time goes into the fit."""
    with isolated():
        program = None if module is None else Program(module)
        if program:
            check_options(options, program)
        elif options.inference == "approximate":
            raise OptionError(
                "inference='approximate' is for a module too large to check; use 'auto' with equations"
            )
        sites = program.variables if program else ()
        read = read_columns(data, [*named_columns(options), *sites], options, sites)
        study = study_of(read, options, sites, plan)
        device = choose_device(
            "cpu" if program and options.device == "auto" else options.device, len(study.table)
        )
        rows = Dataset.of(study.table, study.sampling, device)
        model, notes = build_model(study, rows, program)
        check(Outline(study.table, study.roles, model))
        try:
            return fit_study(study, rows, model, notes)
        except FitError as error:
            for note in (note for note in notes if note.code == "terms_added"):
                raise FitError(f"{error}. {note.message} With flexible=False they take none") from None
            raise


def study_of(
    read: Table, options: Options, also_read: Sequence[str] = (), plan: RegressionPlan | None = None
) -> Study:
    roles = assign_roles(options, read.resolve, also_read)
    if plan:
        predictors = {
            read.resolve(name): tuple(map(read.resolve, names)) for name, names in plan.predictors.items()
        }
        roles = replace(
            roles,
            predictors=predictors,
            mediators_confounded=plan.mediators_confounded,
            later_treatments=tuple(map(read.resolve, plan.later_treatments)),
        )
    check_identifiers(read, roles, options)
    check_arms_have_rows(
        read, roles.treatment, choose_arms(read[roles.treatment], options), list(roles.columns)
    )
    table, notes = choose_rows(code_levels(read, options), roles, options)
    check_derived(table, roles, options)
    check_overlap(table, roles, choose_arms(table[roles.treatment], options))
    gaps = {name: int(column.gaps.sum()) for name, column in read.columns.items()}
    return Study(
        options,
        roles,
        table,
        plan_sampling(table, roles, options),
        len(read),
        gaps,
        (*read.notes, *notes),
        read if len(table) < len(read) else None,
    )


def build_model(
    study: Study, data: Dataset, program: Program | None = None
) -> tuple[StructuralModel, list[Note]]:
    options, roles, table = study.options, study.roles, study.table
    if program:
        nodes, notes = module_nodes(program, roles, table, options, data.device)
    else:
        plans = plan_equations(options, roles, table)
        notes = [] if roles.predictors else omitted_covariates(options, plans, table)
        if options.flexible:
            plans, added = Selection(plans, options, roles, table, study.sampling).choose()
            normal = [table.resolve(name) for name, e in options.equations.items() if e.noise == "normal"]
            plans, notes = tuple(with_mixtures(plans, roles, table, study.sampling, normal)), [*notes, *added]
            plans = tuple(with_bands(plans, roles.treatment, table, study.sampling))
        nodes = _nodes(plans, roles, table, data)
    model = StructuralModel(roles.treatment, nodes, roles.cluster)
    return with_gap_nodes(model, roles, table, data, options.flexible), notes


def with_gap_nodes(
    model: StructuralModel, roles: Roles, table: Table, data: Dataset, flexible: bool
) -> StructuralModel:
    """Add the nodes that only model gaps, where the model lacks them."""
    factors = [factor for equation in model.equations.values() for factor in equation.factors]
    by_level = {
        factor.columns[0] for factor in factors if factor.levels and table[factor.columns[0]].kind == "number"
    }
    made = []
    for some in gap_equations(roles, table, [factor.expression for factor in factors], by_level):
        plans = [plan for plan in some if plan.column not in model.nodes]
        plans = flexible_gap_plans(plans, table, data.sampling) if flexible and plans else plans
        made.append(_nodes(plans, roles, table, data))
    before, after = made
    return (
        StructuralModel(model.treatment, [*before, *model.nodes.values(), *after], model.cluster)
        if before or after
        else model
    )


def _nodes(plans: Sequence[EquationPlan], roles: Roles, table: Table, data: Dataset) -> list[Node]:
    equations = {plan.column: build_equation(plan, roles.treatment, table) for plan in plans}
    check_domains(equations, table)
    return [node for plan in plans for node in build_nodes(equations[plan.column], plan, table, data)]


def fit_study(study: Study, data: Dataset, model: StructuralModel, notes: Sequence[Note]) -> Fit:
    options, table = study.options, study.table
    model, slopes = with_fixed_mixtures(model, data, options.seed)
    targets = factorise(model, data, options.seed)
    posterior = with_doubt(sample_posterior(targets, options), model, slopes, options.seed)
    marginals = [target.marginal for target in targets if target.marginal]
    for low in (marginal.incomplete.low_ess_rows for marginal in marginals if marginal.incomplete):
        if low > max(MAX_LOW_ESS * len(table), 2):
            raise FitError(
                f"the gaps of {low:,} rows could not be integrated out: the rest of each row all but fixes "
                "them. Fill in values that follow from other columns, drop near-duplicates, or use missing='drop'"
            )
    if for_gaps := [
        f"{name} ({_kind(n.equation)})" for name, n in model.nodes.items() if n.equation.for_gaps
    ]:
        notes = [
            *notes,
            Note("gap_equations", f"To model the gaps, these got equations too: {', '.join(for_gaps)}."),
        ]
    fit = Fit(
        options,
        study.roles,
        table,
        study.rows_read,
        study.gaps,
        model,
        posterior,
        (*study.notes, *notes),
        study.sampling,
        impute(targets, posterior.draws, table, Stream.IMPUTATION.generator(options.seed)),
        {
            name: x
            for marginal in marginals
            if marginal.clusters
            for name, x in marginal.clusters.summary().items()
        },
        source=study.source,
    )
    fit = fit.with_draws(residual_tables(fit))
    return replace(fit, notes=(*fit.notes, *check_arm_means(fit)))


def _kind(equation: FormulaEquation) -> str:
    if not equation.scores:
        return equation.family_name
    return "a point mass, and normal scores" if equation.zero else "normal scores"


def refit(fit: Fit, options: Options) -> Fit:
    """Fit the same rows and roles under other options."""
    with isolated():
        study = replace(study_of(fit.source or fit.table, options), roles=fit.roles)
        data = Dataset.of(study.table, study.sampling, fit.device)
        return fit_study(study, data, *build_model(study, data))


def with_plain_posterior(fit: Fit) -> Fit:
    """Draw again from the same model, if its draws were stretched to the sandwich variance."""
    if not any(found.widened for found in fit.posterior.diagnostics):
        return fit
    options = fit.options.model_copy(update={"intervals": "model"})
    study = Study(options, fit.roles, fit.table, fit.sampling, fit.rows_read, dict(fit.gaps), ())
    with isolated():
        data = Dataset.of(fit.table, fit.sampling, fit.device)
        return fit_study(
            study, data, with_gap_nodes(fit.model, fit.roles, fit.table, data, options.flexible), ()
        )
