"""Stops `import rollbook` on a system that it cannot run on, before some module fails with less to say."""

import sys
from importlib.util import find_spec

if sys.platform == "win32" or find_spec("fcntl") is None:
    raise ImportError("Rollbook runs on Linux and macOS, and not on Windows itself; run it in WSL 2 or in a container")
