"""Finding covariates that were computed from the treatment, a mediator or the outcome.

Such a column would keep its observed value in every world while its source moves, and so hide the effect.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln

from chirho_mediation.errors import DataError, listing
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.study.formula.terms import Formula, quote
from chirho_mediation.study.formula.tokens import substitute
from chirho_mediation.study.options.assign_roles import written_formulas
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MAX_ROWS_SEARCHED = 1000  # an exact relation shows in a sample of the rows
MIN_ROWS_FOR_A_RELATION = 12  # fewer can be fitted exactly by chance
ENOUGH_COMPLETE_ROWS = 100  # with fewer, each incomplete covariate is searched on its own rows too
FEW_VALUES = 12  # a source with no more values is taken as levels, and not as a quantity
MAX_PARTNERS = 20  # levels of a column, and mediators, that are tried in products
MAX_TURNS = 2  # of a curve, as a cubic has
MAX_UNEXPLAINED_SHARE = 2e-3  # the share of a column's variance that rounding may leave unexplained
CURVE_P_VALUE = 1e-6  # the most that the chance of so smooth a curve may be, if the columns were unrelated
MAX_ROUGHNESS = 0.8  # of a covariate that is worth trying as a curve. An unrelated one has about 1.
_UNKNOWN = "the other factor"  # stands for a partner that is not among the model's columns

_CURVES: dict[str, Callable[[np.ndarray], list[np.ndarray]]] = {
    "{}": lambda x: [x],
    "log({})": lambda x: [np.log(x)],
    "log({} + 1)": lambda x: [np.log1p(x)],
    "sqrt({})": lambda x: [np.sqrt(x)],
    "exp({})": lambda x: [np.exp(x)],
    "I({}^2)": lambda x: [x**2],
    "I(1 / {})": lambda x: [1 / x],
    "poly({}, 2)": lambda x: [x, (x - x.mean()) ** 2],
    "poly({}, 3)": lambda x: [x, (x - x.mean()) ** 2, (x - x.mean()) ** 3],
}


class Derived(NamedTuple):
    covariate: str
    source: str
    term: str  # what a formula says in its place
    partner: str = ""  # the other column that it is made of


def check_derived(table: Table, roles: Roles, options: Options) -> None:
    from_outcome = made_from_outcome(table, roles, roles.outcome)
    if from_outcome:
        raise DataError(
            f"{from_outcome[0]!r} is computed from the outcome {roles.outcome!r}. Adjusting for it would hide the "
            "effects; leave it out"
        )
    candidates = find_derived(table, roles, (roles.treatment, *roles.modelled[:-1]))
    formulas = written_formulas(options, table.resolve)
    derived = [relation for relation in candidates if not _is_a_stated_cause(relation, formulas)]
    if derived:
        raise _refusal(derived, formulas, table, roles, options)


def _is_a_stated_cause(relation: Derived, formulas: Mapping[str, Formula]) -> bool:
    """A cause such as sex can split a mediator's values as a cut-off would. A formula that names it settles that."""
    is_cut_off = " > " in relation.term
    return (
        is_cut_off and relation.source in formulas and relation.covariate in formulas[relation.source].columns
    )


