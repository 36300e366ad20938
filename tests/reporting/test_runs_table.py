import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import samestep
from samestep.reporting.overview import read_settings
from samestep.reporting.table import print_runs
from samestep.run.lock import Lock


def printed(capsys):
    print_runs(samestep.runs())
    return [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()]


def test_the_table_has_the_settings_that_differ_and_scores_over_seeds(make_run, capsys):
    for lr, seed, accuracy in [(0.1, 0, 0.5), (0.1, 1, 0.7), (0.1, 2, 0.9), (0.2, 0, 0.8)]:
        settings = {"optimizer.lr": lr, "seed": seed, "width": 8}
        make_run(f"{lr}-{seed}", settings=settings, val={"loss": 1, "accuracy": accuracy})
    make_run("0.1-3", settings={"seed": 3, "width": 8}, status="stopped", step=4)
    assert printed(capsys) == [
        ["toy"],
        ["run", "status", "progress", "optimizer.lr", "seed", "accuracy", "loss"],
        ["0.1-0", "finished", "10/10", "0.1", "0", "0.5000", "1.000"],
        ["0.1-1", "finished", "10/10", "0.1", "1", "0.7000", "1.000"],
        ["0.1-2", "finished", "10/10", "0.1", "2", "0.9000", "1.000"],
        ["0.1-3", "stopped", "4/10", "0.1", "3"],
        ["mean of 3 seeds", "0.1", "0.7000 ± 0.2", "1.000 ± 0"],
        ["0.2-0", "finished", "10/10", "0.2", "0", "0.8000", "1.000"],
    ]
    rows = json.loads(json.dumps(samestep.runs(), allow_nan=False))
    assert rows[0]["over_seeds"]["seeds"] == [0, 1, 2]
    assert rows[0]["over_seeds"]["deviation"]["accuracy"] == pytest.approx(0.2)


def test_neither_a_repeated_seed_nor_another_task_enters_a_mean(make_run):
    make_run("a", val={"loss": 1})
    make_run("a.old", val={"loss": 2})
    make_run("b", task="other", settings={"seed": 1}, val={"loss": 3})
    assert [row["over_seeds"] for row in samestep.runs()] == [None] * 3


def test_folds_get_a_mean_that_leaves_out_a_run_without_a_fold(make_run, capsys):
    for name, fold, loss in [
        ("0", 0, 1),
        ("1", 1, 2),
        ("2", 2, 3),
        ("2.old", 2, 9),
        ("n", None, 9),
    ]:
        make_run(name, settings={"fold": fold}, val={"loss": loss})
    assert printed(capsys)[5] == ["mean of 3 folds", "2.000 ± 1"]
    assert "mean of 3 folds" in samestep.report().read_text("utf-8")
    rows = samestep.runs()
    over = {"folds": [0, 1, 2], "seeds": [0] * 3, "mean": {"loss": 2}, "deviation": {"loss": 1}}
    assert [row["over_folds"] for row in rows] == [over, over, over, None, None]
    assert [(row["group"], row["over_seeds"]) for row in rows] == [(n, None) for n in range(5)]


