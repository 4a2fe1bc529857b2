import copy
import dataclasses
import pickle
from collections import Counter

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import needs

from isolayer import load, lower, prune, save, state
from isolayer.cli import main
from isolayer.layers import (
    GRU,
    LSTM,
    MLP,
    Conv,
    Dense,
    Embedding,
    MaskedDense,
    MultiHeadAttention,
    Residual,
    Sequential,
    SplineFlow,
)
from isolayer.spec import (
    Buffer,
    Layer,
    SpecError,
    Trainable,
    buffer,
    child,
    init,
    ops,
    replace,
    shaped,
    static,
    trainable,
    with_masks,
)
from isolayer.spec.editing import replace_all
from isolayer.spec.structure import array_fields
from isolayer.spec.tracing.kernel_forms import kernel_choices
from isolayer.spec.tracing.tracer import trace

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


class Transposed(Layer):
    tied: Dense

    def forward(self, x):
        return x @ self.tied.weight.T


class Tied(Layer):
    n: int = static(default=6)
    is_tied: bool = static(default=True)

    @child
    def up(self):
        return Dense(4, self.n)

    @child
    def parts(self):
        down = Transposed(self.up if self.is_tied else Dense(4, self.n))
        return {"down": [ops.tanh, down], "again": lambda x: x @ self.up.weight}

    @shaped("... 4")
    def forward(self, x):
        tanh, down = self.parts["down"]
        return down(self.parts["again"](down(tanh(self.up(x)))))


class Headed(Layer):
    body: Layer

    @child
    def head(self):
        return Dense(self.body.n_out, 2)

    def forward(self, x):
        return self.head(self.body(x))


def masks(spec):
    return [path for path in array_fields(spec) if path.endswith("mask")]


def output(spec, x=X):
    return lower(spec, "numpy")(x)


def test_a_child_a_static_and_an_array_are_replaced_and_the_original_stays():
    spec = MLP([4, 5, 2])
    before = output(spec)
    edited = replace(spec, "layers.1", Dense(5, 3))
    edited = replace(edited, "layers.0.activation", "tanh")
    edited = replace(edited, "layers.1.bias", [1, 2, 3])
    written = Sequential([Dense(4, 5, "tanh"), Dense(5, 3, bias=[1, 2, 3])])
    np.testing.assert_array_equal(output(edited), output(written))
    np.testing.assert_array_equal(output(spec), before)
    assert type(edited) is MLP


def test_entries_of_lists_and_dicts_are_replaced():
    spec = replace(Tied(), "parts.down.0", ops.relu)
    assert spec.parts["down"][0] is ops.relu
    assert replace(MLP([4, 5, 2]), "sizes.1", 7).layers[1].n_in == 7
    assert len(replace(MLP([4, 5, 2]), "layers", [Dense(4, 1)]).layers) == 1
    assert replace(Residual(Dense(4, 2)), "shortcut", Dense(4, 2)).shortcut.n_out == 2


def test_a_derived_child_follows_what_it_is_derived_from():
    assert replace(Headed(Dense(4, 5)), "body.n_out", 7).head.n_in == 7
    assert replace(Headed(Dense(4, 5)), "body", Dense(4, 9)).head.n_in == 9


def test_earlier_edits_survive_later_ones():
    spec = with_masks(replace(MLP([4, 5, 2]), "layers.1", Dense(5, 3)))
    spec = replace(replace(spec, "layers.0.weight_mask", np.tri(4, 5) > 0), "layers.1.bias", None)
    for later in replace(spec, "activation", "tanh"), dataclasses.replace(spec, activation="tanh"):
        first, last = later.layers
        assert (first.activation, last.n_out, last.bias) == ("tanh", 3, None)
        assert masks(later) == ["layers.0.weight_mask", "layers.1.weight_mask"]
        np.testing.assert_array_equal(first.weight_mask, np.tri(4, 5))
    assert masks(replace(spec, "layers.0", Dense(4, 5))) == ["layers.1.weight_mask"]


