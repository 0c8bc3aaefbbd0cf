"""Commands as tasks: `whimbrel run`, `whimbrel logs` and `whimbrel.command`."""

import contextlib
import json
import os
import pickle
import signal
import subprocess

import pytest
from conftest import PATIENCE_S, WHIMBREL, Daemons, is_alive, kill_group, wait_until

import whimbrel

# It notes five processes that ignore SIGTERM: itself, a child, one that left its session, one that
# cleared its environment, and an orphan in a session of its own.
STUBBORN = """trap '' TERM
sleep 1000 & a=$!
setsid sleep 1000 & b=$!
env -i sleep 1000 & c=$!
d=$(setsid sleep 1000 >/dev/null 2>&1 & echo $!)
echo begun
echo $$ $a $b $c $d >pids.new; mv pids.new pids
wait"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Of a scheduler with one worker of four slots."""
    with contextlib.closing(Daemons(tmp_path_factory.mktemp("commands"))) as daemons:
        scheduler = daemons.scheduler()
        daemons.worker(scheduler.address, nthreads=4)
        yield scheduler.address


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(flags, *words, at=None, prefix=()):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            env = {**os.environ, "WHIMBREL_SCHEDULER": at or ""}
            command = [*prefix, WHIMBREL, *flags.split(), *words]
            process = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True, **pipes)
            stack.enter_context(process)
            stack.callback(kill_group, process)
            return process

        yield start


@pytest.fixture
def run(start):
    def run(*args, input=b"", patience_s=PATIENCE_S, **options):
        process = start(*args, **options)
        stdout, stderr = process.communicate(input, patience_s)
        return process.returncode, os.fsdecode(stdout), os.fsdecode(stderr)

    return run


def stubborn_pids(folder):
    wait_until((folder / "pids").exists)
    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert len(pids) == 5
    return pids


def assert_all_end(pids):
    wait_until(lambda: not any(map(is_alive, pids)))


def test_an_item_is_always_text(run, tmp_path):
    items = ["a b", "$(touch x); `touch x` > x", "'\"{}", "-n", " *  ", "é", os.fsdecode(b"caf\xe9")]
    code, stdout, stderr = run(
        "run --each-line - -- printf <%s|%s>\\n {} x{}{}", input=os.fsencode("\n".join(items))
    )
    assert (code, stderr) == (0, "")
    assert sorted(stdout.splitlines()) == sorted(f"<{item}|x{item}{item}>" for item in items)
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    "saved",
    [b"\xef\xbb\xbf\xc3\xa9\r\n\r\n \t\r\nb\r\nb", "é\r\nb\r\nb\r\n".encode("utf-16"), "é\rb\rb\r".encode()],
)
def test_how_a_file_was_saved_changes_nothing(run, tmp_path, saved):
    (tmp_path / "items").write_bytes(saved)
    code, stdout, _ = run("run --each-line items -- echo [{}]")
    assert (code, sorted(stdout.split())) == (0, ["[b]", "[b]", "[é]"])


def test_each_commands_output_is_printed_whole(run, address):
    script = "for i in 1 2 3; do echo {}; echo {} >&2; sleep 0.01; done"
    code, stdout, stderr = run("run --array 1-8 -- sh -c", script, at=address)
    for text in stdout, stderr:
        lines = text.split()
        assert code == 0 and sorted(lines[::3]) == list("12345678")
        assert lines[::3] == lines[1::3] == lines[2::3]


def test_output_beyond_memory_and_logs_is_whole_for_a_late_reader(start, tmp_path):
    process = start("run --array 1-3 -- sh -c", "yes {} | head -c 20000000; touch {}")
    wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
    stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (0, b"")
    wholes = sorted(stdout[at : at + 20_000_000] for at in range(0, len(stdout), 20_000_000))
    assert wholes == [b"%d\n" % item * 10_000_000 for item in (1, 2, 3)]


def test_a_failure_names_its_item_and_its_end(run):
    script = "echo {}; case {} in 2) printf open >&2; exit 3;; 3) kill -SEGV $$;; esac"
    code, stdout, stderr = run("run --array 1-4 -- sh -c", script)
    assert (code, sorted(stdout.split())) == (1, ["1", "2", "3", "4"])
    assert sorted(stderr.splitlines()) == [
        "error: 2 of 4 commands failed",
        'error: item "2": sh exited with code 3',
        'error: item "3": sh was killed by SIGSEGV',
        "open",
    ]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("run --array 1-2 -- no-such-program {}", 'there is no program "no-such-program"'),
        ("run -- ./plain", "Permission denied"),
        ("run -- ./script", "the interpreter that its first line names does not exist"),
        ("run -- echo {}", "give --array or --each-line"),
        ("run --each-line absent -- true", "cannot read absent"),
        ("run --each-line plain -- true", "line 2 of plain holds a NUL"),
        ("run --array 5-1 -- true", "give rising ranges"),
        ("run --detach -- true", "--detach needs a cluster"),
        ("run --memory 1000TB -- true", "this machine has"),
    ],
)
def test_what_cannot_run_is_explained(run, tmp_path, flags, said):
    (tmp_path / "plain").write_text("a\nb\0\n")
    (tmp_path / "script").write_text("#!/no/such/shell\n")
    (tmp_path / "script").chmod(0o755)
    code, stdout, stderr = run(flags)
    assert code != 0 and stdout == "" and said in stderr, stderr


