"""The scheduler's HTTP server."""

import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import time
from urllib.parse import urlencode, urlsplit

import pytest
from conftest import WHIMBREL, require, small_disk, wait_until

import whimbrel

MARKUP = '</script><img src=x onerror="alert(1)">\\ \'&?#%+/\né'


@pytest.fixture(scope="module")
def dashboard():
    with whimbrel.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=":0") as cluster:
        yield cluster


@pytest.fixture
def served(dashboard):
    with whimbrel.Client(dashboard) as client:
        wait_until(lambda: api(client, "tasks")["total"] == 0)
        yield client


def request(client, path, token=True, method="GET", headers=()):
    link = urlsplit(client.dashboard_link)
    token = link.query.removeprefix("token=") if token is True else token
    connection = http.client.HTTPConnection(link.netloc)
    try:
        bearer = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request(method, path, headers={**bearer, **dict(headers)})
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers
    finally:
        connection.close()


def api(client, path, method="GET", status=200, **query):
    found, body, _ = request(client, f"/api/v1/{path}?{urlencode(query)}", method=method)
    assert found == status, body
    return json.loads(body)


def named(rows, field, name):
    (row,) = [row for row in rows if row[field] == name]
    return row


def hang(*_):
    while True:
        time.sleep(0.01)


def fail_until(flag, *_):
    if not flag.exists():
        raise OSError("not yet")
    return "mended"


@pytest.mark.parametrize("token", [None, "0" * 32])
def test_only_health_needs_no_token(served, token):
    assert request(served, "/health", token)[:2] == (200, "ok\n")
    for path in ["/", "/app.js", "/metrics", "/api/v1/workers", "/api/v1/overview", "/?token=", "/other"]:
        assert request(served, path, token)[0] == 401


def test_the_link_opens_the_page_and_its_files_on_loopback(served):
    link = urlsplit(served.dashboard_link)
    status, page, headers = request(served, f"/?{link.query}", token=None)
    assert (link.hostname, status) == ("127.0.0.1", 200)
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    files = re.findall(r'<(?:script src|link rel="stylesheet" href)="([^"]*)"', page)
    assert {request(served, f"/{file}", token=None)[0] for file in files} == {200}


def test_workers_are_listed_and_found_by_name_or_address(served):
    workers = api(served, "workers")["workers"]
    assert {worker["address"]: worker["nthreads"] for worker in workers} == served.nthreads()
    assert api(served, "worker", name=workers[1]["address"])["name"] == workers[1]["name"]
    assert wait_until(lambda: api(served, "worker", name=workers[0]["name"])["samples"])
    assert "nobody" in api(served, "worker", name="nobody", status=404)["error"]


def test_tasks_are_paged_filtered_and_counted(served):
    def invert(n):
        return 1 / n

    futures = served.map(invert, range(5))
    whimbrel.wait(futures)
    pages = [api(served, "tasks", offset=offset, limit=2) for offset in (0, 2, 4, 6)]
    shapes = [(page["total"], len(page["tasks"]), page["more"]) for page in pages]
    assert shapes == [(5, 2, True), (5, 2, True), (5, 1, False), (5, 0, False)]
    assert {task["key"] for page in pages for task in page["tasks"]} == {future.key for future in futures}
    (erred,) = api(served, "tasks", state="erred", function="invert")["tasks"]
    assert (erred["key"], erred["error"]) == (futures[0].key, "ZeroDivisionError: division by zero")
    (found,) = api(served, "tasks", search=futures[3].key[5:25])["tasks"]
    assert found["key"] == futures[3].key
    assert found in api(served, "tasks", worker=found["workers"][0])["tasks"]
    progress = named(api(served, "progress")["functions"], "function", "invert")
    assert [progress[field] for field in ("done", "erred", "total", "seconds_left")] == [4, 1, 5, None]


