import pytest
from helpers import scores_after

import samestep

pytestmark = [pytest.mark.full, pytest.mark.cold, pytest.mark.timeout(3600)]


def test_the_classifier_recognises_the_words_of_unseen_signers(real_data):
    best = scores_after("train", "video.classify", f"data={real_data / 'video'}", "preset=small")
    last = samestep.evaluate("run", weights="last")
    print("  last", last)
    assert best["accuracy"] >= 0.70
    assert last["accuracy"] >= 0.70


def test_the_classifier_finds_the_falls_of_an_unseen_person(real_data):
    table = real_data / "events/falls.csv"
    assert (
        scores_after("train", "video.classify", f"data={table}", "preset=small")["event_f1"] > 0.5
    )


def test_pre_training_tells_playback_speeds_apart_in_unseen_videos(real_data):
    scores = scores_after("train", "video", f"data={real_data / 'video/long'}", "preset=small")
    assert scores["speed_accuracy"] >= 0.62


def test_pre_training_on_the_words_beats_a_random_encoder(real_data):
    scores = scores_after("train", "video", f"data={real_data / 'video'}", "preset=small")
    assert scores["recall_at_1"] >= scores["random_recall_at_1"] + 0.1


def test_pre_training_on_the_demo_beats_a_random_encoder():
    scores = scores_after("demo", "video")
    assert scores["recall_at_1"] >= scores["random_recall_at_1"] + 0.15
    assert scores["speed_accuracy"] >= 0.85
