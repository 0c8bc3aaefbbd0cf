"""``whimbrel launch`` with the frameworks themselves, on one host and on several. They run the examples."""

import sys

import pytest
from launching import EXAMPLES, LISTENERS, PATIENCE_S, by_rank, finish, installed, site

large = pytest.mark.large
ONE_HOST, HOSTS = pytest.param((), id="local"), pytest.param((2, 1), id="hosts")
MPIS = [
    pytest.param("mpi", None, id="mpich"),
    pytest.param("openmpi", "openmpi4", id="openmpi4", marks=large),
    pytest.param("openmpi", "openmpi5", id="openmpi5", marks=large),
]


def python(environment):
    return installed(environment) if environment else sys.executable


def check_example(tmp_path, slots, mode, environment, example, says, size=3, at_end=""):
    """Each rank must say that it is one of ``size``, and nothing may listen on another interface."""
    with site(tmp_path, *slots) as made:
        text = (EXAMPLES / example).read_text().removesuffix(at_end)
        made.write("code/example.py", text + LISTENERS)
        result = made.launch(
            "-n", size, "--mode", mode, "--source", "code", "--", python(environment), "example.py"
        )
        assert list(made.temporary.glob("whimbrel-*")) == []
    lines = [line for rank in range(size) for line in result.ranks[rank]]
    said = [line for line in lines if line.startswith("rank ")]
    # MXNet numbers its workers as they arrive.
    said = sorted(said) if mode == "parameter-server" else said
    assert said == [f"rank {rank} of {size}: {says}" for rank in range(size)]

    listeners = {line.split()[-1] for line in lines if line.startswith("listens on")}
    # Open MPI always listens on every interface, and JAX's gloo on the address of the host's name.
    allowed = {"127.0.0.1", *[host.ip for host in made.hosts if slots or mode == "jax"]}
    assert mode == "openmpi" or (listeners and listeners <= allowed)


@pytest.mark.parametrize("slots", [ONE_HOST, HOSTS])
@pytest.mark.parametrize(("mode", "environment"), MPIS)
def test_mpi4py(tmp_path, slots, mode, environment):
    check_example(tmp_path, slots, mode, environment, "mpi_pi.py", "pi is 3.141593")


@pytest.mark.parametrize(("mode", "environment"), MPIS)
def test_mpi_ranks_are_whimbrels_and_know_who_shares_their_host(tmp_path, mode, environment):
    with site(tmp_path, 2, 1) as made:
        made.write(
            "places.py",
            """
            import os
            from mpi4py import MPI
            world, host = MPI.COMM_WORLD, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
            assert world.rank == int(os.environ["WHIMBREL_RANK"])
            assert host.rank == int(os.environ["WHIMBREL_LOCAL_RANK"])
            assert world.bcast(bytes(1 << 20) if world.rank == 2 else None, root=2) == bytes(1 << 20)
            print(world.size, *host.allgather(os.uname().nodename))
            """,
        )
        result = made.launch("-n", 3, "--mode", mode, "--", python(environment), "places.py")
    assert sorted(result.ranks.values()) == [["3 node1 node1"], ["3 node1 node1"], ["3 node2"]]


@pytest.mark.parametrize(("mode", "environment"), MPIS)
@pytest.mark.parametrize(
    ("rank", "end"), [(0, "world.Abort(7)"), (1, "world.Abort(7)"), (0, "os._exit(7)"), (2, "os._exit(7)")]
)
def test_an_mpi_rank_that_aborts_or_dies_ends_the_launch_with_its_code(
    tmp_path, mode, environment, rank, end
):
    program = f"""
        import os
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        assert world.size == 3
        if world.rank == {rank}:
            {end}
        world.barrier()
    """
    with site(tmp_path, 2, 1) as made:
        made.write("end.py", program)
        result = made.launch("-n", 3, "--mode", mode, "--", python(environment), "end.py", code=7)
    assert f"error: rank {rank} of 3: " in result.stderr


MPI4PY = "from mpi4py import MPI; wait = MPI.COMM_WORLD.barrier"
JAX = """
import jax
from jax.experimental.multihost_utils import process_allgather
jax.distributed.initialize()
wait = lambda: process_allgather(0)
"""
TORCH = "import torch.distributed as group; group.init_process_group('gloo'); wait = group.barrier"
HOROVOD = "import horovod.torch as hvd; hvd.init(); wait = hvd.barrier"
MXNET = """
import mxnet as mx
store, one = mx.kv.create("dist_sync"), mx.nd.ones(1)
store.init(0, one)
wait = lambda: (store.push(0, one), store.pull(0, one), one.wait_to_read())
"""


