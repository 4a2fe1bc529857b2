import tracemalloc

import numpy as np
import pytest
from kernel_passes import both_passes

from isolayer.kernels.linear_cross_entropy import cpu, gpu, pays
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.tilings import TILINGS, Tiling
from isolayer.kernels.workloads import schedule_for

NAME = "linear_cross_entropy"
each_route = pytest.mark.parametrize("route", ["cpu", "interpret"])


@pytest.fixture
def small_tiles(monkeypatch):
    """So that every loop turns."""
    monkeypatch.setattr(cpu, "_ROWS", 8)
    monkeypatch.setattr(cpu, "_CLASSES", 16)
    monkeypatch.setattr(gpu, "_MOST_SPANS", 2)
    monkeypatch.setattr(gpu, "_FEWEST_IN_A_CHUNK", 32)
    for name in (NAME, f"{NAME} backward"):
        monkeypatch.setitem(TILINGS, name, Tiling(16, 1))


@np.errstate(all="ignore")
def in_float64(x, weight, labels, upstream):
    logits = x.astype(float) @ weight
    logits -= logits.max(1, keepdims=True)
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    is_label = labels[:, None] == np.arange(weight.shape[1])
    slopes = (np.exp(logs) - is_label) * (upstream * is_label.any(1))[:, None]
    losses = np.where(is_label.any(1), -logs.sum(1, where=is_label), np.nan)
    return losses, slopes @ weight.T, x.T @ slopes


def drawn(rows, width, classes):
    """Short fractions, so that the logits are exact."""
    rng, shapes = np.random.default_rng(0), [(rows, width), (width, classes), rows]
    x, weight, upstream = (np.float32(rng.integers(-4, 5, shape) / 4) for shape in shapes)
    return x, weight, np.linspace(0, classes - 1, rows).astype(np.int64), upstream


def assert_agrees(route, *arrays, count=3):
    found = both_passes(NAME, route, arrays[:3], arrays[3])
    for got, expected in zip(found[:count], in_float64(*arrays), strict=False):
        np.testing.assert_allclose(got, expected, 1e-5, 1e-5)


@each_route
@pytest.mark.parametrize("shape", [(1, 1, 1), (19, 17, 71)])
def test_it_equals_the_formula(route, shape, small_tiles):
    assert_agrees(route, *drawn(*shape))


@each_route
@pytest.mark.parametrize("count", [4, 7])
def test_labels_out_of_range_read_nothing_even_if_all_are(route, count, small_tiles):
    x, weight, labels, upstream = drawn(7, 3, 37)
    labels[:count] = [-1, 37, 2**32 + 1, -(2**62), 47, 2**63 - 1, -100][:count]
    assert_agrees(route, x, weight, labels, upstream)


@each_route
def test_a_large_common_logit_costs_no_digits(route, small_tiles):
    x, weight, labels, upstream = drawn(5, 3, 37)
    x[:, 0], weight[0] = [1, -1, 1, -1, 1], 2**16
    found = both_passes(NAME, route, [x, weight, labels], upstream)
    expected = in_float64(x, weight, labels, upstream)
    for at in (0, 2):  # x's gradient cancels terms of that size
        np.testing.assert_allclose(found[at], expected[at], 1e-5, 1e-5)


@each_route
@pytest.mark.parametrize("special", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("classes", [slice(1), slice(48), slice(70, None), slice(None)])
def test_logits_that_are_not_finite(route, special, classes, small_tiles):
    x, weight, labels, upstream = drawn(4, 2, 71)
    x[:, 0], weight[0, classes] = 1, special
    assert_agrees(route, x, weight, labels, upstream, count=1)


def test_on_a_cpu_it_holds_few_logits_and_threads_change_no_bit():
    *arrays, upstream = drawn(300, 2, 20_000)
    expected = both_passes(NAME, "cpu", arrays, upstream, threads=1)
    tracemalloc.start()
    try:
        found = both_passes(NAME, "cpu", arrays, upstream, threads=3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 300 * 20_000 / 4
    np.testing.assert_equal(found, expected)


def test_on_a_gpu_it_holds_a_sixteenth_of_the_logits():
    schedule = schedule_for(f"{NAME} backward")
    scratch = schedule.buffers[schedule.inputs + schedule.outputs :]
    assert max(x.size for x in scratch) == 4096 * 49_152 // 16


@pytest.mark.parametrize(
    ("rows", "width", "expected"), [(4096, 576, True), (4096, 4096, True), (64, 576, False)]
)
def test_it_is_taken_for_many_logits_at_any_width(rows, width, expected):
    layouts = (Layout(shape, "float32") for shape in [(rows, width), (width, 49_152), (rows,)])
    assert pays(*layouts) == expected
