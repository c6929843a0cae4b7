"""Sentences about an analysis, shared by every form of output."""

from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.worlds.answer import Answer


def contrast_sentence(fit: Fit, answer: Answer) -> str:
    roles, label = fit.roles, fit.table[fit.roles.treatment].label
    return (
        f"Effect of {roles.treatment} = {label(answer.arms.treated)} against {roles.treatment} = "
        f"{label(answer.arms.control)} on {roles.outcome}, through {listing(roles.mediators)}."
    )


def check_sentence(fit: Fit) -> str:
    checks = fit.posterior.checks
    by_svi = [check for check in checks if check["method"] == "svi"]
    by_mcmc = [check for check in checks if check["method"] == "mcmc"]
    found = []
    if by_svi:
        found.append(
            f"SVI passed its check (importance efficiency {min(c['efficiency'] for c in by_svi):.0%})"
        )
    if by_mcmc:
        found.append(
            f"MCMC for {listing(name for check in by_mcmc for name in check['columns'])} passed its check "
            f"(R-hat {max(c['r_hat'] for c in by_mcmc):.3f}, ESS {min(c['ess'] for c in by_mcmc):,.0f})"
        )
    run = f"{len(fit.posterior):,} draws, seed {fit.options.seed}, on {fit.posterior.fitted_on}"
    return f"Fit: {'; '.join(found)}. {run}."


def assumptions(fit: Fit) -> list[str]:
    roles = fit.roles
    mediators = listing(roles.mediators)
    given = f"Given {listing(roles.covariates)}" if roles.covariates else "With no covariates"
    return [
        f"{given}, nothing confounds the effects of {roles.treatment} on {mediators} and {roles.outcome}.",
        f"Nothing unmeasured confounds the effect of {mediators} on {roles.outcome}, and {roles.treatment} "
        "affects none of its confounders. Randomising the treatment does not secure this.",
        "The equations have the right form, and one row's treatment does not affect another row.",
    ]
