"""Whether a row's numbers are a statistic of other rows, and what such rows are called."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

MIN_POOL = 2
_MAX_DECIMALS = 9
_NEAREST = 0.2  # the share of people who show how crowded it is around a value
_SINGLE_PRECISION = 2e-7


def _quantile(x: np.ndarray, share: float, beyond: int) -> float:
    """Of sorted values. Spreadsheets and R place quantiles with `beyond` 0; SPSS and Minitab with 1."""
    at = min(max(share * (len(x) - 1 + 2 * beyond) - beyond, 0), len(x) - 1)
    return x[int(at)] + at % 1 * (x[min(int(at) + 1, len(x) - 1)] - x[int(at)])


def _spreads(x: np.ndarray) -> dict[str, list[float]]:
    variance = float(x.var())
    variances = [variance, variance * len(x) / (len(x) - 1)]
    errors = [(variances[1] / len(x)) ** 0.5]
    return {"variance": variances, "sd": [v**0.5 for v in variances], "se": errors}


def _figures(x: np.ndarray, count: int) -> dict[str, list[float]]:
    """Each statistic's possible values. `count` is of the filled cells, which may be words."""
    if len(x) < MIN_POOL:
        return {"count": [count]}
    total = float(x.sum())
    x = np.sort(x)
    quantile: Callable[..., float] = partial(_quantile, x)
    lower, upper = ([quantile(share, beyond) for beyond in (0, 1)] for share in (0.25, 0.75))
    return {
        "mean": [total / len(x)],
        "sum": [total, total / len(x), count],  # a row of totals often averages some columns, and counts some
        "count": [count],
        "median": [quantile(0.5, 0)],
        "quartile": [*lower, *upper],
        "min": [x[0]],
        "max": [x[-1]],
        "range": [x[-1] - x[0], upper[0] - lower[0], upper[1] - lower[1]],
        **_spreads(x),
    }


def step_of(value: float) -> float:
    """The unit of its last digit."""
    digits = next((d for d in range(_MAX_DECIMALS) if round(float(value), d) == value), _MAX_DECIMALS)
    return 10.0**-digits


def _tolerance(value: float) -> float:
    return step_of(value) / 2 + _SINGLE_PRECISION * abs(value)


def agreeing(columns: Sequence[tuple[np.ndarray, np.ndarray]], row: int, pool: np.ndarray) -> set[str]:
    """Name the statistics of the pool that all the row's numbers equal, to the digits shown.

    Each column is its numbers, and a mask of its filled cells.
    """
    found: set[str] | None = None
    for numbers, filled in columns:
        x, value = numbers[pool], numbers[row]
        figures = _figures(x[np.isfinite(x)], int(np.count_nonzero(filled[pool])))
        tolerance = _tolerance(value)
        fits = {name for name, values in figures.items() if any(abs(value - v) <= tolerance for v in values)}
        if not (found := fits if found is None else found & fits):
            break
    return found or set()


def chance_of(columns: Collection[np.ndarray], row: int, people: np.ndarray) -> float:
    """Roughly, the probability that a person has this row's numbers. It is 1 if one has."""
    if np.logical_and.reduce([numbers[people] == numbers[row] for numbers in columns]).any():
        return 1.0
    new, common = 1.0, 1.0  # for the values that others lack, and for those that they share
    for numbers in columns:
        x, value = numbers[people][np.isfinite(numbers[people])], numbers[row]
        if len(x) < MIN_POOL:
            new /= len(people)
        # A minimum or a median ties with one row.
        elif (ties := np.count_nonzero(np.isclose(x, value, _SINGLE_PRECISION, 0))) > 1:
            common *= ties / len(x)
        else:
            width = 2 * _tolerance(value)
            # Repeats show a coarse scale, such as thirds, however many digits it is written with.
            repeats = len(x) - len(np.unique(x))
            # Skewed values crowd together at one end, however large their sd.
            reach = np.quantile(np.abs(x - value), _NEAREST)
            span = min(2.5 * x.std(), 2 * reach / _NEAREST)
            new *= max(width / (span + width), (repeats + 1) / len(x) ** 2)
            if abs(value - x.mean()) > np.ptp(x) or (value % 1 and not (x % 1).any()):
                new /= len(x)
    # Columns go together, so values that others have too are never rarer, all at once, than one row.
    return new * max(common, 1 / len(people))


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
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=\w)[./](?=\w\b)|(?<=.)\(.*\)", "", label[:80].casefold()))
    others = [word for word in words if word not in _STATISTIC_OF and word not in _QUALIFIERS]
    return {_STATISTIC_OF[word] for word in words if word in _STATISTIC_OF} if len(others) <= 1 else set()
