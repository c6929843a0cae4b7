"""Probabilities of causation: the bounds of Tian and Pearl (2000)."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from chirho_mediation.api.keywords import AttributeKeywords
from chirho_mediation.api.signatures import takes
from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.study.options.other_options import AttributionOptions, Counts

_DRAWS = 40_000  # of the frequencies, from their posterior under Jeffreys priors
_MIN_COMPATIBLE = 0.01  # counts are refused if the posterior chance that they fit one population is lower
_DECIMALS = 12  # differences beyond these are rounding error
_MEANINGS = {
    "pn": "necessity: a treated case would not have been one if untreated",
    "ps": "sufficiency: an untreated non-case would have been a case if treated",
    "pns": "both: a person is a case if treated, and only then",
}

Pair = tuple[float, float]


@dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """`bounds` hold at the observed frequencies. `intervals` widen them for sampling uncertainty."""

    bounds: dict[str, Pair]
    intervals: dict[str, Pair]
    level: float
    notes: tuple[Note, ...]

    def to_dict(self) -> dict[str, Any]:
        probabilities = {
            key: {"bounds": list(self.bounds[key]), "interval": list(self.intervals[key])}
            for key in _MEANINGS
        }
        return {**probabilities, "level": self.level, "notes": [note.to_dict() for note in self.notes]}

    def __repr__(self) -> str:
        lines = [f"       bounds          {self.level * 100:g}% interval    probability of"]
        for key, meaning in _MEANINGS.items():
            ranges = (f"{low:.3f} to {high:.3f}" for low, high in (self.bounds[key], self.intervals[key]))
            lines.append("  ".join(["", f"{key:<3}", *ranges, meaning]))
        return "\n".join([*lines, *(f"Note: {note.message}" for note in self.notes)])


@takes("Attribute")
def attribute(**options: Unpack[AttributeKeywords]) -> Attribution:
    """Bound the probabilities that a binary treatment was necessary, sufficient, or both, for a binary outcome.

    It takes `observational` or `experimental` counts or both, from one population. The observational arms must be in
    the population's proportions. With an experiment and `monotonic`, the bounds close to points.
    """
    asked = AttributionOptions.checked(options)
    rng = np.random.default_rng(asked.seed)
    observed, observed_compatible = _bounds(asked, None)
    drawn, compatible = _bounds(asked, rng)
    if compatible.mean() < _MIN_COMPATIBLE:
        unrestricted = asked.changed(monotonic=False)
        _, compatible_unrestricted = _bounds(unrestricted, rng)
        if compatible_unrestricted.mean() >= _MIN_COMPATIBLE:
            raise DataError(
                "the counts contradict monotonic=true: the treatment prevents the outcome in some people"
            )
        raise DataError(
            "the two studies cannot both be true of one population: an arm's risk in the experiment lies outside "
            "what the people who chose that arm leave possible. Check the counts, and that the populations match"
        )
    notes = []
    if not observed_compatible.all():
        message = (
            "As observed, the frequencies cannot all be true, though chance could explain that. Go by "
            "the intervals."
        )
        notes.append(Note("incompatible_frequencies", message))
    if asked.observational is None:
        notes.append(
            Note("experiment_only", "pn and ps are for the experiment's own arms, not for people who choose.")
        )
    if asked.experimental is None and not asked.exogenous:
        notes.append(
            Note("observation_only", "With no experiment, and exogenous not declared, the data say little.")
        )
    bounds = {key: (float(low[0]), float(high[0])) for key, (low, high) in observed.items()}
    tail = (1 - asked.level) / 2
    intervals = {}
    for key, (low, high) in drawn.items():
        lowest = float(np.quantile(low[compatible], tail))
        highest = float(np.quantile(high[compatible], 1 - tail))
        intervals[key] = (min(lowest, bounds[key][0]), max(highest, bounds[key][1]))
    return Attribution(bounds, intervals, asked.level, tuple(notes))


def _bounds(
    asked: AttributionOptions, rng: np.random.Generator | None
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Return each probability's lower and upper bounds, and whether the frequencies fit one population.

    Each array is [1], for the frequencies as observed, or with `rng` [_DRAWS], for posterior draws of them.
    """

    def share(events: int, of: int) -> np.ndarray:
        return rng.beta(events + 0.5, of - events + 0.5, _DRAWS) if rng else np.array([events / of])

    def risks(study: Counts) -> tuple[np.ndarray, np.ndarray]:
        return share(*study.treated), share(*study.control)

    study = asked.observational or asked.experimental
    assert study is not None
    treated = share(study.treated[1], study.treated[1] + study.control[1])
    treated_risk, control_risk = risks(study)
    # The four cells of the study's table, as shares of everyone.
    treated_cases = treated * treated_risk
    treated_non_cases = treated * (1 - treated_risk)
    control_cases = (1 - treated) * control_risk
    control_non_cases = (1 - treated) * (1 - control_risk)
    risk = treated_cases + control_cases
    # The risk if everyone were treated, and if nobody were.
    if asked.observational and asked.experimental:
        risk_if_treated, risk_if_untreated = risks(asked.experimental)
    elif asked.experimental or asked.exogenous:
        risk_if_treated = treated_risk
        risk_if_untreated = control_risk
    else:
        zero = np.zeros_like(risk)
        one = np.ones_like(risk)
        bounds = {"pn": (zero, one), "ps": (zero, one), "pns": (zero, treated_cases + control_non_cases)}
        return bounds, np.ones_like(risk, dtype=bool)

    inequalities = [  # in each, the first cannot exceed the second
        (treated_cases, risk_if_treated),
        (risk_if_treated, 1 - treated_non_cases),
        (control_cases, risk_if_untreated),
        (risk_if_untreated, 1 - control_non_cases),
    ]
    if asked.monotonic:
        inequalities += [(risk_if_untreated, risk), (risk, risk_if_treated)]
    compatible = np.all([low <= high + 10.0**-_DECIMALS for low, high in inequalities], axis=0)

    # The shares of everyone who are treated cases that needed the treatment, and untreated non-cases for whom it
    # would suffice.
    necessary_low = (risk - risk_if_untreated).clip(0, treated_cases)
    sufficient_low = (risk_if_treated - risk).clip(0, control_non_cases)
    if asked.monotonic:
        necessary_high = necessary_low
        sufficient_high = sufficient_low
    else:
        necessary_high = (1 - risk_if_untreated - control_non_cases).clip(0, treated_cases)
        sufficient_high = (risk_if_treated - treated_cases).clip(0, control_non_cases)
    bounds = {
        "pn": _conditional(necessary_low, necessary_high, treated_cases),
        "ps": _conditional(sufficient_low, sufficient_high, control_non_cases),
        "pns": (necessary_low + sufficient_low, necessary_high + sufficient_high),
    }
    return bounds, compatible


def _conditional(low: np.ndarray, high: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn bounds on a share of everyone into bounds on a share of a group. For an empty group they are 0 and 1."""
    low = np.divide(low, group, out=np.zeros_like(group), where=group > 0)
    high = np.divide(high, group, out=np.ones_like(group), where=group > 0)
    return low.round(_DECIMALS), high.round(_DECIMALS)
