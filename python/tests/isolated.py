"""A cluster in network namespaces with no route out, and scripts that run beside its scheduler."""

import contextlib
import os
import subprocess
import sys
import textwrap

from conftest import ROOT, Daemons
from network import hosts

# JAX would otherwise ask a cloud's metadata service for accelerators.
VARIABLES = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PYTHONPATH": str(ROOT / "python")}


def run_python(host, python, *args):
    """What it printed. It must succeed."""
    ended = subprocess.run(
        [*host.prefix, python, *args], env=os.environ | VARIABLES, capture_output=True, text=True, timeout=110
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


class Isolated:
    """``hosts`` have a worker each, and ``head`` has the scheduler."""

    def __init__(self, head, others, daemons, python, slots, flags):
        self.head, self.hosts, self.python = head, others, python
        self.scheduler = daemons.scheduler("--host", head.ip, *flags, prefix=head.prefix)
        for host in others:
            options = {"nthreads": slots, "prefix": host.prefix, "env": VARIABLES}
            daemons.worker(self.scheduler.address, "--host", host.ip, "--python", python, **options)

    def run(self, *sources):
        """Runs the sources as one script, with a ``client``."""
        start = f"import whimbrel; client = whimbrel.Client({self.scheduler.address!r})\n"
        start += f"client.wait_for_workers({len(self.hosts)}, 60)\n"
        return run_python(self.head, self.python, "-c", start + "\n".join(map(textwrap.dedent, sources)))


@contextlib.contextmanager
def isolated(folder, *, workers, slots=1, python=sys.executable, flags=()):
    names = [f"worker{number}" for number in range(workers)]
    with hosts("head", *names) as (head, *others), contextlib.closing(Daemons(folder)) as daemons:
        yield Isolated(head, others, daemons, python, slots, flags)
