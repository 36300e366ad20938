"""Prints docs/api.md from the docstrings. `make docs` writes it, and a test keeps it current.

It reads the source and not the live objects, whose signatures print differently from one version
of Python, NumPy or PyTorch to the next.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

INTRODUCTION = """\
# API reference

<!-- Written by `make docs`. Edit generate_api.py or the docstrings. -->

Everything public in [`samestep`](#samestep) and [`samestep.data`](#samestepdata). Every other
module is internal. [Your own task](your-own-task.md) and [Data](data.md#the-helpers) show these in
use.

`*words` are settings written as on the command line, such as `"optimizer.lr=0.1"`. `**settings`
are the same as keywords, with a dict for a group: `optimizer={"lr": 0.1}`."""

SOURCE = Path(__file__).parents[1] / "src"
WIDTH = 100
# A line such as "words, settings: what they are", which describes arguments or keys.
DEFINITION = re.compile(r"^([a-z_]+(?:, [a-z_]+)*): ", re.MULTILINE)


def page() -> str:
    parts, aliases = [INTRODUCTION], {}
    for package in ("samestep", "samestep.data"):
        parts += [f"## {package}"]
        public = public_names(package)
        # Functions first, as they are what most readers look for.
        for name in sorted(public, key=lambda name: (name[0].isupper(), name)):
            module, node = definition(package, name)
            if isinstance(node, ast.ClassDef):
                # Without "class", Replay and replay would have the same anchor.
                parts += [f"### class {package}.{name}", *describe_class(node)]
            else:
                parts += [f"### {package}.{name}", *describe(node)]
            aliases |= aliases_in(module, node)
    shown = "\n".join(parts)
    used = [f"{name} = {aliases[name]}" for name in sorted(aliases) if is_used(name, shown)]
    parts += [
        "## Names in the signatures",
        "These are shorthand, and not part of the API.",
        code("\n".join(used)),
    ]
    return "\n\n".join(parts) + "\n"


@cache
def source(module: str) -> ast.Module:
    path = SOURCE.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text("utf-8"))


def public_names(package: str) -> list[str]:
    if homes := definition(package, "_HOMES")[1]:
        return [name for names in ast.literal_eval(homes.value).values() for name in names]
    return ast.literal_eval(definition(package, "__all__")[1].value)


def definition(module: str, name: str) -> tuple[str, ast.stmt | None]:
    """The module and statement that define `name`, following imports inside samestep."""
    for node in source(module).body:
        if name_of(node) == name:
            return module, node
    for node in ast.walk(source(module)):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("samestep")
        if is_ours and any(alias.name == name for alias in node.names):
            return definition(node.module, name)
    return module, None


def name_of(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return node.name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target).removeprefix("self.")
    return None


def aliases_in(module: str, node: ast.stmt) -> dict[str, str]:
    """The values of the type aliases and constants that `node` names."""
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    found = {name: definition(module, name)[1] for name in names if name[0].isupper()}
    return {name: text(each.value) for name, each in found.items() if isinstance(each, ast.Assign)}


def is_used(name: str, markdown: str) -> bool:
    signatures = re.findall(r"^```pyi\n.*?^```|^\| `.*?` ", markdown, re.MULTILINE | re.DOTALL)
    return any(re.search(rf"(?<![\w.]){name}\b", each) for each in signatures)


def describe(function: ast.FunctionDef) -> list[str]:
    return [code(signature(function)), prose(ast.get_docstring(function))]


def describe_class(kind: ast.ClassDef) -> Iterator[str]:
    bases = f"({', '.join(map(text, kind.bases))})" if kind.bases else ""
    yield code(f"class {kind.name}{bases}")
    yield prose(ast.get_docstring(kind))
    if kind.name == "Config":
        yield "[Settings](settings.md) lists its members."
        return
    methods = [node for node in kind.body if isinstance(node, ast.FunctionDef)]
    methods = [method for method in methods if is_shown(method.name, ast.get_docstring(method))]
    properties = [m for m in methods if any("property" in text(d) for d in m.decorator_list)]
    rows = [*attributes(kind)]
    rows += [(f"{each.name}: {text(each.returns)}", ast.get_docstring(each)) for each in properties]
    if rows:
        cells = (f"| `{cell(declared)}` | {cell(doc)} |" for declared, doc in rows)
        yield "\n".join(["| Attribute | |", "| --- | --- |", *cells])
    for method in methods:
        if method not in properties:
            yield f"#### `{kind.name}.{method.name}`"
            yield from describe(method)


def is_shown(name: str, docstring: str | None) -> bool:
    return bool(docstring) and (not name.startswith("_") or name.endswith("__"))


def attributes(kind: ast.ClassDef) -> Iterator[tuple[str, str]]:
    """Those with a docstring, in the class's body or in `__init__`."""
    for body in [kind.body, *(node.body for node in kind.body if name_of(node) == "__init__")]:
        for pair in pairwise(body):
            match pair:
                case (ast.Assign() | ast.AnnAssign() as node, ast.Expr(ast.Constant(str(doc)))):
                    if is_shown(name := name_of(node), doc):
                        yield declaration(node) if body is kind.body else name, doc


def declaration(node: ast.AnnAssign) -> str:
    has_plain_default = isinstance(node.value, ast.Constant | ast.Dict)
    default = f" = {text(node.value)}" if has_plain_default else ""
    return f"{name_of(node)}: {text(node.annotation)}{default}"


def signature(function: ast.FunctionDef) -> str:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = list(map(parameter, positional, defaults))
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        parts += ["*" + (parameter(given.vararg) if given.vararg else "")]
    parts += map(parameter, given.kwonlyargs, given.kw_defaults)
    parts += [f"**{parameter(given.kwarg)}"] if given.kwarg else []
    head, tail = f"def {function.name}(", f") -> {text(function.returns)}"
    if len(line := head + ", ".join(parts) + tail) > WIDTH:
        line = "\n".join([head, *(f"    {part}," for part in parts), tail])
    return "\n".join([*(f"@{text(each)}" for each in function.decorator_list), line])


def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    annotation = f": {text(argument.annotation)}" if argument.annotation else ""
    return argument.arg + annotation + (f" = {text(default)}" if default else "")


def text(node: ast.expr) -> str:
    """Spelt as ruff would, since it also checks the code in Markdown."""
    return ast.unparse(node).replace("'", '"').replace(" ** ", "**")


def code(lines: str) -> str:
    return f"```pyi\n{lines}\n```"


def prose(docstring: str | None) -> str:
    def listed(found: re.Match[str]) -> str:
        return "- " + ", ".join(f"`{name}`" for name in found[1].split(", ")) + ": "

    return DEFINITION.sub(listed, docstring or "")


def cell(content: str) -> str:
    return " ".join(content.split()).replace("|", "\\|")


if __name__ == "__main__":
    print(page(), end="")
