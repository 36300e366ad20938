"""Reads the manual: README.md, CONTRIBUTING.md and every page in docs/."""

import textwrap
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    language: str
    text: str
    place: str


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    return [
        Block(token.info.strip(), textwrap.dedent(token.content), f"{page.name}:{token.map[0] + 1}")
        for token in tokens(page)
        if token.type == "fence"
    ]


def lines(block):
    """The commands of a shell block."""
    joined = map(str.strip, block.text.replace("\\\n", " ").splitlines())
    return [line for line in joined if line and not line.startswith("#")]
