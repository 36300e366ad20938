"""HTML from function calls. Every string is escaped unless `tag` made it."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """Text that is HTML already."""


Child = str | int | None | Iterable["Child"]

_VOID = {"img", "meta"}


def tag(name: str, /, *children: Child, **attributes: object) -> Markup:
    """`tag("p", "a < b", class_="x")`. In attributes' names, `_` stands for `-`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>" + ("" if name in _VOID else f"{_join(children)}</{name}>"))


def table(header: Sequence[str], rows: Iterable[Iterable[Child]], style: str = "records") -> Markup:
    """Each cell knows its column's name, with which a narrow page lists the `records`."""

    def line(cells: Iterable[Child]) -> Markup:
        named = zip(header, cells, strict=True)
        return tag("tr", (tag("td", cell, data_name=name) for name, cell in named))

    head = tag("tr", (tag("th", name) for name in header))
    return tag("div", tag("table", head, map(line, rows)), class_=style)


def _join(child: Child) -> str:
    if isinstance(child, str | int):
        return child if isinstance(child, Markup) else escape(str(child))
    return "".join(map(_join, child or ()))
