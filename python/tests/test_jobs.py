"""Jobs and ``errors``, on the shared cluster."""

import asyncio
import dataclasses
import os
import sys
import threading
import time
import types
import uuid

import numpy as np
import pandas as pd
import pytest
from conftest import wait_until

import whimbrel
from whimbrel import Client, wait
from whimbrel._jobs.identity import of_function


@pytest.fixture
def name(client):
    """A job's name, which is forgotten after the test."""
    chosen = f"job-{uuid.uuid4().hex}"
    yield chosen
    if chosen in client.jobs:
        client.jobs[chosen].forget()


class Noting:
    """Calls a function, and notes each row in a file."""

    def __init__(self, function, path):
        self.function, self.path = function, path
        path.touch()

    def __call__(self, row):
        with self.path.open("a") as file:
            file.write(f"{row}\n")
        return self.function(row)

    def take(self):
        rows = sorted(map(int, self.path.read_text().split()))
        self.path.write_text("")
        return rows


def fit(row):
    if row["seed"] % 4 == 1:
        raise ValueError(f"did not converge after {row['seed'] * 7} steps at rate {row['rate']}")
    if row["seed"] % 8 == 2:
        return {}[f"layer_{row['seed']}"]
    return row["seed"] / (row["seed"] % 20)


def hang_on_zero(row):
    while row == 0:
        time.sleep(0.01)
    return row


def test_a_sweep_is_seen_by_cause_and_only_its_failures_are_rerun(client, name):
    rows = [{"seed": seed, "rate": 0.1**seed} for seed in range(40)]
    job = client.job(name, fit, rows)
    futures = job.futures
    info = job.wait()
    assert (info["state"], info["rows"], info["finished"], info["failed"]) == ("failed", 40, 23, 17)

    causes = client.errors(job)
    assert [(cause.count, cause.error.split(":")[0]) for cause in causes] == [
        (10, "ValueError"),
        (5, "KeyError"),
        (2, "ZeroDivisionError"),
    ]
    assert causes[0].arguments[0] == "{'seed': 1, 'rate': 0.1}"
    assert "in fit" in causes[0].traceback
    assert client.errors(futures) == causes == client.errors(name)
    assert "did not converge" in client.why(futures[1])

    before = job.to_pandas()
    assert list(before.columns) == ["arguments", "state", "result", "error", "duration", "worker", "key"]
    assert list(before.arguments) == rows
    assert before.state.value_counts().to_dict() == {"finished": 23, "failed": 17}
    assert (before.result[3], before.error[2]) == (1.0, "KeyError: 'layer_2'")
    assert before.duration.notna().all()
    assert set(before.worker) <= set(client.nthreads())

    job.retry(fn=lambda row: -1.0)
    expected = list(before.result.fillna(-1.0))
    assert client.gather(futures) == expected == list(job.to_pandas().result)
    assert client.errors(job) == []


