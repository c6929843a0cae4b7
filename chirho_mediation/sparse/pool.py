"""The study behind a sparse fit: its mediators pooled in a matrix, and one column in their place."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.classical import linear, with_constant
from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.notes import Note
from chirho_mediation.randomness import Stream
from chirho_mediation.spec.derived import check_derived
from chirho_mediation.spec.options import EquationOptions, Options, Question
from chirho_mediation.spec.roles import assign_roles, cluster_columns
from chirho_mediation.study import Study, study_of
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table

POOL = "the mediators"
FEW = 10
ROWS_A_MEDIATOR = 5  # with fewer, the prior is sparse by default
LEAST_ROWS_A_MEDIATOR = 3  # and with fewer still, nothing else will do
MAX_GAPS = 0.2  # of a mediator
_OF_QUESTIONS = (
    "at",
    "among",
    "subgroups",
    "moderator",
    "ordered",
    "controlled",
    "worlds",
    "rho",
    "rho_prior",
    "reliability",
)
_OF_FITS = (
    *("graph", "post_treatment", "order", "latent", "instrument", "imputation", "auxiliary", "priors"),
    *("interaction", "weights", "strata", "prevalence"),
)


class Pool(NamedTuple):
    study: Study
    values: np.ndarray  # [mediators, rows], with their gaps filled
    seen: np.ndarray


def check_question(question: Question) -> None:
    if asked := [name for name in _OF_QUESTIONS if getattr(question, name)]:
        raise OptionError(
            f"{listing(asked)} cannot go with a sparse prior; analyse the mediators that it picks"
        )


def is_sparse(read: Table, options: Options) -> bool:
    """Refuse a sparse fit that is asked for, or that nothing else can replace, if the options rule it out."""
    count = len(options.mediators)
    if not (options.sparse or (options.sparse is None and count > FEW)):
        return False
    has_values = ~read.empty(list(read.columns))
    rows = np.count_nonzero(has_values)
    if not (options.sparse or count > rows / ROWS_A_MEDIATOR):
        return False
    stated = options.equations.get(options.outcome, EquationOptions())
    outcome = read[(options.latent.get(options.outcome) or [options.outcome])[0]]
    usual = ("bernoulli", "probit") if len(outcome.distinct) == 2 else ("gaussian", "identity")
    is_usual = stated.family in (None, usual[0]) and stated.link in (None, usual[1])
    is_usual &= stated.model_dump(exclude_defaults=True).keys() <= {"family", "link"}
    against = [name for name in (*_OF_QUESTIONS, *_OF_FITS) if getattr(options, name)]
    against += ["cluster"] * bool(cluster_columns(options)) + ["prior_scale"] * (options.prior_scale != 1)
    against += [f"inference={options.inference!r}"] * (options.inference not in ("auto", "mcmc"))
    against += [f"device={options.device!r}"] * (options.device not in ("auto", "cpu"))
    against += ["equations"] * bool(options.equations.keys() - {options.outcome} or not is_usual)
    measured = [name for name in options.mediators if name not in options.latent]
    against += ["an outcome with several levels"] * (len(outcome.levels) > 2)
    against += [f"the levels of {name}" for name in measured if len(read[name].levels) > 2]
    if options.missing == "model" and not options.latent:
        given = (options.treatment, *options.covariates)
        against += [f"gaps in {name}" for name in given if read[name].gaps[has_values].any()]
    if against and (options.sparse or count > rows / LEAST_ROWS_A_MEDIATOR):
        why = (
            "sparse" if options.sparse else f"{count:,} mediators on {rows:,} rows need a sparse prior, which"
        )
        raise OptionError(
            f"{why} cannot go with {listing(against)}. It takes a gaussian or probit outcome, and "
            "independent rows whose "
            "treatment and covariates are known; batch screens mediators one at a time under any options"
        )
    return not against


def pool_of(read: Table, options: Options) -> Pool:
    roles = assign_roles(options, read.resolve)
    name = POOL + "_" * (POOL in read.columns)
    kept = read.observed(list(read.columns) if options.missing == "drop" else [roles.outcome])
    whole = read.take(kept)
    stand_in = np.full(len(read), np.nan)
    stand_in[kept] = Stream.TEMPLATE.generator(0).standard_normal(len(whole))
    table = replace(read, columns={n: read[n] for n in (roles.treatment, roles.outcome, *roles.covariates)})
    table = table.with_column(Column(name, "number", stand_in))
    is_binary = len(whole[roles.outcome].distinct) == 2
    equations = {
        name: EquationOptions(noise="normal", variance="constant"),
        roles.outcome: EquationOptions(link="probit") if is_binary else EquationOptions(variance="constant"),
    }
    changes = {
        "mediators": (name,),
        "blocks": {},
        "equations": equations,
        "interaction": False,
        "missing": "drop",
    }
    study = study_of(table, options.model_copy(update=changes))
    values = np.array([whole[mediator].values for mediator in roles.mediators])
    seen, notes = ~np.isnan(values), [note for note in study.notes if note.code != "rows_dropped"]
    if len(whole) < study.rows_read:
        why = "as incomplete" if options.missing == "drop" else f"since they lack {roles.outcome}"
        notes.append(
            Note(
                "rows_dropped",
                f"{study.rows_read - len(whole):,} of {study.rows_read:,} rows were dropped {why}.",
            )
        )
    if holed := [m for m, own in zip(roles.mediators, seen, strict=True) if 1 - own.mean() > MAX_GAPS]:
        raise DataError(
            f"{listing(holed)} lack over {MAX_GAPS:.0%} of their values; leave them out, or impute them"
        )
    x = with_constant(coded(whole, [roles.treatment, *roles.covariates], np.arange(len(whole))))
    for row, own in zip(values, seen, strict=True):
        if not own.all():
            row[~own] = x[~own] @ linear(x[own], row[own], np.ones(own.sum()))
    if not seen.all():
        message = (
            f"{np.count_nonzero(~seen):,} values of the mediators are missing. Each was filled with its expectation, "
            "given the treatment and the covariates."
        )
        notes.append(Note("gaps_filled", message))
    check_derived(whole, roles, options)
    own_roles = replace(study.roles, pooled=roles.mediators, blocks=roles.blocks, stand_ins=(name,))
    gaps = {column: count for column, count in study.gaps.items() if column != name}
    return Pool(replace(study, roles=own_roles, notes=tuple(notes), gaps=gaps, source=None), values, seen)
