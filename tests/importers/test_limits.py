"""At each size an import gives the module's result, or states a limit."""

import pytest
import torch
from modules import imported, module_of
from torch.nn import functional

from isolayer.spec import SpecError

pytestmark = pytest.mark.promises


def nearest_exact(x):
    """Channels-last, since at a cell's very edge PyTorch's two kernels choose differently."""
    images = x.repeat(1, 2, 1)[..., None].repeat(1, 1, 1, 2)
    images = images.contiguous(memory_format=torch.channels_last)
    return functional.interpolate(images, size=(41, 2), mode="nearest-exact")


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda x: x / max(x.shape[2] // 8, 1), range(8, 100)),
        (lambda x: functional.avg_pool1d(x, 7).squeeze(-1), range(14, 100)),
        (lambda x: functional.interpolate(x, scale_factor=0.7), range(2, 90)),
        (lambda x: functional.interpolate(x, size=82), range(2, 100)),
        (nearest_exact, range(2, 100)),
        (lambda x: functional.interpolate(x, scale_factor=1.25, mode="linear"), range(2, 100)),
    ],
)
def test_each_length_is_right_or_refused(function, accepted):
    model = imported(module_of(lambda self, x: function(x)), torch.randn(2, 3, 32)).model
    for length in range(2, 100):
        x = torch.randn(2, 3, length)
        if length in accepted:
            torch.testing.assert_close(model(x), function(x), atol=1e-4, rtol=0)
        else:
            with pytest.raises(SpecError, match="captured where"):
                model(x)


def test_an_example_that_shrinks_to_one_cell_limits_nothing():
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3, 4, 1), torch.nn.BatchNorm2d(2)).eval()
    model, x = imported(module, torch.randn(2, 2, 4, 4)).model.eval(), torch.randn(1, 2, 19, 9)
    torch.testing.assert_close(model(x), module(x))
