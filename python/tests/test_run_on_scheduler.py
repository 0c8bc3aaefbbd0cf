"""The executor on the scheduler's host: calls, plugins, and its end."""

import asyncio
import os
import subprocess
import sys

import pytest
from conftest import is_alive, wait_until

from whimbrel import Client, SchedulerPlugin


def test_calls_share_one_proxy_that_shows_the_cluster(client):
    def look(offset, dask_scheduler):
        dask_scheduler.calls = getattr(dask_scheduler, "calls", offset) + 1
        return dask_scheduler.calls, dask_scheduler.address, set(dask_scheduler.workers), dask_scheduler.tasks

    future = client.submit(abs, -1)
    future.result()
    client.run_on_scheduler(look, 10)
    calls, address, workers, tasks = client.run_on_scheduler(look, offset=0)
    assert (calls, address, workers) == (12, client.scheduler.address, set(client.nthreads()))
    assert tasks[future.key].state == "memory"


def test_errors_keep_their_type_and_a_crash_costs_only_the_executor(client):
    with pytest.raises(ZeroDivisionError):
        client.run_on_scheduler(divmod, 1, 0)
    before = client.run_on_scheduler(os.getpid)
    with pytest.raises(Exception, match=r"executor ended.*3"):
        client.run_on_scheduler(os._exit, 3)
    assert client.run_on_scheduler(os.getpid) not in (before, os.getpid())


def test_async_calls_overlap_on_an_in_process_scheduler():
    async def meet(dask_scheduler):
        barrier = vars(dask_scheduler).setdefault("barrier", asyncio.Barrier(2))
        return await barrier.wait(), len(dask_scheduler.workers), os.getpid()

    async def main():
        async with Client(asynchronous=True, n_workers=1, processes=False, dashboard_address=None) as client:
            return await asyncio.gather(client.run_on_scheduler(meet), client.run_on_scheduler(meet))

    first, second = sorted(asyncio.run(main()))
    assert (first[:2], second[:2]) == ((0, 1), (1, 1))
    assert not is_alive(first[2])


def test_the_executor_and_its_children_end_after_kill_9_though_it_holds_the_interpreter_lock(daemons):
    async def spin():
        sum(range(10**15))

    scheduler = daemons.scheduler()
    with Client(scheduler.address) as client:
        pids = client.run_on_scheduler(lambda: (os.getpid(), subprocess.Popen(["sleep", "1000"]).pid))
        with pytest.raises(TimeoutError):
            client.run_on_scheduler(spin, callback_timeout=0.2)
        scheduler.kill()
        wait_until(lambda: not any(map(is_alive, pids)))
        client.close(timeout=0)


def test_a_missing_interpreter_is_named(daemons):
    with Client(daemons.scheduler("--python", "/nowhere/python").address) as client:
        with pytest.raises(RuntimeError, match="/nowhere/python"):
            client.run_on_scheduler(os.getpid)
        assert client.nthreads() == {}


def test_a_plugin_hears_of_workers_and_of_the_end(tmp_path):
    log = tmp_path / "log"

    def note(word):
        with log.open("a") as file:
            print(word, file=file)

    class Diary(SchedulerPlugin):
        async def start(self, scheduler):
            note("start")

        def add_worker(self, scheduler, worker):
            note("add")

        def remove_worker(self, scheduler, worker, **kwargs):
            note("remove")

        async def close(self):
            note("close")

    class Meddler(SchedulerPlugin):
        def transition(self, *args, **kwargs):
            pass

    with Client(n_workers=0, dashboard_address=None) as client:
        with pytest.raises(NotImplementedError, match=r"SchedulerPlugin\.transition"):
            client.register_plugin(Meddler())
        client.register_plugin(Diary(), "gone")
        client.unregister_scheduler_plugin("gone")
        client.register_plugin(Diary())
        client.cluster.scale(1)
        wait_until(lambda: "add" in log.read_text())
        client.cluster.scale(0)
        wait_until(lambda: "remove" in log.read_text())
    assert log.read_text().split() == ["start", "start", "add", "remove", "close"]


def test_calls_find_uploads(tmp_path):
    (source := tmp_path / "for_scheduler.py").write_text("VALUE = 3")
    with Client(n_workers=0, dashboard_address=None) as client:
        client.upload_file(source)
        assert client.run_on_scheduler(lambda: sys.modules["for_scheduler"].VALUE) == 3
