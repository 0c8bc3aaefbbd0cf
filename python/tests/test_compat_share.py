"""How much of Dask's API works: a tour of it, counted against the signatures of `distributed` itself.

A name counts once the tour has used it, and a parameter once the tour has given it a value other than its
default. Any error fails the test, so what only raises cannot count.
"""

import asyncio
import contextlib
import inspect
import io
import logging
import operator
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.bag
import pytest
from conftest import PATIENCE_S, ROOT

import whimbrel
from whimbrel._compat import alias, hardware

pytestmark = pytest.mark.with_distributed

CLASSES = ("Client", "Future", "LocalCluster")
# Nothing else listens here, so a port that is free stays free.
HOST = "127.86.0.1"
PICKLE = {"serializers": ["dask", "pickle"], "deserializers": ["pickle"]}
SMALL = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}


def parameters(theirs):
    """Those with a public name. The language gives an enum and a built-in exception theirs."""
    is_ours_to_match = getattr(theirs, "__module__", "").startswith(("distributed", "dask"))
    if not (callable(theirs) and is_ours_to_match) or type(theirs).__name__ == "EnumType":
        return {}
    with contextlib.suppress(ValueError):
        return {
            name: found
            for name, found in inspect.signature(theirs).parameters.items()
            if name != "self"
            and name[0] != "_"
            and found.kind not in (found.VAR_KEYWORD, found.VAR_POSITIONAL)
        }
    return {}


def label(owner, name):
    return name if owner == "distributed" else f"{owner}.{name}"


class Counted:
    """Stands before Whimbrel's module or one of its objects, and adds to `used` what is used through it."""

    def __init__(self, used, owner, ours):
        import distributed

        self._used, self._owner, self._ours = used, owner, ours
        self._theirs = distributed if owner == "distributed" else getattr(distributed, owner)

    def of(self, owner, ours):
        return Counted(self._used, owner, ours)

    def __getattr__(self, name):
        ours, theirs = getattr(self._ours, name), getattr(self._theirs, name)
        if not callable(theirs):
            assert "not supported" not in repr(ours)
            self._used.add(label(self._owner, name))
            return ours

        def call(*args, **kwargs):
            value = ours(*args, **kwargs)
            self._used.add(label(self._owner, name))
            if named := parameters(theirs):
                positional = [key for key, found in named.items() if found.kind != found.KEYWORD_ONLY]
                for key, given in (dict(zip(positional, args, strict=False)) | kwargs).items():
                    if key in named and repr(given) != repr(named[key].default):
                        self._used.add(f"{label(self._owner, name)}({key})")
            return value

        return call


def free_port():
    with socket.create_server((HOST, 0)) as unused:
        return unused.getsockname()[1]


class Service:
    def __init__(self, server, io_loop, **options):
        self.options = options

    def listen(self, place):
        self.place = place

    def stop(self):
        del self.place


def tour_tasks(d, c, client, worker):
    placed = {"workers": [worker], "allow_other_workers": True, "resources": {"R": 1}, "retries": 1}
    placed |= {"priority": 1, "fifo_timeout": "1s"}
    future = c.submit(abs, -1, key="one", pure=False, **placed)
    assert c.gather(c.map(abs, [-2], key="m", pure=False, batch_size=1, **placed)) == [2]
    for flag in "actor", "actors":
        [actor] = c.gather([c.submit(list, **{flag: True}), *c.map(list, [], **{flag: True})])
    assert actor.append(1).result() is None
    failed = client.submit(operator.truediv, 1, 0)
    assert c.gather([future, failed], errors="skip", direct=True, asynchronous=False) == [1]
    c.retry([failed], asynchronous=False)
    c.cancel([failed], asynchronous=False, force=True, reason="why", msg="text")
    assert c.futures_of([future]) == d.futures_of([future], client) == [future]
    assert d.wait([future], PATIENCE_S, "FIRST_COMPLETED").done == {future}
    d.fire_and_forget(future)
    d.progress(future, notebook=False, multi=False, complete=False, group_by=str)
    assert c.get_executor().submit(abs, -1).result() == 1

    bag = dask.bag.from_sequence([1, 2], npartitions=1)
    collected = {**placed, "optimize_graph": False, "actors": False}
    assert c.compute(bag, sync=True, traverse=False, **collected) == [1, 2]
    assert c.normalize_collection(c.persist(bag, **collected)).compute() == [1, 2]
    got = c.get({"x": (abs, -1)}, "x", sync=False, asynchronous=False, direct=True, actors=False, **placed)
    assert got.result() == 1

    value = c.scatter(5, [worker], True, True, False, PATIENCE_S, False)
    c.replicate([value], 1, [worker])
    c.rebalance([value], [worker])
    assert c.who_has([value]) == {value.key: (worker,)}
    assert value.key in c.has_what([worker])[worker]
    assert list(c.nbytes([value.key], summary=False)) == [value.key]
    assert list(c.processing([worker])) == list(c.nthreads([worker])) == list(c.ncores([worker])) == [worker]
    return future, actor


