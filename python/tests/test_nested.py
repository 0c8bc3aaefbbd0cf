"""Tasks that submit tasks, and what else a task can do through its worker."""

import asyncio
import pickle
import sys
import time

import pytest
from conftest import wait_until

from whimbrel import Client, Event, Reschedule, get_client, get_worker, rejoin, secede, worker_client


@pytest.fixture(scope="module", params=[True, False], ids=["process", "threads"])
def single(request):
    """One slot, and one unit of one resource."""
    options = {"n_workers": 1, "threads_per_worker": 1, "resources": {"key": 1}, "dashboard_address": None}
    with Client(processes=request.param, set_as_default=False, **options) as client:
        yield client


def fib(n):
    if n < 2:
        return n
    with worker_client() as client:
        return sum(client.gather(client.map(fib, [n - 1, n - 2])))


def test_recursion_works_on_a_single_slot(single):
    assert single.submit(fib, 12).result(60) == 144


def test_secede_and_rejoin_let_a_task_wait_for_another(single):
    def outer():
        inner = get_client().submit(abs, -5)
        secede()
        value = inner.result()
        rejoin()
        return value

    assert single.submit(outer).result(60) == 5


@pytest.mark.parametrize("ending", ["return", "raise", "cancel", "seceded"])
def test_resources_and_slots_come_back_however_the_task_ends(single, ending):
    def outer():
        if ending == "seceded":
            return secede()
        with worker_client():
            Event(ending).set()
            if ending == "raise":
                raise KeyError(ending)
            while ending == "cancel":
                time.sleep(0.01)

    future = single.submit(outer, resources={"key": 1}, pure=False)
    if ending == "cancel":
        assert Event(ending, client=single).wait(60)
        future.cancel()
    wait_until(future.done)
    assert future.status == {"raise": "error", "cancel": "cancelled"}.get(ending, "finished")
    assert single.submit(abs, -1, resources={"key": 1}, pure=False).result(60) == 1


def test_cancelling_a_task_that_waits_for_another_spares_its_executor(single):
    def outer():
        get_worker().survives = True
        never = get_client().submit(abs, -1, resources={"absent": 1})
        Event("waits").set()
        never.result()

    future = single.submit(outer)
    assert Event("waits", client=single).wait(60)
    future.cancel()
    assert single.submit(lambda: get_worker().survives).result(60)


def test_too_many_waiting_tasks_raise_and_do_not_hang():
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        client.run(lambda: setattr(sys.modules["whimbrel._executor.threads"], "MOST_SECEDED", 3))
        with pytest.raises(RuntimeError, match="have seceded already"):
            client.submit(fib, 10).result(60)


def test_a_tasks_client_is_shared_and_is_not_the_users_default(single):
    ids = {single.submit(lambda: get_client().id, pure=False).result() for _ in range(2)}
    assert len(ids) == 1
    assert single.id not in ids
    with pytest.raises(ValueError, match="No clients found"):
        get_client()


def test_a_task_that_closes_the_client_spoils_nothing(single):
    single.submit(lambda: get_client().close()).result()
    assert single.submit(fib, 3).result(60) == 2


def test_a_collection_computed_in_a_task_runs_on_the_cluster():
    def outer():
        import dask

        return dask.delayed(lambda: get_worker().get_current_task())(dask_key_name="inner").compute()

    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        assert client.submit(outer).result(60) == "inner"


def test_a_pickled_future_works_inside_a_task(client):
    future = client.submit(abs, -3)
    assert client.submit(lambda data: pickle.loads(data).result(), pickle.dumps(future)).result(60) == 3


def test_the_client_of_an_async_task_is_awaited(single):
    async def outer():
        await asyncio.sleep(0)
        get_worker().log_event("from the loop", 1)
        return await get_client().gather(await get_client().scatter([1, 2]))

    assert single.submit(outer).result(60) == [1, 2]
    wait_until(lambda: single.get_events("from the loop"))


def test_worker_client_is_refused_outside_a_task():
    with pytest.raises(ValueError, match="No worker found"), worker_client():
        pass


def test_a_rescheduled_task_runs_on_another_worker(client):
    def picky(refused):
        if get_worker().address == refused:
            raise Reschedule
        return get_worker().address

    first, second = client.nthreads()
    assert client.gather([client.submit(picky, first), client.submit(picky, second)]) == [second, first]


def test_rescheduling_uses_no_retry(single):
    def third_time():
        worker = get_worker()
        worker.tries = getattr(worker, "tries", 0) + 1
        if worker.tries < 3:
            raise Reschedule
        return worker.tries

    assert single.submit(third_time, resources={"key": 1}).result(60) == 3


def test_a_worker_logs_events_under_its_address(single):
    address = single.submit(lambda: get_worker().log_event("seen", {"n": 1}) or get_worker().address).result()
    assert [message for _, message in single.get_events("seen")] == [{"n": 1, "worker": address}]
