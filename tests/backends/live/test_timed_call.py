import numpy as np
import pytest
from frameworks import each_framework, to_numpy
from installed import needs

from isolayer import layers, lower
from isolayer.backends.live.timed_call import MethodCall
from isolayer.backends.registry import find_backend
from isolayer.spec import Layer, Trainable, ops, shaped, trainable


class Mixed(Layer):
    scale: Trainable = trainable("", default=2.0)
    unused: Trainable = trainable("", default=1.0)

    @shaped("n", "int[m]")
    def pick(self, x, *, at, count: int):
        y = self.scale * x[at][:count] + (100 if self.training else 0)
        return y, ops.argmax(x, 0), x


def call_of(backend, backward, compiled, training=False):
    model, make = lower(Mixed(), backend), find_backend(backend).timed_call
    arrays = {"x": np.array([1, 2, 4], np.float32), "at": np.array([2, 0, 1])}
    call = MethodCall("pick", arrays, {"count": 2}, training)
    return model, make(make.work_of(model, call, backward), compiled)


@each_framework
@pytest.mark.filterwarnings("ignore::isolayer.spec.GradientWarning")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_call_gives_the_first_result_or_the_sum_of_the_floats(backend, compiled):
    model, forward = call_of(backend, False, compiled)
    assert to_numpy(model, forward()).tolist() == [8, 2]
    model, backward = call_of(backend, True, compiled, training=True)
    assert to_numpy(model, backward()) == 210 + 7


def test_on_jax_the_memory_is_what_the_compiled_program_needs():
    needs("jax")
    make, model = find_backend("jax").timed_call, lower(layers.Dense(4, 250), "jax")
    call = MethodCall("forward", {"x": np.ones((1000, 4), np.float32)}, {}, False)
    work = make.work_of(model, call, backward=False)
    assert 1e6 <= make(work, compiled=True).peak_on_gpu() < 3e6
    assert make(work, compiled=False).peak_on_gpu() is None
