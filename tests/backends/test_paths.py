"""Models of specs with `path_names` and `path_aliases`."""

import copy
import pickle
import runpy

import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run, run_training
from installed import jax, torch
from renamed_specs import WHOLE_PATHS, Chain, Named, Odd, Tied, whole

from isolayer import (
    freeze,
    load,
    lower,
    merged_state,
    prune,
    save,
    state,
    with_lora,
    with_masks,
)
from isolayer.backends import CheckpointError
from isolayer.cli import main
from isolayer.layers import Dense
from isolayer.spec import SpecError
from isolayer.spec.structure import array_fields

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
SECOND_PATHS = {
    *("0.type.weight", "0.type.bias"),
    *("0.forward.head.weight", "0.forward.head.decoder.bias"),
}


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(got[path], expected[path], 1e-4, 1e-5, err_msg=path)


@pytest.mark.promises
@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow", "nnx", "keras"])
def test_every_backend_has_the_paths_and_the_values_of_the_reference(backend, tmp_path):
    spec = whole()
    model, reference = (lower(spec, name, random="portable") for name in (backend, "numpy"))
    assert {*state(model)} == {*array_fields(spec)} == WHOLE_PATHS
    y, model = run_training(model, X)
    np.testing.assert_allclose(y, reference(X, training=True), 1e-4, 1e-5)
    assert_close(state(model), state(reference))
    assert state(model)["0.layers.training"] == 1
    save(model, tmp_path / "model")
    loaded = load(lambda: lower(spec, backend, seed=1, random="portable"), tmp_path / "model")
    for each in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_equal(state(each), state(model))


@each_backend
def test_load_takes_either_path_of_an_alias_or_both(backend):
    model, arrays = lower(Tied(), backend), state(lower(Tied(), "numpy", seed=1))
    assert {*arrays} == {"body.0.weight", "body.0.bias", "head.bias"}
    both = arrays | {"head.weight": arrays["body.0.weight"]}
    only_alias = {path: x for path, x in both.items() if path != "body.0.weight"}
    for given in (arrays, both, only_alias):
        model = load(model, {path: np.zeros_like(x) for path, x in arrays.items()})
        assert_close(state(load(model, given)), arrays)
    with pytest.raises(CheckpointError, match=r"(?s)different values.*head\.weight"):
        load(model, both | {"head.weight": np.zeros((3, 3))})


def test_an_alias_in_a_layer_that_is_shared():
    tied = Tied()
    model = load(lower(Chain([tied, tied]), "numpy"), {"1.head.weight": np.eye(3)}, strict=False)
    np.testing.assert_equal(state(model)["0.body.0.weight"], np.eye(3))


def test_pruning_adapters_and_reprs_go_by_path():
    spec = with_masks(Chain([Odd(), Tied()]))
    model = prune(lower(spec, "numpy"), 1, only=["0.1", "0.lambda", "1.head.weight"])
    empty = {path for path, x in state(model).items() if x.dtype == bool and not x.any()}
    assert empty == {"0.my-mask", "0.lambda_mask", "1.body.0.weight_mask"}
    assert "1: trainable float64[3, 3], masked by my-mask" in repr(model)
    assert "(0): Odd(" in repr(model)

    tuned = lower(with_lora(Odd(), 1, only="1"), "numpy")
    assert {*state(tuned, part="trained")} == {"1_a", "1_b", "training"}
    tuned = load(tuned, {"1_b": np.ones((1, 3))}, strict=False)
    np.testing.assert_allclose(load(lower(Odd(), "numpy"), merged_state(tuned))(X), tuned(X))


def test_params_and_bind():
    model = lower(Chain([Odd()]), "jax")
    assert [*model.params()][:3] == ["0.1", "0.lambda", "0.0.weight"]
    assert not state(model.bind({"0.lambda": np.zeros((3, 3))}))["0.lambda"].any()
    with pytest.raises(SpecError, match="not a trainable"):
        model.bind({"0.lambda_": np.zeros((3, 3))})


def test_a_shared_layer_stays_one_leaf_on_jax():
    shared = Dense(3, 3)
    leaves, structure = jax.tree.flatten(lower(Chain([shared, shared]), "jax"))
    model = jax.tree.unflatten(structure, leaves)
    assert len(leaves) == 2
    assert model.layers[0] is model.layers[1]


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_and_named_parameters(assign):
    spec = whole()
    model, other = lower(spec, "torch"), lower(spec, "torch", seed=1)
    trainables = {path for path, x in array_fields(spec).items() if x.role == "trainable"}
    assert {*dict(model.named_parameters())} == trainables
    assert {*model.state_dict()} == WHOLE_PATHS | SECOND_PATHS
    assert {*pickle.loads(pickle.dumps(model)).state_dict()} == WHOLE_PATHS | SECOND_PATHS
    other.load_state_dict(model.state_dict(), assign=assign)
    np.testing.assert_equal(state(other), state(model))
    assert {*other.double().eval().state_dict()} == WHOLE_PATHS | SECOND_PATHS
    assert {module.training for module in other.modules()} == {False}


