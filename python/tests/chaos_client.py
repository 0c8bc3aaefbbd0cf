"""The client of the chaos test: runs random graphs and checks each against its serial answer.

Usage: chaos_client.py ADDRESS SEED WORKERS SCATTERED. It prints a line for each graph. Once its standard
input closes it checks one more, and then that the cluster is whole and holds nothing. Each run of a task
adds a line to the file "runs" in its worker's directory.
"""

import gc
import hashlib
import itertools
import random
import select
import sys
import time

from whimbrel import Client

TASKS = 120
CHECKED = 12
STUCK_S = 90
# Results that ride along with a message, that are fetched, and that live in shared memory.
SIZES = [32] * 6 + [20_000] * 3 + [600_000]
PAUSES_S = [0] * 20 + [0.005] * 8 + [0.05] * 2


def mix(salt, size, *inputs):
    """A value that depends on every byte of every input."""
    return hashlib.blake2b(b"".join([salt, *inputs]), digest_size=32).digest() * (size // 32)


def task(salt, size, pause_s, *inputs):
    with open("runs", "a") as runs:
        runs.write(f"{salt.hex()}\n")
    time.sleep(pause_s)
    return mix(salt, size, *inputs)


def submit_graph(client, rng, given):
    """Returns some pairs of a future and its right value, the last of which depends on all tasks."""
    nodes = list(given)
    for _ in range(TASKS):
        inputs = rng.sample(nodes[-30:], min(len(nodes), rng.choice([0, 1, 1, 2, 3])))
        salt, size = rng.randbytes(8), rng.choice(SIZES)
        futures, values = [future for future, _ in inputs], [value for _, value in inputs]
        future = client.submit(task, salt, size, rng.choice(PAUSES_S), *futures, pure=rng.random() < 0.5)
        nodes.append((future, mix(salt, size, *values)))
    futures, values = zip(*nodes, strict=True)
    salt = rng.randbytes(8)
    root = client.submit(task, salt, 32, 0, *futures), mix(salt, 32, *values)
    return [*rng.sample(nodes, CHECKED), root]


def check(client, nodes):
    for future, value in nodes:
        try:
            result = future.result(timeout=STUCK_S)
        except TimeoutError:
            sys.exit(f"stuck: {client.why(future)}")
        if result != value:
            sys.exit(f"wrong value for {future.key}")


def run_graphs(client, rng, scattered):
    given = [(client.scatter(value), value) for value in map(rng.randbytes, rng.sample(SIZES, scattered))]
    # Held to the end, so that they are lost and made again from their lineage many times.
    lasting = given + submit_graph(client, rng, given)
    for number in itertools.count():
        is_last = select.select([sys.stdin], [], [], 0)[0]
        check(client, submit_graph(client, rng, rng.sample(lasting, 3)))
        print("checked graph", number, flush=True)
        if is_last:
            return check(client, lasting)


def main(address, seed, workers, scattered):
    with Client(address) as client:
        client.wait_for_workers(int(workers), timeout=STUCK_S)
        run_graphs(client, random.Random(int(seed)), int(scattered))
        gc.collect()
        deadline = time.monotonic() + STUCK_S
        while any(client.has_what().values()) or len(client.nthreads()) != int(workers):
            if time.monotonic() > deadline:
                sys.exit(f"the cluster did not settle: {client.has_what()}")
            time.sleep(0.05)
    print("settled")


if __name__ == "__main__":
    main(*sys.argv[1:])