def _refusal(
    derived: list[Derived], formulas: Mapping[str, Formula], table: Table, roles: Roles, options: Options
) -> DataError:
    """Name the computed covariates, and write the equations that compute them instead."""
    ingredients = [ingredient for _, ingredient in _either_way(derived, table)]
    derived = [relation for relation in derived if relation not in ingredients]
    alternatives = "".join(
        f". If it is {ingredient.covariate!r} that is computed, leave that out instead"
        for ingredient in ingredients
    )
    may_describe_groups = any(
        not relation.partner and 2 < len(table[relation.source].distinct) <= FEW_VALUES
        for relation in derived
    )
    if may_describe_groups and not roles.cluster:
        alternatives += ". If both columns only describe a site or another group, name that group as cluster"

    if roles.outcome in formulas:
        formula = formulas[roles.outcome].text
    else:
        crossed = [f"{quote(roles.treatment)} * {quote(name)}" for name in roles.mediators]
        others = map(quote, (*roles.post_treatment, *roles.covariates))
        formula = " + ".join([*(crossed or [quote(roles.treatment)]), *others])
    for relation in derived:
        formula = substitute(formula, relation.covariate, relation.term, table.resolve)
    # A source under a logarithm, a root or a reciprocal needs a family that draws no negative values.
    positive = {
        relation.source for relation in derived if relation.term.startswith(("log(", "sqrt(", "I(1 /"))
    }
    families = {
        name: {"family": "lognormal" if table[name].distinct[0] > 0 else "negative_binomial"}
        for name in roles.modelled
        if name in positive and name not in options.equations
    }
    findings = listing(f"{relation.covariate!r} is computed from {relation.source!r}" for relation in derived)
    return DataError(
        f"{findings}. As a covariate, such a column would stay put while its source changes, which hides the effect. "
        f"Leave it out, and let a formula compute it: equations={families | {roles.outcome: formula}}{alternatives}"
    )


def made_from_outcome(table: Table, roles: Roles, name: str) -> list[str]:
    """List the covariates that are a function of the outcome `name`."""
    outcome = table[name]
    cluster = table[roles.cluster] if roles.cluster else None
    observed_count = np.count_nonzero(~outcome.gaps[:MAX_ROWS_SEARCHED])
    order = np.argsort(outcome.values[:MAX_ROWS_SEARCHED])[:observed_count]  # gaps sort last
    computed = []
    for covariate in (table[other] for other in roles.covariates):
        values = covariate.values[order[~covariate.gaps[order]]]
        if len(values) < MIN_ROWS_FOR_A_RELATION or not np.ptp(values):
            continue
        is_smooth = _roughness(_standardised(values[None]))[0] < MAX_ROUGHNESS
        if is_smooth and _as_curve(covariate, outcome, cluster):
            computed.append(covariate.name)
    return computed


def find_derived(table: Table, roles: Roles, sources: tuple[str, ...]) -> list[Derived]:
    """List the covariates that are computed from any of the `sources`.

    The search takes the complete rows. Where scattered gaps leave few, it is repeated for each incomplete covariate,
    on the rows that have that one.
    """
    derived = _search(table, roles, sources, roles.covariates)
    incomplete = [name for name in roles.covariates if table[name].gaps.any()]
    if (
        incomplete
        and np.count_nonzero(table.observed([roles.treatment, *sources, *incomplete])) < ENOUGH_COMPLETE_ROWS
    ):
        complete = [name for name in roles.covariates if name not in incomplete]
        for names in (complete, *([*complete, name] for name in incomplete if len(incomplete) > 1)):
            derived = _search(table, roles, sources, names) | derived
    return list(derived.values())


