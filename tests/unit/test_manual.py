"""What the manual points to exists."""

import re
import subprocess

import pytest

from tests.support.paths import PROJECT

FILES = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=PROJECT, text=True).splitlines()
PAGES = [PROJECT / name for name in FILES if name.endswith(".md")]


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    for link in re.findall(r"\]\(([^):]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    broken = [
        (to, anchor) for to, anchor in links_of(page) if not to.exists() or (anchor and anchor not in anchors_of(to))
    ]
    assert broken == []


def test_every_page_is_listed():
    listed = {to for index in ("docs/README.md", "docs/results/README.md") for to, _ in links_of(PROJECT / index)}
    assert {page for page in PAGES if page.parent.parent == PROJECT / "docs"} <= listed


def test_the_pages_that_code_and_errors_name_exist():
    found = subprocess.check_output(["git", "grep", "-Ioh", r"docs/[A-Za-z/-]*\.md"], cwd=PROJECT, text=True)
    assert [name for name in set(found.split()) if not (PROJECT / name).exists()] == []


@pytest.mark.parametrize("page", sorted((PROJECT / "docs" / "developers").glob("*.md")), ids=lambda page: page.name)
def test_the_files_that_a_page_for_developers_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.py)`", prose_of(page))
    assert [path for path in named if not any(f"/{file}".endswith(f"/{path}") for file in FILES)] == []
