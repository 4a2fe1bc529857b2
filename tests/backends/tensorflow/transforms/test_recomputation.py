"""These also fail when `tf.recompute_grad`, or how a traced function captures, changes."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from catalogue import Gate
from specimens import shared_centre

from isolayer.backends import lower, state
from isolayer.backends.tensorflow import transforms
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import BatchNorm, Dropout, Sequential
from isolayer.spec import SpecError, ops

slow = pytest.mark.slow
ONES = tf.ones((16, 16))
NOISE = as_layer(lambda x: x * ops.random.normal(x.shape) * ops.random.uniform(x.shape), "...")


def training(model):
    return lambda x: model(x, training=True)


def step(call, x, variables=()):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = call(x)
    tape.gradient(y, x)  # so that the second pass runs twice
    return [y, *tape.gradient(y, [x, *variables])]


def traced(function, **options):
    return tf.function(function, autograph=False, **options)


MANNERS = {
    "eager": lambda call, *given: step(call, *given),
    "tape inside": lambda call, *given: traced(lambda: step(call, *given))(),
    "tape around": lambda call, *given: step(traced(call), *given),
    "xla": lambda call, *given: traced(lambda: step(call, *given), jit_compile=True)(),
}
each_manner = pytest.mark.parametrize(
    "manner", [m if m in ("eager", "tape inside") else pytest.param(m, marks=slow) for m in MANNERS]
)


@each_manner
def test_the_second_pass_repeats_the_draws(manner):
    block = tf.recompute_grad(training(lower(Sequential([Dropout(0.5), NOISE]), "tensorflow")))
    nested = tf.recompute_grad(lambda x: block(x) - block(x))
    y, slope = MANNERS[manner](nested, ONES)
    assert 0.1 < np.mean(y == 0) < 0.4  # the two calls drop different entries
    np.testing.assert_allclose(slope, y, 1e-5, 1e-6)


@each_manner
@pytest.mark.parametrize(
    ("spec", "width"),
    [
        (Sequential([Dropout(0.25), BatchNorm(4), Gate(4)]), 4),
        pytest.param(shared_centre(), 3, marks=slow),
    ],
)
def test_buffers_and_streams_end_as_after_one_pass(manner, spec, width):
    model, plain = (lower(spec, "tensorflow", random="portable") for _ in range(2))
    x = tf.constant(np.random.default_rng(0).normal(size=(8, width)), tf.float32)
    block, usual = tf.recompute_grad(training(model)), training(plain)
    got = MANNERS[manner](lambda x: block(block(x)), x, model.trainable_variables)
    expected = step(lambda x: usual(usual(x)), x, plain.trainable_variables)
    got += [*state(model).values(), model(x, training=True)]
    expected += [*state(plain).values(), plain(x, training=True)]
    for pair in zip(got, expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-4)


def test_what_was_read_goes_with_its_tape():
    block = tf.recompute_grad(training(lower(Dropout(0.5), "tensorflow")))
    before = len(transforms._READS)
    for _ in range(5):
        step(block, ONES)
    gc.collect()
    block(ONES)
    assert len(transforms._READS) <= before + 1


@pytest.mark.parametrize("spec", [Dropout(0.5), pytest.param(BatchNorm(16), marks=slow)])
@pytest.mark.parametrize("manner", ["eager", pytest.param("tape inside", marks=slow)])
@pytest.mark.parametrize("is_traced_first", [False, True])
def test_a_traced_function_is_not_repeated(spec, manner, is_traced_first):
    inner = traced(training(lower(spec, "tensorflow")))
    outer = traced(lambda x: inner(x))
    for _ in range(2 * is_traced_first):
        step(inner, ONES)
        step(outer, ONES)
    tf.recompute_grad(outer)(ONES)  # with no gradient there is no second pass
    with pytest.raises(SpecError, match="around the whole step"):
        MANNERS[manner](tf.recompute_grad(outer), ONES)
    assert inner.experimental_get_tracing_count() == outer.experimental_get_tracing_count() == 1


def test_a_branch_is_not_repeated():
    call = training(lower(Dropout(0.5), "tensorflow"))
    block = tf.recompute_grad(lambda x: tf.cond(x[0, 0] > 0, lambda: call(x), lambda: x))
    with pytest.raises(SpecError, match="around the whole step"):
        traced(lambda x: step(block, x))(ONES)


def test_a_function_that_draws_only_the_second_time_is_refused():
    model, modes = lower(Dropout(0.5), "tensorflow"), iter([False, True])
    with pytest.raises(SpecError, match="in its second pass"):
        step(tf.recompute_grad(lambda x: model(x, training=next(modes))), ONES)


@slow
def test_a_guarded_function_keeps_its_signature(tmp_path):
    model = lower(Sequential([Dropout(0.5), BatchNorm(16)]), "tensorflow")
    model.train = traced(lambda x: {"y": model(x, training=True)})
    concrete = model.train.get_concrete_function(tf.TensorSpec([None, 16]))
    tf.saved_model.save(model, str(tmp_path), signatures=concrete)
    loaded = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert loaded(x=ONES)["y"].shape == concrete(x=ONES)["y"].shape == ONES.shape
