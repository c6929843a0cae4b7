"""What `Result.check` returns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from chirho_mediation.checks.predictive import predictive_findings, replicate
from chirho_mediation.checks.residuals import Finding, formula_findings, noise_findings
from chirho_mediation.checks.survival import hazard_findings
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.text import bullets, grid


@dataclass(frozen=True, eq=False, repr=False)
class ModelCheck:
    """Residual tests and posterior predictive checks of each equation. Print it for the findings."""

    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        return not any(finding.fails for finding in self.findings)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check: the equation, the check, its p-value, whether it `fails`, and what that would mean."""
        return pd.DataFrame(self.findings, columns=Finding._fields)

    def counts(self) -> list[list[str]]:
        """A header, then how many checks of each kind each equation had, and how many failed."""
        kinds = self.table.assign(
            kind=self.table["check"].str.partition(" ")[0].str.replace("_", " ") if self.findings else ""
        )
        counted = kinds.groupby(["equation", "kind"], sort=False)["fails"].agg(["size", "sum"]).reset_index()
        return [["equation", "check", "run", "failed"], *counted.astype(str).to_numpy().tolist()]

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "checks": [finding._asdict() for finding in self.findings]}

    def __repr__(self) -> str:
        failed = bullets(
            "Findings", list(dict.fromkeys(each.message for each in self.findings if each.fails))
        )
        quiet = "No check found a fault. That does not test for unmeasured confounding."
        return f"{failed or quiet}\n\n{grid(self.counts(), right=(2, 3))}"


def check(fit: Fit) -> ModelCheck:
    fit.need_every_equation("check")
    return ModelCheck(
        (
            *formula_findings(fit),
            *noise_findings(fit, 50_000),
            *hazard_findings(fit),
            *predictive_findings(fit, replicate(fit)),
        )
    )
