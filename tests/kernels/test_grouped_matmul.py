import numpy as np
import pytest
from kernel_passes import both_passes

from isolayer.kernels.grouped_matmul import cpu, pays
from isolayer.kernels.machinery.bound import Context, Layout
from isolayer.kernels.machinery.tilings import TILINGS, Tiling

NAME = "grouped_matmul"
each_route = pytest.mark.parametrize("route", ["cpu", "interpret"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that every loop turns."""
    monkeypatch.setattr(cpu, "_LONGEST", 8)
    for name in (NAME, f"{NAME} backward"):
        monkeypatch.setitem(TILINGS, name, Tiling(16, 1))


@np.errstate(all="ignore")
def row_by_row(x, weights, ids, upstream):
    y, of_x, of_weights = (
        np.full(upstream.shape, np.nan),
        np.zeros(x.shape),
        np.zeros(weights.shape),
    )
    for row, group in enumerate(ids.tolist()):
        if -len(weights) <= group < len(weights):
            y[row], of_x[row] = x[row] @ weights[group], weights[group] @ upstream[row]
            of_weights[group] += np.outer(x[row], upstream[row])
    return y, of_x, of_weights


def drawn(ids, groups, n_in, n_out):
    """Short fractions, so that every sum is exact."""
    rng, shapes = (
        np.random.default_rng(0),
        [(len(ids), n_in), (groups, n_in, n_out), (len(ids), n_out)],
    )
    x, weights, upstream = (np.float32(rng.integers(-4, 5, shape) / 4) for shape in shapes)
    return x, weights, rng.permutation(ids), upstream


def assert_agrees(route, *arrays):
    found = both_passes(NAME, route, arrays[:3], arrays[3])
    for got, expected in zip(found, row_by_row(*arrays), strict=True):
        np.testing.assert_array_equal(got, expected)


@each_route
@pytest.mark.parametrize(
    ("counts", "n_in", "n_out"),
    [
        ([1], 1, 1),
        ([0, 33, 1, 0, 16], 17, 19),
        ([16, 16, 0], 2, 3),
        ([15, 1, 0, 0, 17, 0, 2], 3, 2),
    ],
)
def test_it_equals_a_loop_over_the_rows(route, counts, n_in, n_out):
    assert_agrees(route, *drawn(np.repeat(range(len(counts)), counts), len(counts), n_in, n_out))


@each_route
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("in_range", [[], [-3, -1, 2, 0]])
def test_ids_out_of_range_read_nothing_even_if_all_are(route, dtype, in_range):
    limits = np.iinfo(dtype)
    wild = [3, -4, 19, limits.min, limits.max, limits.max // 2 + 2] * 3
    x, weights, ids, upstream = drawn(np.array(wild + in_range, dtype), 3, 2, 5)
    x[~np.isin(ids, in_range)] = upstream[~np.isin(ids, in_range)] = np.nan
    assert_agrees(route, x, weights, ids, upstream)


@each_route
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row_or_group(route, special):
    x, weights, ids, upstream = drawn(np.repeat([0, 1, 2, 3], 3), 5, 3, 2)
    weights[[0, 4], 1, 1] = x[np.argmax(ids == 1), 0] = upstream[np.argmax(ids == 2), 0] = special
    assert_agrees(route, x, weights, ids, upstream)


def test_threads_repeat_their_bits_and_warn_of_no_overflow():
    rng = np.random.default_rng(0)
    x, weights, upstream = (
        rng.standard_normal(s, "f4") for s in [(900, 128), (3, 128, 128), (900, 128)]
    )
    arrays = [x, weights, rng.choice(3, 900, p=[0.8, 0.1, 0.1])]
    x[arrays[2] == 2] = 3e38
    first, *others = (both_passes(NAME, "cpu", arrays, upstream, threads) for threads in (1, 3, 3))
    np.testing.assert_equal(others, [first, first])
    np.testing.assert_allclose(first[2][:2], row_by_row(*arrays, upstream)[2][:2], 0, 1e-3)


@pytest.mark.parametrize(
    ("rows", "weights", "expected"),
    [
        (8192, (16, 512, 1024), True),
        (2, (16, 512, 1024), True),
        (64, (4, 16, 32), False),
        (8192, (1024, 16, 32), False),
    ],
)
def test_a_cpu_takes_it_unless_the_groups_are_small(rows, weights, expected):
    layouts = [Layout(shape, "float32") for shape in [(rows, weights[1]), weights, (rows,)]]
    assert pays(*layouts, context=Context("cpu", True, 1)) == expected
    assert pays(*layouts, context=Context("gpu", True, 1))
