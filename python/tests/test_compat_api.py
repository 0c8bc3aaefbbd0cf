"""The rest of Dask's API: what is built works, what is not raises, and the manual lists the latter."""

import asyncio
import inspect
import logging
import os
import queue
import re

import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest
from conftest import PATIENCE_S, ROOT, wait_until

import whimbrel
from whimbrel._compat import settings, unsupported

UNSUPPORTED = {
    *unsupported.NAMES,
    *(f"Client.{name}" for name in unsupported.CLIENT),
    *(f"LocalCluster.{name}" for name in unsupported.LOCAL_CLUSTER),
}
# Users get these from Whimbrel, and the arguments that make them are its own affair.
NOT_CONSTRUCTED = {"Actor", "ActorFuture", "BaseActorFuture", "Future", "KilledWorker"}
# These take by name the arguments that they support, and refuse the rest by name.
PARTIAL = {"Scheduler", "Worker", "Nanny"}
MODULES = {"config", "dask", "widgets"}


def section(title):
    return (ROOT / "docs" / "dask.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]


def listed(text):
    """The names in the first column of the tables."""
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.M) for name in re.findall(r"`(.*?)`", cell)}


def test_the_manual_lists_the_settings():
    read = {
        value
        for name, value in vars(settings).items()
        if re.fullmatch("[A-Z][A-Z_]+", name) and type(value) is str
    }
    assert listed(section("Settings")) == read | set(settings.REFUSED)


@pytest.mark.parametrize("name", sorted(UNSUPPORTED))
def test_what_is_not_supported_raises_by_name(name):
    found = whimbrel
    for part in name.split("."):
        found = getattr(found, part)
    with pytest.raises(NotImplementedError, match=f"^{name} is not supported"):
        found("argument", keyword=1)


def differences(name, theirs, ours):
    try:
        wanted = inspect.signature(theirs).parameters
    except (TypeError, ValueError):
        return
    if theirs is ours or name == "print":
        return
    offered = inspect.signature(ours).parameters
    for position, want in enumerate(wanted.values()):
        offer = offered.get(want.name)
        if want.name == "self":
            continue
        if want.kind in (want.VAR_KEYWORD, want.VAR_POSITIONAL) or (name in PARTIAL and offer is None):
            continue
        if offer is None:
            yield f"{name} lacks {want.name}"
        elif (
            name not in PARTIAL
            and want.kind is want.POSITIONAL_OR_KEYWORD
            and (offer.kind, list(offered).index(want.name)) != (want.kind, position)
        ):
            yield f"{name} has {want.name} in another place"
        elif not is_same_default(want.default, offer.default):
            yield f"{name} has {want.name}={offer.default!r}, not {want.default!r}"


def is_same_default(theirs, ours):
    """We write None for an empty container and for our own `Adaptive`, and have our own `no_default`."""
    texts = {re.sub(" at 0x[0-9a-f]+", "", repr(default)) for default in (theirs, ours)}
    return len(texts) == 1 or (
        ours is None and (theirs == {} or getattr(theirs, "__name__", "") == "Adaptive")
    )


@pytest.mark.with_distributed
def test_names_and_signatures_are_those_of_distributed(client):
    import distributed

    pairs = {name: (distributed, whimbrel) for name in distributed.__all__ if name not in MODULES}
    examples = {"Client": client, "Future": client.submit(abs, 1), "LocalCluster": client.cluster}
    for owner, example in examples.items():
        theirs, ours = getattr(distributed, owner), getattr(whimbrel, owner)
        for name in dir(theirs):
            if not name.startswith("_") and name not in vars(example):
                pairs[f"{owner}.{name}"] = theirs, ours

    found = []
    for name, (theirs, ours) in pairs.items():
        member = name.rpartition(".")[2]
        if not hasattr(ours, member):
            found.append(f"{name} is missing")
        elif name not in UNSUPPORTED | NOT_CONSTRUCTED:
            found.extend(differences(name, getattr(theirs, member), getattr(ours, member)))
    assert not found, "\n".join(found)
    assert pairs.keys() >= UNSUPPORTED


def test_get_versions_describes_every_worker(client):
    versions = client.get_versions(check=True, packages=["pytest", "absent"])
    assert versions["workers"] == dict.fromkeys(client.nthreads(), versions["client"])
    assert versions["client"]["packages"]["pytest"] == pytest.__version__
    assert versions["client"]["packages"]["absent"] is None


