"""The number that is reported of the outcome: its mean, or the probability of a level."""

from dataclasses import dataclass

from torch import Tensor

from chirho_mediation.model.mechanism import Conditional, Form
from chirho_mediation.spec.contrast import choose_levels
from chirho_mediation.spec.options import Question
from chirho_mediation.tables.column import Column


@dataclass(frozen=True)
class Readout:
    description: str  # completes "effects on ..."
    tag: str = ""  # sets its effects' keys apart, when there are several readouts
    level: int | None = None

    def __call__(self, outcome: Conditional) -> Tensor:
        if self.level is None:
            return outcome.mean
        return outcome.form.family.probability(outcome.eta, outcome.extra, self.level)


def choose_readouts(form: Form, outcome: Column, question: Question) -> list[Readout]:
    levels = choose_levels(outcome, form.family.has_levels, question)
    if levels is None:
        return [Readout(f"the mean of {outcome.name}, in its own units")]
    labels = [outcome.label(form.support[level]) for level in levels]
    return [
        Readout(
            f"the probability that {outcome.name} = {label}",
            f"{outcome.name}={label}" if len(levels) > 1 else "",
            level,
        )
        for level, label in zip(levels, labels, strict=True)
    ]
