"""Locks, queues, variables, datasets, metadata and events, on a cluster of real processes."""

import asyncio
import pickle
import queue
import uuid

import pytest
from conftest import PATIENCE_S, wait_until

from whimbrel import Client, Event, Future, Lock, MultiLock, Queue, Semaphore, Variable, wait


@pytest.fixture
def name():
    return uuid.uuid4().hex


def has_task(client, key):
    return bool(client._connection.tasks([key]).wait())


def test_a_lock_keeps_tasks_from_losing_updates(client):
    def add(lock, total):
        for _ in range(10):
            with lock:
                total.set(total.get() + 1)

    lock, total = Lock(), Variable()
    total.set(0)
    client.gather([client.submit(add, lock, total, pure=False) for _ in range(6)])
    assert (total.get(), lock.locked()) == (60, False)


def test_a_held_lock_times_out_others_and_cannot_be_released_by_them(client, name):
    with Lock(name):
        other = Lock(name)
        assert (other.locked(), other.acquire(blocking=False), other.acquire(timeout="10ms")) == (
            True,
            False,
            False,
        )
        with pytest.raises(RuntimeError, match="Released too often"):
            other.release()
        with pytest.raises(ValueError, match="non-blocking"):
            other.acquire(blocking=False, timeout=1)
    assert (other.acquire(blocking=False), other.release()) == (True, True)


def test_names_of_different_types_are_different(client):
    locks = [Lock(name) for name in (123, "123", b"123", ("123",), 1.5)]
    assert all(lock.acquire(blocking=False) for lock in locks)
    assert not Lock(["123"]).acquire(blocking=False)
    with pytest.raises(TypeError, match="a name is text"):
        Lock(object())


def test_a_semaphore_admits_its_number_until_it_is_closed(client, name):
    semaphore = Semaphore(2, name)
    assert [semaphore.acquire(timeout=0) for _ in range(3)] == [True, True, False]
    assert client.submit(Semaphore.get_value, semaphore).result() == 2
    with pytest.raises(ValueError, match="Inconsistent max leases: 3, expected: 2"):
        Semaphore(3, name).acquire()
    with pytest.warns(RuntimeWarning, match="2 unreleased leases"):
        semaphore.close()
    with pytest.warns(RuntimeWarning, match="no longer held"):
        assert semaphore.release() is False
    with pytest.raises(RuntimeError, match="closed"):
        semaphore.acquire()
    assert Semaphore(3, name).acquire()


def test_a_multi_lock_takes_all_or_some_of_its_names(client):
    first, second = MultiLock(["a", "b"]), pickle.loads(pickle.dumps(MultiLock(["b", "c"])))
    with first:
        assert (second.acquire(blocking=False), second.locked()) == (False, False)
        assert second.acquire(num_locks=1)
        assert not MultiLock(["c"]).acquire(timeout=0.01)
        second.release()
    with pytest.raises(ValueError, match="not yet acquired"):
        second.release()
    with pytest.raises(ValueError, match="num_locks=3"):
        second.acquire(num_locks=3)


def test_an_event_wakes_all_tasks_that_wait_for_it(client):
    event = Event()
    assert (event.is_set(), event.wait(0.01)) == (False, False)
    waiting = [client.submit(Event.wait, event, pure=False) for _ in range(3)]
    event.set()
    assert (client.gather(waiting), event.is_set()) == ([True] * 3, True)
    event.clear()
    assert not event.is_set()


def test_each_item_of_a_queue_goes_to_one_task_in_order(client):
    def consume(items):
        return list(iter(items.get, None))

    items = Queue(maxsize=2)
    consumers = [client.submit(consume, items, pure=False) for _ in range(2)]
    for item in [*range(50), None, None]:
        items.put(item)
    first, second = client.gather(consumers)
    assert (first, second, sorted(first + second)) == (sorted(first), sorted(second), list(range(50)))


def test_a_timeout_leaves_a_queue_as_it_was(client):
    items = Queue(maxsize=2)
    with pytest.raises(TimeoutError):
        items.get(timeout=0.01)
    items.put({"a": (1, 2)}, timeout=0)
    items.put(None)
    with pytest.raises(TimeoutError):
        items.put(3, timeout="10ms")
    assert (items.qsize(), items.get(batch=True), items.get(batch=True)) == (2, [{"a": (1, 2)}, None], [])
    items.put(4)
    with pytest.raises(TimeoutError):
        items.get(timeout=0, batch=2)
    assert items.get(batch=1) == [4]


def test_an_item_that_will_not_load_stays_in_its_queue(client):
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    items = Queue()
    items.put(Broken())
    with pytest.raises(ValueError, match="no number"):
        items.get()
    assert items.qsize() == 1


def test_a_queue_is_dropped_when_the_last_to_open_it_closes_it(client, name):
    first, second = Queue(name), Queue(name)
    first.put(1)
    first.close()
    assert second.qsize() == 1
    second.close()
    assert Queue(name).qsize() == 0


@pytest.mark.parametrize(("kind", "give"), [(Queue, Queue.put), (Variable, Variable.set)])
def test_a_shared_future_lives_exactly_as_long_as_it_is_shared_or_held(cluster, client, name, kind, give):
    with Client(cluster, set_as_default=False) as other:
        give(kind(name, other), other.submit(uuid.uuid4, pure=False))
    shared = kind(name)
    future = shared.get()
    if kind is Variable:
        shared.delete()
    assert isinstance(future, Future)
    assert future.client is client
    assert isinstance(future.result(), uuid.UUID)
    key = future.key
    del future
    wait_until(lambda: not has_task(client, key))


