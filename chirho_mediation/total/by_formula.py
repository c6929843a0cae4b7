"""Total effects by the general identifying formula, for discrete variables."""

from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.filling.copies import filled
from chirho_mediation.graph.expressions import variables_of
from chirho_mediation.graph.identification import describe
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.pooling import pool
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.total_effect import TotalEffect
from chirho_mediation.spec.contrast import choose_levels, only_arms
from chirho_mediation.spec.labels import Labels
from chirho_mediation.spec.options import ReadingOptions
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.spec.roles import Roles
from chirho_mediation.spec.rows import choose_rows, read_columns
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.study import Study
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.answer import Answer, by_key, caveat_notes, draws_notes
from chirho_mediation.worlds.estimate import MAX_FROM_PRIOR, NOT_DETERMINED
from chirho_mediation.worlds.identifying_formula import means_by_formula
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.readouts import plain_readout
from chirho_mediation.worlds.summary import summarise
from chirho_mediation.worlds.world import Estimand

_HONOURED = {
    "treatment",
    "outcome",
    "graph",
    "control",
    "treated",
    "outcome_level",
    "level",
    "missing",
    "draws",
    "seed",
    "labels",
    "units",
}


def by_formula(data: Source, asked: EffectOptions, verdict: Verdict) -> TotalEffect:
    assert verdict.formula is not None
    defaults = {name: field.default for name, field in EffectOptions.model_fields.items()} | {
        "device": "cpu" if asked.device == "cpu" else "auto"
    }
    if other := [
        n
        for n in defaults
        if n not in (*_HONOURED, *ReadingOptions.model_fields) and getattr(asked, n) != defaults[n]
    ]:
        raise OptionError(
            f"{listing(other)} cannot go with this graph, whose effect needs the general formula"
        )
    names = list(dict.fromkeys([*asked.treatment, asked.outcome, *sorted(variables_of(verdict.formula))]))
    read, first = read_columns(data, names, asked), asked.treatment[0]
    read = read.take(~read.empty(names))
    options = asked.as_options(first)
    roles = Roles(
        first, (), asked.outcome, tuple(name for name in names if name not in (first, asked.outcome))
    )
    table, notes = choose_rows(read, roles, options)
    outcome = table[asked.outcome]
    arms = {name: only_arms(table[name], asked.as_options(name)) for name in asked.treatment}
    has_levels = outcome.kind == "text" or len(outcome.distinct) == 2 or asked.outcome_level is not None
    levels = choose_levels(outcome, has_levels, asked.as_options(first))
    if levels and len(levels) > 1:
        raise OptionError(
            f"name one level of {outcome.name!r} with outcome_level=; it has {outcome.describe_values()}"
        )
    scores = np.eye(len(outcome.distinct))[levels[0]] if levels else outcome.distinct

    if arms[first].is_shift:
        raise OptionError("a shift cannot go with this graph, whose effect needs the general formula")
    labels = Labels(table, asked)

    def position(name: str, arm: str) -> int:
        if getattr(arms[name], arm) not in table[name].distinct:
            raise OptionError(f"{arm} never occurs: {name!r} has {table[name].describe_values()}")
        return int(np.searchsorted(table[name].distinct, getattr(arms[name], arm)))

    symbols = dict(
        zip(["x"] if len(arms) == 1 else (f"x{n + 1}" for n in range(len(arms))), arms, strict=True)
    )
    settings = [
        {symbol: position(name, arm) for symbol, name in symbols.items()} for arm in ("control", "treated")
    ]
    tables = filled(Study(options, roles, table, Sampling(), len(read), {}, ()), open_=()).tables
    treated_arm = (first, position(first, "treated"))
    try:
        parts = [
            means_by_formula(
                verdict.formula, copy, outcome.name, scores, settings, treated_arm, asked.draws,
                np.random.default_rng(asked.seed),
            )
            for copy in tables
        ]  # fmt: skip
    except DataError as error:
        raise DataError(f"{error}.\n{describe('te', verdict)}") from None
    control, treated, seen, share, others = pool([torch.from_numpy(means.T) for means, _ in parts]).numpy().T
    from_prior = np.mean([dependence for _, dependence in parts], 0)
    draws = {(Key("te"), "total effect", "Y(1) - Y(0)"): treated - control}
    # The untreated show their own Y(0); the rest is the treated's.
    if len(arms) == 1 and len(table[first].distinct) == 2:
        draws[Key("ett"), "effect on the treated", "Y(1) - Y(0), given treatment 1"] = (
            seen - (control - (1 - share) * others) / share
        )
    found = [
        summarise(Estimand(*name, {}), values, asked.level, asked.draws, 0.0, len(tables))
        for name, values in draws.items()
    ]
    if from_prior[:2].max() > MAX_FROM_PRIOR * found[0].draws.std():
        found = [replace(effect, caveat=NOT_DETERMINED) for effect in found]
    means = [
        summarise(
            Estimand(Key("mean", label), "mean in one world", label, {}),
            x,
            asked.level,
            asked.draws,
            0.0,
            len(tables),
        )
        for label, x in (("Y(0)", control), ("Y(1)", treated))
        if not found[0].caveat
    ]
    answer = Answer(
        asked.as_options(first).question(),
        (arms[first],),
        (plain_readout(outcome, levels[0] if levels else None, labels),),
        by_key(found),
        (*read.notes, *notes, *caveat_notes(found), *draws_notes(asked.draws, asked.level)),
        by_key(means),
    )
    later = {name: each for name, each in arms.items() if name != first}
    return TotalEffect(
        asked, Phrases(table, Roles(first, (), outcome.name, ()), answer, later=later), verdict, len(read)
    )
