"""Resizing and pooling beside PyTorch's own, in values and gradients, for run-time sizes."""

import itertools

import numpy as np
import pytest
from installed import nn, torch

from isolayer import lower, ops
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError


def assert_like(ours, theirs, sizes=((1, 2), (5, 7), (8, 3))):
    model = lower(as_layer(ours, "batch height width 2"), "torch", dtype="float64")
    for size in sizes:
        drawn = np.random.default_rng(0).integers(3, size=(2, 2, *size))  # with ties
        x = torch.tensor(drawn, dtype=torch.float64, requires_grad=True)
        y, expected = model(x.movedim(1, -1)).movedim(-1, 1), theirs(x)
        torch.testing.assert_close(y, expected)
        upstream = torch.arange(float(y.numel())).reshape(y.shape)
        torch.testing.assert_close(*(torch.autograd.grad(z, x, upstream) for z in (y, expected)))


@pytest.mark.parametrize(
    ("method", "mode"), [("linear", "bilinear"), ("cubic", "bicubic"), ("nearest", "nearest-exact")]
)
def test_resize(method, mode):
    assert_like(
        lambda x: ops.resize(x, (2 * x.shape[1], 4), method),
        lambda x: nn.functional.interpolate(x, (2 * x.shape[2], 4), mode=mode),
    )


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_doubling_is_pytorchs_even_beside_a_nan(backend):
    x = torch.tensor([[1, np.nan, 3, 4, np.inf]])[..., None]
    model = lower(as_layer(lambda x: ops.resize(x, 2 * x.shape[1]), "1 n 1"), backend)
    expected = nn.functional.interpolate(x.mT, scale_factor=2, mode="linear").mT
    np.testing.assert_array_equal(model(x.numpy()), expected)
    if backend == "torch":
        np.testing.assert_array_equal(torch.compile(model, backend="aot_eager")(x), expected)


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize("sizes", [(1, 1), (3, 4)])
def test_adaptive_pooling(kind, sizes):
    assert_like(
        lambda x: getattr(ops, f"adaptive_{kind}_pool")(x, sizes),
        lambda x: getattr(nn.functional, f"adaptive_{kind}_pool2d")(x, sizes),
    )


@pytest.mark.parametrize(("window", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (2, 3, 1)])
def test_ceil_mode(window, stride, padding):
    options = {"stride": stride, "padding": padding, "ceil_mode": True}
    sizes = [*itertools.pairwise(range(3, 8))]
    assert_like(
        lambda x: ops.max_pool(x, window, **options),
        lambda x: nn.functional.max_pool2d(x, window, **options),
        sizes,
    )
    for counts in True, False:
        assert_like(
            lambda x, counts=counts: ops.avg_pool(x, window, count_padding=counts, **options),
            lambda x, c=counts: nn.functional.avg_pool2d(x, window, count_include_pad=c, **options),
            sizes,
        )


def test_a_long_signal_is_doubled_but_not_resized_past_32_bits():
    x = np.arange(100_000, dtype=np.float32)[None, :, None]
    doubled = lower(as_layer(lambda x: ops.resize(x, 2 * x.shape[1]), "1 n 1"), "jax")
    assert doubled(x)[0, -3:, 0].tolist() == [99_998.25, 99_998.75, 99_999]
    with pytest.raises(SpecError, match="Resize by a whole factor"):
        lower(as_layer(lambda x: ops.resize(x, 70_001), "1 n 1"), "jax")(x)
