import numpy as np
import pytest
from frameworks import each_backend, each_framework, run

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops


def by_steps(a, b, axis):
    a, b = (np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(a, b))
    h, states = 0, np.empty(b.shape)
    for t in range(len(b)):
        states[t] = h = a[t] * h + b[t]
    return np.moveaxis(states, 0, axis)


@each_backend
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_of_any_length_with_a_broadcast(backend, axis):
    spec = as_layer(lambda a, b: ops.linear_recurrence(a, b, axis), "n 1", "m n k")
    model, rng = lower(spec, backend, kernels="require"), np.random.default_rng(0)
    for shape in (2, 3, 5), (2, 0, 5):
        a, b = rng.normal(size=(shape[1], 1)), rng.normal(size=shape)
        found = run(model, a, b)
        assert found.shape == shape
        np.testing.assert_allclose(found, by_steps(a, b, axis), 1e-5, 1e-5)


@each_framework
@pytest.mark.parametrize("kernels", ["off", "require"])
def test_sixteen_bit_floats_are_carried_in_float32(backend, kernels):
    spec = as_layer(lambda b: ops.linear_recurrence(1, b, 0), "time")
    model = lower(spec, backend, dtype="float16", kernels=kernels)
    assert run(model, np.array([2048, 1, 1, 1, 1], np.float16))[-1] == 2052
