"""Makes code that was written for ``distributed`` work: its imports, its settings and its libraries.

Every client and executor imports ``hooks``, and every client ``settings``. They import no library.
"""

import os

# With this folder on `sys.path`, `distributed` is Whimbrel. The path is what a process hands on to
# its children and, with each function, to executors.
ALIAS_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")
