import numpy as np
import pytest
import torch
from rows import awkward

from isolayer.backends.torch import functions, private
from isolayer.spec.ops.sorting import ARGSORT


def test_any_device_but_the_cpu_sorts_integers():
    class Watching(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "sort" in str(op):
                sorted_dtypes.append(args[0].dtype)
            return op(*args, **(kwargs or {}))

    sorted_dtypes, x = [], torch.empty(5000, dtype=torch.float64, device="meta")
    with Watching():
        functions.argsort(x, 0)
        functions.top_indices(x, 3)
    assert sorted_dtypes == [torch.int64] * 2


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_those_integers_are_in_the_order_of_every_backend(dtype, descending):
    x = awkward((2, 5000), dtype)
    found = functions.argsort(functions._ranks(torch.tensor(x)), -1, descending)
    np.testing.assert_array_equal(found, ARGSORT.numpy(x.astype(float), -1, descending))
