import numpy as np
import pytest
from launches import scheduled

from isolayer.kernels.machinery.groups.cpu import grouped
from isolayer.kernels.machinery.groups.gpu import grouping
from isolayer.kernels.machinery.interpreter import interpret

LIMITS = np.iinfo(np.int64)


def in_triton(ids, count):
    """The kernel's one result has the shape of `ids`, so each array takes its place in turn."""

    def filling(name):
        def launch(ids, out):
            found = grouping(ids, count)
            scratch = getattr(found, name)
            for each in found.launches:
                each.arrays[:] = [out if x is scratch else x for x in each.arrays]
            launch.size = scratch.size
            if name == "starts":
                found.launches[-1].__dict__["zeroed"] = [out]
            return found.launches

        return interpret(scheduled(launch, ids), [ids])[0][: launch.size]

    return filling("starts"), filling("order")


@pytest.mark.parametrize("group", [grouped, in_triton])
@pytest.mark.parametrize(
    ("entries", "count"),
    [(1, 0), (2, 1), (150, 16), (300, 290), pytest.param(40_000, 5, marks=pytest.mark.slow)],
)
def test_it_is_a_stable_sort_with_what_is_out_of_range_last(group, entries, count):
    ids = np.random.default_rng(0).integers(-count - 2, count + 2, entries)
    ids[5:9] = np.array([LIMITS.min, LIMITS.max, 2**32, -(2**32)])[: len(ids[5:9])]
    keys = np.where((ids >= -count) & (ids < count), ids % max(count, 1), count)
    starts, order = group(ids, count)
    np.testing.assert_array_equal(order, np.argsort(keys, stable=True))
    np.testing.assert_array_equal(starts, np.searchsorted(np.sort(keys), np.arange(count + 1)))


@pytest.mark.parametrize(
    ("first", "last", "starts"),
    [(0, 2, [0, 30, 30, 60]), (-1, 2, [0, 29, 29, 60]), (0, 3, [0, 30, 30, 59])],
)
def test_ids_that_ascend(first, last, starts):
    ids = np.array([first, *[0] * 29, *[2] * 29, last])
    found, order = grouped(ids, 3)
    assert found.tolist() == starts
    np.testing.assert_array_equal(order, np.argsort(np.where(ids < 0, 2, ids), stable=True))
