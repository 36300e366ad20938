"""docs/api.md against the live objects, and against the list of promised names."""

import ast
import inspect
import re
import runpy
from functools import reduce

from manual.pages import ROOT

import samestep

PAGE = ROOT / "docs" / "api.md"
PROMISED = ROOT / "tests" / "compatibility" / "public.txt"
ENTRY = re.compile(r"(####?) (?:class )?`?([\w.]+)`?\n\n```pyi\n(.*?)```(.*)", re.DOTALL)


def entries():
    """Each dotted name on the page, with its signature and its description."""
    found, owner = {}, None
    for section in re.split(r"^(?=#+ )", PAGE.read_text("utf-8"), flags=re.MULTILINE):
        if parts := ENTRY.match(section):
            level, name, signature, rest = parts.groups()
            owner = name if level == "###" else owner
            name = name if level == "###" else f"{owner}.{name.partition('.')[2]}"
            found[name] = signature, rest.partition("| Attribute")[0].strip()
            for member, text in re.findall(r"^\| `(\w+).*?` \| (.*) \|$", rest, re.MULTILINE):
                found[f"{owner}.{member}"] = "", text
    return found


def test_the_page_is_current():
    page = runpy.run_path(ROOT / "docs" / "generate_api.py")["page"]()
    assert PAGE.read_text("utf-8") == page, "run `make docs`"


def test_every_promised_name_is_described_and_no_other():
    promised = re.findall(r"^samestep\.[\w.]+$", PROMISED.read_text(), re.MULTILINE)
    described = [name for name, (_, text) in entries().items() if text and name[-1] != "_"]
    assert sorted(described) == sorted(promised)


def test_each_signature_has_the_parameters_and_defaults_of_its_function():
    def shape(function):
        found = inspect.signature(inspect.unwrap(getattr(function, "__func__", function)))
        return [(each.name, each.kind, each.default) for each in found.parameters.values()]

    constants = re.findall(r"^[A-Z_]+ = [\d *]+$", PAGE.read_text("utf-8"), re.MULTILINE)
    functions = {name: text for name, (text, _) in entries().items() if "def " in text}
    assert {"samestep.train", "samestep.Task.resolve"} <= functions.keys()
    for name, text in functions.items():
        stub = ast.parse(f"{text.strip()}: ...").body[0]
        stub.decorator_list, scope = [], {}
        exec(
            "\n".join(["from __future__ import annotations", *constants, ast.unparse(stub)]), scope
        )
        live = reduce(getattr, name.split(".")[1:], samestep)
        assert shape(scope[stub.name]) == shape(live), name
