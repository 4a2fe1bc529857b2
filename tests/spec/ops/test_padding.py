import numpy as np
import pytest
from installed import nn, torch

from isolayer import layers, lower, ops
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError

MODES = ["edge", "reflect", "symmetric", "wrap"]


@pytest.mark.parametrize("mode", MODES)
def test_it_is_numpys_for_any_width(mode):
    model = lower(as_layer(lambda x: ops.pad(x, [(7, 2), (0, 9)], mode), "int[m n]"), "numpy")
    for shape in (1, 2), (3, 4):
        x = np.arange(np.prod(shape)).reshape(shape)
        np.testing.assert_array_equal(model(x), np.pad(x, [(7, 2), (0, 9)], mode))


@pytest.mark.parametrize(
    "widths", [np.int64(2), np.array([1, 2]), np.array([[1, 0], [2, 3]]), (np.int32(1), 0)]
)
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_the_widths_may_be_numpys(widths, mode):
    model = lower(as_layer(lambda x: ops.pad(x, widths, mode), "m n"), "torch")
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(model(x), np.pad(x, widths, mode))


@pytest.mark.parametrize("width", [1.5, np.array([0.5, 1])])
def test_a_width_that_is_not_whole_is_refused(width):
    with pytest.raises(SpecError, match="a width must be a whole number"):
        lower(as_layer(lambda x: ops.pad(x, width, "edge"), "n"), "numpy")


@pytest.mark.parametrize(("ours", "theirs"), [("edge", "replicate"), ("wrap", "circular")])
def test_a_convolutions_padding_mode_is_pytorchs(ours, theirs):
    peer, x = nn.Conv2d(2, 3, 3, 2, (2, 1), padding_mode=theirs), torch.randn(1, 2, 5, 6)
    arrays = {"weight": peer.weight.detach().permute(2, 3, 1, 0), "bias": peer.bias.detach()}
    model = lower(layers.Conv(2, 3, 3, 2, (2, 1), padding_mode=ours, **arrays), "torch")
    torch.testing.assert_close(model(x.movedim(1, -1)), peer(x).movedim(1, -1))


@pytest.mark.parametrize(("window", "stride"), [(4, 1), (3, 2), (1, 2), (2, 4), (3, 5)])
def test_same_adds_the_same_cells_in_every_mode(window, stride):
    """With zeros at the edges, "edge" pads as the default does."""
    zeros, edge = (
        lower(layers.Conv(1, 1, (window,), stride, "same", padding_mode=mode), "torch")
        for mode in ("constant", "edge")
    )
    for length in range(3, 9):
        x = torch.tensor([0.0, *range(1, length - 1), 0.0])[None, :, None]
        torch.testing.assert_close(edge(x), zeros(x))
