"""Children of the framework's own, and loose arrays, that a user puts into a live model."""

import numpy as np
import pytest
from frameworks import each_framework, run
from installed import eqx, jax, needs, nn, tf, torch

from isolayer.backends import CheckpointError, ModelWarning, cast, load, lower, prune, save, state
from isolayer.layers import BatchNorm, Dense, Dropout, MaskedDense, Sequential
from isolayer.spec import init

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
SPEC = Sequential([MaskedDense(3, 3, init.ones), Dense(3, 3)])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def scaling(backend, inner, factor):
    """A module of the framework's own, around one of ours."""
    factors = np.full(3, factor, np.float32)
    if backend == "jax":
        return jax.tree_util.Partial(lambda inner, factors, x: inner(x) * factors, inner, factors)

    class Scaling(nn.Module if backend == "torch" else tf.Module):
        def __call__(self, x):
            return self.inner(x) * self.factors

    module = Scaling()
    module.inner = inner
    module.factors = (
        nn.Parameter(torch.tensor(factors)) if backend == "torch" else tf.Variable(factors)
    )
    return module


def wrapped(backend, seed):
    model = lower(SPEC, backend, seed=seed)
    model.layers[0] = scaling(backend, model.layers[0], 2 + seed)
    return model


@each_framework
def test_a_wrapped_child_is_saved_loaded_and_pruned(backend, file):
    model = prune(wrapped(backend, 0), 1 / 3)
    assert sum(x.size for x in state(model).values()) == 9 + 12 + 3 + 12
    assert [x.sum() for path, x in state(model).items() if path.endswith("mask")] == [6]
    save(model, file)
    np.testing.assert_array_equal(run(load(wrapped(backend, 1), file), X), run(model, X))


def finetuned(backend, seed):
    model = lower(SPEC, backend, seed=seed)
    if backend == "torch":
        model.layers[1] = nn.Linear(3, 3)
    elif backend == "nnx":
        from flax import nnx

        model.layers[1] = nnx.Linear(3, 3, rngs=nnx.Rngs(seed))
    elif backend == "jax":
        model.layers[1] = eqx.nn.Linear(3, 3, key=jax.random.key(seed))
    else:
        model.layers[1] = tf.keras.layers.Dense(3, bias_initializer="normal")
        model.layers[1].build(X.shape)
    return model


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow", "nnx", "keras"])
def test_a_new_head_is_saved_and_loaded(backend, file):
    needs({"nnx": "flax", "tensorflow": "keras"}.get(backend, backend))
    model = finetuned(backend, 0)
    save(model, file)
    expected, found = state(model), state(load(finetuned(backend, 1), file))
    assert sorted(x.size for path, x in expected.items() if "layers.1" in path) == [3, 9]
    np.testing.assert_equal(found, expected)


def test_a_square_weight_is_not_taken_for_its_transpose(file):
    for source, target in [(finetuned("torch", 0), lower(SPEC, "torch"))[::way] for way in (1, -1)]:
        save(source, file)
        with pytest.raises(CheckpointError, match=r"(?s)layouts may differ.*layers\.1\.weight"):
            load(target, file)
        rename = {"layers.1.weight": ("layers.1.weight", np.transpose)}
        load(target, file, rename=rename | {"layers.1.bias": ("layers.1.bias", np.asarray)})
        np.testing.assert_allclose(run(target, X), run(source, X), atol=1e-6)


def test_an_addition_on_one_side_only_is_pointed_out(file):
    plain, extended = lower(SPEC, "torch"), lower(SPEC, "torch", seed=1)
    extended.temperature = nn.Parameter(torch.ones(()))
    extended.cache = nn.Buffer(torch.ones(2), persistent=False)
    save(plain, file)
    with pytest.warns(ModelWarning, match="^temperature: not in the checkpoint"):
        load(extended, file)
    save(extended, file)
    with pytest.warns(ModelWarning, match="^temperature: not loaded"):
        load(plain, file)


def test_what_no_checkpoint_can_hold_is_pointed_out():
    model = lower(SPEC, "torch")
    model.layers[1] = nn.Linear(3, 3, dtype=torch.complex64)
    with pytest.warns(ModelWarning, match=r"layers\.1\.weight, layers\.1\.bias: left out"):
        state(model)


def test_a_computed_field_is_saved_as_itself():
    model = lower(Dense(3, 3), "torch")
    nn.utils.parametrizations.weight_norm(model)
    assert {*state(model)} == {"weight", "bias"}


