"""The structural causal model, as a Pyro module."""

from collections.abc import Collection, Mapping, Sequence

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor

from chirho_mediation.model.expressions import Values
from chirho_mediation.model.mechanism import Form, Mechanism


def noise_site(column: str) -> str:
    return f"{column}.noise"


class StructuralModel(PyroModule):
    """The mediators and the outcome, given the treatment and the covariates.

    Its sample sites are the treatment and each modelled column, under their own names; each
    column's noise, `"<column>.noise"`; and each equation's parameters, `"<column>.theta"`. So
    `pyro.condition` and ChiRho's `do` apply to it as to any Pyro program.
    """

    def __init__(self, treatment: str, mechanisms: Sequence[Mechanism]) -> None:
        super().__init__()
        self.treatment = treatment
        self.mechanisms = PyroModule[torch.nn.ModuleList](mechanisms)

    @property
    def forms(self) -> dict[str, Form]:
        """Each modelled column's equation, in causal order."""
        return {mechanism.form.column: mechanism.form for mechanism in self.mechanisms}

    def forward(
        self, given: Values, sees: Mapping[str, Tensor] | None = None, only: Collection[str] | None = None
    ) -> dict[str, Tensor]:
        """Generate the modelled columns.

        Parameters
        ----------
        given
            The treatment and the covariates, each [..., rows].
        sees
            For any modelled column, the treatment as that column's equation reads it. A nested
            counterfactual is a world in which the equations read different values.
        only
            The columns to generate, if not all. Their other parents must be given.
        """
        running = [m for m in self.mechanisms if only is None or m.form.column in only]
        # Sampled inside the plate, each would become one parameter for each row.
        thetas = [mechanism.sample_theta() for mechanism in running]
        values, moving = dict(given), self.forms.keys()
        actual = values[self.treatment]
        with pyro.plate("rows", actual.shape[-1], dim=-1):
            values[self.treatment] = pyro.deterministic(self.treatment, actual, event_dim=0)
            for mechanism, theta in zip(running, thetas, strict=True):
                column = mechanism.form.column
                standard = dist.Normal(
                    theta.new_zeros(mechanism.form.family.noises), 1.0, validate_args=False
                )
                noise = pyro.sample(noise_site(column), standard.to_event(1))
                parents = values | {self.treatment: (sees or {}).get(column, values[self.treatment])}
                values[column] = pyro.sample(column, mechanism(theta, parents, noise, moving, self.treatment))
        return values
