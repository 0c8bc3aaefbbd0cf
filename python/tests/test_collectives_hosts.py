"""``comm`` between hosts, and through broken links and restarts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import kill_group, wait_until
from isolated import isolated
from network import ip

import whimbrel

# Four ranks, two on each host, move about 8 MB each. It prints how much left each rank's host.
TRAFFIC = """
    def rank(comm):
        def sent():
            return next(int(line.split()[9]) for line in open("/proc/self/net/dev") if "eth0" in line)

        comm.barrier()
        before = sent()
        comm.barrier()
        data = bytes(range(251)) * 32_000
        assert comm.broadcast(data if comm.rank == 0 else None) == data
        assert comm.allreduce(comm.rank) == sum(range(comm.size))
        return round((sent() - before) / len(data))
"""


def test_a_broadcast_crosses_once_between_hosts_and_never_within_one(tmp_path):
    with isolated(tmp_path, workers=2, slots=2) as cluster:
        assert cluster.run(TRAFFIC, "print(client.gang(rank, size=4).result())") == "[1, 1, 0, 0]\n"


def test_hosts_that_cannot_reach_each_other_can_form_a_star_and_are_told_so(tmp_path):
    with isolated(tmp_path, workers=2) as cluster:
        for host, other in zip(cluster.hosts, reversed(cluster.hosts), strict=True):
            ip("-n", host.namespace, "route", "add", "prohibit", other.ip)
        cluster.run(
            TRAFFIC,
            """
            assert client.gang(rank, size=2, topology="star").result() == [1, 0]
            error = client.gang(rank, size=2).exception()
            assert "cannot connect to rank 1" in str(error) and "star" in str(error), repr(error)
            """,
        )


def test_on_a_tls_cluster_ranks_speak_tls(tmp_path):
    with isolated(tmp_path, workers=2, flags=["--protocol", "tls"]) as cluster:
        cluster.run("""
            def rank(comm):
                import socket
                comm.barrier()
                with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
                    tap.bind(("eth0", 0))
                    tap.setblocking(False)
                    assert comm.allgather("in the clear " * 200) == ["in the clear " * 200] * 2
                    seen = b""
                    try:
                        while True:
                            seen += tap.recv(65536)
                    except BlockingIOError:
                        return len(seen) > 2600, b"in the clear" in seen

            assert client.gang(rank, size=2).result() == [(True, False)] * 2
        """)


@pytest.mark.parametrize(
    ("topology", "calls_before", "outcome"), [("mesh", 0, 2), ("mesh", 1, 2), ("star", 1, "raised")]
)
def test_a_restart_of_the_scheduler_makes_no_rank_hang(daemons, tmp_path, topology, calls_before, outcome):
    def rank(comm):
        import time

        for _ in range(calls_before):
            comm.barrier()
        (tmp_path / f"ready-{comm.rank}").touch()
        while comm.rank == 1 and not (tmp_path / "restarted").exists():
            time.sleep(0.01)
        try:
            comm.barrier()
            return comm.allreduce(1)
        except whimbrel.CollectiveError:
            return "raised"

    scheduler = daemons.scheduler("--state-dir", tmp_path / "state")
    daemons.worker(scheduler.address, nthreads=2)
    with whimbrel.Client(scheduler.address) as client:
        gang = client.gang(rank, size=2, topology=topology)
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        kill_group(scheduler)
        daemons.scheduler("--state-dir", tmp_path / "state", port=scheduler.address.rpartition(":")[2])
        (tmp_path / "restarted").touch()
        assert gang.result(60) == [outcome] * 2


@pytest.mark.large
def test_a_link_that_falls_silent_makes_the_call_raise(tmp_path):
    with isolated(tmp_path, workers=2) as cluster, ThreadPoolExecutor() as pool:
        script = pool.submit(
            cluster.run,
            f"""
            def rank(comm):
                import numpy, pathlib
                comm.barrier()
                pathlib.Path({str(tmp_path)!r}, f"ready-{{comm.rank}}").touch()
                try:
                    while True:
                        comm.allreduce(numpy.ones(100_000))
                except whimbrel.CollectiveError as error:
                    return "link to it is broken" in str(error)

            assert client.gang(rank, size=2).result() == [True, True]
            """,
        )
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        cluster.hosts[0].cut(cluster.hosts[1:])
        script.result()
