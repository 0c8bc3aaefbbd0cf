"""``SSHCluster`` against real ``sshd`` servers, each on a host of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from conftest import PATIENCE_S, kill_group, require, wait_until
from network import hosts
from transports import Authority

from whimbrel import SSHCluster

PRELUDE = """
import os, sys, time
from whimbrel import Client, Security, SSHCluster

def start(*hosts, **options):
    options.setdefault("worker_options", {"nthreads": 1})
    options.setdefault("scheduler_options", {"dashboard_address": None})
    return SSHCluster(list(hosts), {"config": sys.argv[1]}, **options)

def until(condition):
    while not condition():
        time.sleep(0.02)
"""


class Site:
    """A laptop, and the servers ``a``, ``b`` and ``c``, which its ssh config knows by those names."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.laptop, *self.servers = stack.enter_context(hosts("laptop", "a", "b", "c"))
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        settings = {
            "HostKey": folder / "host",
            "AuthorizedKeysFile": folder / "user.pub",
            "StrictModes": "no",
            "PidFile": "none",
            # So that the servers have no secret but the one that they are sent.
            "SetEnv": f"HOME={folder}",
        }
        (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        names = "".join(f"Host {server.name}\nHostName {server.ip}\n" for server in self.servers)
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        rest = f"Host *\nIdentityFile {folder / 'user'}\nUserKnownHostsFile {folder / 'known'}\n"
        names += f"Host behind\nHostName {self.servers[2].ip}\nProxyJump b\n"
        (folder / "config").write_text(f"{names}Host closed\nHostName {self.laptop.ip}\n{rest}")

        os.makedirs("/run/sshd", exist_ok=True)
        self.daemons = set()
        for server in self.servers:
            command = [
                *server.prefix,
                shutil.which("sshd"),
                "-D",
                "-E",
                folder / server.name,
                "-f",
                folder / "sshd_config",
            ]
            daemon = subprocess.Popen(command, start_new_session=True)
            stack.callback(kill_group, daemon)
            self.daemons.add(daemon.pid)
        for log in (folder / server.name for server in self.servers):
            wait_until(lambda log=log: log.exists() and "listening" in log.read_text())

    def strays(self):
        return {pid for host in (self.laptop, *self.servers) for pid in host.pids()} - self.daemons

    @contextlib.contextmanager
    def script(self, source):
        """Runs it on the laptop. Afterwards nothing may be left on any host."""
        command = [
            *self.laptop.prefix,
            sys.executable,
            "-c",
            PRELUDE + textwrap.dedent(source),
            self.folder / "config",
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
            try:
                yield process
            finally:
                kill_group(process)
        wait_until(lambda: not self.strays())

    def run(self, source):
        with self.script(source) as process:
            stdout, stderr = process.communicate(timeout=PATIENCE_S)
        assert (process.returncode, stderr) == (0, ""), stderr
        return stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    require(shutil.which("sshd"), "openssh-server")
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("ssh"), stack)


def test_a_cluster_runs_tasks_scales_without_loss_and_leaves_nothing(site):
    output = site.run("""
        with start("a", "b", "c", worker_options={"nthreads": 1, "n_workers": 2}) as cluster:
            with Client(cluster) as client:
                print(cluster.scheduler_address.rpartition(":")[0])
                print(sorted(address.rpartition(":")[0] for address in client.nthreads()))
                values = client.scatter([bytes([n]) * 100_000 for n in range(8)])
                cluster.scale(2)
                until(lambda: len(cluster.plan) == 1)
                firsts = client.submit(lambda all: [one[0] for one in all], values).result()
                print(len(client.nthreads()), firsts)
                del values
                cluster.adapt(interval="20ms", maximum=2)
                until(lambda: not cluster.plan)
                print(client.submit(abs, -3).result())
    """)
    a, b, c = (f"tcp://{server.ip}" for server in site.servers)
    assert output.splitlines() == [a, str([b, b, c, c]), f"2 {list(range(8))}", "3"]


def test_the_secret_is_on_no_command_line_and_all_ends_with_a_killed_script(site):
    source = """
        client = Client(start("a", "b", scheduler_options={"protocol": "tls", "dashboard": False}))
        print(client.submit(abs, -1).result(), client.scheduler.address[:4], flush=True)
        input()
    """
    with site.script(source) as process:
        assert process.stdout.readline() == "1 tls:\n", process.stderr.read()
        lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in site.strays()]
        assert sum("tethered" in line for line in lines) >= 2
        assert not any(os.environ["WHIMBREL_SECRET"] in line for line in lines)
    assert not (site.folder / ".config").exists()


def test_hosts_show_the_certificates_of_a_security_also_behind_a_jump_host(site):
    authority = Authority(site.folder, "ours")
    paths = {"tls_ca_file": str(authority.file)}
    for role in ("client", "scheduler", "worker"):
        paths[f"tls_{role}_cert"], paths[f"tls_{role}_key"] = map(str, authority.sign(role))
    output = site.run(f"""
        with start("a", "behind", security=Security(**{paths})) as cluster, Client(cluster) as client:
            print(len(client.submit(bytes, 1_000_000).result()), *client.nthreads())
            try:
                Client(cluster.scheduler_address)
            except ConnectionError as error:
                print(error)
    """)
    assert output.startswith(f"1000000 tls://{site.servers[2].ip}:")
    assert "wants a certificate" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ('"closed", "b"', ["the scheduler did not start: ssh to closed failed", "Connection refused"]),
        ('"a", "b", "closed"', ["ssh to closed failed", "Connection refused"]),
        (
            '"a", "b", "c", remote_python=[sys.executable] * 2 + ["/no/python"]',
            ["c has no interpreter /no/python"],
        ),
        ('"a", "b", worker_options={"nthread": 2}', ["on b ended", "--nthread"]),
    ],
)
def test_a_host_that_cannot_join_is_named_and_the_others_are_cleaned_up(site, arguments, words):
    source = f"""
        try:
            start({arguments})
        except RuntimeError as error:
            print(repr(str(error)), flush=True)
            input()
    """
    with site.script(source) as process:
        message = process.stdout.readline()
        assert all(word in message for word in words), message or process.stderr.read()
        wait_until(lambda: site.strays() == {process.pid})


def test_the_others_carry_on_when_a_host_is_lost(site):
    source = """
        import asyncio

        async def main():
            cluster = start("a", "b", "c", asynchronous=True)
            async with cluster, Client(cluster, asynchronous=True) as client:
                os.kill((await client.run(os.getppid)).popitem()[1], 9)
                while len(cluster.plan) > 1:
                    await asyncio.sleep(0.02)
                print(await client.submit(abs, -2))

        asyncio.run(main())
    """
    with site.script(source) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert stdout == "2\n", stderr
    assert " to b " in stderr or " to c " in stderr


def test_arguments_that_cannot_be_honoured_are_refused_before_any_login():
    with pytest.raises(ValueError, match="must be a list"):
        SSHCluster("host")
    with pytest.raises(NotImplementedError, match="'password'"):
        SSHCluster(["a", "b"], connect_options={"password": "x"})
    with pytest.raises(ValueError, match="remote_python has 1 entries, for 2 hosts"):
        SSHCluster(["a", "b"], remote_python=["python"])
