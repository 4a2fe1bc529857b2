import numpy as np
import pytest
from kernel_passes import both_passes

from isolayer.kernels.machinery.tilings import TILINGS, Tiling

each_route = pytest.mark.parametrize("route", ["cpu", "interpret"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name in ("linear_recurrence", "linear_recurrence backward"):
        monkeypatch.setitem(TILINGS, name, Tiling(32, 1))


@np.errstate(all="ignore")
def by_steps(a, b, upstream):
    h, of_a, of_b = np.empty((3, *b.shape), np.float32)
    state = later = np.zeros_like(b[:, 0])
    for t in range(b.shape[1]):
        h[:, t] = state = a[:, t] * state + b[:, t]
    for t in reversed(range(b.shape[1])):
        of_b[:, t] = later + upstream[:, t]
        of_a[:, t], later = of_b[:, t] * (h[:, t - 1] if t else 0), of_b[:, t] * a[:, t]
    return h, of_a, of_b


def drawn(*shape):
    return np.random.default_rng(0).uniform(-1, 1, (3, *shape)).astype(np.float32)


def assert_agrees(route, a, b, upstream):
    found = both_passes("linear_recurrence", route, [a, b], upstream)
    np.testing.assert_allclose(found, by_steps(a, b, upstream), 1e-5, 1e-6)


@each_route
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 37, 1), (5, 3, 3), (2, 9, 11)])
def test_it_equals_the_steps(route, shape):
    assert_agrees(route, *drawn(*shape))


@each_route
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_what_is_not_finite_spreads_as_it_does_step_by_step(route, which, special):
    arrays = drawn(1, 9, 9)
    arrays[which, 0, range(9), range(9)] = special
    assert_agrees(route, *arrays)


@each_route
@pytest.mark.parametrize(("factor", "first"), [(1e30, 0), (1e-30, np.inf)])
def test_the_product_of_the_factors_may_leave_the_range_of_floats(route, factor, first):
    a, b = np.full((1, 40, 1), factor, np.float32), np.zeros((1, 40, 1), np.float32)
    b[0, 0] = first
    assert_agrees(route, a, b, b[:, ::-1].copy())


def test_threads_share_a_wide_sequence_and_change_no_bit():
    a, b, upstream = drawn(1, 700, 333)
    assert_agrees("cpu", a, b, upstream)
    np.testing.assert_array_equal(
        *(both_passes("linear_recurrence", "cpu", [a, b], upstream, count) for count in (1, 3))
    )
