import copy
import dataclasses
import pickle
import runpy

import numpy as np
import pytest
from catalogue import SPECS, input_of, model_of
from frameworks import gradients, run, run_training, train_with_adamw
from installed import needs, tf, torch

from isolayer import (
    Layer,
    Trainable,
    check,
    child,
    freeze,
    init,
    load,
    lower,
    merged_state,
    ops,
    prune,
    replace,
    save,
    state,
    static,
    to_sparse,
    trainable,
    with_lora,
    with_masks,
)
from isolayer.backends import CheckpointError
from isolayer.cli import main
from isolayer.layers import (
    GRU,
    MLP,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Embedding,
    MaskedDense,
    MixtureOfExperts,
    MultiHeadAttention,
    Sequential,
)
from isolayer.spec import SpecError
from isolayer.spec.structure import array_fields

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
BACKENDS = ["torch", *(pytest.param(x, marks=pytest.mark.promises) for x in ("jax", "tensorflow"))]


def trainables(spec):
    return [path for path, field in array_fields(spec).items() if field.role == "trainable"]


def with_random_adapters(model):
    rng, arrays = np.random.default_rng(1), state(model)
    factors = {k: rng.normal(size=x.shape) / 4 for k, x in arrays.items() if k.endswith("_b")}
    return load(model, factors, strict=False)


def is_evaluating(spec, backend):
    model = lower(spec, backend)
    return np.array_equal(run(model, X), run_training(model, X)[0])


class Tied(Layer):
    @child
    def encoder(self):
        return Dense(4, 2)

    def forward(self, x):
        return ops.tanh(self.encoder(x)) @ self.encoder.weight.T


class Body(Layer):
    @child
    def steps(self):
        return [Dense(4, 4), Dropout(0.5)]

    def features(self, x):
        return self.steps[1](self.steps[0](x)) + self.training


class Classifier(Layer):
    body: Layer = static()
    head: Layer = static()

    def forward(self, x):
        return self.head(self.body.features(x))


def network():
    shared = Dense(4, 4, "tanh")
    return Sequential(
        [
            Conv(4, 4, (3,), padding="same"),
            *(BatchNorm(4), shared, MultiHeadAttention(4, 2), shared, GRU(4, 4), Tied()),
            MaskedDense(4, 4, init.bernoulli(0.5)),
        ]
    )


def test_freezing_keeps_every_path_and_value_and_leaves_the_original():
    spec = MLP([4, 4, 4, 4])
    frozen = freeze(spec, only=["layers.0", "*.bias"])
    assert trainables(frozen) == ["layers.1.weight", "layers.2.weight"]
    assert len(trainables(spec)) == 6 and not trainables(freeze(frozen))
    np.testing.assert_equal(state(lower(frozen, "numpy")), state(lower(spec, "numpy")))
    assert freeze(frozen, only="*.bias") is frozen


def test_a_chosen_layer_is_frozen_with_what_it_shares():
    shared = Dense(4, 4)
    spec = Sequential([shared, Sequential([shared, Dense(4, 4)]), Dense(4, 4, bias=None)])
    frozen = freeze(spec, only="layers.1")
    assert trainables(frozen) == ["layers.2.weight"]
    assert frozen.layers[0] is frozen.layers[1].layers[0]


@pytest.mark.parametrize("backend", ["numpy", *BACKENDS])
def test_only_what_is_wholly_frozen_stays_in_evaluation_mode(backend):
    block = Sequential([Dense(4, 4), BatchNorm(4), Dropout(0.5)])
    twin = Sequential([Dense(4, 4), BatchNorm(4), Dropout(0.5)])
    assert is_evaluating(freeze(Sequential([block, Dense(4, 4)]), only="layers.0"), backend)
    model = lower(freeze(Sequential([block, twin]), only="layers.0"), backend)
    y, model = run_training(model, X)
    assert not y.all() and state(model)["layers.1.layers.1.mean"].any()
    assert not state(model)["layers.0.layers.1.mean"].any()


