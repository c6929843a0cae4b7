"""All that a question needs: the model, its posterior, and the rows to average over."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from hashlib import sha256
from importlib.metadata import version
from platform import python_version

import numpy as np
import torch

from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.node import Conditional, Parameters
from chirho_mediation.model.optional import Weighed
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values
from chirho_mediation.notes import Note
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.stated import Settings, Stated
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table
from chirho_mediation.version import __version__

MEANS = "means"  # the site of an estimator that draws the worlds' means themselves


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
    analysis: Analysis
    roles: Roles
    table: Table  # the rows used, with the columns that the model computes
    sampling: Sampling
    model: StructuralModel
    posterior: Posterior
    findings: tuple[Note, ...] = ()  # of the fit and its checks, whatever the question
    imputed: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column, [imputations, gaps]
    # By node, and standardised: [mean and sd, clusters, effects].
    cluster_effects: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The columns that differ between the user's own imputations, and plausible values of the latent variables,
    # [imputations, rows]. The table is the first.
    stacked: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Under a sparse prior: each draw's mediators and the sums that they are in, [draws, slots]; their terms there,
    # [draws, slots, width]; and each mediator's chance of being moved by the treatment.
    pool: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Those of `imputed` that were filled before the fit, and not after it.
    filled_columns: tuple[str, ...] = ()
    reduced_form: "Fit | None" = None  # of an instrument's effects on the treatment and the outcome
    versions: Mapping[str, str] = field(default_factory=lambda: dict(_installed()))

    @classmethod
    def of(
        cls, analysis: Analysis, study: Study, posterior: Posterior, model: StructuralModel | None = None
    ) -> "Fit":
        """`study` has the tables that were fitted. The fit gets the first, and `with_tables` adds the others."""
        if model is None:
            model = StructuralModel(study.roles.treatment, [])
        return cls(analysis, study.roles, study.table, study.sampling, model, posterior)

    @property
    def settings(self) -> Settings:
        return self.analysis.settings

    @property
    def stated(self) -> Stated:
        return self.analysis.stated

    @property
    def study(self) -> Study:
        """As it was before any gap was filled."""
        return self.analysis.study

    @property
    def notes(self) -> tuple[Note, ...]:
        return (*self.study.notes, *self.analysis.notes, *self.findings)

    @property
    def with_equations(self) -> "Fit":
        """The fit that its equations belong to: itself, or an instrument's reduced form."""
        return self.reduced_form or self

    @property
    def first_imputation(self) -> Analysis:
        """Its analysis, on the first of the tables that were fitted."""
        names = [name for name in (*self.filled_columns, *self.stacked) if name in self.table.columns]
        guessed = {name: ~self.is_known([name]) for name in names}
        return self.analysis.with_study(
            table=self.table_of(0), sampling=self.sampling, others=(), filled=guessed
        )

    @property
    def fitted_study(self) -> Study:
        """Its study, with the tables as they were fitted."""
        first, *others = self.tables
        filled = {name: self.table[name].gaps for name in self.filled_columns if name in self.table.columns}
        return replace(
            self.study,
            roles=self.roles,
            table=first,
            others=tuple(others),
            sampling=self.sampling,
            filled=filled,
        )

    def with_findings(self, notes: Iterable[Note]) -> "Fit":
        return replace(self, findings=(*self.findings, *notes))

    @property
    def device(self) -> torch.device:
        return next(iter(self.posterior.draws.values())).device

    @property
    def row_counts(self) -> dict[str, int]:
        clusters = {"clusters": self.sampling.cluster_count} if self.roles.cluster else {}
        strata = {} if self.sampling.strata is None else {"strata": len(np.unique(self.sampling.strata))}
        imputations = {"imputations": self.imputations} if self.pooled_imputations > 1 else {}
        return {"read": self.study.rows_read, "used": len(self.table), **clusters, **strata, **imputations}

    @property
    def has_equations(self) -> bool:
        return bool(self.model.nodes)

    @property
    def weighed_terms(self) -> list[Weighed]:
        """The optional terms, each with the probability that it is in."""
        return [
            Weighed(name, term, probability)
            for name, probabilities in self.posterior.inclusion.items()
            for term, probability in zip(
                self.model.regressions[name].equation.optional, probabilities.tolist(), strict=True
            )
        ]

    @property
    def is_cross_fitted(self) -> bool:
        """Whether its effects come from an influence function."""
        return self.settings.estimator in ("multiply_robust", "network")

    @property
    def imputations(self) -> int:
        return len(next(iter({**self.imputed, **self.stacked}.values()), [None]))

    @property
    def pooled_imputations(self) -> int:
        """How many imputations the draws pool. It is 1 where the likelihood integrates all gaps out."""
        return self.imputations if self.study.imputation or self.filled_columns else 1

    @property
    def given(self) -> tuple[str, ...]:
        """The covariates, and the other columns that stay as they are in every world."""
        return tuple(dict.fromkeys((*self.roles.covariates, *self.model.given)))

    @property
    def tables(self) -> list[Table]:
        return [self.table_of(number) for number in range(self.pooled_imputations)]

    def table_of(self, imputation: int) -> Table:
        """The table as it was fitted in one of the pooled imputations."""
        if self.pooled_imputations == 1:
            return self.table
        columns = dict(self.table.columns)
        differing = {*self.stacked, *self.filled_columns}
        for name in differing & columns.keys():  # the mediators of a sparse fit are not in its table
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
            likeliest = torch.as_tensor(self.cluster_effects[latent][0], device=self.device)
            by_cluster = noise.get(latent, likeliest)
            effects = self.model.nodes[latent](parameters, {})
            given[latent] = effects.value(by_cluster[..., self.clusters_of(latent, rows), :])
        return node(parameters, given)
