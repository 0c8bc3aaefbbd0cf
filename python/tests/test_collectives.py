"""``comm``, in gangs of processes, and of threads where a process for each rank would show no more."""

import os
import pickle
import signal
import threading
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from conftest import wait_until

import whimbrel
from whimbrel import CollectiveError

TOPOLOGIES = pytest.mark.parametrize("topology", ["mesh", "star"])


@pytest.fixture(scope="module")
def threads():
    """Ranks on threads of this process, which start for nothing."""
    options = {"processes": False, "n_workers": 1, "threads_per_worker": 5, "dashboard_address": None}
    with whimbrel.Client(**options, set_as_default=False) as client:
        yield client


@TOPOLOGIES
def test_two_ranks_share_a_text_and_a_sum(client, topology):
    def rank(comm):
        text = comm.broadcast("test1234" if comm.rank == 0 else None)
        large = comm.allreduce(np.arange(700_001.0) + comm.rank)
        assert np.array_equal(large, np.arange(700_001.0) * 2 + 1)
        return text, comm.allreduce(np.array([1, 2, 3])).tolist(), comm.local_rank, comm.processor_name

    names = ["rank:0", "rank:1"] if topology == "star" else [os.uname().nodename] * 2
    results = client.gang(rank, size=2, topology=topology).result()
    assert results == [("test1234", [2, 4, 6], rank, names[rank]) for rank in range(2)]


