import numpy as np
import pytest
from frameworks import each_backend, run

from isolayer import Layer, lower, ops, shaped
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError

X = np.arange(1.0, 5.0, dtype=np.float32)
NAN = np.nan


class Window(Layer):
    @shaped("n", "int[]")
    def forward(self, x, at):
        y = ops.copy(x)
        y[at : at + 2] = [7, 8]
        return x[at : at + 2], y

    @shaped("n")
    def by_sizes(self, x, at: int, length: int):
        part = ops.dynamic_slice(x, at, length)
        return part, ops.dynamic_update_slice(x, -part, at)


@each_backend
def test_a_tensor_start_is_never_clamped(backend):
    model = lower(Window(), backend)
    for at, read, written in [
        (1, [2, 3], [1, 7, 8, 4]),
        (3, [4, NAN], [1, 2, 3, 7]),
        (-1, [NAN, 1], [8, 2, 3, 4]),
        (-3, [NAN, NAN], X),
        (2**31 - 1, [NAN, NAN], X),
    ]:
        found = run(model, X, np.array(at))
        np.testing.assert_array_equal(found[0], read)
        np.testing.assert_array_equal(found[1], written)


@each_backend
def test_a_size_that_does_not_fit_is_an_error(backend):
    model = lower(Window(), backend)
    part, whole = run(model, X, 1, 3, method="by_sizes")
    assert (part.tolist(), whole.tolist()) == ([2, 3, 4], [1, -2, -3, -4])
    with pytest.raises(SpecError, match="do not fit in an axis"):
        model.by_sizes(X, 2, 3)


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        (lambda x, i: x[2 * i : 2 * (i + 1)], [3, 4]),
        (lambda x, i: x[i - 1 : i], [1]),
        (lambda x, i: x[-i + 2 : x.shape[0] // 2 + 2 - i], [2, 3]),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_bounds_may_be_any_sums_that_differ_by_a_size(backend, cut, expected):
    assert run(lower(as_layer(cut, "n", "int[]"), backend), X, np.array(1)).tolist() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: x[:i], r"Write x\[at : at \+ n\]"),
        (lambda x, i: x[i : 2 * i], "depend on a tensor's value"),
        (lambda x, i: x[i : i * i + 1], "depend on a tensor's value"),
        (lambda x, i: x[i : i + 4 : 2], "no step"),
        (lambda x, i: x[i + 1 : i], "the size -1 is negative"),
        (lambda x, i: x[x[0] : x[0] + 1], "must be one int"),
        (lambda x, i: ops.dynamic_slice(x, i[None], 1), "take_along_axis"),
        (lambda x, i: ops.dynamic_slice(x, 3, 2), "2 entries from position 3 on do not fit"),
        (lambda x, i: ops.dynamic_update_slice(x, x[:1], -1), "do not fit"),
        (lambda x, i: ops.dynamic_update_slice(x, x[None], i), "equal on every axis but 0"),
    ],
)
def test_a_bad_slice_names_its_fix(call, message):
    with pytest.raises(SpecError, match=message):
        lower(as_layer(call, "4", "int[]"), "numpy")
