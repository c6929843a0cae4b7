"""The likelihoods of outcomes that are not gaussian, as functions of each row's linear predictor."""

from math import log, pi, sqrt
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit, log_ndtr

# Of the largest relative risk. A smaller sum of risks would be lost in the rounding of a running total.
MIN_RISK_SET = 1e-11


class Expansion(NamedTuple):
    """The log-likelihood at some predictors. The arrays are [rows]."""

    value: float
    gradient: np.ndarray
    curvature: np.ndarray  # minus the second derivatives, or near them: only proposals rest on these


class Likelihood(Protocol):
    noise_sd: float  # of the latent variable behind the outcome, which gives the priors their scale

    def __call__(self, predictor: np.ndarray) -> Expansion: ...


class Probit:
    noise_sd = 1.0

    def __init__(self, y: np.ndarray) -> None:
        self.sign = 2.0 * y - 1

    def __call__(self, predictor: np.ndarray) -> Expansion:
        margin = self.sign * predictor
        log_chance = log_ndtr(margin)
        mills_ratio = np.exp(-0.5 * (margin * margin + log(2 * pi)) - log_chance)
        return Expansion(
            log_chance.sum(), self.sign * mills_ratio, mills_ratio * np.abs(mills_ratio + margin)
        )


class Logit:
    noise_sd = pi / sqrt(3)

    def __init__(self, y: np.ndarray) -> None:
        self.y = y
        self.sign = 2.0 * y - 1

    def __call__(self, predictor: np.ndarray) -> Expansion:
        chance = expit(predictor)
        value = -np.logaddexp(0, -self.sign * predictor).sum()
        return Expansion(value, self.y - chance, chance * (1 - chance))


class Cox:
    """The partial likelihood, within strata, with Efron's allowance for ties. Its arguments are each [rows].

    A row is at risk after its `start`, and up to and including its `time`. The partial likelihood says nothing
    of a stratum's level, along which a chain would drift. So a normal term holds its events' mean predictor near 0.
    """

    noise_sd = pi / sqrt(6)

    def __init__(
        self, start: np.ndarray, time: np.ndarray, is_event: np.ndarray, stratum: np.ndarray
    ) -> None:
        # Ranks put the strata one after another on one axis, where no row is at risk outside its own.
        _, ranks = np.unique([start, time], return_inverse=True)
        opens, closes = ranks.reshape(2, -1) + 2 * len(time) * stratum
        moments, self.moment_of_event, ties = np.unique(
            closes[is_event], return_inverse=True, return_counts=True
        )
        self.events = np.flatnonzero(is_event)
        self.is_event = is_event.astype(float)
        self.moments = len(moments)
        in_stratum = (stratum == np.unique(stratum[is_event])[:, None]) * self.is_event
        self.levels = in_stratum / np.sqrt(in_stratum.sum(1, keepdims=True))  # [strata, rows]
        # Each row is at risk from the first of these moments up to the one before the second.
        self.first = np.searchsorted(moments, np.minimum(opens, closes - is_event), "right")
        self.after = np.searchsorted(moments, closes, "right")
        # Each of the events that are tied has lost a further share of them all from its risk set.
        place = (
            self.moment_of_event.argsort(kind="stable").argsort()
            - (ties.cumsum() - ties)[self.moment_of_event]
        )
        self.share_gone = place / ties[self.moment_of_event]
        self.has_ties = bool(place.any())

    def __call__(self, predictor: np.ndarray) -> Expansion:
        centred = predictor - predictor.max()
        risk = np.exp(centred)
        moment = self.moment_of_event
        size = self.moments + 1
        changes = np.bincount(self.first, risk, size) - np.bincount(self.after, risk, size)
        at_risk = changes.cumsum()[moment]
        if self.has_ties:
            at_risk -= self.share_gone * np.bincount(moment, risk[self.events])[moment]
        if not at_risk.min() > MIN_RISK_SET:
            return Expansion(-np.inf, np.zeros(len(risk)), np.zeros(len(risk)))
        jumps = 1 / at_risk
        cumulative = np.bincount(moment + 1, jumps, size).cumsum()
        hazard = cumulative[self.after] - cumulative[self.first]
        if self.has_ties:
            hazard[self.events] -= np.bincount(moment, self.share_gone * jumps)[moment]
        expected = risk * hazard
        levels = self.levels @ predictor
        value = centred @ self.is_event + np.log(jumps).sum() - 0.5 * levels @ levels
        return Expansion(value, self.is_event - expected - levels @ self.levels, np.abs(expected))
