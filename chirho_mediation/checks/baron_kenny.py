"""Baron and Kenny's product and difference of coefficients, beside the causal effects."""

import numpy as np
import pandas as pd

from chirho_mediation.defaults.equations.cluster_means import treats_whole_clusters
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import answer, require
from chirho_mediation.inference.fit import Fit
from chirho_mediation.numerics.regressions import linear, logistic, with_constant
from chirho_mediation.study.clusters import cluster_means
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.question import Question
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table

MAX_DISAGREEMENT = 0.5  # posterior sds, within which a coefficient is said to agree with the causal effect


def baron_kenny(fit: Fit, question: Question) -> pd.DataFrame:
    require(fit.analysis, "baron_kenny()")
    roles = fit.roles
    is_binary = len(fit.model.equations[roles.outcome].support) == 2
    kept = {
        name: getattr(question, name)
        for name in ("control", "treated", "shift", "outcome_level", "horizon", "average_over")
    }
    if roles.subpopulation:
        columns = (fit.table[name] for name in roles.subpopulation)
        kept["among"] = {column.name: column.label(column.distinct[0]) for column in columns}
    scale = "odds_ratio" if is_binary else "difference"
    causal = answer(fit, Question.checked(kept | {"scale": scale, "via": False}))
    if len(causal.contrasts) > 1 or (not is_binary and causal.readouts[0].is_probability):
        raise OptionError(
            "Baron and Kenny's regressions take one treated value, and a binary or uncensored numeric outcome"
        )
    case = fit.model.equations[roles.outcome].support[causal.readouts[0].level or 0] if is_binary else None
    by_imputation = [_coefficients(fit, table, causal.contrasts[0], case) for table in fit.tables]
    total, direct, product = np.mean(by_imputation, 0)

    prefix = "interventional_" if roles.post_treatment else ""
    rows = {}
    for label, classic, key in (
        ("total", total, "te"),
        ("direct", direct, f"{prefix}pnde"),
        ("indirect, product", product, f"{prefix}tnie"),
        ("indirect, difference", total - direct, f"{prefix}tnie"),
    ):
        draws = np.log(causal.effects[key].draws) if is_binary else causal.effects[key].draws
        agrees = abs(classic - draws.mean()) <= MAX_DISAGREEMENT * draws.std()
        rows[label] = {
            "baron_kenny": classic,
            "effect": key,
            "causal": draws.mean(),
            "sd": draws.std(),
            "agrees": agrees,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(
        "log odds ratio" if is_binary else "difference"
    )


def _coefficients(fit: Fit, table: Table, arms: Arms, case: float | None) -> tuple[float, float, float]:
    """Return the total and the direct coefficient, and the product. `case` is a binary outcome's level."""
    roles = fit.roles
    complete = table.observed(roles.columns)
    weights = fit.sampling.weights_of(np.flatnonzero(complete))

    treatment = table[roles.treatment]
    x = treatment.values[complete, None]
    if len(treatment.distinct) <= 6 and arms.occur_in(treatment):
        other_arms = [value for value in treatment.distinct if value not in (arms.control, arms.treated)]
        x = x == [arms.treated, *other_arms]
    else:
        x = (x - arms.control) / (arms.treated - arms.control)
    base = np.hstack([x, with_constant(coded(table, roles.covariates, complete))])
    mediators = coded(table, roles.mediators, complete)
    y = table[roles.outcome].values[complete]
    mediator_means = mediators[:, :0]
    has_means = any(plan.formula.means for plan in fit.analysis.equations)
    if (fit.model.cluster_effects or has_means) and not treats_whole_clusters(roles, table):
        # Adjusting for the clusters' means compares the treatment within each cluster.
        cluster = fit.sampling.clusters_of(np.flatnonzero(complete))

        def means_of(columns: np.ndarray) -> np.ndarray:
            return np.array([cluster_means(column, cluster, weights) for column in columns.T]).T

        mediator_means = means_of(mediators)
        base = np.hstack([base, means_of(base)])
    if case is not None:
        y = (y == case).astype(float)
    regress = linear if case is None else logistic
    total = regress(base, y, weights)[0]
    with_mediators = regress(np.hstack([base, mediator_means, mediators]), y, weights)
    treatment_to_mediators = linear(base, mediators, weights)[0]
    mediators_to_outcome = with_mediators[-mediators.shape[1] :]
    return total, with_mediators[0], treatment_to_mediators @ mediators_to_outcome
