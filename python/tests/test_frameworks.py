"""Gangs of real frameworks. Each runs in network namespaces with no route out."""

import os
import sys
from pathlib import Path

import pytest
from conftest import ROOT, require
from isolated import isolated, run_python
from network import hosts

import whimbrel

# The addresses or interfaces on which a rank's process listens, and those that it is connected to.
SOCKETS = """
    def sockets(state, column):
        import os, subprocess
        command = ["ss", "--tcp", "--numeric", "--processes", "--no-header", "state", state]
        lines = subprocess.check_output(command, text=True).splitlines()
        ends = [line.split()[column] for line in lines if f"pid={os.getpid()}," in line]
        hosts = (end.rpartition(":")[0].rpartition("%")[2] for end in ends)
        return {host.strip("[]").removeprefix("::ffff:") for host in hosts}

    def listens_only_at_its_worker():
        import urllib.parse
        own = urllib.parse.urlsplit(whimbrel.get_worker().address).hostname
        return set() < sockets("listening", 2) <= {own, "lo"}
"""

# Each rank has a third of the range, so only a model made from all their rows is right on all of it.
BOOST = """
    def boost(comm, look):
        import numpy as np, xgboost
        assert (xgboost.collective.get_rank(), xgboost.collective.get_world_size()) == (comm.rank, 3)
        x = np.random.default_rng(comm.rank).uniform(comm.rank, comm.rank + 1, size=(300, 1))
        model = xgboost.train({"nthread": 1}, xgboost.DMatrix(x, label=x[:, 0] * 10), num_boost_round=15)
        assert np.allclose(model.inplace_predict(np.array([[0.5], [1.5], [2.5]])), [5, 15, 25], atol=1)
        look(comm)
        return bytes(model.save_raw())
"""

FAILURE = """
    def fail(comm, wait):
        if comm.rank == 1:
            raise KeyError("the first cause")
        wait()

    def check_failure(framework, wait):
        error = client.gang(fail, wait, size=2, framework=framework).exception(60)
        assert isinstance(error, KeyError), repr(error)
"""


def python_of(name):
    python = Path(os.environ.get("WHIMBREL_ENVS", ROOT / "target/envs"), name, "bin/python")
    require(python.exists(), f"{python}, which scripts/large/frameworks installs")
    return str(python)


def run_example(name, *args, python=sys.executable):
    with hosts("alone") as (host,):
        return run_python(host, python, ROOT / "examples/frameworks" / name, *args).splitlines()


def test_three_xgboost_ranks_with_different_rows_end_with_one_model(tmp_path):
    with isolated(tmp_path, workers=3) as cluster:
        cluster.run(
            SOCKETS,
            BOOST,
            """
            def look(comm):
                assert listens_only_at_its_worker(), sockets("listening", 2)

            assert len(set(client.gang(boost, look, size=3, framework="xgboost").result())) == 1
            """,
        )


def test_jax_starts_and_shuts_down_twice_at_each_size(tmp_path):
    with isolated(tmp_path, workers=2, slots=2) as cluster:
        cluster.run(
            SOCKETS,
            """
            def count(comm, reduce):
                import jax
                devices = jax.local_device_count(), jax.device_count()
                if reduce:
                    from jax.experimental.multihost_utils import process_allgather
                    assert process_allgather(comm.rank).tolist() == list(range(comm.size))
                    assert listens_only_at_its_worker(), sockets("listening", 2)
                return jax.process_index(), jax.process_count(), devices

            for turn in range(2):
                for size in (1, 2, 4):
                    gang = client.gang(count, (turn, size) == (1, 4), size=size, framework="jax")
                    assert gang.result() == [(rank, size, (1, size)) for rank in range(size)]
            """,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"framework": "pytorch"}, "no framework 'pytorch'; use one of .*'torch'"),
        ({"framework": "jax", "topology": "star"}, "connect to each other"),
    ],
)
def test_an_impossible_framework_is_refused_at_once(client, options, message):
    with pytest.raises(ValueError, match=message):
        client.gang(print, size=2, **options)


@pytest.mark.parametrize(
    ("framework", "message"),
    [("torch", "needs torch, which is not installed on "), ("xgboost-federated", "xgboost==3.2.0")],
)
def test_a_missing_framework_is_named_before_the_function_runs(client, tmp_path, framework, message):
    with pytest.raises(ImportError, match=message):
        client.gang(lambda comm: (tmp_path / "ran").touch(), size=1, framework=framework).result()
    assert not (tmp_path / "ran").exists()