def tour_future(d, client):
    future = client.submit(abs, -7)
    f = d.of("Future", d.Future(future.key, client))
    f.bind_client(client)
    f.add_done_callback(repr)
    assert (f.result(PATIENCE_S), f.exception(PATIENCE_S), f.traceback(PATIENCE_S)) == (7, None, None)
    assert (f.key, f.status, f.type, f.done(), f.cancelled()) == (future.key, "finished", int, True, False)
    assert f.client is f.executor is client
    assert f.substitute({future.key: "other"}, "new").key == "other"
    f.retry()
    f.cancel("why", "text")
    f.release()


def tour_sharing(d, c, client):
    for lock in (
        d.Lock("l", client.scheduler, client.loop),
        d.Semaphore(2, "s", client.scheduler, client.loop),
    ):
        with lock:
            assert lock.get_value() == 1
    assert d.MultiLock(["a"], client).acquire()
    assert not d.Event("e", client).is_set()
    d.Variable("v", client).set(1)
    d.Queue("q", client, 1).put(1)
    c.publish_dataset(1, name="d", override=True)
    assert (c.list_datasets(), c.get_dataset("d", 0)) == (("d",), 1)
    c.unpublish_dataset("d")
    c.set_metadata("k", 1)
    assert c.get_metadata("k", 0) == 1
    c.subscribe_topic("t", repr)
    c.log_event("t", 1)
    assert len(c.get_events("t")) == 1
    c.unsubscribe_topic("t")


def tour_extending(d, c, worker, folder):
    (folder / "uploaded.py").write_text("")
    c.upload_file(folder / "uploaded.py", load=False)
    directory = d.UploadDirectory(folder, True, True, ("x",), (bool,), "all")
    for plugin in d.UploadFile(folder / "uploaded.py", False), directory, d.Environ({"A": 1}):
        c.register_plugin(plugin)
    c.register_plugin(d.WorkerPlugin(), "w")
    c.unregister_worker_plugin("w", nanny=False)
    c.register_plugin(d.SchedulerPlugin(), "s")
    c.unregister_scheduler_plugin("s")
    c.register_worker_callbacks(os.getpid)
    assert c.run(abs, -1, workers=[worker], on_error="return") == {worker: 1}
    assert c.run(asyncio.sleep, 0, wait=False) is None
    assert c.run_on_scheduler(abs, -1) == 1
    # `test_compat_rest` runs these.
    d.InstallPlugin(os.getpid, True), d.PipInstall(["a"], ["-q"], True), d.CondaInstall(["a"], ["-q"], True)
    c.forward_logging("tour", logging.ERROR)
    c.unforward_logging("tour")


def tour_looking(d, c, future, worker, folder):
    with d.performance_report(folder / "r.html", 2, "inline", {"auto_mkdir": True}):
        with d.get_task_stream(future.client, "save", folder / "s.html") as stream:
            future.client.submit(abs, -9).result()
        assert stream.data
    assert c.get_task_stream("1h", "0s", 1, "save", folder / "s.html")[0]
    assert c.story(future.key, on_error="ignore")
    assert c.call_stack([future], [future.key]) == {}
    assert c.profile("abs", 1, 2e9, [worker], plot=True, filename=folder / "p.html")
    assert list(c.profile(merge_workers=False)) == list(c.get_worker_logs(1, [worker], nanny=True))
    assert len(c.get_scheduler_logs(1)) == len(c.scheduler_info(1)["workers"]) == 1
    assert c.get_versions(check=True, packages=["pytest"])["workers"]
    assert c.benchmark_hardware()["memory"]
    c.dump_cluster_state(folder / "dump", True, ["nbytes"], "yaml")
    assert c.dashboard_link


