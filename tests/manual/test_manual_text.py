import inspect
import re
from pathlib import Path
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


def test_the_readme_leads_to_every_page_by_the_front_page_and_every_image_is_shown():
    linked = {page: {path for path, _ in local_targets(page)} for page in PAGES}
    front = ROOT / "docs" / "index.md"
    assert front in linked[ROOT / "README.md"]
    assert set(PAGES) - {front} <= linked[front]
    assert set((ROOT / "docs" / "images").iterdir()) <= set().union(*linked.values())


def code_spans(page):
    """The code in running text and tables, and whether a table's row is about it."""
    parts = tokens(page)
    for index, part in enumerate(parts):
        for child in part.children or ():
            if child.type == "code_inline":
                first_cell = parts[index - 2].type == "tr_open"
                yield child.content, first_cell and bool(parts[index + 3].content)


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def undescribed(page, names, members):
    """A mention is not enough, since `step`, `config` and `run` name many things.

    A function is shown as a call, a member of a task has a row or is shown on `self`, and a method
    is shown with all of its parameters.
    """

    def calls(name, candidates):
        found = (re.fullmatch(rf"(?:samestep\.)?{name}\((.*)\)", text) for text in candidates)
        return [[word.partition("=")[0] for word in each[1].split(", ")] for each in found if each]

    def shown(pattern, candidates):
        return any(re.fullmatch(pattern, text) for text in candidates)

    spans = list(code_spans(page))
    anywhere, rows = [text for text, _ in spans], [text for text, leads in spans if leads]
    missing = []
    for name, value in names.items():
        if inspect.isfunction(value):
            described = any(
                call[0].lstrip("*") == parameters(value)[0] for call in calls(name, anywhere)
            )
        else:
            described = shown(rf"(samestep\.)?{name}(\(.*\))?", anywhere)
        missing += [] if described else [name]
    for name, value in members.items():
        if callable(value):
            described = (parameters(value) or [""]) in calls(name, rows)
        else:
            described = shown(rf"{name}( = .*)?", rows) or f"self.{name}" in anywhere
        missing += [] if described else [name]
    return missing


def test_every_public_name_and_every_member_of_a_task_is_described():
    task = samestep.Task
    names = {name: getattr(samestep, name) for name in samestep.__all__}
    public = [name for name in [*vars(task), *task.__annotations__] if name[0] != "_"]
    members = {name: getattr(task, name, None) for name in public if name not in names}
    assert undescribed(ROOT / "docs" / "your-own-task.md", names, members) == []


def test_a_name_that_is_only_mentioned_is_not_described():
    (page := Path("page.md")).write_text(
        "`replay(run, step)` reads `run`, gives a `list[Replay]` and calls `score(rows)`.\n\n"
        "| Member | For |\n| --- | --- |\n| `collate(samples)` | batches |\n| `presets` | |\n"
    )
    names = {"replay": lambda run, step: None, "run": lambda target: None, "Replay": object}
    members = {"collate": lambda samples, seed: None, "score": lambda rows: None}
    members |= {"step": None, "presets": {}}
    assert undescribed(page, names, members) == ["run", "Replay", *members]
