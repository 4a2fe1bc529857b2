import numpy as np
import pytest
from frameworks import each_backend, each_framework, run, stored
from installed import jax, tf, torch
from specimens import Offset, shared_stack
from stream_holders import positions, stream_holder

from isolayer.backends import cast, lower, move, state
from isolayer.backends.runtime.models import places, runtime_of
from isolayer.layers import Dense, Sequential, TopK
from isolayer.spec import SpecError

X = np.linspace(-1, 1, 6).reshape(2, 3)
SPEC = Sequential([Offset(), Dense(3, 3), shared_stack(), TopK(k=2)])


def contents(model):
    return {path: stored(model, path).tobytes() for path in places(model)}


@each_framework
def test_a_cast_model_is_like_one_made_in_that_dtype(backend):
    original = lower(SPEC, backend, kernels="off")
    model, expected = cast(original, "bfloat16"), lower(SPEC, backend, dtype="bfloat16")
    assert (model is original) == (backend != "jax")
    assert contents(model) == contents(expected)
    assert model.layers[3]._manifest.dtype == "bfloat16"
    assert runtime_of(model).model_dtype(model.layers[3]) == model.layers[1].weight.dtype
    assert run(model, X).dtype.name == "bfloat16"


@each_framework
def test_a_cast_and_back_keeps_named_dtypes_and_constants(backend):
    model = cast(cast(lower(Offset(), backend), "bfloat16"), np.float32)
    assert contents(model) == contents(lower(Offset(), backend))
    assert state(model)["precise"].tolist() == [257]


@each_framework
def test_a_wider_float_gets_more_of_each_constant(backend):
    with jax.enable_x64():
        model = cast(lower(Offset(), backend), "float64")
        assert contents(model) == contents(lower(Offset(), backend, dtype="float64"))


def test_a_jax_cast_leaves_the_old_model_and_its_traces_alone():
    old, call = lower(TopK(k=1), "jax", kernels="off"), jax.jit(lambda model: model(X))
    assert call(old).dtype == "float32"
    assert (call(cast(old, "float16")).dtype, old(X).dtype) == ("float16", "float32")
    with pytest.raises(SpecError, match="jax_enable_x64"):
        cast(old, "float64")


def test_a_jax_constant_that_was_changed_or_traced_is_cast_as_it_is():
    model = lower(Offset(), "jax")
    doubled = cast(jax.tree.map(lambda x: x + x, model), "float16")
    np.testing.assert_allclose(doubled._constant_3, [0.2, 0.4, 0.6], rtol=1e-3)
    assert jax.jit(lambda model: cast(model, "float16"))(model)._constant_3.dtype == "float16"


def test_roles_survive_a_cast():
    model = cast(lower(Offset(), "tensorflow"), tf.float16)
    assert [(v.name, v.dtype) for v in model.trainable_variables] == [("weight:0", tf.float16)]
    assert len(model.variables) == 4
    assert cast(lower(Offset(), "torch"), torch.float16).weight.requires_grad


def test_the_reference_stays_float64():
    model = lower(SPEC, "numpy")
    before = contents(model)
    assert contents(cast(model, "float16")) == before


@each_backend
def test_only_a_float_will_do(backend):
    with pytest.raises(SpecError, match=r"dtype='int8'.*bfloat16"):
        cast(lower(Dense(1, 1), backend), "int8")


@each_backend
def test_a_stream_survives_a_cast_and_a_move(backend):
    device = {"jax": jax.devices()[0], "tensorflow": "CPU:0"}.get(backend, "cpu")
    model = move(cast(stream_holder(backend), "float16"), device)
    assert (positions(model), state(model)) == (positions(stream_holder("numpy")), {})
