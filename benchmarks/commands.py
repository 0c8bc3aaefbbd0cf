"""Short commands through `whimbrel run`, beside `xargs -P` and GNU parallel with as many slots.

    python benchmarks/commands.py --count 10000 --repeat 3

Each figure is the median over whole runs, start-up included, and each run's output is checked.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

SLOTS = str(len(os.sched_getaffinity(0)))
RUNNERS = {
    "whimbrel run": [str(Path(sys.executable).with_name("whimbrel")), "run", "--each-line", "-", "--"],
    "xargs -P": ["xargs", "-P", SLOTS, "-I", "{}"],
    "GNU parallel": ["parallel", "--will-cite", "-j", SLOTS],
}


def rate(runner: str, program: str, count: int) -> float:
    items = [str(number) for number in range(count)]
    environment = {name: value for name, value in os.environ.items() if name != "WHIMBREL_SCHEDULER"}
    began = time.perf_counter()
    output = subprocess.check_output(
        [*RUNNERS[runner], program, "{}"], input="\n".join(items) + "\n", text=True, env=environment
    )
    seconds = time.perf_counter() - began
    if sorted(output.split(), key=int) != (items if program.endswith("echo") else []):
        raise SystemExit(f"{runner} gave the wrong output")
    return count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{arguments.count:,} commands on {SLOTS} slots, in commands a second")
    for program in "/bin/true", "/bin/echo":
        rounds = [
            [rate(runner, program, arguments.count) for runner in RUNNERS] for _ in range(arguments.repeat)
        ]
        rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for runner, each in zip(RUNNERS, rates, strict=True):
            print(
                f"{program:10}{runner:14}{each:8,.0f}   whimbrel is {rates[0] / each:.2f} times that",
                flush=True,
            )


if __name__ == "__main__":
    main()
