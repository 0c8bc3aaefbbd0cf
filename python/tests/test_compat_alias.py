"""``python -m whimbrel`` and ``install``: code that imports ``distributed`` gets Whimbrel."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from conftest import PATIENCE_S

DESCRIBE = """
import __main__, sys
print(sys.argv, __name__, __main__.__file__, __package__, sys.path[0], sys.flags.optimize, sorted(globals()))
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    ("ending", "code"),
    [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_a_program_sees_and_ends_as_under_python_itself(python, target, ending, code):
    plain = python(*target, "-x", "two words", job=DESCRIBE + ending)
    assert plain[0] == code
    assert python("-m", "whimbrel", *target, "-x", "two words") == plain


@pytest.mark.parametrize("options", [["-O", "-m", "whimbrel"], ["-Om", "whimbrel"], ["-Omwhimbrel"]])
def test_the_interpreters_options_are_kept(python, options):
    assert python(*options, "job.py", job=DESCRIBE) == python("-O", "job.py")


def test_bad_usage_is_explained(python):
    code, _, error = python("-m", "whimbrel")
    assert (code, error.split()[0]) == (2, "usage:")
    assert python("-m", "whimbrel", "absent.py") == python("absent.py")


HELPER = """
from distributed import get_worker
from distributed.utils import thread_state

def where():
    return get_worker().address, thread_state.key
"""

PROGRAM = """
import multiprocessing
from dask.distributed import Client, Lock, progress, wait
import dask, distributed, helper, whimbrel
from distributed.client import Future

def uses_the_module(x):
    with Lock("a"):
        return distributed.get_client().submit(abs, x).key, distributed.Client.__module__

def report():
    print(Client.__module__, flush=True)

if __name__ == "__main__":
    assert Client is whimbrel.Client and Future is whimbrel.Future
    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
        [address] = client.nthreads()
        assert client.submit(helper.where, key="here").result() == (address, "here")
        assert client.submit(uses_the_module, -1).result()[1] == "whimbrel._client"
        assert distributed.comm.get_address_host(client.scheduler.address) == "127.0.0.1"
        assert dask.delayed(helper.where)().compute()[0] == address
    assert dask.delayed(abs)(-1).compute() == 1
    assert dask.config.get("distributed.scheduler.allowed-failures") == 3
    assert distributed.__version__ == dask.__version__
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""


@pytest.mark.both_ways
def test_a_script_for_dask_runs_unchanged(python):
    assert python("-m", "whimbrel", "job.py", job=PROGRAM, helper=HELPER) == (0, "whimbrel._client\n", "")


@pytest.mark.both_ways
def test_install_does_the_same(python):
    job = "import whimbrel; whimbrel.install(); whimbrel.install()\n" + PROGRAM
    assert python("job.py", job=job, helper=HELPER) == (0, "whimbrel._client\n", "")


@pytest.mark.both_ways
def test_install_reaches_workers_that_started_without_it(daemons, run_script):
    scheduler = daemons.scheduler()
    daemons.worker(scheduler.address)
    run_script(
        """
        import contextlib, sys
        import dask, whimbrel

        def module_of_client():
            with contextlib.suppress(ImportError):
                from dask.distributed import Client
                return Client.__module__

        client = whimbrel.Client(sys.argv[1])
        before = client.submit(lambda: module_of_client()).result()
        assert before == module_of_client() != "whimbrel._client"
        assert dask.delayed(abs)(-1).compute() == 1
        whimbrel.install()
        assert module_of_client() == "whimbrel._client"
        assert client.submit(module_of_client, pure=False).result() == "whimbrel._client"
        client.restart()
        assert dask.delayed(module_of_client)().compute() == "whimbrel._client"
        """,
        scheduler.address,
    )


@pytest.mark.both_ways
def test_what_the_stand_in_lacks_is_named(python):
    job = """
        import importlib, pytest
        import distributed
        from distributed.worker_client import worker_client
        from whimbrel._compat import alias, internals

        assert distributed.worker_client is worker_client
        for name in alias.SUBMODULES:
            assert importlib.import_module(f"distributed.{name}").Client is distributed.Client
        for name in internals.NAMES:
            assert getattr(distributed.utils, name) is not None
        assert distributed.comm.get_address_host_port("tcp://[::1]:80") == ("::1", 80)
        assert not hasattr(distributed.utils.thread_state, "execution_state")
        with pytest.raises(ModuleNotFoundError, match="distributed.shuffle"):
            import distributed.shuffle
        with pytest.raises(AttributeError, match="stands in for 'distributed.core', and has no 'Server'"):
            distributed.core.Server
    """
    assert python("-m", "whimbrel", "job.py", job=job) == (0, "", "")


def test_install_warns_of_names_that_came_too_early(python, tmp_path):
    os.mkdir(tmp_path / "distributed")
    (tmp_path / "distributed" / "__init__.py").write_text("class Client: __module__ = 'distributed.client'")
    code, _, error = python(
        "job.py", job="from distributed import Client\nimport whimbrel; whimbrel.install()"
    )
    assert code == 0
    assert "are still Dask's: Client" in error
