"""Variational inference: Lightning climbs Pyro's ELBO, from the Laplace approximation."""

import logging
import signal
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import sqrt
from typing import Any
from unittest.mock import patch

import numpy as np
import pyro
import pyro.distributions as dist
import pytorch_lightning as lightning
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.trainer.connectors import callback_connector
from torch import Tensor
from tqdm import tqdm

from chirho_mediation.inference.importance import COSTLY
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.numerics.quasi_random import antithetic
from chirho_mediation.progress import progress_bar

SVI_STEPS = 30
# A far from normal posterior takes them all and gains little, so where they are costly there are fewer.
MIN_SVI_STEPS = 8
SVI_DENSITIES = 4_000_000  # over all particles and steps
LARGE_STACK_ANALYSES = 32  # analyses
LARGE_SIZE = 64  # parameters
NEWTON = 1.0  # in the whitened space, a plain step at this rate is nearly Newton's


class Learner(torch.nn.Module):
    """A guide to a target's posterior. It is a plain module, so nothing enters Pyro's global parameter store."""

    target: Target

    def loss(self, batch: Likelihood) -> Tensor:
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """Called after each step on a minibatch."""


class Guide(Learner):
    """A full-rank normal in the space that the Laplace approximation whitens.

    Its particles are fixed, antithetic, and rescaled to have exactly unit covariance. The ELBO is
    then a deterministic function, exact for a normal posterior, which L-BFGS climbs in a few steps.
    """

    def __init__(self, target: Target, laplace: Normal, rng: np.random.Generator) -> None:
        super().__init__()
        self.target = target
        self.laplace = laplace
        size = laplace.mean.shape[-1]
        is_large = (
            target.likelihood.cost > COSTLY or size > LARGE_SIZE or target.analyses > LARGE_STACK_ANALYSES
        )
        half = rng.standard_normal((size if is_large else max(32, 2 * size), size))
        half = np.linalg.qr(half).Q * sqrt(len(half))
        self.particles = laplace.mean.new_tensor(antithetic(half))
        self.shift = torch.nn.Parameter(torch.zeros_like(laplace.mean))
        self.stretch = torch.nn.Parameter(laplace.mean.new_zeros(*laplace.mean.shape, size))

    def normal(self) -> tuple[Normal, Tensor]:
        """Return the distribution, and its entropy up to a constant."""
        log_diagonal = self.stretch.diagonal(dim1=-2, dim2=-1) * sqrt(0.5)  # evens out the curvature
        scale = self.stretch.tril(-1) + log_diagonal.exp().diag_embed()
        mean = self.laplace(self.shift[..., None, :])[..., 0, :]
        return Normal(mean, self.laplace.scale @ scale), log_diagonal.sum(-1, keepdim=True)

    def forward(self, batch: Likelihood) -> None:
        normal, entropy = self.normal()
        parameters, log_jacobian = self.target.constrain(normal(self.particles))
        # The first site carries the whole log-density.
        log_density = -(entropy + log_jacobian).expand(-1, len(self.particles))[..., None]
        for number, (site, value) in enumerate(parameters.items()):
            pyro.sample(site, dist.Delta(value[..., None, :], 0.0 if number else log_density, event_dim=1))

    def loss(self, batch: Likelihood) -> Tensor:
        elbo = pyro.infer.Trace_ELBO(len(self.particles), max_plate_nesting=1, vectorize_particles=True)
        return elbo.differentiable_loss(self.target.program, self, batch)


class _NotFinite(Exception):
    pass


class _Ending(lightning.Callback):
    """Keeps the exception that ended a fit."""

    exception: BaseException | None = None

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.exception = exception


class _Batches:
    """What Lightning iterates over: for each step, every target's rows, as a likelihood."""

    def __init__(self, targets: Sequence[Target], count: int) -> None:
        self.batches = [
            [t.likelihood.minibatch(n, count) if count > 1 else t.likelihood for t in targets]
            for n in range(count)
        ]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Likelihood]]:
        return iter(self.batches)


