import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tasks import PLAIN, TYPED, Plain, Typed

import samestep
from samestep.api.resolution import expand, layers_of, request
from samestep.configuration.config_file import to_yaml
from samestep.durations import to_seconds, to_steps


def folder(*words, **settings):
    return request(Typed, layers_of(words, settings)).folder.path


@given(st.integers(1, 1000), st.integers(1, 10**6), st.integers(0, 500))
def test_durations_agree_with_arithmetic(per_epoch, total, amount):
    assert to_steps(amount, per_epoch, total) == amount
    assert to_steps(f"{amount}ep", per_epoch, total) == amount * per_epoch
    assert to_steps("100%", per_epoch, total) == total
    percent = to_steps(f"{amount}%", per_epoch, total)
    assert abs(percent - amount * total / 100) < 1 and (percent > 0) == (amount > 0)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_times_agree_with_arithmetic(hours, minutes, seconds):
    expected = 3600 * hours + 60 * minutes + seconds
    assert to_seconds(f"{hours}h{minutes}min{seconds}s") == expected
    assert to_seconds(f"1-{hours}:{minutes:02}:{seconds:02}") == expected + 86400


def test_defaults_then_preset_then_file_then_words():
    Path("a.yaml").write_text(
        f"task: {PLAIN}\npreset: wide\nseed: 3\noptimizer:\n  lr: 1e-3\n  eps: 1e-6\n"
    )
    config = samestep.config("a.yaml", "optimizer.eps=1e-4")
    assert (config.batch_size, config.width, config.seed) == (8, 32, 3)
    assert (config.optimizer.momentum, config.optimizer.lr, config.optimizer.eps) == (
        0.5,
        1e-3,
        1e-4,
    )


def test_groups_given_as_dicts_merge_key_by_key():
    for config in (
        samestep.config(Plain, optimizer={"name": "sgd"}),
        Plain.Config(optimizer={"name": "sgd"}),
    ):
        assert (config.optimizer.name, config.optimizer.lr) == ("sgd", 0.02)


