"""Graphs given to ``Client.get``: their forms, their order, and those that are refused."""

import collections
import operator
import os
import random
import threading
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from conftest import wait_until
from dask._task_spec import Alias, DataNode, Dict, GraphNode, List, Set, Task, TaskRef, Tuple

from whimbrel import _core

Point = collections.namedtuple("Point", "x y")


def inc(x):
    return x + 1


def collect(*args, **kwargs):
    return args, kwargs


def keys_on_cluster(client):
    return {key for keys in client.has_what().values() for key in keys}


def test_tuple_graphs_give_what_dask_gives(client):
    graph = {
        "x": 1,
        ("y", 0, 1): (inc, "x"),
        7: (operator.add, (inc, ("y", 0, 1)), 10),
        2.5: ["x", [7, "only text"], (inc, 7)],
        "alias": 7,
        "alias of alias": "alias",
        "point": (collect, Point("x", (inc, "x")), {"x"}),
        "unused": (operator.truediv, 1, 0),
    }
    keys = ["x", [("y", 0, 1), [7, 2.5]], "alias", "alias of alias", "point", "x"]
    assert repr(client.get(graph, keys)) == repr(as_lists(dask.get(graph, keys), keys))
    assert client.get(graph, ("y", 0, 1)) == 2
    assert client.get(graph, []) == []


def as_lists(results, keys):
    return list(map(as_lists, results, keys)) if isinstance(keys, list) else results


class Doubled(GraphNode):
    def __init__(self, key, source):
        self.key, self.source, self._dependencies = key, source, frozenset([source])

    def __call__(self, values):
        return 2 * values[self.source]


def test_task_objects_give_what_dask_gives(client):
    x = TaskRef("x")
    nested = List(x, Tuple(x, Set(x)), Dict(a=Alias("x"), b=DataNode(None, "x")), [x.key, slice(1, 2)])
    nodes = [
        DataNode("x", 3),
        Doubled("twice", "x"),
        Task("all", collect, nested, k=Task(None, inc, TaskRef("twice"))),
    ]
    graph = {node.key: node for node in nodes}
    assert client.get(graph, "all") == dask.get(graph, "all")


def random_tasks(rng, names, outside):
    """Each task has the one before among its inputs, so that any run of them can be fused."""
    tasks, known = [], list(outside)
    for name in names:
        inputs = [TaskRef(key) for key in (known[-1], *rng.choices(known, k=rng.randrange(3)))]
        tasks.append(Task(name, lambda parts, salt: hash((*parts, salt)), List(*inputs), salt=rng.random()))
        known.append(name)
    return tasks


@pytest.mark.parametrize("seed", range(10))
def test_fused_tasks_give_what_their_parts_give(client, seed):
    rng = random.Random(seed)
    roots = {("root", seed, i): DataNode(("root", seed, i), i) for i in range(3)}
    tasks = random_tasks(rng, [("step", seed, i) for i in range(12)], roots)
    last = tasks[-1].key
    expected = dask.get(roots | {task.key: task for task in tasks}, last)
    for _ in range(4):
        count = rng.randrange(2, 4)
        tasks[-count:] = [Task.fuse(*tasks[-count:])]
    assert client.get(roots | {task.key: task for task in tasks}, last) == expected


def test_a_fused_task_runs_each_part_once_and_frees_it_after_its_last_use(client):
    def part():
        import weakref

        made = threading.Event()
        return made, weakref.ref(made)

    fused = Task.fuse(
        Task("part", part),
        Task("same", lambda a, b: (a is b, a[1]), TaskRef("part"), TaskRef("part")),
        Task("freed", lambda same: (same[0], same[1]() is None), TaskRef("same")),
    )
    assert client.get({"freed": fused}, "freed") == (True, True)


def test_no_task_sees_what_another_did_to_an_object_that_they_share(client):
    def grow(items):
        items.append(0)
        return len(items)

    small, large, held = [], [0.5] * 1000, partial(grow, [])
    graph = {}
    for i in range(20):
        graph["small", i] = Task(("small", i), grow, small)
        graph["large", i] = Task(("large", i), grow, large)
        graph["held", i] = Task(("held", i), held)
    assert client.get(graph, list(graph)) == [1, 1001, 1] * 20


class CountsPicklings:
    count = 0

    def __init__(self, size):
        self.padding = bytes(size)

    def __call__(self, *_):
        return len(self.padding)

    def __getstate__(self):
        CountsPicklings.count += 1
        return vars(self)


@pytest.mark.parametrize("size", [0, 10_000, 1_000_000])
def test_an_object_that_tasks_share_is_not_pickled_for_each(client, size):
    CountsPicklings.count, shared = 0, CountsPicklings(size)
    graph = {("sized", i): (shared, i + 0.5, shared) for i in range(100)}
    assert client.get(graph, list(graph)) == [size] * 100
    assert CountsPicklings.count <= 2


@pytest.mark.parametrize("pure", [True, False])
def test_futures_in_a_graph_stand_for_their_results(client, pure):
    ten = client.submit(inc, 9, pure=pure)
    graph = {"a": ten, "b": (sum, [ten, "a"]), "c": Task("c", operator.add, ten, TaskRef("b")), ten.key: ten}
    assert client.get(graph, ["a", "b", "c", ten.key]) == [10, 20, 30, 10]
    assert ten.result() == 10


