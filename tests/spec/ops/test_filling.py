"""An array that is filled in keeps the gradients of its entries."""

import numpy as np
import pytest
from frameworks import each_framework, gradients

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError, ops


def filled(d):
    idx, out = ops.argsort(d), ops.zeros(6)
    for i in range(2):
        out[i] = d[idx[i]]
    out[3:] = 10 * d[:3]
    out[out > 25] = d[3]
    return out


@each_framework
def test_by_a_loop_a_slice_and_a_mask(backend):
    y, found = gradients(lower(as_layer(filled, "4"), backend), [3, 1, 2, 7], np.arange(1, 7))
    assert y.tolist() == [1, 2, 0, 7, 10, 20]
    assert found["x"].tolist() == [0, 1 + 50, 2 + 60, 4]


@pytest.mark.parametrize("turns", [lambda d: range(d.shape[0]), lambda d: range(len(d)), iter])
def test_a_loop_over_a_run_time_size_shows_the_take_form(turns):
    with pytest.raises(SpecError, match=r"out = ops\.take\(d, idx, axis=0\)"):
        lower(as_layer(lambda d: [d[i] for i in turns(d)], "n"), "numpy")
