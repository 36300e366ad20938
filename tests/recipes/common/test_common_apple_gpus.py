"""Apple GPUs have no "border" padding before PyTorch 2.13. A tensor subclass stands in for one."""

import torch
from torch.nn import functional as F

import samestep
from samestep.recipes.audio.views import mild_crop
from samestep.recipes.video.augment import resize


class OnAppleGpu(torch.Tensor):
    is_mps = True

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.grid_sample and kwargs["padding_mode"] == "border":
            raise RuntimeError("MPS: Unsupported Border padding mode")
        return super().__torch_function__(func, types, args, kwargs)


def test_a_cropped_spectrogram_repeats_its_edges():
    # Zeros from beyond an edge would fall below every value of the input.
    spectrograms = 1 + torch.rand(32, 64, 96)
    cropped = mild_crop(spectrograms.as_subclass(OnAppleGpu), samestep.Rng(torch.arange(32)))
    assert cropped.min() > 0.999
    assert (cropped[..., -1] == cropped[..., -2]).all(1).any(), "some crop passes the last frame"


def test_an_enlarged_video_equals_pytorchs_interpolation():
    windows = torch.randint(256, (1, 2, 7, 9, 3), dtype=torch.uint8)
    whole_frame, mirrored = torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([False])
    found = resize(windows.as_subclass(OnAppleGpu), whole_frame, 20, mirrored)
    expected = F.interpolate(windows[0].permute(3, 0, 1, 2) / 255, (20, 20), mode="bilinear")
    torch.testing.assert_close(found.as_subclass(torch.Tensor)[0], expected)
