import io
import pickle
from typing import NamedTuple

import numpy as np
from frameworks import each_backend
from installed import jax, tf, torch

from isolayer.backends import lower
from isolayer.spec import Layer, child, ops, shaped

X = np.array([[1, 2, 3], [3, 6, 9]], np.float32)


class Moments(NamedTuple):
    mean: object
    var: object

    @property
    def second(self):
        return self.var + self.mean**2


class Describe(Layer):
    @shaped("batch 3")
    def forward(self, x):
        return Moments(ops.mean(x, 0), ops.var(x, 0))


class Totals(Layer):
    @child
    def describe(self):
        return Describe()

    @shaped("batch 3")
    def forward(self, x):
        def step(carry, row):
            return Moments(carry.mean + row, carry.var), None

        first = self.describe(x)
        return ops.scan(step, Moments(first.mean, first.second), x)[0]


@each_backend
def test_names_hold_in_a_parent_in_a_scan_and_in_the_result(backend):
    result = lower(Totals(), backend)(X)
    for each in (result, pickle.loads(pickle.dumps(result))):
        np.testing.assert_allclose([each.mean, each.var], [[6, 12, 18], [5, 20, 45]])


@each_backend
def test_a_model_may_have_the_name_of_its_result(backend):
    namesake = type("Moments", (Describe,), {})
    assert lower(namesake(), backend)(X).var.shape == (3,)


def test_pytorch_compiles_names_and_exports_a_plain_tuple():
    model, x = lower(Describe(), "torch"), torch.tensor(X)
    torch.compiler.reset()
    assert torch.compile(model, backend="aot_eager", fullgraph=True)(x).var.tolist() == [1, 4, 9]
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    assert torch.export.load(file).module()(x)[1].tolist() == [1, 4, 9]


def test_jax_exports_names():
    exported = jax.export.export(jax.jit(lower(Describe(), "jax").forward))(X)
    assert jax.export.deserialize(exported.serialize()).call(X).var.tolist() == [1, 4, 9]


def test_tensorflow_traces_names():
    assert tf.function(lower(Describe(), "tensorflow"))(X).var.numpy().tolist() == [1, 4, 9]
