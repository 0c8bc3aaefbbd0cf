"""The Helm chart, on a real API server and its controllers. No container runs: see ``control_plane.Node``."""

import base64
import contextlib
import os
import time
import urllib.request
from pathlib import Path

import pytest
from conftest import ROOT, wait_until
from control_plane import ControlPlane, Node

from whimbrel import Client, get_worker

pytestmark = [pytest.mark.large, pytest.mark.timeout(400)]


def wait_for_file(path):
    Path(f"{path}.{get_worker().name}").touch()
    while not os.path.exists(path):
        time.sleep(0.05)
    return get_worker().name


def test_the_chart_installs_survives_its_scheduler_and_follows_the_backlog(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(tmp_path, stack)
        node = Node(plane, tmp_path, stack)

        def install(*settings):
            values = [f"--set={setting}" for setting in ("image=whimbrel", *settings)]
            plane.run("helm", "upgrade", "--install", "w", ROOT / "deploy/helm/whimbrel", *values)
            return base64.b64decode(plane.get("secret", "w")["data"]["secret"]).decode()

        def workers():
            return {name for name in node.sync() if name.startswith("w-worker-")}

        plane.run("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        secret = install("worker.replicas=2")
        monkeypatch.setenv("WHIMBREL_SECRET", secret)
        wait_until(lambda: len(node.sync()) == 3)
        assert secret not in plane.run("kubectl", "get", "pods", "--output=json")
        assert [claim["metadata"]["name"] for claim in plane.get("pvc")["items"]] == ["state-w-scheduler-0"]
        client = stack.enter_context(Client("tls://127.0.0.1:8786"))
        client.wait_for_workers(2)
        [container] = node.sync()["w-scheduler-0"]["spec"]["containers"]
        probe = container["livenessProbe"]["httpGet"]
        [port] = [port["containerPort"] for port in container["ports"] if port["name"] == probe["port"]]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{probe['path']}") as answer:
            assert answer.status == 200

        values = client.scatter([bytes([n]) * 100_000 for n in range(4)])
        assert install("worker.replicas=1") == secret
        wait_until(lambda: len(workers()) == 1)
        plane.run("kubectl", "delete", "pod", "w-scheduler-0")
        wait_until(lambda: "w-scheduler-0" in node.sync())
        assert client.submit(lambda all: [one[0] for one in all], values).result() == [0, 1, 2, 3]

        install(
            "autoscale.enabled=true",
            "autoscale.maximum=3",
            "autoscale.idleTime=2s",
            "autoscale.targetDuration=1s",
        )
        last = client.submit(wait_for_file, tmp_path / "last")
        backlog = [client.submit(wait_for_file, tmp_path / "go", pure=False) for _ in range(8)]
        wait_until(lambda: len(workers()) == 3 and len(list(tmp_path.glob("go.*"))) == 2)
        [busy] = [path.suffix[1:] for path in tmp_path.glob("last.*")]
        (tmp_path / "go").touch()
        ran_on = client.gather(backlog)
        wait_until(lambda: len(workers()) == 1)
        assert workers() == {busy}
        (tmp_path / "last").touch()
        assert (last.result(), client.submit(list, backlog).result()) == (busy, ran_on)
        assert [value[0] for value in client.gather(values)] == [0, 1, 2, 3]
        del last, backlog, values
        wait_until(lambda: not workers())
