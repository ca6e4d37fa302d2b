"""The links and the flags in the README and the docs exist."""

import re

import pytest

from support.docs import BLOCK, PAGES, ROOT
from support.processes import rollbook_command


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


def test_the_readme_or_the_list_of_trainers_has_every_page():
    docs = ROOT / "docs"
    listed = re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text())
    listed += re.findall(r"\((trainers/[\w-]+\.md)", (docs / "trainers.md").read_text())
    assert {docs / name for name in listed} == set(PAGES[2:])
