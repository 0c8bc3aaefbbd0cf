"""Shuffles and rechunks on a cluster: every way of asking for one, too little memory, and a lost worker."""

import os
import signal
import time

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import wait_until
from dask.graph_manipulation import bind, clone
from shuffle_cases import CASES, assert_same_rows, make_table

import whimbrel

MB = 10**6


@pytest.mark.parametrize("case", CASES)
def test_on_one_host(client, case):
    case()


def layers_of(collection):
    graph = collection.optimize().dask if hasattr(collection, "expr") else collection.dask
    return {dask.utils.key_split(key) for key in graph}


def check_every_kind(**keyword):
    """Each kind of collection must use our graph, and give the right answer."""
    method = next(iter(keyword.values()), None)
    table = make_table()[["key", "value"]]
    frame = dd.from_pandas(table, 5)
    frames = [
        (frame.shuffle("key", **keyword), table),
        (frame.merge(frame, on="value", broadcast=False, **keyword), table.merge(table, on="value")),
        (frame.set_index("key", **keyword), table.set_index("key")),
        (frame.sort_values("key", **keyword), table),
        (frame.drop_duplicates("key", split_out=2, **keyword), table.drop_duplicates("key")),
    ]
    for lazy, expected in frames:
        assert any(layer.startswith("split-stagedshuffle") for layer in layers_of(lazy))
        assert_same_rows(lazy.compute(), expected, index=False)

    bag = db.range(9, 3).groupby(lambda n: n % 2, shuffle=method)
    assert "split-groupby" in layers_of(bag)
    assert dict(bag.compute()) == {0: [0, 2, 4, 6, 8], 1: [1, 3, 5, 7]}

    values = np.arange(64).reshape(8, 8)
    x = da.from_array(values, (1, 8))
    method = None if method == "disk" else method
    for turned in (x.rechunk((8, 1), method=method), da.rechunk(x, (8, 1), method=method)):
        assert "rechunk" in layers_of(turned)
        np.testing.assert_array_equal(turned.compute(), values)


@pytest.mark.parametrize("method", ["disk", "p2p", "tasks"])
def test_a_method_given_by_keyword_becomes_ours(client, method):
    check_every_kind(shuffle_method=method)


@pytest.mark.parametrize("method", [None, "disk", "p2p"])
def test_a_method_given_by_a_setting_becomes_ours(client, method):
    with dask.config.set({"dataframe.shuffle.method": method, "array.rechunk.method": method and "p2p"}):
        check_every_kind()


def test_an_unknown_method_is_refused(client):
    with pytest.raises(ValueError, match="pigeon"):
        dd.from_pandas(make_table(), 2).shuffle("key", shuffle_method="pigeon").compute()
    with pytest.raises(NotImplementedError, match="pigeon"):
        da.ones(4, chunks=1).rechunk(2, method="pigeon")
    with pytest.raises(NotImplementedError, match="Shuffle must be"):
        db.range(4, 2).groupby(str, shuffle="pigeon")


def test_a_task_that_shuffles_uses_ours(client):
    def shuffle_inside():
        import dask.bag as db
        import dask.datasets

        frame = dask.datasets.timeseries(end="2000-01-04", freq="1h").shuffle("id", shuffle_method="p2p")
        bag = db.range(4, 2).groupby(lambda n: n % 2, shuffle="disk")
        layers = {dask.utils.key_split(key) for key in (*frame.optimize().dask, *bag.dask)}
        return layers, len(frame.compute()), dict(bag.compute())

    layers, rows, groups = client.submit(shuffle_inside).result()
    assert {"split-stagedshuffle", "split-groupby"} <= layers
    assert (rows, groups) == (72, {0: [0, 2], 1: [1, 3]})


def test_a_client_that_is_not_the_default_uses_ours(cluster):
    table = make_table()
    with whimbrel.Client(cluster, set_as_default=False) as client:
        shuffled = client.compute(dd.from_pandas(table, 5).shuffle("key"))
        groups = client.compute(db.range(4, 2).groupby(lambda n: n % 2).map(lambda group: group))
        assert sorted(shuffled.result().value) == sorted(table.value)
        assert dict(groups.result()) == {0: [0, 2], 1: [1, 3]}


@pytest.mark.parametrize("optimize_graph", [True, False])
def test_a_disk_shuffle_from_before_the_client_is_replaced(cluster, optimize_graph, tmp_path):
    table = make_table()[["key", "value"]]
    with dask.config.set(temporary_directory=str(tmp_path / "missing")):
        bag = db.range(24, 12).groupby(lambda n: n % 2, shuffle="disk")
        frame = dd.from_pandas(table, 5).shuffle("key", shuffle_method="disk").optimize()
    with whimbrel.Client(cluster):
        groups, count, rows = (x.compute(optimize_graph=optimize_graph) for x in (bag, bag.count(), frame))
    assert (dict(groups), count) == ({0: list(range(0, 24, 2)), 1: list(range(1, 24, 2))}, 2)
    assert_same_rows(rows, table)


def test_a_disk_shuffle_that_cannot_be_replaced_is_refused(cluster):
    bag = db.range(4, 2).map(abs).groupby(str, shuffle="disk").to_delayed()
    frame = dd.from_pandas(make_table(), 2).shuffle("key", shuffle_method="disk").to_delayed()
    with whimbrel.Client(cluster):
        for parts in (bag, frame):
            with pytest.raises(NotImplementedError, match=r"'disk' shuffle(.|\n)*hint: start the Client"):
                dask.compute(parts)


