"""The graph layers, beside dense matrices in NumPy, and beside PyTorch Geometric if it is there."""

import numpy as np
import pytest
from frameworks import each_backend, each_framework, run, run_training
from installed import jax, tf, torch

from isolayer.backends import lower, state
from isolayer.conformance import suite
from isolayer.layers import GraphAttention, GraphConv
from isolayer.spec import SpecError, init
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace

slow = pytest.mark.slow
RNG, NODES, BIAS = np.random.default_rng(0), 7, init.normal(1)
X = RNG.normal(size=(NODES, 3))
# 0 -> 1 three times, a loop at 2 and two at 3. Nothing reaches 5, and 6 is isolated.
EDGES = np.array([[0, 0, 1, 2, 3, 0, 3, 4, 5, 2, 3], [1, 1, 0, 2, 3, 1, 3, 2, 4, 3, 0]])
WEIGHTS = RNG.uniform(0.2, 2, EDGES.shape[1])
CONV, ATTENTION = GraphConv(3, 4, bias=BIAS), GraphAttention(3, 4, 2, bias=BIAS)
USES = {
    "conv": (CONV, ()),
    "conv with weights": (CONV, (WEIGHTS,)),
    "conv with no loops": (GraphConv(3, 4, "relu", self_loops=False, bias=None), (WEIGHTS,)),
    "attention": (ATTENTION, ()),
    "attention, averaged": (GraphAttention(3, 4, 3, concat=False, bias=BIAS), ()),
    "attention with no loops": (GraphAttention(3, 1, activation="relu", self_loops=False), ()),
}
each_use = pytest.mark.parametrize("name", USES)


def adjacency(spec, weights=None):
    matrix, loops = np.zeros((NODES, NODES)), np.ones(NODES)
    for edge, (source, target) in enumerate(EDGES.T):
        weight = 1 if weights is None else weights[edge]
        matrix[target, source] += weight
        loops[target] = weight if source == target else loops[target]
    if spec.self_loops:
        np.fill_diagonal(matrix, loops)
    return matrix


def by_matrices(spec, *weights):
    arrays, matrix = state(lower(spec, "numpy")), adjacency(spec, *weights)
    h = X @ arrays["weight"]
    if isinstance(spec, GraphConv):
        scale = np.array([degree**-0.5 if degree else 0 for degree in matrix.sum(1)])
        y = (scale[:, None] * matrix * scale) @ h
    else:
        heads = []
        for at, own in enumerate(np.split(h, spec.heads, 1)):
            ends = own @ arrays["target_attention"][at], own @ arrays["source_attention"][at]
            powers = matrix * np.exp(np.maximum(scores := np.add.outer(*ends), 0.2 * scores))
            heads.append(powers @ own / np.maximum(powers.sum(1, keepdims=True), 1e-300))
        y = np.concatenate(heads, 1) if spec.concat else np.mean(heads, 0)
    y = y + arrays.get("bias", 0)
    return np.maximum(y, 0) if spec.activation else y


def padded(*weights):
    """With some ends counted from the last node, and with edges that must be dropped."""
    edges = EDGES - NODES * (np.arange(EDGES.size).reshape(EDGES.shape) % 3 == 0)
    dropped = [[NODES, 1, NODES, -NODES - 1, 2**31 - 1, 0], [NODES, NODES, 0, 6, 6, -(2**31)]]
    return np.hstack([edges, dropped]), *(np.append(w, [np.nan] * 6) for w in weights)


@each_use
@pytest.mark.parametrize(
    ("backend", "kernels"),
    [
        ("numpy", "auto"),
        ("torch", "off"),
        *(pytest.param(b, "off", marks=slow) for b in ("jax", "tensorflow")),
        *(pytest.param(b, "require", marks=slow) for b in ("torch", "jax", "tensorflow")),
        pytest.param("torch", "interpret", marks=slow),
    ],
)
def test_it_equals_the_dense_formula_with_padding_or_without(name, backend, kernels):
    spec, weights = USES[name]
    model, expected = lower(spec, backend, kernels=kernels), by_matrices(spec, *weights)
    for arguments in ((EDGES, *weights), padded(*weights)):
        np.testing.assert_allclose(run(model, X, *arguments), expected, 1e-5, 1e-6)


@each_use
@pytest.mark.parametrize("kernels", ["off", pytest.param("require", marks=slow)])
def test_padding_changes_no_gradient(name, kernels):
    spec, weights = USES[name]
    model = lower(spec, "torch", dtype="float64", kernels=kernels)

    def slopes(edges, *weights):
        floats = [torch.tensor(x, requires_grad=True) for x in (X, *weights)]
        y = model(floats[0], edges, *floats[1:])
        return torch.autograd.grad(y.sin().sum(), [*floats, *model.parameters()])

    for got, expected in zip(slopes(*padded(*weights)), slopes(EDGES, *weights), strict=True):
        torch.testing.assert_close(got[: len(expected)], expected)
        assert not got[len(expected) :].any()