def tour_inside_tasks(d, client):
    """On threads, where the tasks can reach the count."""

    def task(d):
        with d.worker_client(PATIENCE_S, False) as inner, pytest.warns(UserWarning), d.local_client() as same:
            assert inner is same
        d.secede()
        d.rejoin()
        assert isinstance(d.Reschedule(), Exception)
        held = inner.submit(list, [1], actor=True)
        d.secede()
        actor = held.result()
        assert d.Actor(list, actor._address, held.key, d.get_worker()).copy().result() == [1]
        return d.get_worker()

    global _task
    _task = lambda: task(d).address  # noqa: E731
    return client.submit(run_the_task, pure=False).result()


def run_the_task():
    return _task()


async def tour_servers(d, folder):
    preload = "import click\n@click.command()\n@click.option('--n')\ndef dask_setup(server, n): server.n = n"
    extras = {"preload": [preload], "preload_argv": ["--n", "1"], "services": {"s": Service}}
    common = {"protocol": "tcp", "security": d.Security(require_encryption=False), **extras}
    file, port = folder / "servers.json", free_port()
    scheduler = d.Scheduler(
        **common,
        host=HOST,
        port=port,
        contact_address=f"tcp://{HOST}:{port}",
        scheduler_file=file,
        allowed_failures=1,
        worker_ttl="1min",
        idle_timeout="1h",
        extensions={"e": repr},
        dashboard=True,
        dashboard_address=":0",
        http_prefix="/ours",
        plugins=[whimbrel.SchedulerPlugin()],
        service_kwargs={"s": {"a": 1}},
    )
    common |= {"nthreads": 1, "local_directory": folder, "resources": {"R": 1}, "memory_limit": "1GB"}
    common |= {"silence_logs": logging.ERROR, "death_timeout": PATIENCE_S}
    ports = [free_port() for _ in range(3)]
    places = [{"host": HOST, "port": each, "contact_address": f"tcp://{HOST}:{each}"} for each in ports]
    workers = [
        d.Worker(
            *(HOST, port),
            **{**common, **places[0], "name": "w", "executor": ThreadPoolExecutor(1)},
            plugins=[whimbrel.WorkerPlugin()],
            extensions={"e": repr},
            profile_cycle_interval="2s",
            metrics={"m": repr},
            startup_information={"s": repr},
            heartbeat_interval="2s",
        ),
        d.Worker(
            scheduler_file=file, interface="lo", lifetime="1h", lifetime_stagger=1, lifetime_restart=True
        ),
        d.Nanny(
            *(HOST, port),
            **{**common, **places[1], "name": "n", "quiet": True, "worker_class": whimbrel.Worker},
            env={"A": 1},
            config={"a": 1},
            preload_nanny=[preload],
            preload_nanny_argv=["--n=2"],
        ),
        d.Nanny(scheduler_file=file, listen_address=f"tcp://{HOST}:{ports[2]}", worker_port=ports[2]),
        d.Nanny(scheduler_file=file, interface="lo"),
    ]
    async with contextlib.AsyncExitStack() as stack:
        for server in d.Scheduler(interface="lo"), scheduler, *workers:
            assert (await stack.enter_async_context(server)).status is d.Status("running")
        options = {"connection_args": common["security"].get_connection_args("client"), **PICKLE}
        async with d.rpc(scheduler.address, timeout=PATIENCE_S, **options) as remote:
            assert (await remote.identity())["n_workers"] == len(workers)
        loop = asyncio.get_running_loop()
        options = {"timeout": PATIENCE_S, "set_as_default": False, "name": "n", "direct_to_workers": True}
        options |= {"security": common["security"], "extensions": {"e": repr}, **PICKLE}
        async with d.Client(scheduler_file=file, loop=loop, asynchronous=True, **options) as client:
            ended = d.as_completed([client.submit(abs, -1)], loop, True, False, timeout=PATIENCE_S)
            assert [value async for _, value in ended] == [1]
    async with whimbrel.comm.listen("tcp://127.0.0.1", lambda comm: comm.write(1)) as listener:
        comm = await d.connect(listener.contact_address, PATIENCE_S)
        assert await comm.read() == 1
        await comm.close()
    async with d.LocalCluster(asynchronous=True, processes=False, host="127.0.0.1", **SMALL) as cluster:
        assert d.of("LocalCluster", cluster).called_from_running_loop
    async with d.SpecCluster(scheduler={"cls": whimbrel.Scheduler}, asynchronous=True) as cluster:
        assert cluster.workers == {}


