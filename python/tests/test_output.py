"""What tasks write: in their logs, and at their client, once."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
from conftest import Daemons, wait_until

import whimbrel

TALKER = """
    import sys, whimbrel
    from whimbrel import print, warn

    def talk():
        for number in range(200):
            print("line", number, sep="-")
        print("aside", end="!\\n", file=sys.stderr)
        warn("soon", FutureWarning)
"""
LINES = "".join(f"line-{number}\n" for number in range(200))


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """A scheduler with one worker of three threads, whose streams are a file."""
    with contextlib.closing(Daemons(tmp_path_factory.mktemp("remote"))) as daemons:
        scheduler = daemons.scheduler("--allowed-failures", 0)
        scheduler.worker = daemons.worker(scheduler.address, nthreads=3)
        yield scheduler


@pytest.fixture
def far(remote):
    with whimbrel.Client(remote.address) as client:
        yield client


@pytest.mark.parametrize("which", ["client", "far"])
def test_every_way_of_writing_arrives_in_order_before_the_result(request, which, capsys):
    def write():
        print("print")
        os.write(1, b"os\n")
        ctypes.CDLL(None).printf(b"printf\n")
        ctypes.CDLL(None).write(1, b"raw\n", 4)
        sys.stdout.buffer.write(bytearray(b"buffer\n"))
        subprocess.run(["echo", "child"])
        print("aside", file=sys.stderr)
        thread = threading.Thread(target=print, args=["thread é"])
        thread.start()
        thread.join()
        print("no end", end="")

    future = request.getfixturevalue(which).submit(write)
    future.result()
    stdout = "print\nos\nprintf\nraw\nbuffer\nchild\nthread é\nno end"
    assert capsys.readouterr() == (stdout, "aside\n")
    log = future.logs()
    assert (log, log.stdout, log.stderr) == (stdout.replace("thread", "aside\nthread"), stdout, "aside\n")


def test_tasks_on_threads_of_one_executor_keep_their_own_output(far, capsys):
    def write(name):
        barrier = vars(whimbrel.get_worker()).setdefault("barrier", threading.Barrier(3))
        for number in range(100):
            barrier.wait()
            print(name, number)
            os.write(1, b"%s os\n" % name.encode())
            ctypes.CDLL(None).printf(b"%s c\n", name.encode())
        barrier.wait()
        subprocess.run(["echo", name, "child"])
        barrier.wait()

    futures = far.map(write, "abc")
    far.gather(futures)
    expected = ["".join(f"{n} {i}\n{n} os\n{n} c\n" for i in range(100)) + f"{n} child\n" for n in "abc"]
    assert [future.logs() for future in futures] == expected
    assert sorted(capsys.readouterr().out.split()) == sorted("".join(expected).split())


def test_a_line_that_native_code_leaves_open_is_its_tasks(client):
    futures = client.map(lambda word: ctypes.CDLL(None).printf(word), [b"one", b"two", b"three"])
    client.gather(futures)
    assert [future.logs() for future in futures] == ["one", "two", "three"]


@pytest.mark.parametrize(("count", "every"), [(600, 3), (6000, 700)])
def test_quick_tasks_that_write_to_the_descriptor_are_told_apart(client, count, every):
    def write(number):
        if number % every == 0:
            os.write(1, b"%d\n" % number)

    futures = client.map(write, range(count))
    client.gather(futures)
    assert [future.logs() for future in futures] == [f"{n}\n" * (n % every == 0) for n in range(count)]


def test_a_worker_in_this_process_keeps_logs_and_gives_the_streams_back(capsys):
    streams = sys.stdout, sys.stderr
    with whimbrel.Client(processes=False, n_workers=2, dashboard_address=None) as client:
        futures = client.map(print, "ab")
        client.gather(futures)
        print("ours")
        assert [future.logs() for future in futures] == ["a\n", "b\n"]
    assert capsys.readouterr().out in ("a\nb\nours\n", "b\na\nours\n")
    wait_until(lambda: (sys.stdout, sys.stderr) == streams)


def test_each_attempt_has_its_log(client, tmp_path):
    def flaky():
        with open(tmp_path / "tries", "a") as file:
            print("try", number := file.tell())
            file.write("x")
        return 1 / (number == 2)

    future = client.submit(flaky, retries=2)
    future.result()
    assert future.logs().attempts == ["try 0\n", "try 1\n", "try 2\n"]
    assert future.logs().attempts[0].worker in client.nthreads()


def test_the_last_words_before_a_crash_are_kept(far, capsys):
    def crash():
        print("half a line", end="")
        ctypes.CDLL(None).write(2, b"fatal\n", 6)
        os.kill(os.getpid(), signal.SIGKILL)

    future = far.submit(crash)
    with pytest.raises(whimbrel.KilledWorker):
        future.result()
    assert future.logs() == "half a linefatal\n"
    assert capsys.readouterr() == ("half a line", "fatal\n")


def test_a_flood_reaches_the_client_whole_and_its_log_is_bounded(far, capsys):
    def flood():
        for number in range(400):
            print(f"{number:09}" * 11_111)

    future = far.submit(flood)
    future.result()
    assert capsys.readouterr().out == "".join(f"{number:09}" * 11_111 + "\n" for number in range(400))
    log = future.logs()
    assert 1_000_000 < len(log) < (1 << 20) + 200
    assert log.startswith("0" * 99_999 + "\n") and log.endswith("399\n") and "bytes are left out" in log


def test_output_comes_while_the_task_runs_and_only_to_its_client(remote, far, start_script):
    source = """
    import sys, whimbrel

    def talk():
        print("working", end="...")
        whimbrel.Event("heard").wait()

    with whimbrel.Client(sys.argv[1]) as client:
        client.submit(talk, key="talk").result()
    """
    script = start_script(source, remote.address)
    assert script.stdout.read(10) == "working..."
    far.submit(print, "ours").result()
    whimbrel.Event("heard").set()
    assert script.communicate() == ("", "")
    assert "working" not in remote.worker.log.read_text()


def test_what_no_task_writes_goes_to_the_workers_own_stream(remote, far, capsys):
    far.wait_for_workers(1)
    far.run(print, "from a call")
    far.run(os.system, "echo from its child")
    assert "from a call\nfrom its child\n" in remote.worker.log.read_text()
    assert capsys.readouterr().out == ""


def test_a_task_can_redirect_its_descriptor_and_c_stream(far, tmp_path):
    def silence():
        libc, saved = ctypes.CDLL(None), os.dup(1)
        stream = ctypes.c_void_p.in_dll(libc, "stdout")
        assert libc.fileno(stream) == 1
        with open(tmp_path / "caught", "w") as file:
            os.dup2(file.fileno(), 1)
        print("python")
        libc.printf(b"c\n")
        subprocess.run(["echo", "child"])
        libc.freopen(os.fsencode(tmp_path / "caught"), b"a", stream)
        libc.printf(b"reopened\n")
        libc.fflush(stream)
        os.dup2(saved, 1)
        print("back")

    future = far.submit(silence)
    future.result()
    assert (future.logs(), (tmp_path / "caught").read_text()) == ("back\n", "python\nc\nchild\nreopened\n")
    far.restart()


def test_the_output_of_nested_tasks_and_ranks_reaches_the_client(far, capsys):
    def outer():
        with whimbrel.worker_client() as inner:
            inner.submit(print, "inner").result()
            inner.submit(whimbrel.print, "to all").result()

    far.submit(outer).result()
    assert capsys.readouterr().out == "inner\nto all\n"
    far.gang(lambda comm: print("rank", comm.rank), size=2).result()
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1"]


class Cutter:
    """Passes connections on to a port, and breaks each once it has carried `limit` bytes one way."""

    def __init__(self, address, limit):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address, self.cuts = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}", 0
        threading.Thread(
            target=self.accept, args=[int(address.rpartition(":")[2]), limit], daemon=True
        ).start()

    def accept(self, port, limit):
        with contextlib.suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in ends, ends[::-1]:
                    threading.Thread(target=self.carry, args=[*pair, limit], daemon=True).start()

    def carry(self, source, sink, left):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(65536)) and (left := left - len(data)) > 0:
                sink.sendall(data)
            self.cuts += left <= 0
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


def test_output_arrives_once_through_links_that_break(daemons, capsys):
    def flood():
        for number in range(700):
            print(f"{number:09}" * 11_111)

    scheduler = daemons.scheduler()
    with (
        contextlib.closing(Cutter(scheduler.address, 23_000_000)) as workers,
        contextlib.closing(Cutter(scheduler.address, 37_000_000)) as clients,
        whimbrel.Client(clients.address) as client,
    ):
        daemons.worker(workers.address)
        client.submit(flood).result()
    assert workers.cuts >= 2 and clients.cuts >= 1
    assert capsys.readouterr().out == "".join(f"{number:09}" * 11_111 + "\n" for number in range(700))


def assert_said_once(ended):
    assert (ended.returncode, ended.stdout) == (0, LINES), ended.stderr
    assert ended.stderr.count("aside!\n") == 1
    assert ended.stderr.count("FutureWarning: soon") == ended.stderr.count("script.py:9: FutureWarning") == 1


@pytest.mark.parametrize("ending", ["", "other.close(); client.close()"])
def test_print_reaches_a_process_once_and_before_it_ends(remote, run_script, ending):
    source = f"""{TALKER}
    client, other = whimbrel.Client(sys.argv[1]), whimbrel.Client(sys.argv[1])
    client.submit(talk, pure=False).result()
    {ending}
    """
    assert_said_once(run_script(source, remote.address, check=False))


@pytest.mark.parametrize("processes", [True, False])
def test_a_local_cluster_prints_nothing_twice(run_script, processes):
    source = f"""{TALKER}
    with whimbrel.Client(n_workers=1, processes={processes}, dashboard_address=None) as client:
        with whimbrel.Client(client.cluster.scheduler_address) as by_address:
            by_address.submit(talk).result()
    """
    assert_said_once(run_script(source, check=False))


def test_print_reaches_clients_that_did_not_submit(remote, far, run_script, capsys):
    source = """
    import sys, whimbrel
    whimbrel.Client(sys.argv[1]).submit(lambda: (print("mine"), whimbrel.print("all"))).result()
    """
    assert run_script(source, remote.address).stdout == "mine\nall\n"
    far.run(whimbrel.print, "call")
    heard = []
    wait_until(lambda: heard.append(capsys.readouterr().out) or "call" in "".join(heard))
    assert "".join(heard) == "all\ncall\n"


def test_a_tasks_forked_child_prints_too(far, capsys):
    def fork():
        whimbrel.print("parent")
        child = multiprocessing.get_context("fork").Process(target=whimbrel.print, args=["child"])
        child.start()
        child.join()
        return child.exitcode

    assert far.submit(fork).result() == 0
    assert capsys.readouterr().out == "parent\nchild\n"


def test_what_is_printed_to_a_file_stays_there(far, capsys, tmp_path):
    def write():
        with open(tmp_path / "file", "w") as file:
            whimbrel.print(1, 2, file=file)

    far.submit(write).result()
    assert ((tmp_path / "file").read_text(), capsys.readouterr().out) == ("1 2\n", "")


def test_a_warning_that_will_not_pickle_arrives_as_text(far):
    def complain():
        warning = RuntimeWarning("odd")
        warning.lock = threading.Lock()
        whimbrel.warn(warning)

    with pytest.warns(UserWarning, match="odd"):
        far.submit(complain).result()


def test_daemons_give_their_own_logs_newest_first(far):
    with pytest.raises(whimbrel.KilledWorker):
        far.submit(os._exit, 7).result()
    [(address, lines)] = far.get_worker_logs().items()
    assert lines[0][0] == "WARNING" and "exited with code 7" in lines[0][1]
    assert "joined the cluster" in lines[-1][1]
    assert far.get_worker_logs(n=1, workers=[address]) == {address: lines[:1]}
    assert any("worker joined" in text and address in text for _, text in far.get_scheduler_logs())


def test_a_local_cluster_tells_its_workers_logs_apart(cluster, client):
    logs, (first, second) = cluster.get_logs(), client.nthreads()
    assert logs.keys() == {"Cluster", "Scheduler", first, second}
    assert first in logs["Scheduler"] and first in logs[first] and first not in logs[second]
    assert cluster.get_logs(cluster=False, scheduler=False, workers=[first]).keys() == {first}
