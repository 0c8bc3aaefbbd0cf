"""A future's own methods, and waiting for many: wait, as_completed and fire_and_forget."""

import concurrent.futures
import gc
import operator
import os
import pickle
import queue
import threading
import weakref
from unittest import mock

import pytest
from conftest import wait_until

import whimbrel
from whimbrel import as_completed, wait


def inc(x):
    return x + 1


def stuck(client):
    """A future that stays pending, since no worker has what it needs."""
    return client.submit(inc, 0, resources={"absent": 1}, pure=False)


def test_a_future_shows_how_it_stands(client):
    pending, finished = stuck(client), client.submit(inc, 1)
    assert (finished.exception(), finished.traceback()) == (None, None)
    assert (pending.status, pending.done(), pending.type) == ("pending", False, None)
    assert (finished.status, finished.done(), finished.client) == ("finished", True, client)
    assert repr(pending) == f"<Future: pending, key: {pending.key}>"
    assert repr(finished) == f"<Future: finished, type: int, key: {finished.key}>"
    large = client.submit(bytes, 100_000)
    wait(large)
    assert large.type is bytes


@pytest.mark.parametrize("method", ["result", "exception", "traceback"])
@pytest.mark.parametrize("timeout", [0, 0.01, "10ms"])
def test_a_timeout_ends_the_wait_and_not_the_task(client, method, timeout):
    future = stuck(client)
    with pytest.raises(TimeoutError):
        getattr(future, method)(timeout=timeout)
    assert future.status == "pending"


def test_cancel_ends_a_future_and_its_consumers_and_spares_its_inputs(client):
    source = stuck(client)
    middle = client.submit(inc, source)
    consumer = client.submit(inc, middle)
    middle.cancel(reason="obsolete", msg="the data changed")
    assert (middle.cancelled(), middle.done(), middle.exception()) == (True, True, None)
    with pytest.raises(concurrent.futures.CancelledError, match=r"obsolete.*the data changed"):
        middle.result()
    for affected in (consumer, client.submit(inc, middle)):
        with pytest.raises(whimbrel.FutureCancelledError, match=f"^{affected.key} was cancelled"):
            affected.result()
    assert "cancelled" in client.why(middle)
    assert source.status == "pending"


def test_a_cancelled_call_can_be_submitted_again(client):
    first = client.submit(inc, 41)
    first.cancel()
    assert client.submit(inc, 41).result() == 42
    assert first.cancelled()


def test_a_future_pickles_by_key_and_serves_another_client(client, cluster):
    future = client.submit(inc, 1, pure=False)
    copy = pickle.loads(pickle.dumps(future))
    assert (copy.key, copy.status) == (future.key, None)
    with whimbrel.Client(cluster) as other:
        assert other.submit(inc, copy).result() == 3
        assert copy.client is other
        assert other.submit(inc, future).result() == 3


def test_a_key_that_no_task_has_is_named(client):
    with pytest.raises(LookupError, match="never-made"):
        whimbrel.Future("never-made", client).result()


def test_a_task_gets_a_client_with_its_workers_secret(client):
    def nested(x):
        with mock.patch.dict(os.environ, WHIMBREL_SECRET="another"):
            inner = whimbrel.get_client()
        return inner is whimbrel.get_client(), inner.scatter(x).result(), len(inner.nthreads())

    assert client.submit(nested, 5).result() == (True, 5, 2)


def test_a_future_in_a_closure_stays_a_future(client):
    future = client.submit(inc, 1, pure=False)
    assert client.submit(lambda: future.result() + 1).result() == 3
    assert client.submit(lambda: future).result().result() == 2


def test_a_closed_client_and_its_futures_are_freed(cluster):
    with whimbrel.Client(cluster) as client:
        client.kept = client.map(inc, range(3))
        client.gather(client.kept)
    alive = weakref.ref(client)
    del client.kept, client
    gc.collect()
    assert alive() is None


def test_a_future_takes_attributes_and_is_collected_in_a_cycle(client):
    future = client.submit(inc, 1)
    future.itself = future
    alive = weakref.ref(future)
    del future
    gc.collect()
    assert alive() is None


