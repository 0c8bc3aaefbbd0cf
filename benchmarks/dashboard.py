"""What an open dashboard costs, and how it answers with a million tasks.

    unshare --net sh -c 'ip link set lo up && .venv/bin/python benchmarks/dashboard.py'

The page is open in Debian's Chromium, on the same cores as the cluster. The network namespace keeps
the browser from reaching anything else.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from playwright.sync_api import Browser, Page, sync_playwright

from whimbrel import Client

PROGRAM = str(Path(sys.executable).with_name("whimbrel"))
PATHS = ["overview", "stream", "errors", "graph", "tasks", "tasks?state=erred", "tasks?search=absent"]
LONGEST_FREEZE = """() => {
    let last = performance.now();
    window.freeze = 0;
    const frame = (now) => {
        [freeze, last] = [Math.max(freeze, now - last), now];
        requestAnimationFrame(frame);
    };
    requestAnimationFrame(frame);
}"""


def inc(n: int) -> int:
    return n + 1


def invert(n: int) -> float:
    return 1 / (n % 2)


@contextlib.contextmanager
def cluster(log: Path) -> Iterator[tuple[Client, int]]:
    """A client of two workers, and the scheduler's process id. It logs how long each question held it."""
    file = log.with_name("scheduler.json")
    environment = {**os.environ, "WHIMBREL_LOG": "warn,whimbrel_scheduler::watch=debug"}
    commands = [["scheduler", "--port=0", "--dashboard-address=0"], *[["worker", "--nthreads=1"]] * 2]
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(log.open("a"))
        started = []
        for command in commands:
            process = subprocess.Popen(
                [PROGRAM, *command, f"--scheduler-file={file}"], stderr=errors, env=environment
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append(process)
        client = stack.enter_context(Client(scheduler_file=str(file)))
        client.wait_for_workers(2)
        yield client, started[0].pid


def cpu_seconds(pid: int) -> float:
    """Of the scheduler's thread that digests history and serves the page."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    (thread,) = [thread for thread in threads if (thread / "comm").read_text() == "whimbrel-watch\n"]
    return int((thread / "schedstat").read_text().split()[0]) / 1e9


def browser_seconds(browser: Browser | None) -> float:
    """The CPU time of all of its processes."""
    assert browser is not None
    session = browser.new_browser_cdp_session()
    processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
    session.detach()
    return float(sum(process["cpuTime"] for process in processes))


def throughput(client: Client, page: Page, pid: int, tasks: int, rounds: int) -> None:
    rates: dict[bool, list[float]] = {False: [], True: []}
    shares: dict[bool, list[float]] = {False: [], True: []}
    browser_shares: dict[bool, list[float]] = {False: [], True: []}
    client.gather(client.map(inc, range(tasks), pure=False))
    for number in range(2 * rounds):
        # Closed, open, open, closed: neither is always first.
        is_open = number % 4 in (1, 2)
        page.goto(str(client.dashboard_link) if is_open else "about:blank")
        if is_open:
            page.wait_for_selector("canvas")
        while api(client, "tasks?limit=0")["total"]:
            time.sleep(0.05)
        page.wait_for_timeout(300)
        browser_used = browser_seconds(page.context.browser)
        began, used = time.perf_counter(), cpu_seconds(pid)
        results = client.gather(client.map(inc, range(tasks), pure=False))
        took = time.perf_counter() - began
        rates[is_open].append(tasks / took)
        shares[is_open].append((cpu_seconds(pid) - used) / took)
        browser_shares[is_open].append((browser_seconds(page.context.browser) - browser_used) / took)
        assert results == list(range(1, tasks + 1))
    for is_open, name in [(False, "page closed"), (True, "page open")]:
        own = rates[is_open]
        print(
            f"{name:12} {statistics.median(own):9,.0f} tasks/s ({min(own):,.0f} to {max(own):,.0f});"
            f" the history's thread uses {statistics.median(shares[is_open]):.1%} of a core,"
            f" and the browser {statistics.median(browser_shares[is_open]):.1%}"
        )
    ratios = [shown / hidden for shown, hidden in zip(rates[True], rates[False], strict=True)]
    print(f"an open page costs {1 - statistics.median(ratios):.1%} (median of {rounds} pairs)")


def api(client: Client, path: str) -> Any:
    base, _, token = str(client.dashboard_link).partition("?token=")
    request = urllib.request.Request(f"{base}api/v1/{path}", headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def scale(client: Client, page: Page, log: Path, tasks: int) -> None:
    """Half of the tasks are finished, a few have failed, and the rest wait for a resource."""
    held = client.map(inc, range(tasks // 2), pure=False)
    client.gather(held)
    failed = client.map(invert, range(tasks // 100))
    client.gather(failed, errors="skip")
    held += client.map(inc, range(tasks - len(held) - len(failed)), pure=False, resources={"absent": 1})
    while api(client, "tasks?limit=0")["total"] < tasks:
        time.sleep(0.05)
    print(f"\n{tasks:,} tasks{'answer':>24}{'longest hold':>14}")
    for path in [*PATHS, f"task?{urlencode({'key': held[-1].key})}"]:
        before, times = len(log.read_text()), []
        for _ in range(5):
            began = time.perf_counter()
            api(client, path)
            times.append(time.perf_counter() - began)
        hold_us = max(map(int, re.findall(r"held_us=(\d+)", log.read_text()[before:])), default=0)
        hold = f"{hold_us / 1000:.1f} ms" if hold_us else "< 0.2 ms"
        print(f"{path.partition('?key')[0]:28}{statistics.median(times) * 1000:8.1f} ms{hold:>14}")
    page.goto("about:blank")
    began = time.perf_counter()
    page.goto(str(client.dashboard_link))
    page.wait_for_selector("canvas")
    print(f"the page is drawn after {time.perf_counter() - began:.2f} s")
    page.evaluate(LONGEST_FREEZE)
    page.wait_for_timeout(5000)
    print(f"its longest pause between frames, in 5 s, is {page.evaluate('freeze'):.0f} ms")
    began = time.perf_counter()
    page.locator(".cause li a").first.click()
    page.wait_for_selector("[aria-label=Failure]")
    print(f"a click reaches a failure after {time.perf_counter() - began:.2f} s")
    began = time.perf_counter()
    page.get_by_role("searchbox").fill(str(held[-1].key))
    page.keyboard.press("Enter")
    page.wait_for_selector(f"[aria-label=Tasks] a[title='{held[-1].key}']")
    print(f"a search finds the last task after {time.perf_counter() - began:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=400_000, help="in each map")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--known", type=int, default=1_000_000, help="tasks for the second part")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, log = browser.new_page(viewport={"width": 1400, "height": 1000}), Path(folder, "log")
        with cluster(log) as (client, pid):
            if arguments.rounds:
                throughput(client, page, pid, arguments.tasks, arguments.rounds)
            if arguments.known:
                scale(client, page, log, arguments.known)


if __name__ == "__main__":
    main()
