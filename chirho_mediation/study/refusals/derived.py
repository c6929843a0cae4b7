"""Finding covariates that were computed from the treatment, a mediator or the outcome.

Such a column would keep its observed value in every world while its source moves, and so hide the effect.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln

from chirho_mediation.errors import DataError, listing
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.study.formula.terms import quote
from chirho_mediation.study.formula.tokens import substitute
from chirho_mediation.study.options.assign_roles import written_formulas
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MAX_ROWS = 1000
MIN_ROWS = 12
ENOUGH_ROWS = 100
FEW_VALUES = 12
MAX_PARTNERS = 20  # levels of a column, and mediators, that are tried in products
MAX_TURNS = 2
ROUNDING = 2e-3  # the share of a column's variance that rounding may leave unexplained
BY_CHANCE = 1e-6
_UNKNOWN = "the other factor"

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
    for name in made_from_outcome(table, roles, roles.outcome):
        raise DataError(
            f"{name!r} is computed from the outcome {roles.outcome!r}. Adjusting for it would hide the effects; "
            "leave it out"
        )
    found = find_derived(table, roles, (roles.treatment, *roles.modelled[:-1]))
    formulas = written_formulas(options, table.resolve)
    # A cause such as sex can split a mediator's values as a cut would. A formula that names it settles that.
    found = [
        one
        for one in found
        if not (
            " > " in one.term and one.source in formulas and one.covariate in formulas[one.source].columns
        )
    ]
    if not found:
        return
    ingredients = [ingredient for _, ingredient in _either_way(found, table)]
    found = [one for one in found if one not in ingredients]
    doubt = "".join(
        f". If it is {one.covariate!r} that is computed, leave that out instead" for one in ingredients
    )
    if not roles.cluster and any(
        not one.partner and 2 < len(table[one.source].distinct) <= FEW_VALUES for one in found
    ):
        doubt += ". If both columns only describe a site or another group, name that group as cluster"
    if roles.outcome in formulas:
        formula = formulas[roles.outcome].text
    else:
        crossed = [f"{quote(roles.treatment)} * {quote(name)}" for name in roles.mediators]
        others = map(quote, (*roles.post_treatment, *roles.covariates))
        formula = " + ".join([*(crossed or [quote(roles.treatment)]), *others])
    for one in found:
        formula = substitute(formula, one.covariate, one.term, table.resolve)
    positive = {one.source for one in found if one.term.startswith(("log(", "sqrt(", "I(1 /"))}
    families = {
        name: {"family": "lognormal" if table[name].distinct[0] > 0 else "negative_binomial"}
        for name in roles.modelled
        if name in positive and name not in options.equations
    }
    raise DataError(
        f"{listing(f'{one.covariate!r} is computed from {one.source!r}' for one in found)}. As a covariate, such a "
        "column would stay put while its source changes, which hides the effect. Leave it out, and let a formula "
        f"compute it: equations={families | {roles.outcome: formula}}{doubt}"
    )


def made_from_outcome(table: Table, roles: Roles, name: str) -> list[str]:
    outcome, cluster = table[name], table[roles.cluster] if roles.cluster else None
    order = np.argsort(outcome.values[:MAX_ROWS])[: np.count_nonzero(~outcome.gaps[:MAX_ROWS])]
    found = []
    for covariate in (table[other] for other in roles.covariates):
        values = covariate.values[order[~covariate.gaps[order]]]
        is_smooth = (
            len(values) >= MIN_ROWS and np.ptp(values) and _roughness(_standardised(values[None]))[0] < 0.8
        )
        if is_smooth and _as_curve(covariate, outcome, cluster):
            found.append(covariate.name)
    return found


def find_derived(table: Table, roles: Roles, sources: tuple[str, ...]) -> list[Derived]:
    """Search the complete rows or, where scattered gaps leave few, each incomplete covariate's own."""
    found = _search(table, roles, sources, roles.covariates)
    gappy = [name for name in roles.covariates if table[name].gaps.any()]
    if gappy and np.count_nonzero(table.observed([roles.treatment, *sources, *gappy])) < ENOUGH_ROWS:
        whole = [name for name in roles.covariates if name not in gappy]
        for names in (whole, *([*whole, name] for name in gappy if len(gappy) > 1)):
            found = _search(table, roles, sources, names) | found
    return list(found.values())


