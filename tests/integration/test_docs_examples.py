"""The examples in the README and the docs run."""

import json
import shlex

import pytest

from support.docs import BLOCK, PAGES
from support.processes import python

# One process and one namespace for a page, so that a block may build on those before it.
RUNNER = """
import json, subprocess, sys
namespace = {"__name__": "__main__"}
for kind, source in json.loads(sys.argv[1]):
    if kind == "python":
        exec(compile(source, source.splitlines()[0], "exec"), namespace)
    else:
        subprocess.run([sys.executable, "-m", "rollbook_service", *source], check=True, stdout=subprocess.DEVNULL)
"""


def examples(page):
    found = []
    for skipped, language, source in BLOCK.findall(page.read_text()):
        if language == "python" and not skipped:
            found.append(("python", source))
        elif language == "sh" and not skipped:
            lines = source.replace("\\\n", "").splitlines()
            commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rollbook ")]
            found += [("sh", command) for command in commands if command[0] != "serve"]
    return found


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page):
    done = python(RUNNER, json.dumps(examples(page)))
    assert done.returncode == 0, done.stderr
