"""The dense work that a GPU is for: ``python -m benchmarks.cuda``.

With a GPU, it runs the CUDA tests and then times that work against this machine's CPU. Without one, or given `shares`,
it measures on the stand-in what no GPU could take away: the host's time, and the launches of kernels.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from time import thread_time

import torch

import chirho_mediation as cm
from benchmarks.measure import HERE
from benchmarks.screen import ROLES, candidates
from benchmarks.stand_in import on_stand_in
from benchmarks.timing import markdown, median_seconds
from chirho_mediation.inference.devices import GPU_WORK

STUDIES = 10_000
CANDIDATES = 20_000
SECONDS_A_LAUNCH = 10e-6
STAND_IN_GIGABYTES = 16
Work = Callable[..., object]  # it takes a `device`


def dense_work(studies: int = STUDIES, count: int = CANDIDATES) -> dict[str, Work]:
    pilot = candidates(10, 2000)
    pilots = {"normal": pilot, "binary": pilot.assign(y=pilot.y > 2)}
    works: dict[str, Work] = {}
    for kind, table in pilots.items():
        result = cm.mediate(table, mediators="m0", **ROLES)
        name = f"`power`: {studies:,} studies of 500 rows, {kind} outcome"
        works[name] = partial(cm.power, result, rows=500, studies=studies)
    works[f"Every posterior of {count:,} candidates on 1,000 rows, 10 of which act"] = partial(
        cm.batch, candidates(count), vary={"mediators": "m*"}, **ROLES, posteriors="all"
    )
    return works


def against_the_cpu(work: Work) -> dict[str, str]:
    """`auto` gives the GPU the stacks, and leaves to the CPU the few analyses that are fitted singly."""
    cpu = median_seconds(partial(work, device="cpu"), 1)
    torch.cuda.reset_peak_memory_stats()
    gpu = median_seconds(partial(work, device="auto"), 1)
    return {
        "CPU": f"{cpu:.1f} s",
        "GPU": f"{gpu:.2f} s",
        "Ratio (goal: 20)": f"{cpu / gpu:.1f}",
        "GPU memory": f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GB",
    }


def host_share(work: Work) -> dict[str, str]:
    start = thread_time()
    work(device="cpu")
    cpu = thread_time() - start
    with on_stand_in(STAND_IN_GIGABYTES, GPU_WORK) as device:
        work(device="auto")
        host = device.host_seconds
    return {
        "On one core": f"{cpu:.1f} s",
        "Host": f"{host:.2f} s",
        "Launches": f"{device.kernels:,}",
        "Waits": f"{device.waits:,}",
        "Copied": f"{device.bytes_moved / 2**20:.0f} MB",
        "Host and launches (goal: under 5%)": f"{(host + SECONDS_A_LAUNCH * device.kernels) / cpu:.1%}",
    }


def main() -> None:
    has_gpu = torch.cuda.is_available() and sys.argv[1:] != ["shares"]
    if has_gpu:
        tests = ["tests/test_devices.py", "tests/inference/test_isolation.py"]
        subprocess.run([sys.executable, "-m", "pytest", "-m", "cuda", *tests], cwd=HERE.parent, check=True)
    else:
        torch.set_num_threads(1)  # so that this thread's time is all of it
    for work in dense_work(8, 20).values():  # for the imports
        work(device="cpu")
    measure = against_the_cpu if has_gpu else host_share
    rows = []
    for name, work in dense_work().items():
        print(name, file=sys.stderr)  # each takes minutes
        rows.append({"Work": name, **measure(work)})
    print(markdown(rows))
    if has_gpu:
        print(f"\n{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")


if __name__ == "__main__":
    main()
