"""The ``whimbrel`` command of the wheel, whose workers run tasks in this interpreter's environment."""

import signal
import sys

from whimbrel import _core


def main() -> None:
    # The daemons handle Ctrl-C themselves. Python's handler would raise once they had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.run_command(["whimbrel", *sys.argv[1:]], sys.executable))
