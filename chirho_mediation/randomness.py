"""One independent stream of random numbers for each purpose, so that no step's draws depend on another's."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    POSTERIOR = 0
    WORLDS = 1
    SAMPLING_UNITS = 2
    BOOTSTRAP = 3
    DESIGN_VARIANCE = 4
    IMPUTATION = 5
    INDIVIDUALS = 6
    RESIDUALS = 7
    RHO_PRIOR = 8
    PREDICTIVE = 9
    TEMPLATE = 10
    CROSS_FITTING = 11
    ARM_MEANS = 12
    SANDWICH = 13
    FILLING = 14
    POOLING = 15
    CLUSTERS = 16
    LOADINGS = 17
    NETWORK_FOLDS = 18
    SIDE_BY_SIDE = 19
    SPARSE = 20
    STACKS = 21
    MISSING_SHIFT = 22
    AVERAGING = 23

    def generator(self, seed: int, *more: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value, *more])