@given(
    st.lists(st.tuples(st.sampled_from(["steps", "epochs"]), st.integers(1, 99)), min_size=1),
    st.booleans(),
)
def test_of_steps_and_epochs_the_last_wins(lengths, preset):
    config = samestep.config(Plain, *["preset=wide"] * preset, *(f"{k}={v}" for k, v in lengths))
    key, value = lengths[-1]
    assert {"steps": config.steps, "epochs": config.epochs} == {
        "steps": None,
        "epochs": None,
        key: value,
    }


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("name=007", "007"),
        ("name=no", "no"),
        ("name=[ARG0: a man] [V: rides]", "[ARG0: a man] [V: rides]"),
        ("note=null", None),
        ("words=[007, 1e3, a b]", ["007", "1e3", "a b"]),
        ("words=a, b", ["a, b"]),
        ("sizes=1,2", (1, 2)),
        ("stride=2", 2),
        ("ratio=1e-3", 0.001),
        ("ratio=0,25", 0.25),
        ("table={a: 1e-2}", {"a": 0.01}),
        ("verbose=Yes", True),
        ("steps=1e3", 1000),
        ("seed=010", 10),
        ("stop_after=3ep", "3ep"),
        ("time_limit=1:30:00", "1:30:00"),
        ("precision=BF16", "bf16"),
    ],
)
def test_text_is_read_by_the_type_of_its_setting(word, expected):
    assert getattr(samestep.config(Typed, word), word.partition("=")[0]) == expected


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("batchsize=3", "Did you mean batch_size"),
        ("lr=3", "Did you mean optimizer.lr"),
        ("optimizer.learning_rate=3", "Did you mean optimizer.lr"),
        ("optimiser.name=sgd", "Did you mean optimizer.name"),
        ("optimizer=sgd", "optimizer.name=sgd"),
        ("seed.x=1", "not a group"),
        ("batch_size=0", "greater than 0"),
        ("batch_size=true", "batch_size"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.name=lion", "'adamw'"),
        ("ratio=1,000", "thousands"),
        ("schedule.warmup=5min", "3ep"),
        ("checkpoint.every=0", "longer than zero"),
        ("time_limit=90", "10min"),
        ("evaluate.best=accuracy", "max:"),
        ("preset=huge", "Its presets: wide"),
        ("steps", "key=value"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_way_out(word, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.config(Typed, word)


@pytest.mark.slow
@given(
    name=st.text(st.characters(codec="utf-8"), max_size=12),
    note=st.none() | st.sampled_from(["null", "", "None", "~", "1e3", "true", " a", "a: b", "#"]),
    words=st.lists(st.text("01e.-:, nul", max_size=5), max_size=3),
    ratio=st.floats(allow_nan=False, allow_infinity=False),
)
def test_printed_settings_read_back_the_same(tmp_path_factory, **settings):
    config, path = samestep.config(Typed, **settings), tmp_path_factory.mktemp("yaml") / "a.yaml"
    text = to_yaml(config, TYPED)
    path.write_text(text, encoding="utf-8")
    assert samestep.config(path).model_dump() == config.model_dump()
    assert {key: yaml.safe_load(text)[key] for key in settings} == settings


def test_the_default_folder_follows_what_is_computed_and_nothing_else():
    same = [
        folder(),
        folder(workers=3, verbose=True, log={"every": 7}),
        folder("optimizer.lr=2e-2"),
    ]
    others = [
        folder(seed=1),
        folder(steps=13),
        folder("optimizer.lr=0.1"),
        folder(data="a"),
        folder(name="y"),
    ]
    assert len(set(same)) == 1 and len({*others, same[0]}) == 6
    assert same[0].parent == Path("runs").absolute() and same[0].name.startswith("typed-")


def test_folders_have_the_names_that_the_first_release_gave_them():
    assert folder("seed=3", "sizes=1,2", "optimizer.lr=0.1").name == "typed-e0c6aade"
    sweep = expand(Typed, {"seed": [0, 1], "name": ["a/b"]}, [])
    assert sweep[1].folder.path.parts[-2:] == ("typed-sweep-09e4ffbf", "seed=1,name=a_b-9bc3")


def test_settings_are_built_without_torch():
    code = (
        "import sys, samestep\n"
        "from samestep.configuration import config_file, grid, layers, resuming\n"
        "config = layers.build(samestep.Config, [{'seed': 3}], task='any', presets={})\n"
        "assert config.seed == 3 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_anchors_merges_and_tabs_between_values_are_read():
    Path("a.yaml").write_text(
        f"task: {TYPED}\nname: &n '1'\t# a comment\nnote: *n\nseed: &n 2\nsizes: [*n,\t3]\n"
        "table: &t {lr: 0.5, eps: 0.25}\noptimizer:\n  eps: 0.125\n  <<: *t\n---\n"
    )
    config = samestep.config("a.yaml")
    assert (config.note, config.sizes) == ("1", (2, 3))
    assert (config.optimizer.lr, config.optimizer.eps) == (0.5, 0.125)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("  lr", "\tlr").encode(),
        lambda text: text.replace("  ", "\t").encode(),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: text.replace("batch_size", "Batch Size").replace("sgd", "SGD").encode(),
        lambda text: text.replace("a/b", "a\\b").replace("1e-3", "0,001").encode(),
        lambda text: (
            "# My settings\n\n---\n"
            + text.replace("optimizer:\n  ", "optimizer.").replace("\n  name", "\noptimizer.name")
        ).encode(),
    ],
)
def test_a_settings_file_reads_the_same_however_it_was_saved(save):
    text = f"task: {TYPED}\nname: 007é\nbatch_size: 4\ndata: a/b\n"
    text += "optimizer:\n  lr: 1e-3\n  name: sgd\n"
    Path("a.yaml").write_bytes(save(text))
    config = samestep.config("a.yaml")
    assert (config.name, config.batch_size, config.data) == ("007é", 4, Path("a/b").absolute())
    assert (config.optimizer.lr, config.optimizer.name) == (0.001, "sgd")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 3.*twice"),
        ("seed: [1\n", "not valid YAML"),
        ("seed: !!python/object/apply:os.getcwd []\n", "tags"),
        ("seed: " + "[" * 5000, "levels deep|nesting depth"),
        (
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
            "limited",
        ),
        ("sizes: &a [*a]\n", "line 2.*names nothing"),
        ("---\nseed: 1\n", "several YAML documents"),
        ("# " + "x" * 5_000_000, "larger|limit"),
    ],
    ids=["twice", "unclosed", "tag", "deep", "aliases", "loop", "documents", "large"],
)
def test_a_settings_file_past_its_limits_is_refused(text, message):
    Path("a.yaml").write_text(f"task: {PLAIN}\n{text}")
    with pytest.raises(samestep.InputError, match=message):
        samestep.config("a.yaml")


@given(
    st.lists(
        st.tuples(
            st.integers(0, 200),
            st.binary(max_size=3)
            | st.sampled_from([b"[", b"{", b"*", b"&a ", b":", b"- ", b"? ", b"\n"]),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_a_damaged_settings_file_never_gives_a_traceback(tmp_path_factory, edits):
    body = bytearray(
        b"seed: 1\nsizes: [1, 2]\noptimizer:\n  lr: 1e-3\n"
        b"  betas: [0.9, 0.99]\ntable: {a: 1}\npreset: wide\n"
    )
    for place, junk in edits:
        body[place % len(body) : place % len(body) + 1] = junk
    path = tmp_path_factory.mktemp("yaml") / "a.yaml"
    path.write_bytes(f"task: {TYPED}\n".encode() + body)
    with contextlib.suppress(samestep.InputError):
        assert samestep.config(path).batch_size == 8
