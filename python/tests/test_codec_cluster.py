"""What serialisation promises, seen through a cluster."""

import collections
import dataclasses

import numpy as np

import whimbrel

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    inside: object


def test_futures_in_containers_become_their_results(client):
    one, two = client.map(abs, [-1, -2])
    large = np.arange(20_000)
    nested = [one, (two, {one, two}), {"a": Pair(one, [two, large])}, collections.OrderedDict(b=two)]
    plain, pairs, named, ordered = client.submit(
        lambda arg, *, k: [*arg[:-1], k], nested, k=nested[-1]
    ).result()
    assert (plain, pairs, ordered) == (1, (2, {1, 2}), {"b": 2})
    assert (type(named["a"]).__name__, named["a"].left, named["a"].right[0]) == ("Pair", 1, 2)
    np.testing.assert_array_equal(named["a"].right[1], large)


def test_a_future_in_another_object_arrives_as_a_future(client):
    one = client.submit(abs, -1)
    whimbrel.wait(one)
    assert client.submit(lambda box: box.inside.key, Box(one)).result() == one.key


def test_a_container_that_holds_a_future_and_itself_fails_its_own_task(client):
    cycle = [client.submit(abs, -1)]
    cycle.append(cycle)
    assert "contains itself" in str(client.submit(len, cycle).exception())


def test_a_write_to_an_input_never_alters_the_stored_result(client):
    def overwrite(array):
        before = array.sum()
        array[:] = 7
        return before

    for size in (10, 10_000_000):
        stored = client.submit(np.ones, size)
        assert client.gather(client.map(overwrite, [stored] * 4, pure=False)) == [size] * 4
        assert overwrite(stored.result()) == overwrite(stored.result()) == size


def test_a_view_keeps_its_memory_after_the_result_is_released(client):
    view = client.submit(np.full, 1_000_000, 1).result()[-5:]
    for fill in range(2, 12):
        assert client.submit(np.full, 1_000_000, fill).result()[-1] == fill
    assert view.tolist() == [1] * 5


def test_a_value_of_over_two_gigabytes_reaches_another_worker_and_the_client(client):
    def make():
        array = np.zeros(2_500_000_000, "u1")
        array[[0, 2**31, -1]] = 1, 2, 3
        return {"large": array, "after": np.arange(3)}

    def marks(value):
        return value["large"][[0, 2**31, -1]].tolist(), value["after"].tolist()

    first, second = client.nthreads()
    value = client.submit(make, workers=first)
    assert client.submit(marks, value, workers=second).result() == ([1, 2, 3], [0, 1, 2])
    assert marks(value.result()) == ([1, 2, 3], [0, 1, 2])
