"""The structural causal model, as a Pyro module."""

from collections.abc import Collection, Mapping, Sequence

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor

from chirho_mediation.model.expressions import Values
from chirho_mediation.model.mechanism import Mechanism, Signature


def noise_site(column: str) -> str:
    return f"{column}.noise"


def cluster_site(column: str) -> str:
    return f"{column}.cluster"


def seen_key(column: str) -> str:
    """Where later equations find the treatment that this column's equation saw."""
    return f"<treatment of {column}>"


class StructuralModel(PyroModule):
    """The mediators and the outcome, given the treatment and the covariates.

    Its sample sites are the treatment and each modelled column, under their own names; each
    column's noise, `"<column>.noise"`, and any cluster effects', `"<column>.cluster"`;
    and each equation's parameters, `"<column>.theta"`. So
    `pyro.condition` and ChiRho's `do` apply to it as to any Pyro program.
    """

    def __init__(self, treatment: str, mechanisms: Sequence[Mechanism]) -> None:
        super().__init__()
        self.treatment = treatment
        self.mechanisms = PyroModule[torch.nn.ModuleList](mechanisms)

    @property
    def forms(self) -> dict[str, Signature]:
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
        thetas = {site: owner.sample_theta() for site, owner in {m.site: m for m in running}.items()}
        values, seen, moving = dict(given), {}, self.forms.keys()
        actual = values[self.treatment]
        with pyro.plate("rows", actual.shape[-1], dim=-1):
            values[self.treatment] = pyro.deterministic(self.treatment, actual, event_dim=0)
            for mechanism in running:
                form, theta = mechanism.form, thetas[mechanism.site]
                noise = _standard_normal(noise_site(form.column), form.noises, theta)
                cluster = (
                    _standard_normal(cluster_site(form.column), form.cluster_effects, theta)
                    if form.cluster_effects
                    else None
                )
                seen[seen_key(form.column)] = (sees or {}).get(form.column, values[self.treatment])
                parents = values | seen | {self.treatment: seen[seen_key(form.column)]}
                values[form.column] = pyro.sample(
                    form.column, mechanism(theta, parents, noise, moving, self.treatment, cluster)
                )
        return values


def _standard_normal(site: str, size: int, like: Tensor) -> Tensor:
    return pyro.sample(
        site, dist.Normal(like.new_zeros(size), like.new_ones(size), validate_args=False).to_event(1)
    )
