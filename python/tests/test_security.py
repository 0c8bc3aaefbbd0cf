"""``Security`` and the ``--tls-*`` flags, with certificates from ``openssl``."""

import asyncio
import socket
import ssl
import time
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import wait_until
from transports import Authority

from whimbrel import Client, LocalCluster, Scheduler, Security, Worker, get_client
from whimbrel.comm import get_address_host_port


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    ours, theirs = Authority(folder, "ours", key="rsa"), Authority(folder, "theirs")
    made = SimpleNamespace(ca=ours.file, expired=ours.sign("expired", days=0), foreign=theirs.sign("foreign"))
    made.scheduler, made.worker = ours.sign("scheduler"), ours.sign("worker")
    ours.key = theirs.key
    made.client = ours.sign("client")
    checking = ["x509", "-in", made.expired[0], "-noout", "-enddate"]
    end = ssl.cert_time_to_seconds(ours.openssl(*checking).decode().strip().partition("=")[2])
    wait_until(lambda: time.time() > end + 1)
    return made


def security(files, **members):
    pairs = {"scheduler": files.scheduler, "worker": files.worker, "client": files.client, **members}
    paths = {
        f"tls_{role}_{part}": path
        for role in pairs
        for part, path in zip(("cert", "key"), pairs[role], strict=True)
    }
    return Security(tls_ca_file=str(files.ca), **paths)


def flags(files, member):
    return "--tls-ca-file", files.ca, "--tls-cert", member[0], "--tls-key", member[1]


def from_inside():
    return get_client().submit(np.ones, 500_000, pure=False).result().sum()


def test_daemons_with_certificates_need_no_common_secret(files, daemons):
    scheduler = daemons.scheduler(*flags(files, files.scheduler), env={"WHIMBREL_SECRET": "one"})
    assert scheduler.address.startswith("tls://")
    bare = scheduler.address.removeprefix("tls://")
    daemons.worker(bare, *flags(files, files.worker), nthreads=2, env={"WHIMBREL_SECRET": "two"})
    with Client(bare, security=security(files)) as client:
        future = client.submit(from_inside, key="inside")
        assert future.result() == 500_000
        assert client.submit(np.ones, 500_000).result().sum() == 500_000
        assert client.gang(lambda comm: comm.allgather(comm.rank), size=2).result() == [[0, 1], [0, 1]]
        assert client.run_on_scheduler(lambda: 1) == 1
        asked = daemons.start("why", "inside", "--scheduler", bare, *flags(files, files.client))
        assert asked.wait() == 0

    for member, reason in [(files.expired, "has expired"), (files.foreign, "authority")]:
        with pytest.raises(ConnectionError, match=reason):
            Client(scheduler.address, security=security(files, client=member), timeout=3600)
        worker = daemons.worker(scheduler.address, *flags(files, member), "--death-timeout", 0)
        assert worker.wait() == 1
        assert reason in worker.log.read_text()
    with pytest.raises(ConnectionError, match="wants a certificate"):
        Client(scheduler.address, timeout=3600)
    with pytest.raises(ConnectionError, match="is tls://"):
        Client(bare, timeout=3600)
    plain = daemons.worker(scheduler.address, *flags(files, files.worker), "--protocol", "tcp")
    assert plain.wait() == 1
    assert "encryption is required" in plain.log.read_text()


@pytest.mark.parametrize(("member", "reason"), [("expired", "has expired"), ("foreign", "unknown authority")])
def test_a_scheduler_with_a_bad_certificate_is_not_joined(files, member, reason):
    async def main():
        async with Scheduler(security=security(files, scheduler=getattr(files, member))) as s:
            with pytest.raises(OSError, match=reason):
                await Worker(s.address, security=security(files))
            with pytest.raises(ConnectionError, match=reason):
                await Client(s.address, security=security(files), asynchronous=True)

    asyncio.run(main())


def test_openssl_agrees_that_the_port_speaks_tls(files):
    context = ssl.create_default_context(cafile=files.ca)
    context.check_hostname = False
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(*files.client)
    with (
        LocalCluster(n_workers=0, security=security(files), dashboard_address=None) as cluster,
        context.wrap_socket(
            socket.create_connection(get_address_host_port(cluster.scheduler_address))
        ) as link,
    ):
        assert link.getpeercert()["subject"] == ((("commonName", "scheduler"),),)
        assert (link.version(), link.recv(8)) == ("TLSv1.3", b"WHIMBTLS")


@pytest.mark.parametrize("processes", [True, False])
def test_a_temporary_certificate_serves_a_local_cluster(processes):
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with Client(security=True, processes=processes, **options) as client:
        assert client.cluster.scheduler_address.startswith("tls://")
        assert client.submit(from_inside).result() == 500_000
        assert len(client.cluster.scheduler_info["workers"]) == 1
        assert "PRIVATE" not in repr(client.security)
        with pytest.raises(ConnectionError, match="authority"):
            Client(client.cluster.scheduler_address, security=Security.temporary())


def test_dasks_settings_give_commands_and_clients_their_certificates(files, daemons, run_script):
    env = {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}
    env["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"] = str(files.ca)
    for role in ("scheduler", "client"):
        for part, path in zip(("CERT", "KEY"), getattr(files, role), strict=True):
            env[f"DASK_DISTRIBUTED__COMM__TLS__{role.upper()}__{part}"] = str(path)
    scheduler = daemons.scheduler(env=env)
    source = "import sys, whimbrel; whimbrel.Client(sys.argv[1]).close()"
    run_script(source, scheduler.address.removeprefix("tls://"), env={**env, "WHIMBREL_SECRET": "another"})


def test_a_security_that_cannot_work_says_why(files, tmp_path):
    def refusal(error, **arguments):
        with pytest.raises(error) as caught:
            Scheduler(security={"tls_ca_file": files.ca, **arguments})
        return str(caught.value)

    cert, key = files.scheduler
    assert "no tls_scheduler_cert" in refusal(ValueError)
    assert "/nowhere.pem" in refusal(ValueError, tls_scheduler_cert="/nowhere.pem")
    assert f"{cert} holds no private key" in refusal(ValueError, tls_scheduler_cert=cert)
    assert "does not fit" in refusal(ValueError, tls_scheduler_cert=cert, tls_scheduler_key=files.worker[1])
    assert "tls_cert" in refusal(TypeError, tls_cert=cert)
    assert "tls_max_version" in refusal(NotImplementedError, tls_max_version=ssl.TLSVersion.TLSv1_2)
    with pytest.raises(OSError, match="encryption is required"):
        LocalCluster(protocol="tcp", security=security(files), dashboard_address=None)

    both = tmp_path / "both.pem"
    both.write_bytes(b"\xef\xbb\xbf" + (key.read_bytes() + cert.read_bytes()).replace(b"\n", b"\r\n"))
    with LocalCluster(
        n_workers=0, security=security(files, scheduler=(both, None)), dashboard_address=None
    ) as c:
        assert c.scheduler_info["address"].startswith("tls://")
