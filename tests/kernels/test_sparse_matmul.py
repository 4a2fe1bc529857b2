import numpy as np
import pytest
from kernel_passes import both_passes

N_OUT = 2048  # of its workload
LIMITS = np.iinfo(np.int64)


def drawn(rows, n_in, count, dtype="float32"):
    """Quarters, so that every sum is exact."""
    rng = np.random.default_rng(0)
    shapes = (rows, n_in), count, (rows, N_OUT)
    x, values, upstream = ((rng.integers(-8, 9, each) / 4).astype(dtype) for each in shapes)
    ends = [rng.integers(-n - 2, n + 2, count) for n in (n_in, N_OUT)]
    ends[0][: count // 3], ends[1][-count // 3 :] = 1, 7  # very uneven, and with repeats
    ends[0][::7], ends[1][3::11] = LIMITS.min, LIMITS.max
    ends[0][5::13], ends[1][6::17] = 2**32, -(2**32)
    return [x, values, *ends], upstream


@np.errstate(all="ignore")
def one_by_one(x, values, rows, columns, upstream):
    y, of_x, of_values = np.zeros_like(upstream), np.zeros_like(x), np.zeros_like(values)
    for at, (i, j) in enumerate(zip(rows, columns, strict=True)):
        if -x.shape[1] <= i < x.shape[1] and -N_OUT <= j < N_OUT:
            y[:, j] += values[at] * x[:, i]
            of_x[:, i] += values[at] * upstream[:, j]
            of_values[at] = (x[:, i] * upstream[:, j]).sum()
    return y, of_x, of_values


def assert_agrees(route, arrays, upstream):
    found = both_passes("sparse_matmul", route, arrays, upstream)
    for got, expected in zip(found, one_by_one(*arrays, upstream), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "size", [(1, 2, 2), (4, 9, 99), (5, 3, 1), (33, 70, 301), (67, 300, 20_000)]
)
def test_on_the_cpu(size):
    assert_agrees("cpu", *drawn(*size))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["cpu", "interpret"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_past_one_block_of_rows(route, dtype):
    assert_agrees(route, *drawn(67, 19, 150, dtype))


@pytest.mark.parametrize(
    ("route", "rows"),
    [("cpu", 2), ("cpu", 9), pytest.param("interpret", 2, marks=pytest.mark.slow)],
)
def test_a_nan_follows_only_the_connections_that_exist(route, rows):
    arrays, upstream = drawn(rows, 9, 60)
    arrays[0][0, [0, 8]] = arrays[1][::7] = upstream[1, [0, -1]] = np.nan
    assert_agrees(route, arrays, upstream)


def test_the_number_of_threads_changes_no_bit():
    (x, *others), upstream = drawn(67, 300, 20_000)
    one, three = (
        both_passes("sparse_matmul", "cpu", [x / 3, *others], upstream / 7, n) for n in (1, 3)
    )
    assert all(map(np.array_equal, one, three))
