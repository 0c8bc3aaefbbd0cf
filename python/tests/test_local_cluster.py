"""LocalCluster: its defaults, its size, its arguments, and its end."""

import asyncio
import inspect
import os
import socket
import stat
import urllib.request
from pathlib import Path

import psutil
import pytest
from conftest import ROOT, is_alive, wait_until

from whimbrel import Client, LocalCluster, wait
from whimbrel._cluster.arguments import listen_address, shape


def local(n_workers=1, **options):
    return LocalCluster(
        n_workers=n_workers, **{"threads_per_worker": 1, "dashboard_address": None, **options}
    )


@pytest.mark.parametrize(
    ("cpus", "processes", "workers", "threads", "expected"),
    [
        (1, True, None, None, (1, 1)),
        (4, True, None, None, (4, 1)),
        (7, True, None, None, (7, 1)),
        (16, True, None, None, (4, 4)),
        (32, True, None, None, (8, 4)),
        (8, True, 3, None, (3, 3)),
        (8, True, None, 3, (2, 3)),
        (2, True, None, 8, (1, 8)),
        (8, True, 0, None, (0, 8)),
        (8, False, None, None, (1, 8)),
        (8, False, None, 2, (1, 2)),
    ],
)
def test_cpus_are_split_as_dask_splits_them(cpus, processes, workers, threads, expected):
    assert shape(cpus, processes, workers, threads) == expected


@pytest.mark.parametrize(
    ("protocol", "host", "port", "expected"),
    [
        (None, None, 0, "tcp://127.0.0.1:0"),
        ("tcp://", "localhost", 81, "tcp://localhost:81"),
        (None, "tcp://localhost:81", 0, "tcp://localhost:81"),
        (None, "::1", 81, "tcp://[::1]:81"),
        (None, "[::1]:81", 0, "tcp://[::1]:81"),
        ("inproc", "127.0.0.1", 0, "inproc://"),
        (None, "unix:///run/a.sock", 0, "unix:///run/a.sock"),
    ],
)
def test_protocol_host_and_port_make_one_address(protocol, host, port, expected):
    assert listen_address(protocol, host, port) == expected


