"""The cluster that `workers` starts."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import distributed
import pandas as pd
import psutil
import pytest
import torch
from distributed import Client, Security
from distributed.comm import connect

import chirho_mediation as cm
from chirho_mediation.api.batches import running
from chirho_mediation.inference.devices import choose_device
from tests.studies import ROLES, linear

OPTIONS = ROLES | {"vary": {"level": [0.8, 0.9]}, "draws": 50}


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    linear(60).to_csv(tmp_path / "study.csv", index=False)
    (tmp_path / "plain.py").write_text(
        "import chirho_mediation as cm\n"
        "print('started')\n"
        f"cm.batch('study.csv', workers=1, **{OPTIONS}).to_csv('table.csv')\n"
        "print(__spec__)\n"
    )
    done = subprocess.run([sys.executable, "plain.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["started", "None"], "")
    expected = cm.batch(linear(60), **OPTIONS)
    pd.testing.assert_series_equal(pd.read_csv(tmp_path / "table.csv")["mean"], expected["mean"])


def listening():
    """The addresses on which this process and its children accept connections."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [s for process in family if process.status() != "zombie" for s in process.net_connections()]
    return {tuple(socket.laddr) for socket in sockets if socket.status == psutil.CONN_LISTEN}


def test_every_port_is_on_loopback_and_needs_the_cluster_s_own_certificate(monkeypatch):
    others, environment = listening(), dict(os.environ)

    async def answers(port, arguments, timeout):
        try:
            await (await connect(f"tls://127.0.0.1:{port}", timeout=timeout, **arguments)).close()
        except OSError:
            return False
        return True

    def look_and_submit(client, *args, **kwargs):
        own = client.security.get_connection_args("client")
        stranger = Security.temporary().get_connection_args("client")
        stranger["ssl_context"].load_verify_locations(cadata=client.security.tls_ca_file)
        ports = listening() - others
        assert {host for host, _ in ports} == {"127.0.0.1"}
        for _, port in ports:
            admitted[port] = client.sync(answers, port, own, 60), client.sync(answers, port, stranger, 0.5)
        return submit(client, *args, **kwargs)

    admitted, submit = {}, Client.submit
    monkeypatch.setattr(Client, "submit", look_and_submit)
    assert cm.batch(linear(60), workers=1, **OPTIONS).error.isna().all()
    assert list(admitted.values()) == [(True, False)] * 3  # the scheduler, the worker and its nanny
    assert listening() == others
    assert dict(os.environ) == environment


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_workers_share_only_the_cores_that_the_process_may_use(monkeypatch):
    cores, threads = os.sched_getaffinity(0), []
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(distributed, "get_worker", lambda: SimpleNamespace(name=0))
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    os.sched_setaffinity(0, {min(cores)})
    try:
        running._on_worker(running._Parcel(SimpleNamespace(run=list)), 1, [])
    finally:
        os.sched_setaffinity(0, cores)
    assert threads == [1]


@pytest.mark.parametrize(("local_workers", "expected"), [(4, [0, 1, 0, 1]), (None, [0, 1, 0, 0])])
def test_the_workers_of_one_machine_take_its_gpus_in_turn(local_workers, expected, monkeypatch):
    addresses = ["tcp://first:7001", "tcp://first:7002", "tcp://first:7003", "tcp://second:7001"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    task = SimpleNamespace(run=lambda: [choose_device(wanted, 0) for wanted in ("cuda", "cuda:1", "auto")])
    for name, (address, index) in enumerate(zip(addresses, expected, strict=True)):
        monkeypatch.setattr(distributed, "get_worker", partial(SimpleNamespace, name=name, address=address))
        devices = running._on_worker(running._Parcel(task), local_workers, addresses).item
        assert list(map(str, devices)) == [f"cuda:{index}", "cuda:1", "cpu"]


def test_workers_without_cryptography_name_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(cm.OptionError, match="pip install.*cryptography"):
        cm.batch(linear(60), workers=1, **OPTIONS)