@pytest.mark.parametrize("backend", ["numpy", *BACKENDS])
def test_a_shared_dropout_is_off_only_in_the_frozen_part(backend):
    class Both(Layer):
        first: Layer = static()
        second: Layer = static()

        def forward(self, x):
            return self.first(x), self.second(x)

    drop = Dropout(0.5)
    spec = Both(Sequential([Dense(4, 4), drop]), Sequential([Dense(4, 4), drop]))
    (first, second), _ = run_training(lower(freeze(spec, only="second"), backend), X)
    assert second.all() and not first.all()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_modes_follow_what_was_chosen_and_what_trains(backend):
    spec = Sequential([Dense(4, 4), Dropout(0.5)])
    assert is_evaluating(freeze(spec), backend)
    assert is_evaluating(freeze(spec, only="layers.1"), backend)
    assert is_evaluating(freeze(freeze(spec, only="layers.1"), only="layers.0"), backend)
    assert not is_evaluating(freeze(spec, only="layers.0"), backend)
    assert not is_evaluating(replace(freeze(spec), "layers.0", Dense(4, 4)), backend)
    assert not is_evaluating(with_lora(freeze(spec), 2), backend)
    assert is_evaluating(freeze(with_lora(spec, 2)), backend)
    assert is_evaluating(Classifier(freeze(Body()), Dense(4, 4)), backend)
    assert not is_evaluating(Classifier(Body(), Dense(4, 4)), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_part_gets_no_gradient_and_no_decay(backend):
    model = lower(freeze(MLP([4, 4, 4]), only="layers.0"), backend)
    assert {*gradients(model, X)[1]} == {"x", "layers.1.weight", "layers.1.bias"}
    before = state(model)
    after = state(train_with_adamw(model, X, steps=1))
    assert [k for k in before if (before[k] == after[k]).all()] == [*state(model, part="frozen")]


@pytest.mark.promises
def test_a_tf_function_under_a_tape_computes_no_gradient_of_a_frozen_weight():
    model = lower(with_lora(Dense(4, 7), 2), "tensorflow")
    graph = tf.function(model).get_concrete_function(X).graph
    with graph.as_default():
        handles = [each for each in graph.inputs if each.dtype == tf.resource]
        found = tf.gradients(graph.outputs, handles)
    assert sorted(tuple(x.shape) for x in found if x is not None) == [(2, 7), (4, 2)]


def test_adapters_start_as_the_same_function_and_alone_train():
    spec = network()
    adapted = with_lora(spec, 2)
    np.testing.assert_array_equal(lower(adapted, "numpy")(X), lower(spec, "numpy")(X))
    matrices = [path for path in trainables(spec) if len(array_fields(spec)[path].shape) > 1]
    assert trainables(adapted) == [f"{path}_{x}" for path in matrices for x in "ab"]
    assert array_fields(adapted)["layers.0.weight_a"].shape == (3, 4, 2)
    assert adapted.layers[2] is adapted.layers[4]


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("jax", "tensorflow"))]
)
def test_what_was_trained_is_saved_loaded_elsewhere_and_merged(backend, tmp_path):
    spec = network()
    adapted, base = with_lora(spec, 2, alpha=3), state(lower(spec, "numpy", seed=7))
    tuned = train_with_adamw(load(lower(adapted, backend), base, part="frozen"), X, steps=2)
    y = run(tuned, X)
    assert np.abs(y - load(lower(spec, "numpy"), base)(X)).max() > 0.01
    assert [*state(tuned, part="trained")] == trainables(adapted)
    save(tuned, tmp_path / "adapter.safetensors", part="trained")
    served = load(lower(adapted, "numpy", seed=3), base, part="frozen")
    served = load(served, tmp_path / "adapter.safetensors", part="trained")
    np.testing.assert_allclose(served(X), y, atol=1e-5)
    np.testing.assert_allclose(load(lower(spec, "numpy"), merged_state(tuned))(X), y, atol=1e-5)


def test_a_part_must_be_whole():
    model = lower(with_lora(MLP([4, 4, 4]), 2), "numpy")
    fewer = state(lower(with_lora(MLP([4, 4, 4]), 2, only="layers.0"), "numpy"), part="trained")
    with pytest.raises(CheckpointError, match=r"layers\.1\.weight_a"):
        load(model, fewer, part="trained")
    with pytest.raises(CheckpointError, match=r"layers\.0\.bias"):
        load(model, fewer, part="frozen")
    with pytest.raises(SpecError, match="part='lora' is unknown"):
        state(model, part="lora")


def test_statistics_that_go_on_moving_count_as_trained():
    spec = Sequential([Dense(4, 4), BatchNorm(4, scale=None, shift=None), BatchNorm(4)])
    assert [*state(lower(with_lora(spec, 2), "numpy"), part="trained")] == [
        *("layers.0.weight_a", "layers.0.weight_b", "layers.1.mean", "layers.1.var")
    ]


