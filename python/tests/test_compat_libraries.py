"""Dask's stores, xarray and joblib, with only the client's import changed."""

import os
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from dask.base import wait
from dask.utils import get_scheduler_lock

import whimbrel

pytestmark = [
    pytest.mark.both_ways,
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "ignore:Consolidated metadata"),
]


def test_the_schedulers_lock_is_the_clusters(cluster):
    with whimbrel.Client(cluster):
        assert isinstance(get_scheduler_lock(), whimbrel.Lock)
        assert isinstance(get_scheduler_lock(scheduler="threads"), dask.utils.SerializableLock)
    with whimbrel.Client(cluster, set_as_default=False) as client:
        assert isinstance(get_scheduler_lock(), dask.utils.SerializableLock)
        assert isinstance(get_scheduler_lock(scheduler=client), whimbrel.Lock)
        assert isinstance(get_scheduler_lock(scheduler=client.get), whimbrel.Lock)


def test_store_writes_under_a_lock_of_the_cluster(client, tmp_path):
    class Witness:
        def __setitem__(self, index, block):
            lock = sys._getframe(1).f_locals["lock"]
            (tmp_path / f"{index[0].start}").write_text(f"{whimbrel.Lock(lock.name).locked()}")

    da.store(da.ones(8, chunks=1), Witness())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["True"] * 8


@pytest.mark.parametrize(
    "write",
    [
        lambda x: da.store(x, np.zeros(4)),
        lambda x: x.store(np.zeros(4), compute=False),
        lambda x: x.to_zarr(zarr.zeros(4, chunks=2)),
        lambda x: x.to_zarr(zarr.storage.MemoryStore()),
        lambda x: x.to_zarr("memory://array.zarr"),
        lambda x: xr.Dataset({"x": ("i", x)}).to_zarr(zarr.storage.MemoryStore()),
    ],
)
def test_storing_into_the_clients_memory_is_refused(client, write):
    with pytest.raises(RuntimeError, match="Cannot store into"):
        write(da.ones(4, chunks=2))


def test_storing_into_memory_on_threads_still_works(client):
    target = np.zeros(4)
    da.store(da.ones(4, chunks=2), target, scheduler="threads")
    assert target.tolist() == [1] * 4


def test_an_array_goes_through_zarr(client, tmp_path):
    da.arange(100, chunks=10).to_zarr(tmp_path / "a.zarr")
    assert da.from_zarr(tmp_path / "a.zarr").compute().tolist() == list(range(100))


@pytest.mark.parametrize("key", ["/data", "/data-*"])
def test_a_frame_goes_through_hdf(client, tmp_path, key):
    frame = pd.DataFrame({"x": range(80)})
    dd.from_pandas(frame, npartitions=8).to_hdf(tmp_path / "a.h5", key)
    pd.testing.assert_frame_equal(dd.read_hdf(str(tmp_path / "a.h5"), key).compute().sort_index(), frame)


def test_dasks_wait_waits(client):
    gate = whimbrel.Event()
    held = dask.delayed(lambda gate: gate.wait())(gate).persist()
    with pytest.raises(TimeoutError):
        wait(held, timeout=0.01)
    gate.set()
    assert wait(held).done == set(whimbrel.futures_of(held))


@pytest.mark.parametrize(
    ("write", "engine"),
    [
        (lambda data, path: data.to_netcdf(path, engine="netcdf4"), "netcdf4"),
        (lambda data, path: data.to_netcdf(path, engine="netcdf4", compute=False).compute(), "netcdf4"),
        (lambda data, path: data.to_zarr(path), "zarr"),
    ],
)
def test_xarray_writes_and_reads(client, tmp_path, write, engine):
    values = np.random.default_rng(0).random((40, 30))
    data = xr.Dataset({"a": (("t", "x"), values), "b": (("t", "x"), -values)}, {"t": np.arange(40)})
    write(data.chunk(t=5), tmp_path / "data")
    with xr.open_dataset(tmp_path / "data", engine=engine, chunks={"t": 10}) as read:
        mean = read.a.mean("t").persist()
        assert whimbrel.futures_of(mean)
        np.testing.assert_allclose(mean, values.mean(axis=0))
        xr.testing.assert_identical(read.compute(), data)


def test_a_grid_search_runs_on_the_workers(client):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    scoring = {"accuracy": "accuracy", "pid": lambda *_: os.getpid()}
    x, y = load_iris(return_X_y=True)

    def search():
        return (
            GridSearchCV(SVC(), {"C": [0.01, 1, 100]}, scoring=scoring, refit=False, cv=3)
            .fit(x, y)
            .cv_results_
        )

    with joblib.parallel_config(backend="dask"):
        found = search()
    assert found["mean_test_accuracy"].tolist() == search()["mean_test_accuracy"].tolist()
    assert set(found["split0_test_pid"]) <= set(client.run(os.getpid).values())


def test_joblib_nests_on_full_slots(client):
    def inner(n):
        return sum(joblib.Parallel()(joblib.delayed(abs)(-i) for i in range(n)))

    with joblib.parallel_config(backend="dask"):
        assert joblib.Parallel()(joblib.delayed(inner)(n) for n in range(6)) == [0, 0, 1, 3, 6, 10]


def test_joblib_raises_a_tasks_error_and_goes_on(client):
    with pytest.raises(ZeroDivisionError):
        joblib.Parallel(backend="dask")(joblib.delayed(lambda n: 1 / n)(n) for n in range(-5, 50))
    assert joblib.Parallel(backend="dask")(joblib.delayed(abs)(n) for n in (-1, -2)) == [1, 2]


@pytest.mark.parametrize("is_named", [False, True])
def test_joblib_sends_a_large_argument_once(client, is_named):
    pickled = []

    class Large:
        nbytes = 10**6

        def __reduce__(self):
            pickled.append(self)
            return int, (5,)

    large = Large()
    with joblib.parallel_config(backend="dask", scatter=[large] if is_named else None):
        sums = joblib.Parallel(batch_size=1)(joblib.delayed(max)(large, n) for n in range(8))
    assert (sums, len(pickled)) == ([5] * 6 + [6, 7], 1)


@pytest.mark.parametrize("client_is_first", [False, True])
def test_closing_the_client_restores_the_libraries(run_script, client_is_first):
    run_script(
        """
        import inspect, sys
        from whimbrel import Client

        def start():
            return Client(n_workers=0, dashboard_address=None)

        client = start() if sys.argv[1] == "True" else None
        import dask.array as da, joblib, numpy as np
        from dask.base import wait
        from dask.utils import get_scheduler_lock
        from xarray.backends.locks import _get_lock_maker, get_dask_scheduler
        client = client or start()

        def are_changed():
            functions = da.store, wait, get_scheduler_lock, _get_lock_maker, get_dask_scheduler
            changed = {"whimbrel/_compat" in f.__code__.co_filename for f in functions}
            return changed | {"dask" in joblib.parallel.BACKENDS}

        assert are_changed() == {True}
        assert get_dask_scheduler() == "distributed"
        assert "targets" in inspect.signature(da.store).parameters
        client.close()
        assert are_changed() == {False} and get_dask_scheduler() == "threaded"
        da.store(da.ones(2), target := np.zeros(2))
        assert target.sum() == 2
        """,
        client_is_first,
    )
