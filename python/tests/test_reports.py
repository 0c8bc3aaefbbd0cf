"""The task stream, stories and reports, from Python and from a state directory."""

import asyncio
import gzip
import itertools
import json
import re
import signal
import subprocess
import time

import pytest
from conftest import WHIMBREL, kill_group, wait_until

import whimbrel

MARKUP = "</script><!--<script>é"


def recorded(page):
    return json.loads(re.search(r'id="recorded">(.*?)</script>', page, re.DOTALL)[1])


def slices(trace):
    """The trace's slices, once it is known that each is in a named thread and overlaps no other there."""
    events = json.loads(trace)["traceEvents"]
    threads = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    found = sorted(
        (event for event in events if event["ph"] == "X"), key=lambda one: (one["tid"], one["ts"], one["dur"])
    )
    assert all((one["pid"], one["tid"]) in threads and one["ts"] >= 0 and one["dur"] >= 0 for one in found)
    assert all(a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(found))
    return found


def refuse(text):
    raise ValueError(text)


def test_a_block_collects_just_the_attempts_that_ended_in_it(client):
    client.submit(abs, 0, pure=False).result()
    with whimbrel.get_task_stream() as stream:
        began = time.time()
        client.submit(time.sleep, 0.05, key=("nap", 0)).result()
        whimbrel.wait(client.submit(refuse, "no", key="('nap', 1)"))
    nap, failed = stream.data
    (times,) = nap["startstops"]
    assert (nap["key"], nap["status"], times["action"]) == (("nap", 0), "OK", "compute")
    assert nap["worker"] in client.nthreads()
    assert times["stop"] - times["start"] >= 0.0499
    assert began - 0.1 < times["start"] < time.time()
    assert (failed["key"], failed["status"], failed["exception_text"]) == (
        "('nap', 1)",
        "error",
        "ValueError: no",
    )


def test_start_stop_and_count_choose_records_as_in_dask(client):
    keys = [f"step-{number}" for number in range(5)]
    for key in keys:
        client.submit(time.sleep, 0.001, key=key).result()
    ends = [record["startstops"][0]["stop"] for record in client.get_task_stream(count=5)]

    def chosen(**arguments):
        return [record["key"] for record in client.get_task_stream(**arguments)]

    assert chosen(count=2) == keys[3:]
    assert chosen(count=0) == chosen(start=0, stop=0) == chosen(stop="1000h") == []
    assert chosen(start=ends[1], count=2) == keys[1:3]
    assert chosen(stop=ends[3], count=2) == keys[2:4]
    assert chosen(start=ends[1], stop=ends[3], count=1) == keys[1:4]
    assert chosen(start="1h")[-5:] == keys


def test_a_plot_is_a_page_that_can_be_saved(client, tmp_path):
    client.submit(abs, 1, key="drawn").result()
    _, figure = client.get_task_stream(count=1, plot="save", filename=tmp_path / "stream.html")
    page = (tmp_path / "stream.html").read_text()
    assert page == figure.html
    assert recorded(page)["stream"]["bars"][-1]["key"] == "drawn"
    assert "<script" not in figure._repr_html_()


def test_a_story_tells_each_attempt(client):
    future = client.submit(refuse, "no", retries=1, pure=False)
    whimbrel.wait(future)
    story = client.story(future.key, "unknown")
    assert [entry[3] for entry in story] == ["waiting", "processing", "erred", "processing", "erred"]
    assert {entry[:2] for entry in story} == {("scheduler", future.key)}
    assert story[-1][5].endswith(": ValueError: no")


def test_a_performance_report_holds_its_block_and_keeps_markup_as_text(client, tmp_path):
    whimbrel.wait(client.submit(refuse, "before the block", pure=False))
    with whimbrel.performance_report(tmp_path / "new" / "report.html"):
        client.gather(client.map(abs, range(500), pure=False))
        whimbrel.wait(client.submit(exec, f"raise OSError({MARKUP!r})", key=MARKUP))
    page = (tmp_path / "new" / "report.html").read_text()
    answers = recorded(page)
    assert MARKUP not in page
    assert not re.search(r"<script src|<link rel=.stylesheet", page)
    assert [cause["message"] for cause in answers["errors"]["errors"]] == [f"OSError: {MARKUP}"]
    assert {row["function"] for row in answers["overview"]["functions"]} == {"abs", "exec"}
    assert answers["task?key=%3C%2Fscript%3E%3C!--%3Cscript%3E%C3%A9"]["key"] == MARKUP
    assert answers["code"].startswith("def test_a_performance_report")
    trace = (tmp_path / "new" / "report.perfetto.json").read_text()
    assert sorted(one["name"] for one in slices(trace)) == ["abs"] * 500 + ["exec"]


def test_blocks_can_be_awaited_and_a_report_compressed(cluster, tmp_path):
    async def main():
        async with (
            whimbrel.Client(cluster, asynchronous=True) as client,
            whimbrel.performance_report(tmp_path / "report.html.gz"),
            whimbrel.get_task_stream() as stream,
        ):
            await client.submit(abs, 1, key="awaited")
        return stream.data

    assert [record["key"] for record in asyncio.run(main())] == ["awaited"]
    assert len(slices(gzip.decompress((tmp_path / "report.perfetto.json.gz").read_bytes()))) == 1


def report(folder, state):
    return subprocess.run([WHIMBREL, "report", state], cwd=folder, capture_output=True, text=True)


def reported_keys(folder, state):
    if report(folder, state).returncode != 0:
        return set()
    return {one["args"]["key"] for one in slices((folder / "whimbrel-report.perfetto.json").read_text())}


def test_a_state_directory_gives_a_report_after_a_kill_and_a_restart(daemons, tmp_path):
    state = tmp_path / "state"
    first = daemons.scheduler("--state-dir", state)
    daemons.worker(first.address)
    with whimbrel.Client(first.address) as client:
        failed = client.submit(int, "one", key="before")
        whimbrel.wait(failed)
        wait_until(lambda: reported_keys(tmp_path, state) == {"before"})
        kill_group(first)
        second = daemons.scheduler("--state-dir", state, port=first.address.rpartition(":")[2])
        client.submit(abs, 1, key="after").result()
    second.send_signal(signal.SIGTERM)
    assert second.wait() == 0
    assert reported_keys(tmp_path, state) == {"before", "after"}
    (cause,) = recorded((tmp_path / "whimbrel-report.html").read_text())["errors"]["errors"]
    assert (cause["count"], cause["examples"][0]["key"]) == (1, "before")
    assert (state / "trace").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "there is no trace"),
        (b"", "is damaged"),
        (b"whimbrel trace 1\n" + gzip.compress(b'{"answers": {}, "stream": {}}')[:-12], "is damaged"),
        (b"whimbrel trace 2\n", "format version 2"),
    ],
    # Gzip's header has the time, and all of pytest's workers must come to the same names.
    ids=["absent", "empty", "cut", "newer"],
)
def test_a_trace_that_cannot_be_read_is_named_and_stops_no_scheduler(daemons, tmp_path, content, said):
    if content is not None:
        (tmp_path / "trace").write_bytes(content)
    refused = report(tmp_path, tmp_path)
    assert refused.returncode == 1
    assert said in refused.stderr
    assert "hint:" in refused.stderr
    scheduler = daemons.scheduler("--state-dir", tmp_path)
    subprocess.run([WHIMBREL, "status", "--scheduler", scheduler.address], check=True)