def tour_local_cluster(d, loop):
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": ":0", "memory_limit": "1GB"}
    options |= {"name": "n", "ip": HOST, "scheduler_port": free_port(), "protocol": "tls", "security": True}
    options |= {"services": {"s": Service}, "service_kwargs": {"s": {"a": 1}}, "silence_logs": logging.ERROR}
    options |= {"worker_services": {"s": Service}, "worker_class": whimbrel.Worker, "loop": loop}
    ours = d.LocalCluster(**options, scheduler_kwargs={"allowed_failures": 1}, scheduler_sync_interval=2)
    cluster = d.of("LocalCluster", ours)
    assert (cluster.name, cluster.asynchronous, cluster.loop.asyncio_loop) == ("n", False, loop.asyncio_loop)
    assert cluster.scheduler_address.startswith("tls://") and cluster.dashboard_link
    assert cluster.sync(asyncio.sleep, 0, 1, asynchronous=False, callback_timeout=PATIENCE_S) == 1
    cluster.scale(2, "1GB", 1)
    cluster.scale_up(3, "1GB", 1)
    cluster.scale_down([2])
    cluster.wait_for_workers(2, PATIENCE_S)
    assert cluster.plan == cluster.requested == cluster.observed == {0, 1}
    assert list(cluster.new_worker_spec()) == [2]
    assert cluster.get_logs(False, False, False) == {}
    cluster.adapt(whimbrel.Adaptive, 1, 2, 1, 2, "1GB", "2GB").stop()
    d.Adaptive(ours, "1s", 1, 2, 1, "1s").stop()
    with cluster.get_client() as client:
        assert tour_inside_tasks(d, client) in client.nthreads()
    cluster.close(PATIENCE_S)


def tour_other_clusters(d, loop, folder, monkeypatch):
    spec = {"cls": whimbrel.Worker, "options": {"nthreads": 1}}
    options = {"loop": loop, "security": whimbrel.Security(), "silence_logs": logging.ERROR, "name": "n"}
    options |= {"shutdown_on_close": False, "scheduler_sync_interval": 2, "shutdown_scheduler": False}
    with d.SpecCluster({"a": spec}, {"cls": whimbrel.Scheduler}, spec, **options) as cluster:
        assert cluster.observed == {"a"}
    whimbrel.sync(loop, cluster.scheduler.close)

    options = {"scheduler_kwargs": {"allowed_failures": 1}, "worker_kwargs": {"resources": {"R": 1}}, **SMALL}
    options |= {"worker_class": "distributed.Worker", "silence_logs": logging.ERROR}
    with d.SubprocessCluster(HOST, free_port(), **options) as cluster:
        assert cluster.observed == {0}

    # `test_ssh` has real servers.
    (ssh := folder / "ssh").write_text("#!/bin/sh\nSSH_CONNECTION='127.0.0.1 1 127.0.0.1 22' exec sh\n")
    ssh.chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    options = {"port": 22}, {"nthreads": 1}, {"dashboard": False}, "distributed.Worker", sys.executable
    with d.SSHCluster(["here", "here"], *options) as cluster:
        assert cluster.scheduler_info["n_workers"] == 1


