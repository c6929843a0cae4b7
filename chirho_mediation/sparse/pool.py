"""The study behind a sparse fit: its mediators and one column in their place."""

from dataclasses import replace

import numpy as np

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.filling.copies import COSTLY_COPIES, filled
from chirho_mediation.randomness import Stream
from chirho_mediation.spec.comparable import check_arms_have_rows
from chirho_mediation.spec.derived import check_derived
from chirho_mediation.spec.options import EquationOptions, Options, Question
from chirho_mediation.spec.roles import assign_roles, cluster_columns
from chirho_mediation.spec.rows import gap_notes
from chirho_mediation.study import Study, study_of
from chirho_mediation.tables.column import Column, Table

POOL = "the mediators"
FEW = 10
ROWS_A_MEDIATOR = 5  # with fewer, the prior is sparse by default
LEAST_ROWS_A_MEDIATOR = 3  # and with fewer still, nothing else will do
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
    "missing_shift",
)
_OF_FITS = (
    *("graph", "post_treatment", "order", "latent", "instrument", "priors"),
    *("interaction", "weights", "strata", "prevalence"),
)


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
    rows = np.count_nonzero(~read.empty(list(read.columns))) // _imputations(read, options)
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
    if against and (options.sparse or count > rows / LEAST_ROWS_A_MEDIATOR):
        why = (
            "sparse" if options.sparse else f"{count:,} mediators on {rows:,} rows need a sparse prior, which"
        )
        raise OptionError(
            f"{why} cannot go with {listing(against)}. It takes a gaussian or probit outcome, and "
            "independent rows; batch screens mediators one at a time under any options"
        )
    return not against


def _imputations(read: Table, options: Options) -> int:
    return len(read[options.imputation].distinct) if options.imputation else 1


def pool_of(read: Table, options: Options) -> Study:
    """Its tables are filled, and still have the mediators beside the column that stands in for them."""
    roles = assign_roles(options, read.resolve)
    name = POOL + "_" * (POOL in read.columns)
    has_values = ~read.empty(roles.measured)
    noise = Stream.TEMPLATE.generator(0).standard_normal(has_values.sum() // _imputations(read, options))
    stand_in = np.full(len(read), np.nan)
    stand_in[has_values] = np.resize(noise, has_values.sum())
    is_binary = len(read[roles.outcome].distinct) == 2
    equations = {
        name: EquationOptions(noise="normal", variance="constant"),
        roles.outcome: EquationOptions(link="probit") if is_binary else EquationOptions(variance="constant"),
    }
    changes = {"mediators": (name,), "blocks": {}, "equations": equations, "interaction": False}
    study = study_of(read.with_column(Column(name, "number", stand_in)), options.model_copy(update=changes))
    check_arms_have_rows(study.table, roles, options)
    check_derived(study.table, roles, options)
    notes = [note for note in study.notes if note.code not in ("gaps_modelled", "auxiliary_unused")]
    notes += gap_notes(study.table, roles.columns, roles)
    # The sampler has no way to leave an outcome open.
    own_roles = replace(study.roles, pooled=roles.mediators, blocks=roles.blocks, stand_ins=(name,))
    study = filled(replace(study, roles=replace(own_roles, mediators=())), open_=(), most=COSTLY_COPIES)
    gaps = {column: count for column, count in study.gaps.items() if column not in (name, *roles.mediators)}
    return replace(study, roles=own_roles, notes=tuple(notes), gaps=gaps, source=None)
