"""Dumps of the cluster, plugins that install, and the hardware benchmark."""

import asyncio
import gzip
import importlib
import os
import sys
import zipfile

import pytest
import yaml
from conftest import wait_until

import whimbrel
from whimbrel._compat import hardware


def test_local_client_is_worker_client_with_a_warning(client):
    def total():
        with pytest.warns(UserWarning, match="worker_client"), whimbrel.local_client() as inner:
            return sum(inner.gather(inner.map(abs, [-1, -2], workers=[whimbrel.get_worker().address])))

    assert client.submit(total).result() == 3


def test_a_dump_has_every_task_and_worker(client, tmp_path):
    done = client.submit(abs, -1, key=("done", 0))
    whimbrel.wait(done)
    gate = whimbrel.Event()
    running = client.submit(gate.wait, key="running")
    waiting = client.submit(abs, running, key="waiting", workers=["absent"])
    [busy] = wait_until(lambda: [at for at, keys in client.processing().items() if "running" in keys])
    client.dump_cluster_state(tmp_path / "new" / "dump", exclude=["function", "metrics"], format="yaml")
    gate.set()
    waiting.cancel()
    running.result()

    state = yaml.safe_load((tmp_path / "new" / "dump.yaml").read_text())
    tasks, [holder] = state["scheduler"]["tasks"], client.who_has([done])[done.key]
    states = [tasks[key]["state"] for key in ("('done', 0)", "running", "waiting")]
    assert states == ["memory", "processing", "waiting"]
    assert (tasks["('done', 0)"]["who_has"], tasks["running"]["processing_on"]) == ([holder], busy)
    assert "('done', 0)" in state["workers"][holder]["has_what"]
    assert "running" in state["workers"][busy]["processing"]
    assert state["workers"].keys() == state["versions"]["workers"].keys() == client.nthreads().keys()
    assert "function" not in tasks["running"] and "metrics" not in state["workers"][busy]
    with pytest.raises(ValueError, match="format='json'"):
        client.dump_cluster_state(format="json")


def test_a_dump_to_a_url_is_written_on_the_schedulers_host(client):
    def read():
        import fsspec

        return fsspec.filesystem("memory").cat("dump.yaml")

    client.dump_cluster_state("memory://dump.yaml", format="yaml")
    assert yaml.safe_load(client.run_on_scheduler(read))["workers"].keys() == client.nthreads().keys()


@pytest.mark.with_distributed
def test_a_dump_is_gzipped_msgpack_by_default(client, tmp_path):
    import msgpack

    client.dump_cluster_state(tmp_path / "dump")
    with gzip.open(tmp_path / "dump.msgpack.gz") as file:
        assert msgpack.unpack(file)["workers"].keys() == client.nthreads().keys()


def test_a_dump_names_the_package_that_it_lacks(client, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(ImportError, match="pip install msgpack"):
        client.dump_cluster_state(tmp_path / "dump")
    assert not list(tmp_path.iterdir())


def test_an_asynchronous_client_dumps(cluster, tmp_path):
    async def main():
        async with whimbrel.Client(cluster.scheduler_address, asynchronous=True) as client:
            await client.dump_cluster_state(tmp_path / "dump", format="yaml")

    asyncio.run(main())
    assert len(yaml.safe_load((tmp_path / "dump.yaml").read_text())["workers"]) == 2


@pytest.fixture
def own_client():
    """Plugins stay with a cluster, so each test of one has its own."""
    with whimbrel.Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        yield client


def test_an_install_runs_everywhere_in_turn_and_once_for_a_plugin(own_client, tmp_path):
    def install():
        (tmp_path / "turn").mkdir()
        with open(tmp_path / "installs", "a") as file:
            print(os.getpid(), file=file)
        (tmp_path / "turn").rmdir()

    plugin = whimbrel.InstallPlugin(install, restart_workers=False)
    own_client.register_plugin(plugin)
    own_client.register_plugin(plugin)
    own_client.cluster.scale(3)
    pids = [own_client.submit(os.getpid, workers=[at], pure=False).result() for at in own_client.nthreads()]
    pids.append(own_client.run_on_scheduler(os.getpid))
    assert sorted(map(int, (tmp_path / "installs").read_text().split())) == sorted(pids)


def test_pip_installs_a_wheel_that_tasks_can_import(own_client, tmp_path):
    with zipfile.ZipFile(tmp_path / "sample_wheel-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sample_wheel.py", "VALUE = 7")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: sample-wheel\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"sample_wheel-1.dist-info/{name}", text)
    target = str(tmp_path / "target")

    def value():
        sys.path.append(target)
        return importlib.import_module("sample_wheel").VALUE

    options = ["--isolated", "--no-index", "--find-links", str(tmp_path), "--target", target]
    with pytest.raises(ModuleNotFoundError):
        own_client.submit(value, pure=False).result()
    own_client.register_plugin(whimbrel.PipInstall(["sample-wheel==1"], options))
    assert own_client.submit(value, pure=False).result() == 7