def test_get_versions_checks_the_packages_named(client, monkeypatch):
    monkeypatch.setattr(pytest, "__version__", "0")
    with pytest.raises(ValueError, match="pytest is 0 here"):
        client.get_versions(check=True, packages=["pytest"])


def test_a_written_scheduler_file_leads_to_the_scheduler(client, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/scheduler"):
        client.write_scheduler_file(tmp_path / "absent" / "scheduler.json")
    client.write_scheduler_file(path := tmp_path / "scheduler.json")
    assert path.stat().st_mode & 0o777 == 0o600
    with whimbrel.Client(scheduler_file=path) as other:
        assert other.nthreads() == client.nthreads()


def test_normalize_collection_uses_what_the_cluster_has(client):
    x = da.arange(10, chunks=5) + 1
    assert client.normalize_collection(x) is x
    held = client.persist(x, optimize_graph=False)
    normal = client.normalize_collection(x * 2)
    assert {future.key for future in whimbrel.futures_of(normal)} == set(held.__dask_keys__())
    assert normal.sum().compute() == 110
    frame = dd.from_pandas(pd.DataFrame({"a": range(4)}), npartitions=2)
    held = frame.persist()
    assert client.normalize_collection(frame + 1).a.sum().compute() == 10


def test_logs_are_forwarded_until_that_is_ended(client, caplog):
    def log():
        logger = logging.getLogger("sample")
        logger.warning("quiet")
        logger.error("%d loud", 1, exc_info=ValueError("cause"))
        return whimbrel.get_worker().address

    def handlers():
        return set(client.run(lambda: len(logging.getLogger("sample").handlers)).values())

    client.forward_logging("sample", logging.ERROR)
    address = client.submit(log).result()
    [record] = wait_until(lambda: caplog.records)
    assert (record.name, record.getMessage(), record.worker) == ("sample", "1 loud", address)
    assert "ValueError: cause" in record.exc_text
    client.unforward_logging("sample")
    assert handlers() == {0}
    with whimbrel.Client(client.cluster) as other:
        other.forward_logging("sample")
        assert handlers() == {1}
    wait_until(lambda: handlers() == {0})


def test_the_clients_loop_runs_callbacks_and_coroutines(client):
    results = queue.Queue()

    async def add(a, b):
        results.put(total := await client.submit(sum, [a, b]))
        return total

    client.loop.add_callback(add, 1, b=2)
    client.loop.call_later(0.01, results.put, 4)
    assert {results.get(timeout=PATIENCE_S), results.get(timeout=PATIENCE_S)} == {3, 4}
    assert whimbrel.sync(client.loop, add, 2, 3) == 5
    assert client.cluster.sync(asyncio.sleep, 0, result=6) == 6


def test_warn_names_its_caller():
    with pytest.warns(FutureWarning, match="soon") as caught:
        whimbrel.warn("soon", FutureWarning)
    assert caught[0].filename == __file__


def test_a_nanny_runs_tasks_in_another_process():
    async def main():
        async with (
            whimbrel.Scheduler() as scheduler,
            whimbrel.Client(scheduler.address, asynchronous=True) as client,
        ):
            nanny = whimbrel.Nanny(scheduler.address, nthreads=1, env={"COLOUR": "red"})
            assert nanny.status is whimbrel.Status.created
            async with nanny:
                assert nanny.status is whimbrel.Status.running
                assert await client.submit(os.getenv, "COLOUR") == "red"
                assert await client.submit(os.getpid) != os.getpid()
            assert nanny.status is whimbrel.Status.closed

    asyncio.run(main())


def test_scale_down_ends_the_workers_named_and_keeps_their_results():
    options = {"n_workers": 2, "worker_class": whimbrel.Nanny, "dashboard_address": None}
    with whimbrel.LocalCluster(**options) as cluster, whimbrel.Client(cluster) as client:
        value = client.scatter(5, workers=[cluster.workers[0].address])
        with pytest.raises(ValueError, match=r"no worker \[7\]"):
            cluster.scale_down([7])
        cluster.scale_down([0])
        assert cluster.observed == cluster.plan == cluster.requested == {1}
        assert client.submit(abs, value).result() == 5
        cluster.scale_up(2)
        assert len(client.nthreads()) == 2