def _search(table: Table, roles: Roles, sources: tuple[str, ...], tried: Sequence[str]) -> dict[str, Derived]:
    """Try each covariate as a curve in one source, and as a sum, product or ratio of a source and other columns."""
    rows = np.flatnonzero(table.observed([roles.treatment, *sources, *tried]))
    rows = rows if len(rows) <= MAX_ROWS else np.random.default_rng(0).choice(rows, MAX_ROWS, replace=False)
    names = [name for name in tried if len(rows) >= MIN_ROWS and np.ptp(table[name].values[rows])]
    if not names:
        return {}
    covariates = _standardised(np.array([table[name].values[rows] for name in names]))
    fellows = [roles.treatment, *(sources if len(sources) <= MAX_PARTNERS else ())]
    partners = [pair for name in dict.fromkeys([*fellows, *names]) for pair in _coded(table[name], rows)]
    cluster = table[roles.cluster] if roles.cluster else None
    splits = [name for name in (roles.treatment, *names) if len(table[name].distinct) == 2][:MAX_PARTNERS]
    found: dict[str, Derived] = {}
    for source in sources:
        x = table[source].values[rows]
        order = np.argsort(x)
        for name in compress(names, _roughness(covariates[:, order]) < 0.8):
            if term := _as_curve(table[name], table[source], cluster):
                found.setdefault(name, Derived(name, source, term))
        others = [pair for pair in partners if pair[0] != source]
        if roles.cluster:
            means = pd.Series(table[source].values).groupby(table[roles.cluster].values).transform("mean")
            others.append(("", means.to_numpy()[rows]))
        for _, own in _coded(table[source], rows):
            for name, partner, pattern in _combinations(own, others, names, covariates):
                term = pattern.format(quote(source), quote(partner) if partner else f"mean({quote(source)})")
                found.setdefault(name, Derived(name, source, term, partner))
        if source == roles.treatment or table[source].kind != "number":
            continue
        for split in splits:
            sides = table[split].values[rows]
            by_side = order[np.argsort(sides[order], kind="stable")]
            within = 1 - np.square(covariates @ _standardised(sides))
            for name in compress(names, _roughness(covariates[:, by_side]) < 0.3 * within):
                is_open = name not in found or found[name].partner == _UNKNOWN
                if is_open and (
                    term := _as_two_curves(table[name], table[source], table[split], cluster, rows)
                ):
                    found[name] = Derived(name, source, term, split)
        if not found and (part := _completes_sum(x, others, names)):
            found[part] = Derived(part, source, quote(source))
    return found


def _roughness(covariates: np.ndarray) -> np.ndarray:
    """Sorted by its source, a function of it hardly changes between neighbours; anything else jumps about."""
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
        if len(np.unique(source.values[side])) <= FEW_VALUES or not (
            term := _as_curve(covariate, source, cluster, side)
        ):
            return None
        terms.append(term)
    return f"(({' + '.join(dict.fromkeys(terms))}) * {quote(split.name)})" if terms else None


def _completes_sum(x: np.ndarray, partners: list[tuple[str, np.ndarray]], names: list[str]) -> str | None:
    """If `x` is exactly a weighted sum of several columns, as with its own residual, name the one most like it."""
    if len(partners) < 3 or len(x) < 2 * len(partners) + MIN_ROWS or len(np.unique(x)) <= FEW_VALUES:
        return None
    own, basis = _standardised(x), _standardised(np.array([values for _, values in partners]))
    products, shared = basis @ basis.T, basis @ own
    owners = np.array([name for name, _ in partners])

    def left(without: str | None) -> float:
        kept = owners != without
        return 1 - shared[kept] @ least_squares(products[np.ix_(kept, kept)], shared[kept])

    if (rest := max(left(None), 1e-12)) > ROUNDING:
        return None
    # A close baseline leaves little too, but only a sum needs two columns to leave next to nothing.
    needed = [name for name in names if rest < ROUNDING * left(name)]
    if len(needed) < 2:
        return None
    return max(needed, key=lambda name: np.square(shared[owners == name]).sum())


def _either_way(found: list[Derived], table: Table) -> list[tuple[Derived, Derived]]:
    """If c is m times age, age is also c over m. List such pairs, the one that is likelier to be computed first."""

    def likelihood(one: Derived) -> float:
        if " + " in one.term:  # a change and its baseline look alike, so the later one is taken
            return 0.0
        seen = table.observed([one.covariate, one.source])
        return abs(np.corrcoef(table[one.covariate].values[seen], table[one.source].values[seen])[0, 1])

    order = list(table.columns).index
    pairs = (
        pair
        for pair in combinations(found, 2)
        if (pair[0].partner, pair[1].partner) == (pair[1].covariate, pair[0].covariate)
    )
    return [
        (a, b) if (likelihood(a), order(a.covariate)) > (likelihood(b), order(b.covariate)) else (b, a)
        for a, b in pairs
    ]


