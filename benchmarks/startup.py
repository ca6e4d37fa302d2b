"""The time of `import rollbook` in a fresh interpreter, beside that of NumPy, which a trainer has loaded anyway."""

import os
import statistics
import subprocess
import sys

from harness import alternate, ratio, result, scratch, spread

SCRIPT = """
import sys, time
for name in sys.argv[1:]:
    began = time.perf_counter()
    __import__(name)
print(time.perf_counter() - began)
"""


def measure(quick):
    with scratch() as cache:
        # The warm-up compiles, as an installation does, even if this environment forbids it.
        environment = os.environ | ({} if quick else {"PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""})

        def last_import(*names):
            command = [sys.executable, "-c", SCRIPT, *names]
            return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

        alone = alternate(lambda: last_import("rollbook"), lambda: last_import("numpy"), quick)
        after = [1e3 * last_import("numpy", "rollbook") for _ in alone]
    yield ratio("import rollbook, NumPy included, over import numpy", alone)
    yield result("import rollbook after NumPy", statistics.median(after), "ms", note=f"{spread(after)} processes")
