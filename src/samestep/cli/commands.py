"""The commands. Each reads its arguments, calls the function of the same name, and prints."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import samestep
from samestep.errors import InputError
from samestep.escaping import printable
from samestep.processes import STOPPED, listening
from samestep.reporting.terminal import describe_scores, messages, shortened

TargetArgument = Annotated[
    str,
    typer.Argument(help="A recipe, file.py:Class, module:Class, a YAML file or a run folder."),
]
RunArgument = Annotated[Path, typer.Argument(help="A run folder.")]
SettingsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings; `samestep config` lists them."),
]
WeightsOption = Annotated[str, typer.Option(help="best, last or a step.")]
SweepOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Train every combination of these values. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_SETTING = re.compile(r"[A-Za-z_][\w.-]*=.*", re.DOTALL)


def _new_application(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


_ABOUT = "Train PyTorch models, and resume them bit for bit. Start with: samestep demo"

app = _new_application(_ABOUT)

# `--lr 0.1` reaches the reader of settings, which says how to write one.
_command_with_settings = app.command(context_settings={"ignore_unknown_options": True})


def application(arguments: list[str]) -> typer.Typer:
    """The engine's commands, or for `samestep TARGET NAME` those of that task."""
    names = [command.name or command.callback.__name__ for command in app.registered_commands]  # type: ignore[union-attr]
    name = arguments[0] if arguments else "--help"
    if name in names:
        return app
    from importlib.metadata import entry_points

    recipes = sorted(entry_points(group="samestep.tasks").names)
    app.info.help = (
        f"{_ABOUT}\n\nThe recipes are {', '.join(recipes)}. "
        "`samestep RECIPE --help` lists a recipe's own commands."
    )
    if name.startswith("-") or (":" not in name and name not in recipes):
        return app  # Which gives the help, or says that there is no such command.
    from samestep.api.targets import find

    if not (commands := find(name).kind.commands):
        raise InputError(f"{name} has no commands of its own. Try: samestep train {name}")
    outer, own = _new_application(""), _new_application(f"The commands of {name}.")
    for command, function in commands.items():
        own.command(command)(messages()(function))
    outer.add_typer(own, name=name)
    return outer


def _version(wanted: bool) -> None:
    if wanted:
        print(samestep.__version__)  # type: ignore[attr-defined]
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@_command_with_settings
def demo(
    recipe: Annotated[str, typer.Argument(help="A recipe.")] = "audio",
    settings: SettingsArgument = None,
) -> None:
    """Train on generated data: no download, no GPU."""
    words = settings or []
    if _SETTING.fullmatch(recipe):
        recipe, words = "audio", [recipe, *words]
    with listening(owns_process=True):
        result = samestep.demo(recipe, *words)
        _show([result])
    _say("\nTry next:")
    for command in _next_steps(recipe, result):
        _say(f"  samestep {command}")
    _say(f"or open {_quoted(result.run / 'report.html')} in a browser.")


def _next_steps(recipe: str, result: Any) -> Iterator[str]:
    from samestep.api.opening import DEMO_DATA
    from samestep.api.resolution import saved_request
    from samestep.api.targets import recipes
    from samestep.task import small_presets

    run, data = _quoted(result.run), _quoted(result.run / DEMO_DATA)
    yield f"evaluate {run}"
    yield f"export {run} --out model.safetensors"
    for name in recipes():
        if name.startswith(f"{recipe}."):  # A later stage, which starts from these weights.
            yield f"train {name} data={data} preset=demo init_from={run}"
    small = small_presets(saved_request(result.run).target.kind)
    yield f"train {recipe} data=YOUR_DATA{f' preset={small[0]}' if small else ''}"


@_command_with_settings
def train(
    target: TargetArgument,
    settings: SettingsArgument = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Move the old run aside first.")] = False,
    sweep: SweepOption = None,
) -> None:
    """Start a run, or continue it."""
    with listening(owns_process=True):
        if sweep:
            from samestep.configuration.grid import grid_of

            results = samestep.sweep(target, grid_of(sweep), *settings or [], fresh=fresh)
        else:
            results = [samestep.train(target, *settings or [], fresh=fresh)]
        _show(results)
    if len(results) == 1 and (page := results[0].run / "report.html").exists():
        _say(f"The report is {_quoted(page)}", sys.stderr)


@_command_with_settings
def branch(
    run: RunArgument,
    settings: SettingsArgument = None,
    step: Annotated[int | None, typer.Option(help="A saved step. By default the latest.")] = None,
) -> None:
    """Go on from a run's checkpoint in a new folder, run=NEW, under other settings."""
    with listening(owns_process=True):
        _show([samestep.branch(run, step, *settings or [])])


@_command_with_settings
def evaluate(
    run: RunArgument,
    settings: SettingsArgument = None,
    split: Annotated[str, typer.Option(help="val, test or train.")] = "val",
    weights: WeightsOption = "best",
    as_json: JsonOption = False,
) -> None:
    """Score a run, and write its predictions."""
    scores = samestep.evaluate(run, *settings or [], split=split, weights=weights)
    _print(json.dumps(scores) if as_json else "\n".join(describe_scores(scores, details=True)))


