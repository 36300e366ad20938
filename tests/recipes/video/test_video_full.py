import pytest

import samestep

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]


def test_the_classifier_recognises_the_words_of_unseen_signers(real_data):
    result = samestep.train("video.classify", data=real_data / "video", preset="small")
    last = samestep.evaluate(result.run, weights="last")
    print("best", result.metrics, "last", last)
    assert result.metrics["accuracy"] >= 0.70
    assert last["accuracy"] >= 0.70


def test_pre_training_tells_playback_speeds_apart_in_unseen_videos(real_data):
    result = samestep.train("video", data=real_data / "video/long", preset="small")
    print(result.metrics)
    assert result.metrics["speed_accuracy"] >= 0.62


def test_pre_training_on_the_demo_beats_a_random_encoder():
    scores = samestep.demo("video").metrics
    print(scores)
    assert scores["recall_at_1"] >= scores["random_recall_at_1"] + 0.15
    assert scores["speed_accuracy"] >= 0.85
