"""Worker plugins and uploads, in executors that are present, late or replaced."""

import asyncio
import concurrent.futures
import importlib
import os
import time
import zipfile
from pathlib import Path

import pytest
from conftest import wait_until

from whimbrel import Client, Environ, UploadDirectory, WorkerPlugin, get_worker


@pytest.fixture(scope="module")
def own():
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None, set_as_default=False) as client:
        yield client


class Marks(WorkerPlugin):
    def __init__(self, log, mark):
        self.log, self.mark = log, mark

    async def setup(self, worker):
        await asyncio.sleep(0)
        worker.mark = self.mark

    def teardown(self, worker):
        worker.mark = None
        with open(self.log, "a") as file:
            file.write(self.mark)


def value(client, function, *args, **options):
    return client.submit(function, *args, pure=False, **options).result(60)


def mark():
    return get_worker().mark


def test_a_plugin_is_replaced_by_name_and_torn_down(own, tmp_path):
    log = tmp_path / "log"
    assert own.register_plugin(Marks(log, "a"), "marks") == {at: {"status": "OK"} for at in own.nthreads()}
    assert value(own, mark) == "a"
    own.register_plugin(Marks(log, "b"), "marks")
    idempotent = Marks(log, "c")
    idempotent.idempotent = True
    own.register_plugin(idempotent, "marks")
    assert value(own, lambda: get_worker().plugins["marks"].mark) == "b"
    own.unregister_worker_plugin("marks")
    assert (value(own, mark), log.read_text()) == (None, "ab")
    with pytest.raises(ValueError, match="marks does not exist"):
        own.unregister_worker_plugin("marks")


def test_plugins_and_uploads_reach_late_workers_and_new_executors(tmp_path):
    (source := tmp_path / "shipped.py").write_text("VALUE = 7")

    def everything():
        return mark(), get_worker().called, os.environ["COLOUR"], importlib.import_module("shipped").VALUE

    with Client(n_workers=0, threads_per_worker=1, dashboard_address=None) as client:
        client.register_plugin(Marks(tmp_path / "log", "a"))
        client.register_plugin(Environ({"COLOUR": 1}))
        client.register_worker_callbacks(lambda dask_worker: setattr(dask_worker, "called", True))
        client.upload_file(source)
        first = client.submit(everything)
        client.cluster.scale(1)
        assert first.result(60) == ("a", True, "1", 7)
        client.run(os._exit, 1, on_error="ignore")
        assert value(client, everything) == ("a", True, "1", 7)
    assert (tmp_path / "log").read_text() == "a"


def test_errors_of_setup_and_teardown_reach_the_caller(own):
    class Broken(WorkerPlugin):
        name = "broken"

        def setup(self, worker):
            raise KeyError("up")

        def teardown(self, worker):
            raise OSError("down")

    with pytest.raises(KeyError, match="up"):
        own.register_plugin(Broken())
    assert value(own, abs, -1) == 1
    with pytest.raises(OSError, match="down"):
        own.unregister_worker_plugin("broken")


def test_what_cannot_work_is_refused_by_name(own):
    class Watcher(WorkerPlugin):
        def transition(self, key, start, finish, **kwargs):
            pass

    with pytest.raises(NotImplementedError, match=r"WorkerPlugin\.transition"):
        own.register_plugin(Watcher())
    with pytest.raises(TypeError, match="instance"):
        own.register_plugin(WorkerPlugin)
    with pytest.raises(TypeError, match="inherits from"):
        own.register_plugin(object())


def test_each_quick_edit_of_an_upload_runs_also_through_a_cached_function(own, tmp_path, monkeypatch):
    own.run(lambda: setattr(importlib.import_module("sys"), "dont_write_bytecode", False))
    (source := tmp_path / "edited.py").write_text("def version(): return 'the client'")
    monkeypatch.syspath_prepend(tmp_path)
    import dask

    version = importlib.import_module("edited").version
    # These keep the loaded functions in the executor.
    held = []
    for number in range(5):
        source.write_text(f"def version(): return {number}")
        own.upload_file(source)
        held.append(own.submit(version, pure=False))
        held.append(own.submit(lambda: version(), pure=False))
        held.append(own.compute(dask.delayed(version)()))
        assert own.gather(held[-3:]) == [number] * 3


@pytest.mark.parametrize("extension", ["zip", "egg"])
def test_each_edit_of_an_archive_runs(own, tmp_path, extension):
    package, path = f"in_{extension}", tmp_path / f"code.{extension}"
    for number in (1, 1000):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{package}/__init__.py", f"from . import part\nVALUE = {number}")
            archive.writestr(f"{package}/part.py", f"VALUE = {-number}")
        own.upload_file(path)
        read = own.submit(lambda: (__import__(package).VALUE, __import__(package).part.VALUE), pure=False)
        assert read.result(60) == (number, -number)


def test_an_upload_is_only_stored_without_load_and_its_error_is_raised_with_it(own, tmp_path):
    (source := tmp_path / "raises.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        own.upload_file(source)
    own.upload_file(source, load=False)
    assert value(own, lambda: Path(get_worker().local_directory, "raises.py").read_text()) == "1 / 0"


def test_each_edit_of_a_directory_runs(own, tmp_path):
    (folder := tmp_path / "project" / "docs").mkdir(parents=True)
    (folder / "left_out.txt").touch()
    for number in range(2):
        (folder.parent / "module.py").write_text(f"VALUE = {number}")
        own.register_plugin(UploadDirectory(folder.parent))
        assert value(own, lambda: importlib.import_module("project.module").VALUE) == number
    assert not value(own, lambda: Path(get_worker().local_directory, "project", "docs").exists())


def test_get_executor_gives_standard_futures(own):
    with own.get_executor(pure=False) as pool:
        good, bad = pool.submit(pow, 2, exp=3), pool.submit(int, "x")
        assert list(pool.map(abs, [-1, -2])) == [1, 2]
    assert set(concurrent.futures.wait([good, bad], 0).done) == {good, bad}
    assert (good.result(), type(bad.exception())) == (8, ValueError)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    with pytest.raises(TypeError, match="priority"):
        own.get_executor(priority=1)


def test_cancelling_or_timing_out_through_get_executor_stops_the_task(own):
    pool = own.get_executor()
    sleeper = pool.submit(time.sleep, 1000)
    assert sleeper.cancel()
    assert concurrent.futures.wait([sleeper], 60).done == {sleeper}
    with pytest.raises(TimeoutError):
        list(pool.map(time.sleep, [1001], timeout="10ms"))
    wait_until(lambda: not any(own.processing().values()))
