"""All that a question needs: the model, its posterior, and the rows to average over."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from hashlib import sha256
from importlib.metadata import version
from platform import python_version

import numpy as np
import torch

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.node import Conditional, Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table
from chirho_mediation.version import __version__

MEANS = "means"  # the site of Y(0, M(0)), Y(0, M(1)), Y(1, M(0)) and Y(1, M(1))


@cache
def _installed() -> dict[str, str]:
    libraries = ("torch", "pyro-ppl", "chirho", "pytorch-lightning", "numpy", "scipy", "pandas")
    return {
        "chirho-mediation": __version__,
        "python": python_version(),
        **{name: version(name) for name in libraries},
    }


@dataclass(frozen=True, eq=False)
class Fit:
    options: Options
    roles: Roles
    table: Table  # the rows used
    rows_read: int
    gaps: Mapping[str, int]  # by column, among the rows read
    model: StructuralModel
    posterior: Posterior
    notes: tuple[Note, ...]
    sampling: Sampling = field(default_factory=Sampling)
    imputed: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column, [imputations, gaps]
    # By node, and standardised: [mean and sd, clusters, effects].
    cluster_effects: Mapping[str, np.ndarray] = field(default_factory=dict)
    source: Table | None = None  # the rows read, if some were not used
    # The columns that differ between the user's own imputations, and plausible values of the latent variables,
    # [imputations, rows]. The table is the first.
    stacked: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Under a sparse prior: each draw's mediators, [draws, slots]; their terms in the equation of their sum,
    # [draws, slots, width]; and each mediator's chance of being moved by the treatment.
    pool: Mapping[str, np.ndarray] = field(default_factory=dict)
    filled_columns: tuple[
        str, ...
    ] = ()  # those of `imputed` that were filled before the fit, and not after it
    versions: Mapping[str, str] = field(default_factory=lambda: dict(_installed()))

    @property
    def device(self) -> torch.device:
        return next(iter(self.posterior.draws.values())).device

    @property
    def row_counts(self) -> dict[str, int]:
        clusters = {"clusters": self.sampling.cluster_count} if self.roles.cluster else {}
        strata = {} if self.sampling.strata is None else {"strata": len(np.unique(self.sampling.strata))}
        imputations = {"imputations": self.imputations} if self.pooled_imputations > 1 else {}
        return {"read": self.rows_read, "used": len(self.table), **clusters, **strata, **imputations}

    @property
    def has_equations(self) -> bool:
        return bool(self.model.nodes)

    @property
    def has_means(self) -> bool:
        """Whether its effects come from draws of the worlds' means, by an influence function."""
        return MEANS in self.posterior.draws

    def need_equations(self, what: str) -> None:
        if not self.has_equations:
            raise OptionError(f"{what} needs equations, so it cannot go with estimator='multiply_robust'")

    def need_every_equation(self, what: str) -> None:
        """For what needs an equation for each mediator."""
        self.need_equations(what)
        if self.roles.pooled:
            raise OptionError(f"{what} cannot go with a sparse prior; analyse the mediators that it picks")

    @property
    def imputations(self) -> int:
        return len(next(iter({**self.imputed, **self.stacked}.values()), [None]))

    @property
    def pooled_imputations(self) -> int:
        """How many imputations the draws pool. It is 1 where the likelihood integrates all gaps out."""
        return self.imputations if self.options.imputation or self.filled_columns else 1

    @property
    def given(self) -> tuple[str, ...]:
        """The covariates, and the other columns that stay as they are in every world."""
        return tuple(dict.fromkeys((*self.roles.covariates, *self.model.given)))

    @property
    def rows(self) -> Table:
        """The table as it was read, without the columns that the model computes."""
        table = self.source or self.table
        kept = table.columns.keys() - self.roles.latent.keys() if self.source else self.gaps
        return replace(
            table, columns={name: column for name, column in table.columns.items() if name in kept}
        )

    @property
    def tables(self) -> list[Table]:
        return [self.table_of(number) for number in range(self.pooled_imputations)]

    def table_of(self, imputation: int) -> Table:
        """The table as it was fitted in one of the pooled imputations."""
        if self.pooled_imputations == 1:
            return self.table
        columns = dict(self.table.columns)
        for name in columns.keys() & {
            *self.stacked,
            *self.filled_columns,
        }:  # not the mediators of a sparse fit
            values = self.stacked[name][imputation] if name in self.stacked else self.table[name].values
            if name in self.filled_columns:
                values = values.copy()
                values[self.table[name].gaps] = self.imputed[name][imputation]
            columns[name] = replace(self.table[name], values=values)
        return replace(self.table, columns=columns)

    def is_known(self, names: Sequence[str]) -> np.ndarray:
        """Mark the rows in which these columns are the same in every imputation."""
        known = self.table.observed(list(names))
        for values in (self.stacked[name] for name in names if name in self.stacked):
            known &= (values == values[0]).all(0)
        return known

    def digest(self) -> str:
        """A hash of the rows and the draws, which tells one fit from another."""
        draws = (x.cpu().numpy().tobytes() for _, x in sorted(self.posterior.draws.items()))
        return sha256(self.table.digest().encode() + b"".join(draws)).hexdigest()

    def filled(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return a column's values in some rows, with its gaps filled, [imputations, rows]."""
        column = self.table[name]
        values = (
            self.stacked[name][:, rows]
            if name in self.stacked
            else np.tile(column.values[rows], (self.imputations, 1))
        )
        if name in self.imputed:
            holes = column.gaps[rows]
            values[:, holes] = self.imputed[name][:, (np.cumsum(column.gaps) - 1)[rows[holes]]]
        return values

    def values(self, names: Iterable[str], rows: np.ndarray) -> dict[str, torch.Tensor]:
        """Return columns as tensors, [rows], with their gaps filled by the first imputation."""
        arrays = {
            n: self.filled(n, rows)[0] if n in self.imputed else self.table[n].values[rows] for n in names
        }
        return {name: torch.as_tensor(x, device=self.device) for name, x in arrays.items()}

    def clusters_of(self, latent: str, rows: np.ndarray) -> np.ndarray:
        """Return the rows' clusters in the grouping of a node of cluster effects."""
        return self.sampling.groupings[self.model.cluster_effects[latent].equation.grouping][rows]

    def free_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Leave out the rows whose arm makes a variable a constant."""
        for treatment, arm, _ in self.model.equations[name].point_masses:
            rows = rows[self.filled(treatment, rows)[0] != arm]
        return rows

    def with_draws(self, draws: Parameters) -> "Fit":
        return replace(self, posterior=replace(self.posterior, draws={**self.posterior.draws, **draws}))

    @cached_property
    def draws(self) -> dict[str, torch.Tensor]:
        """The posterior draws that the mediators and the outcome read, each [draws, size]."""
        nodes = [self.model.nodes[name] for name in self.model.generated]
        read = {site for node in nodes for site in (*node.priors, node.equation.site("residuals"))}
        return {site: x for site, x in self.posterior.draws.items() if site in read}

    @cached_property
    def posterior_mean(self) -> dict[str, torch.Tensor]:
        return {site: x.mean(0, keepdim=True) for site, x in self.draws.items()}

    def conditional(
        self,
        name: str,
        parameters: Parameters,
        rows: np.ndarray,
        values: Values = {},
        noise: Values = {},
    ) -> Conditional:
        """Return a variable's distribution in some rows, given their observed parents or those in `values`.

        Any cluster effects come from `noise`, [..., clusters, effects] by node, or are each cluster's likeliest.
        """
        node = self.model.nodes[name]
        given = self.values((n for n in node.equation.columns if n not in values), rows) | dict(values)
        for latent in node.equation.cluster_nodes:
            own = noise.get(latent, torch.as_tensor(self.cluster_effects[latent][0], device=self.device))
            effects = self.model.nodes[latent](parameters, {})
            given[latent] = effects.value(own[..., self.clusters_of(latent, rows), :])
        return node(parameters, given)