def test_conda_is_told_the_executors_environment(tmp_path, monkeypatch):
    (conda := tmp_path / "conda").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    conda.chmod(0o700)
    monkeypatch.setenv("CONDA_EXE", str(conda))
    with whimbrel.Client(n_workers=1, dashboard_address=None) as client:
        client.register_plugin(whimbrel.CondaInstall(["a", "b=1"], ["--offline"]))
        client.register_plugin(whimbrel.CondaInstall(["c"], ["--name=other"]))
    calls = [f"install --yes --prefix {sys.prefix} --offline a b=1", "install --yes --name=other c"]
    assert (tmp_path / "calls").read_text().splitlines() == [call for call in calls for _ in range(2)]


def test_an_install_that_fails_says_why_and_is_not_kept(own_client, tmp_path):
    (conda := tmp_path / "conda").write_text("#!/bin/sh\necho no such package >&2; exit 1\n")
    conda.chmod(0o700)
    own_client.run_on_scheduler(lambda: os.environ.update(CONDA_EXE=str(conda)))
    with pytest.raises(RuntimeError, match="conda install failed with 'no such package'"):
        own_client.register_plugin(whimbrel.CondaInstall(["a"]))
    assert list(own_client.run(lambda dask_worker: len(dask_worker.plugins)).values()) == [0]


def test_an_install_can_restart_the_executors(own_client, tmp_path):
    def install():
        (tmp_path / str(os.getpid())).touch()

    [before] = own_client.run(os.getpid).values()
    own_client.register_plugin(whimbrel.InstallPlugin(install, restart_workers=True))
    after = own_client.submit(os.getpid).result()
    assert after != before
    assert (tmp_path / str(before)).exists() and (tmp_path / str(after)).exists()


def test_an_install_refuses_text_for_a_list():
    with pytest.raises(TypeError, match="packages must be a list"):
        whimbrel.CondaInstall("a")


def test_the_hardware_benchmark_has_a_rate_for_each_size(client, monkeypatch):
    plans = {kind: (sizes[:2], 0.01) for kind, (sizes, _) in hardware.PLANS.items()}
    monkeypatch.setattr(hardware, "PLANS", plans)
    rates = client.benchmark_hardware()
    assert {kind: tuple(found) for kind, found in rates.items()} == {k: s for k, (s, _) in plans.items()}
    assert all(rate > 0 for found in rates.values() for rate in found.values())


def test_one_worker_has_no_network_to_measure(own_client, monkeypatch):
    monkeypatch.setattr(hardware, "PLANS", dict.fromkeys(hardware.PLANS, (["1 kiB"], 0)))
    assert own_client.benchmark_hardware()["network"] == {}


def test_get_versions_works_on_an_executor_that_has_run_nothing(own_client):
    versions = own_client.get_versions()
    assert list(versions["workers"].values()) == [versions["client"]]
