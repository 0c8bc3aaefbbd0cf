"""What ``sample_neighbors`` and the loader give."""

import collections
import contextlib
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from conftest import wait_until
from graph_cases import check_batch, contents, features, make_graph
from scipy.stats import chisquare

import whimbrel
from whimbrel import graph

MADE, IDS = make_graph(sparse=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("graph")
    graph.partition(MADE, path, parts=3)
    return path


@pytest.fixture
def served(client, folder):
    with graph.serve(client, folder, shared_memory=False) as opened:
        yield opened


@pytest.mark.parametrize(
    ("fanouts", "replace"), [([5, 10], True), ([5, 10], False), ([-1, 2, 0], True), ([-1], False)]
)
def test_blocks_hold_real_edges_and_the_data_of_their_nodes(served, fanouts, replace):
    seeds = [*IDS[-60:], IDS[5], IDS[11], IDS[11], IDS[-1]]
    batches = list(graph.Loader(served, seeds, fanouts, batch_size=24, replace=replace, shuffle=False))
    assert [list(batch.seeds) for batch in batches] == [seeds[:24], seeds[24:48], seeds[48:]]
    for batch in batches:
        check_batch(pickle.loads(pickle.dumps(batch)), MADE, fanouts, replace)


def test_each_epoch_has_every_seed_once_in_a_new_order(served):
    loader = graph.Loader(served, IDS[:202], [2], batch_size=32)
    epochs = [[batch.seeds for batch in loader] for _ in range(3)]
    assert len(loader) == 7 and all(list(map(len, epoch)) == [32] * 6 + [10] for epoch in epochs)
    orders = {tuple(np.concatenate(epoch)) for epoch in epochs}
    assert len(orders) == 3 and all(sorted(order) == sorted(IDS[:202]) for order in orders)
    full = graph.Loader(served, IDS[:202], [2], batch_size=32, drop_last=True)
    assert len(full) == 6 and [len(batch.seeds) for batch in full] == [32] * 6


def test_a_seed_settles_the_batches_whatever_the_workers_route_or_partition(client, served, folder, tmp_path):
    def epochs(served, workers, seed=3):
        loader = graph.Loader(served, IDS, [3, 4], replace=False, workers=workers, seed=seed)
        return contents(loader), contents(loader)

    expected = epochs(served, 0)
    assert expected[0] != expected[1]
    assert epochs(served, 1) == epochs(served, 4) == expected != epochs(served, 4, seed=4)
    assert epochs(served, 4, seed=None) != epochs(served, 4, seed=None)
    graph.partition(MADE, tmp_path, parts=5, method="random")
    with graph.serve(client, folder) as mapped, graph.serve(client, tmp_path) as other:
        assert epochs(mapped, 3) == epochs(other, 2) == expected


@pytest.mark.parametrize(("degree", "fanout", "replace"), [(7, 3, True), (7, 3, False), (90, 70, False)])
def test_draws_are_even(client, tmp_path, degree, fanout, replace):
    graph.partition(graph.Graph(range(1, degree + 1), [0] * degree), tmp_path, parts=2)
    with graph.serve(client, tmp_path) as star:
        src, dst = star.sample_neighbors([0] * 5000, fanout, replace, seed=1)
    assert not dst.any() and chisquare(np.bincount(src)[1:]).pvalue > 0.001
    rows = np.sort(src.reshape(-1, fanout), axis=1)
    assert (np.diff(rows) > 0).all() != replace
    if (degree, replace) == (7, False):
        subsets = collections.Counter(map(tuple, rows))
        assert len(subsets) == 35 and chisquare(list(subsets.values())).pvalue > 0.001


def test_sample_neighbors_gives_in_edges_in_the_order_of_the_nodes(served):
    nodes = IDS[[11, 299, 5, 11]]
    src, dst = served.sample_neighbors(nodes, -1)
    edges = np.concatenate([np.flatnonzero(MADE.dst == node) for node in nodes])
    assert np.array_equal([src, dst], [MADE.src[edges], MADE.dst[edges]])
    assert np.array_equal(served.node_data("x", nodes), features(nodes))
    assert not np.array_equal(served.sample_neighbors(IDS, 3), served.sample_neighbors(IDS, 3))


def test_rows_that_span_many_pieces_arrive_in_place(served):
    nodes = np.random.default_rng(0).choice(IDS, 100_000)
    assert np.array_equal(served.node_data("x", nodes), features(nodes))


def test_no_seeds_make_no_batches(served):
    loader = graph.Loader(served, [], [5])
    assert (len(loader), list(loader)) == (0, [])
    assert [len(ends) for ends in served.sample_neighbors([], 5)] == [0, 0]
    assert served.node_data("x", []).shape == (0, 3)


def test_bad_input_is_refused_by_name_and_harms_nothing(served):
    for call, error, message in [
        (lambda: graph.Loader(served, [IDS[0], 12345], [5]), ValueError, "no node 12345"),
        (lambda: served.sample_neighbors([-1], 5), ValueError, "no node -1"),
        (lambda: served.sample_neighbors(IDS, -2), ValueError, "fanout"),
        (lambda: served.sample_neighbors(IDS, 10**9), ValueError, "the limit is"),
        (lambda: served.node_data("y", IDS), ValueError, 'no node data "y"'),
        (lambda: graph.Loader(served, IDS > 0, [5]), TypeError, "flatnonzero"),
        (lambda: graph.Loader(served, IDS, 5), TypeError, "one number for each layer"),
        (lambda: graph.Loader(served, IDS), TypeError, "one number for each layer"),
        (lambda: graph.Loader(served, IDS, [5], batch_size=0), ValueError, "batch_size"),
        (lambda: graph.Loader(served, IDS, [5], share=(2, 2)), ValueError, "no rank 2 of 2"),
    ]:
        with pytest.raises(error, match=message):
            call()
    check_batch(next(iter(graph.Loader(served, IDS, [2]))), MADE, [2], replace=True)


def test_collate_fn_makes_the_batch_and_follows_the_seed(served):
    def collate(seeds):
        first, _ = served.sample_neighbors(seeds, 2)
        return seeds.tolist(), first.tolist(), served.sample_neighbors(seeds, 2)[0].tolist()

    none, four = (list(graph.Loader(served, IDS, workers=n, seed=5, collate_fn=collate)) for n in (0, 4))
    assert none == four
    assert sorted(seed for seeds, _, _ in four for seed in seeds) == sorted(IDS)
    assert all(first != second for _, first, second in four)
    with pytest.raises(ZeroDivisionError):
        list(graph.Loader(served, IDS, collate_fn=lambda seeds: 1 / 0))


def test_collate_fn_runs_ahead_within_a_bound(served):
    calls = []
    batches = iter(graph.Loader(served, IDS, batch_size=1, workers=2, collate_fn=calls.append))
    next(batches)
    wait_until(lambda: len(calls) >= 5)
    del batches
    wait_until(lambda: not any(thread.name.startswith("whimbrel-loader") for thread in threading.enumerate()))
    assert len(calls) == 5


def test_leaving_early_ends_the_threads_and_the_next_epoch_is_whole(served):
    def threads():
        return [name for name in thread_names() if name == "whimbrel-loader"]

    wait_until(lambda: not threads())
    loader = graph.Loader(served, IDS, [3], batch_size=4, workers=3)
    for _ in loader:
        wait_until(lambda: len(threads()) == 3)
        break
    wait_until(lambda: not threads())
    assert sorted(np.concatenate([batch.seeds for batch in loader])) == sorted(IDS)


def thread_names():
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            yield path.read_text().strip()


@pytest.mark.parametrize("processes", [True, False])
def test_a_gangs_ranks_split_the_seeds_and_step_together(client, folder, processes):
    def epoch(comm, served):
        batches = []
        for batch in graph.Loader(served, IDS[:65], [2], batch_size=32):
            comm.barrier()
            batches.append(batch.seeds.tolist())
        return batches, len(graph.Loader(served, IDS, [2], batch_size=1, share=(0, 1)))

    with contextlib.ExitStack() as stack:
        if not processes:
            options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
            client = stack.enter_context(whimbrel.Client(processes=False, **options))
        served = stack.enter_context(graph.serve(client, folder))
        (first, whole), (second, _) = client.gang(epoch, served, size=2).result()
    assert [list(map(len, first)), list(map(len, second)), whole] == [[32, 1], [31, 1], 300]
    assert sorted(seed for batch in first + second for seed in batch) == sorted(IDS[:65])