@pytest.mark.parametrize("left_out", ["0.head.weight", "0.body.0.weight"])
def test_load_state_dict_goes_both_ways_with_pytorchs_own_module(left_out):
    nn = torch.nn
    head = nn.Linear(3, 3)
    own = nn.Sequential(nn.ModuleDict({"body": nn.Sequential(nn.Linear(3, 3)), "head": head}))
    head.weight, head.decoder = own[0]["body"][0].weight, nn.ParameterDict({"bias": head.bias})
    model = lower(freeze(Chain([Tied()]), "0.head.bias"), "torch")
    own.load_state_dict(model.state_dict())
    assert torch.equal(head.weight, model.get_parameter("0.body.0.weight"))
    nn.init.normal_(head.weight)
    model.load_state_dict({k: x for k, x in own.state_dict().items() if k != left_out})
    assert torch.equal(head.weight, model.get_parameter("0.body.0.weight"))


def test_functional_call():
    spec = Chain([Odd(), Tied()])
    model, other = lower(spec, "torch").eval(), lower(spec, "torch", seed=1)
    arrays = dict(other.named_parameters()) | {"0.my-mask": other.get_buffer("0.my-mask")}
    before = run(model, X)
    y = torch.func.functional_call(model, arrays, torch.tensor(X))
    np.testing.assert_equal(y.detach().numpy(), run(other, X))
    np.testing.assert_equal(run(model, X), before)


def test_the_dtype_follows_the_arrays_of_a_functional_call():
    model = lower(Chain([Named({"a": Dense(3, 3)})]), "torch")
    doubles = {path: x.double() for path, x in model.named_parameters()}
    assert (
        torch.func.functional_call(model, doubles, torch.tensor(X).double()).dtype == torch.float64
    )


def test_a_member_is_replaced_by_its_attribute_or_by_its_name():
    model = lower(Chain([Odd(), Dense(3, 3), Named({"a": Dense(3, 3)})]), "torch")
    model.layers[0].lambda_ = torch.nn.Parameter(torch.zeros(3, 3))
    model.set_submodule("1", torch.nn.Identity())
    model.layers[-1].layers["a"] = torch.nn.PReLU(init=1)
    assert not run(model, X).any()
    assert [*state(model)][-1] == "2.a.weight"
    assert not model.state_dict()["0.lambda"].any()
    with pytest.raises(SpecError, match="cannot be None"):
        setattr(model, "1", None)
    with pytest.warns(UserWarning, match="will not call the new child '3'"):
        model.add_module("3", torch.nn.ReLU())
    model.layers[2].layers = {"b": torch.nn.PReLU()}
    assert [*model.layers[2].state_dict()] == ["b.weight"]


@pytest.mark.promises
@each_framework
def test_compiled_gradients_go_by_path(backend):
    spec = Chain([Named({"keys": Odd(), "my-name": Tied()}), Dense(3, 3)])
    model = lower(spec, backend)
    (y, eager), (compiled_y, compiled) = (
        gradients(model, X, compiler=x) for x in (None, "aot_eager")
    )
    trainables = {path for path, x in array_fields(spec).items() if x.role == "trainable"}
    assert {*eager} == {"x", *trainables}
    assert_close(compiled | {"y": compiled_y}, eager | {"y": y})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow", "nnx", "keras"])
def test_conformance(backend, checked):
    report = checked(whole(), [backend])
    assert report.ok, str(report)


@pytest.mark.slow
@each_framework
@pytest.mark.parametrize("options", [[], ["--standalone"]])
def test_built_files(backend, options, tmp_path):
    (tmp_path / "specs.py").write_text("import renamed_specs\nmodel = renamed_specs.whole()")
    assert main(["build", str(tmp_path / "specs.py"), "--backend", backend, *options]) == 0
    model = runpy.run_path(str(tmp_path / f"specs_{backend}.py"))["Model"]()
    reference = lower(whole(), "numpy")
    assert_close(state(model), state(reference))
    np.testing.assert_allclose(run(model, X), reference(X), 1e-4, 1e-5)
    model = load(model, {"0.forward.head.weight": np.eye(3)}, strict=False)
    np.testing.assert_equal(state(model)["0.forward.body.0.weight"], np.eye(3))
    if backend == "torch":
        assert {*model.state_dict()} == WHOLE_PATHS | SECOND_PATHS
        model.load_state_dict(lower(whole(), "torch").state_dict())
