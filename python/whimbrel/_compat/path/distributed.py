"""Found in place of the ``distributed`` package, and replaces itself with Whimbrel's stand-in."""

import sys

from whimbrel._compat import alias

alias.install()
sys.modules[__name__] = alias.ROOT
