import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def run(*command, **variables):
    """Nothing of the checkout, or of the tests' own environment, is on the path."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, env=inherited | variables)


def succeed(*command, **variables):
    done = run(*command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def borrow(requirements, folder):
    """Links the installed files of these requirements and of theirs, and no others, into `folder`.

    It saves installing PyTorch again, and an import that is not declared still fails.
    """
    waiting, seen = [(text, "") for text in requirements], set()
    while waiting:
        text, extra = waiting.pop()
        wanted = Requirement(text)
        if (text, extra) in seen or (
            wanted.marker and not wanted.marker.evaluate({"extra": extra})
        ):
            continue
        seen.add((text, extra))
        found = distribution(wanted.name)
        waiting += [
            (text, extra) for text in found.requires or () for extra in ("", *wanted.extras)
        ]
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(found.locate_file(name))


class Environment:
    """A new virtual environment."""

    def __init__(self, path):
        venv.create(path, symlinks=True)
        self.python, self.command = path / "bin" / "python", path / "bin" / "samestep"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": path}))

    def install(self, *arguments, **variables):
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        succeed(*pip, "install", *arguments, **variables)

    def samestep(self, *arguments, through=(), **variables):
        return run(*through, self.command, *arguments, **variables)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the project's files as they are now, committed or not."""
    path = tmp_path_factory.mktemp("repository")
    succeed("git", "init", path)
    git = ["git", f"--git-dir={path}/.git", "-c", "user.name=test", "-c", "user.email=test@test"]
    succeed(*git, f"--work-tree={ROOT}", "-C", ROOT, "add", "--all")
    succeed(*git, f"--work-tree={ROOT}", "commit", "--no-gpg-sign", "--message=Everything")
    succeed("git", "-C", path, "checkout", "--", ".")
    return path


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", folder]
    succeed(sys.executable, "-m", "pip", "wheel", *options, repository)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="session")
def install(wheel, repository, tmp_path_factory):
    """`install("git", "audio")` is an environment with that extra. Tests must not change it.

    With `afresh`, pip fetches all dependencies. Otherwise it must be content with borrowed ones.
    """
    sources = {"wheel": wheel.as_uri(), "git": f"git+file://localhost{repository}"}
    project, builder, made = PYPROJECT["project"], tmp_path_factory.mktemp("builder"), {}
    borrow(PYPROJECT["build-system"]["requires"], builder)

    def make(source, extra=None, afresh=False):
        if (source, extra, afresh) in made:
            return made[source, extra, afresh]
        new = Environment(tmp_path_factory.mktemp("environment"))
        wanted = f"samestep{f'[{extra}]' if extra else ''} @ {sources[source]}"
        if afresh:
            new.install(wanted)
        else:
            extras = project["optional-dependencies"].get(extra, [])
            borrow([*project["dependencies"], *extras], new.packages)
            # With no settings, pip has no source from which to replace a borrowed package. It
            # would do that through the links, in the developer's own environment.
            variables = {name: "" for name in os.environ if name.startswith("PIP_")}
            variables |= {"PYTHONPATH": str(builder), "PIP_CONFIG_FILE": os.devnull}
            new.install("--no-index", "--no-build-isolation", wanted, **variables)
        made[source, extra, afresh] = new
        return new

    return make
