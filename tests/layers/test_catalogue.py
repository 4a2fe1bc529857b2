"""Every ready-made layer: on each backend, and beside its peer in `torch.nn`."""

import importlib
import pkgutil

import numpy as np
import pytest
from catalogue import CHECKED, IMAGE, SEQUENCE, SPECS, example_of, input_of, model_of, sample_shape
from frameworks import each_backend, run_training
from installed import nn, torch

from isolayer import layers
from isolayer.backends import load, lower, state
from isolayer.conformance import suite
from isolayer.spec import Layer, SpecError
from isolayer.spec.structure import first_paths


def test_none_is_left_out():
    used = {type(layer).__name__ for spec in CHECKED.values() for layer in first_paths(spec)}
    assert set(layers.__all__) <= used


def test_every_documented_layer_class_is_exported():
    """A file that the list in layers/__init__.py forgot would have no tests and no docs."""
    for found in pkgutil.walk_packages(layers.__path__, "isolayer.layers."):
        for name, member in vars(importlib.import_module(found.name)).items():
            if isinstance(member, type) and issubclass(member, Layer) and member is not Layer:
                assert (name in layers.__all__) == (">>>" in (member.__doc__ or "")), name


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("MLP", SEQUENCE),
        ("Flatten", SEQUENCE),
        ("GRU", SEQUENCE),
        ("Reverse", None),
        ("Normal", None),
    ],
)
def test_a_docstring_gives_an_instance_to_test(name, shape):
    spec = example_of(getattr(layers, name))
    assert (type(spec).__name__, sample_shape(spec)) == (name, shape)


def test_a_layer_of_images_is_given_images():
    assert sample_shape(layers.Conv(4, 2, 2)) == IMAGE


test_conformance = pytest.mark.slow(suite(CHECKED))
# Fewer examples leave out the special values and large sizes, which take most of the time.
# These take minutes to compile, so of the whole flows only `SplineFlow` is among them.
SLOWEST = "Flow", "FlowEnsemble", "ObservedFlow"
USUAL = {name: spec for name, spec in CHECKED.items() if name not in SLOWEST}
test_conformance_on_usual_cases = pytest.mark.promises(suite(USUAL, examples=8))


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_training_gives_the_references_outputs_and_buffers(backend, name):
    (y, model), (expected, reference) = (
        run_training(model_of(name, each, random="portable"), input_of(name))
        for each in (backend, "numpy")
    )
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    for path, array in state(reference).items():
        np.testing.assert_allclose(state(model)[path], array, 1e-5, 1e-5)


@each_backend
def test_batch_norm_by_its_definition(backend):
    _, model = run_training(lower(layers.BatchNorm(1), backend), [[0.0], [2.0]])
    _, model = run_training(model, np.empty((0, 1)))
    found = {path: array.item() for path, array in state(model).items()}
    assert found == pytest.approx({"scale": 1, "shift": 0, "mean": 0.1, "var": 1.1})
    with pytest.raises(SpecError, match="one value for each channel"):
        run_training(model, [[1.0]])


def twin(spec, peer, **paths):
    """The reference with the arrays of a peer, which first gets random ones."""
    torch.manual_seed(0)
    for array in peer.double().state_dict().values():
        if array.is_floating_point():
            array.uniform_(0.1, 1)
    return load(lower(spec, "numpy"), {path: read(peer) for path, read in paths.items()})


def assert_same(got, expected):
    torch.testing.assert_close(torch.from_numpy(got), expected.detach())


def random(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def assert_same_images(model, peer, x, **options):
    assert_same(model(x.numpy(), **options), peer(x.movedim(-1, 1)).movedim(1, -1))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"dilation": 2, "groups": 2},
        {"padding": "same"},
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2, "transposed": True},
        {"dilation": 2, "transposed": True},
    ],
    ids=str,
)
def test_conv(rank, options):
    window, is_transposed = (2, 3, 2)[:rank], "transposed" in options
    peer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(
        4, 6, window, **{name: value for name, value in options.items() if name != "transposed"}
    )

    def weight(peer):
        kernel = peer.weight
        if is_transposed:
            kernel = kernel.unflatten(0, (peer.groups, -1)).transpose(1, 2).flatten(0, 1)
        return kernel.permute(*range(2, rank + 2), 1, 0)

    model = twin(layers.Conv(4, 6, window, **options), peer, weight=weight, bias=lambda p: p.bias)
    assert_same_images(model, peer, random(2, *(5, 6, 4)[:rank], 4))


