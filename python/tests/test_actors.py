"""Actors: their calls, their handles, and their end."""

import asyncio
import os
import signal
import threading

import pytest
from conftest import wait_until

from whimbrel import Actor, BaseActorFuture, Client, Event


class Counter:
    n = 0

    def __init__(self, other=None):
        self.seen = []
        self.other = other
        self.lock = threading.Lock()
        self.opened = asyncio.Event()

    def add(self, amount=1):
        assert self.lock.acquire(blocking=False)
        self.seen.append(amount)
        self.n += amount
        self.lock.release()
        return self.n

    def add_to_other(self):
        return self.other.add().result()

    def fail(self):
        raise KeyError("no such row")

    def unpicklable(self):
        return self.lock

    def block(self, name):
        return Event(name).wait(60)

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    async def pass_gate(self):
        return await self.opened.wait()

    async def open_gate(self):
        self.opened.set()

    async def ask_other(self):
        return await self.other.add(), await self.other.n


def actor_keys(client):
    return {key for keys in client.run(lambda dask_worker: list(dask_worker.actors)).values() for key in keys}


@pytest.fixture
def counter(client):
    return client.submit(Counter, actor=True).result()


def test_methods_change_state_and_attributes_show_it(counter):
    assert isinstance(counter, Actor)
    call = counter.add(amount=2)
    assert isinstance(call, BaseActorFuture)
    assert (call.result(), call.done(), counter.n, counter.seen) == (2, True, 2, [2])
    assert {"add", "seen"} <= set(dir(counter))
    assert not hasattr(counter, "missing")


def test_calls_run_one_at_a_time_in_order(counter):
    calls = [counter.add(amount) for amount in range(3000)]
    assert [call.result(60) for call in calls] == [n * (n + 1) // 2 for n in range(3000)]


def test_errors_keep_their_type_and_leave_the_actor_alive(counter):
    with pytest.raises(KeyError, match="no such row"):
        counter.fail().result()
    with pytest.raises(TypeError, match="Could not serialize"):
        counter.unpicklable().result()
    assert counter.add().result() == 1


def test_a_timeout_leaves_the_call_running_and_attributes_readable(counter):
    call = counter.block("unblock")
    with pytest.raises(TimeoutError):
        call.result("10ms")
    assert counter.n == 0
    Event("unblock").set()
    assert call.result(60)


def test_an_async_method_can_wait_for_a_later_call(counter):
    waiting = [counter.pass_gate() for _ in range(5)]
    counter.open_gate()
    assert all(call.result(60) for call in waiting)


def test_tasks_on_every_worker_reach_the_one_actor(client):
    future = client.submit(Counter, actor=True)
    counter = future.result()
    uses = [
        client.submit(lambda given: given[0].add().result(), [given], workers=worker, pure=False)
        for worker in client.nthreads()
        for given in (future, counter)
    ]
    assert sorted(client.gather(uses)) == [1, 2, 3, 4]


def test_tasks_that_take_an_actor_are_not_drawn_to_its_worker(client, counter):
    def meet(_, mine, theirs):
        Event(mine).set()
        return Event(theirs).wait(60)

    assert client.gather(client.map(meet, [counter] * 2, ["left", "right"], ["right", "left"])) == [True] * 2


def test_a_waiting_task_keeps_the_actor_that_it_was_given(client):
    gate = client.submit(lambda: Event("kept").wait(60))
    use = client.submit(lambda a, _: a[0].add().result(), [client.submit(Counter, actor=True).result()], gate)
    client.nthreads()
    Event("kept").set()
    assert use.result(60) == 1


@pytest.mark.parametrize("worker", [0, 1])
def test_actors_call_one_another(client, worker):
    workers = list(client.nthreads())
    first = client.submit(Counter, actor=True, workers=workers[0]).result()
    second = client.submit(Counter, first, actor=True, workers=workers[worker]).result()
    assert second.add_to_other().result(60) == 1
    assert second.ask_other().result(60) == (2, 2)


def test_another_client_uses_and_keeps_an_actor(cluster, client):
    with Client(cluster) as maker:
        maker.publish_dataset(counter=(made := maker.submit(Counter, actor=True).result()))
        made.add().result()
        with client.as_current():
            counter = client.get_dataset("counter")
        client.unpublish_dataset("counter")
    assert counter.add().result(60) == 2


def test_an_actor_ends_with_its_last_handle(client):
    counter = client.submit(Counter, actor=True).result()
    key = counter.key
    counter.add().result()
    assert key in actor_keys(client)
    del counter
    wait_until(lambda: key not in actor_keys(client))


def test_graphs_make_actors(client):
    import dask

    made = dask.delayed(Counter)()
    assert client.compute(dask.delayed(lambda a: a.add(3).result())(made), actors=made).result(60) == 3
    assert [a.add().result() for a in client.gather(client.map(Counter, [0, 0], actors=True))] == [1, 1]


def test_handles_of_a_dead_actor_raise_and_its_future_makes_a_new_one():
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        home, away = client.nthreads()
        future = client.submit(Counter, actor=True, workers=home)
        counter = future.result()
        assert client.submit(lambda a: a.add().result(), future, workers=away).result() == 1
        with pytest.raises(RuntimeError, match=r"Worker holding Actor was lost.*SIGKILL"):
            counter.crash().result(60)
        wait_until(lambda: future.key in actor_keys(client))
        with pytest.raises(RuntimeError, match="Worker holding Actor was lost"):
            counter.add().result(60)
        assert client.submit(lambda a: a.add(5).result(), future, workers=away).result(60) == 5
        assert future.result().n == 5


def test_an_asynchronous_client_awaits_calls_and_attributes():
    async def main():
        options = {"n_workers": 1, "processes": False, "dashboard_address": None}
        async with Client(asynchronous=True, **options) as client:
            counter = await client.submit(Counter, actor=True)
            assert await asyncio.gather(counter.add(), counter.add()) == [1, 2]
            assert await client.submit(lambda a: a.add().result(), counter) == 3
            assert await counter.n == 3

    asyncio.run(main())
