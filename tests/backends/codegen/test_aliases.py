import numpy as np
import pytest
from installed import torch

from isolayer.backends import lower
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.layers import Dense, Embedding, Flatten
from isolayer.spec import Layer, buffer, child, init, ops, shaped, static, trainable
from isolayer.spec.tracing.tracer import trace

# Most of these leave some trainable unused.
pytestmark = pytest.mark.filterwarnings("ignore::isolayer.spec.GradientWarning")


class Prior(Layer):
    result: object = static()
    mean: object = trainable("2 4", default=init.ones)
    level: object = buffer("4", default=init.ones)

    @child
    def flatten(self):
        return Flatten()

    @child
    def dense(self):
        return Dense(4, 4)

    @shaped("batch 4")
    def forward(self, x):
        return self.result(self, x)


VIEWS = {
    "field": lambda self, x: self.mean,
    "buffer": lambda self, x: ops.copy(self.level),
    "constant": lambda self, x: ops.asarray(np.arange(4.0)),
    "child's field": lambda self, x: self.dense.bias,
    "transpose and slice": lambda self, x: self.mean.T[1:],
    "reshape": lambda self, x: ops.reshape(self.mean, -1),
    "broadcast": lambda self, x: ops.broadcast_to(self.level, x.shape),
    "cast": lambda self, x: ops.astype(self.mean, "float32"),
    "stopped": lambda self, x: ops.stop_gradient(self.mean),
    "einsum": lambda self, x: ops.einsum("ij->ji", self.mean),
    "split": lambda self, x: ops.split(self.mean, 2)[1],
    "through a child": lambda self, x: self.flatten(self.mean),
    "carry": lambda self, x: ops.scan(lambda carry, row: (carry, row), self.level, x)[0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_an_output_is_not_the_models_memory(name):
    model, x = lower(Prior(VIEWS[name]), "torch"), torch.ones(1, 4)
    expected = model(x).detach().clone()
    model(x).detach().add_(1)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("spec", [Embedding(3, 2), Prior(lambda self, x: self.dense(self.mean))])
def test_a_new_array_is_not_copied_again(spec):
    assert "clone" not in print_file({"Model": trace(spec)}, find_backend("torch").dialect).source
