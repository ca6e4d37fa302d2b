"""The examples in the README and the docs run, and their links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.processes import python, rollbook_command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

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


def test_the_docs_name_only_flags_that_serve_has():
    commands = [line for page in PAGES for line in re.findall(r"^rollbook serve.*", page.read_text(), re.MULTILINE)]
    named = {flag for command in commands for flag in re.findall(r"--[\w-]+", command)}
    assert named
    assert named <= set(re.findall(r"--[\w-]+", rollbook_command("serve", "--help").stdout))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
