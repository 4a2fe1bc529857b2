import tracemalloc

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import jax, tf, torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import Buffer, Layer, SpecError, Trainable, buffer, ops, shaped, trainable

PRODUCT = as_layer(ops.grouped_matmul, "... d", "g d n", "int[...]")
WEIGHTS = np.float32(np.random.default_rng(0).integers(-4, 5, (5, 3, 2)))


class Routed(Layer):
    weights: Trainable = trainable("5 3 2")
    ids: Buffer = buffer("12", dtype=int)

    @shaped("12 3")
    def forward(self, x):
        return ops.grouped_matmul(x, self.weights, self.ids)


def rows(*shape):
    return np.float32(np.random.default_rng(shape).integers(-4, 5, shape))


def by_copies(x, weights, ids):
    return np.einsum("...d,...dn->...n", x, weights[ids])


def test_its_blocks_have_room_for_any_ids():
    model, rng = lower(PRODUCT, "numpy"), np.random.default_rng(0)
    for count in range(24):
        # Each group but the first has one row more than a whole number of blocks.
        worst = np.append(np.arange(1, 5).repeat(count // 5 + 2), np.zeros(count, int))[:count]
        for ids in (worst, np.maximum(4 - np.arange(count), 0), rng.integers(-5, 5, count)):
            x = rows(count, 3)
            np.testing.assert_array_equal(model(x, WEIGHTS, ids), by_copies(x, WEIGHTS, ids))


@each_framework
@pytest.mark.parametrize("kernels", ["off", "require"])
@pytest.mark.parametrize("shape", [(), pytest.param((2, 0), marks=pytest.mark.slow)])
def test_one_row_or_none(backend, kernels, shape):
    x, ids = rows(*shape, 3), np.full(shape, -2)
    found = run(lower(PRODUCT, backend, kernels=kernels), x, WEIGHTS, ids)
    np.testing.assert_array_equal(found, by_copies(x, WEIGHTS, ids), strict=True)


@each_framework
@pytest.mark.parametrize(
    "kernels", ["off", "require", pytest.param("interpret", marks=pytest.mark.slow)]
)
def test_nothing_leaks_from_a_nan_or_from_an_id_out_of_range(backend, kernels):
    ids = np.array([0, 5, -6, 2**31 - 1, 1, -5, 2, -3, 3, 0, 0, 0])
    x, weights, upstream = rows(12, 3), WEIGHTS.copy(), rows(12, 2)
    x[1:5] = upstream[1:4] = weights[3:] = np.nan  # groups 0 and 2 are sound, and 4 has no row
    model = lower(Routed(weights, ids), backend, kernels=kernels)
    y, found = gradients(model, x, upstream, "aot_eager" if backend == "jax" else None)

    valid = np.flatnonzero((ids >= -5) & (ids < 5))
    expected, of_x, of_weights = np.full(y.shape, np.nan), np.zeros(x.shape), np.zeros((5, 3, 2))
    expected[valid] = by_copies(x[valid], weights, ids[valid])
    of_x[valid] = by_copies(upstream[valid], weights.mT, ids[valid])
    np.add.at(of_weights, ids[valid], x[valid, :, None] * upstream[valid, None])
    np.testing.assert_equal([y, found["x"], found["weights"]], [expected, of_x, of_weights])


def test_the_reference_copies_no_matrix_for_each_row():
    model, x, weights = lower(PRODUCT, "numpy"), np.ones((2000, 64)), np.ones((4, 64, 64))
    tracemalloc.start()
    try:
        assert (model(x, weights, np.arange(2000) % 4) == 64).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2000 * weights[0].nbytes / 4


def test_xla_compiles_it_for_any_number_of_rows():
    shapes = [([None, 3], tf.float32), ([5, 3, 2], tf.float32), ([None], tf.int64)]
    signature = [tf.TensorSpec(*each) for each in shapes]
    call = tf.function(lower(PRODUCT, "tensorflow"), input_signature=signature, jit_compile=True)
    for count in (2, 17):
        x, ids = rows(count, 3), np.arange(count) % 3 - 1
        np.testing.assert_array_equal(call(x, WEIGHTS, ids), by_copies(x, WEIGHTS, ids))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_an_export_takes_any_number_of_rows(backend):
    model = lower(PRODUCT, backend)
    if backend == "torch":
        given = torch.ones(12, 3), torch.tensor(WEIGHTS), torch.zeros(12, dtype=int)
        count = {0: torch.export.Dim("rows")}
        program = torch.export.export(model, given, dynamic_shapes=(count, None, count)).module()

        def call(*arrays):
            return program(*map(torch.tensor, arrays))
    else:
        [count] = jax.export.symbolic_shape("rows")
        shapes = [((count, 3), "float32"), (WEIGHTS.shape, "float32"), ((count,), "int32")]
        given = (jax.ShapeDtypeStruct(*each) for each in shapes)
        call = jax.export.export(jax.jit(lambda *arrays: model(*arrays)))(*given).call
    for count in (1, 3, 40):
        x, ids = rows(count, 3), np.arange(count) % 3 - 1
        np.testing.assert_array_equal(call(x, WEIGHTS, ids), by_copies(x, WEIGHTS, ids))


def test_ids_of_another_length_are_refused_at_the_call():
    model = lower(
        as_layer(ops.grouped_matmul, "r d", "g d n", "int[m]"), "torch", kernels="require"
    )
    with pytest.raises(SpecError, match="one id for each row"):
        model(rows(4, 3), WEIGHTS, [0])
