import sys

import numpy as np
import pytest
import tensorflow as tf
from specimens import Centre, Classifier, Offset, sparse_network

from isolayer.backends import lower, move
from isolayer.backends.runtime import arguments
from isolayer.backends.tensorflow import BACKEND, runtime
from isolayer.layers import Dense, TopK
from isolayer.spec import Buffer, Layer, SpecError, buffer, init, ops, shaped

X = np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4)


def test_roles_are_tensorflows_own():
    model = lower(Offset(), "tensorflow")
    assert isinstance(model, tf.Module)
    assert [variable.name for variable in model.trainable_variables] == ["weight:0"]
    assert len(model.non_trainable_variables) == 3
    assert model.order.dtype == tf.int64  # an int32 variable would stay on the host


@pytest.mark.parametrize("jit_compile", [False, True])
def test_unknown_sizes(jit_compile, caplog):
    model = lower(sparse_network(), "tensorflow")
    signature = [tf.TensorSpec([None, None, 4])]
    compiled = tf.function(model, input_signature=signature, jit_compile=jit_compile)
    for x in (X[None], X[:, None], X[:0, None]):
        np.testing.assert_allclose(compiled(x), model(x), atol=1e-6)
    assert "AutoGraph" not in caplog.text


def test_sizes_that_are_tensors():
    model = lower(Classifier(4), "tensorflow")

    @tf.function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([], tf.int32)])
    def strongest(x, count):
        return model.strongest(x, count=count)

    np.testing.assert_allclose(strongest(X, 2), model.strongest(X, count=2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="k is above"):
        strongest(X, 5)


class Rows(Layer):
    rows: Buffer = buffer("4", default=init.zeros)

    @shaped("time")
    def forward(self, x, at: int = 2):
        self.rows.assign(ops.dynamic_update_slice(self.rows, x, at))
        return self.rows.sum()


@pytest.mark.promises
@pytest.mark.parametrize("is_saved", [False, True])
def test_xla_refuses_a_write_that_does_not_fit(is_saved, tmp_path):
    signature, holder = [tf.TensorSpec([None])], tf.Module()
    holder.model = model = lower(Rows(), "tensorflow")
    holder.write = lambda x: model(x)
    if is_saved:
        holder.write = tf.function(holder.write, signature)
        tf.saved_model.save(holder, tmp_path)
        holder = tf.saved_model.load(tmp_path)
    write = tf.function(lambda x: holder.write(x), signature, jit_compile=True)
    assert write([1.0, 2.0]) == 3
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused_Rows"):
        write([5.0, 6.0, 7.0])
    assert holder.model.rows.numpy().tolist() == [0, 0, 1, 2]


@pytest.mark.promises
def test_xla_refuses_a_start_that_is_given_as_a_tensor():
    write = tf.function(lower(Rows(), "tensorflow"), jit_compile=True)
    assert write(tf.ones(2), tf.constant(2)) == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="refused_Rows"):
        write(tf.ones(2), tf.constant(3))


def test_an_unknown_rank_is_refused():
    with pytest.raises(SpecError, match="unknown number of axes"):
        tf.function(lower(TopK(k=1), "tensorflow")).get_concrete_function(tf.TensorSpec(None))


def test_assignments_in_a_compiled_function():
    model = lower(Centre(4), "tensorflow")
    y = tf.function(model, jit_compile=True)(X, training=True)
    np.testing.assert_allclose(y, np.broadcast_to(-X.sum(0) / 8, X.shape), atol=1e-7)
    assert model.calls == 1


def test_a_missing_device_is_refused():
    with pytest.raises(SpecError, match=r"no device 'CPU:7'.*CPU:0"):
        move(lower(Offset(), "tensorflow"), "CPU:7")


def test_the_reserved_names_are_complete():
    assert {
        name for name in dir(tf.Module()) if not name.startswith("_")
    } <= BACKEND.dialect.reserved


def test_autograph_leaves_accept_alone(monkeypatch):
    model, callers = lower(Dense(4, 2), "tensorflow"), []

    def check_shape(*given):
        callers.append(sys._getframe(1).f_code)

    monkeypatch.setattr(arguments, "check_shape", check_shape)
    tf.function(model)(X)
    assert callers == [runtime.accept.__code__]