def test_a_padding_row_stays_at_zero():
    model = with_random_adapters(lower(with_lora(Embedding(5, 3, padding_idx=1), 2), "numpy"))
    assert not model([1]).any()


def test_sixteen_bits_are_merged_in_float32():
    spec = with_lora(Dense(1, 1, weight=[[256]]), 1)
    adapter = {"weight_a": [[1]], "weight_b": [[0.5]]}
    model = load(lower(spec, "torch", dtype="bfloat16"), adapter, part="trained")
    assert merged_state(model)["weight"].tolist() == [[256.5]]


def test_edits_compose_in_any_order():
    spec = MLP([4, 4, 4])
    first, second = with_masks(with_lora(spec, 2)), with_lora(with_masks(freeze(spec)), 2)
    np.testing.assert_equal(state(lower(first, "numpy")), state(lower(second, "numpy")))
    assert trainables(first) == trainables(second) == trainables(replace(first, "activation", None))
    ranks = with_lora(with_lora(spec, 1, only="layers.0"), 3, only="layers.1")
    assert [array_fields(ranks)[path].shape for path in trainables(ranks)] == [
        *((4, 1), (1, 4), (4, 3), (3, 4))
    ]
    headed = replace(ranks, "layers.1", Dense(4, 2))
    assert trainables(headed)[2:] == ["layers.1.weight", "layers.1.bias"]
    assert trainables(freeze(ranks, only=["*_a", "layers.0"])) == ["layers.1.weight_b"]
    wider = dataclasses.replace(with_lora(Dense(4, 4), 2), n_out=6)
    assert lower(replace(wider, "weight_b", np.ones((2, 6))), "numpy").weight_b.all()


def test_layers_that_differ_only_in_scale_are_not_taken_for_twins():
    spec = with_lora(with_lora(MLP([4] * 4), 2, "layers.0", alpha=1), 2, "layers.1", alpha=8)
    model, reference = (with_random_adapters(lower(spec, x)) for x in ("torch", "numpy"))
    np.testing.assert_allclose(run(model, X), reference(X), atol=1e-5)


def test_a_pruned_weight_stays_pruned_under_its_adapter():
    spec = with_masks(Dense(4, 4))
    model = prune(with_random_adapters(lower(with_lora(spec, 2), "torch")), 0.75)
    assert np.count_nonzero(merged_state(model)["weight"]) == 4
    merged = load(lower(spec, "numpy"), merged_state(model))
    np.testing.assert_allclose(merged(X), run(model, X), atol=1e-5)
    model.load_state_dict(model.state_dict() | {"weight": torch.ones(4, 4)}, assign=True)
    assert [*dict(model.named_parameters())] == ["weight_a", "weight_b"]
    with pytest.raises(SpecError, match="has an adapter"):
        to_sparse(with_lora(spec, 2), model)
    frozen = freeze(spec, only="weight")
    assert trainables(to_sparse(frozen, lower(frozen, "numpy"))) == ["bias"]


def test_a_weight_that_expects_no_gradient_passes_that_on():
    class Unused(Layer):
        without_gradient = ("weight",)
        weight: Trainable = trainable("2 2", default=init.ones)

        def forward(self, x):
            return x

    np.testing.assert_array_equal(lower(with_lora(Unused(), 1), "numpy")(X), X)


def edited():
    spec = with_lora(with_masks(MLP([4, 4, 4, 4]), only="layers.0"), 2, only="layers.[01]", alpha=6)
    return freeze(replace(spec, "layers.1.weight_b", np.ones((2, 4))), only="layers.1.weight_a")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_a_spec_and_of_a_model_keep_the_edits(copied):
    spec, model = replace(copied(edited()), "activation", "relu"), lower(edited(), "torch")
    assert trainables(spec) == trainables(edited())
    np.testing.assert_equal(merged_state(lower(spec, "torch")), merged_state(copied(model)))


@pytest.mark.promises
def test_keras_trains_and_saves_only_the_adapters(tmp_path):
    needs("tensorflow")
    import keras

    spec = Sequential([edited(), freeze(Sequential([BatchNorm(4), Dropout(0.5)]))])
    model = keras.Sequential([keras.Input((3, 4)), lower(spec, "keras")])
    model.compile("sgd", "mse")
    model.fit(X, X, verbose=0)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert len(again.trainable_weights) == len(trainables(spec)) == 3
    np.testing.assert_equal(merged_state(again.layers[0]), merged_state(model.layers[0]))
    np.testing.assert_array_equal(again(X, training=True), model(X))


