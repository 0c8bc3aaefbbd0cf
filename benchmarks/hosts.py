"""Several hosts on one machine: network namespaces on a bridge, with no route out. It needs root."""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import Iterator


class Host:
    """Has an address and a /dev/shm of its own. What is started on it ends with it."""

    def __init__(self, namespace: str, ip: str, stack: contextlib.ExitStack) -> None:
        self.ip = ip
        self._stack = stack
        shared = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        mount = 'mount --bind "$0" /dev/shm && exec "$@"'
        self._prefix = ["ip", "netns", "exec", namespace, "sh", "-c", mount, shared]

    def start(self, *command: object, **variables: object) -> subprocess.Popen[str]:
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        process = subprocess.Popen(
            [*self._prefix, *map(str, command)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(_kill_group, process)
        return process


def _kill_group(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    stem = f"whimbrel-{secrets.token_hex(4)}"
    switch, *names = [f"{stem}-{name}" for name in ["switch", *range(count)]]
    with contextlib.ExitStack() as stack:
        for name in [switch, *names]:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", switch, "link", "add", "name", "br0", "up", "type", "bridge")
        made = []
        for number, name in enumerate(names, start=1):
            ip, port = f"10.77.0.{number}", f"port{number}"
            _ip("-n", switch, "link", "add", port, "type", "veth", "peer", "eth0", "netns", name)
            _ip("-n", switch, "link", "set", port, "master", "br0", "up")
            _ip("-n", name, "address", "add", f"{ip}/24", "dev", "eth0")
            _ip("-n", name, "link", "set", "eth0", "up")
            _ip("-n", name, "link", "set", "lo", "up")
            made.append(Host(name, ip, stack))
        yield made
