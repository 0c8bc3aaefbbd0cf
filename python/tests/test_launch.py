"""``whimbrel launch`` itself: what ranks are told, their output, and how a launch ends."""

import json
import os
import signal
import subprocess
import sys

import pytest
from conftest import is_alive, wait_until
from launching import by_rank, finish, site

REPORT = """
    import json, os, sys
    print(json.dumps({"argv": sys.argv[1:], "cwd": os.getcwd(), **os.environ}))
"""

# Each process leaves its pid, and its child's, in a file named for it.
LINGER = "own=$0$WHIMBREL_RANK; sleep 600 & echo $$ $! > part.$own; mv part.$own pids.$own; wait"


def reports(result):
    return [json.loads(result.ranks[rank][0]) for rank in range(len(result.ranks))]


def lingering(folder, count):
    files = wait_until(lambda: len(found := list(folder.glob("pids.*"))) == count and found)
    return [int(pid) for file in files for pid in file.read_text().split()]


@pytest.fixture
def local(tmp_path):
    with site(tmp_path) as made:
        yield made


@pytest.fixture
def two_hosts(tmp_path):
    with site(tmp_path, 2, 1) as made:
        yield made


def test_one_plain_rank_simply_runs_the_program(local):
    result = local.launch("--", "sh", "-c", 'printf "size $WHIMBREL_SIZE"; echo oh >&2')
    assert (result.stdout, result.stderr) == ("size 1", "oh\n")


def test_a_local_cluster_fits_more_ranks_than_cores_and_each_line_has_its_rank(local):
    size = os.cpu_count() + 3
    script = 'printf "$WHIMBREL_RANK of "; echo $WHIMBREL_SIZE; seq 2000; printf "no newline" >&2'
    result = local.launch("-n", size, "--", "sh", "-c", script)
    assert result.ranks == {r: [f"{r} of {size}", *map(str, range(1, 2001))] for r in range(size)}
    assert len(result.stdout.splitlines()) == size * 2001
    assert by_rank(result.stderr) == {rank: ["no newline"] for rank in range(size)}


def test_ranks_are_told_their_places_and_get_variables_and_hyperparameters(two_hosts):
    two_hosts.write("report.py", REPORT)
    two_hosts.write("h.json", '{"lr": 1e-3, "note": "a b; $(c)"}')
    flags = ("--env", "A=x=y z", "--env", "EMPTY=", "--hyperparameters", "h.json")
    told = reports(two_hosts.launch("-n", 3, *flags, "--", "python", "report.py", "own"))

    def each(name):
        return [rank[name] for rank in told]

    assert (each("WHIMBREL_RANK"), each("WHIMBREL_SIZE")) == (["0", "1", "2"], ["3"] * 3)
    assert sorted(each("WHIMBREL_LOCAL_RANK")) == ["0", "0", "1"]
    (hosts,), (coordinator,) = set(each("WHIMBREL_HOSTS")), set(each("WHIMBREL_COORDINATOR"))
    assert sorted(hosts.split(",")) == [host.ip for host in two_hosts.hosts]
    assert coordinator.partition(":")[0] == hosts.partition(",")[0]
    assert each("argv") == [["own", "--lr", "1e-3", "--note", "a b; $(c)"]] * 3
    assert (each("A"), each("EMPTY"), each("cwd")) == (["x=y z"] * 3, [""] * 3, [str(two_hosts.folder)] * 3)


@pytest.mark.parametrize("slots", [(), (2, 1)], ids=["local", "hosts"])
@pytest.mark.parametrize(
    ("end", "code", "cause"), [("exit 7", 7, "code 7"), ("kill -SEGV $$", 139, "SIGSEGV")]
)
def test_a_failed_rank_stops_the_rest_and_gives_its_code(tmp_path, slots, end, code, cause):
    fail = f"until [ -e pids.x0 -a -e pids.x2 ]; do sleep 0.01; done; echo last words; {end}"
    with site(tmp_path, *slots) as made:
        script = f"if [ $WHIMBREL_RANK = 1 ]; then {fail}; fi; {LINGER}"
        result = made.launch("-n", 3, "--", "sh", "-c", script, "x", code=code)
        assert not any(map(is_alive, lingering(tmp_path, 2)))
    assert result.ranks == {1: ["last words"]}
    assert "error: rank 1 of 3: " in result.stderr and cause in result.stderr


