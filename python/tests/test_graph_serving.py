"""Where the parts live, what readers map, and what is left after a loss or a close."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE_S, ROOT, kill_group, wait_until
from graph_cases import check_batch, contents, make_graph
from network import hosts

import whimbrel
from whimbrel import graph

MADE, IDS = make_graph()


@pytest.fixture
def folder(tmp_path):
    graph.partition(MADE, tmp_path / "graph", parts=3)
    return tmp_path / "graph"


def mapped(folder, pid="self"):
    """The parts, and the book's files, that the process maps."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split(f"{folder}/")[1].partition("/")[0] for line in lines if f"{folder}/" in line}


def start_workers(daemons, scheduler, client, count):
    """Each daemon by its worker's address."""
    processes = {str(name): daemons.worker(scheduler.address, "--name", name) for name in range(count)}
    client.wait_for_workers(count)
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {address: processes[str(info["name"])] for address, info in workers.items()}


@pytest.mark.parametrize("shared_memory", [True, False])
def test_an_epoch_outlives_its_servers_and_closing_frees_everything(daemons, folder, shared_memory):
    scheduler = daemons.scheduler()
    with whimbrel.Client(scheduler.address) as client:
        workers = start_workers(daemons, scheduler, client, 3)
        with graph.serve(client, folder, shared_memory=shared_memory) as served:
            servers = [workers[address] for address in served.workers]
            loaders = [graph.Loader(served, IDS, [3, 3], batch_size=4, seed=1) for _ in range(2)]
            expected = contents(loaders[0])
            assert [mapped(folder, server.pid) for server in servers] == [{f"part-{n}"} for n in range(3)]
            assert len(mapped(folder)) == (5 if shared_memory else 0)

            batches = []
            for batch in loaders[1]:
                batches.append(batch)
                if len(batches) == 5:
                    kill_group(servers[0])
                if len(batches) == 30:
                    servers[1].terminate()
                    servers[1].wait()
            assert contents(batches) == expected
            wait_until(lambda: {workers[address] for address in served.workers} == {servers[2]})

            def sample(served):
                return os.getpid(), served.sample_neighbors(IDS, 2, seed=7)

            executor, edges = client.submit(sample, served).result()
            assert np.array_equal(edges, sample(served)[1])
            assert len(mapped(folder, executor)) == (5 if shared_memory else 0)

        assert not mapped(folder, servers[2].pid)
        wait_until(lambda: not mapped(folder) and not mapped(folder, executor))
        for use in (lambda: list(loaders[0]), client.submit(sample, served, pure=False).result):
            with pytest.raises(RuntimeError, match="no longer served"):
                use()
        served.close()


def test_a_frozen_servers_part_moves(daemons, folder):
    scheduler = daemons.scheduler()
    with whimbrel.Client(scheduler.address) as client:
        workers = start_workers(daemons, scheduler, client, 2)
        with graph.serve(client, folder, shared_memory=False) as served:
            expected, frozen = served.sample_neighbors(IDS, 2, seed=1), served.workers[1]
            workers[frozen].send_signal(signal.SIGSTOP)
            assert np.array_equal(served.sample_neighbors(IDS, 2, seed=1), expected)
            assert frozen not in served.workers
            workers[frozen].send_signal(signal.SIGCONT)
            wait_until(lambda: not mapped(folder, workers[frozen].pid))


def test_the_end_of_the_serving_client_frees_everything(cluster, folder, start_script):
    source = """
        import sys
        from whimbrel import Client, graph

        graph.serve(Client(sys.argv[1]), sys.argv[2])
        print("serving", flush=True)
        input()
    """
    script = start_script(source, cluster.scheduler_address, folder)
    assert script.stdout.readline() == "serving\n"
    assert len(mapped(folder)) == 3
    kill_group(script)
    wait_until(lambda: not mapped(folder))

    with whimbrel.Client(cluster) as client:
        served = graph.serve(client, folder)
        served.sample_neighbors(IDS, 1)
    wait_until(lambda: not mapped(folder))
    with pytest.raises(RuntimeError, match="no longer served"):
        served.sample_neighbors(IDS, 1)


def test_parts_answer_while_every_slot_is_taken(client, folder):
    def occupy(arrived, release):
        arrived.put(None)
        return release.wait(PATIENCE_S)

    arrived, release = whimbrel.Queue(), whimbrel.Event()
    tasks = [client.submit(occupy, arrived, release, workers=[w], pure=False) for w in client.nthreads()]
    arrived.get(batch=len(tasks))
    with graph.serve(client, folder, shared_memory=False) as served:
        check_batch(next(iter(graph.Loader(served, IDS, [2, 2]))), MADE, [2, 2], replace=True)
    release.set()
    assert all(client.gather(tasks))


def test_a_forked_child_samples_and_leaves_the_graph_served(cluster, folder, run_script):
    source = """
        import os, sys, warnings
        from whimbrel import Client, graph

        warnings.simplefilter("ignore", DeprecationWarning)
        with graph.serve(Client(sys.argv[1]), sys.argv[2], shared_memory=False) as served:
            sample = lambda: print(served.sample_neighbors([5], 4, seed=1), flush=True)
            sample()
            if not os.fork():
                sample()
                sys.exit()
            os.wait()
            sample()
    """
    first, *rest = run_script(source, cluster.scheduler_address, folder).stdout.splitlines()
    assert rest == [first, first]


@pytest.mark.parametrize(("protocol", "tunnel"), [("tcp", True), ("tls", False), ("ucx", False)])
def test_a_client_on_another_host_samples_with_no_folder(daemons, folder, protocol, tunnel):
    source = """
import sys
from whimbrel import Client, graph

with graph.serve(Client(sys.argv[1]), sys.argv[2]) as served:
    [batch] = graph.Loader(served, [5], [-1])
    assert (served.node_data("id", [3, 4, 5] * 100_000).reshape(-1, 3) == [3, 4, 5]).all()
    print(*batch.node_data["id"][batch.blocks[0].src])
"""
    with hosts("scheduler", "worker", "laptop") as (head, node, laptop):
        if tunnel:
            node.cut([laptop], reset=True)
        scheduler = daemons.scheduler("--host", head.ip, "--protocol", protocol, prefix=head.prefix)
        daemons.worker(scheduler.address, prefix=node.prefix)
        hide = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', folder]
        line = [*laptop.prefix, *hide, sys.executable, "-c", source, scheduler.address, folder]
        output = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert list(map(int, output.split())) == list(MADE.src[MADE.dst == 5])


def test_the_folder_of_every_version_is_still_served(client):
    folders = sorted((ROOT / "graph/tests/folders").iterdir())
    assert folders
    for folder in folders:
        with graph.serve(client, folder) as served:
            [batch] = graph.Loader(served, [10], [-1])
        assert batch.blocks[0].src_nodes.tolist() == [10, 30, 40]
        assert batch.blocks[0].edge_data["weight"].tolist() == [102, 106]
        assert batch.node_data["x"].tolist() == [[2, 3], [6, 7], [8, 9]]