def test_the_default_size_follows_cpu_affinity(run_script):
    done = run_script("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from whimbrel import Client
        with Client(dashboard_address=None) as client:
            print(list(client.nthreads().values()))
    """)
    assert done.stdout == "[1]\n"


def test_memory_is_split_between_workers_unless_a_limit_is_given():
    with (
        local(1) as one,
        local(2) as two,
        local(memory_limit="1GiB") as given,
        local(memory_limit=None) as free,
    ):
        assert [worker.memory_limit for worker in two.workers.values()] == [
            one.workers[0].memory_limit // 2
        ] * 2
        assert given.workers[0].memory_limit == 2**30
        assert free.workers[0].memory_limit is None


@pytest.mark.parametrize("processes", [True, False])
@pytest.mark.parametrize("protocol", ["tcp", "unix", "inproc"])
def test_results_cross_between_workers_on_each_protocol(protocol, processes):
    with (
        local(2, protocol=protocol, processes=processes) as cluster,
        Client(cluster.scheduler_address) as client,
    ):
        first, second = (worker.address for worker in cluster.workers.values())
        assert all(address.startswith(protocol) for address in (cluster.scheduler_address, first, second))
        block = client.submit(bytes, 1_000_000, workers=[first])
        assert client.submit(len, block, workers=[second]).result() == 1_000_000
        assert (client.submit(os.getpid).result() != os.getpid()) == processes


def test_workers_get_their_resources_environment_and_folder(tmp_path):
    options = {"resources": {"licence": 1}, "env": {"BIRD": "whimbrel"}, "local_directory": tmp_path}
    with local(**options) as cluster, cluster.get_client() as client:
        assert client.submit(os.getenv, "BIRD", resources={"licence": 1}).result() == "whimbrel"
        assert Path(cluster.workers[0].local_directory).is_relative_to(tmp_path)
        assert cluster.get_client() is client
    assert list(tmp_path.iterdir()) == []


def test_scaling_down_keeps_scattered_data_and_runs_nothing_again():
    with local(3) as cluster, Client(cluster) as client:
        last = cluster.workers[2].address
        scattered = client.scatter(b"x" * 500_000, workers=[last])
        drawn = client.submit(os.urandom, 10_000, workers=[last], allow_other_workers=True)
        before = drawn.result()
        cluster.scale(1)
        assert list(cluster.workers) == [0]
        assert client.submit(lambda a, b: (len(a), b), scattered, drawn).result() == (500_000, before)


def test_an_empty_cluster_scales_by_count_cores_and_memory():
    with local(0, threads_per_worker=2, memory_limit="1GB") as cluster, Client(cluster) as client:
        future = client.submit(abs, -1)
        with pytest.raises(TimeoutError):
            cluster.wait_for_workers(1, timeout="10ms")
        cluster.scale(1)
        assert future.result() == 1
        cluster.scale(cores=3)
        assert len(cluster.workers) == 2
        cluster.scale(memory="2.5GB")
        cluster.wait_for_workers(3)
        assert len(client.nthreads()) == 3


def test_an_asynchronous_cluster_scales_in_the_order_asked():
    async def main():
        async with local(asynchronous=True) as cluster, Client(cluster, asynchronous=True) as client:
            cluster.scale(3)
            await cluster.scale(2)
            await cluster.wait_for_workers(2, timeout=60)
            assert list(cluster.workers) == [0, 1]
            assert await client.submit(abs, -1) == 1
        assert cluster.workers == {}

    asyncio.run(main())


def test_two_clusters_with_the_default_dashboard_each_get_one_on_loopback():
    with LocalCluster(n_workers=0) as first, LocalCluster(n_workers=0) as second:
        assert first.dashboard_link.partition("?")[0] != second.dashboard_link.partition("?")[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for link in (first.dashboard_link, second.dashboard_link):
            assert link.startswith("http://127.0.0.1:")
            with opener.open(link) as page:
                assert page.status == 200


def test_a_chosen_port_that_is_in_use_is_an_error_with_a_hint():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for options in ({"scheduler_port": port}, {"dashboard_address": f":{port}"}):
            with pytest.raises(OSError, match=f"(?s){port}.*in use.*hint"):
                local(**options)


def test_the_scheduler_file_is_private_and_leads_a_client_there(tmp_path):
    file = tmp_path / "scheduler.json"
    with local(scheduler_kwargs={"scheduler_file": file}) as cluster, Client(scheduler_file=file) as client:
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert list(client.nthreads()) == [cluster.workers[0].address]


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"security": "yes"}, TypeError, "security"),
        ({"preload": ["absent_module"]}, ModuleNotFoundError, "absent_module"),
        ({"blocked_handlers": ["x"]}, NotImplementedError, "blocked_handlers"),
        ({"scheduler_kwargs": {"jupyter": True}}, NotImplementedError, "jupyter"),
        ({"nthread": 0}, NotImplementedError, "nthread"),
        ({"protocol": "ws"}, ValueError, "ws"),
        ({"n_workers": -1}, ValueError, "n_workers"),
        ({"threads_per_worker": 1.5}, TypeError, "threads_per_worker"),
        ({"memory_limit": "plenty"}, ValueError, "plenty"),
        ({"dashboard_address": "localhost"}, ValueError, "dashboard_address"),
        ({"processes": False, "env": {"A": 1}}, ValueError, "env"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(options, error, named):
    with pytest.raises(error, match=named):
        local(**options)


def test_its_first_parameters_are_in_dasks_order():
    assert list(inspect.signature(LocalCluster).parameters)[:4] == [
        "name",
        "n_workers",
        "threads_per_worker",
        "processes",
    ]


def test_closing_ends_executors_and_leaves_no_descriptor():
    def use():
        with local(2) as cluster, Client(cluster) as client:
            wait(client.map(bytes, [1_000_000, 2_000_000]))
            return list(client.run(os.getpid).values())

    use()
    before = psutil.Process().num_fds()
    assert not any(is_alive(pid) for pid in use())
    wait_until(lambda: psutil.Process().num_fds() <= before)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_cluster_that_was_never_closed_ends_with_its_script(start_script, ending):
    script = start_script("""
        import os, sys, time
        from whimbrel import Client, LocalCluster
        client = Client(LocalCluster(n_workers=2, dashboard_address=None, local_directory="spill"))
        print(*client.run(os.getpid).values(), flush=True)
        future = client.submit(time.sleep, 1000)
        sys.stdin.read()
    """)
    executors = [int(pid) for pid in script.stdout.readline().split()]
    assert len(executors) == 2
    if ending == "kill":
        script.kill()
    else:
        assert (script.communicate(), script.returncode) == (("", ""), 0)
    wait_until(lambda: not any(is_alive(pid) for pid in executors))


def test_a_forked_child_leaves_its_parents_cluster_alone_and_can_start_its_own(run_script):
    done = run_script("""
        import os, sys, warnings
        from whimbrel import Client, LocalCluster
        warnings.simplefilter("ignore", DeprecationWarning)
        with LocalCluster(n_workers=1, dashboard_address=None) as cluster, Client(cluster) as client:
            if os.fork() == 0:
                with Client(cluster) as visitor, Client(n_workers=1, dashboard_address=None) as own:
                    print(visitor.submit(abs, -1).result(), own.submit(abs, -2).result())
                sys.exit()
            print(os.wait()[1], client.submit(abs, -3).result())
    """)
    assert done.stdout == "1 2\n0 3\n"


def test_a_script_ends_cleanly_while_daemon_threads_wait(run_script):
    run_script("""
        import contextlib, threading
        from whimbrel import LocalCluster
        cluster = LocalCluster(n_workers=0, dashboard_address=None)
        waited = threading.Semaphore(0)
        def wait():
            while True:
                with contextlib.suppress(OSError):
                    cluster.wait_for_workers(1, timeout=0.001)
                waited.release()
        for _ in range(4):
            threading.Thread(target=wait, daemon=True).start()
        for _ in range(20):
            waited.acquire()
    """)


def test_a_blocking_cluster_imports_nothing_slow(run_script):
    done = run_script("""
        import sys, whimbrel
        print([name for name in sys.modules if name.startswith("whimbrel.")])
        whimbrel.LocalCluster(n_workers=1, dashboard_address=None).close()
        print([name for name in ("asyncio", "dask", "numpy") if name in sys.modules])
    """)
    assert done.stdout == "[]\n[]\n"


def test_logs_appear_only_when_asked_for(run_script):
    source = "import whimbrel; whimbrel.LocalCluster(n_workers=1, dashboard_address=None, silence_logs=False)"
    assert "INFO" in run_script(source, check=False).stderr


def test_the_word_count_example_agrees_with_a_known_answer(run_script, tmp_path):
    texts = tmp_path / "texts"
    (texts / "deeper").mkdir(parents=True)
    for number in range(70):
        (texts / "deeper" / f"{number}.txt").write_bytes(
            b"One whimbrel, two WHIMBREL \xff" + b" sea" * number
        )
    done = run_script((ROOT / "examples/word_count.py").read_text(), texts)
    assert "2,415  sea\n         140  whimbrel\n" in done.stdout
    assert "2,695 words in 70 files, equal to the serial answer" in done.stdout


def test_scheduler_info_lists_the_workers(cluster, client):
    assert set(cluster.scheduler_info["workers"]) == set(client.nthreads())
