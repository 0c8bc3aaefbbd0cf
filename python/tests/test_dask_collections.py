"""Dask's collections on a cluster: computing, persisting, annotating, and being the default."""

import asyncio
import os
import random

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from conftest import wait_until

import whimbrel

ARRAY = np.random.default_rng(0).random((40, 30))
FRAME = pd.DataFrame({"id": np.arange(300) * 7 % 11, "x": np.arange(300.0)[::-1]})


def array():
    return da.from_array(ARRAY, chunks=(7, 10))


def frame():
    return dd.from_pandas(FRAME, npartitions=5)


def address():
    return whimbrel.get_worker().address


def keys_on_cluster(client):
    return {key for keys in client.has_what().values() for key in keys}


def assert_same(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(pd.DataFrame(result), pd.DataFrame(expected))
    else:
        np.testing.assert_allclose(result, expected, rtol=1e-12, strict=True)


COLLECTIONS = {
    "delayed": lambda: dask.delayed(sum)([dask.delayed(abs)(-i) for i in range(5)], start=dask.delayed(3)),
    "delayed containers": lambda: dask.delayed({"a": [dask.delayed(abs)(-1), (2, dask.delayed(3))]})["a"][1],
    "arithmetic": lambda: (array() @ array().T - array().mean()).std(axis=0),
    "slicing": lambda: array()[::-3, [4, 1, 20]],
    "mask": lambda: array()[array()[:, 0] > 0.5].sum(axis=0),
    "rechunk": lambda: array().rechunk((40, 4)).cumsum(axis=1),
    "overlap": lambda: array().map_overlap(lambda block: np.roll(block, 1), depth=1, boundary="reflect"),
    "broadcast": lambda: da.ones((20, 20), chunks=5) + da.arange(20, chunks=5),
    "linear algebra": lambda: da.linalg.svd(array().rechunk((10, 30)))[1],
    "masked": lambda: da.ma.count(da.ma.masked_greater(array(), 0.5), axis=0),
    "bag": lambda: db.range(100, npartitions=7).map(lambda x: x * x).filter(lambda x: x % 2).topk(3),
    "bag groups": lambda: (
        db.range(50, npartitions=4).groupby(lambda x: x % 3).map(lambda g: sum(g[1])).topk(3)
    ),
    "bag of generators": lambda: (
        db.range(9, npartitions=3).map_partitions(lambda xs: (x + 1 for x in xs)).sum()
    ),
    "group-by": lambda: frame().groupby("id").x.agg(["mean", "max"]),
    "filter": lambda: frame()[frame().x > 10].assign(y=lambda f: f.x * 2),
    "set_index": lambda: frame().set_index("x"),
    "merge": lambda: frame().merge(frame(), on="id").x_y.sum(),
    "frame to array": lambda: frame().to_dask_array(lengths=True).sum(axis=0),
}


@pytest.mark.parametrize("name", COLLECTIONS)
def test_a_collection_gives_what_dask_alone_gives(client, name):
    collection = COLLECTIONS[name]()
    expected = collection.compute(scheduler="sync")
    assert_same(collection.compute(), expected)
    assert_same(client.compute(collection).result(), expected)
    assert_same(client.compute(collection, optimize_graph=False, sync=True), expected)
    for persisted in (collection.persist(), client.persist(collection)):
        assert whimbrel.futures_of(persisted)
        assert_same(persisted.compute(), expected)


def test_collections_of_several_kinds_come_back_in_their_places(client):
    items = [
        array().sum(),
        frame().id.max(),
        "text",
        db.range(4, npartitions=2),
        (array() * 0).max(),
        dask.delayed(5),
    ]
    expected = [pytest.approx(ARRAY.sum()), 10, "text", [0, 1, 2, 3], 0, 5]
    assert client.gather(client.compute(items)) == expected
    assert client.compute([{"nested": [dask.delayed(5)]}], sync=True) == [{"nested": [5]}]
    del items[2], expected[2]
    assert [persisted.compute() for persisted in client.persist(items)] == expected
    with pytest.raises(TypeError, match="not a str"):
        client.persist(["text"])


def test_of_many_delayed_calls_only_those_that_are_needed_run(client):
    _, numbers = dask.optimize(dask.delayed(divmod)(1, 0), [dask.delayed(abs)(-i) for i in range(300)])
    with dask.annotate(workers=(worker := min(client.nthreads()))):
        numbers.append(dask.delayed(address)())
    assert client.compute(numbers, sync=True) == [*range(300), worker]
    assert dask.compute(*numbers) == (*range(300), worker)


def test_a_dask_that_is_too_old_is_refused(client, monkeypatch):
    monkeypatch.setattr(dask, "__version__", "2025.12.0")
    with pytest.raises(ImportError, match=r"or later, and 2025\.12\.0"):
        dask.delayed(1).compute()


def test_collections_run_on_the_cluster(client):
    assert dask.delayed(os.getpid)().compute() != os.getpid()
    assert dask.delayed(os.getpid)().compute(scheduler="distributed", num_workers=1) != os.getpid()
    assert dask.delayed(os.getpid)().compute(scheduler=client) != os.getpid()
    assert dask.delayed(os.getpid)().compute(scheduler="sync") == os.getpid()


def test_blocks_stay_for_as_long_as_a_collection_needs_them(client):
    x = da.ones(40, chunks=10).map_blocks(lambda block: block * random.random(), dtype=float).persist()
    whimbrel.wait(x)
    keys = set(x.__dask_keys__())
    assert {future.key for future in client.futures_of(x)} == keys
    values, doubled = x.compute(), x * 2
    del x
    np.testing.assert_equal(doubled.compute(), values * 2)
    assert keys <= keys_on_cluster(client)
    del doubled
    wait_until(lambda: not keys & keys_on_cluster(client))


def test_a_persisted_frame_is_not_computed_again(client):
    drawn = frame().map_partitions(lambda part: part.assign(x=random.random()), meta=FRAME).persist()
    assert len(whimbrel.wait(drawn).done) == 5
    assert drawn.x.sum().compute() == drawn[["x"]].sum().compute().x


@pytest.mark.parametrize("pure", [True, False])
def test_futures_can_be_built_into_collections(client, pure):
    block = client.submit(np.arange, 3, pure=pure)
    part = client.scatter(FRAME, hash=pure)
    items = client.submit(list, "ab", pure=pure)
    assert dask.delayed(sum)(block).compute() == 3
    assert dask.delayed(len)([block, {"a": block}]).compute() == 2
    assert da.from_delayed(dask.delayed(block), (3,), int).persist().sum().compute() == 3
    assert da.ones(6, chunks=3).map_blocks(np.add, block, dtype=float).sum().compute() == 12
    assert len(dd.from_delayed([part], meta=FRAME)) == len(FRAME)
    assert db.from_delayed([items]).compute() == ["a", "b"]


def test_a_failing_block_fails_only_what_depends_on_it(client):
    def check(block):
        if block[0] == 2:
            raise FloatingPointError("block 2")
        return block

    x = (da.arange(4, chunks=1).map_blocks(check, meta=np.empty(0, int)) + 1).persist()
    whimbrel.wait(x)
    assert [future.status for future in whimbrel.futures_of(x)] == [
        "finished",
        "finished",
        "error",
        "finished",
    ]
    assert x[:2].sum().compute() == 3
    with pytest.raises(FloatingPointError, match="block 2"):
        x.sum().compute()


def test_a_value_that_will_not_pickle_passes_between_tasks(client):
    numbers = dask.delayed(lambda: (i for i in range(4)))()
    assert dask.delayed(sum)(numbers).compute() == 6


def test_tasks_can_compute_collections_while_they_fill_every_slot(client):
    x = array().persist()
    totals = client.map(lambda _, x: x.sum().compute(), range(4), x=x)
    assert client.gather(totals) == pytest.approx([ARRAY.sum()] * 4)


def test_annotations_go_before_the_options_of_the_call(client):
    first, second = client.nthreads()
    with dask.annotate(workers=first, label="the user's own"):
        pinned = [dask.delayed(address)() for _ in range(5)]
    with dask.annotate(workers=lambda key: [first, second][key[1] % 2]):
        dealt = da.zeros(4, chunks=1).map_blocks(
            lambda _: np.array([address()], object), meta=np.empty(0, object)
        )
    free = [dask.delayed(address)() for _ in range(5)]
    assert client.compute(pinned + free, workers=second, sync=True) == [first] * 5 + [second] * 5
    assert list(dask.compute(*pinned)) == [first] * 5
    assert dealt.compute(optimize_graph=False).tolist() == [first, second] * 2
    with dask.annotate(workers=[second]):
        assert list(dask.compute(*free)) == [second] * 5


def test_retries_and_resources_can_be_annotated(client, tmp_path):
    def second_time_lucky():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError("first time")
        return "lucky"

    with dask.annotate(retries=1):
        retried = dask.delayed(second_time_lucky)()
    with dask.annotate(resources={"unicorn": 1}):
        stuck = dask.delayed(os.getpid)()
    with dask.annotate(executor="gpu"):
        refused = dask.delayed(os.getpid)()
    assert retried.compute() == "lucky"
    assert "unicorn" in client.why(client.compute(stuck))
    with pytest.raises(NotImplementedError, match="executor='gpu'"):
        refused.compute()


def test_an_asynchronous_client_computes_persists_and_awaits(cluster):
    async def main():
        async with whimbrel.Client(cluster.scheduler_address, asynchronous=True) as client:
            x = await client.persist(array())
            assert {future.status for future in whimbrel.futures_of(x)} == {"finished"}
            assert await client.compute(x.sum()) == pytest.approx(ARRAY.sum())
            assert await client.get({"x": (abs, -1)}, ["x"]) == [1]
            assert len((await whimbrel.wait(frame().persist())).done) == 5
            with pytest.raises(RuntimeError, match="asynchronous"):
                x.compute()

    asyncio.run(main())


def test_the_newest_client_is_the_default_and_closing_restores_the_last(cluster):
    def owner():
        return getattr(dask.base.get_scheduler(), "__self__", None)

    with dask.config.set(scheduler="sync"):
        first, second = whimbrel.Client(cluster), whimbrel.Client(cluster)
        with whimbrel.Client(cluster, set_as_default=False) as aside:
            assert owner() is second
            assert dask.base.get_scheduler() == second.get
            assert dask.utils.get_default_shuffle_method() not in ("disk", "p2p")
            assert dask.config.deserialize(dask.config.serialize(dask.config.config))
            first.close()
            assert owner() is second
            second.close()
            assert dask.config.get("scheduler") == "sync"
            with aside.as_current():
                assert owner() is aside
        assert dask.config.get("scheduler") == "sync"
        assert dask.config.get("dataframe.shuffle.method") is None


def test_a_client_imports_no_dask_and_is_its_default_once_it_is_imported(cluster, run_script):
    script = """
        import os, sys, whimbrel
        with whimbrel.Client(sys.argv[1]):
            assert "dask" not in sys.modules
            from dask import delayed
            assert delayed(os.getpid)().compute() != os.getpid()
        assert delayed(os.getpid)().compute() == os.getpid()
    """
    assert run_script(script, cluster.scheduler_address).stderr == ""