def test_progress_keeps_failures_and_cancels_apart_once_their_futures_are_gone(served):
    futures = served.map(lambda n: hang() if n == 2 else 1 / n, range(3), key="mixed")
    whimbrel.wait(futures[:2])
    futures[2].cancel()
    del futures
    wait_until(lambda: api(served, "tasks")["total"] == 0)
    progress = named(api(served, "progress")["functions"], "function", "mixed")
    assert [progress[field] for field in ("done", "errors", "cancelled", "total", "erred")] == [1, 1, 1, 3, 0]


def test_spill_is_shown_against_the_room_on_its_disk(daemons, tmp_path):
    disk, prefix = small_disk(tmp_path, "400m")
    scheduler = daemons.scheduler("--dashboard-address", ":0")
    flags = ["--name", "one", "--memory-limit", "200MiB", "--local-directory", disk / "not yet"]
    daemons.worker(scheduler.address, *flags, prefix=prefix)
    with whimbrel.Client(scheduler.address) as client:
        client.wait_for_workers(1)
        assert wait_until(lambda: api(client, "worker", name="one")["spill_capacity_bytes"]) == 400 << 20
        held = client.map(os.urandom, [10 << 20] * 30, pure=False)
        whimbrel.wait(held)
        (finding,) = wait_until(lambda: api(client, "findings")["findings"])
        assert finding["kind"] == "spilling"
        assert 380 << 20 < api(client, "worker", name="one")["spill_capacity_bytes"] < 420 << 20


@pytest.mark.parametrize(
    "target",
    [
        "tasks?limit=10001",
        "tasks?limit=-1",
        "tasks?state=lost",
        "tasks?limt=1",
        "stream?seconds=NaN",
        "stream?since=-1",
        "overview?bars=20001",
    ],
)
def test_a_bad_parameter_is_named(served, target):
    status, body, _ = request(served, f"/api/v1/{target}")
    assert status == 400
    assert re.split("[?=]", target)[1] in json.loads(body)["error"]


def test_the_first_answer_has_each_cause_with_its_arguments(served):
    def fit(depth):
        if depth % 3 == 0:
            raise ValueError(f"depth {depth} is too deep")
        return {1: 1}[depth % 3]

    futures = served.map(fit, range(30, 46))
    whimbrel.wait(futures)
    causes = [cause for cause in api(served, "overview")["errors"] if cause["function"] == "fit"]
    assert [(cause["message"].partition(":")[0], cause["count"]) for cause in causes] == [
        ("ValueError", 6),
        ("KeyError", 5),
    ]
    example = causes[0]["examples"][0]
    assert f"depth {example['arguments']} is" in example["message"]
    task = api(served, "task", key=example["key"])
    assert task["failure"]["arguments"] == example["arguments"]
    assert "in fit" in task["failure"]["traceback"]
    assert [event["event"] for event in task["history"]] == ["submitted", "started", "failed"]


def test_a_running_task_is_drawn_and_can_be_cancelled_with_its_consumer(served):
    hung = served.submit(hang, key=MARKUP)
    consumer = served.submit(str, hung)
    (running,) = wait_until(lambda: api(served, "overview")["running"])
    assert named(api(served, "stream")["bars"], "key", MARKUP)["state"] == "running"
    task = api(served, "task", key=running["key"])
    assert (task["can_cancel"], task["can_retry"], task["attempts"][0]["end"]) == (True, False, None)
    assert [other["key"] for other in task["consumer_tasks"]] == [consumer.key]
    assert "only a failed task" in api(served, "task/retry", "POST", 409, key=MARKUP)["error"]

    assert api(served, "task/cancel", "POST", key=MARKUP) == {"tasks": 2}
    with pytest.raises(whimbrel.CancelledError):
        consumer.result()
    wait_until(lambda: not api(served, "overview")["running"])
    events = [event["event"] for event in api(served, "task", key=MARKUP)["history"]]
    assert events == ["submitted", "started", "cancelled", "stopped"]


