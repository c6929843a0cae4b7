"""`mediate`, `effect` and `decompose`."""

from typing import Any, Unpack

from chirho_mediation.api.answering import analyse
from chirho_mediation.api.keywords import DecomposeKeywords, EffectKeywords, MediateKeywords
from chirho_mediation.api.result import Result
from chirho_mediation.api.signatures import takes
from chirho_mediation.effects.known import known_effects
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.nodes import known_nodes
from chirho_mediation.model.user.program import Program
from chirho_mediation.report.decomposition import Decomposition
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import EffectOptions
from chirho_mediation.study.options.patterns import with_matches
from chirho_mediation.study.question import KnownQuestion
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.read import Source


@takes("Mediate")
def mediate(data: Source, *, model: Any = None, **options: Unpack[MediateKeywords]) -> Result:
    """Fit a structural model, and split a treatment's effect into direct and indirect parts.

    With Y(a, M(b)) the outcome under treatment a and the mediators as they would be under b, the
    natural direct effect is the mean of Y(1, M(0)) - Y(0, M(0)), and the natural indirect effect
    is the mean of Y(1, M(1)) - Y(1, M(0)). They add up to the total effect in every draw.

    Parameters
    ----------
    data
        The path of a table, or a DataFrame.
    model
        A `PyroModule` whose sample sites are named after columns, in place of `equations`.

    Returns
    -------
    Result

    Raises
    ------
    MediationError
        When the data or the options cannot give a right answer. The message names the fix.
    """
    given: dict[str, Any] = dict(options)
    own_learner = None if isinstance(given.get("learner"), str) else given.pop("learner", None)
    if own_learner is not None:
        given["learner"] = f"your {type(own_learner).__name__}"
    checked = with_matches(data, Options.checked(given))
    with isolated():
        program = None if model is None else Program(model)
    return Result(checked, *analyse(data, checked, program, own_learner))


@takes("Effect")
def effect(data: Source, **options: Unpack[EffectKeywords]) -> Result:
    """Estimate the total effect, the mean of Y(1) - Y(0), and that mean among the treated.

    It takes `treatment`, which may be a list for a plan over time, and `outcome`; then a `graph`, or the `covariates`
    to adjust for.

    Parameters
    ----------
    data
        The path of a table, or a DataFrame.

    Returns
    -------
    Result

    Raises
    ------
    MediationError
        Among other causes, when the graph does not identify the effect.
    """
    checked = EffectOptions.checked(options)
    return Result(checked, *analyse(data, checked))


@takes("Decompose")
def decompose(model: Any, **options: Unpack[DecomposeKeywords]) -> Decomposition:
    """Split a treatment's effect in a Pyro model whose parameters are known. No data are needed.

    The effects are those of `mediate`, averaged over the people that the model generates.

    Parameters
    ----------
    model
        A `PyroModule` or a function, with no arguments. Sites made by `pyro.deterministic` count too.
    """
    checked = KnownQuestion.checked(options)
    roles = Roles(
        checked.treatment,
        checked.mediators,
        checked.outcome,
        checked.covariates,
        post_treatment=checked.post_treatment,
    )
    with isolated():
        structural = StructuralModel(roles.treatment, known_nodes(Program(model), roles, checked))
        return Decomposition(checked, known_effects(structural, roles, checked))