def test_calling_again_runs_only_the_rows_without_a_result(client, name, tmp_path):
    noting = Noting(lambda row: 12 // row, tmp_path / "ran")
    client.job(name, noting, [3, 0, 2, 2]).wait()
    assert noting.take() == [0, 2, 2, 3]

    job = client.job(name, noting, iter([4, 2, 3, 0, 2, 2]))
    assert job.wait()["rows"] == 6
    assert noting.take() == [0, 2, 4]
    assert list(job.to_pandas().result) == [3, 6, 4, None, 6, 6]
    assert list(client.jobs[name].to_pandas().arguments) == [3, 0, 2, 2, 4, 2]
    assert client.submit(sum, job.futures[:3]).result() == 13
    assert noting.take() == []


def test_another_function_is_refused_until_the_job_is_forgotten(client, name):
    job = client.job(name, lambda row: row + 1, range(3))
    old = job.futures
    assert client.gather(old) == [1, 2, 3]
    with pytest.raises(RuntimeError, match=r"different function, and has 3 results(.|\n)*hint"):
        client.job(name, lambda row: row + 2, range(5))
    assert job.info()["rows"] == 3

    job.forget()
    assert name not in client.jobs
    assert "forgotten" in repr(job)
    assert client.gather(client.job(name, lambda row: row + 2, range(3)).futures) == [2, 3, 4]
    assert client.gather(old) == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ("rate = {}\ndef fit(row): return rate", True),
        ("real = {}\ndef fit(row): return row.real", False),
        ("PARAMS = dict(depth=[{}])\ndef fit(row): return PARAMS", True),
        ("data = pathlib.Path('v{}')\ndef fit(row): return data", True),
        ("step = functools.partial(pow, exp={})\ndef fit(row): return step(row)", True),
        ("class Kind(enum.Enum): A = {}\ndef fit(row): return Kind.A.value", True),
        ("class Net: _depth = {}\ndef fit(row): return Net._depth", True),
        ("class Net:\n @functools.cached_property\n def n(_): return {}\ndef fit(row): return Net().n", True),
    ],
)
@pytest.mark.parametrize("importable", [False, True])
def test_what_a_function_uses_is_part_of_it(source, counts, importable, monkeypatch):
    def identity(number):
        module = types.ModuleType("model")
        if importable:
            monkeypatch.setitem(sys.modules, "model", module)
        exec("import enum, functools, pathlib\n" + source.format(number), vars(module))
        return of_function(module.fit)

    assert identity(1) == identity(1)
    assert (identity(1) != identity(2)) == counts


def test_a_job_outlives_its_client_with_its_large_arguments(cluster, client, name):
    table = np.arange(100_000)
    gate = whimbrel.Event(name, client=client)
    with Client(cluster) as first:
        offset = first.submit(lambda: whimbrel.Event(name).wait() and 5)
        first.job(name, lambda row: int(row[0][row[1]]) + row[2], [(table, at, offset) for at in range(4)])
    gate.set()
    job = client.jobs[name]
    assert client.gather(job.futures) == [5, 6, 7, 8]
    assert job.to_pandas().arguments[1].startswith("(<ndarray of shape (100000,)>, 1, <Future")


def test_cancel_stops_a_running_row_and_retry_brings_it_back(client, name):
    job = client.job(name, hang_on_zero, range(6))
    wait_until(lambda: job.info()["finished"] == 5)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.01)
    job.cancel()
    assert list(job.to_pandas().state) == ["cancelled"] + ["finished"] * 5
    with pytest.raises(whimbrel.CancelledError):
        job.futures[0].result()

    job.retry()
    wait_until(lambda: "has been running" in client.why(job.futures[0]))
    assert client.gather(job.retry(fn=lambda row: "fixed").futures) == ["fixed", 1, 2, 3, 4, 5]


def test_a_job_stands_for_its_futures_and_cancelling_one_cancels_its_row(client, name):
    job = client.job(name, hang_on_zero, range(3))
    job.futures[0].cancel()
    assert [job.wait()[state] for state in ("finished", "cancelled")] == [2, 1]
    assert len(wait(job.retry(fn=abs)).done) == 3


def test_max_fails_cancels_the_rest(client, name):
    def slow_failure(row):
        time.sleep(0.03)
        raise ValueError(row)

    info = client.job(name, slow_failure, range(3000), max_fails=2).wait()
    assert 2 < info["failed"] < 100
    assert info["failed"] + info["cancelled"] == 3000
    assert "max-fails" in info["halted"]
    assert client.jobs[name].retry(fn=abs).wait()["finished"] == 3000


