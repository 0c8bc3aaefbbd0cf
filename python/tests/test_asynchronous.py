"""The client on an event loop."""

import asyncio
import functools
import operator
import os

import pytest

import whimbrel
from whimbrel import Client


def inc(x):
    return x + 1


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@on_a_loop
async def test_a_client_starts_and_closes_its_own_cluster():
    client = Client(n_workers=1, dashboard_address=None, asynchronous=True)
    with pytest.raises(RuntimeError, match="await Client"):
        client.submit(inc, 1)
    assert await client is await client is client
    assert await client.submit(inc, 1) == 2
    await client.close()
    await client.close()
    assert client.status == "closed"


@on_a_loop
async def test_all_that_waits_is_awaited(cluster):
    async with Client(cluster, asynchronous=True) as client:
        futures = client.map(inc, await client.scatter([1, 2]))
        assert await client.gather({"all": futures}) == {"all": [2, 3]}
        assert await futures[0].result() == 2
        assert await whimbrel.wait(futures) == (set(futures), set())
        assert await client.submit(bytes, 2_000_000) == bytes(2_000_000)
        await client.wait_for_workers(2)
        await client.replicate(futures)
        assert set((await client.who_has(futures))[futures[0].key]) == set(await client.run(os.getpid))
        assert set(await client.nthreads()) == set(client.scheduler_info()["workers"])
        assert "finished" in await client.why(futures[0])
        await client.cancel(futures)
        assert futures[0].cancelled()


@on_a_loop
async def test_errors_are_raised_where_they_are_awaited(cluster):
    async with Client(cluster, asynchronous=True) as client:
        failed = client.submit(operator.truediv, 1, 0)
        with pytest.raises(ZeroDivisionError):
            await failed
        assert isinstance(await failed.exception(), ZeroDivisionError)
        assert await client.gather([failed], errors="skip") == []
        with pytest.raises(RuntimeError, match="StopIteration"):
            await client.submit(next, iter([]))


@on_a_loop
async def test_a_wait_leaves_the_loop_free_and_can_be_given_up(cluster):
    async with Client(cluster, asynchronous=True) as client:
        stuck = client.submit(inc, 1, resources={"absent": 1}, pure=False)
        waiter = asyncio.ensure_future(stuck)
        assert await asyncio.gather(*client.map(inc, range(50))) == list(range(1, 51))
        with pytest.raises(TimeoutError):
            await stuck.result(timeout=0.01)
        assert (waiter.done(), stuck.status) == (False, "pending")
        await stuck.cancel()
        with pytest.raises(whimbrel.FutureCancelledError):
            await waiter


@on_a_loop
async def test_async_for_over_as_completed(cluster):
    async with Client(cluster, asynchronous=True) as client:
        sequence = whimbrel.as_completed(client.map(inc, range(3)), with_results=True)
        results = []
        async for _, result in sequence:
            results.append(result)
            if result < 10:
                sequence.add(client.submit(operator.mul, result, 10))
        assert sorted(results) == [1, 2, 3, 10, 20, 30]


@on_a_loop
async def test_an_asynchronous_client_blocks_on_other_threads(cluster):
    async with Client(cluster, asynchronous=True) as client:
        assert await asyncio.to_thread(lambda: client.gather(client.map(inc, [1]))) == [2]
        assert await asyncio.to_thread(client.sync, client.gather, client.submit(inc, 2)) == 3


@on_a_loop
async def test_a_blocking_client_can_be_awaited_too(client):
    future = client.submit(inc, 1)
    assert (await future, await client.gather([future], asynchronous=True), future.result()) == (2, [2], 2)


def test_sync_runs_a_coroutine_where_the_client_is_asynchronous(client):
    async def total(count):
        return client.asynchronous, sum(await client.gather(client.map(inc, range(count))))

    assert client.sync(total, 4) == (True, 10)
    assert not client.asynchronous
    with pytest.raises(TimeoutError):
        client.sync(asyncio.Event().wait, callback_timeout="10ms")
