"""Partitioning from Python and from the command line, and opening what it wrote."""

import json
import pickle
import re
import subprocess

import numpy as np
import pytest
from conftest import WHIMBREL, small_disk
from graph_cases import features, make_graph

from whimbrel import graph


def command(*args, cwd, prefix=()):
    line = [*prefix, WHIMBREL, "graph", "partition", *map(str, args)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize(("sparse", "halo"), [(False, 0), (True, 1), (False, 2), (True, 50)])
def test_parts_hold_their_nodes_edges_data_and_halo(tmp_path, sparse, halo):
    made, ids = make_graph(sparse)
    book = graph.partition(made, tmp_path / "g", parts=3, halo=halo)
    assert np.array_equal(book.nodes, np.sort(ids))
    assert book.edge_cut == np.count_nonzero(book.owner[made.src] != book.owner[made.dst])
    for number in range(3):
        part = pickle.loads(pickle.dumps(graph.load(tmp_path / "g", number)))
        assert np.array_equal(part.nodes, book.nodes[book.owner[book.nodes] == number])
        assert np.array_equal(part.nodes, part.book.nodes_of(number))
        assert isinstance(part.node_data["x"], np.memmap)
        assert np.array_equal(part.node_data["x"], features(part.nodes))

        own = part.edge_ids[: part.own_edges]
        assert sorted(own) == list(np.flatnonzero(book.owner[made.dst] == number))
        assert np.array_equal(part.edge_data["half"], own / 2)
        inner = reached = part.nodes
        for _ in range(halo):
            inner, reached = reached, np.union1d(reached, made.src[np.isin(made.dst, reached)])
        assert sorted(part.halo_nodes) == list(np.setdiff1d(reached, part.nodes))
        assert sorted(part.edge_ids) == list(np.flatnonzero(np.isin(made.dst, inner)))
        assert np.array_equal([part.src, part.dst], [made.src[part.edge_ids], made.dst[part.edge_ids]])


def test_metis_finds_the_communities_and_a_seed_repeats_it(tmp_path):
    made, _ = make_graph()
    metis = graph.partition(made, tmp_path / "a", parts=3)
    assert isinstance(metis.owner, np.ndarray) and metis.owner.shape == (300,)
    assert metis.edge_cut <= np.count_nonzero(made.src % 3 != made.dst % 3)
    assert graph.partition(made, tmp_path / "b", parts=3, method="random").edge_cut > len(made.src) / 2
    graph.partition(made, tmp_path / "c", parts=3)
    assert files(tmp_path / "a") == files(tmp_path / "c")


def test_sparse_owners_are_a_mapping_by_id(tmp_path):
    book = graph.partition(graph.Graph([7, 2**62 + 1], [-3, 2**62]), tmp_path, parts=2)
    assert list(book.owner) == [-3, 7, 2**62, 2**62 + 1]
    assert book.owner[7] == book.owner[-3] != book.owner[np.uint64(2**62 + 1)]
    assert 8 not in book.owner and "7" not in book.owner
    with pytest.raises(KeyError, match="no node 0"):
        book.owner[[7, 0]]


@pytest.mark.parametrize("parts", [2, 9, 13, 30, 40])
def test_no_part_is_empty_and_metis_prints_nothing(tmp_path, capfd, parts):
    star = graph.Graph([0] * 39, range(1, 40))
    sizes = np.bincount(graph.partition(star, tmp_path, parts).owner, minlength=parts)
    assert sizes.max() - sizes.min() <= 1
    assert capfd.readouterr() == ("", "")


def test_data_keeps_its_type_and_shape_whatever_its_name_or_layout(tmp_path):
    values = np.arange(24).reshape(4, 3, 2)
    data = {
        "../half": values.astype(np.float16),
        "big endian": values.astype(">i4")[:, ::2],
        "fortran": np.asfortranarray(values * 1j),
        "mask": values[:, 0, 0] > 6,
        "text": np.array(["a", "bc", "", "é"]),
        "time": values[:, 0].astype("datetime64[s]"),
    }
    graph.partition(graph.Graph([], [], data), tmp_path, parts=1)
    loaded = graph.load(tmp_path, 0).node_data
    assert {name: (a.dtype, a.tolist()) for name, a in loaded.items()} == {
        name: (a.dtype, a.tolist()) for name, a in data.items()
    }


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([0, 1, 2], [1, 2]), {}, ValueError, "differ in length: 3 and 2"),
        (([0, 1], [1, 2], {"x": [1, 2]}), {}, ValueError, '"x" has 2 rows, but the graph has 3 nodes'),
        (([5, 50], [50, 9], {"x": [1] * 4}), {}, ValueError, '"x" has 4 rows, but the graph has 3 nodes'),
        (([0], [1], {"x": [1, 2], "y": [1, 2, 3]}), {}, ValueError, '"x" has 2 rows'),
        (([0], [1], None, {"w": [1, 2]}), {}, ValueError, '"w" has 2 rows, but the graph has 1 edges'),
        (([0], [1], {"x": [None, 1]}), {}, TypeError, "'x' must be an array of numbers"),
        (([0], [1], {"x": 3}), {}, ValueError, "'x' must have rows"),
        (([0.5], [1]), {}, TypeError, "src must be integer node ids"),
        (([[0]], [[1]]), {}, ValueError, "src must have one dimension"),
        (([0], [2**63]), {}, ValueError, "does not fit int64"),
        (([0], [4]), {"nodes": 4}, ValueError, "edge 0 has an end at 4"),
        (([0], [4]), {"nodes": [4, 0, 4]}, ValueError, "node 4 is listed twice"),
        (([0], [4]), {"nodes": 10**12}, ValueError, "the limit is"),
    ],
)
def test_a_wrong_graph_is_refused_by_name(arguments, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        graph.Graph(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": 4}, "more parts than nodes: 4 parts for 3 nodes"),
        ({"parts": 0}, "parts must be from 1"),
        ({"parts": 2, "halo": -1}, "halo must be from 0"),
        ({"parts": 2, "method": "best"}, "metis or random"),
    ],
)
def test_wrong_options_write_nothing(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        graph.partition(graph.Graph([0, 1], [1, 2]), tmp_path / "g", **options)
    assert not list(tmp_path.iterdir())


def test_only_a_partition_is_replaced_and_only_when_asked(tmp_path):
    made, _ = make_graph()
    graph.partition(made, tmp_path / "g", parts=3)
    old = graph.load(tmp_path / "g", 2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        graph.partition(made, tmp_path / "g", parts=2)
    with pytest.raises(FileExistsError, match="only a partition folder"):
        graph.partition(made, tmp_path, parts=2, overwrite=True)
    graph.partition(made, tmp_path / "g", parts=2, overwrite=True)
    with pytest.raises(ValueError, match="has no part 2"):
        graph.load(tmp_path / "g", 2)
    assert np.array_equal(old.node_data["id"], old.nodes)
    assert [path.name for path in tmp_path.iterdir()] == ["g"]


def test_a_damaged_or_newer_folder_is_refused_by_name(tmp_path, client):
    graph.partition(make_graph()[0], tmp_path, parts=2)

    def refused(message, error=ValueError, folder=tmp_path):
        with pytest.raises(error, match=message):
            graph.load(folder, 0)
        with pytest.raises(error, match=message):
            graph.serve(client, folder)

    for name, content in files(tmp_path).items():
        (tmp_path / name).write_bytes(content[:-9])
        refused(f"{name} is damaged: it is truncated")
        (tmp_path / name).unlink()
        refused(f"{name} is damaged: it is missing|it has no graph.json")
        (tmp_path / name).write_bytes(content)
    refused("absent", FileNotFoundError, tmp_path / "absent")
    (tmp_path / "graph.json").write_text(json.dumps({"format": "whimbrel-graph", "version": 2}))
    refused("version 2 of the format, which is newer")


@pytest.mark.parametrize("name", ["part-0/offsets.npy", "part-0/sources.npy", "positions.npy"])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_garbage_in_a_file_is_an_error_and_no_crash(tmp_path, client, name, shared_memory):
    graph.partition(make_graph()[0], tmp_path, parts=1)
    np.load(tmp_path / name, mmap_mode="r+")[1:] = 2**31
    with graph.serve(client, tmp_path, shared_memory) as served, pytest.raises(ValueError, match="damaged"):
        served.sample_neighbors(range(300), 2)


def test_the_command_writes_what_python_does_from_text_or_arrays(tmp_path):
    made, ids = make_graph(sparse=True)
    graph.partition(made, tmp_path / "expected", parts=3, halo=2)
    pairs = np.stack([made.src, made.dst], axis=1)
    np.savetxt(tmp_path / "edges.csv", pairs, "%d", ",", header="from,to", comments="")
    arrays = {"rows": pairs, "columns": pairs.T, "src": made.src.astype(">i8"), "dst": made.dst, "ids": ids}
    for name, array in {**arrays, "x": np.asfortranarray(features(ids)), **made.edge_data}.items():
        np.save(tmp_path / name, array)
    flags = "--parts 3 --halo 2 --nodes ids.npy --node-data x=x.npy --node-data id=ids.npy"
    flags += " --edge-data half=half.npy"
    for edges in ["edges.csv", "rows.npy", "columns.npy", "src.npy dst.npy"]:
        done = command(*edges.split(), "g", *flags.split(), "--overwrite", cwd=tmp_path)
        assert done.stdout.startswith("g: 300 nodes in 3 parts"), done.stderr
        assert "writing part 3 of 3" in done.stderr
        assert files(tmp_path / "g") == files(tmp_path / "expected")


def test_the_command_takes_edges_both_ways(tmp_path):
    (tmp_path / "edges").write_text("1 2 0.5\n2 3 0.25\n")
    np.save(tmp_path / "w", [0.5, 0.25])
    flags = ["--parts", 1, "--undirected", "--columns", "1,2", "--edge-data", "w=w.npy", "--json"]
    done = command("edges", "g", *flags, cwd=tmp_path)
    assert json.loads(done.stdout) == {"nodes": 3, "edges": 4, "edge_cut": 0, "part_nodes": [3]}
    part = graph.load(tmp_path / "g", 0)
    edges = sorted(zip(part.src, part.dst, part.edge_data["w"], strict=True))
    assert edges == [(1, 2, 0.5), (2, 1, 0.5), (2, 3, 0.25), (3, 2, 0.25)]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("absent.txt", "cannot use absent.txt"),
        ("floats.npy", "no node ids"),
        ("square.npy", "give src and dst as two files"),
        ("cut.npy", "cut.npy is truncated"),
        ("three.npy four.npy --undirected", "differ in length: 3 and 4"),
        ("three.npy three.npy --node-data x=floats.npy --node-data x=four.npy", 'two arrays are named "x"'),
    ],
)
def test_the_command_names_bad_input(tmp_path, edges, message):
    arrays = {"floats": np.ones((3, 2)), "square": [[0, 1], [2, 3]], "three": range(3), "four": range(4)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "square.npy").read_bytes()[:-1])
    paths, _, flags = edges.partition(" --")
    done = command(*paths.split(), "g", "--parts", 2, *(f"--{flags}".split() if flags else []), cwd=tmp_path)
    assert done.returncode == 1 and message in done.stderr.partition("error: ")[2], done.stderr
    assert not (tmp_path / "g").exists()


def test_a_full_disk_leaves_no_folder(tmp_path):
    disk, prefix = small_disk(tmp_path, "128k")
    np.save(tmp_path / "edges", np.arange(40_000).reshape(-1, 2) % 100)
    then_list = ["sh", "-c", f'"$@"; ls -A {disk}', "sh"]
    done = command("edges.npy", disk / "g", "--parts", 2, cwd=tmp_path, prefix=[*prefix, *then_list])
    assert "No space left" in done.stderr and done.stdout == ""