def test_a_key_that_the_client_holds_is_not_computed_again(client):
    held = client.get({"drawn": (random.random,)}, "drawn", sync=False)
    graph = {"never": (operator.truediv, 1, 0), "drawn": (abs, "never"), "next": (inc, "drawn")}
    assert client.get(graph, "next") == held.result() + 1


def test_a_key_is_free_again_once_its_result_was_returned_or_raised(client):
    with pytest.raises(ZeroDivisionError) as _kept:
        client.get({"x": 0, "y": (operator.truediv, 1, "x")}, "y")
    for x in (1, 2, 4):
        assert client.get({"x": x, "y": (operator.truediv, 1, "x")}, "y") == 1 / x


def test_only_outputs_stay_on_the_cluster_and_under_their_own_keys(client):
    graph = {("in", i): (np.ones, 1000) for i in range(50)}
    graph |= {"inner": (sum, list(graph)), "out": "inner"}
    out = client.get(graph, "out", sync=False)
    assert (out.key, out.result()[0]) == ("out", 50)
    wait_until(lambda: keys_on_cluster(client) == {"out"})


@pytest.mark.parametrize(
    ("failing", "error"), [((operator.truediv, 1, 0), ZeroDivisionError), ((id, threading.Lock()), TypeError)]
)
def test_a_failure_reaches_only_what_depends_on_it(client, failing, error):
    graph = {"bad": failing, "after bad": (inc, "bad"), "good": (os.getpid,), "after good": (inc, "good")}
    bad, good = client.get(graph, ["after bad", "after good"], sync=False)
    assert isinstance(bad.exception(), error)
    assert good.result() > 0


@pytest.mark.parametrize(
    "cycle", [{"a": (inc, "b"), "b": (inc, "a")}, {"a": "b", "b": "a"}, {"a": (inc, "a")}]
)
def test_a_cycle_is_refused_by_name(client, cycle):
    with pytest.raises(RuntimeError, match=r"Cycle.*: 'a' needs .*'a'$"):
        client.get({**cycle, "top": (inc, "a")}, "top")


def test_a_missing_key_is_refused_by_name(client):
    with pytest.raises(KeyError, match=r"\('gone', 1\), which 'top' needs"):
        client.get({"top": Task("top", inc, TaskRef(("gone", 1)))}, "top")
    with pytest.raises(KeyError, match="'absent' is neither"):
        client.get({"x": 1}, "absent")


def test_a_key_of_the_wrong_type_is_refused(client):
    with pytest.raises(TypeError, match="not b'x'"):
        client.get({b"x": 1}, b"x")


def chain(length):
    tasks = [Task(("link", i + 1), abs, TaskRef(("link", i))) for i in range(length)]
    return {("link", 0): DataNode(("link", 0), -1)} | {task.key: task for task in tasks}


@pytest.mark.timeout(600)
def test_a_long_chain_overflows_no_stack(client):
    assert client.get(chain(1_000_000), ("link", 1_000_000)) == 1


def test_a_long_chain_fused_into_one_task_overflows_no_stack(client):
    fused = Task.fuse(*chain(50_000).values())
    assert client.get({fused.key: fused}, fused.key) == 1


def most_results_alive(*arrays):
    """If one slot ran the tasks in the order in which they are submitted."""
    keys = [key for array in arrays for key in dask.core.flatten(array.__dask_keys__())]
    graph = dask._task_spec.convert_legacy_graph(
        dask.utils.ensure_dict(dask.highlevelgraph.HighLevelGraph.merge(*(a.dask for a in arrays)))
    )

    def inputs_of(key):
        inputs = set()
        for source in graph[key].dependencies:
            inputs |= inputs_of(source) if isinstance(graph[source], Alias) else {source}
        return inputs

    order = _core.order_graph(graph, keys)
    last_use = {source: key for key in order for source in inputs_of(key)}
    alive, most = set(), 0
    for key in order:
        assert inputs_of(key) <= alive
        alive.add(key)
        most = max(most, len(alive))
        alive -= {source for source in inputs_of(key) if last_use[source] == key}
    return most


def noise(*blocks):
    return da.random.default_rng().random(tuple(2 * count for count in blocks), chunks=2)


def three_means(u, v):
    return (u * u).mean(), (v * v).mean(), (u * v).mean()


def from_one_handle():
    handle = dask.delayed(object)()
    return noise(1000).map_blocks(lambda block, _: block, handle, dtype=float)


ORDERS = {
    "sum": lambda: [noise(1000).sum()],
    "transpose": lambda: [((x := noise(30, 30)) + x.T).sum()],
    "three means": lambda: three_means(noise(1000), noise(1000)),
    "three means from shared handles": lambda: three_means(from_one_handle(), from_one_handle() + 1),
    "overlap": lambda: [noise(1000).map_overlap(abs, depth=1, boundary="none").sum()],
}


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_keeps_few_of_a_thousand_blocks_alive(name):
    assert most_results_alive(*ORDERS[name]()) < 70
