"""The formula of an equation that the user did not write, before the data add any terms."""

from collections.abc import Mapping

from chirho_mediation.formula.terms import quote
from chirho_mediation.spec.moderator import is_coded
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table

ROWS_A_TERM = 30


def default_formula(
    name: str,
    exposure: str | None,
    roles: Roles,
    options: Options,
    table: Table,
    once: bool,
    means: Mapping[str, str],
) -> str:
    """`means` holds the term for each column whose cluster mean it takes. If `once`, the mean stands in its place."""
    earlier = roles.modelled[: roles.modelled.index(name)]
    if roles.side_by_side and name in roles.mediators:
        earlier = roles.post_treatment
    usual = (roles.treatment, *earlier, *roles.covariates)
    read = [
        other
        for other in usual
        if other in roles.predictors.get(name, usual) and other not in (exposure, roles.treatment)
    ]
    read = [other for other in read if not (once and other in means)]
    treatments = [quote(roles.treatment)] * (roles.treatment in roles.predictors.get(name, usual))
    treatments += [quote(other) for other in read if other in roles.later_treatments]
    read = [other for other in read if other not in roles.later_treatments]
    crossed = [other for other in read if other in roles.mediators and name not in roles.mediators]
    # A total effect: let it vary, where there are rows enough to tell.
    if roles.later_treatments or not roles.mediators:
        columns = sum(max(len(table[other].levels) - 1, 1) for other in read)
        crossed = read if len(table) >= ROWS_A_TERM * (columns + 1) * max(2 ** len(treatments) - 1, 1) else []
    if options.interaction is False or not treatments:
        causes, crossed = treatments, []
    else:
        inner = (
            [quote(crossed[0]) if len(crossed) == 1 else f"({' + '.join(map(quote, crossed))})"]
            if crossed
            else []
        )
        causes = [" * ".join([*treatments, *inner])]
    rest = [other for other in read if other not in crossed]
    if options.moderator and (moderator := table.resolve(options.moderator)) in rest:
        causes = [*causes, *(quote(other) for other in rest if other in roles.modelled)]
        rest = [other for other in rest if other not in (moderator, *roles.modelled)]
        term = f"C({quote(moderator)})" if is_coded(table[moderator], options) else quote(moderator)
        paths = causes[0] if len(causes) == 1 else f"({' + '.join(causes)})"
        causes = [f"{paths} * {term}" if causes else term]
    return " + ".join([*causes, *map(quote, rest), *means.values()]) or "1"