@pytest.mark.parametrize("size", [1, 3])
def test_every_numeric_type_reduces_as_in_numpy(threads, size):
    ufuncs = {"sum": np.add, "min": np.minimum, "max": np.maximum}
    ufuncs |= {"and": np.bitwise_and, "or": np.bitwise_or, "bitwise_xor": np.bitwise_xor}

    def numbers(rank, dtype, length):
        generator = np.random.default_rng(rank)
        if dtype.kind in "iu":
            return np.frombuffer(generator.bytes(length * dtype.itemsize), dtype)
        whole = generator.integers(-1, 2, length) * generator.integers(100, size=length)
        return (whole + 1j * whole[::-1] if dtype.kind == "c" else whole).astype(dtype)

    def rank(comm):
        checked = 0
        for dtype in map(np.dtype, [*"?bhilqBHILQefdgFDG", ">i4", ">f8"]):
            for op in list(ufuncs)[: {"c": 1, "f": 3}.get(dtype.kind)]:
                for length in (0, 5, 50_001 // dtype.itemsize):
                    inputs = [numbers(rank, dtype, length) for rank in range(size)]
                    native = dtype.newbyteorder("=")
                    reduced = comm.allreduce(inputs[comm.rank], op)
                    expected = ufuncs[op].reduce(inputs, dtype=native.type)
                    np.testing.assert_array_equal(reduced, expected, err_msg=op, strict=True)
                    checked += 1
        return checked

    assert threads.gang(rank, size=size).result() == [270] * size


def test_an_array_keeps_its_shape_whatever_its_layout_and_is_not_altered(threads):
    def rank(comm):
        grid = np.arange(12.0).reshape(3, 4)
        unaligned = np.frombuffer(b"." + grid.tobytes(), offset=1).reshape(3, 4)
        gapped = np.repeat(grid, 2, axis=1)[:, ::2]
        mine = [grid, np.asfortranarray(grid), gapped, unaligned][comm.rank]
        np.testing.assert_array_equal(comm.allreduce(mine), grid * 4, strict=True)
        assert mine.sum() == 66
        assert comm.allreduce(np.array(2.0)).shape == ()
        assert comm.allreduce(np.empty((2, 0))).shape == (2, 0)
        assert np.isnan(comm.allreduce(np.array([np.nan if comm.rank == 2 else 1.0]), "min"))
        assert repr(comm.allreduce(np.float32(comm.rank), "max")) == "np.float32(3.0)"
        assert comm.allreduce([1, 2, 3]).tolist() == [4, 8, 12]
        return True

    assert threads.gang(rank, size=4).result() == [True] * 4


def test_objects_are_reduced_by_their_own_operators(threads):
    def rank(comm):
        masked = np.ma.array([comm.rank, 1], mask=[False, comm.rank == 1])
        return (
            comm.allreduce(2**70),
            comm.allreduce(Fraction(1, comm.rank + 1)),
            comm.allreduce(Counter({"all": 1, comm.rank: 1})),
            comm.allreduce({comm.rank}, "or"),
            comm.allreduce("bca"[comm.rank], "max"),
            comm.allreduce(masked, "max").tolist(),
            comm.allreduce([2**70, 1]).tolist(),
        )

    counts = Counter({"all": 3, 0: 1, 1: 1, 2: 1})
    expected = 3 * 2**70, Fraction(11, 6), counts, {0, 1, 2}, "c", [2, None], [3 * 2**70, 3]
    assert threads.gang(rank, size=3).result() == [expected] * 3


@TOPOLOGIES
def test_any_object_is_broadcast_and_gathered(threads, topology):
    def rank(comm):
        sent = {"add": lambda x: x + 4, "array": np.arange(400_000).reshape(2, -1).T}
        received = comm.broadcast(sent if comm.rank == 4 else None, root=4)
        assert np.array_equal(received["array"], sent["array"]) and received["array"].flags.writeable
        assert comm.broadcast(None if comm.rank == 1 else "other", 1) is None
        parts = comm.allgather(np.full(comm.rank * 9000, comm.rank))
        return received["add"](1), [int(part.sum()) for part in parts]

    expected = 5, [rank * rank * 9000 for rank in range(5)]
    assert threads.gang(rank, size=5, topology=topology).result() == [expected] * 5


@pytest.mark.parametrize(
    ("odd", "own_error", "message"),
    [
        (lambda comm: comm.barrier(), CollectiveError, "rank 2 called barrier"),
        (lambda comm: comm.allreduce(np.ones((3, 2))), CollectiveError, r"in shape \(3, 2\)"),
        (lambda comm: comm.allreduce(np.ones((2, 3), "f4")), CollectiveError, "6 float32"),
        (lambda comm: comm.allreduce(1.0), CollectiveError, "of an object"),
        (lambda comm: comm.allreduce(np.ones(6), "mean"), ValueError, 'no op "mean"'),
        (lambda comm: comm.allreduce(np.ones(6), "xor"), ValueError, "no meaning for float64"),
        (lambda comm: comm.allreduce(["text"]), TypeError, "takes numbers"),
        (lambda comm: comm.broadcast(0, root=-1), ValueError, "no rank -1"),
        (lambda comm: comm.allgather(threading.Lock()), TypeError, "lock"),
    ],
)
def test_one_odd_call_raises_on_all_ranks_which_can_go_on(threads, odd, own_error, message):
    def rank(comm):
        with pytest.raises(own_error if comm.rank == 2 else CollectiveError, match=message):
            odd(comm) if comm.rank == 2 else comm.allreduce(np.ones((2, 3)))
        return comm.allreduce(1)

    assert threads.gang(rank, size=3).result() == [3] * 3


@TOPOLOGIES
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_call_raises_once_a_peer_has_returned(threads, topology, calls_before):
    def rank(comm):
        for _ in range(calls_before):
            comm.barrier()
        if comm.rank != 1:
            with pytest.raises(CollectiveError, match="cannot finish: rank"):
                comm.barrier()
        return comm.rank

    assert threads.gang(rank, size=4, topology=topology).result() == [0, 1, 2, 3]


@TOPOLOGIES
def test_the_death_of_a_rank_is_the_cause_and_not_what_its_peer_then_raises(client, topology):
    def rank(comm):
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    with pytest.raises(whimbrel.KilledWorker, match=r"rank 1.*SIGKILL"):
        client.gang(rank, size=2, topology=topology).result()


def test_a_failure_is_the_cause_and_not_what_its_peers_then_raise(threads):
    def rank(comm):
        comm.barrier()
        if comm.rank == 3:
            raise KeyError("the first cause")
        comm.barrier()

    for _ in range(10):
        with pytest.raises(KeyError, match="the first cause"):
            threads.gang(rank, size=5).result()


def test_a_wait_frees_the_interpreter_and_ends_when_cancelled(threads, tmp_path):
    def rank(comm):
        comm.barrier()
        if comm.rank == 1:
            # It outlasts its own cancellation, so that only that of rank 0 can end the wait.
            try:
                (tmp_path / "lingers").touch()
                wait_until((tmp_path / "ended").exists)
            finally:
                wait_until((tmp_path / "ended").exists)
        try:
            (tmp_path / "waits").touch()
            comm.barrier()
        except BaseException as error:
            (tmp_path / type(error).__name__).touch()
            (tmp_path / "ended").touch()
            raise

    gang = threads.gang(rank, size=2)
    wait_until((tmp_path / "waits").exists)
    wait_until((tmp_path / "lingers").exists)
    gang.cancel()
    wait_until((tmp_path / "ended").exists)
    assert (tmp_path / "Interrupted").exists()


def test_a_forked_child_neither_uses_comm_nor_harms_it(client):
    def rank(comm):
        comm.barrier()
        if (child := os.fork()) == 0:
            try:
                comm.barrier()
            except RuntimeError as error:
                raise SystemExit(7 if "forked child" in str(error) else 1) from None
        return comm.allgather(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    assert client.gang(rank, size=2).result() == [[7, 7]] * 2


def test_comm_cannot_leave_its_rank(threads):
    with pytest.raises(TypeError, match="belongs to its rank"):
        threads.gang(pickle.dumps, size=1).result()


def test_a_rank_may_be_a_coroutine(threads):
    async def rank(comm):
        return comm.allreduce(1)

    assert threads.gang(rank, size=2).result() == [2, 2]