def test_a_variable_is_waited_for_and_carries_errors(client):
    variable = Variable()
    with pytest.raises(TimeoutError):
        variable.get(timeout=0.01)
    reader = client.submit(lambda: variable.get().exception())
    failed = client.submit(divmod, 1, 0)
    wait(failed)
    variable.set(failed)
    assert isinstance(reader.result(), ZeroDivisionError)
    variable.delete()


def test_a_published_collection_outlives_its_client(cluster, client, name):
    array = pytest.importorskip("dask.array")
    with Client(cluster) as other:
        values = array.random.random(100, chunks=25).persist()
        total = values.sum().compute()
        other.publish_dataset(values, name=name)
        key = (values.name, 0)
    del values
    assert client.get_dataset(name).sum().compute() == total
    client.unpublish_dataset(name)
    wait_until(lambda: not has_task(client, key))


def test_datasets_are_a_mapping_that_refuses_to_overwrite(client):
    client.publish_dataset({("a", 1): client.scatter([1, 2])}, b=2)
    with pytest.raises(KeyError, match="'b' already exists"):
        client.publish_dataset(c=3, b=4)
    client.publish_dataset(5, 6, name="b", override=True)
    assert client.list_datasets() == (("a", 1), "b")
    assert client.gather(client.datasets["a", 1]) == [1, 2]
    assert client.get_dataset(["b", "c"], default=None) == [(5, 6), None]
    with pytest.raises(KeyError, match="'c' not found"):
        client.get_dataset("c")
    client.datasets["c"] = 7
    assert ("c" in client.datasets, len(client.datasets)) == (True, 3)
    client.datasets.clear()
    assert not client.list_datasets()


def test_metadata_nests(client, name):
    client.set_metadata(name, {"a": {"b": 1}, "c": 2})
    client.set_metadata([name, "c", "d"], 3)
    assert client.get_metadata(name) == {"a": {"b": 1}, "c": {"d": 3}}
    assert client.get_metadata([name, "a", "b"]) == 1
    client.set_metadata(name, 4)
    assert client.get_metadata([name, "c"], None) is None
    with pytest.raises(KeyError):
        client.get_metadata(name + "?")


def test_a_subscriber_gets_later_events_in_order_even_if_it_fails_on_one(client, name, caplog):
    def log():
        from whimbrel import get_client

        for number in range(20):
            get_client().log_event([name, "other"], number)

    def handle(event):
        heard.put(event[1])
        return 1 / event[1]

    heard = queue.Queue()
    client.log_event(name, "early")
    client.subscribe_topic(name, handle)
    client.submit(log).result()
    assert [heard.get(timeout=PATIENCE_S) for _ in range(20)] == list(range(20))
    assert "ZeroDivisionError" in caplog.text
    assert [message for _, message in client.get_events(name)] == ["early", *range(20)]
    assert client.get_events()[name] == client.get_events(name)
    client.unsubscribe_topic(name)
    with pytest.raises(ValueError, match="No event handler"):
        client.unsubscribe_topic(name)


def test_an_asynchronous_client_awaits_everything(cluster, name):
    async def main():
        async with Client(cluster, asynchronous=True) as client:
            async with Lock(name), await Semaphore(2), MultiLock([name]):
                assert not await Lock(name).acquire(timeout=0.01)
            items, variable, event, heard = await Queue(), Variable(), Event(), asyncio.Queue()
            waiting = asyncio.gather(items.get(), variable.get(), event.wait())
            await items.put(client.submit(abs, -1))
            await variable.set(2)
            await event.set()
            future, *rest = await waiting
            assert [await future, *rest] == [1, 2, True]
            variable.delete()
            with pytest.raises(TimeoutError):
                await variable.get(timeout=0)
            await client.publish_dataset(x=3)
            assert [await client.datasets[key] async for key in client.datasets] == [3]
            await client.unpublish_dataset("x")
            client.subscribe_topic(name, heard.put)
            await client.log_event(name, 4)
            assert (await heard.get())[1] == 4

    asyncio.run(asyncio.wait_for(main(), PATIENCE_S))


def test_a_cancel_at_any_moment_loses_no_item_and_leaves_no_lock(cluster):
    async def cancel_after(turns, waiting, unblock):
        task = asyncio.ensure_future(waiting)
        await asyncio.sleep(0)
        await unblock
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        return [] if task.cancelled() else [outcome]

    async def main():
        async with Client(cluster, asynchronous=True):
            items, lock, taken = await Queue(), Lock(), []
            for number in range(40):
                taken += await cancel_after(number % 4, items.get(), items.put(number))
                assert await lock.acquire(blocking=False)
                if await cancel_after(number % 4, lock.acquire(), lock.release()):
                    await lock.release()
            assert taken + await items.get(batch=True) == list(range(40))

    asyncio.run(asyncio.wait_for(main(), PATIENCE_S))


def test_with_no_client_an_object_loads_and_says_what_it_lacks():
    for shared, use in [(Lock("a"), Lock.acquire), (Queue("a"), Queue.qsize), (Event("a"), Event.set)]:
        with pytest.raises(RuntimeError, match="has no client"):
            use(pickle.loads(pickle.dumps(shared)))
