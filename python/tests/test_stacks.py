"""The stacks of running tasks, and the profile."""

import ctypes
import os
import time

import pytest
from conftest import wait_until

import whimbrel


def functions(stack):
    return [frame.partition("\n")[0].rpartition(" in ")[2] for frame in stack]


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["without the lock", "holding it"])
def test_a_stuck_task_shows_its_stack_and_is_not_disturbed(client, tmp_path, library):
    def größe(descriptor):
        (tmp_path / "stuck").touch()
        # A signal would end this call early, with -1.
        return library(None).poll((ctypes.c_int * 2)(descriptor, 1), 1, 60_000)

    def outer():
        return größe(os.open(tmp_path / "fifo", os.O_RDWR))

    os.mkfifo(tmp_path / "fifo")
    future = client.submit(outer)
    consumer = client.submit(abs, future)
    wait_until((tmp_path / "stuck").exists)
    wait_until(lambda: client.why(future).endswith(", in größe"))
    [(worker, stacks)] = client.call_stack(consumer).items()
    assert stacks.keys() == {future.key} and future.key in client.processing()[worker]
    assert functions(stacks[future.key]) == ["outer", "größe"]
    assert ".poll(" in stacks[future.key][1] and __file__ in stacks[future.key][1]
    assert client.call_stack() == client.call_stack(keys=[future.key]) == {worker: stacks}

    (tmp_path / "fifo").write_text("go")
    assert consumer.result() == future.result() == 1
    assert client.call_stack(future) == {} and "\n" not in client.why(future)


def test_the_profile_counts_time_by_function_and_call(client, tmp_path):
    def nap():
        time.sleep(0.1)

    def hog():
        ctypes.PyDLL(None).usleep(500_000)

    def napper():
        nap(), nap(), nap()

    def hogger():
        hog()

    def path(profile):
        children = list(profile["children"].values())
        heaviest = max(children, key=lambda child: child["count"], default=None)
        return [] if heaviest is None else [heaviest["description"]["name"], *path(heaviest)]

    began = time.time()
    client.gather([client.submit(napper), client.submit(hogger)])
    wait_until(lambda: client.profile("hogger")["count"] >= 30 and client.profile("napper")["count"] >= 15)
    naps = client.profile(key="napper", start=began - 1)
    assert (naps["identifier"], path(naps)) == ("root", ["napper", "nap"])
    assert path(client.profile("hogger"))[:2] == ["hogger", "hog"]
    assert naps["count"] <= (time.time() - began) / 0.01 + 1
    [top] = [child for name, child in naps["children"].items() if name.startswith("napper;")]
    assert top["description"]["line"] == "nap(), nap(), nap()\n"

    assert client.profile("napper", stop=began - 5)["count"] == 0
    assert client.profile(start=time.time() + 5)["count"] == 0
    each = client.profile("napper", merge_workers=False)
    assert each.keys() == client.nthreads().keys()
    assert [client.profile("napper", workers=at)["count"] > 0 for at in each].count(True) == 1

    _, figure = client.profile(filename=tmp_path / "profile.html")
    assert (
        "hogger" in figure._repr_html_() and figure._repr_html_() in (tmp_path / "profile.html").read_text()
    )
    with pytest.raises(NotImplementedError, match="scheduler=True"):
        client.profile(scheduler=True)


def test_a_name_with_markup_stays_text_in_a_flame_graph(client):
    def nap():
        time.sleep(0.2)

    nap.__code__ = nap.__code__.replace(co_name='"><b>')

    def sampled_page():
        client.submit(nap, pure=False).result()
        return "b&gt;" in (page := client.profile(plot=True)[1]._repr_html_()) and page

    assert "<b>" not in wait_until(sampled_page)


def test_a_worker_in_this_process_shows_stacks_too():
    def waits():
        whimbrel.Event("seen").wait()

    with whimbrel.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        future = client.submit(waits)
        wait_until(lambda: ", in waits" in client.why(future))
        whimbrel.Event("seen").set()
        future.result()
