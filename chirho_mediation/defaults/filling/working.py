"""What an equation of the analysis makes of each candidate for one of its columns."""

from collections.abc import Iterator

import numpy as np
import torch

from chirho_mediation.defaults.filling.cluster_effects import WorkingClusterEffects
from chirho_mediation.defaults.filling.codings import Coding
from chirho_mediation.defaults.filling.conditional_logit import NORMAL, OTHER, SHAPE, Features
from chirho_mediation.defaults.filling.equations import AnalysisEquation, Columns, matrix
from chirho_mediation.defaults.filling.hazards import Hazard, cox
from chirho_mediation.defaults.filling.noise import Noise
from chirho_mediation.defaults.filling.setting import Setting

# In a single round, the treatment's slopes would take a part of the mediator's, and of their covariance on its path.
GIBBS_ROUNDS = 4


class WorkingEquation:
    """An equation of the analysis, fitted to the filled rows by least squares, whatever its family.

    Its cluster effects are drawn from their posterior. A time also has Cox's regression.
    """

    def __init__(
        self,
        equation: AnalysisEquation,
        setting: Setting,
        values: Columns,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.equation = equation
        self.setting = setting
        x = matrix(equation.design, values)[0]
        y = self._responses(values, slice(None))
        weighted = x * weights
        products = weighted @ x.T + NORMAL * np.eye(len(x))
        effects = WorkingClusterEffects(setting, equation.varying, values, y.shape)
        for _ in range(GIBBS_ROUNDS if equation.varying else 1):
            self.slopes = np.linalg.solve(products, weighted @ (y - effects.total()).T).T
            residuals = y - self.slopes @ x
            effects.draw(residuals, rng)
        residuals -= effects.total()
        self.intercepts = effects.intercepts()
        self.cluster_slopes = {name: effects.slopes(name) for name in equation.varying}
        self.sd = residuals.std(-1)[:, None, None] + 1e-9
        self.hazards = self._hazards(x, values, weights)
        self.noise = None
        if len(y) == 1 and len(self._coding(equation.responses[0]).knots):
            self.noise = Noise(residuals[0] / self.sd.item(), weights)

    def features(
        self, values: Columns, name: str, rows: np.ndarray, candidates: np.ndarray, arm: np.ndarray | None
    ) -> Iterator[Features]:
        """With an `arm` for each row, the noise may have any shape, and a spread that differs between the arms."""
        given = {column: values[column][0, rows] for column in self.equation.design.columns} | {
            name: candidates
        }
        fitted = self._predicted(given, self.slopes)
        for column, slopes in self.cluster_slopes.items():
            fitted = fitted + slopes[:, None, rows] * given[column]
        y = (self._responses(values, rows) - self.intercepts[:, rows])[:, None]
        residuals = ((y - fitted) / self.sd).astype(np.float32)
        squares = residuals * residuals
        yield Features(squares, NORMAL)
        yield Features(residuals * (y / self.sd).astype(np.float32), OTHER)
        for hazard in self.hazards:
            log_likelihood = hazard.log_likelihood(self._predicted(given, hazard.slopes[None]), rows)
            yield Features(log_likelihood.astype(np.float32), NORMAL)
        if arm is not None:
            yield Features(residuals, OTHER)
            yield Features(squares * arm, OTHER)
            if self.noise:
                # Where the extremes are seldom complete, only the filled rows show the tails.
                bends = self.noise.bends(residuals[0])
                yield Features(self.noise.log_density(residuals[0], bends)[None], NORMAL)
                yield Features(bends, SHAPE)

    def _predicted(self, given: Columns, slopes: np.ndarray) -> np.ndarray:
        """From slopes [responses, terms] to [responses, candidates, rows]."""
        tensors = {column: torch.from_numpy(x) for column, x in given.items()}
        return (
            self.equation.design.predictor(tensors, torch.from_numpy(slopes)[None], "").movedim(-1, 0).numpy()
        )

    def _hazards(self, x: np.ndarray, values: Columns, weights: np.ndarray) -> list[Hazard]:
        """For a time, one for each way in which follow-up ends. Censoring may depend on the terms too."""
        time, *event = self.equation.responses
        if self._coding(time).hazard is None:
            return []
        times = values[time][0]
        entry = self.setting.roles.entry
        entries = values[entry][0] if entry else np.full_like(times, -np.inf)
        ends = values[event[0]][0] if event else np.ones_like(times)
        return [cox(x, times, entries, ends == end, weights) for end in np.unique(ends)]

    def _coding(self, name: str) -> Coding:
        return self.setting.codings.get(name) or self.setting.latent_codings[name]

    def _responses(self, values: Columns, rows: np.ndarray | slice) -> np.ndarray:
        """Return [responses, rows]. A number keeps its far values, which a curve may explain."""
        parts = []
        for name in self.equation.responses:
            coding = self._coding(name)
            y = values[name][:, rows]
            is_number = coding.hazard is None and not len(coding.levels)
            parts.append((y - coding.centre) / coding.sd if is_number else coding.lines(y)[0])
        return np.concatenate(parts)