def test_a_failed_task_can_be_retried(served, tmp_path):
    future = served.submit(fail_until, tmp_path / "flag", key=("part", 1))
    whimbrel.wait(future)
    (tmp_path / "flag").touch()
    assert api(served, "task/retry", "POST", key="('part', 1)") == {"tasks": 1}
    wait_until(lambda: future.status == "finished")
    assert future.result() == "mended"
    attempts = api(served, "task", key="('part', 1)")["attempts"]
    assert [(one["state"], one["error"]) for one in attempts] == [
        ("failed", "OSError: not yet"),
        ("finished", None),
    ]


def test_a_job_is_shown_retried_and_cancelled(served, tmp_path):
    flag = tmp_path / "flag"
    job = served.job("a/b", lambda n: n if n < 2 else fail_until(flag) if n < 5 else hang(), range(6))
    shown = wait_until(lambda: (found := api(served, "job", name="a/b"))["pending"] == 1 and found)
    assert [shown[field] for field in ("state", "total", "done", "failed")] == ["running", 6, 2, 3]
    (cause,) = shown["errors"]
    assert sorted(example["arguments"] for example in cause["examples"]) == ["2", "3", "4"]
    assert len(api(served, "tasks", job="a/b", state="erred")["tasks"]) == 3
    flag.touch()
    assert api(served, "job/retry", "POST", name="a/b") == {"tasks": 3}
    wait_until(lambda: api(served, "job", name="a/b")["done"] == 5)
    saved = api(served, "task", key=cause["examples"][0]["key"])
    assert (saved["job"], "saved" in saved["why"]) == ("a/b", True)
    assert saved["arguments"] == cause["examples"][0]["arguments"]
    assert api(served, "job/cancel", "POST", name="a/b") == {"tasks": 1}
    job.forget()
    api(served, "job/retry", "POST", 404, name="a/b")


def test_an_action_needs_the_token_as_a_header_and_its_own_origin(served):
    future = served.submit(hang, pure=False)
    wait_until(lambda: api(served, "overview")["running"])
    link, path = urlsplit(served.dashboard_link), f"/api/v1/task/cancel?key={future.key}"
    assert request(served, f"{path}&{link.query}", None, "POST")[0] == 401
    assert request(served, path)[0] == 404
    for headers in [
        {"Origin": "http://other.invalid"},
        {"Origin": "null"},
        {"Origin": f"http://{link.hostname}:1"},
        {"Sec-Fetch-Site": "same-site"},
    ]:
        assert request(served, path, True, "POST", headers)[0] == 403
    assert api(served, "task", key=future.key)["state"] == "processing"
    proxied = {"Origin": "http://proxy.invalid", "X-Forwarded-Host": "proxy.invalid"}
    assert request(served, path, True, "POST", proxied)[0] == 200
    assert request(served, path, True, "POST", {"Origin": f"http://{link.netloc}"})[0] == 409


def test_a_transfer_and_its_edge_are_shown_and_outlive_their_tasks(served):
    first, second = api(served, "workers")["workers"]
    made = served.submit(bytes, 100_000, workers=[first["address"]])
    key = made.key
    served.submit(len, made, workers=[second["address"]]).result()
    del made
    wait_until(lambda: api(served, "task", key=key)["state"] == "forgotten")
    transfer = api(served, "transfers")["transfers"][0]
    assert (transfer["key"], transfer["from"], transfer["to"]) == (key, first["name"], second["name"])
    assert transfer["size_bytes"] >= 100_000
    assert {"from": "bytes", "to": "len", "count": 1} in api(served, "graph")["edges"]
    assert "never" in api(served, "task", key="never", status=404)["error"]


def test_many_attempts_are_folded_and_none_is_lost(served):
    since = api(served, "overview")["now"]
    served.gather(served.map(abs, range(3000), pure=False))
    bars = [bar for bar in api(served, "stream", since=since, bars=50)["bars"] if bar["function"] == "abs"]
    assert len(bars) <= 50
    assert sum(bar["count"] for bar in bars) == 3000


