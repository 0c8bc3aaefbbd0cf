"""Clusters on ``tls://`` and ``ucx://``, and large results between hosts."""

import asyncio
import json
import signal
import subprocess
import sys
import textwrap
from operator import add

import dask.array as da
import network
import numpy as np
import pytest
from conftest import wait_until
from transports import PORTED, needs

from whimbrel import Client, LocalCluster, Scheduler, Worker, get_client


@pytest.fixture(params=["tls", "ucx"])
def protocol(request):
    needs(request.param)
    return request.param


def file_behind(array):
    """The inode of the mapping that holds the array."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return int(line.split()[4])


def nested(x):
    return get_client().submit(np.ones, 500_000, pure=False).result().sum() + x


@pytest.mark.parametrize("processes", [True, False])
def test_a_local_cluster_runs_tasks_and_arrays_and_passes_no_descriptors(protocol, processes):
    with (
        LocalCluster(
            protocol=protocol, processes=processes, n_workers=2, threads_per_worker=2, dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        a, b = workers = [worker.address for worker in cluster.workers.values()]
        assert all(address.startswith(f"{protocol}://") for address in [cluster.scheduler_address, *workers])
        assert client.gather(client.map(add, range(200), range(200))) == list(range(0, 400, 2))
        assert client.submit(nested, 1).result() == 500_001

        values = np.arange(1_000_000.0).reshape(1000, 1000)
        x = da.from_array(values, chunks=250).persist()
        assert (x + x.T).sum().compute() == 2 * values.sum()
        for _ in range(2):
            x = x.rechunk((1000, 100)).persist().rechunk((100, 1000)).persist()
        np.testing.assert_array_equal(x.compute(), values)

        made = client.submit(np.arange, 3_000_000, workers=[a])
        here, there = (client.submit(file_behind, made, workers=[w], pure=False).result() for w in workers)
        assert here != there
        assert client.submit(np.array_equal, made, client.scatter(np.arange(3_000_000)), workers=[b]).result()


def test_a_scheduler_and_workers_in_this_process_follow_one_protocol(protocol):
    async def main():
        async with (
            Scheduler(protocol=protocol) as s,
            Worker(s.address, nthreads=1) as a,
            Worker(s.address, nthreads=1, host="127.0.0.1") as b,
            Client(s.address, asynchronous=True) as client,
        ):
            assert {part.address.partition(":")[0] for part in (s, a, b)} == {protocol}
            data = client.submit(bytes, 200_000, workers=[a.address])
            assert await client.submit(len, data, workers=[b.address]) == 200_000

    asyncio.run(main())


def test_a_killed_worker_is_noticed_and_its_results_are_made_again(protocol, daemons):
    # The timeout is out of reach, so it is the transport that must notice.
    scheduler = daemons.scheduler("--protocol", protocol, "--worker-timeout", "1h")
    doomed = daemons.worker(scheduler.address, "--name", "doomed")
    with Client(scheduler.address) as client:
        client.wait_for_workers(1)
        made = client.submit(np.arange, 2_000_000)
        assert made.result()[-1] == 1_999_999
        doomed.send_signal(signal.SIGKILL)
        wait_until(lambda: not client.scheduler_info()["workers"])
        heir = daemons.worker(scheduler.address)
        assert client.submit(np.max, made).result() == 1_999_999
        client.shutdown()
    assert (scheduler.wait(), heir.wait()) == (0, 0)
    assert "UCX" not in scheduler.log.read_text() + heir.log.read_text()


def test_a_worker_that_cannot_be_dialled_is_reached_through_the_scheduler(protocol, daemons):
    scheduler = daemons.scheduler("--protocol", protocol)
    # The scheduler and the worker find the socket in their folder, and the client does not.
    daemons.worker(scheduler.address, "--listen-address", "unix://worker.socket")
    with Client(scheduler.address) as client:
        np.testing.assert_array_equal(client.submit(np.arange, 3_000_000).result(), np.arange(3_000_000))


def test_without_the_library_the_error_says_what_to_install(run_script, daemons):
    missing = {"WHIMBREL_UCX_LIBRARY": "/nowhere/libucp.so.0"}
    ran = run_script("import whimbrel; whimbrel.LocalCluster(protocol='ucx')", env=missing, check=False)
    worker = daemons.worker("ucx://127.0.0.1:0", env=missing)
    assert worker.wait() == 1
    for text in (ran.stderr, worker.log.read_text()):
        assert "/nowhere/libucp.so.0" in text
        assert "install libucx0" in text


def test_nothing_moves_on_ucx_when_the_library_has_no_transport(run_script):
    needs("ucx")
    source = "import whimbrel; whimbrel.LocalCluster(protocol='ucx', dashboard_address=None)"
    ran = run_script(source, env={"UCX_TLS": "nothing"}, check=False)
    assert "UCX has no way" in ran.stderr


def received_bytes(host):
    shown = subprocess.check_output(["ip", "-n", host.namespace, "-json", "-stats", "link", "show", "eth0"])
    return json.loads(shown)[0]["stats64"]["rx"]["bytes"]


HOP = """
    import sys, numpy as np, whimbrel

    def is_whole(array, seed):
        return np.array_equal(array, np.arange(seed, seed + 3_000_001))

    with whimbrel.Client(sys.argv[1]) as client:
        client.wait_for_workers(2)
        # Later results reuse the segments of earlier ones, at both ends.
        for seed in range(3):
            made = client.submit(np.arange, seed, seed + 3_000_001, workers=["a"])
            assert client.submit(is_whole, made, seed, workers=["b"]).result()
        assert is_whole(made.result(), seed)
        total = client.gang(lambda comm: comm.allreduce(np.ones(1_000_000)).sum(), size=2)
        assert total.result() == [2_000_000, 2_000_000]
"""


@pytest.mark.parametrize("protocol", PORTED)
def test_large_results_cross_the_link_between_two_hosts(protocol, daemons):
    needs(protocol)
    with network.hosts("a", "b") as (a, b):
        scheduler = daemons.scheduler("--protocol", protocol, "--host", a.ip, prefix=a.prefix)
        for host in (a, b):
            daemons.worker(scheduler.address, "--name", host.name, prefix=host.prefix)
        subprocess.run([*a.prefix, sys.executable, "-c", textwrap.dedent(HOP), scheduler.address], check=True)
        assert received_bytes(b) > 3 * 24_000_000
