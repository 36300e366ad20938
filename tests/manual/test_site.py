"""The site that `make site` builds, read from its HTML."""

import json
import runpy
import shutil
from html.parser import HTMLParser
from itertools import zip_longest
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from manual.pages import PAGES, ROOT
from markdown_it import MarkdownIt

pytestmark = pytest.mark.slow

BUILDER = runpy.run_path(ROOT / "docs" / "build_site.py")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.anchors, self.links, self.loaded, self.text = set(), [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self.anchors.add(given.get("id"))
        if address := given.get("href") or given.get("src"):
            (self.links if tag == "a" else self.loaded).append(urlsplit(address))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("site")
    assert BUILDER["build"](ROOT, out) == 0
    return out


def faults(site):
    """Links to no file or no anchor, and whatever a page would load from another host."""
    pages = {path: Page(path.read_text("utf-8")) for path in site.rglob("*.html")}
    for path, page in pages.items():
        yield from (link.geturl() for link in page.loaded if link.netloc)
        for link in page.links + page.loaded:
            start = site if link.path.startswith("/") else path.parent
            target = (start / unquote(link.path).lstrip("/")).resolve() if link.path else path
            target = target / "index.html" if target.is_dir() else target
            if not link.scheme and not (
                target.exists()
                and (not link.fragment or unquote(link.fragment) in pages[target].anchors)
            ):
                yield link.geturl()


def test_every_link_and_anchor_leads_somewhere_and_nothing_comes_from_another_host(site):
    assert list(faults(site)) == []


def test_such_faults_would_be_noticed():
    Path("a.html").write_text(
        '<h1 id="top"></h1><a href="#top"></a><a href="https://example.org"></a>'
        '<a href="a.html#end"></a><img src="b.png"><link href="https://example.org/font">'
    )
    assert sorted(faults(Path.cwd())) == ["a.html#end", "b.png", "https://example.org/font"]


def test_the_site_shows_the_words_that_the_repository_does(site):
    """The two dialects of Markdown differ in escapes, and in what a list may hold."""
    for path in PAGES:
        html = (site / BUILDER["page_of"](path.name)).with_suffix(".html").read_text("utf-8")
        article = html[html.index("<article") : html.index("</article>")].replace(">#</a>", "></a>")
        expected = MarkdownIt().enable("table").render(path.read_text("utf-8"))
        pairs = zip_longest(Page(article).text.split(), Page(expected).text.split())
        assert [(shown, meant) for shown, meant in pairs if shown != meant][:5] == [], path.name


@pytest.mark.parametrize(
    ("phrase", "place"),
    [
        ("warmup-stable-decay", "schedules.html"),
        ("proposal recall", "grounding.html#2-prepare"),
        ("load_digits", "examples/digits.html"),
    ],
)
def test_the_search_index_has_a_phrase_under_its_heading(site, phrase, place):
    items = json.loads((site / "search.json").read_text("utf-8"))["items"]
    assert place in [item["location"] for item in items if phrase in item["text"]]


def test_a_broken_link_or_anchor_fails_the_build(capfd):
    Path("docs/images").mkdir(parents=True)
    shutil.copy(ROOT / "docs" / "site.css", "docs")
    for name in BUILDER["RENAMED"]:
        Path(name).write_text("Words.")
    Path("docs/index.md").write_text("# Front\n\n[a](../examples/gone.py) [b](index.md#gone)\n")
    assert BUILDER["build"](Path.cwd(), Path("site")) != 0
    errors = capfd.readouterr().err
    assert "page does not exist" in errors and "anchor does not exist" in errors
    assert not Path("site").exists()
