"""Scheduler and Worker in the calling process, and how asyncio waits for the extension."""

import asyncio
import gc
import os

import psutil
import pytest
from conftest import wait_until

import whimbrel
from whimbrel import Client, LocalCluster, Scheduler, Worker


def test_a_scheduler_and_its_workers_show_their_tasks_and_data():
    async def main():
        async with (
            Scheduler() as s,
            Worker(s.address, name="a", nthreads=2) as a,
            Worker(s.address, name="b", nthreads=1, resources={"GPU": 1}) as b,
            Client(s.address, asynchronous=True) as client,
        ):
            x = client.submit(list, "ab", key="x", workers=[a.address])
            y = client.submit(os.getpid, key=("y", 0), workers=[b.address])
            z = client.submit(len, x, key="z", resources={"GPU": 1})
            assert await client.gather([y, z]) == [os.getpid(), 2]

            assert {w.name: (w.nthreads, w.resources) for w in s.workers.values()} == {
                "a": (2, {}),
                "b": (1, {"GPU": 1}),
            }
            assert set(s.workers) == {a.address, b.address}
            assert {key: task.state for key, task in s.tasks.items()} == dict.fromkeys(
                ["x", ("y", 0), "z"], "memory"
            )
            assert s.tasks["z"].dependencies == ["x"]
            assert dict(a.data) == {"x": ["a", "b"]}
            assert list(a.tasks) == ["x"]
            assert b.data["z"] == 2
            assert "z" not in a.data

            del x, y, z
            await asyncio.to_thread(wait_until, lambda: not (s.tasks or a.data or b.data))

    asyncio.run(main())


def test_a_worker_waits_for_its_scheduler_file_and_ends_with_its_scheduler(tmp_path):
    async def main():
        file = tmp_path / "scheduler.json"
        worker, scheduler = await asyncio.gather(Worker(scheduler_file=file), Scheduler(scheduler_file=file))
        assert list(scheduler.workers) == [worker.address]
        async with worker, scheduler, Client(scheduler.address, asynchronous=True) as client:
            await client.shutdown()
            await asyncio.gather(worker.finished(), scheduler.finished())

    asyncio.run(main())


def test_a_worker_that_closes_gracefully_hands_over_its_data():
    async def main():
        async with (
            Scheduler(protocol="inproc") as s,
            Worker(s.address) as a,
            Worker(s.address) as b,
            Client(s.address, asynchronous=True) as client,
        ):
            future = await client.scatter(123, workers=[a.address])
            await a.close_gracefully()
            assert b.data[future.key] == 123

    asyncio.run(main())


def test_a_worker_names_the_address_where_nothing_answers(tmp_path):
    async def main():
        with pytest.raises(OSError, match=r"(?s)absent\.sock.*hint"):
            await Worker(f"unix://{tmp_path}/absent.sock", death_timeout="50ms")

    asyncio.run(main())


def test_an_idle_scheduler_ends_if_asked_to():
    async def main():
        async with Scheduler(idle_timeout="10ms") as s:
            await asyncio.wait_for(s.finished(), 60)

    asyncio.run(main())


def test_what_has_not_started_says_so():
    with pytest.raises(RuntimeError, match="has not started"):
        _ = Scheduler().address


def test_event_loops_leave_nothing_behind_when_waits_are_cancelled():
    async def main(cluster):
        waits = [asyncio.ensure_future(cluster.wait_for_workers(1)) for _ in range(10)]
        done, _ = await asyncio.wait(waits, timeout=0.001)
        assert not done

    cluster = LocalCluster(n_workers=0, dashboard_address=None, asynchronous=True)
    asyncio.run(cluster.start())
    assert cluster.scheduler.workers == {}
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(20):
        asyncio.run(main(cluster))
    wait_until(lambda: psutil.Process().num_fds() <= before)
    asyncio.run(cluster.__aexit__())


def test_every_public_name_can_be_imported():
    assert "LocalCluster" in whimbrel.__all__
    assert [name for name in whimbrel.__all__ if not hasattr(whimbrel, name)] == []
    assert set(whimbrel.__all__) <= set(dir(whimbrel))
