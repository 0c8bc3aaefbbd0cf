"""What the arguments of Dask's `Scheduler`, `Worker` and `Nanny` do here, and restarting executors."""

import asyncio
import os
import pickle
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from conftest import wait_until

import whimbrel
from whimbrel import Client, LocalCluster, Nanny, Scheduler, Worker, get_worker

PRELOAD = """
import click

@click.command()
@click.option("--folder")
async def dask_setup(server, folder):
    server.folder = folder

def dask_teardown(server):
    open(f"{server.folder}/{type(server).__name__}", "w").close()
"""


def local(**options):
    return LocalCluster(**{"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None, **options})


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


class Marking(whimbrel.WorkerPlugin):
    def setup(self, worker):
        worker.mark = f"after {worker.folder}"


class Counting(whimbrel.SchedulerPlugin):
    def add_worker(self, scheduler, worker):
        scheduler.joined = worker


class Port:
    def __init__(self, server, io_loop, backlog=1):
        assert io_loop.asyncio_loop.is_running()
        self.backlog = backlog

    def listen(self, place):
        self.socket = socket.create_server(place, backlog=self.backlog)

    def stop(self):
        self.socket.close()


@pytest.mark.parametrize("processes", [True, False])
def test_a_workers_extras_are_there_for_its_first_task_and_end_with_it(processes, tmp_path):
    def seen():
        worker = get_worker()
        return worker.mark, worker.extensions, worker.services["port"].socket.getsockname()

    (script := tmp_path / "ours.py").write_text(PRELOAD)
    options = {"preload": [script], "preload_argv": ["--folder", str(tmp_path)], "plugins": [Marking()]}
    options |= {"extensions": {"name": lambda worker: worker.name}, "worker_services": {"port": Port}}
    with local(processes=processes, **options) as cluster, Client(cluster) as client:
        cluster.scale(2)
        mark, extensions, place = client.submit(seen, workers=[1]).result()
        assert (mark, extensions) == (f"after {tmp_path}", {"name": "1"})
        socket.create_connection(place).close()
        with local(processes=processes) as plain, Client(plain) as other:
            assert other.submit(lambda: get_worker().plugins).result() == {}
    wait_until((tmp_path / "TaskWorker").exists)


def test_the_schedulers_extras_come_before_its_workers(tmp_path):
    def seen(dask_scheduler):
        return getattr(dask_scheduler, "joined", None), dask_scheduler.services["port"].backlog

    own = {"preload": PRELOAD, "preload_argv": [["--folder", str(tmp_path)]], "plugins": [Counting()]}
    options = {"services": {("port", 0): Port}, "service_kwargs": {"port": {"backlog": 7}}}
    options |= {"dashboard_address": ":0", "scheduler_kwargs": {**own, "http_prefix": "/ours"}}
    with local(interface="lo", **options) as cluster, Client(cluster) as client:
        wait_until(lambda: client.run_on_scheduler(seen) == (cluster.workers[0].address, 7))
        assert "/ours/" in cluster.dashboard_link
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            cluster.dashboard_link
        ) as page:
            assert page.status == 200
    wait_until((tmp_path / "SchedulerProxy").exists)


@pytest.mark.parametrize("where", ["worker", "scheduler"])
def test_a_preload_that_raises_fails_the_start(where):
    options = {"preload": "def dask_setup(server): raise KeyError('no licence')"}
    with pytest.raises(KeyError, match="no licence"):
        local(**options if where == "worker" else {"scheduler_kwargs": options})


def test_a_new_executor_has_the_extras_and_the_stored_results():
    options = {"config": {"ours.colour": "red"}, "scheduler_kwargs": {"allowed_failures": 1}}
    with local(n_workers=2, **options) as cluster, Client(cluster) as client:
        kept, before = client.scatter(1, workers=[0]), client.run(os.getpid)
        first, second = (worker.address for worker in cluster.workers.values())
        assert client.restart_workers([0]) == {0: "OK"}
        after = client.run(os.getpid)
        assert after[first] != before[first] and after[second] == before[second]
        assert client.submit(lambda _: dask.config.get("ours.colour"), kept, workers=[0]).result() == "red"

        error = pickle.loads(pickle.dumps(client.submit(crash, key="crash").exception()))
        assert (error.task, error.allowed_failures) == ("crash", 1) and "SIGKILL" in str(error)
        with pytest.raises(ValueError, match="no worker is called"):
            client.restart_workers(["absent"])


def test_a_worker_on_threads_cannot_be_restarted():
    with local(processes=False) as cluster, Client(cluster) as client:
        with pytest.raises(ValueError, match="processes=False"):
            client.restart_workers([0])
        assert client.submit(abs, -1).result() == 1


def test_scheduler_info_has_what_workers_report():
    options = {"metrics": {"level": lambda worker: worker.level}, "heartbeat_interval": "10ms"}
    with local(startup_information={"own": lambda worker: worker.name}, **options) as cluster:
        [info] = cluster.scheduler_info["workers"].values()
        assert info["own"] == "0" and "level" not in info["metrics"]
        with Client(cluster) as client:
            client.run(lambda dask_worker: setattr(dask_worker, "level", 3))
            [address] = client.nthreads()
            wait_until(lambda: client.scheduler_info()["workers"][address]["metrics"].get("level") == 3)


def test_a_worker_ends_or_joins_anew_after_its_lifetime():
    async def main():
        async with Scheduler() as s, Worker(s.address), Client(s.address, asynchronous=True) as client:
            async with Worker(s.address, lifetime="50ms", lifetime_stagger="10ms") as brief:
                await brief.finished()
                assert brief.status is whimbrel.Status.closed
            kept = await client.scatter(5)
            async with Worker(s.address, lifetime="50ms", lifetime_restart=True) as renewed:
                first = renewed.address
                while renewed.address == first:
                    await asyncio.sleep(0.01)
            assert await kept == 5

    asyncio.run(main())


def test_a_nanny_listens_where_it_is_told_and_preloads_here(tmp_path):
    async def main():
        own = {"preload_nanny": PRELOAD, "preload_nanny_argv": ["--folder", str(tmp_path)]}
        async with Scheduler() as s, Nanny(s.address, listen_address="tcp://127.0.0.2", **own) as nanny:
            assert nanny.address.startswith("tcp://127.0.0.2:") and nanny.folder == str(tmp_path)

    asyncio.run(main())
    assert (tmp_path / "Nanny").exists()


def test_tasks_run_on_the_threads_of_a_given_executor():
    async def main():
        pool = ThreadPoolExecutor(2, thread_name_prefix="ours")
        async with Scheduler() as s, Worker(s.address, executor=pool) as worker:
            async with Client(s.address, asynchronous=True) as client:
                assert (await client.submit(lambda: threading.current_thread().name)).startswith("ours")
            assert worker.nthreads == 2
            with pytest.raises(ValueError, match="another worker"):
                Worker(s.address, executor=pool)

    asyncio.run(main())


def test_a_script_ends_though_its_executor_still_has_slots(run_script):
    run_script("""
        import asyncio, concurrent.futures, whimbrel

        async def main():
            scheduler = await whimbrel.Scheduler()
            await whimbrel.Worker(scheduler.address, executor=concurrent.futures.ThreadPoolExecutor(1))

        asyncio.run(main())
    """)


def test_a_lock_takes_the_client_whose_scheduler_it_is_given(client):
    with Client(client.cluster) as newer:
        assert whimbrel.Lock(scheduler_rpc=client.scheduler).client is client
        assert whimbrel.Semaphore(loop=client.loop).client is client
        with pytest.raises(ValueError, match="of one open client"):
            whimbrel.Lock(scheduler_rpc=client.scheduler, loop=newer.loop)
