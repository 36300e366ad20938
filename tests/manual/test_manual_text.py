import re
from urllib.parse import unquote, urlsplit

import pytest
from manual.pages import PAGES, ROOT, tokens

import samestep


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [link for child in inline if (link := child.attrs.get("href") or child.attrs.get("src"))]


def anchors(page):
    """As GitHub makes them from headings."""
    parts = tokens(page)
    titles = [parts[i + 1].content for i, part in enumerate(parts) if part.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def local_targets(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            path = (page.parent / unquote(link.path)).resolve() if link.path else page
            yield path, unquote(link.fragment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_images_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in local_targets(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page_and_every_image_is_shown():
    linked = {page: {path for path, _ in local_targets(page)} for page in PAGES}
    assert set(PAGES[1:]) <= linked[PAGES[0]]
    assert set((ROOT / "docs" / "images").iterdir()) <= set().union(*linked.values())


def test_every_public_name_and_every_member_of_a_task_is_described():
    text = (ROOT / "docs" / "your-own-task.md").read_text("utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    words |= set(re.findall(r"samestep\.(\w+)", text))
    members = [*vars(samestep.Task), *samestep.Task.__annotations__]
    assert {name for name in [*members, *samestep.__all__] if name[0] != "_"} <= words
