"""Probabilities of causation: the bounds of Tian and Pearl (2000)."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.spec.other_options import AttributionOptions, Counts

DRAWS = 40_000
MIN_COMPATIBLE = 0.01  # the posterior chance that the frequencies can hold together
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
        found = {
            key: {"bounds": list(self.bounds[key]), "interval": list(self.intervals[key])}
            for key in _MEANINGS
        }
        return {**found, "level": self.level, "notes": [asdict(note) for note in self.notes]}

    def __repr__(self) -> str:
        lines = [f"       bounds          {self.level * 100:g}% interval    probability of"]
        for key, meaning in _MEANINGS.items():
            ranges = (f"{low:.3f} to {high:.3f}" for low, high in (self.bounds[key], self.intervals[key]))
            lines.append("  ".join(["", f"{key:<3}", *ranges, meaning]))
        return "\n".join([*lines, *(f"Note: {note.message}" for note in self.notes)])


def attribute(**options: Any) -> Attribution:
    """Bound the probabilities that a binary treatment was necessary, sufficient, or both, for a binary outcome.

    Parameters
    ----------
    observational, experimental
        Either or both, each `{"treated": [events, n], "control": [events, n]}`, from one population. The
        observational arms must be in the population's proportions.
    monotonic
        The treatment prevents the outcome in nobody. With an experiment, the bounds then close to points.
    exogenous
        Nothing confounds the observational study, so that it can stand for an experiment.
    level, seed
        Of the intervals.
    """
    asked = AttributionOptions.checked(options)
    rng, tail = np.random.default_rng(asked.seed), (1 - asked.level) / 2
    seen, seen_compatible = _bounds(asked, None)
    drawn, compatible = _bounds(asked, rng)
    if compatible.mean() < MIN_COMPATIBLE:
        unrestricted = asked.model_copy(update={"monotonic": False})
        if _bounds(unrestricted, rng)[1].mean() >= MIN_COMPATIBLE:
            raise DataError(
                "the counts contradict monotonic=true: the treatment prevents the outcome in some people"
            )
        raise DataError(
            "the two studies cannot both be true of one population: an arm's risk in the experiment lies outside "
            "what the people who chose that arm leave possible. Check the counts, and that the populations match"
        )
    notes = []
    if not seen_compatible.all():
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
    bounds = {key: (float(low[0]), float(high[0])) for key, (low, high) in seen.items()}
    intervals = {
        key: (
            min(float(np.quantile(low[compatible], tail)), bounds[key][0]),
            max(float(np.quantile(high[compatible], 1 - tail)), bounds[key][1]),
        )
        for key, (low, high) in drawn.items()
    }
    return Attribution(bounds, intervals, asked.level, tuple(notes))


def _bounds(
    asked: AttributionOptions, rng: np.random.Generator | None
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Return the bounds, and whether the frequencies hold together: as observed, or for posterior draws of them."""

    def share(events: int, of: int) -> np.ndarray:
        return rng.beta(events + 0.5, of - events + 0.5, DRAWS) if rng else np.array([events / of])

    def risks(study: Counts) -> tuple[np.ndarray, np.ndarray]:
        return share(*study.treated), share(*study.control)

    study = asked.observational or asked.experimental
    assert study is not None
    exposed, (risk1, risk0) = share(study.treated[1], study.treated[1] + study.control[1]), risks(study)
    case1, well1, case0, well0 = (
        exposed * risk1,
        exposed * (1 - risk1),
        (1 - exposed) * risk0,
        (1 - exposed) * (1 - risk0),
    )
    overall = case1 + case0
    # The risk if everyone were treated, and if nobody were.
    if asked.observational and asked.experimental:
        all_, none = risks(asked.experimental)
    elif asked.experimental or asked.exogenous:
        all_, none = risk1, risk0
    else:
        zero = np.zeros_like(overall)
        return {"pn": (zero, zero + 1), "ps": (zero, zero + 1), "pns": (zero, case1 + well0)}, zero == 0

    limits = [(case1, all_), (all_, 1 - well1), (case0, none), (none, 1 - well0)]
    limits += [(none, overall), (overall, all_)] if asked.monotonic else []
    compatible = np.all([low <= high + 1e-12 for low, high in limits], axis=0)
    # How many are treated cases who needed the treatment, and untreated non-cases for whom it would suffice.
    needed = [(overall - none).clip(0, case1), (1 - none - well0).clip(0, case1)]
    suffices = [(all_ - overall).clip(0, well0), (all_ - case1).clip(0, well0)]
    if asked.monotonic:
        needed[1], suffices[1] = needed[0], suffices[0]

    def within(parts: list[np.ndarray], whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = (
            np.divide(part, whole, out=np.full_like(whole, end), where=whole > 0)
            for end, part in enumerate(parts)
        )
        return low.round(12), high.round(12)

    both = (needed[0] + suffices[0], needed[1] + suffices[1])
    return {"pn": within(needed, case1), "ps": within(suffices, well0), "pns": both}, compatible
