"""What `Result.check` returns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from chirho_mediation.checks.predictive import predictive_findings, replicate
from chirho_mediation.checks.residuals import FALSE_ALARMS, Finding, formula_findings, noise_findings
from chirho_mediation.checks.survival import hazard_findings
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.estimators.answer import require
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.text import bullets, grid

MAX_NOISE_ROWS = 50_000  # on which the residuals' distribution is tested


@dataclass(frozen=True, eq=False, repr=False)
class ModelCheck:
    """Residual tests and posterior predictive checks of each equation. Print it for the findings."""

    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        return not any(finding.fails for finding in self.findings)

    @property
    def departures(self) -> tuple[Finding, ...]:
        """The tests that are significant, allowing for their number, but do not fail a check."""
        return tuple(
            finding
            for finding in self.findings
            if finding.p_value * len(self.findings) < FALSE_ALARMS and not finding.fails
        )

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check: the equation, the check, its p-value, whether it `fails`, and what that would mean."""
        return pd.DataFrame(self.findings, columns=Finding._fields)

    def counts(self) -> list[list[str]]:
        """A header, then how many checks of each kind each equation had, how many failed, and their least p-value."""
        # A check's name starts with its kind.
        kinds = [finding.check.partition(" ")[0].replace("_", " ") for finding in self.findings]
        by_kind = self.table.assign(kind=kinds).groupby(["equation", "kind"], sort=False)
        counted = by_kind.agg(
            run=("fails", "size"), failed=("fails", "sum"), least=("p_value", _least_p_value)
        )
        rows = counted.reset_index().astype(str).to_numpy().tolist()
        return [["equation", "check", "run", "failed", "least p-value"], *rows]

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "checks": [finding._asdict() for finding in self.findings]}

    def __repr__(self) -> str:
        failures = dict.fromkeys(finding.message for finding in self.findings if finding.fails)
        departures = dict.fromkeys(
            f"{finding.equation}: {finding.check} ({p_words(finding.p_value)})"
            for finding in sorted(self.departures, key=lambda finding: finding.p_value)
        )
        parts = []
        if failures:
            parts.append(bullets("Findings", list(failures)))
        if departures:
            parts.append(bullets("Significant departures that fail no check", list(departures)))
        if not parts:
            parts.append("No check found a fault. That does not test for unmeasured confounding.")
        parts.append(grid(self.counts(), right=(2, 3, 4)))
        return "\n\n".join(parts)


def _least_p_value(p_values: pd.Series) -> str:
    return p_words(p_values.min()).removeprefix("p ").removeprefix("= ")


def check(fit: Fit) -> ModelCheck:
    require(fit.analysis, "check()")
    fit = fit.with_equations
    return ModelCheck(
        (
            *formula_findings(fit),
            *noise_findings(fit, MAX_NOISE_ROWS),
            *hazard_findings(fit),
            *predictive_findings(fit, replicate(fit)),
        )
    )
