"""Several hosts on one machine: network namespaces on a bridge, with no route out.

The bridge has a namespace of its own, so the machine's own network is never touched.
"""

import contextlib
import os
import secrets
import shutil
import subprocess

from conftest import require, wait_until


def ip(*args):
    subprocess.run(["ip", *args], check=True)


class Host:
    """``prefix`` runs a command on it, and ``ip`` is its address."""

    def __init__(self, name, namespace, ip):
        self.name, self.namespace, self.ip = name, namespace, ip
        self.prefix = ["ip", "netns", "exec", namespace]
        self.cuts = 0

    def nft(self, rules):
        subprocess.run([*self.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)

    def cut(self, peers, *, one_way=False, reset=False):
        """Loses what ``peers`` send here, and the way back too unless ``one_way``.

        With ``reset`` their connections are refused instead. Returns the function that mends it.
        """
        self.cuts += 1
        table = f"ip cut{self.cuts}"
        addresses = "{ " + ", ".join(peer.ip for peer in peers) + " }"
        verdict = "meta l4proto tcp reject with tcp reset" if reset else "drop"
        outward = "" if one_way or reset else f"ip daddr {addresses} drop;"
        self.nft(f"""
            table {table} {{
                chain inward {{ type filter hook input priority 0; ip saddr {addresses} {verdict}; }}
                chain outward {{ type filter hook output priority 0; {outward} }}
            }}
        """)
        return lambda: self.nft(f"delete table {table}\n")

    def pids(self):
        listing = subprocess.run(["ip", "netns", "pids", self.namespace], capture_output=True, check=True)
        return [int(pid) for pid in listing.stdout.split()]


@contextlib.contextmanager
def hosts(*names):
    """Yields a ``Host`` for each name, all on one subnet."""
    require(os.geteuid() == 0, "root, to make network namespaces")
    require(shutil.which("ip"), "iproute2")
    require(shutil.which("nft"), "nftables")
    stem = f"whimbrel-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:

        def add_namespace(name):
            ip("netns", "add", f"{stem}-{name}")
            stack.callback(ip, "netns", "delete", f"{stem}-{name}")
            return f"{stem}-{name}"

        switch = add_namespace("switch")
        ip("-n", switch, "link", "add", "name", "br0", "up", "type", "bridge")
        made = []
        for number, name in enumerate(names, start=1):
            host, port = Host(name, add_namespace(name), f"10.77.0.{number}"), f"port{number}"
            ip("-n", switch, "link", "add", port, "type", "veth", "peer", "eth0", "netns", host.namespace)
            ip("-n", switch, "link", "set", port, "master", "br0", "up")
            ip("-n", host.namespace, "address", "add", f"{host.ip}/24", "dev", "eth0")
            ip("-n", host.namespace, "link", "set", "eth0", "up")
            ip("-n", host.namespace, "link", "set", "lo", "up")
            made.append(host)
        # That takes up to a second, and until then UCX passes over the device.
        for host in made:
            showing = ["ip", "-n", host.namespace, "link", "show", "eth0"]
            wait_until(lambda showing=showing: b"state UP" in subprocess.check_output(showing))
        yield made