SELF = """\
import os, sys
if (child := os.fork()) == 0:
    sys.exit(9)
os.wait()
print(sys.argv, sys.path[0], sys.flags, sorted(globals()), __name__, __package__, globals().get("__file__"))
print(vars(sys.modules["__main__"]) is globals(), [name for name in os.environ if "WATCH" in name])
raise KeyError("the cause")
"""


@pytest.mark.parametrize(
    "entry", [["-B", "in/own.py"], ["-I", "in/own.py"], ["-Bm", "in.own"], ["-c", SELF]], ids=lambda e: e[0]
)
def test_a_watched_python_runs_as_it_would_alone(local, entry):
    local.write("in/own.py", SELF)
    command = [sys.executable, *entry, "-c", "a b"]
    alone = subprocess.run(command, cwd=local.folder, capture_output=True, text=True)
    result = local.launch("--mode", "mpi", "--", *command, code=1)
    assert result.ranks[0] == alone.stdout.splitlines() != []
    assert by_rank(result.stderr)[0] == alone.stderr.splitlines()


def test_a_retry_starts_all_ranks_again(local):
    script = """
        echo try of $WHIMBREL_SIZE; echo >> tries$WHIMBREL_RANK
        until [ -e tries0 ]; do sleep 0.01; done
        [ $WHIMBREL_RANK = 0 -o $(wc -l < tries$WHIMBREL_RANK) = 2 ]
    """
    result = local.launch("-n", 2, "--retries", 1, "--", "sh", "-c", script)
    assert result.ranks == {0: ["try of 2"] * 2, 1: ["try of 2"] * 2}


@pytest.mark.parametrize(("slots", "number"), [((), signal.SIGINT), ((1, 1), signal.SIGTERM)])
def test_a_signal_stops_every_rank(tmp_path, slots, number):
    with site(tmp_path, *slots) as made:
        launch = made.start("-n", 2, "--", "sh", "-c", LINGER, "x")
        pids = lingering(tmp_path, 2)
        launch.send_signal(number)
        finish(launch, 128 + number)
        assert not any(map(is_alive, pids))


def test_a_launch_that_does_not_fit_says_why_and_starts_once_it_does(tmp_path):
    with site(tmp_path, 1, 0) as made:
        launch = made.start("-n", 2, "--", "sh", "-c", "echo $WHIMBREL_SIZE")
        assert "2 slots" in launch.stderr.readline()
        made.start_worker(made.hosts[1])
        assert finish(launch).ranks == {0: ["2"], 1: ["2"]}


def test_each_rank_gets_its_own_gpus(tmp_path):
    with site(tmp_path, 0) as made:
        made.start_worker(made.hosts[0], "--resources", "GPU=4", slots=2)
        result = made.launch("-n", 2, "--gpus", 2, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
    assert sorted(result.ranks.values()) == [["0,1"], ["2,3"]]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("--mode tensorflow -- python start.py", 2, "invalid value 'tensorflow'"),
        ("--env A -- python start.py", 2, "NAME=VALUE"),
        ("-- pithon start.py", 1, "node1 has no program pithon"),
        ("-- python -u strat.py", 1, "strat.py is not on node1"),
        ("-- python -m strat", 1, "needs the module strat"),
        ("-- start.py", 1, "start.py is a file, but not a program"),
        ("--mode torch -- python start.py", 1, "--mode torch needs the module torch"),
        ("--mode parameter-server -- python start.py", 1, "needs the module mxnet"),
        ("--mode parameter-server --role-command serve -- python start.py", 1, "has no program serve"),
        ("--mode openmpi -- python start.py", 1, "is not Open MPI's"),
        ("--role-command true -- python start.py", 1, "add --mode parameter-server"),
        ("--hyperparameters absent.json -- python start.py", 1, "absent.json: No such file"),
        ("--gpus 100 -- python start.py", 1, "need 200 GPUs"),
    ],
)
def test_what_is_missing_is_named_before_anything_starts(local, arguments, code, cause):
    local.write("start.py", "open('started', 'w')")
    assert cause in local.launch("-n", 2, *arguments.split(), code=code).stderr
    assert not (local.folder / "started").exists()


