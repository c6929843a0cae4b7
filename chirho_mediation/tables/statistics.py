"""Whether a row's numbers are a statistic of other rows, and what such rows are called."""

import re
from collections.abc import Collection, Sequence

import numpy as np

MIN_POOL = 2
_MAX_DECIMALS = 9
_NEAREST_SHARE = 0.2  # of the people, from whom the density around a value is estimated
_SINGLE_PRECISION = 2e-7  # the relative error of a number that was stored as a 32-bit float


def _quantile(x: np.ndarray, share: float, beyond: int) -> float:
    """Return a quantile of sorted values.

    `beyond` is how many ranks past the extremes the shares 0 and 1 lie: 0 for spreadsheets and R, and 1 for SPSS and
    Minitab.
    """
    last = len(x) - 1
    rank = share * (last + 2 * beyond) - beyond
    rank = min(max(rank, 0), last)
    below = int(rank)
    above = min(below + 1, last)
    return x[below] + rank % 1 * (x[above] - x[below])


def _spreads(x: np.ndarray) -> dict[str, list[float]]:
    variance = float(x.var())
    variances = [variance, variance * len(x) / (len(x) - 1)]
    errors = [(variances[1] / len(x)) ** 0.5]
    return {"variance": variances, "sd": [v**0.5 for v in variances], "se": errors}


def _statistics(x: np.ndarray, count: int) -> dict[str, list[float]]:
    """Each statistic's possible values. `count` is of the filled cells, which may be words."""
    if len(x) < MIN_POOL:
        return {"count": [count]}
    total = float(x.sum())
    x = np.sort(x)
    lower = [_quantile(x, 0.25, beyond) for beyond in (0, 1)]
    upper = [_quantile(x, 0.75, beyond) for beyond in (0, 1)]
    return {
        "mean": [total / len(x)],
        "sum": [total, total / len(x), count],  # a row of totals often averages some columns, and counts some
        "count": [count],
        "median": [_quantile(x, 0.5, 0)],
        "quartile": [*lower, *upper],
        "min": [x[0]],
        "max": [x[-1]],
        "range": [x[-1] - x[0], upper[0] - lower[0], upper[1] - lower[1]],
        **_spreads(x),
    }


def step_of(value: float) -> float:
    """Return the unit of a number's last digit, such as 0.01 for 3.14."""
    digits = next((d for d in range(_MAX_DECIMALS) if round(float(value), d) == value), _MAX_DECIMALS)
    return 10.0**-digits


def _tolerance(value: float) -> float:
    return step_of(value) / 2 + _SINGLE_PRECISION * abs(value)


def agreeing(columns: Sequence[tuple[np.ndarray, np.ndarray]], row: int, pool: np.ndarray) -> set[str]:
    """Name the statistics of the pool that all the row's numbers equal, to the digits shown.

    Each column is its numbers, and a mask of its filled cells.
    """
    common: set[str] | None = None
    for numbers, filled in columns:
        x = numbers[pool]
        value = numbers[row]
        statistics = _statistics(x[np.isfinite(x)], int(np.count_nonzero(filled[pool])))
        tolerance = _tolerance(value)
        fits = {
            name for name, values in statistics.items() if any(abs(value - v) <= tolerance for v in values)
        }
        common = fits if common is None else common & fits
        if not common:
            break
    return common or set()


def chance_of(columns: Collection[np.ndarray], row: int, people: np.ndarray) -> float:
    """Roughly, the probability that a person has this row's numbers. It is 1 if one has."""
    if np.logical_and.reduce([numbers[people] == numbers[row] for numbers in columns]).any():
        return 1.0
    chance_of_new = 1.0  # for the values that other people lack
    chance_of_shared = 1.0  # for the values that they have too
    for numbers in columns:
        x = numbers[people]
        x = x[np.isfinite(x)]
        value = numbers[row]
        if len(x) < MIN_POOL:
            chance_of_new /= len(people)
            continue
        ties = np.count_nonzero(np.isclose(x, value, rtol=_SINGLE_PRECISION, atol=0))
        if ties > 1:  # a minimum or a median ties with one row
            chance_of_shared *= ties / len(x)
            continue
        chance_of_new *= _chance_of_new_value(value, x)
        if abs(value - x.mean()) > np.ptp(x) or (value % 1 and not (x % 1).any()):
            chance_of_new /= len(x)  # it lies far out, or is a fraction among whole numbers
    # Columns are correlated, so values that others have too are never rarer, all at once, than one row.
    return chance_of_new * max(chance_of_shared, 1 / len(people))


def _chance_of_new_value(value: float, x: np.ndarray) -> float:
    """Roughly, the probability that another draw like `x` rounds to this value."""
    width = 2 * _tolerance(value)
    # Repeats show a coarse scale, such as thirds, however many digits it is written with.
    repeats = len(x) - len(np.unique(x))
    # Skewed values crowd together at one end, however large their sd.
    neighbour_distance = np.quantile(np.abs(x - value), _NEAREST_SHARE)
    # The span is 1 / density. At the peak of a normal distribution, that is about 2.5 sds.
    span = min(2.5 * x.std(), 2 * neighbour_distance / _NEAREST_SHARE)
    return max(width / (span + width), (repeats + 1) / len(x) ** 2)


_NAMES = {
    "sum": "total totals subtotal subtotals totale totaal totaux totalt subtotaal sum sums summe summa somme suma "
    "soma somma gesamt insgesamt zwischensumme gesamtergebnis razem toplam yhteensä итого всего сумма "
    "合计 总计 小计 合計 総計 小計 합계 all overall",
    "mean": "mean means average averages avg mittelwert mittel durchschnitt moyenne media média promedio "
    "gemiddelde medelvärde gennemsnit gjennomsnitt keskiarvo średnia ortalama среднее 平均 平均值 均值 평균",
    "median": "median medians médiane mediana mediaan mediane медиана 中位数 中央値",
    "sd": "sd std stdev stddev deviation standardabweichung stabw streuung écart desviación desvio deviazione "
    "standaarddeviatie 标准差 標準偏差",
    "se": "se sem stderr error standardfehler",
    "variance": "var variance varianz varianza variância",
    "count": "n count anzahl nombre effectif recuento aantal",
    "min": "min minimum mínimo minimo",
    "max": "max maximum máximo massimo",
    "quartile": "quartile percentile quartil",
    "range": "range iqr spannweite",
    "other": "mode skewness kurtosis cv ci",
}
_STATISTIC_OF = {word: statistic for statistic, words in _NAMES.items() for word in words.split()}
_QUALIFIERS = frozenset(("of", "the", "for", "by", "grand", "sub", "standard", "dev", "group", "arm", "site"))


def statistic_named(label: str) -> set[str]:
    """Name the statistics in a label such as 'Mean (treated)'. 'Total knee replacement' says too much else."""
    # Join abbreviations such as S.D., and drop what follows in brackets.
    text = re.sub(r"(?<=\w)[./](?=\w\b)|(?<=.)\(.*\)", "", label[:80].casefold())
    words = re.findall(r"[^\W\d_]+", text)
    others = [word for word in words if word not in _STATISTIC_OF and word not in _QUALIFIERS]
    return {_STATISTIC_OF[word] for word in words if word in _STATISTIC_OF} if len(others) <= 1 else set()