def test_metrics_pass_promtool(served):
    require(shutil.which("promtool"), "prometheus")

    def oddly_named():
        raise ValueError

    oddly_named.__name__ = oddly_named.__qualname__ = 'say "a\\b"\nagain'
    future = served.submit(oddly_named)
    whimbrel.wait(future)
    status, text, _ = request(served, "/metrics")
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    assert (status, checked.returncode, checked.stdout + checked.stderr) == (200, 0, "")
    assert all(line.startswith(("whimbrel_", "# ")) for line in text.splitlines())
    assert 'whimbrel_tasks{state="erred"} 1\n' in text
    assert 'whimbrel_function_failed_total{function="say \\"a\\\\b\\"\\nagain"} 1\n' in text


def test_status_prints_the_same_findings_and_errors(served):
    futures = [served.submit(int, "x"), served.submit(abs, 1, resources={"licence": 1})]
    whimbrel.wait(futures[0])
    wait_until(lambda: [one for one in api(served, "findings")["findings"] if one["kind"] == "idle_workers"])
    command = [WHIMBREL, "status", "--scheduler", served.scheduler.address]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "finding: 2 workers are idle while 1 task waits: such tasks need licence=1.\n" in text
    assert re.search(r"ValueError: invalid literal.* 1 +int +['\"]x['\"]", text)
    status = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    assert status["findings"] == api(served, "findings")["findings"]


def test_a_prefix_moves_every_path(daemons):
    scheduler = daemons.scheduler("--dashboard-address", ":0", "--dashboard-prefix", "user/me/")
    with whimbrel.Client(scheduler.address) as client:
        link = urlsplit(client.dashboard_link)
        assert link.path == "/user/me/"
        for path in [
            "/user/me/",
            "/user/me/app.js",
            "/user/me/metrics",
            "/user/me/api/v1/overview",
            "/health",
        ]:
            assert request(client, path)[0] == 200
        assert request(client, "/api/v1/overview")[0] == 404
        status, _, headers = request(client, f"/user/me?{link.query}", None)
        assert (status, headers["Location"]) == (307, f"./me/?{link.query}")
    refused = daemons.start(
        "scheduler", "--port", 0, "--dashboard-address", ":0", "--dashboard-prefix", "a/{b}"
    )
    assert refused.wait() == 1
    assert "no plain path" in refused.log.read_text()


def test_a_running_task_shows_its_logs_stack_and_profile(served):
    def chatter():
        print("to out")
        print("to err", file=sys.stderr)
        hang()

    def names(node):
        return {node["function"]}.union(*map(names, node["children"]))

    future = served.submit(chatter, key=("chatter", 0))
    key = wait_until(lambda: api(served, "overview")["running"])[0]["key"]
    wait_until(lambda: any(one["stderr"] for one in api(served, "logs", key=key)["attempts"]))
    (log,) = api(served, "logs", key=key)["attempts"]
    assert (log["stdout"], log["stderr"]) == ("to out\n", "to err\n")
    wait_until(lambda: "hang" in names(api(served, "profile", function="chatter")["root"]))
    stack = api(served, "stack", key=key)
    assert [frame["function"] for frame in stack["frames"]][-2:] == ["chatter", "hang"]
    assert stack["worker"] == log["worker"]
    future.cancel()
    assert "not running" in api(served, "stack", key=key, status=409)["error"]


def test_a_gang_is_listed_with_its_workers(served):
    gang = served.gang(hang, size=2)
    (shown,) = wait_until(lambda: [one for one in api(served, "gangs")["gangs"] if one["state"] == "running"])
    assert (shown["key"], shown["function"], shown["size"]) == (gang.key, "hang", 2)
    assert sorted(shown["workers"]) == [worker["name"] for worker in api(served, "workers")["workers"]]
    gang.cancel()


def test_a_worker_gives_its_own_log(daemons):
    scheduler = daemons.scheduler("--dashboard-address", ":0")
    daemons.worker(scheduler.address, "--name", "one")
    with whimbrel.Client(scheduler.address) as client:
        client.wait_for_workers(1)
        lines = wait_until(lambda: api(client, "worker/log", name="one")["lines"])
        assert lines[0]["message"].split()[0] in daemons.processes[1].log.read_text()
        api(client, "worker/log", name="two", status=404)
