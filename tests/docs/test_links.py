"""Every relative link in the Markdown files leads to a file, and to a heading in it."""

import re
from collections import Counter

import pytest

from doc_pages import prose
from support import ROOT, run


def markdown_files():
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "*.md", cwd=ROOT)
    return [ROOT / name for name in names.stdout.splitlines() if (ROOT / name).is_file()]


def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    names, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        names.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)\)", without_code)
    return [link for link in links if "://" not in link]


def target(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def broken_links(page):
    broken = []
    for link in relative_links(page):
        path, anchor = target(page, link), link.partition("#")[2]
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", markdown_files(), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# With `--prefix`\n[a](#with---prefix) [b](page.md#comment) [`c`](gone.md)\n"
        "```sh\n# comment\n```\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target(index, link) for link in relative_links(index)}
    assert set(ROOT.glob("docs/*/*.md")) - listed == set()
