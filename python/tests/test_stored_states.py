"""The state directories that releases wrote, which every later one must open. Never change them.

`python test_stored_states.py FOLDER` writes one more, for a new version of a format.
"""

import contextlib
import operator
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from conftest import WHIMBREL, Daemons

import whimbrel

STATES = sorted(Path(__file__).with_name("states").iterdir())
LATER = {"later": 1}


def fill(client, folder):
    """Functions are named and not pickled whole, so that any Python loads them."""
    client.job("numbers", int, ["1", "two", "3"]).wait()
    client.job("large", bytes, [5000]).wait()
    client.options(time_limit="1h").job("waiting", operator.neg, [4, 5], retries=2, resources=LATER)
    client.job("commands", whimbrel.command(["echo", "{}"], cwd="/", capture=True), ["a b"], resources=LATER)
    done = client.submit(operator.add, 1, 2, key="done")
    failed = client.submit(operator.truediv, 1, 0, key="failed")
    whimbrel.wait([done, failed])
    waiting = client.submit(operator.mul, done, 10, key="waiting", resources=LATER, priority=3)
    gang = client.gang(getattr, "rank", size=2, resources=LATER)
    client.publish_dataset(futures={"failed": failed, "waiting": waiting, "gang": gang})
    whimbrel.Variable("rate").set(0.5)
    queue = whimbrel.Queue("todo")
    for item in "taken", "first", done:
        queue.put(item)
    queue.get()
    whimbrel.Event("ready").set()
    client.log_event("notes", {"step": 7})
    (folder / "uploaded.py").write_text("NAME = 'kept'\n")
    client.upload_file(str(folder / "uploaded.py"))


@pytest.mark.parametrize("stored", STATES, ids=lambda path: path.name)
def test_all_that_was_stored_is_there_and_what_waited_runs(stored, daemons, tmp_path):
    state = shutil.copytree(stored, tmp_path / "state")
    subprocess.run([WHIMBREL, "report", state], cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
    [report] = tmp_path.glob("*.html")
    assert "ZeroDivisionError" in report.read_text()

    scheduler = daemons.scheduler("--state-dir", state)
    with whimbrel.Client(scheduler.address) as client:
        numbers = client.jobs["numbers"].to_pandas()
        assert list(numbers.arguments) == ["1", "two", "3"]
        assert list(numbers.state) == ["finished", "failed", "finished"]
        assert list(numbers.result[::2]) == [1, 3] and "invalid literal" in numbers.error[1]
        assert list(client.jobs["large"].to_pandas().result) == [bytes(5000)]

        daemons.worker(scheduler.address, "--resources", "later=2", nthreads=2)
        assert client.gather(client.jobs["waiting"].futures) == [-4, -5]
        assert client.gather(client.jobs["commands"].futures) == [b"a b\n"]
        assert client.job("numbers", int, ["3", "4"]).wait()["finished"] == 3
        futures = client.get_dataset("futures")
        assert isinstance(futures["failed"].exception(), ZeroDivisionError)
        assert client.gather([futures["waiting"], futures["gang"]]) == [30, [0, 1]]
        assert whimbrel.Variable("rate").get() == 0.5
        first, done = whimbrel.Queue("todo").get(batch=True)
        assert (first, done.result()) == ("first", 3)
        assert whimbrel.Event("ready").is_set()
        assert [event for _, event in client.get_events("notes")] == [{"step": 7}]
        assert client.submit(lambda: __import__("uploaded").NAME).result() == "kept"


def write(state):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Daemons(Path(folder))) as daemons:
        scheduler = daemons.scheduler("--state-dir", state)
        worker = daemons.worker(scheduler.address)
        # The writer's own folders are left out of what is stored.
        no_folders = mock.patch("whimbrel._codec.functions.search_path", return_value=b"")
        with no_folders, whimbrel.Client(scheduler.address) as client:
            fill(client, Path(folder))
        for process in worker, scheduler:
            process.terminate()
            process.wait()
    for name in "lock", "reserve":
        (state / name).unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
