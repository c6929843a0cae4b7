"""Running tasks in this process, or on a Dask cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from chirho_mediation.batches.grid import Analysis
from chirho_mediation.batches.tasks import Outcome, for_sending, run_alone, run_stacked
from chirho_mediation.errors import OptionError

Done = Iterator[dict[int, Outcome]]


def run_here(tasks: list[list[Analysis]]) -> Done:
    for task in tasks:
        yield (stacked := run_stacked(task))
        yield from (
            {analysis.number: run_alone(analysis)} for analysis in task if analysis.number not in stacked
        )


def run_on_cluster(tasks: list[list[Analysis]], workers: int | None, scheduler: str | None) -> Done:
    """Dask runs a dead worker's tasks again elsewhere. One that kills several workers fails alone."""
    try:
        from distributed import Client, LocalCluster, as_completed
    except ImportError:
        raise OptionError(
            "workers and scheduler need the 'cluster' extra; install it with: pip install 'dask[distributed]'"
        ) from None
    with ExitStack() as stack:
        target = scheduler or stack.enter_context(
            LocalCluster(
                n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0", silence_logs=logging.ERROR,
            )
        )  # fmt: skip
        try:
            client = stack.enter_context(Client(target, set_as_default=False))
        except OSError as error:
            raise OptionError(f"cannot reach the scheduler {scheduler}: {error}") from None
        waiting, sent = as_completed(loop=client.loop), {}

        def send(task: list[Analysis]) -> None:
            future = client.submit(_on_worker, _Parcel(for_sending(task)), workers, pure=False)
            sent[future.key] = task
            waiting.add(future)

        for task in tasks:
            send(task)
        for future in waiting:
            task = sent.pop(future.key)
            done = {} if future.exception() else future.result()
            if future.exception() and len(task) == 1:
                done = {task[0].number: {"error": f"its worker failed: {future.exception()}"}}
            for analysis in (analysis for analysis in task if analysis.number not in done):
                send([analysis])
            yield done


class _Parcel:
    """Keeps Dask from taking a task's lists and dataclasses apart."""

    def __init__(self, task: list[Analysis]) -> None:
        self.task = task


def _on_worker(parcel: _Parcel, local_workers: int | None) -> dict[int, Outcome]:
    from distributed import get_worker

    task = parcel.task
    if local_workers:  # they share one machine: split its cores, and give each a GPU in turn
        torch.set_num_threads(max((os.cpu_count() or 1) // local_workers, 1))
        if torch.cuda.is_available():
            torch.cuda.set_device(int(get_worker().name) % torch.cuda.device_count())
    return run_stacked(task) if len(task) > 1 else {task[0].number: run_alone(task[0])}
