"""The README and the pages under docs/, parsed as GitHub shows them."""

from markdown_it import MarkdownIt

from tools.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def manifests(page):
    """The YAML blocks that are whole objects, which a reader would apply as they stand."""
    blocks = [token.content for token in tokens(page) if token.type == "fence" and token.info == "yaml"]
    return [block for block in blocks if block.startswith("apiVersion: lorakeet.dev/")]