@pytest.mark.parametrize(
    ("spec", "peer"),
    [
        (layers.MaxPool(2), lambda: nn.MaxPool2d(2)),
        (layers.MaxPool(3, 2, 1), lambda: nn.MaxPool2d(3, 2, 1)),
        (layers.AvgPool(3, 2, 1), lambda: nn.AvgPool2d(3, 2, 1)),
        (layers.AvgPool(3, 2, 1, False), lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    ],
)
def test_pooling(spec, peer):
    assert_same_images(lower(spec, "numpy"), peer(), random(2, 5, 6, 3))


AFFINE = {"scale": lambda peer: peer.weight, "shift": lambda peer: peer.bias}


def test_norms():
    x = random(2, 3, 5, 6)
    peer = nn.LayerNorm((5, 6))
    assert_same(twin(layers.LayerNorm((5, 6)), peer, **AFFINE)(x.numpy()), peer(x))
    peer = nn.RMSNorm(6, eps=1e-5)
    assert_same(twin(layers.RMSNorm(6), peer, scale=AFFINE["scale"])(x.numpy()), peer(x))
    peer = nn.GroupNorm(2, 6)
    assert_same_images(twin(layers.GroupNorm(2, 6), peer, **AFFINE), peer, x)
    peer = nn.BatchNorm2d(6)
    running = {"mean": lambda peer: peer.running_mean, "var": lambda peer: peer.running_var}
    model = twin(layers.BatchNorm(6), peer, **AFFINE, **running)
    assert_same_images(model, peer, x, training=True)
    assert_same_images(model, peer.eval(), x)


def test_attention():
    peer, paths = nn.MultiheadAttention(6, 3, batch_first=True), {}
    for i, name in enumerate(["query", "key", "value"]):
        paths[f"{name}.weight"] = lambda peer, i=i: peer.in_proj_weight.chunk(3)[i].T
        paths[f"{name}.bias"] = lambda peer, i=i: peer.in_proj_bias.chunk(3)[i]
    paths["output.weight"] = lambda peer: peer.out_proj.weight.T
    paths["output.bias"] = lambda peer: peer.out_proj.bias
    x, context, mask = random(2, 4, 6), random(2, 5, 6).flip(0), random(4, 5) > -0.5
    model = twin(layers.MultiHeadAttention(6, 3), peer, **paths)
    got = model(x.numpy(), context.numpy(), mask.expand(2, 4, 5).numpy())
    assert_same(got, peer(x, context, context, attn_mask=~mask)[0])
    model = twin(layers.MultiHeadAttention(6, 3, causal=True), peer, **paths)
    assert_same(model(x.numpy()), peer(x, x, x, attn_mask=torch.ones(4, 4).triu(1) > 0)[0])


def test_recurrent_layers():
    x, hidden = random(2, 5, 3), random(2, 4)
    weights = {
        "input_weight": lambda peer: peer.weight_ih_l0.T,
        "hidden_weight": lambda peer: peer.weight_hh_l0.T,
    }
    peer = nn.GRU(3, 4, batch_first=True)
    biases = {"input_bias": lambda p: p.bias_ih_l0, "hidden_bias": lambda p: p.bias_hh_l0}
    model = twin(layers.GRU(3, 4), peer, **weights, **biases)
    assert_same(model.unroll(x.numpy(), hidden.numpy())[0], peer(x, hidden[None])[0])
    peer = nn.LSTM(3, 4, batch_first=True)
    spec = layers.LSTM(3, 4, reverse=True)
    model = twin(spec, peer, **weights, bias=lambda peer: peer.bias_ih_l0 + peer.bias_hh_l0)
    outputs, (last, cell) = peer(x.flip(1))
    for got, expected in zip(
        model.unroll(x.numpy()), (outputs.flip(1), last[0], cell[0]), strict=True
    ):
        assert_same(got, expected)


@pytest.mark.parametrize(
    ("make", "fragment"),
    [
        (lambda: layers.Conv(3, 4, 3, groups=2), "divisor of n_in=3"),
        (lambda: layers.Conv(3, 4, (1, 1, 1, 1)), "1, 2 or 3 axes"),
        (lambda: layers.Conv(3, 4, 3, stride=0), "stride is 0"),
        (lambda: layers.Conv(3, 4, 3, output_padding=1), "transposed=True"),
        (lambda: layers.MaxPool(0), "'kernel_size' is 0"),
        (lambda: layers.GroupNorm(4, 6), "divisor of n=6"),
        (lambda: layers.BatchNorm(4, momentum=99), "from 0 to 1"),
        (lambda: layers.Dropout(50), "from 0 to 1"),
        (lambda: layers.MultiHeadAttention(6, 4), "divisor of n=6"),
        (lambda: layers.MultiHeadAttention(8, 2, 0.1), "'causal' is 0.1"),
        (lambda: layers.GRU(3, 4, 2), "'reverse' is 2"),
        (lambda: layers.LSTM(3, 4, 1), "'reverse' is 1"),
        (lambda: layers.Conv(3, 4, 3, transposed="no"), "True or False"),
        (lambda: layers.AvgPool(2, count_padding=None), "True or False"),
        (lambda: layers.Dense(3), "'n_out'. Its fields are: n_in, n_out"),
        (lambda: layers.Sequential(layers.Flatten(), layers.Flatten()), "Its fields are: layers"),
        (lambda: layers.MLP(4), "MLP([784, 256, 10])"),
        (lambda: layers.Residual([layers.Flatten()]), "Sequential"),
    ],
)
def test_a_bad_field_is_named(make, fragment):
    with pytest.raises(SpecError) as caught:
        lower(make(), "numpy")
    assert fragment in str(caught.value)


def test_a_shape_error_deep_inside_names_the_path_both_shapes_and_the_line():
    block = layers.Sequential([layers.Conv(3, 8, 3, padding="same"), layers.BatchNorm(4)])
    with pytest.raises(SpecError) as caught:
        lower(layers.Sequential([layers.Conv(1, 3, 1), layers.Residual(block)]), "torch")
    for fragment in ("BatchNorm at layers.1.body.layers.1", ", 8]", "[..., 4]", "block = layers"):
        assert fragment in str(caught.value)


@each_backend
def test_so_does_one_that_only_the_call_can_find(backend):
    spec = layers.Sequential([layers.Conv(3, 4, 3), layers.Flatten(), layers.Dense(10, 2)])
    with pytest.raises(SpecError) as caught:
        lower(spec, backend)(np.ones((2, 8, 8, 3)))
    for fragment in ("Dense at layers.2", "[2, 144]", "[..., 10]", "spec = layers.Sequential"):
        assert fragment in str(caught.value)
    with pytest.raises(SpecError, match="Channels come last"):
        lower(spec, backend)(np.ones((2, 3, 8, 8)))
