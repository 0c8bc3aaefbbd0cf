"""Counts the words in a folder on a local cluster, as a map and a tree of merges.

Usage: word_count.py [FOLDER]. The default is the source of Python's own library.
"""

import argparse
import re
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

from whimbrel import Client, as_completed

FAN_IN = 8
BAR_WIDTH = 40


def count_words(path: Path) -> Counter[str]:
    return Counter(re.findall(r"[^\W\d_]+", path.read_text("utf-8", errors="replace").lower()))


def merge(*counts: Counter[str]) -> Counter[str]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return total


def find_files(folder: Path | None) -> list[Path]:
    if folder is not None:
        return sorted(path for path in folder.rglob("*") if path.is_file())
    library = Path(sysconfig.get_path("stdlib"))
    return sorted(set(library.rglob("*.py")) - set(library.glob("site-packages/**/*.py")))


def show_progress(done: int, total: int) -> None:
    """Redraws the bar in a terminal. Elsewhere only the full bar is printed."""
    bar = f"[{'#' * (BAR_WIDTH * done // total):{BAR_WIDTH}}] {done:,}/{total:,} tasks"
    if done == total:
        print(bar)
    elif sys.stdout.isatty():
        print(bar, end="\r", flush=True)


def count_on_cluster(client: Client, files: list[Path]) -> Counter[str]:
    level = client.map(count_words, files)
    futures = list(level)
    while len(level) > 1:
        level = [client.submit(merge, *level[i : i + FAN_IN]) for i in range(0, len(level), FAN_IN)]
        futures += level
    for done, _ in enumerate(as_completed(futures), start=1):
        show_progress(done, len(futures))
    counts: Counter[str] = level[0].result()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description="Counts the words in a folder on a local cluster.")
    parser.add_argument("folder", nargs="?", type=Path, help="default: the source of Python's own library")
    folder = parser.parse_args().folder
    files = find_files(folder)
    if not files:
        parser.error(f"there are no files in {folder}")

    start = time.perf_counter()
    with Client() as client:
        counts = count_on_cluster(client, files)
        slots = sum(client.nthreads().values())
    cluster_s = time.perf_counter() - start

    start = time.perf_counter()
    serial: Counter[str] = Counter()
    for path in files:
        serial.update(count_words(path))
    serial_s = time.perf_counter() - start
    if counts != serial:
        sys.exit("error: the cluster's answer differs from the serial one")

    for word, count in counts.most_common(10):
        print(f"{count:>12,}  {word}")
    print(f"{counts.total():,} words in {len(files):,} files, equal to the serial answer")
    print(f"{cluster_s:.2f} s on {slots} slots with start-up, {serial_s:.2f} s serially")


if __name__ == "__main__":
    main()
