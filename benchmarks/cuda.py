"""Run the CUDA tests, then time the GPU against this machine's CPU: ``python -m benchmarks.cuda``."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch

import chirho_mediation as cm
from benchmarks.cases import CASES, write_logit
from benchmarks.measure import HERE
from benchmarks.screen import ROLES, candidates
from benchmarks.timing import markdown, median_seconds


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this build of torch sees no CUDA device")
    subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "cuda", "tests/test_devices.py"], cwd=HERE.parent, check=True
    )
    with tempfile.TemporaryDirectory() as folder:
        write_logit(Path(folder) / "large.csv", 1_000_000)
        large = pd.read_csv(Path(folder) / "large.csv")
    wide = candidates(20_000)
    works = {
        "1,000,000 rows": lambda device: cm.mediate(large, **CASES["logit-10k"].options, device=device),
        "20,000 mediators": lambda device: cm.batch(
            wide, vary={"mediators": "m*"}, **ROLES, posteriors="all", device=device
        ),
    }
    rows = []
    for name, work in works.items():
        cpu, gpu = (
            median_seconds(lambda work=work, device=device: work(device), 1) for device in ("cpu", "cuda")
        )
        rows.append(
            {
                "Work": name,
                "CPU": f"{cpu:.2f} s",
                "GPU": f"{gpu:.2f} s",
                "Ratio (goal: 20)": f"{cpu / gpu:.1f}",
            }
        )
    print(f"{markdown(rows)}\n\n{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")


if __name__ == "__main__":
    main()
