"""HTML from function calls. Every string is escaped unless `tag` made it."""

from collections.abc import Iterable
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


def table(header: Iterable[Child], rows: Iterable[Iterable[Child]]) -> Markup:
    head = tag("tr", (tag("th", cell) for cell in header))
    return tag("table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))


def _join(child: Child) -> str:
    if isinstance(child, str | int):
        return child if isinstance(child, Markup) else escape(str(child))
    return "".join(map(_join, child or ()))