def test_a_local_cluster_fits_the_command_and_runs_it_here(run, tmp_path):
    assert run("run --cpus 500 --memory 10MB -- pwd") == (0, f"{tmp_path}\n", "")
    assert run("run --each-line - -- false") == (0, "", "")


def test_only_the_attempt_that_counts_is_on_standard_output(run):
    script = "if [ ! -e {} ]; then touch {}; echo early {}; exit 1; fi; [ {} = 2 ] || echo late {}"
    code, stdout, stderr = run("run --array 1-2 --retries 1 -- sh -c", script)
    assert (code, stdout, sorted(stderr.splitlines())) == (0, "late 1\n", ["early 1", "early 2"])


def test_an_attempt_whose_worker_died_is_not_on_standard_output(daemons, start, tmp_path):
    scheduler = daemons.scheduler()
    worker = daemons.worker(scheduler.address)
    script = "[ -e begun ] || { echo early; touch begun; sleep 1000; }"
    process = start("run --name died --array 1-2 -- sh -c", script, at=scheduler.address)
    wait_until(lambda: b"early" in start("logs died", at=scheduler.address).stdout.read())
    kill_group(worker)
    daemons.worker(scheduler.address)
    assert (*process.communicate(), process.returncode) == (b"", b"early\n", 0)


@pytest.mark.parametrize("loses_worker", [False, True])
def test_output_that_a_killed_scheduler_held_is_repeated_or_missed(daemons, start, tmp_path, loses_worker):
    flags = "--state-dir", tmp_path / "state", "--worker-timeout", "5s" if loses_worker else "60s"
    scheduler = daemons.scheduler(*flags)
    # The link cannot hold all of this, and the worker can.
    script = "until [ -e go ]; do sleep 0.02; done; yes {} | head -c 3500000"
    process = start("run --name held --array 1-2 -- sh -c", script, at=scheduler.address)
    worker = daemons.worker(scheduler.address)
    with whimbrel.Client(scheduler.address) as client:
        wait_until(lambda: "held" in client.jobs and client.jobs["held"].info()["running"])
        process.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        client.jobs["held"].wait()
    kill_group(scheduler)
    if loses_worker:
        kill_group(worker)
        daemons.worker(scheduler.address)
    daemons.scheduler(*flags, port=scheduler.address.rpartition(":")[2])
    process.send_signal(signal.SIGCONT)
    stdout, stderr = process.communicate()
    if len(stdout) < 7_000_000:
        assert process.returncode == 1 and b'item "2": its output was lost' in stderr and loses_worker
    else:
        assert (process.returncode, stderr, stdout.count(b"1\n")) == (0, b"", 1_750_000)


def test_too_many_failures_cancel_the_rest(run, tmp_path):
    code, _, stderr = run("run --array 1-2000 --max-fails 2 -- sh -c", "touch {}; exit 1")
    assert code == 1 and "were cancelled" in stderr and 3 <= len(list(tmp_path.iterdir())) < 2000


def test_a_time_limit_ends_the_whole_tree(run, tmp_path, address):
    code, stdout, stderr = run("run --time-limit 2s -- sh -c", STUBBORN, at=address)
    assert (code, stdout) == (1, "begun\n") and "time limit of 2s" in stderr
    assert_all_end(stubborn_pids(tmp_path))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_run_that_is_ended(start, tmp_path, sent):
    process = start("run -- sh -c", STUBBORN)
    pids = stubborn_pids(tmp_path)
    os.killpg(process.pid, sent)
    assert process.wait() == (130 if sent == signal.SIGINT else -sent)
    assert_all_end(pids)


def test_a_cancelled_command_hears_sigterm_first(client, tmp_path):
    script = f"trap 'echo tidied; exit' TERM; ({STUBBORN}) & wait"
    future = client.submit(whimbrel.command(["sh", "-c", script], cwd=tmp_path))
    pids = stubborn_pids(tmp_path)
    future.cancel()
    assert_all_end(pids)
    wait_until(lambda: future.logs() == "begun\ntidied\n")


def test_what_a_command_leaves_behind_ends_with_it(client):
    left = whimbrel.command(
        ["sh", "-c", "sleep 1000 >/dev/null 2>&1 & echo $!; (sleep 0.1; echo 0) &"], capture=True
    )
    pid, late = client.submit(left).result().split()
    assert late == b"0"
    assert_all_end([int(pid)])


def test_a_reader_that_goes_away_ends_the_run(start):
    process = start("run --array 1-50000 -- echo {}")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (0, b"")


