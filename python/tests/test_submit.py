"""Making tasks and getting their results: submit, map, gather, scatter, and their bad input."""

import collections
import inspect
import operator
import os
import threading
import traceback
import uuid

import numpy as np
import pytest
from conftest import wait_until

import whimbrel

Pair = collections.namedtuple("Pair", "left right")


def inc(x):
    return x + 1


def test_lambdas_closures_and_keywords(client):
    offset = 10
    assert client.submit(lambda x, scale: (x + offset) * scale, 1, scale=2).result() == 22
    assert client.gather(client.map(lambda x, y, z: x + y + z, range(3), [5, 6, 7, 8], z=100)) == [
        105,
        107,
        109,
    ]


def test_futures_nested_in_arguments_stand_for_their_results(client):
    one, two = client.map(inc, [0, 1])
    echoed = client.submit(
        lambda *args, **kwargs: (args, kwargs), one, [two, {"k": (one, {two})}], last=[two]
    )
    assert echoed.result() == ((1, [2, {"k": (1, {2})}]), {"last": [2]})


def test_a_long_chain_and_a_tree_give_the_serial_answer(client):
    chain = 0
    for _ in range(2000):
        chain = client.submit(inc, chain, pure=False)
    level = client.map(inc, range(1024))
    while len(level) > 1:
        level = client.map(operator.add, level[::2], level[1::2])
    assert client.gather([chain, level[0]]) == [2000, 1024 * 1025 // 2]


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_map_keeps_its_order_across_chunks(client, batch_size):
    assert client.gather(client.map(inc, range(3000), batch_size=batch_size)) == list(range(1, 3001))


def test_map_takes_generators_and_nothing(client):
    assert client.gather(client.map(inc, (i for i in range(3)))) == [1, 2, 3]
    assert client.map(inc, []) == client.gather([]) == []


def test_map_sends_each_state_of_a_buffer_that_a_generator_refills(client):
    def refill(buffer):
        for value in range(3):
            buffer[:] = value
            yield buffer

    assert client.gather(client.map(np.max, refill(np.empty(100_000)))) == [0, 1, 2]


def test_equal_calls_share_a_task_unless_they_are_impure(client):
    def draw(_):
        return uuid.uuid4()

    first, second, (mapped,) = client.submit(draw, 1), client.submit(draw, 1), client.map(draw, [1])
    assert first.key == second.key == mapped.key != client.submit(draw, 2).key
    assert first.key.startswith("draw-")
    assert len(set(client.gather([first, second, mapped]))) == 1
    assert len(set(client.gather(client.map(draw, [1] * 5, pure=False)))) == 5


@pytest.mark.parametrize("key", ["name", "it's", 7, 0, 1.5, ("x", 0, 1), ("é'\\", (1,), -2.0), 2**70])
def test_a_given_key_comes_back_from_the_scheduler_as_it_was(client, key):
    future = client.submit(inc, 1, key=key)
    assert (future.key, future.result()) == (key, 2)
    assert client.who_has([future])[key]
    assert whimbrel.Future(key, client).result() == 2


def test_numpy_scalars_in_a_key_name_the_same_task(client):
    future = client.submit(inc, 1, key=("block", np.int64(3)))
    assert whimbrel.Future(("block", 3), client).result() == future.result() == 2


def test_map_takes_a_prefix_or_a_list_of_keys(client):
    assert all(future.key.startswith("row-") for future in client.map(inc, range(3), key="row"))
    assert [future.key for future in client.map(inc, range(2), key=["a", ("b", 1)])] == ["a", ("b", 1)]
    with pytest.raises(ValueError, match="1 keys for 2 rows"):
        client.map(inc, range(2), key=["a"])


def test_text_is_never_taken_for_a_key(client):
    named = client.submit(inc, 1, key="x")
    assert client.submit(str.upper, "x").result() == "X"
    assert client.gather(["x", named]) == ["x", 2]


def test_a_key_that_is_reused_for_another_task_warns(client):
    first = client.submit(inc, 1, key="reused")
    assert first.result() == 2
    with pytest.warns(UserWarning, match="reused") as caught:
        assert client.submit(inc, 5, key="reused").result() == 2
    assert caught[0].filename == __file__


def test_gather_keeps_the_shape_of_its_argument(client):
    one, two = client.map(inc, [0, 1])
    nested = {"a": [one, (two, "text")], "b": Pair(one, {two}), "c": collections.OrderedDict(k=one)}
    result = client.gather(nested)
    assert result == {"a": [1, (2, "text")], "b": Pair(1, {2}), "c": {"k": 1}}
    assert (type(result["b"]), type(result["c"])) == (Pair, collections.OrderedDict)
    assert (client.gather(one), client.gather(5), list(client.gather(iter([one, two])))) == (1, 5, [1, 2])


def test_gather_raises_the_first_failure_without_waiting_for_the_rest(client):
    stuck = client.submit(inc, 1, resources={"absent": 1})
    with pytest.raises(ZeroDivisionError):
        client.gather([stuck, client.submit(operator.truediv, 1, 0)])


def test_gather_can_skip_failures(client):
    futures = client.map(operator.truediv, [4, 4, 4], [1, 0, 2])
    assert client.gather(futures, errors="skip") == [4, 2]
    assert client.gather(dict(enumerate(futures)), errors="skip") == {0: 4, 1: None, 2: 2}


@pytest.mark.parametrize("size", [10, 10_000, 2_000_000])
def test_arrays_of_any_size_arrive_writable_and_apart(client, size):
    future = client.submit(np.arange, size)
    first, second = client.gather([future, future])
    first[0] = -1
    assert (second == np.arange(size)).all()
    assert future.result()[0] == 0


def test_a_large_argument_that_rows_share(client):
    table = np.arange(500_000)
    futures = client.map(lambda i, table: int(table[i]), range(20), table=table)
    assert client.gather(futures) == list(range(20))


def test_scatter_mirrors_its_container(client):
    assert client.scatter(5).result() == 5
    for data in ([1, 2], (1, 2), {1, 2}, Pair(1, 2), [], {"a": 1, ("b", 0): 2}):
        futures = client.scatter(data)
        assert type(futures) is type(data)
        assert client.gather(futures) == data
    assert client.scatter({"named": 1})["named"].key == "named"
    assert client.submit(sum, client.scatter(range(4))).result() == 6


def test_scatter_hashes_values_unless_told_not_to(client):
    first, second = client.scatter(["same", "same"])
    assert first.key == second.key
    assert first.key.startswith("str-")
    assert len({future.key for future in client.scatter(["same", "same"], hash=False)}) == 2


def test_scatter_places_values_where_it_is_told(client):
    addresses = sorted(client.nthreads())
    everywhere = client.scatter(np.ones(300_000), broadcast=True)
    there = client.scatter(["a", "b"], workers=addresses[1])
    twice = client.scatter("c", broadcast=2)
    holders = client.who_has([everywhere, there, twice])
    assert sorted(holders[everywhere.key]) == sorted(holders[twice.key]) == addresses
    assert [holders[future.key] for future in there] == [(addresses[1],)] * 2
    with pytest.raises(TimeoutError, match=r"no worker among.*nobody"):
        client.scatter(1, workers="nobody", timeout=0)


def test_workers_restricts_a_task_or_only_guides_it(client):
    for address, pid in client.run(os.getpid).items():
        assert set(
            client.gather(client.map(lambda _: os.getpid(), range(9), workers=address, pure=False))
        ) == {pid}
    assert client.submit(inc, 1, workers="nobody", allow_other_workers=True).result() == 2


def test_higher_priority_starts_first(client, tmp_path):
    def note(name, _):
        with (tmp_path / "order").open("a") as file:
            file.write(name)

    def wait_for_gate():
        import time

        while not (tmp_path / "gate").exists():
            time.sleep(0.01)

    address = min(client.nthreads())
    gate = client.submit(wait_for_gate, workers=address)
    futures = [client.submit(note, str(rank), gate, priority=rank, workers=address) for rank in (1, 3, 2)]
    client.nthreads()
    (tmp_path / "gate").touch()
    client.gather(futures)
    assert (tmp_path / "order").read_text() == "321"


def flaky(path, failures):
    with open(path, "a") as file:
        file.write(".")
    if os.path.getsize(path) <= failures:
        raise OSError("not yet")
    return "done"


def test_retries_run_a_task_again_and_so_does_retry(client, tmp_path):
    assert client.submit(flaky, tmp_path / "a", 2, retries=2).result() == "done"
    failed = client.submit(flaky, tmp_path / "b", 2, retries=1)
    consumer = client.submit(str.upper, failed)
    assert isinstance(consumer.exception(), OSError)
    consumer.retry()
    assert client.gather([consumer, failed]) == ["DONE", "done"]


def test_an_error_arrives_with_its_type_cause_and_remote_traceback(client):
    def parse(row):
        try:
            return {}[row]
        except KeyError as error:
            raise ValueError(f"bad row {row}") from error

    failed = client.submit(parse, 3)
    for future in (failed, client.submit(inc, failed)):
        with pytest.raises(ValueError, match="bad row 3") as caught:
            future.result()
        assert isinstance(caught.value.__cause__, KeyError)
        assert "in parse" in "".join(traceback.format_exception(caught.value))
        assert "parse" in [frame.name for frame in traceback.extract_tb(future.traceback())]
        assert (future.status, future.done(), future.cancelled()) == ("error", True, False)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, StopIteration, GeneratorExit, BaseException])
