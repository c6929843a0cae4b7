"""Run each side in a process of its own, so that its peak memory is its own.

A side times itself, leaving out imports and file reading, and prints a last line of JSON with the keys
``seconds``, ``indirect`` and ``versions``.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

HERE = Path(__file__).resolve().parent


class BenchmarkError(Exception):
    """A side is not installed, or failed."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    indirect: float
    versions: str
    gigabytes: float


class Peer(Protocol):
    """Another package's statement of an analysis."""

    @property
    def name(self) -> str: ...

    def measure(self, table: Path, draws: int) -> Measurement: ...


@dataclass(frozen=True)
class RMediation:
    """R's ``mediation::mediate``, run once. Families have R's names."""

    treatment: str
    mediator_formula: str
    outcome_formula: str
    mediator_family: str = "gaussian"
    outcome_family: str = "gaussian"
    name: str = "R mediation"

    def measure(self, table: Path, draws: int) -> Measurement:
        mediator = (self.mediator_formula, self.mediator_family)
        outcome = (self.outcome_formula, self.outcome_family)
        return measure(r_command("time", str(table), str(draws), self.treatment, *mediator, *outcome))


@dataclass(frozen=True)
class Ourselves:
    """Another analysis of ours, as the yardstick."""

    name: str
    options: Mapping[str, Any]

    def measure(self, table: Path, draws: int) -> Measurement:
        return measure_ours(table, draws, self.options)


@dataclass(frozen=True)
class OnJobs:
    """lavaan, statsmodels or pyprocessmacro, each with JOBS II written its own way."""

    name: str

    def measure(self, table: Path, draws: int) -> Measurement:
        if self.name == "lavaan":
            return measure(r_command("lavaan", str(table), str(draws)))
        return measure([sys.executable, "-m", "benchmarks.python_peers", self.name, str(table), str(draws)])


@dataclass(frozen=True)
class Extrapolated:
    """A peer that would need too much memory, run on a hundredth and a tenth of the rows, and extended in a line."""

    peer: Peer
    name: str = "R mediation, extrapolated"

    def measure(self, table: Path, draws: int) -> Measurement:
        lines = table.read_text().splitlines()
        tenth = table.with_name("tenth.csv")
        tenth.write_text("\n".join(lines[: len(lines) // 10 + 1]))
        small = self.peer.measure(tenth, draws)
        hundredth = table.with_name("hundredth.csv")
        hundredth.write_text("\n".join(lines[: len(lines) // 100 + 1]))
        tiny = self.peer.measure(hundredth, draws)
        return replace(
            small, **{n: 11 * getattr(small, n) - 10 * getattr(tiny, n) for n in ("seconds", "gigabytes")}
        )


def measure_ours(table: Path, draws: int, options: Mapping[str, Any]) -> Measurement:
    """Measure `cm.mediate`."""
    return measure(
        [sys.executable, "-m", "benchmarks.ours", str(table), json.dumps({**options, "draws": draws})]
    )


def export_from_r(name: str, path: Path) -> None:
    """Write one of the data sets of R's mediation package as CSV."""
    run(r_command("export", name, str(path)))


def r_command(*arguments: str, script: str = "mediation.R") -> list[str]:
    wanted = os.environ.get("RSCRIPT") or "Rscript"
    rscript = shutil.which(wanted)
    if rscript is None:
        raise BenchmarkError(
            f"cannot find {wanted!r}. Install R and its mediation package with\n"
            "    micromamba create -p DIR -c conda-forge r-mediation r-lme4 r-lavaan r-survival\n"
            "then put DIR/bin on PATH, or set RSCRIPT=DIR/bin/Rscript."
        )
    return [os.path.abspath(rscript), "--vanilla", str(HERE / script), *arguments]


def measure(command: list[str]) -> Measurement:
    output, gigabytes = run(command)
    return Measurement(**json.loads(output.splitlines()[-1]), gigabytes=gigabytes)


def run(command: list[str]) -> tuple[str, float]:
    """Return a command's standard output and its peak resident memory in GB."""
    with subprocess.Popen(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        # wait4 reports on this child alone; getrusage would give the largest of all children so far.
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise BenchmarkError(f"`{' '.join(command[:3])}` exited with status {process.returncode}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return output, usage.ru_maxrss * bytes_per_unit / 1e9