def _search(table: Table, roles: Roles, sources: tuple[str, ...], tried: Sequence[str]) -> dict[str, Derived]:
    """Try each covariate as a curve in one source, and as a sum, product or ratio of a source and other columns."""
    rows = np.flatnonzero(table.observed([roles.treatment, *sources, *tried]))
    if len(rows) < MIN_ROWS_FOR_A_RELATION:
        return {}
    if len(rows) > MAX_ROWS_SEARCHED:
        rows = np.random.default_rng(0).choice(rows, MAX_ROWS_SEARCHED, replace=False)
    names = [name for name in tried if np.ptp(table[name].values[rows])]
    if not names:
        return {}
    covariates = _standardised(np.array([table[name].values[rows] for name in names]))
    other_sources = [roles.treatment, *(sources if len(sources) <= MAX_PARTNERS else ())]
    partners = [
        pair for name in dict.fromkeys([*other_sources, *names]) for pair in _coded(table[name], rows)
    ]
    cluster = table[roles.cluster] if roles.cluster else None
    splits = [name for name in (roles.treatment, *names) if len(table[name].distinct) == 2][:MAX_PARTNERS]
    derived: dict[str, Derived] = {}
    for source in sources:
        x = table[source].values[rows]
        order = np.argsort(x)
        for name in compress(names, _roughness(covariates[:, order]) < MAX_ROUGHNESS):
            term = _as_curve(table[name], table[source], cluster)
            if term:
                derived.setdefault(name, Derived(name, source, term))
        others = [pair for pair in partners if pair[0] != source]
        if roles.cluster:
            means = pd.Series(table[source].values).groupby(table[roles.cluster].values).transform("mean")
            others.append(("", means.to_numpy()[rows]))
        for _, source_values in _coded(table[source], rows):
            for name, partner, pattern in _combinations(source_values, others, names, covariates):
                term = pattern.format(quote(source), quote(partner) if partner else f"mean({quote(source)})")
                derived.setdefault(name, Derived(name, source, term, partner))
        if source == roles.treatment or table[source].kind != "number":
            continue
        for split in splits:
            sides = table[split].values[rows]
            by_side = order[np.argsort(sides[order], kind="stable")]
            share_within_sides = 1 - np.square(covariates @ _standardised(sides))
            for name in compress(names, _roughness(covariates[:, by_side]) < 0.3 * share_within_sides):
                if name in derived and derived[name].partner != _UNKNOWN:
                    continue
                term = _as_two_curves(table[name], table[source], table[split], cluster, rows)
                if term:
                    derived[name] = Derived(name, source, term, split)
        if not derived:
            summand = _completes_sum(x, others, names)
            if summand:
                derived[summand] = Derived(summand, source, quote(source))
    return derived


def _roughness(covariates: np.ndarray) -> np.ndarray:
    """Return half of von Neumann's ratio for standardised [covariates, rows], with the rows sorted by a source.

    A function of the source hardly changes between neighbours, and has about 0. An unrelated covariate has about 1.
    """
    return np.square(np.diff(covariates)).sum(1) / 2


def _as_two_curves(
    covariate: Column, source: Column, split: Column, cluster: Column | None, rows: np.ndarray
) -> str | None:
    """Return the term for a covariate that follows its source on each side of a split, as a cut-off by sex does."""
    terms = []
    for value in split.distinct:
        side = rows[split.values[rows] == value]
        if len(np.unique(covariate.values[side])) < 2:
            continue
        if len(np.unique(source.values[side])) <= FEW_VALUES:
            return None
        term = _as_curve(covariate, source, cluster, side)
        if not term:
            return None
        terms.append(term)
    return f"(({' + '.join(dict.fromkeys(terms))}) * {quote(split.name)})" if terms else None


def _completes_sum(x: np.ndarray, partners: list[tuple[str, np.ndarray]], names: list[str]) -> str | None:
    """If `x` is exactly a weighted sum of several columns, as with its own residual, name the one most like it."""
    if (
        len(partners) < 3
        or len(x) < 2 * len(partners) + MIN_ROWS_FOR_A_RELATION
        or len(np.unique(x)) <= FEW_VALUES
    ):
        return None
    basis = _standardised(np.array([values for _, values in partners]))
    correlations = basis @ basis.T
    with_x = basis @ _standardised(x)  # each partner's correlation with it
    owners = np.array([name for name, _ in partners])

    def unexplained(without: str | None) -> float:
        """1 - R squared, in the regression of `x` on all the partners but one."""
        kept = owners != without
        return 1 - with_x[kept] @ least_squares(correlations[np.ix_(kept, kept)], with_x[kept])

    residual_share = max(unexplained(None), 1e-12)
    if residual_share > MAX_UNEXPLAINED_SHARE:
        return None
    # A baseline measurement may explain nearly all of `x` too. But in a sum, at least two columns are indispensable.
    needed = [name for name in names if residual_share < MAX_UNEXPLAINED_SHARE * unexplained(name)]
    if len(needed) < 2:
        return None
    return max(needed, key=lambda name: np.square(with_x[owners == name]).sum())


