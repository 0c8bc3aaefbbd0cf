"""Runs ``whimbrel launch`` on made-up hosts that have no route out, since frameworks look for services."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import network
from conftest import ROOT, WHIMBREL, Daemons, kill_group, require, wait_until

EXAMPLES = ROOT / "examples" / "launch"
ENVIRONMENTS = Path(os.environ.get("WHIMBREL_ENVS", ROOT / "target" / "envs"))
PATIENCE_S = 110

# Says, on a rank's standard output, where anything on its host listens.
LISTENERS = """
import ipaddress, os
for table in filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"]):
    for _, local, _, state, *_ in map(str.split, open(table)):
        if state == "0A":
            words = bytes.fromhex(local.partition(":")[0])
            ip = ipaddress.ip_address(b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4)))
            print("listens on", getattr(ip, "ipv4_mapped", None) or ip)
"""


def installed(environment, program="python"):
    """A program that ``scripts/large/launch`` installs."""
    path = ENVIRONMENTS / environment / "bin" / program
    require(path.exists(), str(path))
    return str(path)


def by_rank(text):
    """The labelled lines, as a list for each rank that wrote any."""
    lines = {}
    for rank, line in re.findall(r"^\[rank (\d+)\] (.*)$", text, re.MULTILINE):
        lines.setdefault(int(rank), []).append(line)
    return lines


class Site:
    """Hosts with names of their own. ``launch`` runs on the first, in ``folder``."""

    def __init__(self, hosts, folder, stack):
        self.hosts, self.folder, self.stack, self.cluster = hosts, folder, stack, ()
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.names = folder / "hosts"
        self.names.write_text("127.0.0.1 localhost\n" + "".join(f"{h.ip} {h.name}\n" for h in hosts))
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": str(self.temporary),
            "JAX_PLATFORMS": "cpu",
            "TPU_SKIP_MDS_QUERY": "1",
        }
        self.daemons = stack.enter_context(contextlib.closing(Daemons(folder)))

    def prefix(self, host, names=None):
        settle = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        return [*host.prefix, "unshare", "--uts", "sh", "-c", settle, host.name, str(names or self.names)]

    def start_scheduler(self):
        first = self.hosts[0]
        self.address = self.daemons.scheduler("--host", first.ip, prefix=self.prefix(first)).address
        self.cluster = ("--scheduler", self.address)

    def start_worker(self, host, *args, slots=1, names=None):
        prefix = self.prefix(host, names)
        worker = self.daemons.worker(self.address, *args, nthreads=slots, prefix=prefix, env=self.env)
        wait_until(lambda: "joined" in worker.log.read_text() or worker.poll() is not None)
        assert worker.poll() is None, worker.log.read_text()
        return worker

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *args, env=None):
        process = subprocess.Popen(
            [*self.prefix(self.hosts[0]), WHIMBREL, "launch", *self.cluster, *map(str, args)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **self.env, **(env or {})},
            cwd=self.folder,
            start_new_session=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(kill_group, process)
        return process

    def launch(self, *args, code=0, env=None):
        """Runs to the end. The result's ``.ranks`` is its standard output by rank."""
        return finish(self.start(*args, env=env), code)


def finish(process, code=0):
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == code, f"{stdout}\n{stderr}"
    result = subprocess.CompletedProcess(process.args, code, stdout, stderr)
    result.ranks = by_rank(stdout)
    return result


@contextlib.contextmanager
def site(folder, *slots):
    """A host for each number, whose worker has that many slots. With none, one host and no cluster."""
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(network.hosts(*[f"node{n}" for n in range(1, max(len(slots), 1) + 1)]))
        made = Site(hosts, folder, stack)
        if slots:
            made.start_scheduler()
        for host, count in zip(hosts, slots, strict=False):
            if count:
                made.start_worker(host, slots=count)
        yield made
