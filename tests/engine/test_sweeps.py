import os

import pytest
from tasks import Plain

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
