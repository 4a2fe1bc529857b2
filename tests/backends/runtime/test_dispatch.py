"""The four modes of `kernels=`, through each bridge."""

import sys
import warnings

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import torch
from pretend_gpu import interpret_launches
from rows import awkward, kept

from isolayer.backends import lower
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.dispatch import KernelWarning
from isolayer.kernels.machinery.bound import BoundKernel
from isolayer.layers import MaskedDense, TopK
from isolayer.spec import SpecError, init

X = awkward((3, 4099))


@each_framework
@pytest.mark.parametrize(
    ("kernels", "expected"),
    [("auto", ["cpu"]), ("off", []), ("require", ["cpu"]), ("interpret", ["interpret"])],
)
def test_each_mode_takes_its_route(backend, kernels, expected, routes):
    y = run(lower(TopK(k=500), backend, kernels=kernels), X)
    assert routes == expected
    np.testing.assert_array_equal(y, np.where(kept(X, 500), X, 0))


@each_framework
@pytest.mark.parametrize(
    ("shape", "k", "by"), [((37, 50), 9, "magnitude"), ((1, 100_352), 10_035, "value")]
)
@pytest.mark.slow
def test_the_interpreted_kernel_equals_the_plain_form(backend, shape, k, by, routes):
    x, upstream = awkward(shape), np.random.default_rng(1).normal(size=shape)
    (fast, fast_slope), (plain, plain_slope) = (
        gradients(lower(TopK(k=k, by=by), backend, kernels=kernels), x, upstream, compiler)
        for kernels, compiler in (("interpret", "aot_eager"), ("off", None))
    )
    assert routes == ["interpret"]
    assert fast.tobytes() == plain.tobytes()
    np.testing.assert_array_equal(fast_slope["x"], plain_slope["x"])
    np.testing.assert_array_equal(fast_slope["x"] != 0, kept(x, k, by))


@each_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kernels", ["off", "require", "interpret"])
def test_sixteen_bit_floats(backend, dtype, kernels):
    x = awkward((3, 70))
    y = run(lower(TopK(k=20), backend, dtype=dtype, kernels=kernels), x)
    assert y.dtype.name == dtype
    np.testing.assert_array_equal(y.astype("float32"), np.where(kept(x, 20), x, 0))


@each_framework
@pytest.mark.parametrize(
    ("package", "kernels", "extra"),
    [("numba", "require", "cpu"), ("triton", "interpret", "triton")],
)
def test_a_missing_extra(backend, package, kernels, extra, first_use, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", KernelWarning)
        y = run(lower(TopK(k=5), backend), X)
    np.testing.assert_array_equal(y, np.where(kept(X, 5), X, 0))
    with pytest.raises(SpecError, match=rf"TopK.*{package} is not installed.*\[{extra}\]"):
        run(lower(TopK(k=5), backend, kernels=kernels), X)


def test_a_kernel_that_cannot_load_warns_once(first_use, monkeypatch):
    monkeypatch.setattr(BoundKernel, "examples", lambda self: 1 / 0)
    with pytest.warns(KernelWarning, match="ZeroDivisionError") as caught:
        for dtype in ("float32", "float64", "float32"):
            y = run(lower(TopK(k=5), "torch", dtype=dtype), X)
            np.testing.assert_array_equal(y, np.where(kept(X, 5), X, 0))
    assert len(caught) == 1


def test_a_device_or_dtype_with_no_kernel(first_use):
    op = find_backend("torch").runtime.with_kernels("nearest_indices")(lambda x: x).__self__
    assert op.plan("require", "mps", ("float32",), None, None) == ("plain", None)
    assert op.plan("auto", "cpu", ("float64",), None, None) == ("plain", None)
    assert op.plan("require", "cpu", ("float64",), None, None) == (
        "plain",
        "it does not take float64",
    )


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (lambda: torch.arange(3) > 0, "declared shape"),
        (lambda: torch.ones(5, 3, dtype=bool, device="meta"), "different devices"),
    ],
)
def test_no_kernel_reads_a_field_that_no_longer_fits(mask, reason, first_use, monkeypatch):
    interpret_launches(monkeypatch)
    model = lower(MaskedDense(5, 3, init.ones), "torch", kernels="require")
    model.mask = mask()
    with pytest.raises(SpecError, match=reason):
        model(torch.ones(2, 5))