@slow
@each_use
@pytest.mark.filterwarnings("ignore")
def test_it_equals_pytorch_geometric_with_its_gradients(name):
    geometric, (spec, weights) = pytest.importorskip("torch_geometric.nn"), USES[name]
    model = lower(spec, "torch", dtype="float64", kernels="require")
    options = {"add_self_loops": spec.self_loops, "bias": spec.bias is not None}
    arrays = {"lin.weight": model.weight.T, **({"bias": model.bias} if options["bias"] else {})}
    if isinstance(spec, GraphConv):
        peer = geometric.GCNConv(3, spec.n_out, **options)
    else:
        peer = geometric.GATConv(3, spec.n_out, spec.heads, spec.concat, **options)
        arrays |= {"att_src": model.source_attention[None], "att_dst": model.target_attention[None]}
    x, edges, *given = map(torch.tensor, (X, EDGES, *weights))
    expected = torch.func.functional_call(peer, arrays, (x.requires_grad_(), edges, *given))
    results = model(x, edges, *given), expected.relu() if spec.activation else expected
    slopes = (torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]) for y in results)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*slopes)


def test_both_take_the_kernels():
    names = [{form.name for form in kernel_forms(trace(spec))} for spec in (CONV, ATTENTION)]
    assert names == [{"gather_sum"}, {"edge_softmax", "gather_sum"}]


@slow
@each_backend
@pytest.mark.parametrize("spec", [CONV, ATTENTION])
@pytest.mark.parametrize("nodes", [0, NODES])
def test_with_no_edges_each_node_keeps_to_itself(backend, spec, nodes):
    model = lower(spec, backend, kernels="require")
    expected = X[:nodes] @ state(model)["weight"] + state(model)["bias"]
    np.testing.assert_allclose(run(model, X[:nodes], EDGES[:, :0]), expected, 1e-5, 1e-6)


@slow
@each_framework
@pytest.mark.parametrize("spec", [CONV, ATTENTION])
def test_compiled_code_takes_edge_lists_of_any_length(backend, spec, routes):
    model, x = lower(spec, backend, kernels="require"), np.float32(X)
    if backend == "torch":
        call = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        wrap = torch.tensor
    elif backend == "jax":
        call, wrap = jax.jit(model.forward), np.asarray
    else:
        signature = [tf.TensorSpec((None, 3)), tf.TensorSpec((2, None), tf.int64)]
        call, wrap = tf.function(lambda *xs: model(*xs), input_signature=signature), np.asarray
    for edges in (EDGES, EDGES[:, :5], EDGES[:, :0]):
        y = call(wrap(x), wrap(edges))
        y = y.detach() if backend == "torch" else y
        np.testing.assert_allclose(y, lower(spec, "numpy")(x, edges), 1e-5, 1e-6)
    assert routes


def test_a_hub_of_more_edges_than_float16_can_count():
    edges = np.tile([[1], [0]], 70_000)
    model = lower(GraphConv(1, 1, weight=init.ones), "torch", dtype="float16", kernels="off")
    np.testing.assert_allclose(run(model, [[0], [2]], edges)[0], 2 * 70_000**0.5, 2e-3)


def test_dropout_drops_whole_edges_and_only_in_training():
    spec = GraphAttention(1, 2, dropout=0.5, weight=init.ones)
    model, x, edges = lower(spec, "numpy"), np.ones((50, 1)), EDGES[:, :0]
    assert {*map(tuple, run_training(model, x, edges)[0])} == {(0, 0), (2, 2)}
    assert (model(x, edges) == 1).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GraphAttention(3, 4, heads=0), "field 'heads' is 0"),
        (lambda: GraphAttention(3, 4, 2, 0.6), "field 'concat' is 0.6"),
        (lambda: GraphAttention(3, 4, dropout=2), "field 'dropout' is 2"),
        (lambda: GraphConv(3, 4, self_loops=1), "field 'self_loops' is 1"),
        (lambda: lower(CONV, "torch")(X, EDGES.T), r"edges has shape \[11, 2\]"),
        (lambda: lower(CONV, "torch")(X, EDGES, WEIGHTS[1:]), r"edge_weights has shape \[10\]"),
        (lambda: lower(ATTENTION, "torch")(X, EDGES / 2), "edges"),
    ],
)
def test_bad_input_names_its_field(make, message):
    with pytest.raises(SpecError, match=message):
        make()


test_conformance_with_the_kernels = slow(
    suite({"GraphConv": CONV, "GraphAttention": ATTENTION}, kernels="require")
)