class _Training(lightning.LightningModule):
    def __init__(self, guides: Sequence[Learner], steps: int, rate: float | None, bar: tqdm) -> None:
        super().__init__()
        self.guides = tuple(guides)  # not submodules, which Lightning would move back to the CPU
        self.steps = steps
        self.rate = rate
        self.bar = bar

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # it is there already

    def training_step(self, batch: list[Likelihood], *_: Any) -> Tensor:
        self.bar.update()
        loss = torch.stack([guide.loss(rows) for guide, rows in zip(self.guides, batch, strict=True)]).sum()
        if not loss.isfinite():
            raise _NotFinite  # Lightning would finish as if all were well
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        for guide in self.guides:
            guide.after_step(self.global_step)

    def configure_optimizers(self) -> Any:
        parameters = [parameter for guide in self.guides for parameter in guide.parameters()]
        if self.rate == NEWTON:
            return torch.optim.SGD(parameters, NEWTON)
        if self.rate is None:
            return torch.optim.LBFGS(
                parameters,
                max_iter=self.steps,
                tolerance_grad=0.01,
                tolerance_change=1e-5,
                line_search_fn="strong_wolfe",
            )
        adam = torch.optim.Adam(parameters, self.rate, betas=(0.9, 0.99))
        # Its check for a graph capture would start CUDA, even for the CPU's parameters. Torch has had two names for it.
        for check in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
            setattr(adam, check, lambda: None)
        decay = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, self.steps)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def fit_guides(
    targets: Sequence[Target], laplaces: Sequence[Normal], rng: np.random.Generator
) -> list[Normal] | None:
    """Return each target's variational posterior, or None if the ELBO has no finite value."""
    guides = [Guide(target, laplace, rng) for target, laplace in zip(targets, laplaces, strict=True)]
    densities = max(len(guide.particles) * guide.target.likelihood.cost for guide in guides)
    steps = int(np.clip(SVI_DENSITIES // max(densities, 1), MIN_SVI_STEPS, SVI_STEPS))
    # In a large stack, L-BFGS would spend most of its steps on finding their length.
    is_finite = (
        train(guides, 1, rate=NEWTON) if targets[0].analyses > LARGE_STACK_ANALYSES else train(guides, steps)
    )
    if not is_finite:
        return None
    with torch.no_grad():
        return [guide.normal()[0] for guide in guides]


def train(guides: Sequence[Learner], steps: int, minibatches: int = 1, rate: float | None = None) -> bool:
    """Say whether the ELBO stayed finite. Without a learning rate it must be deterministic, for L-BFGS; else Adam."""
    batches = _Batches([guide.target for guide in guides], minibatches)
    # Under SLURM, Lightning would resume from any checkpoint in its root folder: name one that is empty.
    with (
        _leaving_no_trace(),
        tempfile.TemporaryDirectory() as root,
        progress_bar("Fitting", steps if rate else None) as bar,
    ):
        trainer = _Trainer(
            max_steps=steps if rate else 1,
            barebones=True,
            default_root_dir=root,
            plugins=[LightningEnvironment()],
        )
        training = _Training(guides, steps, rate, bar)
        try:
            with torch.enable_grad(), _leaving_signals_alone(trainer):
                trainer.fit(training, train_dataloaders=batches)
        except _NotFinite:
            return False
        finally:
            # They and the trainer form a cycle, which would keep the data alive.
            training.guides = ()
            batches.batches = []
    return True


class _Trainer(lightning.Trainer):
    """Runs the loop and leaves CUDA alone. The guides and their rows are on their device already, and stay there.

    Lightning's CUDA accelerator would switch the process's current GPU, set `CUDA_DEVICE_ORDER`, and raise once the
    caller has set `fp32_precision`. So whatever the device, it is given the accelerator that sets nothing up.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(accelerator="cpu", devices=1, **options)
        # No checkpoint is restored, and this would hand torch's cached GPU memory back before every fit.
        self._checkpoint_connector.resume_end = lambda: None  # type: ignore[method-assign]

    def _run_stage(self) -> None:
        """Skip the check of a validation loop, before which Lightning starts CUDA to save its random state."""
        with torch.autograd.set_detect_anomaly(False):
            self.fit_loop.run()


@contextmanager
def _leaving_signals_alone(trainer: Any) -> Iterator[None]:
    """Let each signal do what it would without Lightning, which has no option for that.

    It would put off SIGTERM, and afterwards install every handler again. On Ctrl-C it ignores SIGINT from then
    on and calls `sys.exit`, which would end a notebook's kernel.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None
    ending = _Ending()
    trainer.callbacks.append(ending)
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        if not isinstance(ending.exception, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise ending.exception from None


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Silence Lightning while it runs.

    A Trainer would also search every installed package for callbacks, which takes a tenth of a small analysis.
    """
    names = ("pytorch_lightning", "lightning_fabric", "pytorch_lightning.utilities.rank_zero")
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with (
            warnings.catch_warnings(action="ignore"),
            patch.object(callback_connector, "_load_external_callbacks", lambda group: [], create=True),
        ):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
