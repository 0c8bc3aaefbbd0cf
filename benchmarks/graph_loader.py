"""Batches a second of graph.Loader beside DGL's distributed loader, and the servers' memory.

Each part is served on a host of its own, and the trainer runs on the first. The hosts are network
namespaces, so it needs root. The graph and both partitions are made once, and kept in FOLDER.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from daemons import peak_resident_bytes
from graph_workload import BATCH_SIZE, FANOUTS, PARTS, generate, measure, seeds
from hosts import hosts

from whimbrel import Client, graph

WHIMBREL = Path(sys.executable).with_name("whimbrel")
DGL_SIDE = Path(__file__).with_name("graph_loader_dgl.py")
DGL_PORT = 30050
MIB = 1 << 20


def prepare(folder: Path, nodes: int, dgl_python: Path | None) -> None:
    if not (folder / "edges.npy").exists():
        generate(folder, nodes)
    if not (folder / "whimbrel").exists():
        data = ["--parts", str(PARTS), "--node-data", f"x={folder / 'x.npy'}"]
        subprocess.run(
            [WHIMBREL, "graph", "partition", folder / "edges.npy", folder / "whimbrel", *data], check=True
        )
    if dgl_python and not (folder / "dgl-ids.npy").exists():
        with hosts(1) as [host]:
            figures(host.start(dgl_python, DGL_SIDE, "partition", folder, DGLBACKEND="pytorch"))


def figures(process: subprocess.Popen[str]) -> list[dict[str, Any]]:
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{output}\nerror: {process.args!r} ended with status {process.returncode}")
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"name"')]


def train(scheduler_file: Path, folder: Path, workers: int, count: int) -> None:
    with Client(scheduler_file=scheduler_file) as client:
        client.wait_for_workers(PARTS)
        for shared_memory in (True, False):
            with graph.serve(client, folder / "whimbrel", shared_memory=shared_memory) as served:
                nodes = seeds(len(served.book.nodes), count)
                loader = graph.Loader(served, nodes, FANOUTS, BATCH_SIZE, shuffle=False, workers=workers)
                batches = (
                    (
                        batch.blocks[0].src_nodes,
                        batch.node_data["x"],
                        sum(len(block.src) for block in batch.blocks),
                    )
                    for batch in loader
                )
                measure(f"Whimbrel, shared_memory={shared_memory}", batches, count)
                servers = served.workers
        print(json.dumps({"name": "servers", "addresses": servers}))


def run_whimbrel(folder: Path, workers: int, count: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch, hosts(PARTS) as machines:
        file, quiet = f"{scratch}/scheduler.json", {"WHIMBREL_LOG": "error"}
        first = machines[0]
        first.start(
            WHIMBREL, "scheduler", "--host", first.ip, "--no-dashboard", "--scheduler-file", file, **quiet
        )
        pids = {
            host.ip: host.start(WHIMBREL, "worker", "--nthreads", 1, "--scheduler-file", file, **quiet).pid
            for host in machines
        }
        options = ["--workers", workers, "--batches", count, "--trainer-of", file]
        *rates, servers = figures(first.start(sys.executable, __file__, folder, *options))
        for part, address in enumerate(servers["addresses"]):
            peak = peak_resident_bytes(pids[address.removeprefix("tcp://").partition(":")[0]])
            files = sum(file.stat().st_size for file in (folder / f"whimbrel/part-{part}").iterdir())
            sizes = f"files {files / MIB:.0f} MiB, its worker's peak {peak / MIB:.0f} MiB"
            print(f"part {part}: {sizes}: {peak / files:.2f} times")
        return rates


def run_dgl(python: Path, folder: Path, workers: int, count: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch, hosts(PARTS) as machines:
        addresses = Path(scratch, "addresses")
        addresses.write_text("".join(f"{host.ip} {DGL_PORT}\n" for host in machines))
        variables = {
            "DGLBACKEND": "pytorch",
            "DGL_DIST_MODE": "distributed",
            "DGL_IP_CONFIG": addresses,
            "DGL_CONF_PATH": folder / "dgl/g.json",
            "DGL_NUM_SERVER": 1,
            "DGL_NUM_SAMPLER": workers,
            "DGL_NUM_CLIENT": workers + 1,
            "OMP_NUM_THREADS": 1,
        }
        for part, host in enumerate(machines):
            host.start(
                python, DGL_SIDE, "serve", addresses, DGL_ROLE="server", DGL_SERVER_ID=part, **variables
            )
        return figures(machines[0].start(python, DGL_SIDE, "load", folder, addresses, count, **variables))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--dgl", type=Path, metavar="PYTHON", help="an interpreter that has DGL")
    parser.add_argument("--nodes", type=int, default=1_000_000, help="of a graph that is not made yet")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--prepare-only", action="store_true")
    parser.add_argument("--trainer-of", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trainer_of:
        return train(args.trainer_of, args.folder, args.workers, args.batches)

    prepare(args.folder, args.nodes, args.dgl)
    if args.prepare_only:
        return
    print(f"{len(np.load(args.folder / 'x.npy', mmap_mode='r')):,} nodes, {args.workers} loader workers")
    ours = run_whimbrel(args.folder, args.workers, args.batches)
    theirs = run_dgl(args.dgl, args.folder, args.workers, args.batches) if args.dgl else []
    best = max((row["rate"] for row in theirs), default=None)
    for row in ours + theirs:
        ratio = f", {row['rate'] / best:.1f} times DGL's best" if best else ""
        sizes = f"{row['nodes']:,.0f} nodes and {row['edges']:,.0f} edges each"
        print(f"{row['name']}: {row['rate']:.1f} batches/s of {sizes}{ratio}")


if __name__ == "__main__":
    main()
