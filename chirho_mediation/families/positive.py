"""What the families of positive numbers share."""

import numpy as np
from torch import Tensor

from chirho_mediation.families.base import Family


class Positive(Family):
    links = ("log",)
    accepts = "numbers above 0"

    def supports(self, y: np.ndarray) -> np.ndarray:
        return y > 0

    def linearised(self, y: Tensor) -> Tensor:
        return y.abs().log()  # a censored time is negative
