"""Complete trainings, against the scores that the manual promises."""

import signal

import psutil
import pytest
from helpers import assert_same_run, cli, records, saved_steps, start, summary, wait_until

import samestep

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def small(real_data):
    return ["train", "audio", f"data={real_data / 'audio'}", "preset=small", "log.every=1"]


@pytest.fixture(scope="module")
def undisturbed(small, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    done = cli(*small, f"run={run}")
    assert done.returncode == 0, done.stderr
    return run


def test_the_small_preset_beats_a_random_encoder_on_spoken_digits(undisturbed):
    val = summary(undisturbed)["val"]
    memory_mb = max(record["memory_mb"] for record in records(undisturbed))
    print(val, f"{memory_mb} MB")
    assert val["knn_accuracy"] >= max(0.92, val["random_knn_accuracy"] + 0.05)
    assert memory_mb < 2000


@pytest.mark.parametrize(
    ("settings", "target"), [("", 0.96), ("preset=small", 0.96), ("preset=small frozen=true", 0.9)]
)
def test_a_classifier_from_that_run_knows_the_digits(undisturbed, real_data, settings, target):
    data = real_data / "audio"
    result = samestep.train("audio.classify", *settings.split(), data=data, init_from=undisturbed)
    unseen = samestep.evaluate(result.run, data=data / "unseen-speaker")
    print(settings, result.metrics, "unseen speaker:", unseen)
    assert result.metrics["accuracy"] >= target


def test_that_run_killed_again_and_again_ends_the_same(small, undisturbed, tmp_path):
    run, end = tmp_path / "killed", summary(undisturbed)["step"]
    resumed_at = [0]
    # Half way is a validation step. Saves every 37 steps fall in the middle of epochs.
    for workers, step in ((2, end // 6), (0, end // 2), (3, end * 5 // 6)):
        process = start(*small, f"run={run}", f"workers={workers}", "checkpoint.every=37")
        wait_until(lambda step=step: len(records(run)) >= step, process, seconds=1800)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        psutil.wait_procs(children, timeout=15)
        resumed_at.append(saved_steps(run)[-1])
        assert step - 2 * 37 < resumed_at[-1] < end

    done = cli(*small, f"run={run}", "workers=1")
    assert done.returncode == 0, done.stderr
    assert [launch["step"] for launch in summary(run)["starts"]] == resumed_at
    print("resumed at", resumed_at)
    assert_same_run(run, undisturbed)


def test_the_demo_beats_a_random_encoder_and_says_what_to_try_next():
    done = cli("demo", "run=demo")
    assert done.returncode == 0, done.stderr
    val = summary("demo")["val"]
    print(val)
    assert val["knn_accuracy"] >= val["random_knn_accuracy"] + 0.15
    assert "samestep train audio data=" in done.stdout + done.stderr
