"""Training a module that is too large or too symmetric for a checked posterior, by minibatch SVI.

The rows are split in halves several times, and a copy is trained on each half. Each copy is judged and corrected on the
half that it has not seen.
"""

from math import ceil

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from chirho_mediation.errors import FitError
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.target import Target
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.inference.svi import Learner, train
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.randomness import Stream
from chirho_mediation.study.sampling import Sampling, deal_folds
from chirho_mediation.study.stated import Settings

FOLDS = 2
SPLITS = 3
COPIES = SPLITS * FOLDS
MINIBATCH_ROWS_RANGE = (256, 2048)
TRAINING_STEPS_RANGE = (300, 2000)
EPOCHS = 10
NETWORK_LEARNING_RATE = 0.03  # for layers of 32 units; wider ones get less
FIRST_LOG_SD = -6.0
VALIDATION_ROWS = 4000
STEPS_BETWEEN_VALIDATIONS = 20
# A network with more parameters than this keeps fewer draws.
LARGE_NETWORK_PARAMETERS = 20_000
LARGE_NETWORK_DRAWS = 200


class MeanField(Learner):
    """Independent normals, with one fresh particle a step. It remembers the state that predicted best."""

    def __init__(self, target: Target, validation: Likelihood, rng: np.random.Generator) -> None:
        super().__init__()
        self.target = target
        self.validation = validation
        self.rng = rng
        start = np.concatenate([prior.first for prior in target.priors.values()])
        self.mean = torch.nn.Parameter(torch.as_tensor(start, device=target.data.device))
        self.log_sd = torch.nn.Parameter(torch.full_like(self.mean, FIRST_LOG_SD))
        self._keep(-np.inf)

    def _keep(self, score: float) -> None:
        self.best_score = score
        self.best_mean = self.mean.detach().clone()
        self.best_log_sd = self.log_sd.detach().clone()

    def forward(self, batch: Likelihood) -> None:
        point = self.mean + self.log_sd.exp() * self.mean.new_tensor(self.rng.standard_normal(len(self.mean)))
        parameters, log_jacobian = self.target.constrain(point.view(1, 1, -1))
        log_density = -(self.log_sd.sum() + log_jacobian).reshape(1, 1, 1)
        for number, (site, value) in enumerate(parameters.items()):
            pyro.sample(site, dist.Delta(value[..., None, :], 0.0 if number else log_density, event_dim=1))

    def loss(self, batch: Likelihood) -> Tensor:
        return pyro.infer.Trace_ELBO(max_plate_nesting=3).differentiable_loss(
            self.target.program, self, batch
        )

    def after_step(self, step: int) -> None:
        if step % STEPS_BETWEEN_VALIDATIONS == 0:
            with torch.no_grad():
                score = self.validation(self.target.parameters_at(self.mean.view(1, 1, -1))).item()
            if score > self.best_score:
                self._keep(score)

    def draws(self, count: int) -> dict[str, Tensor]:
        """Draw from the best state, in mirrored pairs. Each site's draws are [count, size]."""
        mean = self.best_mean
        noise = mean.new_tensor(self.rng.standard_normal((ceil(count / 2), 1, len(mean))))
        deviations = noise * self.best_log_sd.exp()
        mirrored = torch.cat([deviations, -deviations], 1).flatten(0, 1)[:count]
        return self.target.parameters_at(mean + mirrored)


def splits_of(treatment: np.ndarray, sampling: Sampling, seed: int) -> list[np.ndarray]:
    """Return each row's fold, in each split."""
    rng = Stream.NETWORK_FOLDS.generator(seed)
    return [deal_folds(treatment, sampling, FOLDS, rng) for _ in range(SPLITS)]


def train_network(model: StructuralModel, data: Dataset, settings: Settings) -> Posterior:
    """The draws take the copies in turn. Copy `split * FOLDS + fold` has not seen that fold of that split."""
    rng = Stream.POSTERIOR.generator(settings.seed)
    parts = []
    for fold in splits_of(data.values[model.treatment], data.sampling, settings.seed):
        guides = _train_halves(model, data, fold, settings.seed, rng)
        size = len(guides[0].mean)
        count = (
            min(settings.draws, LARGE_NETWORK_DRAWS) if size > LARGE_NETWORK_PARAMETERS else settings.draws
        )
        parts += [guide.draws(ceil(count / COPIES)) for guide in guides]
    draws = {site: torch.stack([part[site] for part in parts], 1).flatten(0, 1)[:count] for site in parts[0]}
    diagnostics = Diagnostics(guides[0].target.columns, "approximate", settings.draws)
    return Posterior(draws, (diagnostics,), str(data.device))


def _train_halves(
    model: StructuralModel, data: Dataset, fold: np.ndarray, seed: int, rng: np.random.Generator
) -> list[MeanField]:
    targets = []
    for rows in (fold != number for number in range(FOLDS)):
        part = Dataset(
            {name: x[rows] for name, x in data.values.items()},
            Sampling(data.sampling.weights_of(np.flatnonzero(rows))),
            data.device,
        )
        (target,) = factorise(model, part, seed)
        targets.append(target)
    rows = data.rows // FOLDS
    size = sum(prior.size for prior in targets[0].priors.values())
    minibatches = ceil(rows / np.clip(rows / 64, *MINIBATCH_ROWS_RANGE))
    guides = [
        MeanField(target, other.likelihood.minibatch(0, ceil(rows / VALIDATION_ROWS)), for_guide)
        for target, other, for_guide in zip(targets, targets[::-1], rng.spawn(FOLDS), strict=True)
    ]
    wanted_steps = np.clip(EPOCHS * minibatches, *TRAINING_STEPS_RANGE)
    steps = STEPS_BETWEEN_VALIDATIONS * ceil(wanted_steps / STEPS_BETWEEN_VALIDATIONS)
    rate = NETWORK_LEARNING_RATE * min((1000 / size) ** 0.5, 1)
    if not train(guides, steps, minibatches, rate):
        raise FitError("the network's likelihood is not finite; standardise its inputs, with fixed numbers")
    return guides