@pytest.mark.parametrize(
    ("last", "mean"),
    [
        ("finished", ["mean of 2 seeds x 3 folds", "10.50 ± 9"]),
        ("stopped", ["mean of 5 runs in 3 folds", "8.400 ± 8.2"]),
    ],
)
def test_seeds_and_folds_are_averaged_together(make_run, capsys, last, mean):
    for loss in (0, 1, 10, 11, 20, 21):
        settings = {"fold": loss // 10, "seed": loss % 10}
        status = last if loss == 21 else "finished"
        make_run(str(loss), settings=settings, val={"loss": loss}, status=status)
    lines = printed(capsys)
    assert (lines[4], lines[-1]) == (["mean of 2 seeds", "0", "0.5000 ± 0.71"], mean)


def test_a_branch_is_averaged_only_with_branches_from_the_same_step(make_run):
    for seed, step in enumerate([5, 5, 7, None]):
        make_run(str(seed), settings={"seed": seed}, origin=step and {"run": "a", "step": step})
    rows = samestep.runs()
    assert [row["group"] for row in rows] == [0, 0, 1, 2]
    assert [row["origin"] for row in rows[2:]] == [{"run": "a", "step": 7}, None]


@pytest.mark.parametrize(
    ("shown", "hidden"),
    [
        ("loss f1 web/loss web/f1 books/loss books/f1", "recall/dog web/recall/dog"),
        ("critic/loss critic/gap generator/loss web/critic/loss web/critic/gap", "critic/ap/dog"),
        ("bleu news/bleu", "news/bleu/long"),
        ("loss recall", "recall/win recall/loss loss/win"),
    ],
)
def test_sets_and_phases_have_columns_and_breakdowns_have_none(make_run, capsys, shown, hidden):
    for seed in (0, 1):
        make_run(
            str(seed), settings={"seed": seed}, val=dict.fromkeys(f"{shown} {hidden}".split(), 1)
        )
    assert printed(capsys)[1][4:] == shown.split()
    assert list(samestep.runs()[0]["over_seeds"]["mean"]) == shown.split()


def test_data_that_lies_inside_each_run_is_no_difference(make_run):
    for seed in (0, 1):
        make_run(str(seed), settings={"seed": seed, "data": str(Path(f"runs/{seed}/d").absolute())})
    assert samestep.runs()[0]["over_seeds"]["seeds"] == [0, 1]


def test_a_run_is_running_only_while_its_writer_lives(make_run):
    folder = make_run("a", status="running")
    with Lock(folder.path):
        assert samestep.runs()[0]["status"] == "running"
    assert samestep.runs()[0]["status"] == "killed"


@pytest.mark.parametrize("name", ["run.json", "summary.json", "config.yaml"])
def test_a_damaged_run_is_named_and_hides_no_other(make_run, capsys, name):
    make_run("a")
    (make_run("b").path / name).write_text('{"a": [')
    assert [row["status"] for row in samestep.runs()] == ["finished", "unreadable"]
    assert name in printed(capsys)[-1][0]
    assert name in samestep.report("runs").read_text("utf-8")
    with pytest.raises(samestep.InputError, match=name):
        samestep.report("runs/b")


def test_an_edited_config_yaml_is_read_as_training_reads_it(make_run):
    folder = make_run("a")
    folder.config.write_text("optimizer:\n\tlr: 1e-3\nname: '007'\nlimit: 1:30:00\nema: null\n")
    expected = {"optimizer.lr": 0.001, "name": "007", "limit": "1:30:00", "ema": None}
    assert read_settings(folder) == expected


def test_runs_are_found_in_subfolders_and_counted_as_people_count(make_run):
    for name in ("sweep/seed=10", "sweep/seed=9", "a", "a/code/inner"):
        make_run(name)
    Path("runs/loop").symlink_to(".")
    Path("runs/self").symlink_to("self")
    assert [row["name"] for row in samestep.runs()] == ["a", "sweep/seed=9", "sweep/seed=10"]
    assert [row["run"] for row in samestep.runs("runs/a")] == [str(Path("runs/a"))]


def test_a_missing_folder_is_an_error_and_an_empty_one_is_not():
    with pytest.raises(samestep.InputError, match="no folder runs"):
        samestep.runs()
    assert samestep.runs(".") == []


def test_users_text_is_not_markup_and_intervals_are_not_columns(make_run, capsys):
    make_run("[red]a[/b", val={"\x1b[2J:smile:": 1, "auc": 0.9, "auc_low": 0.8, "auc_high": 1})
    make_run("b")
    lines = printed(capsys)
    assert lines[1][3:] == [r"\x1b[2J:smile:", "auc"]
    assert lines[2][0] == "[red]a[/b"


def test_a_narrow_terminal_keeps_the_main_score_and_names_the_rest(make_run, capsys, monkeypatch):
    make_run("a", val={f"recall_at_{k}": 0.5 for k in range(9)} | {"accuracy": 0.25})
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    text = " ".join(cell for line in printed(capsys) for cell in line)
    assert "0.2500" in text
    assert re.search("No room for .*recall_at_8", text)


def test_looking_at_runs_does_not_import_torch(make_run):
    make_run("a")
    code = "import samestep, sys; samestep.runs(); samestep.report(); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_table_is_in_the_order_of_the_settings_not_of_the_names(make_run, capsys):
    for rate in ("1e-3", "3e-3", "3e-4"):
        make_run(rate, settings={"optimizer.lr": float(rate)})
    assert [line[0] for line in printed(capsys)[2:]] == ["3e-4", "1e-3", "3e-3"]


def test_a_thousand_scores_get_forty_columns_and_the_rest_are_counted(make_run, capsys):
    make_run("a", val={f"class{number}": 0.5 for number in range(1000)})
    _, header, _, (note,) = printed(capsys)
    assert header[3:] == [f"class{number}" for number in range(40)]
    assert re.fullmatch("No room for class40, .*class49 and 950 more; --json has them.", note)


def test_a_run_that_is_older_than_a_setting_is_averaged_with_newer_ones(make_run):
    make_run("old", settings={"seed": 0}, val={"loss": 1})
    make_run("new", settings={"seed": 1, "schedule.patience": 10}, val={"loss": 3})
    assert samestep.runs()[0]["over_seeds"]["mean"] == {"loss": 2}
