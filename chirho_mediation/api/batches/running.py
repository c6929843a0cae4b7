"""Running tasks in this process, or on a Dask cluster."""

import logging
import os
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pandas as pd
import torch

from chirho_mediation.api.batches.outcomes import refused
from chirho_mediation.api.batches.tasks import Task
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.devices import taking_turn

_LOCAL_CLUSTER_LOCK = threading.Lock()  # a local cluster takes every core, and changes process-wide settings
_Other = TypeVar("_Other")
MAX_TASKS_PER_WORKER = 8  # sent and not yet finished. Without a limit, a whole screen would be in memory


def run_here(work: Iterable[Task | _Other]) -> Iterator[pd.DataFrame | _Other]:
    """Run each task, and any further tasks that it yields. Pass other items on unchanged."""
    for item in work:
        if isinstance(item, Task):
            yield from run_here(item.run())
        else:
            yield item


def run_on_cluster(
    work: Iterable[Task | _Other], workers: int | None, scheduler: str | None
) -> Iterator[pd.DataFrame | _Other]:
    """Dask runs a dead worker's tasks again elsewhere. One that kills several workers fails alone."""
    try:
        from distributed import Client, Security, as_completed

        security = Security.temporary() if workers else None
    except ImportError:
        raise OptionError(
            "workers and scheduler need the 'cluster' extra; "
            "install it with: pip install 'dask[distributed]' cryptography"
        ) from None
    with ExitStack() as stack:
        target = stack.enter_context(_local_cluster(workers, security)) if workers else scheduler
        try:
            client = stack.enter_context(Client(target, set_as_default=False))
        except OSError as error:
            raise OptionError(f"cannot reach the scheduler {scheduler}: {error}") from None
        waiting = as_completed(loop=client.loop)
        sent: dict[Any, Task] = {}
        addresses = list(client.nthreads())

        def send(task: Task) -> None:
            future = client.submit(_on_worker, _Parcel(task.for_sending()), workers, addresses, pure=False)
            sent[future.key] = task
            waiting.add(future)

        def receive() -> Iterator[pd.DataFrame]:
            future = next(waiting)
            task = sent.pop(future.key)
            failure = future.exception()
            if failure and len(task.members) == 1:
                yield refused(task.series, task.members, f"its worker failed: {failure}")
                return
            # A task that failed is tried again, one member at a time.
            items = task.apart() if failure else future.result().item
            for item in items:
                if isinstance(item, Task):
                    send(item)
                else:
                    yield item

        for item in work:
            if not isinstance(item, Task):
                yield item
                continue
            addresses = list(client.nthreads())  # workers come and go
            send(item)
            while len(sent) > MAX_TASKS_PER_WORKER * max(len(addresses), 1):
                yield from receive()
        while sent:
            yield from receive()


@contextmanager
def _local_cluster(workers: int, security: Any) -> Iterator[Any]:
    """Start workers that admit only holders of `security`. `LocalCluster` would also open HTTP ports to anyone."""
    from distributed import Nanny, Scheduler, SpecCluster, Worker

    private = {"host": "127.0.0.1", "port": 0, "protocol": "tls", "security": security}
    worker = {
        "worker_class": partial(_without_http, Worker),
        "nthreads": 1,
        "memory_limit": 1 / workers,  # a share of the machine's
        "silence_logs": logging.ERROR,
    }
    with (
        _LOCAL_CLUSTER_LOCK,
        _spawning_without_main(),
        SpecCluster(
            scheduler={"cls": partial(_without_http, Scheduler), "options": private},
            workers={number: {"cls": Nanny, "options": private | worker} for number in range(workers)},
            security=security,
            silence_logs=logging.ERROR,
        ) as cluster,
    ):
        yield cluster


def _without_http(server: type, *args: Any, **kwargs: Any) -> Any:
    """Even with no dashboard, a Dask server shows its logs and tasks over HTTP, and no option turns that off."""
    return type(server.__name__, (server,), {"start_http_server": lambda *_, **__: None})(*args, **kwargs)


@contextmanager
def _spawning_without_main() -> Iterator[None]:
    """Keep new processes from running the caller's script again, which then needs no `__main__` guard.

    multiprocessing imports the main module in each child, unless its spec is named `__main__`. Workers need
    nothing from it. Dask also sets thread counts for them in our environment, which is put back.
    """
    main = sys.modules["__main__"]
    spec = main.__spec__
    environment = dict(os.environ)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


class _Parcel:
    """Keeps Dask from taking a task's lists and dataclasses apart."""

    def __init__(self, item: Any) -> None:
        self.item = item


def _on_worker(parcel: _Parcel, local_workers: int | None, addresses: Collection[str]) -> _Parcel:
    """A task chooses its device here. `addresses` are those of all the cluster's workers."""
    from dask.system import cpu_count  # heeds CPU affinity and cgroup quotas
    from distributed import get_worker

    worker = get_worker()
    if local_workers:  # they share one machine's cores, and keep their names if they are restarted
        torch.set_num_threads(max(cpu_count() // local_workers, 1))
        turn = int(worker.name)
    else:
        host = urlsplit(worker.address).hostname
        turn = sum(urlsplit(other).hostname == host and other < worker.address for other in addresses)
    with taking_turn(turn):
        return _Parcel(list(parcel.item.run()))