def test_an_earlier_edit_that_no_longer_fits_is_an_error():
    with pytest.raises(SpecError, match=r"layers\.1 was edited earlier, and no longer exists"):
        replace(with_masks(MLP([4, 5, 2])), "sizes", [4, 2])
    with pytest.raises(SpecError, match=r"an edit inside 'layers'.*should have shape \[3\]"):
        replace(replace(MLP([4, 2]), "layers.0.bias", [1, 2]), "sizes", [4, 3])


def test_the_caller_may_write_into_an_array_afterwards():
    bias, weight = np.ones(2), np.ones((4, 2))
    specs = replace(MLP([4, 2]), "layers.0.bias", bias), Dense(4, 2, weight=weight)
    before = [*map(output, specs)]
    bias[:], weight[:] = 7, 7
    np.testing.assert_equal([output(with_masks(spec)) for spec in specs], before)


OUTSIDE = Dense(4, 4)


class Borrower(Layer):
    @child
    def dense(self):
        return OUTSIDE

    def forward(self, x):
        return self.dense(x)


def sharing_specs():
    dense, mlp = Dense(4, 4), MLP([4, 4, 4])
    return {
        "given twice": (Sequential([dense, Residual(dense)]), "layers.0", "layers.1.body"),
        "derived": (Tied(4), "up", "parts.down.1.tied"),
        "from outside": (Sequential([Borrower(), Borrower()]), "layers.0.dense", "layers.1.dense"),
        "taken out": (Sequential([mlp, mlp.layers[0]]), "layers.0.layers.0", "layers.1"),
        "taken out first": (Sequential([mlp.layers[0], mlp]), "layers.0", "layers.1.layers.0"),
        "tied by replace": (replace(mlp, "layers.1", mlp.layers[0]), "layers.0", "layers.1"),
    }


@pytest.mark.parametrize("kind", sharing_specs())
def test_a_shared_layer_stays_shared(kind):
    spec, first, second = sharing_specs()[kind]
    paths = {*array_fields(spec)}
    assert f"{first}.weight" in paths and f"{second}.weight" not in paths
    masked = with_masks(spec, only=second)
    assert {*array_fields(masked)} == paths | {f"{first}.weight_mask"}
    np.testing.assert_array_equal(output(masked), output(spec))
    for path in first, second:
        biased = replace(masked, f"{path}.bias", [1, 2, 3, 4])
        assert array_fields(biased).keys() == array_fields(masked).keys()
        assert array_fields(biased)[f"{first}.bias"].initial.tolist() == [1, 2, 3, 4]
        swapped = replace(biased, path, Dense(4, 4, bias=None))
        assert {*array_fields(swapped)} == paths - {f"{first}.bias"}
        assert len(array_fields(with_masks(swapped))) == len(paths) - 1 + len(paths) // 2


def test_a_static_may_change_what_is_shared():
    assert len(array_fields(replace(Tied(), "is_tied", False))) == 4
    wider = replace(with_masks(Tied()), "n", 9)
    assert wider.parts["down"][1].tied is wider.up
    assert array_fields(wider)["up.weight_mask"].shape == (4, 9)


def test_a_layer_may_be_wrapped_in_its_own_place():
    spec = MLP([4, 4, 4])
    wrapped = with_masks(replace(spec, "layers.0", Residual(spec.layers[0])))
    assert masks(wrapped) == ["layers.0.body.weight_mask", "layers.1.weight_mask"]


def test_children_that_post_init_sets_are_edited():
    class Old(Layer):
        def __post_init__(self):
            object.__setattr__(self, "dense", Dense(4, 2))

        def forward(self, x):
            return self.dense(x)

    assert masks(replace(with_masks(Old()), "dense.n_out", 3)) == ["dense.weight_mask"]