def _coded(column: Column, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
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
    """Yield each covariate that a partner and `x` explain together and not apart, the partner, and their term."""
    if not partners:
        return
    raw = np.array([values for _, values in partners])
    own, other = _standardised(x), _standardised(raw)
    beyond = _standardised(other - (other @ own)[:, None] * own, is_residual=True)
    product = _standardised(own * other)
    product = _standardised(
        product - (product @ own)[:, None] * own - (product * beyond).sum(1, keepdims=True) * beyond,
        is_residual=True,
    )
    # The shares of each covariate's variance that are left, [partners, covariates].
    after_own = 1 - np.square(covariates @ own)
    apart = np.minimum(after_own, 1 - np.square(other @ covariates.T))
    after_sum = after_own - np.square(beyond @ covariates.T)
    left = {"({} + {})": after_sum, "({} * {})": after_sum - np.square(product @ covariates.T)}
    with np.errstate(all="ignore"):
        ratios = {"I({} / {})": x / raw, "I({1} / {0})": raw / x, "I({} / {}^2)": x / raw**2}
        for pattern, ratio in ratios.items():
            left[pattern] = 1 - np.square(_standardised(ratio) @ covariates.T)
    for pattern, share in left.items():
        for partner, covariate in np.argwhere((share < ROUNDING * apart) & (apart > 1e-8)):
            # A handful of distinct rows, or a level seen a few times, can be fitted exactly by chance.
            common = np.unique(covariates[covariate], return_counts=True)[1].max()
            if len(x) - common >= MIN_ROWS and _repeats_or_varies(x, raw[partner]):
                yield names[covariate], partners[partner][0], pattern
    if len(np.unique(x)) == 2:  # times a column that the model lacks
        for side in (x == x[0], x != x[0]):
            flat = np.ptp(covariates[:, side], axis=1) == 0
            elsewhere = (covariates[:, ~side] != covariates[:, side][:, :1]).mean(1) > 0.9
            for covariate in np.flatnonzero(flat & elsewhere & (min(side.sum(), (~side).sum()) >= MIN_ROWS)):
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
    x, (low, high, mean) = groups.index.to_numpy(), groups.to_numpy().T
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
        tangled = np.count_nonzero((low[1:] < high[:-1]) & (high[1:] > low[:-1]))
        turns = np.count_nonzero(np.diff(steps[steps != 0])) + tangled
        counts = np.unique(mean, return_counts=True)[1]
        # The share of all orders of these values that have so few turns is at most this.
        log_chance = (
            np.log(2) + (gammaln(counts + turns + 1) - gammaln(turns + 1)).sum() - gammaln(len(x) + 1)
        )
        if turns > MAX_TURNS or log_chance > np.log(BY_CHANCE):
            return None
    return _name_curve(quote(source.name), x, mean) if source.kind == "number" else quote(source.name)


def _name_curve(name: str, x: np.ndarray, y: np.ndarray) -> str | None:
    """`x` is sorted, and `y` is its function."""
    cuts = np.flatnonzero(np.diff(y))
    if len(cuts) < min(len(x) - 1, 10):
        parts = np.split(x, cuts + 1)
        if len(x) > FEW_VALUES and len(cuts) == 1 and np.diff(x)[cuts[0]] > min(part.std() for part in parts):
            return None  # two groups that lie well apart, where a cut would pass through the thick of them
        terms = [f"I({name} > {(x[cut] + x[cut + 1]) / 2:.8g})" for cut in cuts]
        return terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"
    target, misfit = _standardised(y), {}
    for pattern, curve in _CURVES.items():
        with np.errstate(all="ignore"):
            basis = _standardised(np.array(curve(x))).T
        misfit[pattern] = np.square(target - basis @ least_squares(basis, target)).sum()
    best = min(misfit.values())
    if best > ROUNDING:
        return f"ns({name}, df={min(4, len(x) - 1)})"
    return next(pattern for pattern in misfit if misfit[pattern] <= 3 * best + 1e-12).format(name)
