"""The parts of the recipes that need float32 keep it under a GPU's autocast."""

import pytest
import torch

from samestep.recipes.audio.features import WINDOW_SAMPLES, LogMel
from samestep.recipes.audio.model import barlow_twins
from samestep.recipes.grounding.model import SentenceEncoder
from samestep.recipes.grounding.settings import Network
from samestep.recipes.video.objective import rspnet_loss

pytestmark = pytest.mark.gpu


def lstm_states():
    language = SentenceEncoder(9, Network(embedding=8, lstm=8, encoder=8)).cuda().eval()
    words = torch.tensor([[1, 2, 3, 4], [5, 6, 10, 10]]).cuda()
    spans = torch.tensor([[[0, 3]], [[0, 1]]]).cuda()
    return lambda: language(words, spans)[1]


def spectrograms():
    features, waveforms = LogMel().cuda(), torch.randn(2, WINDOW_SAMPLES).cuda()
    return lambda: features(waveforms)


def barlow_twins_loss():
    first, second = torch.randn(2, 8, 16).cuda()
    return lambda: barlow_twins(first, second, 0.05)


def rspnet_losses():
    vectors = {name: torch.randn(4, 2, 16).cuda() / 4 for name in ("query", "same", "other")}
    queue = torch.randn(32, 16).cuda() / 4
    return lambda: rspnet_loss(vectors, queue, 0.07, 1.0)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("part", [lstm_states, spectrograms, barlow_twins_loss, rspnet_losses])
def test_autocast_changes_nothing_in(part, half):
    torch.manual_seed(0)
    compute = part()
    with torch.autocast("cuda", half):
        found = compute()
    torch.testing.assert_close(found, compute(), rtol=0, atol=0)