def tour_plain_names(d):
    assert d.dask is dask and d.config is dask.config.config
    assert d.KilledWorker("key", "worker", 3).allowed_failures == 3
    assert isinstance(d.TimeoutError(), TimeoutError) and isinstance(d.CancelledError(), Exception)
    d.print(1, 2, sep="-", end="", file=(text := io.StringIO()), flush=True)
    assert text.getvalue() == "1-2"
    with pytest.warns(FutureWarning):
        d.warn("soon", FutureWarning, 2, text)


def tour(used, folder, monkeypatch):
    monkeypatch.setattr(hardware, "PLANS", dict.fromkeys(hardware.PLANS, (["1 kiB"], 0)))
    d = Counted(used, "distributed", alias.ROOT)
    options = {"interface": "lo", "resources": {"R": 1}, **SMALL, "dashboard_address": ":0"}
    with d.LocalCluster(**options) as cluster, d.Client(cluster) as client:
        c, [worker] = d.of("Client", client), client.nthreads()
        c.start()
        with c.as_current():
            assert c.current(allow_global=False) is d.default_client(client) is client
        assert d.get_client(cluster.scheduler_address, PATIENCE_S, False) is client
        assert not c.asynchronous
        assert c.sync(asyncio.sleep, 0, 1, asynchronous=False, callback_timeout=PATIENCE_S) == 1
        assert d.sync(c.loop, asyncio.sleep, 0, 1, callback_timeout=PATIENCE_S) == 1
        c.write_scheduler_file(folder / "scheduler.json")

        future, actor = tour_tasks(d, c, client, worker)
        tour_plain_names(d)
        # These two are not made by their users.
        assert isinstance(actor.copy(), whimbrel.ActorFuture) and isinstance(
            actor.copy(), whimbrel.BaseActorFuture
        )
        used.update(["ActorFuture", "BaseActorFuture"])
        tour_future(d, client)
        tour_sharing(d, c, client)
        tour_extending(d, c, worker, folder)
        tour_looking(d, c, future, worker, folder)
        tour_local_cluster(d, client.loop)
        tour_other_clusters(d, client.loop, folder, monkeypatch)

        assert c.restart_workers([worker], PATIENCE_S, raise_for_error=False) == {worker: "OK"}
        c.restart(PATIENCE_S, wait_for_workers=False)
        c.wait_for_workers(1, PATIENCE_S)
        assert list(c.retire_workers([worker])) == [worker]
        c.shutdown()
        c.close(PATIENCE_S)
    asyncio.run(tour_servers(d, folder))


def surface():
    """For the module and each class, its public names and their parameters."""
    import distributed

    found = {owner: (set(), set()) for owner in ("distributed", *CLASSES)}
    for owner, (names, _) in found.items():
        theirs = distributed if owner == "distributed" else getattr(distributed, owner)
        for name in getattr(theirs, "__all__", None) or [name for name in dir(theirs) if name[0] != "_"]:
            names.add(label(owner, name))
            found[name if name in CLASSES else owner][1].update(
                f"{label(owner, name)}({key})" for key in parameters(getattr(theirs, name))
            )
    return found


def test_nine_tenths_of_each_part_of_the_api_work_and_the_manual_says_which(tmp_path, monkeypatch):
    tour(used := set(), tmp_path, monkeypatch)
    manual = (ROOT / "docs" / "dask.md").read_text()

    listed = manual.partition("## What raises\n")[2].partition("\n## ")[0]
    lacking = set()
    for cell in re.findall(r"^\| (.*?) \|", listed, re.M):
        for name, keys in re.findall(r"`([\w.]+)(?:\((.*?)\))?`", cell):
            lacking.update([f"{name}({key})" for key in keys.split(", ")] if keys else [name])
    every = set().union(*(part for parts in surface().values() for part in parts))
    assert {item for item in every - used if item.partition("(")[0] not in lacking - {item}} == lacking

    for owner, parts in surface().items():
        cells = [
            f"{len(part & used)} of {len(part)} ({100 * len(part & used) // len(part)}%)" for part in parts
        ]
        assert f"| `{owner}` | {' | '.join(cells)} |" in manual
        assert all(len(part & used) >= 0.9 * len(part) for part in parts), (owner, cells)
