"""What it means for two answers to agree."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tests.common.studies import TIMES, Study

# Means must agree within a quarter of a posterior sd. Where filled gaps or random folds make four of the two fits'
# joint Monte Carlo errors more than that, those are the limit, since chance alone would break a tighter one.
SDS = 0.25
MCSES = 4
# A curve under a log link gives the draws a long tail, and their sd then differs by a quarter from seed to seed.
# So the tighter limit on the spread is that of the interval's width.
WIDTH_FACTOR = 1.5
SD_FACTOR = 2
ROUNDING = 1e-8  # of the largest sd: an effect that the model fixes is 0 only to within this
UNITLESS = ("compliers", "rho_at_zero")


class Finding(NamedTuple):
    """How near a comparison came to failing. `share` is of the tolerance, so it fails above 1."""

    share: float
    text: str

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def blaming(self, culprit: str) -> "Finding":
        return Finding(self.share, f"{culprit}: {self.text}")


def worst(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda finding: finding.share)


def stem(key: str) -> str:
    return key.partition("[")[0]


def _change(before: float, after: float, rounding: float) -> float:
    return abs(math.log((after + rounding) / (before + rounding)))


def _figure(effect: pd.Series) -> str:
    return f"{effect['mean']:.4g} (sd {effect['sd']:.3g})"


def agree(
    expected: pd.DataFrame, actual: pd.DataFrame, sds: float = SDS, width_factor: float = WIDTH_FACTOR
) -> Finding:
    """Compare effects row by row. A coding changes the names and values in keys, so only stems must match."""
    if list(map(stem, expected.index)) != list(map(stem, actual.index)):
        return Finding(math.inf, f"the effects were {list(expected.index)}, and are {list(actual.index)}")
    rounding = ROUNDING * expected["sd"].max()
    findings = []
    for (key, before), (_, after) in zip(expected.iterrows(), actual.iterrows(), strict=True):
        if re.match(r"(interventional_)?proportion|r2_at_zero|rho_at_interval|tipping_point", key):
            continue  # these follow from the others, and have no sd or a very skewed one
        if before["meaningful"] != after["meaningful"]:
            return Finding(math.inf, f"{key} is meaningful in only one of them")
        if not before["meaningful"]:
            continue
        text = f"{key} was {_figure(before)}, and is {_figure(after)}"
        limit = max(sds * before["sd"], MCSES * math.hypot(before["mcse"], after["mcse"]), rounding)
        moved = abs(after["mean"] - before["mean"]) / limit
        stretched = _change(before["sd"], after["sd"], rounding) / math.log(SD_FACTOR)
        widths = [row["upper"] - row["lower"] for row in (before, after)]
        widened = _change(*widths, rounding) / math.log(width_factor)
        if not np.isfinite([moved, stretched, widened, before["mcse"], after["mcse"]]).all():
            return Finding(math.inf, f"a figure is not finite: {text}")
        if widened > moved:
            text += f"; its interval's width went from {widths[0]:.3g} to {widths[1]:.3g}"
        findings.append(Finding(max(moved, stretched, widened), text))
    if not findings:
        return Finding(math.inf, "there is no meaningful effect to compare")
    return worst(findings)


def in_plain_units(study: Study, effects: pd.DataFrame) -> pd.DataFrame:
    """Undo the coding's units of the outcome, in those effects that have them."""
    options = study.options | study.question
    is_difference = options.get("scale", "difference") == "difference" and not options.get("standardize")
    effects = effects.copy()
    for key in effects.index:
        if study.design.outcome in TIMES and "rmst" not in key:
            continue
        if stem(key) == "mean" and " vs " not in key:
            effects.loc[key, ["mean", "lower", "upper"]] -= study.coding.offsets.get("score", 0)
        if stem(key) == "mean" or (is_difference and stem(key) not in UNITLESS):
            effects.loc[key, ["mean", "sd", "mcse", "lower", "upper"]] /= study.coding.factor("score")
    return effects


NUMBER = re.compile(r"[-+−]? ?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")


def in_plain_words(study: Study, text: str) -> str:
    """Put back the simulator's names and levels."""
    plain = {coded: name for name, coded in study.coding.names.items()}
    for levels in study.coding.levels.values():
        plain |= {coded: str(level) for level, coded in levels.items()}
    text = " ".join(text.split())
    for coded in sorted(plain, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(coded)}(?!\w)", plain[coded], text, flags=re.IGNORECASE)
    return text


def same_words(expected: list[str], actual: list[str]) -> Finding:
    """Compare texts but for their numbers and capitals."""
    before = [NUMBER.sub("#", text).lower().replace(" #", "#") for text in expected]
    after = [NUMBER.sub("#", text).lower().replace(" #", "#") for text in actual]
    if before == after:
        return Finding(0, "the words are the same")
    lost = [text for text in before if text not in after]
    gained = [text for text in after if text not in before]
    return Finding(math.inf, f"it said {lost or before}, and says {gained or after}")