@pytest.mark.promises
def test_nnx_holds_only_the_adapters_as_parameters():
    needs("jax", "flax")
    from flax import nnx

    model = lower(edited(), "nnx")
    assert len(nnx.to_flat_state(nnx.state(model, nnx.Param))) == 3
    np.testing.assert_allclose(run(model, X), lower(edited(), "numpy")(X), atol=1e-5)


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--standalone"], marks=pytest.mark.promises)]
)
def test_a_built_file_is_tuned_and_merged(tmp_path, options):
    needs("torch")
    file = tmp_path / "tuned.py"
    source = "with_lora(with_masks(layers.MLP([4, 5, 6]), 'layers.0'), 2, alpha=3)"
    file.write_text(f"from isolayer import *\nNet = {source}")
    assert main(["build", str(file), "--backend", "torch", *options]) == 0
    model = with_random_adapters(runpy.run_path(str(tmp_path / "tuned_torch.py"))["Net"]())
    assert [*state(model, part="trained")] == [*dict(model.named_parameters())]
    merged = load(lower(with_masks(MLP([4, 5, 6]), "layers.0"), "numpy"), merged_state(model))
    np.testing.assert_allclose(merged(X), run(model, X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [lambda: Sequential([Dense(4, 4), BatchNorm(4), Tied()]), lambda: MixtureOfExperts(4, 6, 3, 2)],
)
def test_an_adapted_spec_conforms(make):
    report = check(with_lora(make(), 2, alpha=3), examples=6)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_each_ready_made_layer_is_frozen_adapted_and_merged(name):
    spec, x, base = SPECS[name][0], input_of(name), state(model_of(name, "numpy"))
    plain = load(lower(spec, "numpy"), base)
    y, _ = run_training(load(lower(freeze(spec), "torch"), base), x)
    np.testing.assert_allclose(y, plain(x), rtol=1e-4, atol=1e-4)
    if any(len(array_fields(spec)[path].shape) > 1 for path in trainables(spec)):
        tuned = load(lower(with_lora(spec, 2, alpha=3), "torch"), base, part="frozen")
        merged = load(plain, merged_state(with_random_adapters(tuned)))
        np.testing.assert_allclose(run(tuned, x), merged(x), rtol=1e-4, atol=1e-4)


class Clashing(Layer):
    weight: Trainable = trainable("2 2", default=init.ones)
    weight_b: Trainable = trainable("2", default=init.ones)


class Shaped(Layer):
    sizes: tuple = static()
    weight: Trainable = trainable("sizes", default=init.ones)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: freeze(MLP([4, 4]), only="*.query"), r"freeze found no .* at '\*.query'"),
        (lambda: freeze(MLP), "freeze takes a spec, not the class MLP"),
        (lambda: with_lora(MLP([4, 4]), 2, only="*.bias"), r"two or more axes at '\*.bias'"),
        (lambda: with_lora(BatchNorm(4), 2), "no trainable of two or more axes to adapt"),
        (lambda: with_lora(lower(Dense(2, 2), "numpy"), 2), "takes a spec, not a model"),
        (lambda: with_lora(Dense(2, 2), 0), "rank=0"),
        (lambda: with_lora(Dense(2, 2), 2.0), "rank=2.0"),
        (lambda: with_lora(Dense(2, 2), True), "rank=True"),
        (lambda: with_lora(Dense(2, 2), 2, alpha=np.nan), "alpha=nan"),
        (lambda: with_lora(Dense(2, 2), 2, alpha=0), "alpha=0"),
        (lambda: with_lora(Sequential([Clashing()]), 2), "at layers.0 already uses .*'weight_b'"),
        (lambda: with_lora(with_lora(MLP([4, 4]), 2), 2), "layers.0.weight already has an adapter"),
        (lambda: replace(with_lora(Dense(2, 2), 1), "weight_a", None), "needs 'weight_a'"),
        (lambda: replace(with_lora(Dense(2, 2), 1), "weight_a", [1]), "'weight_a'.*should have"),
        (lambda: replace(with_lora(Shaped((2, 3)), 1), "sizes", (2,)), "no longer a matrix"),
        (lambda: replace(freeze(MLP([4, 4, 4])), "sizes", [4, 4]), "layers.1 was edited earlier"),
        (lambda: merged_state(lower(Dense(2, 2), "numpy")), "found no adapter"),
    ],
)
def test_bad_input_is_named(edit, message):
    with pytest.raises(SpecError, match=message):
        edit()