@pytest.mark.parametrize("imports_first", [True, False])
def test_closing_the_client_restores_dasks_own(cluster, run_script, imports_first):
    script = """
        import sys, whimbrel

        def layers():
            import dask, dask.array as da, dask.bag as db, dask.datasets
            frame = dask.datasets.timeseries(end="2000-01-03").shuffle("id").optimize()
            array = da.rechunk(da.ones((2, 2), chunks=(1, 2)), (2, 1))
            keys = (*frame.dask, *db.range(2, 2).groupby(str).dask, *array.dask)
            return {dask.utils.key_split(key) for key in keys}

        theirs = {"zpartd", "partd", "rechunk-merge"}
        assert sys.argv[2] == "False" or theirs <= layers()
        with whimbrel.Client(sys.argv[1]):
            whimbrel.Client(sys.argv[1]).close()
            assert not theirs & layers() and {"split-stagedshuffle", "split-groupby", "rechunk"} <= layers()
        assert theirs <= layers()
    """
    run_script(script, cluster.scheduler_address, imports_first)


def test_a_failing_partition_fails_the_shuffle_with_its_own_error(client):
    with pytest.raises(ZeroDivisionError):
        db.range(40, 20).groupby(lambda n: 1 // (n - 17)).compute()


def turn_a_large_array():
    side = 9000
    line = da.arange(side, chunks=90)
    x = (side * line[:, None] + np.arange(side)).rechunk((-1, 90))
    assert x.nbytes > 3 * 2 * 105 * MB
    assert (x == side * np.arange(side)[:, None] + line).all().compute()


def shuffle_a_large_frame():
    parts, rows, columns = 100, 15_000, 64

    def make_part(number):
        part = pd.DataFrame(np.full((rows, columns), float(number))).add_prefix("c")
        return part.assign(key=np.arange(rows))

    assert 8 * parts * rows * columns > 3 * 250 * MB
    frame = dd.from_map(make_part, range(parts), meta=make_part(0)[:0]).shuffle("key")
    sums = frame.map_partitions(lambda part: part.groupby("key").c63.sum(), meta=("c63", float)).compute()
    assert sums.to_dict() == dict.fromkeys(range(rows), sum(range(parts)))
    assert len(sums) == rows


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("move", "count", "limit_mb", "one_host"),
    [(turn_a_large_array, 2, 105, True), (shuffle_a_large_frame, 1, 250, False)],
)
def test_three_times_the_clusters_memory_is_spilled(move, count, limit_mb, one_host, tmp_path):
    options = {"n_workers": count, "threads_per_worker": 1, "memory_limit": limit_mb * MB}
    with (
        whimbrel.LocalCluster(local_directory=str(tmp_path), dashboard_address=None, **options) as cluster,
        whimbrel.Client(cluster if one_host else cluster.scheduler_address) as client,
    ):

        def spilled_bytes():
            workers = client.scheduler_info()["workers"].values()
            return sum(worker["metrics"]["total_spilled_bytes"] for worker in workers)

        move()
        wait_until(lambda: spilled_bytes() > 400 * MB)


@pytest.mark.parametrize("kind", ["frame", "array"])
def test_a_worker_is_killed_in_the_middle(daemons, tmp_path, kind):
    def gate(block):
        (tmp_path / f"arrived-{os.getpid()}").touch()
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        return block

    scheduler = daemons.scheduler()
    workers = [daemons.worker(scheduler.address) for _ in range(2)]
    table = pd.DataFrame({"key": np.arange(400_000) % 1000, "value": np.arange(400_000)})
    with whimbrel.Client(scheduler.address) as client:
        client.wait_for_workers(2)
        if kind == "frame":
            frame = dd.from_pandas(table, 40).shuffle("key")
            future = client.compute(frame.map_partitions(gate, meta=frame._meta))
        else:
            x = da.from_array(table.value.to_numpy().reshape(800, 500), (20, -1)).rechunk((-1, 10))
            future = client.compute(x.map_blocks(gate, meta=x._meta))
        # Each worker now holds pieces that the remaining outputs need.
        wait_until(lambda: len(list(tmp_path.glob("arrived-*"))) == 2)
        os.killpg(workers[0].pid, signal.SIGKILL)
        (tmp_path / "open").touch()
        if kind == "frame":
            pd.testing.assert_frame_equal(future.result().sort_index(), table)
        else:
            np.testing.assert_array_equal(future.result().ravel(), table.value)


def grouped(bag):
    return bag.groupby(lambda n: n % 3, npartitions=2), lambda groups: sorted(
        n for _, ns in groups for n in ns
    )


def rechunked(array):
    # The first chunk stays whole, and the others are cut and joined.
    return array.rechunk([(3, 2, 7)]), list


@pytest.mark.parametrize("omits_source", [False, True])
@pytest.mark.parametrize("regroup", [grouped, rechunked])
def test_a_clone_runs_on_keys_of_its_own_and_after_what_it_is_bound_to(
    client, tmp_path, regroup, omits_source
):
    source = db.range(12, 4) if regroup is grouped else da.from_array(np.arange(12), 3)
    made, flatten = regroup(source)
    omit = source if omits_source else None
    twin = clone(made, omit=omit)
    assert twin.dask.keys() & made.dask.keys() == (set(source.dask) if omits_source else set())
    assert flatten(twin.compute()) == list(range(12))

    bound = bind(made, dask.delayed((tmp_path / "parent").touch)(), omit=omit)
    assert flatten(bound.compute()) == list(range(12))
    assert (tmp_path / "parent").exists()
