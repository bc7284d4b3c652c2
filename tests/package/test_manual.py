"""Whatever points into the manual, or from it into the repository, arrives."""

import itertools
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.manual import PAGES, tokens
from tools.programs import ROOT, output


def links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    return [url for child in inline if (url := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """GitHub's: headings in lower case, with no punctuation, hyphens for spaces, and repeats numbered."""
    titles = Counter(
        re.sub(r"[^\w -]", "", "".join(child.content for child in text.children)).lower().replace(" ", "-")
        for opening, text in itertools.pairwise(tokens(page))
        if opening.type == "heading_open"
    )
    return {f"{title}-{n}" if n else title for title, count in titles.items() for n in range(count)}


def arrives(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    if not target.exists() or not target.is_relative_to(ROOT):
        return False
    return not url.fragment or (target.suffix == ".md" and url.fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not arrives(link, page)] == []


@pytest.mark.parametrize("link", ["gone.md", "#gone", "docs/install.md#gone", "../"])
def test_a_broken_link_is_noticed(link):
    assert not arrives(link, ROOT / "README.md")


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    assert set(pages) - {ROOT / link for link in links(readme)} == set()


def test_the_pages_that_messages_and_comments_name_exist():
    search = ["git", "grep", "--only-matching", "-hE", r"/?docs/[a-z-]+\.md(#[a-z0-9-]+)?", "--", ":!tests"]
    # One that follows a slash is part of another project's URL.
    named = {link for link in output(search, cwd=ROOT).split() if not link.startswith("/")}
    assert [link for link in named if not arrives(link, ROOT / "README.md")] == []