@app.command()
def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Files or folders.")
    ],
    out: Annotated[Path, typer.Option(help="Where to write the predictions.")],
    weights: WeightsOption = "best",
) -> None:
    """Run a trained model on new files."""
    words = [word for word in inputs if _SETTING.fullmatch(word) and not os.path.exists(word)]
    paths = [word for word in inputs if word not in words]
    samestep.predict(run, paths, *words, out=out, weights=weights)


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="A .safetensors or .onnx file, or with --layout .pth.")],
    weights: WeightsOption = "best",
    module: Annotated[str | None, typer.Option(help="Only this submodule.")] = None,
    trained_only: Annotated[
        bool, typer.Option("--trained-only", help="Leave out what training has not changed.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="The trained weights, not their moving average.")
    ] = False,
    layout: Annotated[
        str | None, typer.Option(help="original: for the recipe's original program.")
    ] = None,
) -> None:
    """Write a run's weights, or its inference network."""
    choices: Any = {"module": module, "trained_only": trained_only, "raw": raw, "layout": layout}
    _print(samestep.export(run, out, weights=weights, **choices))


@app.command("import", context_settings={"ignore_unknown_options": True})
def import_run(
    recipe: Annotated[str, typer.Argument(help="A recipe, file.py:Class or module:Class.")],
    file: Annotated[Path, typer.Argument(help="An export, or the original program's checkpoint.")],
    out: Annotated[Path, typer.Option(help="The run folder to make.")],
    settings: SettingsArgument = None,
) -> None:
    """Make a run from a file of weights, to predict, evaluate or fine-tune."""
    _print(samestep.import_run(recipe, file, *settings or [], out=out))


@_command_with_settings
def check(
    target: TargetArgument,
    settings: SettingsArgument = None,
    overfit: Annotated[
        int | None, typer.Option(metavar="STEPS", min=1, help="Only try to overfit one batch.")
    ] = None,
    find_lr: Annotated[
        bool, typer.Option("--find-lr", help="Only look for a learning rate.")
    ] = False,
) -> None:
    """Find a task's faults before a long job."""
    from samestep.api.checking import findings_of

    faults = []
    for finding in findings_of(target, settings or [], {}, overfit, find_lr):
        _print(f"{finding.level:8}{finding.name}: {finding.message}")
        if finding.level == "fault":
            faults.append(finding.name)
    if faults:
        raise InputError(f"The check found faults: {', '.join(faults)}.")


@_command_with_settings
def replay(
    run: RunArgument,
    step: Annotated[int, typer.Option(help="The step, from 1.")],
    settings: SettingsArgument = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild a step's batch, and find where a skipped step went wrong."""
    found = samestep.replay(run, step, *settings or [])
    if as_json:
        print(json.dumps({key: value for key, value in vars(found).items() if key != "batch"}))
        return
    for index, source in zip(found.indices, found.sources, strict=True):
        _print(f"{index} {source or ''}")
    if found.diagnosis:
        _print(found.diagnosis)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")],
    out: Annotated[Path | None, typer.Option(help="The HTML file to write.")] = None,
) -> None:
    """Write one HTML report of one run or several."""
    _print(samestep.report(*runs, out=out))


@app.command()
def runs(
    folder: Annotated[Path, typer.Argument(help="Where to look.")] = Path("runs"),
    as_json: JsonOption = False,
) -> None:
    """Print a table of runs."""
    from samestep.reporting.table import print_runs

    rows = samestep.runs(folder)
    if as_json:
        print(json.dumps(rows))
    else:
        print_runs(rows)


@app.command()
def cache(
    prune: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Remove what no job has used for so long, as in 30d."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the cache's size, or prune it. Safe beside running jobs."""
    from samestep.reporting.table import print_cache

    with messages():
        rows = samestep.cache(prune=prune, dry_run=dry_run)
    if as_json:
        print(json.dumps(rows))
    else:
        print_cache(rows, None if prune is None else "would be pruned" if dry_run else "pruned")


@_command_with_settings
def config(target: TargetArgument, settings: SettingsArgument = None) -> None:
    """Print the settings, as commented YAML that `train` takes."""
    from samestep.api.resolution import layers_of, request
    from samestep.configuration.config_file import to_yaml

    asked = request(target, layers_of(settings or [], {}), complete=False)
    print(to_yaml(asked.config, asked.target.reference), end="")


@_command_with_settings
def submit(
    target: TargetArgument,
    settings: SettingsArgument = None,
    sweep: SweepOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the script.")] = False,
) -> None:
    """Submit a SLURM job that requeues itself until the run is finished."""
    from samestep.configuration.grid import grid_of

    grid = grid_of(sweep or [])
    answer = samestep.submit(target, *settings or [], sweep=grid, dry_run=dry_run).rstrip()
    print(printable(answer) if sys.stdout.isatty() else answer)  # A saved script stays exact.


def _show(results: list[Any]) -> None:
    """Print how the runs ended, and exit unless all are finished."""
    from samestep.run.folder import RunFolder

    for result in results:
        best = RunFolder(result.run).read_summary().best_step if result.metrics else None
        which = f"; step {best} was best" if best not in (None, result.step) else ""
        _say(f"{_quoted(result.run)}: {result.status} at step {result.step}{which}")
        for line in describe_scores(result.metrics):
            _say(f"  {line}")
    statuses = {result.status for result in results}
    if statuses != {"finished"}:
        raise typer.Exit(STOPPED if "stopped" in statuses else 1)


def _say(text: str, file: TextIO | None = None) -> None:
    from samestep.cluster.rendezvous import is_main_process

    if is_main_process():
        _print(text, file)


def _print(text: object, file: TextIO | None = None) -> None:
    print(printable(text), file=file, flush=True)


def _quoted(path: Path) -> str:
    return shlex.quote(str(shortened(path)))