def test_a_task_that_raises_anything_at_all_runs_once(client, tmp_path, kind):
    def fail():
        with (tmp_path / "runs").open("a") as file:
            file.write(".")
        raise kind("why")

    future = client.submit(fail)
    for get in (future.result, lambda: client.gather([future]), lambda: client.gather({"k": future})):
        with pytest.raises(kind, match="why"):
            get()
    assert (tmp_path / "runs").read_text() == "."


def test_what_will_not_pickle_ends_its_own_future(client):
    lock = threading.Lock()
    for future in (
        client.submit(lambda: lock),
        client.submit(inc, lock),
        client.submit(inc, x=lock, key="k"),
    ):
        for affected in (future, client.submit(inc, future)):
            with pytest.raises(TypeError, match="lock"):
                affected.result()
        assert "lock" in client.why(future)
    assert [future.status for future in client.map(lambda x: lock, range(2))] == ["error"] * 2


def test_in_map_only_the_row_that_will_not_pickle_fails(client):
    futures = client.map(str, [1, threading.Lock(), 3])
    assert (futures[0].result(), futures[2].result()) == ("1", "3")
    assert "lock" in str(futures[1].exception())


def test_a_value_that_will_not_load_fails_where_it_arrives(client):
    class Bomb:
        def __reduce__(self):
            return int, ("not a number",)

    made = client.submit(lambda: Bomb())
    for future in (made, client.submit(repr, made), client.submit(repr, Bomb())):
        with pytest.raises(ValueError, match="not a number"):
            future.result()
    assert client.submit(inc, 1).result() == 2