def test_failures_within_max_fails_and_retries_stop_nothing(client, name, tmp_path):
    noting = Noting(lambda row: 1 // row, tmp_path / "ran")
    for _ in range(2):
        info = client.job(name, noting, range(4), retries=2, max_fails=1).wait()
        assert (info["finished"], info["failed"], info["halted"]) == (3, 1, None)
        assert noting.take().count(0) == 3


def test_options_apply_and_may_change_between_calls(client, name, tmp_path):
    def outlast_the_limit(seconds):
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        time.sleep(seconds)

    job = client.options(time_limit="50ms").job(name, outlast_the_limit, [0.4])
    job.wait()
    [cause] = job.errors()
    assert ("time limit" in cause.error, cause.arguments) == (True, ["0.4"])
    (tmp_path / "open").touch()
    assert client.gather(client.job(name, outlast_the_limit, [0.4]).futures) == [None]


def test_a_result_that_cannot_be_saved_fails_its_row(client, name):
    job = client.job(name, lambda row: threading.Lock() if row else 0, [0, 1])
    assert job.wait()["failed"] == 1
    assert "lock" in job.errors()[0].error


def test_whole_numbers_stay_exact_beside_a_failure(client, name):
    job = client.job(name, lambda row: (2**60 + 1) // row, [1, 0])
    job.wait()
    assert list(job.to_pandas().result) == [2**60 + 1, None]


def test_a_job_with_no_rows_has_ended(client, name):
    job = client.job(name, abs, [])
    assert (job.wait()["state"], job.futures, len(job.to_pandas())) == ("finished", [], 0)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((abs, abs, [1]), TypeError, "its name"),
        (("", abs, [1]), RuntimeError, "one line"),
        (("a\nb", abs, [1]), RuntimeError, "one line"),
        (("bad", [1], abs), TypeError, "callable"),
        (("bad", abs, pd.DataFrame({"a": [1]})), TypeError, "to_dict"),
        (("bad", abs, "rows"), TypeError, "letters"),
        (("bad", abs, [1, threading.Lock()]), TypeError, "serialize"),
    ],
)
def test_bad_input_starts_nothing(client, arguments, error, text):
    with pytest.raises(error, match=text):
        client.job(*arguments)
    assert "bad" not in client.jobs


def test_an_asynchronous_client_awaits_a_job(cluster, name):
    async def main():
        async with Client(cluster.scheduler_address, asynchronous=True) as client:
            job = await client.job(name, abs, [-1, None])
            await job.wait()
            return list((await job.to_pandas()).result), len(await client.errors(job))

    assert asyncio.run(main()) == ([1, None], 1)


def test_views_keep_text_as_text(client):
    name = f"<b>{uuid.uuid4()}"
    job = client.job(name, int, ["<script>"])
    job.wait()
    assert repr(job) == f"<Job {name!r}: 1 failed>"
    views = job._repr_html_() + job.errors()._repr_html_()
    assert "&lt;script&gt;" in views
    assert "<script>" not in views
    assert name not in views
    assert job.errors().to_pandas()["count"].tolist() == [1]
    job.forget()


@dataclasses.dataclass
class Setting:
    depth: int


def spoil(options, *others, **keywords):
    options.clear()
    raise RuntimeError("spoilt")


def test_a_plain_failure_shows_the_arguments_as_they_were_given(client):
    future = client.submit(spoil, {"b": 1, "a": Setting(2)}, np.zeros((3, 4)), client.submit(abs, -7), k="x")
    consumer, long = client.submit(str, future), client.submit(spoil, [], "é" * 10_000)
    wait([consumer, long])
    [cause] = client.errors([future, consumer, client.submit(abs, 1)])
    assert (cause.count, cause.keys) == (2, [future.key])
    assert cause.arguments == ["{'b': 1, 'a': Setting(depth=2)}, <ndarray of shape (3, 4)>, 7, k='x'"]
    assert len(client.errors(long)[0].arguments[0].encode()) <= 200
    assert future.key in [key for cause in client.errors() for key in cause.keys]


def test_a_crash_shows_its_arguments_too():
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        future = client.submit(lambda *_, **__: os._exit(3), (1, "a"), {2.5}, Setting(1), k=None)
        wait(future)
        assert client.errors(future)[0].arguments == ['(1, "a"), {2.5}, <object>, k=None']
