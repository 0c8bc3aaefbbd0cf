"""``progress`` in a terminal and in a real Jupyter kernel, and the HTML views."""

import os
import pty
import re
import time

import dask.array as da
import pytest
from conftest import PATIENCE_S
from jupyter_client.manager import start_new_kernel

from whimbrel import progress, wait

HOSTILE = "<img src=x onerror=alert(1)>"


def invert(n):
    return 1 / n


def after(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    print("it is there")


def bars(text):
    return [re.sub(r", [\d.]+ s$", "", line) for line in text.splitlines()]


def test_there_is_a_bar_for_each_function_with_its_failures(client, capsys):
    parts = client.map(invert, range(4))
    progress(parts, client.submit(sum, parts[1:]), width=4)
    assert bars(capsys.readouterr().out) == ["invert [####] 3 / 4, 1 failed", "sum    [####] 1 / 1"]


def test_the_tasks_behind_a_future_count_unless_complete_is_off(client, capsys):
    total = client.submit(sum, client.map(invert, range(1, 6)))
    progress(total, width=1, multi=False)
    progress(total, width=1, complete=False)
    progress([])
    assert bars(capsys.readouterr().out) == ["tasks [#] 6 / 6", "sum [#] 1 / 1"]


def test_collections_and_jobs_have_progress(client, capsys):
    progress(da.ones(8, chunks=2).persist(), multi=False, width=1)
    job = client.job("with progress", invert, [0, 1, 2])
    progress(job, multi=False, width=1)
    job.forget()
    assert bars(capsys.readouterr().out) == ["tasks [#] 4 / 4", "tasks [#] 2 / 3, 1 failed"]


def test_a_graph_that_is_deep_or_wide_is_counted_whole(client, capsys):
    last = client.submit(sum, client.map(abs, range(4500)))
    for _ in range(300):
        last = client.submit(int, last)
    progress(last, width=1)
    assert sorted(bars(capsys.readouterr().out)) == [
        "abs [#] 4,500 / 4,500",
        "int [#] 300 / 300",
        "sum [#] 1 / 1",
    ]


def screen(written):
    """The lines that a terminal is left with."""
    lines = []
    for part in re.split(r"(\x1b\[F|\r\n)", re.sub(r"\x1b\[(\?7.|J)", "", written)):
        if part == "\x1b[F":
            lines.pop()
        elif part.strip():
            lines.append(part)
    return "\n".join(lines)


def test_a_narrow_terminal_sees_the_counts_before_the_end_below_what_tasks_print(
    cluster, start_script, tmp_path
):
    near, far = pty.openpty()
    source = f"""
        import sys, test_progress, whimbrel
        sys.stdout = open({os.ttyname(far)!r}, "w")
        client = whimbrel.Client({cluster.scheduler_address!r})
        whimbrel.progress(client.submit(test_progress.after, {str(tmp_path / "go")!r}))
        print("the end")
    """
    process = start_script(source, env={"PYTHONPATH": os.path.dirname(__file__), "COLUMNS": "40"})
    with open(near, "rb", buffering=0) as terminal, open(far, "rb"):
        written = terminal.readline().decode()
        assert re.fullmatch(r"after \[ +\] 0 / 1, [\d.]+ s", screen(written))
        (tmp_path / "go").touch()
        while "the end" not in written:
            written += terminal.readline().decode()
        assert process.wait(PATIENCE_S) == 0
    printed, bar, _ = screen(written).splitlines()
    assert (printed, len(bar)) == ("it is there", 39)
    assert re.fullmatch(r"after \[#+\] 1 / 1, [\d.]+ s", bar)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_a_notebook_gets_its_cell_back_while_the_bar_moves(cluster, tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, kernel = start_new_kernel(cwd=os.path.dirname(__file__))
    shown = []
    try:
        cell = f"""
import whimbrel
client = whimbrel.Client({cluster.scheduler_address!r})
def held():
    import os, time
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.01)
held.__name__ = held.__qualname__ = {HOSTILE!r}
future = client.submit(held)
whimbrel.progress(future)
"""
        reply = kernel.execute_interactive(cell, output_hook=shown.append, timeout=PATIENCE_S)
        assert reply["content"]["status"] == "ok", reply["content"]
        [first] = [message["content"] for message in shown if message["msg_type"] == "display_data"]
        assert "0 / 1" in first["data"]["text/html"]
        assert "&lt;img" in first["data"]["text/html"]
        (tmp_path / "go").touch()
        while "1 / 1" not in str(last := kernel.get_iopub_msg(timeout=PATIENCE_S)["content"]):
            pass
        assert last["transient"] == first["transient"]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_views_show_their_facts_as_text(cluster, client):
    def fail():
        raise ValueError(HOSTILE)

    failed, fine = client.submit(fail, key=HOSTILE), client.submit(abs, -1)
    wait([failed, fine])
    assert failed._repr_html_().count("&lt;img") == 2
    assert "<img" not in failed._repr_html_()
    assert ">int<" in fine._repr_html_()
    for view in (client._repr_html_(), cluster._repr_html_()):
        assert all(address in view for address in [cluster.scheduler_address, *client.nthreads()])
