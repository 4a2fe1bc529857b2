import pytest
from frameworks import each_backend
from installed import jax, torch
from specimens import Scale, shared_stack

from isolayer.backends import lower, native
from isolayer.layers import Dense, MaskedDense, Sequential
from isolayer.spec import init, ops

MASKED = """\
MaskedDense(
  n_in=2, n_out=3, activation='relu', bias=None
  mask: buffer bool[2, 3]
  weight: trainable float64[2, 3], masked by mask
)"""
SHARED = """\
Sequential(
  (layers.0): Scale(weight: trainable float32[])
  (layers.2): Sequential(
    (layers.0): shared with layers.0
  )
)"""


@each_backend
def test_a_layer_reads_the_same_everywhere(backend):
    arguments = {"mask": init.ones, "activation": "relu", "bias": None}
    with jax.enable_x64():
        assert repr(lower(MaskedDense(2, 3, **arguments), backend, dtype="float64")) == MASKED
        assert repr(native(MaskedDense, backend)(2, 3, **arguments, dtype="float64")) == MASKED


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "numpy"])
def test_children_and_sharing(backend):
    scale = Scale()
    text = repr(lower(Sequential([scale, ops.relu, Sequential([scale])]), backend))
    assert text.replace("float64", "float32").replace("SequentialOfScale", "Sequential") == SHARED


def test_it_nests_in_a_module_of_pytorchs():
    text = repr(torch.nn.Sequential(lower(shared_stack(), "torch")))
    assert "Scale(weight: trainable float32[])" in text
    assert "\n    layers.1.layers.1: shared with layers.0\n" in text
    assert "\n        layers.1: shared with layers.0\n" in text


def test_a_jax_leaf_may_be_anything():
    model = lower(Sequential([Dense(2, 3)]), "jax")
    seen = []
    shapes = jax.eval_shape(lambda model: seen.append(repr(model)) or model, model)
    assert seen == [repr(shapes)] == [repr(model)]
    for leaf, text in [(None, "None"), ("frozen", "'frozen'"), (object(), "<object")]:
        assert f"bias: trainable {text}" in repr(jax.tree.map(lambda _, x=leaf: x, model))
    hollow = jax.tree.map(lambda _: 0, model, is_leaf=lambda node: isinstance(node, list))
    assert repr(hollow) == "Sequential(\n  (layers.0): None\n)"
