"""Runs the Python snippets of the README and of docs/ as they stand: each page's in order, in one script."""

import re
import textwrap
from typing import NamedTuple

import pytest
from conftest import ROOT
from transports import Authority, needs

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# The snippets that hold one of these are not run.
NOT_RUN = {
    "SSHCluster([": "needs other hosts",
    "SLURMCluster(": "needs Slurm",
    ".to_torch()": "needs PyTorch Geometric",
    "Loader(served, seeds, fanouts, batch_size=32": "is a signature",
}

RUNNER = """
    import ast, asyncio, inspect, sys

    for source in sys.argv[1:]:
        code = compile(source, "<snippet>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(outcome := eval(code)):
            asyncio.run(outcome)
"""

CLIENT = """
    import numpy, whimbrel
    client = whimbrel.Client(n_workers=2, threads_per_worker=2, dashboard_address=None)
"""


class Setting(NamedTuple):
    """What a page takes for granted, and what is true after it."""

    before: str = ""
    after: str = ""


SETTINGS = {
    "collectives.md": Setting(
        CLIENT
        + """
    parts = [1.0, 2.0, 3.0, 6.0]
    initial_weights = lambda: numpy.zeros(2)
    gradient = lambda weights, rows: weights - rows
    """
    ),
    "commands.md": Setting(
        CLIENT
        + """
    import os, pathlib
    os.symlink("/bin/true", "fit")
    os.mkdir("data")
    pathlib.Path("data/a").write_text("one\\n")
    paths = ["a"]
    """,
        """
    assert client.submit(count, "a").result() == b"1 a\\n"
    assert client.jobs["fits"].wait()["finished"] == 1000
    """,
    ),
    "frameworks.md": Setting(
        CLIENT
        + """
    import types, xgboost
    parameters = {"nthread": 1}
    parts = [types.SimpleNamespace(x=numpy.eye(2), y=[n, 1]) for n in range(3)]
    """,
        "assert len({bytes(model.save_raw()) for model in models}) == 1",
    ),
    "graph.md": Setting(
        """
    import numpy
    src, dst, x, seeds = numpy.arange(9), numpy.roll(numpy.arange(9), 1), numpy.ones((9, 2)), [0, 1]
    model = lambda blocks, x: len(blocks)
    """,
        "assert scores == 2",
    ),
    "inside-tasks.md": Setting(
        CLIENT
        + """
    from io import StringIO as connect
    with open("model.py", "w") as file:
        file.write("NAME = 'ours'")
    """,
        """
    assert (client.submit(fib, 5).result(), counter.n) == (5, 2)
    assert client.submit(lambda: whimbrel.get_worker().database.closed).result() is False
    assert client.submit(lambda: __import__("model").NAME).result() == "ours"
    """,
    ),
    "jobs.md": Setting(
        CLIENT
        + """
    rates, fit, fixed_fit = [0, 1], lambda row: 1 / row["rate"], lambda row: row["rate"]
    """,
        'assert job.info()["finished"] == 60',
    ),
    "output.md": Setting(CLIENT + "    fit = print", 'future.result(); assert future.logs() == "7\\n"'),
    "local-cluster.md": Setting("from whimbrel import Scheduler, Worker"),
    "python.md": Setting("fit, rows = abs, [-1]"),
    "transports.md": Setting(
        """
    import numpy
    from whimbrel import Client, Security
    """,
        'assert client.status == "running" and list(reply["data"]) == list(range(10))',
    ),
}


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def runnable(page):
    return [source for source in snippets(page, "python") if not any(text in source for text in NOT_RUN)]


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)))
def test_the_python_snippets_run(page, run_script, daemons, tmp_path):
    sources = runnable(page)
    if page == "transports.md":
        needs("ucx")
        authority = Authority(tmp_path, "ca")
        authority.sign("client")
        cert, key = authority.sign("scheduler")
        scheduler = daemons.scheduler("--tls-ca-file", authority.file, "--tls-cert", cert, "--tls-key", key)
        sources = [source.replace("tls://10.0.0.1:8786", scheduler.address) for source in sources]
    assert not any("10.0.0.1" in source for source in sources), "that host is not ours to dial"
    before, after = map(textwrap.dedent, SETTINGS.get(page, Setting()))
    run_script(RUNNER, before, *sources, after)


def test_each_exception_and_setting_is_still_needed():
    every = [source for page in PAGES for source in snippets(page, "python")]
    assert all(any(text in source for source in every) for text in NOT_RUN)
    assert all(map(runnable, SETTINGS))


def test_the_rust_snippets_are_those_that_cargo_tests():
    tested = {line.strip() for line in (ROOT / "cli/tests/manual.rs").read_text().splitlines()}
    shown = {
        line.strip() for page in PAGES for source in snippets(page, "rust") for line in source.splitlines()
    }
    assert shown and shown <= tested, shown - tested


def test_every_link_leads_to_a_file_and_a_heading():
    def headings(text):
        titles = re.findall(r"^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for name, text in PAGES.items():
        page = ROOT / name if name == "README.md" else ROOT / "docs" / name
        prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.M | re.S)
        for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (heading and heading not in headings(target.read_text())):
                broken.append(f"{name}: {file}#{heading}")
    assert not broken