def test_no_rank_starts_if_one_host_lacks_the_program(tmp_path):
    with site(tmp_path, 1, 0) as made:
        made.env["PATH"] = "/usr/sbin:/usr/bin:/bin"
        made.start_worker(made.hosts[1])
        assert (
            "node2 has no program mpichversion"
            in (result := made.launch("-n", 2, "--", "mpichversion", code=1)).stderr
        )
    assert result.stdout == ""


ROLE = """
    import json, os
    role = {name: value for name, value in os.environ.items() if name.startswith(("DMLC_", "PS_"))}
    print(json.dumps({**role, "host": os.uname().nodename}))
"""


def roles(result):
    lines = [line for rank in sorted(result.ranks) for line in result.ranks[rank]]
    return [json.loads(line[line.index("{") :]) for line in lines]


def launch_roles(made, *flags, **options):
    made.write("role.py", ROLE)
    role = ("--mode", "parameter-server", "--role-command", "python 'role.py'")
    return made.start("-n", 2, *role, *flags, "--", "python", "role.py", **options)


def test_a_parameter_server_has_a_scheduler_on_the_first_host_and_a_server_and_worker_on_each(tmp_path):
    with site(tmp_path, 2, 2) as made:
        result = finish(launch_roles(made))
    started = roles(result)
    first = next(host for host in made.hosts if host.name == started[0]["host"])
    expected = [(host.name, host.ip, role) for host in made.hosts for role in ("server", "worker")]
    placed = [(role.pop("host"), role.pop("DMLC_NODE_HOST"), role.pop("DMLC_ROLE")) for role in started]
    assert sorted(placed) == sorted([*expected, (first.name, first.ip, "scheduler")])
    sizes = {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "2"}
    assert (
        started
        == [{**sizes, "DMLC_PS_ROOT_URI": first.ip, "DMLC_PS_ROOT_PORT": "8000", "PS_VERBOSE": "0"}] * 5
    )
    assert "[rank 0] scheduler: {" in result.stdout


def test_the_parameter_servers_port_is_the_one_set_or_a_free_one_if_8000_is_taken(local):
    def settings(launch):
        (only,) = {(role["DMLC_PS_ROOT_PORT"], role["PS_VERBOSE"]) for role in roles(finish(launch))}
        return only

    assert settings(launch_roles(local, "--env", "DMLC_PS_ROOT_PORT=9100", env={"PS_VERBOSE": "2"})) == (
        "9100",
        "2",
    )
    listen = "import socket, sys; s = socket.create_server(('', 8000)); print(flush=True); sys.stdin.read()"
    command = [*local.hosts[0].prefix, sys.executable, "-c", listen]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert settings(launch_roles(local))[0] != "8000"
        refusal = finish(launch_roles(local, "--env", "DMLC_PS_ROOT_PORT=8000"), 1).stderr
        assert "DMLC_PS_ROOT_PORT=8000 cannot be used" in refusal


def test_helpers_end_with_the_job_and_one_that_fails_ends_it(local):
    mode = ("-n", 2, "--mode", "parameter-server", "--role-command")
    wait = "until [ $(ls | grep -c ^pids) = 3 ]; do sleep 0.01; done"
    local.write("role.sh", LINGER.replace("$0", "$DMLC_ROLE"))
    local.launch(*mode, "sh role.sh", "--", "sh", "-c", wait)
    assert not any(map(is_alive, lingering(local.folder, 3)))

    role = "sh -c '[ $DMLC_ROLE$WHIMBREL_RANK = server1 ] && exit 5; sleep 600'"
    result = local.launch(*mode, role, "--", "sleep", 600, code=5)
    assert "rank 1 of 2: its server exited with code 5" in result.stderr


def test_a_launch_waits_a_bounded_time_for_host_names(tmp_path):
    with site(tmp_path, 0, 0) as made:
        late = made.write("late-hosts", "127.0.0.1 localhost\n")
        made.start_worker(made.hosts[0], names=late)
        addresses = ("--listen-address", "tcp://0.0.0.0:9000", "--contact-address", "tcp://node2:9000")
        made.start_worker(made.hosts[1], *addresses)
        refusal = finish(launch_roles(made, "--resolve-timeout", "300ms"), 1).stderr
        assert "the host name node2 did not resolve within 300ms" in refusal

        launch = launch_roles(made)
        assert "waiting for the host name node2" in launch.stderr.readline()
        late.write_text(made.names.read_text())
        assert len(roles(finish(launch))) == 5