@pytest.mark.parametrize(
    ("mode", "environment", "join"),
    [
        pytest.param("mpi", None, MPI4PY, id="mpich"),
        pytest.param("jax", None, JAX, id="jax", marks=large),
        pytest.param("openmpi", "openmpi4", MPI4PY, id="openmpi4", marks=large),
        pytest.param("openmpi", "openmpi5", MPI4PY, id="openmpi5", marks=large),
        pytest.param("torch", "torch", TORCH, id="torch", marks=large),
        pytest.param("mpi", "horovod", HOROVOD, id="horovod", marks=large),
        pytest.param("parameter-server", "mxnet", MXNET, id="mxnet", marks=large),
    ],
)
def test_a_rank_whose_framework_holds_up_its_exit_still_fails_the_launch(tmp_path, mode, environment, join):
    program = f"{join}\nwait()\nimport os, sys\nif os.environ['WHIMBREL_RANK'] == '1': sys.exit(7)\nwait()"
    with site(tmp_path) as made:
        result = made.launch("-n", 2, "--mode", mode, "--", python(environment), "-c", program, code=7)
    assert "error: rank 1 of 2: " in result.stderr


LEAVE, JOIN = "if os.environ['WHIMBREL_RANK'] == '1': os._exit(0)", "from mpi4py import MPI"


def leave_early(made, mode, environment, *steps):
    program = "\n".join(["import os", *steps, "MPI.COMM_WORLD.barrier()"])
    return made.start("-n", 2, "--mode", mode, "--", python(environment), "-c", program)


@pytest.mark.parametrize(("steps", "call"), [((LEAVE, JOIN), "MPI_Init"), ((JOIN, LEAVE), "MPI_Finalize")])
def test_an_mpich_rank_that_leaves_early_fails_the_launch(tmp_path, steps, call):
    with site(tmp_path) as made:
        result = finish(leave_early(made, "mpi", None, *steps), 1)
    assert f"rank 1 of 2: the command exited without calling {call}" in result.stderr


@pytest.mark.parametrize(("mode", "environment"), MPIS[1:])
def test_an_open_mpi_rank_that_never_finalises_fails_the_launch(tmp_path, mode, environment):
    with site(tmp_path) as made:
        launch = leave_early(made, mode, environment, JOIN, LEAVE)
        _, stderr = launch.communicate(timeout=PATIENCE_S)
    # Open MPI aborts the other ranks, with a code of its own.
    assert launch.returncode > 0 and "error: rank 0 of 2: " in stderr


def test_ranks_that_never_speak_pmi_are_warned_about(tmp_path):
    with site(tmp_path) as made:
        result = made.launch("-n", 2, "--mode", "mpi", "--", "sh", "-c", "echo $PMI_RANK $PMI_SIZE")
    assert result.ranks == {0: ["0 2"], 1: ["1 2"]}
    assert "--mode openmpi" in by_rank(result.stderr)[0][0]


@pytest.mark.parametrize(
    ("slots", "size"), [pytest.param((), 4, id="local", marks=large), pytest.param((2, 1), 3, id="hosts")]
)
def test_a_bare_jax_initialize(tmp_path, slots, size):
    says = f"1 of {size} devices, sum is {sum(range(size + 1))}"
    check_example(tmp_path, slots, "jax", None, "jax_sum.py", says, size)


@large
@pytest.mark.parametrize("slots", [ONE_HOST, HOSTS])
@pytest.mark.parametrize("environment", ["torch", "horovod"], ids=["new", "old"])
def test_pytorch_over_gloo(tmp_path, slots, environment):
    at_end = "dist.destroy_process_group()\n"
    check_example(tmp_path, slots, "torch", environment, "torch_ddp.py", "slope is 2.000", at_end=at_end)


@large
@pytest.mark.parametrize("slots", [ONE_HOST, HOSTS])
def test_horovod(tmp_path, slots):
    check_example(tmp_path, slots, "mpi", "horovod", "horovod_fit.py", "slope is 2.000")


@large
@pytest.mark.parametrize("slots", [ONE_HOST, pytest.param((1, 1, 1), id="hosts")])
def test_mxnet_dist_sync(tmp_path, slots):
    check_example(tmp_path, slots, "parameter-server", "mxnet", "mxnet_fit.py", "slope is 2.000")
