"""The segment ops at their edges: on each backend, eager and compiled, with kernels and without."""

import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run, tensor, to_numpy
from installed import jax, tf, torch

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError, ops

inf, nan, LOWEST = np.inf, np.nan, float(np.finfo(np.float32).min)
# By segment: a tie, nothing, a NaN, both infinities, only -inf, and the lowest finite number.
X = [2, nan, 2, -1, 1, inf, -inf, -inf, -inf, LOWEST, -inf, nan, inf, 9]
IDS = [0, 2, -6, 0, 2, 3, 3, 4, -2, 5, 5, 6, -7, 2**31 - 1]
SHARE = 1 / (2 + np.exp(-3))
EXPECTED = {
    ops.segment_sum: [3, 0, nan, nan, -inf, -inf],
    ops.segment_mean: [1, 0, nan, nan, -inf, -inf],
    ops.segment_max: [2, 0, nan, inf, -inf, LOWEST],
    ops.segment_softmax: [SHARE, nan, SHARE, 1 - 2 * SHARE, *[nan] * 5, 1, 0, 0, 0, 0],
}
slow = pytest.mark.slow
each_mode = pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=slow)])


def all_four(x, ids, like):
    return tuple(op(x, ids, like.shape[0]) for op in EXPECTED)


def compiled(backend, function):
    if backend == "torch":
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True)
    return jax.jit(function) if backend == "jax" else tf.function(function, jit_compile=True)


def results(backend, is_compiled, x, ids, count, shapes=("k ...", "int[k]"), **options):
    model = lower(as_layer(all_four, *shapes, "n"), backend, **options)
    if not is_compiled:
        return run(model, x, ids, np.zeros(count))
    arrays = np.float32(x), np.int32(ids), np.zeros(count, np.float32)
    found = compiled(backend, lambda *xs: model(*xs))(*(tensor(backend, x) for x in arrays))
    return to_numpy(model, tuple(found))


@each_mode
@pytest.mark.parametrize("backend", ["torch", "tensorflow", pytest.param("jax", marks=slow)])
def test_special_values_and_wild_ids(backend, is_compiled):
    found = results(backend, is_compiled, X, IDS, 6)
    for got, expected in zip(found, EXPECTED.values(), strict=True):
        np.testing.assert_allclose(got, expected, 1e-6)


def test_the_reference_gives_those_too():
    for got, expected in zip(results("numpy", False, X, IDS, 6), EXPECTED.values(), strict=True):
        np.testing.assert_allclose(got, expected, 1e-6)


@slow
@each_framework
@pytest.mark.parametrize("kernels", ["require", "interpret"])
def test_the_softmax_kernel_gives_those_too(backend, kernels):
    found = results(backend, False, X, IDS, 6, kernels=kernels)[-1]
    np.testing.assert_allclose(found, EXPECTED[ops.segment_softmax], 1e-6)


@slow
@each_framework
@each_mode
@pytest.mark.parametrize(
    ("shape", "count"), [((0, 2), 3), ((0, 2), 0), ((2, 2), 0), ((2, 0), 3), ((2, 3, 0), 1)]
)
def test_empty_inputs_give_zeros(backend, is_compiled, shape, count):
    *reduced, shares = results(backend, is_compiled, np.ones(shape), np.zeros(shape[0], int), count)
    assert [y.shape for y in reduced] == [(count, *shape[1:])] * 3
    assert shares.shape == shape
    assert not any(y.any() for y in (*reduced, shares))


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(b, marks=slow) for b in ("jax", "tensorflow"))]
)
def test_ints_stay_exact_and_a_mean_of_them_is_a_float(backend):
    x, ids, shapes = [-(2**30) - 1, -3, 5, 2**24 + 1], [0, 0, 9, 2], ("int[k]", "int[k]")
    total, mean, largest, _ = results(backend, False, x, ids, 3, shapes)
    assert total.tolist() == [-(2**30) - 4, 0, 2**24 + 1]
    assert largest.tolist() == [-3, 0, 2**24 + 1]
    np.testing.assert_allclose(mean, [-(2**29), 0, 2**24], 1e-6)


@slow
@each_framework
@each_mode
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_floats_add_up_in_float32(backend, is_compiled, dtype):
    """A 16-bit sum stalls at 2,048 or 256, and float16 cannot hold the second column's."""
    x, ids = np.tile([1, 32], (4096, 1)), np.zeros(4096, int)
    total, mean, largest, shares = results(backend, is_compiled, x, ids, 1, dtype=dtype)
    assert (total[0, 0], mean.tolist(), largest.tolist()) == (4096, [[1, 32]], [[1, 32]])
    assert (shares.astype(float) == 2**-12).all()


@slow
@each_framework
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_ties_share_the_gradient_and_dropped_rows_get_none(backend, compiler):
    ids = [0, 0, 0, 0, 1, 1, 2, 2, 4, -5]
    model = lower(as_layer(lambda x: ops.segment_max(x, ids, 4), "10"), backend)
    x = [3, 3, 1, 3, inf, 0, -inf, -inf, 7, nan]
    slopes = gradients(model, x, [6, 5, 4, 3], compiler)[1]["x"]
    assert slopes.tolist() == [2, 2, 0, 2, 5, 0, 2, 2, 0, 0]


@slow
@each_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_compiler_that_computes_the_entries_twice_still_finds_each_winner(backend, dtype):
    ids = np.random.default_rng(0).permutation(600) % 100

    def largest(x, shift):
        return ops.segment_max(ops.tanh(x * 1.37) * x + 0.3 * x * x + shift, ids, 100)

    model = lower(as_layer(largest, "600 7", "600 7"), backend, dtype=dtype)
    x = tensor(backend, np.random.default_rng(1).normal(size=(600, 7)).astype(np.float32))
    if backend == "torch":
        shift = torch.zeros_like(x, requires_grad=True)
        [slopes] = torch.autograd.grad(compiled(backend, model)(x, shift).sum(), shift)
    elif backend == "jax":
        slopes = jax.jit(jax.grad(lambda shift, x: model(x, shift).sum()))(0 * x, x)
    else:

        def step(x, shift):
            with tf.GradientTape() as tape:
                tape.watch(shift)
                y = model(x, shift)
            return tape.gradient(y, shift)

        slopes = compiled(backend, step)(x, 0 * x)
    np.add.at(totals := np.zeros((100, 7)), ids, np.asarray(slopes))
    np.testing.assert_allclose(totals, 1, 0.01)


@each_backend
def test_lists_of_unequal_length_are_refused_at_the_call(backend):
    model = lower(as_layer(lambda x, ids: ops.segment_sum(x, ids, 2), "m 3", "int[n]"), backend)
    with pytest.raises(SpecError, match="one id for each entry"):
        model(np.ones((4, 3)), [0, 1, 1])
