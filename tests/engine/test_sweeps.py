import os

import pytest
from tasks import Plain, Typed

import samestep
from samestep.configuration.grid import grid_of


@pytest.mark.parametrize(
    "values", [["[[1,2],[3]]", "[[4],[5,6]]"], ["{a: 1, b: [2,3]}", "{a: 4}"], ["1", "[2,3]", "x]"]]
)
def test_a_value_stays_whole_inside_brackets(values):
    assert grid_of([f"key={','.join(values)}"]) == {"key": values}


def test_a_warm_up_that_is_too_long_is_found_before_anything_trains():
    with pytest.raises(samestep.InputError, match="warmup=50"):
        samestep.sweep(Plain, {"schedule.warmup": [0, "1ep", 50]})
    assert os.listdir() == []


def test_a_folder_with_other_settings_is_found_before_anything_trains():
    samestep.sweep(Plain, {"seed": [1]}, run="s", steps=1)
    with pytest.raises(samestep.InputError, match="width: 16 → 3"):
        samestep.sweep(Plain, {"seed": [0, 1]}, run="s", steps=1, width=3)
    assert os.listdir("s") == ["seed=1"]


def test_a_run_that_only_its_data_refuses_does_not_hold_up_the_others():
    with pytest.raises(samestep.InputError, match=r"^schedule.warmup=2ep: .*is 16 steps"):
        samestep.sweep(Plain, {"schedule.warmup": ["2ep", "1ep"]}, run="s")
    assert [row["name"] for row in samestep.runs("s") if row["status"] == "finished"] == [
        "schedule.warmup=1ep"
    ]


def test_a_sweep_past_the_limit_is_refused_with_its_count():
    grid = {"seed": range(10**6), "width": range(1, 1001)}
    with pytest.raises(samestep.InputError, match=r"1,000,000,000 runs .* limit of 10,000"):
        samestep.sweep(Plain, grid)


def test_a_single_value_is_no_sweep():
    with pytest.raises(samestep.InputError, match="Give a list of values"):
        samestep.sweep(Plain, {"seed": 3})


def test_long_values_still_give_each_run_a_folder():
    grid = {"name": ["語" * 40], "note": ["語" * 40], "data": ["語" * 40], "seed": [0, 1]}
    results = samestep.sweep(Typed, grid, run="s", steps=1)
    assert [result.status for result in results] == ["finished"] * 2
    assert len(os.listdir("s")) == 2
