"""What programs may rely on. A line of public.txt is a promise: add lines, and never remove one."""

import inspect
import json
import re
import runpy
from pathlib import Path

import pydantic_core
import typer

import samestep
from samestep.api.targets import recipes
from samestep.cli.commands import app, application

HERE = Path(__file__).parent
BUILT_BY_USERS = (
    *(samestep.Task, samestep.Rng, samestep.InferenceNetwork),
    *(samestep.data.Shards, samestep.data.Strings, samestep.data.TableRows),
)


def parameters(name, function):
    """A line for each, with its place if it can be given by place."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            where = "" if parameter.kind >= parameter.KEYWORD_ONLY else f"{place}: "
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
            yield f"{name}({where}{stars.get(parameter.kind, '')}{parameter.name}{default})"


def members(name, kind):
    yield from parameters(name, kind) if kind in BUILT_BY_USERS else [name]
    attributes = re.findall(r"\bself\.(\w+)(?=[,:]| =)", inspect.getsource(kind))
    for member in {*vars(kind), *inspect.get_annotations(kind), *attributes}:
        if not member.startswith(("_", "model_")):
            value = getattr(kind, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield from parameters(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def names():
    for module in (samestep, samestep.data):
        for name in module.__all__:
            value = getattr(module, name)
            describe = members if inspect.isclass(value) else parameters
            if value is not samestep.Config:  # Its members are the settings.
                yield from describe(f"{module.__name__}.{name}", value)


def flags(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def settings(prefix, kind, values=None):
    """With their defaults, which decide what a program computes and its default run folder."""
    for name, field in kind.model_fields.items():
        value = getattr(values, name) if values else field.get_default(call_default_factory=True)
        if isinstance(value, samestep.Group):
            yield from settings(f"{prefix}{name}.", type(value), value)
        elif field.is_required():
            yield f"{prefix}{name}"
        else:
            yield f"{prefix}{name}={json.dumps(pydantic_core.to_jsonable_python(value))}"


def offered():
    engine = set(settings("", samestep.Config))
    found = {"samestep.Config", *names(), *flags("samestep", typer.main.get_command(app))}
    found |= {f"setting {line}" for line in engine}
    for name, entry in recipes().items():
        if entry.module.startswith("samestep."):
            task = entry.load()
            found |= {f"{name} setting {line}" for line in set(settings("", task.Config)) - engine}
            found |= {f"{name} preset {preset}" for preset in task.presets}
            if task.commands:
                found |= set(flags("samestep", typer.main.get_command(application([name]))))
    return found


def test_nothing_public_has_vanished_and_nothing_is_public_by_accident():
    promised, now = set((HERE / "public.txt").read_text().splitlines()), offered()
    assert sorted(promised - now) == [], "programs rely on these"
    assert sorted(now - promised) == [], "add these to public.txt, or make them private"


def test_the_settings_page_is_current():
    docs = HERE.parents[1] / "docs"
    page = runpy.run_path(docs / "generate_settings.py")["page"]()
    assert (docs / "settings.md").read_text(encoding="utf-8") == page, "run `make docs`"
