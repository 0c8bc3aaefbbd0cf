"""The calls that prepare every executor, on which worker plugins and uploads stand."""

import os
import signal
import sys

import pytest

from whimbrel import Client, KilledWorker
from whimbrel._executor.calls import encode_call


@pytest.fixture
def client():
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as own:
        yield own


def noting(word):
    return encode_call(lambda: vars(sys).setdefault("notes", []).append(word), (), {})


def notes(client, **options):
    return client.submit(lambda: sys.notes, pure=False, **options).result()


def test_every_executor_runs_them_in_order_before_its_first_task(client):
    (first,) = client.nthreads()
    for name, word in ("a", "old"), ("b", "b"), ("c", "c"), ("a", "new"):
        assert client._run(client._prepare(name, noting(word), noting(f"undo {word}"))) == {first: None}
    assert [client._run(client._unprepare("b")) for _ in range(2)] == [True, False]
    assert notes(client) == ["old", "b", "c", "undo old", "new", "undo b"]
    assert client._run(client._preparations()) == ["a", "c"]

    client.cluster.scale(2)
    client.wait_for_workers(2)
    (late,) = set(client.nthreads()) - {first}
    assert notes(client, workers=[late]) == ["new", "c"]
    client.restart()
    assert client.run(lambda: sys.notes) == {first: ["new", "c"], late: ["new", "c"]}


def test_one_that_raises_or_crashes_is_reported_and_stops_nothing(client):
    (raised,) = client._run(client._prepare("raises", encode_call(divmod, (1, 0), {}))).values()
    assert isinstance(raised, ZeroDivisionError)
    crash = encode_call(lambda: os.kill(os.getpid(), signal.SIGKILL), (), {})
    (crashed,) = client._run(client._prepare("crashes", crash)).values()
    assert isinstance(crashed, KilledWorker)
    assert "SIGKILL" in str(crashed)
    client._run(client._prepare("works", noting("works")))
    assert notes(client) == ["works"]
