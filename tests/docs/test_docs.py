"""The Markdown pages: their generated figures are current, their examples run, and their links resolve."""

import collections
import re
import runpy

import pytest

from backburn.bench import registry
from tests.utils.environment import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A ```python block, and the ```text block with its expected output if one follows.
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
CODE_BLOCK_PATTERN = re.compile(r"```.*?```", re.DOTALL)
HEADING_PATTERN = re.compile(r"^#+ (.+)", re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?://)([^)]+)\)")


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`. Repeated ones get the suffix -1, -2, ..."""
    slug_counts = collections.Counter(
        re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        for heading in HEADING_PATTERN.findall(read_prose(page))
    )
    return {f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)}


def find_broken_links(page):
    broken_links = []
    for link in RELATIVE_LINK_PATTERN.findall(read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in get_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_figures_match_committed_results():
    figures = runpy.run_path(ROOT / "benchmarks/figures.py")
    run = figures["load_committed_run"]()
    committed_cases = [(result.suite, result.name) for result in run.results]
    unmeasured_cases = figures["find_unmeasured_cases"](run)  # the results page names these
    assert committed_cases == [(case.suite, case.name) for case in registry.CASES if case not in unmeasured_cases]
    for path, expected_text in figures["render_pages"](run).items():
        assert figures["GENERATED_TEXT_PATTERN"].search(expected_text), f"{path.name} has no `figures` markers"
        assert path.read_text("utf-8") == expected_text, "run `make figures`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_documented_output(page, capsys):
    namespace = {}  # the examples of one page build on each other
    for source, expected_output in EXAMPLE_PATTERN.findall(page.read_text("utf-8")):
        exec(source, namespace)
        actual_output = capsys.readouterr().out
        if expected_output:
            assert actual_output == expected_output


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    assert find_broken_links(page) == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("## The `lse`, again\n\n## The `lse`, again\n\n```sh\n# comment\n```\n")
    valid_links = ["#title", "other.md", "other.md#the-lse-again", "other.md#the-lse-again-1", "https://example.com"]
    broken_links = ["#the-lse-again", "missing.md", "other.md#title", "other.md#the-lse-again-2", "other.md#comment"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n" + "\n".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links
