"""The examples in the package's docstrings."""

import doctest
import importlib
from pathlib import Path

import pytest

import whimbrel


@pytest.fixture
def client():
    """Its worker has room for the largest task that an example books."""
    options = {"threads_per_worker": 2, "memory_limit": "2GB", "dashboard_address": None}
    with whimbrel.Client(n_workers=1, **options) as started:
        yield started


def test_every_example_gives_what_it_shows(client):
    package = Path(whimbrel.__file__).parent
    names = {name: getattr(whimbrel, name) for name in whimbrel.__all__ if name != "print"}
    runner, prompts = doctest.DocTestRunner(), 0
    for path in sorted(package.rglob("*.py")):
        if count := path.read_text().count(">>> "):
            prompts += count
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            module = importlib.import_module(name.removesuffix(".__init__"))
            for test in doctest.DocTestFinder().find(
                module, globs={**vars(module), **names, "client": client}
            ):
                runner.run(test)
    assert (runner.failures, runner.tries) == (0, prompts)