def test_ranks_that_share_a_process_cannot_form_a_framework():
    options = {"processes": False, "n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with whimbrel.Client(**options) as client, pytest.raises(RuntimeError, match="a process for each rank"):
        client.gang(print, size=2, framework="xgboost").result()


LAYOUTS = pytest.mark.parametrize(("workers", "slots"), [(1, 3), (3, 1)], ids=["one host", "three hosts"])


@pytest.mark.large
@LAYOUTS
def test_federated_xgboost_trains_where_ranks_cannot_reach_each_other(tmp_path, workers, slots):
    with isolated(tmp_path, workers=workers, slots=slots, python=python_of("xgboost-federated")) as cluster:
        if workers > 1:
            for host in cluster.hosts:
                host.cut([other for other in cluster.hosts if other is not host])
        cluster.run(
            SOCKETS,
            BOOST,
            f"""
            def look(comm):
                assert sockets("listening", 2) == {{"127.0.0.1" if comm.rank else "lo"}}
                assert sockets("established", 3) == {{"127.0.0.1", {cluster.head.ip!r}}}

            for _ in range(2):
                gang = client.gang(boost, look, size=3, framework="xgboost-federated", topology="star")
                assert len(set(gang.result())) == 1
            """,
        )


@pytest.mark.large
def test_the_federated_server_asks_for_a_certificate(tmp_path):
    with isolated(tmp_path, workers=1, python=python_of("xgboost-federated")) as cluster:
        cluster.run("""
            def visit(comm):
                import os, socket, ssl, subprocess
                listing = subprocess.check_output(["ss", "-Htlnp"], text=True).splitlines()
                (end,) = [line.split()[3] for line in listing if f"pid={os.getpid()}," in line]
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                context.set_alpn_protocols(["h2"])
                plain = socket.create_connection(("127.0.0.1", int(end.rpartition(":")[2])), 30)
                with context.wrap_socket(plain) as visitor:
                    try:
                        # A server that accepts a client opens with its settings.
                        return visitor.recv(100)
                    except (ssl.SSLError, ConnectionError):
                        return b""

            assert client.gang(visit, size=1, framework="xgboost-federated").result() == [b""]
        """)


@pytest.mark.large
@LAYOUTS
def test_pytorch_trains_in_parallel_as_it_would_on_all_rows(tmp_path, workers, slots):
    with isolated(tmp_path, workers=workers, slots=slots, python=python_of("torch")) as cluster:
        cluster.run(
            SOCKETS,
            """
            def train(ranks, wrap):
                import torch
                torch.manual_seed(0)
                x, y = torch.randn(3, 32, 4)[ranks], torch.randn(3, 32, 1)[ranks]
                layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
                model = wrap(layers)
                optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
                for _ in range(20):
                    optimiser.zero_grad()
                    torch.nn.functional.mse_loss(model(x), y).backward()
                    optimiser.step()
                return torch.nn.utils.parameters_to_vector(layers.parameters()).detach()

            def rank(comm):
                import torch, torch.distributed as group
                assert (group.get_rank(), group.get_world_size()) == (comm.rank, 3)
                assert group.get_backend() == "gloo"
                assert listens_only_at_its_worker(), sockets("listening", 2)
                weights = train([comm.rank], torch.nn.parallel.DistributedDataParallel)
                assert torch.allclose(weights, train([0, 1, 2], lambda model: model), atol=1e-5)
                return weights.numpy().tobytes()

            assert len(set(client.gang(rank, size=3, framework="torch").result())) == 1
            """,
        )


@pytest.mark.large
@pytest.mark.parametrize(
    ("framework", "environment", "wait"),
    [
        ("xgboost", None, "import xgboost; xgboost.collective.broadcast(0, 1)"),
        ("xgboost-federated", "xgboost-federated", "import xgboost; xgboost.collective.broadcast(0, 1)"),
        ("jax", None, "from jax.experimental import multihost_utils as m; m.process_allgather(0)"),
        ("torch", "torch", "import torch; torch.distributed.barrier()"),
    ],
    ids=["xgboost", "federated", "jax", "torch"],
)
def test_a_failure_ends_ranks_that_wait_inside_the_framework(tmp_path, framework, environment, wait):
    python = python_of(environment) if environment else sys.executable
    with isolated(tmp_path, workers=2, python=python) as cluster:
        cluster.run(
            FAILURE,
            f"""
            check_failure({framework!r}, lambda: exec({wait!r}))
            assert client.gang(lambda comm: comm.size, size=2, framework={framework!r}).result(60) == [2, 2]
            """,
        )


@pytest.mark.large
def test_the_examples_run():
    line = "3 ranks made 1 model, which squares 2.5 to 6"
    assert line in run_example("train_xgboost.py")
    assert line in run_example("train_xgboost.py", "--federated", python=python_of("xgboost-federated"))
    assert "process 1 of 2 found [2.0, -3.0]" in run_example("train_jax.py")
    assert "rank 1 of 2 found [2.0, -3.0]" in run_example("train_torch.py", python=python_of("torch"))
    assert run_example("collectives.py") == [f"rank {rank} found [2.0, -3.0]" for rank in range(4)]
