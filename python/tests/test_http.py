"""The scheduler's HTTP server."""

import http.client
import json
from urllib.parse import urlsplit

import pytest

import whimbrel


@pytest.fixture(scope="module")
def served():
    with whimbrel.Client(n_workers=1, threads_per_worker=2, dashboard_address=":0") as client:
        yield client


def get(client, path, token=True):
    link = urlsplit(client.dashboard_link)
    token = link.query.removeprefix("token=") if token is True else token
    connection = http.client.HTTPConnection(link.netloc)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def api(client, path):
    status, body = get(client, f"/api/v1/{path}")
    assert status == 200, body
    return json.loads(body)


@pytest.mark.parametrize("token", [None, "0" * 32])
def test_only_health_needs_no_token(served, token):
    assert get(served, "/health", token) == (200, "ok\n")
    for path in ["/", "/page.js", "/api/v1/workers", "/api/v1/tasks", "/api/v1/progress", "/?token="]:
        assert get(served, path, token)[0] == 401


def test_the_link_opens_the_page_on_loopback(served):
    link = urlsplit(served.dashboard_link)
    status, page = get(served, f"/?{link.query}", token=None)
    assert (link.hostname, status) == ("127.0.0.1", 200)
    assert f'src="page.js?{link.query}"' in page


def test_the_page_does_not_echo_markup(served):
    status, page = get(served, "/?token=%22%3E%3Cimg%3E")
    assert status == 200
    assert "<img" not in page


def test_workers_are_listed(served):
    (worker,) = api(served, "workers")["workers"]
    assert {worker["address"]: worker["nthreads"]} == served.nthreads()


def test_tasks_are_paged_filtered_and_counted(served):
    def invert(n):
        return 1 / n

    futures = served.map(invert, range(5))
    whimbrel.wait(futures)
    pages = [api(served, f"tasks?offset={offset}&limit=2") for offset in (0, 2, 4)]
    assert [(page["total"], len(page["tasks"])) for page in pages] == [(5, 2), (5, 2), (5, 1)]
    assert {task["key"] for page in pages for task in page["tasks"]} == {future.key for future in futures}
    (erred,) = api(served, "tasks?state=erred")["tasks"]
    assert (erred["key"], erred["error"]) == (futures[0].key, "ZeroDivisionError: division by zero")
    (progress,) = api(served, "progress")["functions"]
    assert (progress["function"], progress["finished"], progress["erred"]) == ("invert", 4, 1)


@pytest.mark.parametrize("query", ["limit=10001", "limit=-1", "state=lost"])
def test_a_bad_parameter_is_named(served, query):
    status, body = get(served, f"/api/v1/tasks?{query}")
    assert status == 400
    assert query.partition("=")[0] in body
