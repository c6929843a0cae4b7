"""Our side of a benchmark: ``python -m benchmarks.ours TABLE OPTIONS_AS_JSON``."""

import json
import platform
import sys
from importlib.metadata import version

import pandas as pd
import torch

import chirho_mediation as cm
from benchmarks.timing import median_seconds

PACKAGES = ("chirho-mediation", "chirho", "pyro-ppl", "pytorch-lightning", "torch")


def main(path: str, options_as_json: str) -> None:
    table = pd.read_csv(path)
    options = json.loads(options_as_json)
    result = cm.mediate(table, **options)
    seconds = median_seconds(lambda: cm.mediate(table, **options))

    packages = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    device = result.to_dict()["inference"]["device"]
    measured = {
        "seconds": seconds,
        "indirect": float(result.effects.loc["tnie", "mean"]),
        "versions": (
            f"Python {platform.python_version()}, {packages} "
            f"(device: {device}, torch threads: {torch.get_num_threads()})"
        ),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
