"""Time cm.mediate beside its peers, and print a Markdown table."""

import argparse
import os
import platform
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import CASES, Case
from benchmarks.measure import BenchmarkError, Measurement, measure_ours
from benchmarks.timing import markdown


@dataclass(frozen=True)
class Comparison:
    name: str
    case: Case
    ours: Measurement
    peer: Measurement | None

    @property
    def speedup(self) -> float | None:
        return self.peer.seconds / self.ours.seconds if self.peer else None


def compare(name: str, draws: int) -> Comparison:
    case = CASES[name]
    print(f"Timing {name} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.csv"
        case.write_table(table)
        peer = case.peer.measure(table, draws) if case.peer else None
        return Comparison(name, case, measure_ours(table, draws, case.options), peer)


def targets(comparison: Comparison) -> str:
    case = comparison.case
    speedup = comparison.speedup
    met = {}
    if case.target_speedup and speedup:
        met[f"{case.target_speedup:g}x"] = speedup >= case.target_speedup
    if case.target_gigabytes:
        met[f"under {case.target_gigabytes:g} GB"] = comparison.ours.gigabytes < case.target_gigabytes
    return "; ".join(f"{target}: {'met' if ok else 'MISSED'}" for target, ok in met.items())


def cells(comparison: Comparison) -> dict[str, str]:
    case = comparison.case
    ours = comparison.ours
    peer = comparison.peer
    return {
        "Case": comparison.name,
        "Peer": case.peer.name if case.peer else "",
        "Our time": f"{ours.seconds:.3f} s",
        "Peer's time": f"{peer.seconds:.3f} s" if peer else "",
        "Ratio": f"{comparison.speedup:.1f}x" if peer else "",
        "Target": targets(comparison),
        "Our memory": f"{ours.gigabytes:.2f} GB",
        "Peer's memory": f"{peer.gigabytes:.2f} GB" if peer else "",
        "Our indirect effect": f"{ours.indirect:.4f}",
        "Peer's indirect effect": f"{peer.indirect:.4f}" if peer else "",
    }


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{model[1] if model else platform.machine()}, {cores} cores, {platform.system()}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--draws", type=int, default=1000, help="on both sides (default: %(default)s)")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in CASES:
            parser.error(f"there is no case {name!r}; choose from {', '.join(CASES)}")
    try:
        comparisons = [compare(name, arguments.draws) for name in arguments.names or CASES]
    except BenchmarkError as error:
        parser.exit(2, f"{error}\n")

    print(markdown([cells(comparison) for comparison in comparisons]))
    print(
        f"\n{arguments.draws:,} draws. Times include the model fits, and exclude imports and file reading. "
        "Ours is the median of 5 calls after a discarded one; a peer runs once. "
        "Memory is the peak resident size of the whole process.\n"
    )
    print(f"- {hardware()}")
    sides = [side for comparison in comparisons for side in (comparison.ours, comparison.peer) if side]
    for versions in dict.fromkeys(side.versions for side in sides):
        print(f"- {versions}")


if __name__ == "__main__":
    main()