def test_a_failure_counts_though_the_reader_goes_away(start):
    process = start("run --array 1-100000 -- sh -c", "[ {} != 1 ] && echo {}")
    assert b'item "1"' in process.stderr.readline()
    process.stdout.close()
    assert process.wait() == 1


@pytest.mark.parametrize(
    "count", [1000, pytest.param(100_000, marks=[pytest.mark.large, pytest.mark.timeout(1800)])]
)
def test_many_commands_need_few_descriptors(run, count):
    limited = ["sh", "-c", 'ulimit -n 128; exec "$@"', "sh"]
    code, stdout, stderr = run(f"run --array 1-{count} -- echo {{}}", prefix=limited, patience_s=1800)
    assert (code, stderr, sorted(map(int, stdout.split()))) == (0, "", list(range(1, count + 1)))


def test_more_slots_than_descriptors_allow_take_turns(daemons, run):
    scheduler = daemons.scheduler()
    daemons.worker(scheduler.address, nthreads=64, prefix=["sh", "-c", 'ulimit -n 128; exec "$@"', "sh"])
    assert run("run --array 1-128 -- sleep 0.2", at=scheduler.address) == (0, "", "")


def test_a_named_run_repeats_only_what_failed(run, tmp_path, address):
    again = ("run --name again --array 1-3 -- sh -c", "[ {} != 2 -o -e fixed ] && echo {}")
    code, stdout, stderr = run(*again, at=address)
    assert (code, sorted(stdout.split())) == (1, ["1", "3"]) and "whimbrel retry again" in stderr
    (tmp_path / "fixed").touch()
    assert run(*again, at=address) == (0, "2\n", "")
    assert run("logs again", at=address)[1] == "==> 1 <==\n1\n==> 2 <==\n2\n==> 3 <==\n3\n"
    assert run("run --name again --array 1-3 -- true", at=address)[0] == 1


def test_logs_follow_a_detached_job_to_its_end(start, run, tmp_path, address):
    script = "echo first {}; until [ -e go ]; do sleep 0.02; done; echo then {} >&2"
    code, stdout, _ = run("run --detach --array 7-8 -- sh -c", script, at=address)
    assert code == 0
    job = stdout.strip()
    one, every = (
        start(f"logs {job} --task 8 --follow", at=address),
        start(f"logs {job} -f --json", at=address),
    )
    assert one.stdout.readline() == b"first 8\n"
    first = every.stdout.readline()
    (tmp_path / "go").touch()
    assert (one.stdout.read(), one.wait()) == (b"then 8\n", 0)
    pieces = [json.loads(line) for line in [first, *every.stdout]]
    assert sorted(piece["stdout"] + piece["stderr"] for piece in pieces) == [
        f"{word} {item}\n" for word in ("first", "then") for item in (7, 8)
    ]

    logs = json.loads(run(f"logs {job} --json", at=address)[1])
    assert [(log["arguments"], log["attempt"], log["stdout"], log["stderr"]) for log in logs] == [
        (item, 1, f"first {item}\n", f"then {item}\n") for item in "78"
    ]
    assert run(f"logs --task {logs[0]['key']}", at=address) == (0, "first 7\nthen 7\n", "")
    for wrong in f"logs {job} --task 1", "logs nameless", "logs --task nameless":
        assert run(wrong, at=address)[0] == 1


def test_python_runs_commands_as_tasks_and_jobs(client, tmp_path, capsys):
    show = whimbrel.command(
        ["sh", "-c", 'printf "%s$SEP" "$1"; pwd', "sh", "{}"], cwd=tmp_path, env={"SEP": "@"}
    )
    assert client.submit(pickle.loads(pickle.dumps(show)), "a b").result() == b""
    assert capsys.readouterr().out == f"a b@{tmp_path}\n"

    echo = whimbrel.command(["echo", "{}"], capture=True)
    items = [1, 0.5, tmp_path, b"\xff", client.submit(str.upper, "made")]
    assert client.gather(client.map(echo, items)) == [
        b"1\n",
        b"0.5\n",
        b"%s\n" % tmp_path,
        b"\xff\n",
        b"MADE\n",
    ]
    for wrong, said in ([[1]], "an item must be text"), ([1, 2], "takes one item"), ([], "given no item"):
        with pytest.raises(Exception, match=said):
            client.submit(echo, *wrong).result()
    with pytest.raises(TypeError, match=r"shlex\.split"):
        whimbrel.command("echo hi")

    job = client.job(tmp_path.name, whimbrel.command(["sh", "-c", "echo no {} >&2; exit {}"]), [0, 4])
    whimbrel.wait(job.futures)
    assert "exited with code 4" in str(job.futures[1].exception()) and job.futures[1].logs() == "no 4\n"
    job.forget()


def test_a_python_jobs_row_is_found_by_its_text(client, run, tmp_path):
    job = client.job(tmp_path.name, print, ["a", "b"])
    job.wait()
    assert run(f"logs {job.name} --task b", at=client.scheduler_info()["address"]) == (0, "b\n", "")
    job.forget()
