"""A run's config.yaml gives back exactly the settings that were written, and YAML has limits."""

import enum
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tasks import TYPED, Plain, Typed

import samestep
from samestep.configuration.config_file import saved_config, to_yaml
from samestep.run.folder import RunFolder


class Level(enum.Enum):
    LOW = 1
    HIGH = "HIGH"
    LOWER = "high"


class Part(samestep.Group):
    name: str = ""
    file: Path | None = None


class Everything(samestep.Config):
    text: str = ""
    maybe: str | None = None
    switch: bool | str = False
    count: int | str = 0
    mode: Literal["auto"] | str = "auto"
    choice: Literal["a", "A", "none", 1, 1e-5] | None = None
    level: Level = Level.LOW
    limit: Annotated[float, pydantic.Field(allow_inf_nan=True)] = 0.0
    words: list[str | None] = []
    tags: frozenset[str] = frozenset()
    pair: tuple[int, str] = (0, "")
    table: dict[str, list[str]] = {}
    by_number: dict[int, float] = {}
    anything: Any = None
    files: list[Path] = []
    part: Part | None = None


WORDS = ["null", "nULL", "None", "oN", "yes", "Auto", "~", "007", "1e3", ".inf", "1,5", "<<", "é"]
MARKS = [*":#-?[]{},&*!|>'\"\\% \t\n\r\xa0\x85\u2028\ufeff\x1a\x1b\0", ":\xa0", ": ", "Ã©", "€"]
pieces = st.sampled_from(WORDS) | st.sampled_from(MARKS) | st.characters(codec="utf-8")
keys = st.sampled_from([*WORDS, "caf\udce9"]) | st.lists(pieces, max_size=4).map("".join)
texts = keys | st.sampled_from(["${run}/notes", "${run}//a/"])
numbers = st.floats(allow_nan=False, allow_infinity=False)
paths = st.builds(
    lambda top, name: Path(top, "x" + name.replace("\0", "")),
    st.sampled_from(["/elsewhere", "run"]),
    texts,
)
values = {
    "text": texts,
    "maybe": st.none() | texts,
    "switch": st.booleans() | texts,
    "count": st.integers() | texts,
    "mode": texts,
    "choice": st.sampled_from(["a", "A", "none", 1, 1e-5, None]),
    "level": st.sampled_from(Level),
    "limit": numbers | st.sampled_from([math.inf, -math.inf]),
    "words": st.lists(st.none() | texts, max_size=3),
    "tags": st.frozensets(texts, max_size=3),
    "pair": st.tuples(st.integers(), texts),
    "table": st.dictionaries(keys, st.lists(texts, max_size=2), max_size=2),
    "by_number": st.dictionaries(st.integers(), numbers, max_size=2),
    "anything": st.recursive(
        st.none() | st.booleans() | st.integers() | numbers | keys,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
        max_leaves=4,
    ),
    "files": st.lists(paths, max_size=2),
    "part": st.none() | st.builds(Part, name=texts, file=st.none() | paths),
}


@pytest.fixture
def run():
    return RunFolder(samestep.train(Plain, run="run", steps=1).run)


@pytest.mark.slow
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.fixed_dictionaries({}, optional=values))
@example({"anything": {"<<": {"a": 1}}, "text": "a:\xa0b", "mode": "Auto", "maybe": "nULL"})
def test_any_settings_come_back_from_a_runs_folder(run, given):
    config = Everything(**given)
    config = config.replace(files=[file.absolute() for file in config.files])
    run.config.write_text(to_yaml(config, "task", inside=run.path), encoding="utf-8")
    assert saved_config(run, Everything) == config


def test_a_resumed_run_keeps_its_text_while_its_paths_move_with_it():
    texts = {"name": "Question\xa0:\xa0quoi", "note": "${run}/notes", "words": ["caf\udce9"]}
    samestep.train(Typed, run="old", data="old/inside", stop_after=1, **texts)
    os.rename("old", "new")
    config = samestep.config("./new")
    assert {key: getattr(config, key) for key in texts} == texts
    assert config.data == Path("new/inside").absolute()


def test_a_set_of_words_names_the_same_folder_in_every_process():
    code = (
        "import samestep; from samestep.configuration.values import config_digest\n"
        "class Config(samestep.Config): tags: set[str] = set('abcdefgh')\n"
        "print(config_digest(Config(), samestep.Config))"
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(digests) == 1


def config_of(text):
    Path("a.yaml").write_text(f"task: {TYPED}\n{text}", encoding="utf-8")
    return samestep.config("a.yaml")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("name: |\n  if a:\tb\n  \tc\n", "if a:\tb\n\tc\n"),
        ("name: 'a:\xa0b'\n", "a:\xa0b"),
        ('name:\xa0"a:\xa0b:\tc"\noptimizer:\n\tlr: 1\n', "a:\xa0b:\tc"),
    ],
)
def test_tabs_and_no_break_spaces_inside_text_stay(text, name):
    assert config_of(text).name == name


def test_merges_agree_with_pyyaml():
    text = (
        "table: &t {lr: 0.5, eps: 0.25}\n"
        "optimizer: {trust: 0.75, <<: [{<<: *t, eps: 0.125}, {lr: 2.0, trust: 3.0, sam_rho: 4.0}]}"
    )
    expected = yaml.safe_load(text)["optimizer"]
    assert config_of(text).optimizer.model_dump(include=set(expected)) == expected
    with pytest.raises(samestep.InputError, match="line 2: << takes a mapping"):
        config_of("optimizer: {<<: base}")


def chain(length, link):
    return "".join(f"a{i + 1}: &a{i + 1} {link.replace('@', f'*a{i}')}\n" for i in range(length))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 1\n" + chain(600, "[@]"), "line 34: .* 32 levels deep, where an alias"),
        ("a0: &a0 {a: 1}\n" + chain(600, "{<<: [@]}"), "32 levels deep"),
        (f"a0: &a0 {'x' * 10_000}\n" + chain(10, "[@, @]"), "4,000,000 characters"),
        ("a0: &a0 1\nsizes: &a0 [*a0]", "names nothing"),
    ],
    ids=["lists", "merges", "text", "loop"],
)
def test_an_alias_counts_as_all_that_it_stands_for(text, message):
    with pytest.raises(samestep.InputError, match=message):
        config_of(text)