def test_dask_takes_a_future_for_a_reference_to_its_task(client):
    from dask._task_spec import Task, TaskRef
    from dask.tokenize import tokenize

    future = client.submit(inc, 1)
    assert isinstance(future, TaskRef) and isinstance(future, whimbrel.Future)
    assert Task("t", inc, future).dependencies == {future.key}
    assert tokenize(future) == tokenize(future) != tokenize(client.submit(inc, 2))
    assert whimbrel.futures_of({"t": Task("t", inc, future)}) == [future]


def test_dask_annotations_apply_to_submit(client):
    import dask

    with dask.annotate(resources={"absent": 1}):
        future = client.submit(inc, 1, pure=False)
    assert "absent" in client.why(future)


def test_callbacks_run_apart_for_every_kind_of_end(client, caplog):
    ended = queue.Queue()
    futures = [client.submit(inc, 1), client.submit(operator.truediv, 1, 0), stuck(client)]
    futures[0].add_done_callback(lambda future: 1 / 0)
    for future in futures:
        future.add_done_callback(lambda future: ended.put((future.status, threading.current_thread())))
    futures[2].cancel()
    statuses, threads = zip(*(ended.get() for _ in futures), strict=True)
    assert sorted(statuses) == ["cancelled", "error", "finished"]
    assert threading.current_thread() not in threads
    assert "ZeroDivisionError" in caplog.text


def test_wait_returns_what_is_done_and_what_is_not(client):
    finished, failed, pending = client.submit(inc, 1), client.submit(operator.truediv, 1, 0), stuck(client)
    assert wait({"a": [finished], "b": failed}) == ({finished, failed}, set())
    assert wait([pending, finished], return_when="FIRST_COMPLETED") == ({finished}, {pending})
    assert wait([]) == (set(), set())
    with pytest.raises(TimeoutError):
        wait([pending, finished], timeout=0.01)
    with pytest.raises(TypeError, match=r"wait\(\[x, y\]\)"):
        wait(finished, failed)
    pending.cancel(reason="obsolete")
    with pytest.raises(whimbrel.FuturesCancelledError, match="obsolete"):
        wait([pending, finished])


def test_as_completed_yields_in_order_of_ending_and_takes_more(client):
    last, first = stuck(client), client.submit(inc, 1)
    sequence = as_completed([last, first, first])
    assert [next(sequence), next(sequence)] == [first, first]
    assert (sequence.count(), sequence.has_ready()) == (1, False)
    sequence.add(added := client.submit(inc, 2))
    assert next(sequence) is added
    last.cancel()
    assert list(sequence) == [last]
    assert sequence.is_empty()


def test_as_completed_with_results(client):
    futures = client.map(bytes, [1, 100_000])
    assert dict(as_completed(futures, with_results=True)) == {
        futures[0]: bytes(1),
        futures[1]: bytes(100_000),
    }
    failed, cancelled = client.submit(operator.truediv, 1, 0), stuck(client)
    cancelled.cancel()
    with pytest.raises(ZeroDivisionError):
        list(as_completed([failed], with_results=True))
    results = dict(as_completed([failed, cancelled], with_results=True, raise_errors=False))
    assert results[failed][0] is ZeroDivisionError
    assert isinstance(results[cancelled], whimbrel.CancelledError)


def test_as_completed_in_batches_with_a_timeout_and_cleared(client):
    futures = client.map(inc, range(200))
    batches = list(as_completed(futures, with_results=True).batches())
    assert sorted(result for batch in batches for _, result in batch) == list(range(1, 201))
    sequence = as_completed([stuck(client)], timeout="10ms")
    with pytest.raises(TimeoutError, match="1 futures left"):
        next(sequence)
    sequence.clear()
    assert list(sequence) == []


def test_threads_can_share_one_as_completed(client):
    futures = client.map(inc, range(2000), pure=False)
    sequence = as_completed(futures)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(list, [sequence] * 4))
    assert sorted(id(future) for share in shares for future in share) == sorted(map(id, futures))


def test_threads_can_share_one_client(client):
    def chain(start):
        return [client.submit(inc, start + i).result() for i in range(100)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chain, range(4))) == [list(range(i + 1, i + 101)) for i in range(4)]


def test_a_forgotten_task_outlives_its_client(cluster, tmp_path):
    def copy_when_ready():
        import time

        while not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return tmp_path / "done"

    with whimbrel.Client(cluster) as client:
        whimbrel.fire_and_forget(client.submit(lambda path: path.touch(), client.submit(copy_when_ready)))
    (tmp_path / "gate").touch()
    wait_until((tmp_path / "done").exists)
