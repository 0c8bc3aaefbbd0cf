"""The ``whimbrel`` command of the wheel, whose workers run tasks in this interpreter's environment."""

import signal
import sys

from whimbrel import _core
from whimbrel._compat.settings import command_line


def main(tethered: bool = False) -> None:
    """A tethered daemon ends when its standard input closes."""
    # The daemons handle Ctrl-C themselves. Python's handler would raise once they had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        arguments = command_line(sys.argv[1:])
    except NotImplementedError as error:
        sys.exit(f"error: {error}")
    sys.exit(_core.run_command(["whimbrel", *["tethered"] * tethered, *arguments], sys.executable))
