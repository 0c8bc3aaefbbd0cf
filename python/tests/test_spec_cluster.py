"""`SpecCluster`, `SubprocessCluster` on top of it, and the `rpc` that they reach their scheduler by."""

import asyncio
import os
import signal

import pytest
from conftest import is_alive, wait_until

import whimbrel
from whimbrel import Client, Scheduler, SpecCluster, SubprocessCluster, Worker

SCHEDULER = {"cls": Scheduler}
WORKER = {"cls": "dask.distributed.Worker", "options": {"nthreads": 1, "memory_limit": "1GB"}}


class Pair:
    """A class of the user's own, which makes two workers."""

    def __init__(self, address, name):
        self.workers = [Worker(address, name=f"{name}-{n}", nthreads=1) for n in range(2)]

    def __await__(self):
        return asyncio.gather(*self.workers).__await__()

    async def close(self):
        await asyncio.gather(*(worker.close() for worker in self.workers))


def names(client):
    return sorted(info["name"] for info in client.scheduler_info()["workers"].values())


def test_it_starts_each_spec_and_scales_without_losing_results():
    special = {"cls": whimbrel.Nanny, "options": {"nthreads": 1, "resources": {"R": 1}}}
    with SpecCluster({"special": special}, SCHEDULER, WORKER) as cluster, Client(cluster) as client:
        assert client.submit(os.getpid, resources={"R": 1}).result() != os.getpid()
        cluster.scale(cores=3)
        assert names(client) == ["0", "1", "special"]
        kept = client.scatter(5, workers=["1"])
        cluster.scale(2)
        cluster.scale_down(["special"])
        assert cluster.plan == cluster.requested == cluster.observed == {0}
        assert client.submit(abs, kept).result() == 5
    assert cluster.scheduler.status is whimbrel.Status.closed


def test_a_group_starts_and_ends_as_one_on_an_event_loop():
    async def main():
        pair = {"cls": Pair, "group": ["-0", "-1"]}
        async with SpecCluster(None, SCHEDULER, pair, asynchronous=True) as cluster:
            cluster.scale(3)
            await cluster
            async with Client(cluster, asynchronous=True) as client:
                assert names(client) == ["0-0", "0-1", "1-0", "1-1"]
                kept = await client.scatter(5, workers=["1-1"])
                await cluster.scale(2)
                assert (names(client), await kept) == (["0-0", "0-1"], 5)

    asyncio.run(main())


def test_it_adapts_to_its_work():
    with SpecCluster(None, SCHEDULER, WORKER) as cluster, Client(cluster) as client:
        cluster.adapt(maximum=2, interval="10ms", wait_count=1)
        assert client.submit(abs, -1).result() == 1
        wait_until(lambda: not cluster.plan and not client.nthreads())


def test_a_worker_that_cannot_start_is_named_and_nothing_is_left():
    made = []

    def scheduler():
        made.append(Scheduler())
        return made[0]

    with pytest.raises(ValueError, match="plenty"):
        SpecCluster(
            {0: WORKER, 1: {"cls": Worker, "options": {"memory_limit": "plenty"}}}, {"cls": scheduler}
        )
    assert made[0].status is whimbrel.Status.closed


def test_each_daemon_is_a_process_and_one_that_died_is_started_again(capfd):
    options = {"n_workers": 1, "dashboard_address": None, "worker_kwargs": {"resources": {"R": 1}}}
    with SubprocessCluster(**options) as cluster, Client(cluster) as client:
        first = cluster.workers[0].pid
        assert client.submit(os.getppid, resources={"R": 1}).result() == first != os.getpid()
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not cluster.workers and not client.nthreads())
        cluster.scale(1)
        pids = cluster.scheduler.pid, client.submit(os.getppid, pure=False).result()
    assert not any(map(is_alive, pids))
    assert capfd.readouterr().err == ""


def test_the_processes_end_with_a_script_that_is_killed(start_script):
    script = start_script("""
        import whimbrel
        cluster = whimbrel.SubprocessCluster(n_workers=1, dashboard_address=None)
        print(cluster.scheduler.pid, cluster.workers[0].pid, flush=True)
        input()
    """)
    pids = script.stdout.readline().split()
    script.kill()
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_flag_that_a_daemon_refuses_fails_the_start(capfd):
    with pytest.raises(RuntimeError, match="whimbrel worker exited"):
        SubprocessCluster(n_workers=1, dashboard_address=None, worker_kwargs={"colour": "red"})
    assert "--colour" in capfd.readouterr().err


def test_rpc_shows_its_certificate_and_can_end_the_cluster():
    async def main():
        security = whimbrel.Security.temporary()
        async with Scheduler(security=security) as s, Worker(s.address, security=security) as worker:
            async with whimbrel.rpc(
                s.address, connection_args=security.get_connection_args("client")
            ) as remote:
                assert list((await remote.identity())["workers"]) == [worker.address]
                await remote.terminate()
            await s.finished()

    asyncio.run(main())