def test_jax_trains_and_casts_a_new_child_but_does_not_train_a_loose_array():
    model = wrapped("jax", 0)
    model.table = jax.numpy.ones(2)
    gradients = jax.grad(lambda params: model.bind(params)(X).sum())(model.params())
    assert sorted(x.size for x in gradients.values()) == [3, 3, 3, 9, 9]
    assert all(x.any() for x in gradients.values())
    half = cast(model, "bfloat16")
    assert (half(X).dtype, model(X).dtype) == ("bfloat16", "float32")


def test_tensorflow_trains_a_keras_child():
    needs("keras")
    model = finetuned("tensorflow", 0)
    before = state(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(X + 1))
    variables = model.trainable_variables
    tf.keras.optimizers.SGD().apply(tape.gradient(loss, variables), variables)
    assert len(variables) == 4
    assert not np.array_equal(state(model)["layers.1.kernel"], before["layers.1.kernel"])
    with pytest.warns(ModelWarning, match="is not cast"):
        cast(model, "float16")


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("is_ours", [False, True])
def test_tensorflow_gives_a_new_child_its_mode(is_ours, is_traced):
    needs("keras")
    model = lower(Sequential([BatchNorm(3), Sequential([Dense(3, 3)])]), "tensorflow")
    new = lower(Dropout(0.5), "tensorflow") if is_ours else tf.keras.layers.Dropout(0.5)
    model.layers[1].layers[0] = new
    call, x = tf.function(model) if is_traced else model, np.tile(X, (50, 1))
    assert 0.3 < np.mean(call(x, training=True) == 0) < 0.7
    assert np.all(call(x) != 0)
    forward = tf.function(model.forward) if is_traced else model.forward
    assert 0.3 < np.mean(forward(x, training=True) == 0) < 0.7
    assert np.all(forward(x) != 0)


def test_a_lazy_child_has_a_state_only_after_its_first_call(file):
    model = lower(SPEC, "torch")
    model.layers[1] = nn.LazyLinear(2)
    for read in (state, lambda model: save(model, file)):
        with pytest.raises(CheckpointError, match=r"layers\.1\.weight .*Call the model once"):
            read(model)
    model(X)
    assert state(model)["layers.1.weight"].shape == (2, 3)


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_a_compiled_child_keeps_its_paths_and_is_trained(backend):
    model = lower(SPEC, backend)
    expected = state(model)
    if backend == "torch":
        model.layers[0] = torch.compile(model.layers[0], backend="eager")
    else:
        model.layers[0] = tf.function(model.layers[0])
        assert len(model.trainable_variables) == 4
    np.testing.assert_equal(state(load(model, expected)), expected)


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_a_function_that_hides_a_layer_is_pointed_out(backend):
    model = lower(SPEC, backend)
    inner = model.layers[0]
    model.layers[0] = lambda x: 2 * inner(x)
    with pytest.warns(ModelWarning, match=r"layers\.0 is a function that uses a layer"):
        state(model)


@pytest.mark.parametrize("transform", ["checkpoint", "jit", "vmap"])
def test_a_jax_transform_that_hides_a_layer_is_pointed_out(transform):
    model = lower(SPEC, "jax")
    model.layers[0] = getattr(jax, transform)(model.layers[0])
    for read in (state, type(model).params):
        with pytest.warns(ModelWarning, match=r"layers\.0 is a function that uses a layer"):
            read(model)


@pytest.mark.parametrize("is_traced", [False, True])
def test_tensorflow_hands_its_mode_to_children_and_to_no_other_model(is_traced):
    teacher = lower(BatchNorm(3), "tensorflow")

    class Student(type(lower(SPEC, "tensorflow"))):
        def forward(self, x, training=False):
            return super().forward(x, training=training) - teacher(x)

    model, inner = Student(), lower(BatchNorm(3), "tensorflow")
    model.layers[0] = scaling("tensorflow", inner, 2)
    (tf.function(model) if is_traced else model)(X + 5, training=True)
    assert state(inner)["mean"].all()
    assert not state(teacher)["mean"].any()


def test_tensorflow_trains_a_keras_layer_inside_a_wrapper():
    needs("keras")
    model = lower(SPEC, "tensorflow")
    inner = tf.keras.Sequential([tf.keras.layers.Dense(3), tf.keras.layers.Dropout(0.5)])
    model.layers[1] = scaling("tensorflow", inner, 2)
    assert 0.3 < np.mean(model(np.tile(X + 2, (50, 1)), training=True) == 0) < 0.7
    assert len(model.trainable_variables) == 5