def test_a_result_that_will_not_pickle_serves_tasks_and_fails_the_client(client):
    lock = client.submit(threading.Lock)
    assert client.submit(lambda lock: lock.locked(), lock).result() is False
    with pytest.raises(TypeError, match="lock"):
        lock.result()


def test_an_exception_that_will_not_pickle_still_names_itself(client):
    def fail():
        raise ValueError("the cause", threading.Lock())

    with pytest.raises(Exception, match="the cause"):
        client.submit(fail).result()


def test_a_rust_function_that_no_worker_has_is_named(client):
    function = whimbrel.native("no_such_function")
    with pytest.raises(LookupError, match="no_such_function"):
        client.submit(function, 1).result()
    with pytest.raises(TypeError, match=r"Client\.submit"):
        function(1)


def test_a_task_may_start_its_own_processes(client):
    def square_apart(numbers):
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, numbers)

    assert client.submit(square_apart, [-1, -2]).result() == [1, 2]


def test_results_that_nobody_holds_are_freed(client):
    futures = client.map(inc, range(7000, 7010))
    keys = {future.key for future in futures}
    whimbrel.wait(futures)

    def stored():
        return keys & {key for held in client.has_what().values() for key in held}

    assert stored() == keys
    futures[0].release()
    assert stored() == keys - {futures[0].key}
    del futures
    wait_until(lambda: not stored())


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda c: c.submit(5), TypeError, "callable"),
        (lambda c: c.map(5, [1]), TypeError, "callable"),
        (lambda c: c.map(inc), TypeError, "iterable"),
        (lambda c: c.map(inc, 5), TypeError, "iterable"),
        (lambda c: c.submit(inc, 1, key=["a"]), TypeError, "a key is"),
        (lambda c: c.submit(inc, 1, retries=-1), ValueError, "retries=-1"),
        (lambda c: c.submit(inc, 1, priority="high"), TypeError, "priority='high'"),
        (lambda c: c.submit(inc, 1, resources={"GPU": "one"}), ValueError, "resources="),
        (lambda c: c.submit(inc, 1, resources={"GPU": -1}), ValueError, "resources="),
        (lambda c: c.submit(inc, 1, workers=[object()]), TypeError, "workers="),
        (lambda c: c.submit(inc, 1, allow_other_workers=True), ValueError, "without workers="),
        (lambda c: c.gather([], errors="ignore"), ValueError, "errors='ignore'"),
        (lambda c: c.scatter(threading.Lock()), TypeError, "lock"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(client, call, kind, words):
    with pytest.raises(kind, match=words):
        call(client)


def test_signatures_can_be_read():
    parameters = inspect.signature(whimbrel.Client.submit).parameters
    assert list(parameters)[:4] == ["self", "func", "args", "key"]
    assert (parameters["pure"].default, parameters["priority"].default) == (True, 0)
    assert list(inspect.signature(whimbrel.Future).parameters) == ["key", "client"]