def _either_way(derived: list[Derived], table: Table) -> list[tuple[Derived, Derived]]:
    """If c is m times age, age is also c over m. List such pairs, the one that is likelier to be computed first."""

    def correlation_with_source(relation: Derived) -> float:
        if " + " in relation.term:  # a change and its baseline look alike, so the later column is taken
            return 0.0
        seen = table.observed([relation.covariate, relation.source])
        return abs(
            np.corrcoef(table[relation.covariate].values[seen], table[relation.source].values[seen])[0, 1]
        )

    def rank(relation: Derived) -> tuple[float, int]:
        return correlation_with_source(relation), list(table.columns).index(relation.covariate)

    pairs = []
    for a, b in combinations(derived, 2):
        if a.partner == b.covariate and b.partner == a.covariate:
            pairs.append((a, b) if rank(a) > rank(b) else (b, a))
    return pairs


def _coded(column: Column, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Return the column's values or, for three or more levels, an indicator of each, all under the column's name."""
    x = column.values[rows]
    if column.kind != "text" or len(column.levels) <= 2:
        return [(column.name, x)]
    return [(column.name, (x == level).astype(float)) for level in column.distinct[:MAX_PARTNERS]]


def _standardised(x: np.ndarray, is_residual: bool = False) -> np.ndarray:
    """Centre each row of [..., rows], and give it length 1. One that is constant or not finite becomes 0."""
    with np.errstate(all="ignore"):
        centred = x - x.mean(-1, keepdims=True)
        length = np.sqrt(np.square(centred).sum(-1, keepdims=True))
        usable = length > (1e-6 if is_residual else 1e-9 * np.abs(x).max(-1, keepdims=True))
        return np.where(usable, centred / length, 0.0)


def _combinations(
    x: np.ndarray, partners: list[tuple[str, np.ndarray]], names: list[str], covariates: np.ndarray
) -> Iterator[tuple[str, str, str]]:
    """Yield each covariate that a partner and `x` explain together and not apart, the partner, and their term.

    `x` and each partner are [rows]. `covariates` is standardised, [names, rows].
    """
    if not partners:
        return
    raw = np.array([values for _, values in partners])
    # For each partner, Gram-Schmidt gives orthonormal directions for x, the partner and their product.
    source = _standardised(x)
    other = _standardised(raw)
    other_residual = _standardised(other - (other @ source)[:, None] * source, is_residual=True)
    product = _standardised(source * other)
    product = _standardised(
        product
        - (product @ source)[:, None] * source
        - (product * other_residual).sum(1, keepdims=True) * other_residual,
        is_residual=True,
    )
    # The shares of each covariate's variance that are left, [partners, covariates].
    after_source = 1 - np.square(covariates @ source)
    apart = np.minimum(after_source, 1 - np.square(other @ covariates.T))
    after_sum = after_source - np.square(other_residual @ covariates.T)
    unexplained = {"({} + {})": after_sum, "({} * {})": after_sum - np.square(product @ covariates.T)}
    with np.errstate(all="ignore"):
        ratios = {"I({} / {})": x / raw, "I({1} / {0})": raw / x, "I({} / {}^2)": x / raw**2}
        for pattern, ratio in ratios.items():
            unexplained[pattern] = 1 - np.square(_standardised(ratio) @ covariates.T)
    for pattern, share in unexplained.items():
        for partner, covariate in np.argwhere((share < MAX_UNEXPLAINED_SHARE * apart) & (apart > 1e-8)):
            # A handful of distinct rows, or a level seen a few times, can be fitted exactly by chance.
            common = np.unique(covariates[covariate], return_counts=True)[1].max()
            if len(x) - common >= MIN_ROWS_FOR_A_RELATION and _repeats_or_varies(x, raw[partner]):
                yield names[covariate], partners[partner][0], pattern
    if len(np.unique(x)) == 2:  # x times a column that the model lacks is constant at one value of x only
        for side in (x == x[0], x != x[0]):
            flat = np.ptp(covariates[:, side], axis=1) == 0
            differs_elsewhere = (covariates[:, ~side] != covariates[:, side][:, :1]).mean(1) > 0.9
            has_rows = min(side.sum(), (~side).sum()) >= MIN_ROWS_FOR_A_RELATION
            for covariate in np.flatnonzero(flat & differs_elsewhere & has_rows):
                yield names[covariate], _UNKNOWN, "({} * {})"


def _repeats_or_varies(x: np.ndarray, partner: np.ndarray) -> bool:
    """Whether there are more pairs of values than coefficients, or the pairs are the cells of two indicators."""
    pairs = np.unique(np.c_[x, partner], axis=0)
    return len(pairs) > 5 or all(len(np.unique(column)) <= 3 for column in pairs.T)


def _as_curve(
    covariate: Column, source: Column, cluster: Column | None, rows: np.ndarray | None = None
) -> str | None:
    """Return the term for a covariate that follows its source exactly, in at most three monotone runs."""
    seen = ~(covariate.gaps | source.gaps) if rows is None else rows
    pairs = pd.DataFrame({"x": source.values[seen], "c": covariate.values[seen]})
    if cluster is not None:  # what a cluster shares counts once
        pairs = pairs.assign(cluster=cluster.values[seen]).drop_duplicates()
    groups = pairs.groupby("x")["c"].agg(["min", "max", "mean"])
    x = groups.index.to_numpy()
    low, high, mean = groups.to_numpy().T  # of the covariate, at each value of the source
    c = pairs["c"].to_numpy()
    if len(x) < 2 or np.square(c - mean[np.searchsorted(x, pairs["x"])]).mean() >= 0.02 * c.var():
        return None
    if len(x) <= FEW_VALUES or source.kind == "text":  # any table of values will do, if the rows repeat it
        counts = np.unique(c, return_counts=True)[1]
        if (low < high).any() or len(c) < 3 * len(x) or len(c) - counts.max() < 5:
            return None
    else:
        if covariate.kind == "text":  # its levels may be in any order
            low = high = mean = pd.factorize(low)[0].astype(float)
        steps = (low[1:] >= high[:-1]).astype(int) - (high[1:] <= low[:-1])
        overlaps = np.count_nonzero((low[1:] < high[:-1]) & (high[1:] > low[:-1]))
        turns = np.count_nonzero(np.diff(steps[steps != 0])) + overlaps
        counts = np.unique(mean, return_counts=True)[1]
        # The share of all orders of these values that have so few turns is at most this.
        log_chance = (
            np.log(2) + (gammaln(counts + turns + 1) - gammaln(turns + 1)).sum() - gammaln(len(x) + 1)
        )
        if turns > MAX_TURNS or log_chance > np.log(CURVE_P_VALUE):
            return None
    return _name_curve(quote(source.name), x, mean) if source.kind == "number" else quote(source.name)


def _name_curve(name: str, x: np.ndarray, y: np.ndarray) -> str | None:
    """Return the formula's term that gives `y` from the sorted `x`: cut-offs, a usual curve, or else a spline."""
    cuts = np.flatnonzero(np.diff(y))
    if len(cuts) < min(len(x) - 1, 10):
        parts = np.split(x, cuts + 1)
        if len(x) > FEW_VALUES and len(cuts) == 1 and np.diff(x)[cuts[0]] > min(part.std() for part in parts):
            return None  # two groups that lie well apart, where a cut would pass through the thick of them
        terms = [f"I({name} > {(x[cut] + x[cut + 1]) / 2:.8g})" for cut in cuts]
        return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"
    target = _standardised(y)
    misfit = {}
    for pattern, curve in _CURVES.items():
        with np.errstate(all="ignore"):
            basis = _standardised(np.array(curve(x))).T
        misfit[pattern] = np.square(target - basis @ least_squares(basis, target)).sum()
    best = min(misfit.values())
    if best > MAX_UNEXPLAINED_SHARE:
        return f"ns({name}, df={min(4, len(x) - 1)})"
    return next(pattern for pattern in misfit if misfit[pattern] <= 3 * best + 1e-12).format(name)
