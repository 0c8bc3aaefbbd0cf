"""A real Kubernetes control plane on loopback, with local processes standing in for a node's containers."""

import base64
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess

from conftest import Daemons, kill_group, require, wait_until

SERVER = "https://127.0.0.1:6443"


class ControlPlane:
    """etcd, the API server with role-based access, and the controllers that make pods."""

    def __init__(self, folder, stack):
        for program in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm", "openssl"):
            require(shutil.which(program), program)
        self.folder, self.stack = folder, stack
        self.authority, config = folder / "certificates" / "apiserver.crt", folder / "config"
        self.env = {**os.environ, "HOME": str(folder), "KUBECONFIG": str(config)}
        token = secrets.token_hex(16)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        self.run("openssl", "genrsa", "-out", folder / "key", "2048")
        settings = {
            "clusters": [
                {"name": "c", "cluster": {"server": SERVER, "certificate-authority": str(self.authority)}}
            ],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **settings}))
        config.chmod(0o600)

        self.start("etcd", f"--data-dir={folder}/etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--cert-dir={self.authority.parent}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-issuer={SERVER}",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
        )
        ready = ["kubectl", "get", "--raw=/readyz"]
        wait_until(lambda: subprocess.run(ready, env=self.env, capture_output=True).returncode == 0, 180)
        self.start(
            "kube-controller-manager",
            f"--kubeconfig={config}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,statefulset,serviceaccount,garbagecollector",
        )

    def start(self, *command):
        log = self.stack.enter_context((self.folder / f"{command[0]}.log").open("w"))
        self.stack.callback(
            kill_group, subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        )

    def run(self, *command):
        done = subprocess.run(list(map(str, command)), env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def get(self, *what):
        return json.loads(self.run("kubectl", "get", *what, "--output=json"))


class Node:
    """Runs each pod's own arguments and variables as a process, and sends SIGTERM when the pod is deleted.

    Volumes become folders, a Service's name becomes loopback, and each worker gets its own loopback address.
    """

    def __init__(self, plane, folder, stack):
        self.plane, self.folder = plane, folder
        self.daemons = stack.enter_context(contextlib.closing(Daemons(folder)))
        self.running = {}

    def sync(self):
        """Gives the pods, by name."""
        pods = {pod["metadata"]["uid"]: pod for pod in self.plane.get("pods")["items"]}
        for uid in set(self.running) - set(pods):
            process = self.running.pop(uid)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) in (0, -signal.SIGTERM)
        for uid, pod in pods.items():
            if uid not in self.running or self.running[uid].poll() is not None:
                self.running[uid] = self.start(pod)
        return {pod["metadata"]["name"]: pod for pod in pods.values()}

    def start(self, pod):
        [container] = pod["spec"]["containers"]
        assert container["command"] == ["whimbrel"]
        env = {variable["name"]: self.value(pod, variable["valueFrom"]) for variable in container["env"]}
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in container["args"]]
        for mount in container.get("volumeMounts", ()):
            path = mount["mountPath"]
            arguments = [
                word.replace(f"={path}", f"={self.folder}/{pod['metadata']['name']}{path}")
                for word in arguments
            ]
        for service in self.plane.get("services")["items"]:
            arguments = [
                word.replace(f"//{service['metadata']['name']}:", "//127.0.0.1:") for word in arguments
            ]
        if container["name"] == "worker":
            arguments += [f"--host=127.0.1.{len(self.daemons.processes)}", "--nthreads=1"]
        if container["name"] == "autoscaler":
            token = self.plane.run("kubectl", "create", "token", pod["spec"]["serviceAccountName"])
            files = {"token": token, "namespace": "default", "ca.crt": self.plane.authority.read_text()}
            for name, text in files.items():
                (self.folder / name).write_text(text)
            arguments.append(f"--service-account={self.folder}")
            env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
        return self.daemons.start(*arguments, env=env)

    def value(self, pod, source):
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(self.plane.get("secret", secret["name"])["data"][secret["key"]]).decode()
        assert source["fieldRef"]["fieldPath"] == "metadata.name"
        return pod["metadata"]["name"]