def test_many_paths_are_replaced_with_a_few_constructions_each():
    made = Counter()

    class Counted(Dense):
        def __post_init__(self):
            made[self.n_in] += 1

    class Stack(Layer):
        depth: int = static()

        @child
        def layers(self):
            return [Counted(self.depth, 1) for _ in range(self.depth)]

    for depth in 10, 100:
        values = {f"layers.{i}.bias": [i] for i in range(depth)}
        spec = replace_all(Stack(depth), values)
        assert [layer.bias for layer in spec.layers] == [*values.values()]
    assert made[100] == 10 * made[10]
    with pytest.raises(SpecError, match="Take two steps"):
        replace_all(MLP([4, 2]), {"layers.0": Dense(4, 2), "layers.0.bias": None})


class Drawn(Layer):
    @child
    def dense(self):
        return MaskedDense(9, 9, np.random.default_rng().random((9, 9)) < 0.5)


class Doubled(Dense):
    def __post_init__(self):
        object.__setattr__(self, "n_out", 2 * self.n_out)


class Scaled(Dense):
    scale: dataclasses.InitVar[int] = 1

    def __post_init__(self, scale):
        pass


class Clashing(Dense):
    weight_mask: int = static(default=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: replace(MLP([4, 2]), "layers.1", None), r"nothing at 'layers.1'.*: layers\.0"),
        (lambda: replace(MLP([4, 2]), "layers.0.wieght", None), r"layers\.0\.weight"),
        (lambda: replace(MLP([4, 2]), "", None), "nothing at ''"),
        (lambda: replace(MLP([4, 2]), 0, None), "Give a string"),
        (lambda: replace(Dense(1, 1, bias=[1]), "bias.0", 2), "Replace bias as a whole"),
        (lambda: replace(MLP([4, 2]), "layers.0", np.ones(2)), "is a layer, but"),
        (lambda: replace(MLP([4, 2]), "layers.0", Dense), "the class Dense"),
        (lambda: replace(MLP([4, 2]), "layers.0.bias", [1]), r"should have shape \[2\]"),
        (lambda: replace(MLP([4, 2]), "activation", "rleu"), "rleu"),
        (lambda: replace(Drawn(), "dense.bias", None), "another 'dense.mask'"),
        (lambda: with_masks(Doubled(2, 2)), "another 'n_out'"),
        (lambda: with_masks(Scaled(2, 2)), "does not keep its argument 'scale'"),
        (lambda: with_masks(Clashing(2, 2)), "already uses the name 'weight_mask'"),
        (lambda: with_masks(Dense), "takes a spec, not the class Dense"),
        (lambda: with_masks(lower(Dense(2, 2), "numpy")), "takes a spec"),
        (lambda: with_masks(MLP([4, 2]), "layers.0.bias"), r"There are: layers\.0\.weight"),
        (lambda: with_masks(MLP([4, 2]), ["layers.0", "*.key"]), r"at '\*\.key'"),
        (lambda: with_masks(MLP([4, 2]), 0), "takes paths for only="),
    ],
)
def test_a_bad_edit_is_an_error(edit, message):
    with pytest.raises(SpecError, match=message):
        edit()


@pytest.mark.parametrize(
    ("only", "chosen"),
    [
        ("layers.1", ["1.query", "1.key", "1.value", "1.output"]),
        ("layers.0.weight", ["0"]),
        ("*.key", ["1.key"]),
        (["layers.?.[qv]*", "layers.0"], ["0", "1.query", "1.value"]),
    ],
)
def test_only_takes_a_path_a_glob_or_a_list(only, chosen):
    spec = with_masks(Sequential([Dense(4, 4), MultiHeadAttention(4, 2)]), only)
    assert masks(spec) == [f"layers.{each}.weight_mask" for each in chosen]


def test_a_weight_that_has_a_mask_keeps_it():
    spec = MaskedDense(4, 4, np.tri(4) > 0)
    assert with_masks(spec) is spec
    once = replace(with_masks(Dense(4, 4)), "weight_mask", np.tri(4) > 0)
    assert with_masks(once) is once


