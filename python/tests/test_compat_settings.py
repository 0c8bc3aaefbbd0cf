"""Dask's settings, from its configuration, its variables and its files."""

import asyncio
import os
import signal
import socket
import sys

import dask
import pytest
from conftest import PATIENCE_S, wait_until

import whimbrel
from whimbrel._compat.settings import REFUSED, WORKER_TTL, Settings

ONE_WORKER = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}

DESCRIBE = """
import os, sys, whimbrel

with whimbrel.Client(n_workers=1, dashboard_address=None) as client:
    [worker] = client.scheduler_info()["workers"].values()
    colour = client.submit(os.getenv, "COLOUR").result()
    print(worker["resources"], client._timeout, colour, "dask" in sys.modules)
"""


def crashes(client, path):
    """How often a task that always crashes is run."""

    def crash():
        with path.open("a") as file:
            file.write("x")
        os._exit(1)

    assert isinstance(client.submit(crash).exception(), whimbrel.KilledWorker)
    return len(path.read_text())


@pytest.mark.both_ways
def test_a_local_cluster_follows_the_configuration(tmp_path):
    settings = {
        "distributed.scheduler.allowed-failures": 1,
        "distributed.worker.resources.GPU": 2,
        "distributed.nanny.environ": {"COLOUR": "red"},
        "temporary-directory": str(tmp_path),
        "array.chunk-size": "3 MiB",
        "pool": object(),
    }
    with dask.config.set(settings), whimbrel.Client(**ONE_WORKER) as client:
        [worker] = client.scheduler_info()["workers"].values()
        assert worker["resources"] == {"GPU": 2}
        assert worker["local_directory"].startswith(str(tmp_path))
        assert client.submit(os.getenv, "COLOUR").result() == "red"
        assert client.submit(lambda: dask.config.get("array.chunk-size")).result() == "3 MiB"
        assert crashes(client, tmp_path / "runs") == 2


def test_an_executor_has_the_settings_without_importing_dask():
    def look():
        return whimbrel.get_client()._timeout, "dask" in sys.modules

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "45s"}),
        whimbrel.Client(**ONE_WORKER) as client,
    ):
        assert client.submit(look).result() == (45, False)


def test_an_argument_goes_before_a_setting():
    with (
        dask.config.set({"distributed.worker.resources.GPU": 2}),
        whimbrel.LocalCluster(resources={"licence": 1}, **ONE_WORKER) as cluster,
    ):
        assert [worker.resources for worker in cluster.scheduler.workers.values()] == [{"licence": 1}]


def test_variables_are_read_without_importing_dask(run_script):
    variables = {
        "DASK_DISTRIBUTED__WORKER__RESOURCES__GPU": "2",
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "45s",
        "DASK_DISTRIBUTED__NANNY__ENVIRON__COLOUR": "red",
    }
    # As in Dask, a variable gives a resource in lower case.
    assert run_script(DESCRIBE, env=variables).stdout == "{'gpu': 2.0} 45.0 red False\n"


@pytest.mark.parametrize(
    ("comment", "expected"), [("", "{'GPU': 2.0} 30.0 None True\n"), ("# ", "{} 30.0 None False\n")]
)
def test_dask_is_imported_only_for_a_file_that_holds_settings(run_script, tmp_path, comment, expected):
    (tmp_path / "site.yaml").write_text(comment + "distributed: {worker: {resources: {GPU: 2}}}\n")
    assert run_script(DESCRIBE, env={"DASK_CONFIG": str(tmp_path)}).stdout == expected


def test_the_commands_follow_the_settings(daemons, tmp_path):
    scheduler = daemons.scheduler(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    variables = {
        "DASK_SCHEDULER_ADDRESS": scheduler.address,
        "DASK_DISTRIBUTED__WORKER__RESOURCES": "{'A': 1, 'B': 2}",
    }
    daemons.start("worker", "--nthreads", 1, env=variables)
    with dask.config.set(scheduler_address=scheduler.address), whimbrel.Client() as client:
        client.wait_for_workers(1, PATIENCE_S)
        [worker] = client.scheduler_info()["workers"].values()
        assert worker["resources"] == {"A": 1, "B": 2}
        assert crashes(client, tmp_path / "runs") == 1


def test_a_silent_worker_is_dropped_after_worker_ttl(daemons):
    with (
        dask.config.set({"distributed.scheduler.worker-ttl": "2s"}),
        whimbrel.LocalCluster(n_workers=0, dashboard_address=None) as cluster,
    ):
        worker = daemons.worker(cluster.scheduler_address)
        cluster.wait_for_workers(1, PATIENCE_S)
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: not cluster.scheduler.workers, timeout=25)


def test_an_idle_scheduler_ends_after_idle_timeout():
    async def main():
        async with whimbrel.Scheduler() as scheduler:
            await asyncio.wait_for(scheduler.finished(), PATIENCE_S)

    with dask.config.set({"distributed.scheduler.idle-timeout": "100ms"}):
        asyncio.run(main())


def test_a_client_gives_up_after_the_connect_timeout():
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="after 200"):
            whimbrel.Client(f"127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize("name", REFUSED)
def test_a_setting_that_cannot_be_honoured_is_refused(name):
    with dask.config.set({name: ["x"]}), pytest.raises(NotImplementedError, match=name):
        whimbrel.Client(**ONE_WORKER)


@pytest.mark.with_distributed
def test_the_defaults_of_distributed_are_not_the_users():
    import distributed  # noqa: F401

    assert dask.config.get(WORKER_TTL) == "5 minutes"
    assert Settings().get(WORKER_TTL) is None
    assert Settings().executor_environment().keys() <= {"DASK_INTERNAL_INHERIT_CONFIG"}
    with dask.config.set({WORKER_TTL: "5 minutes"}):
        assert Settings().get(WORKER_TTL) == "5 minutes"