def test_an_optional_mask_is_filled_in_and_a_mask_leaves_with_its_weight():
    class Optional(Layer):
        keep: Buffer = buffer("2 2", dtype=bool, default=None)
        weight: Trainable = trainable("2 2", default=init.ones, mask="keep")
        other: Trainable = trainable("2 2", default=init.ones)

    spec = with_masks(Optional())
    assert {k: x.mask for k, x in array_fields(spec).items() if x.mask} == {
        "weight": "keep",
        "other": "other_mask",
    }
    assert [*array_fields(replace(spec, "other", None))] == ["keep", "weight"]


NETWORK = Sequential(
    [Conv(4, 4, (3,), padding="same"), MultiHeadAttention(4, 2), GRU(4, 4), LSTM(4, 4), Tied()]
)


@each_framework
def test_a_pruned_model_is_the_original_with_those_weights_at_zero(backend, tmp_path):
    trained = lower(NETWORK, "numpy", seed=5)
    model = load(lower(with_masks(NETWORK), backend), state(trained), strict=False)
    assert {path for path in state(model) if not path.endswith("_mask")} == {*state(trained)}
    model = prune(model, 0.5)
    arrays = state(model)
    trained = load(trained, {path: arrays[path] for path in state(trained)})
    y, slopes = gradients(model, X, compiler="eager")
    np.testing.assert_allclose(y, trained(X), atol=1e-5)
    matrices = [path for path, x in state(trained).items() if x.ndim > 1]
    for path in matrices:
        assert arrays[f"{path}_mask"].mean() == 0.5
        assert slopes[path].any() and not slopes[path][~arrays[f"{path}_mask"]].any()
    save(model, tmp_path / "pruned.safetensors")
    again = load(lower(with_masks(NETWORK), "numpy"), tmp_path / "pruned.safetensors")
    np.testing.assert_allclose(again(X), y, atol=1e-5)


def test_a_flow_and_an_embedding_start_as_the_same_function():
    flow, table = SplineFlow(2, depth=2), Embedding(5, 3)
    scores = [lower(spec, "numpy").log_prob(X[0, :, :2]) for spec in (flow, with_masks(flow))]
    np.testing.assert_array_equal(*scores)
    np.testing.assert_array_equal(output(with_masks(table), [1, 4]), output(table, [1, 4]))


def test_masked_products_reach_their_kernel():
    spec = with_masks(Sequential([Dense(4, 4, "relu"), MultiHeadAttention(4, 2)]))
    program = trace(spec)
    found = [op for layer in program.paths for op, _ in kernel_choices(program, layer)]
    assert found == ["masked_product"] * 5


def edited():
    spec = MLP([4, 4, 4, 4])
    spec = replace(replace(spec, "layers.2", spec.layers[0]), "layers.1.bias", [1, 2, 3, 4])
    return replace(with_masks(spec), "layers.1.weight_mask", np.tri(4) > 0)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_edits(copied):
    spec = replace(copied(edited()), "activation", "relu")
    np.testing.assert_equal(state(lower(spec, "numpy")), state(lower(edited(), "numpy")))


def test_an_edited_spec_is_saved_by_keras(tmp_path):
    needs("tensorflow")
    import keras

    model = keras.Sequential([keras.Input((3, 4)), prune(lower(edited(), "keras"), 0.75)])
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(state(again.layers[0]), state(model.layers[0]))
    np.testing.assert_array_equal(again(X), model(X))


def test_an_edited_spec_runs_in_nnx():
    needs("jax", "flax")
    np.testing.assert_allclose(run(lower(edited(), "nnx"), X), output(edited()), atol=1e-5)


def test_an_edited_spec_is_shown_and_built(tmp_path, capsys):
    file = tmp_path / "pruned.py"
    source = "model = with_masks(layers.MLP([4, 5, 6, 2]), 'layers.[01]')"
    file.write_text(f"from isolayer import *\n{source}")
    assert main(["show", str(file)]) == 0
    assert capsys.readouterr().out.count("weight_mask") == 2
    assert main(["build", str(file), "--backend", "torch"]) == 0
    code = (tmp_path / "pruned_torch.py").read_text()
    assert code.count('setup.buffer("weight_mask", (n_in, n_out), init.ones, dtype=bool)') == 1
