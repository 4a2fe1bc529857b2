"""The three kernels of graphs between guard bands, against loops over the edges."""

import numpy as np
import pytest

from isolayer.conformance.cases.trials import _pattern, as_layer
from isolayer.kernels.gather_sum.cpu import _borders
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.forms import bound
from isolayer.kernels.machinery.host import Threads, run_on_host
from isolayer.spec import ops
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace

slow = pytest.mark.slow
each_route = pytest.mark.parametrize("route", ["cpu", pytest.param("interpret", marks=slow)])
each_dtype = pytest.mark.parametrize(
    ("dtype", "ints"), [("float32", "int64"), pytest.param("float64", "int32", marks=slow)]
)


def both_passes(function, route, arrays, upstream, threads=2):
    """The result, and then the gradients. `function` takes the arrays in its kernel's order."""
    [form] = kernel_forms(trace(as_layer(function, *map(_pattern, arrays))))
    kernel = bound(form, upstream.dtype.name)

    def run(inputs, backward):
        outputs = [np.empty(*x) for x in kernel.outputs([*map(Layout.of, inputs)], (), backward)]
        run_on_host(kernel, route, inputs, outputs, (), backward, Threads(threads), is_guarded=True)
        return outputs

    [y] = run(arrays, False)
    return [y, *run([*arrays, *[y] * kernel.definition.saves_results, upstream], True)]


def wild(rng, size, edges, dtype):
    """Half are 0, none is 1, and some lie just outside the range or as far as can be."""
    limits = np.iinfo(dtype)
    outside = [size, -size - 1, limits.max, limits.min, *([2**32, 2 - 2**32] * (limits.bits > 32))]
    ids = rng.integers(-size, size, edges) * rng.integers(2, size=edges)
    ids[ids % size == 1] = 2 % size
    ids[rng.choice(edges, len(outside), replace=False)] = outside
    return ids.astype(dtype)


def row(table, index, fill):
    return table[index] if -len(table) <= index < len(table) else np.full(table.shape[1:], fill)


def add(table, index, value):
    if -len(table) <= index < len(table):
        table[index] += value


def assert_close(found, expected):
    share = 1e-5 if found[0].dtype == np.float32 else 1e-13
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, share, 10 * share)


def summing(count, fill, is_weighted):
    if is_weighted:
        return lambda x, s, t, w: ops.segment_sum(ops.take(x, s, 0, fill) * w, t, count)
    return lambda x, s, t: ops.segment_sum(ops.take(x, s, 0, fill), t, count)


def sum_by_edges(x, sources, ids, weights, upstream, fill):
    y, of_x, of_weights = (np.zeros(each.shape) for each in (upstream, x, weights))
    for edge, (source, target) in enumerate(zip(sources, ids, strict=True)):
        if -len(y) <= target < len(y):
            y[target] += weights[edge] * row(x, source, fill)
            add(of_x, source, weights[edge] * upstream[target])
            products = row(x, source, fill) * upstream[target]
            by_head = products.reshape(weights[edge].size, -1).sum(1)
            of_weights[edge] = by_head.reshape(weights.shape[1:])
    return y, of_x, of_weights


@each_route
@each_dtype
@pytest.mark.parametrize(
    ("shape", "weight", "fill"),
    [
        ((), (), 0),
        ((131,), None, 2),
        ((19,), (1,), np.nan),
        ((3, 8), (3, 1), 0),
        ((2, 3, 5), (2, 1, 1), -1),
    ],
)
def test_gather_sum(route, dtype, ints, shape, weight, fill):
    rng, nodes, count, edges = np.random.default_rng(0), 6, 5, 83
    x, weights, upstream = (
        rng.normal(size=size).astype(dtype)
        for size in ((nodes, *shape), (edges, *(weight or ())), (count, *shape))
    )
    arrays = [x, wild(rng, nodes, edges, ints), wild(rng, count, edges, ints), weights]
    if weight is None:
        weights[...] = 1
    given = arrays[: 3 if weight is None else 4]
    found = both_passes(summing(count, fill, weight is not None), route, given, upstream)
    assert_close(found, sum_by_edges(*arrays, upstream, fill)[: len(found)])
    assert not found[0][1].any()
    assert not found[1][1].any()


@each_route
def test_a_dropped_edge_may_have_any_weight(route):
    x, weights = np.ones((2, 3), np.float32), np.float32([[2], [np.nan], [np.inf]])
    arrays = [x, np.array([0, 1, 2]), np.array([1, 2, 2]), weights]
    y, of_x, of_weights = both_passes(summing(2, np.nan, True), route, arrays, x)
    assert [z[:, 0].tolist() for z in (y, of_x, of_weights)] == [[0, 2], [2, 0], [3, 0, 0]]


def softmax_by_segments(x, ids, count, upstream):
    y, of_x = np.zeros((2, *x.shape))
    for segment in range(count):
        if (own := (ids == segment) | (ids == segment - count)).any():
            powers = np.exp(x[own].astype(float) - x[own].max(0))
            y[own] = powers / powers.sum(0)
            of_x[own] = y[own] * (upstream[own] - (y[own] * upstream[own]).sum(0))
    return y, of_x


@each_route
@each_dtype
@pytest.mark.parametrize("columns", [1, 19])
def test_segment_softmax(route, dtype, ints, columns):
    rng = np.random.default_rng(0)
    (x, upstream), ids = rng.normal(size=(2, 83, columns)).astype(dtype), wild(rng, 5, 83, ints)
    x[ids == 0] -= 1000
    x[ids == 5] = upstream[ids == 5] = np.nan
    found = both_passes(lambda x, ids: ops.segment_softmax(x, ids, 5), route, [x, ids], upstream)
    assert_close(found, softmax_by_segments(x, ids, 5, upstream))


def attending(count):
    def function(a, sources, b, targets, ids):
        scores = ops.take(a, sources, 0, 0.5) + ops.take(b, targets, 0, 0.5)
        return ops.segment_softmax(ops.leaky_relu(scores, 0.2), ids, count)

    return function


@each_route
@each_dtype
@pytest.mark.parametrize("heads", [1, 3])
def test_edge_softmax(route, dtype, ints, heads):
    rng = np.random.default_rng(0)
    a, b, upstream = ((rng.integers(-8, 9, (n, heads)) / 4).astype(dtype) for n in (6, 4, 83))
    b[0, 0] = -a[0, 0]
    sources, targets, ids = (wild(rng, size, 83, ints) for size in (6, 4, 5))
    ends = [*zip(sources, targets, strict=True)]
    sums = np.array([row(a, source, 0.5) + row(b, target, 0.5) for source, target in ends])
    assert (sums == 0).any()
    slopes, (of_a, of_b) = np.where(sums > 0, 1, 0.2), (np.zeros(x.shape) for x in (a, b))
    y, of_scores = softmax_by_segments(sums * slopes, ids, 5, upstream)
    for (source, target), share in zip(ends, of_scores * slopes, strict=True):
        add(of_a, source, share)
        add(of_b, target, share)
    found = both_passes(attending(5), route, [a, sources, b, targets, ids], upstream)
    assert_close(found, [y, of_a, of_b])


@pytest.mark.parametrize("name", ["gather_sum", "segment_softmax", "edge_softmax"])
def test_threads_change_no_bit(name):
    rng, nodes, edges = np.random.default_rng(0), 300, 120_011
    x, weights = (rng.standard_normal((n, 3, 9), np.float32) for n in (nodes, edges))
    sources, ids = (wild(rng, nodes, edges, "int64") for _ in range(2))
    scores, slopes = weights[..., 0], weights[..., 1]
    function, arrays, upstream = {
        "gather_sum": (summing(nodes, 0, True), [x, sources, ids, weights[..., :1]], x),
        "segment_softmax": (lambda x, i: ops.segment_softmax(x, i, nodes), [scores, ids], slopes),
        "edge_softmax": (attending(nodes), [x[..., 0], sources, x[..., 1], ids, ids], slopes),
    }[name]
    alone, *others = (both_passes(function, "cpu", arrays, upstream, n) for n in (1, 2, 5))
    for found in others:
        assert [y.tobytes() for y in found] == [y.tobytes() for y in alone]


def test_threads_get_equal_shares_of_the_edges_and_not_of_the_nodes():
    ids = np.int64(np.random.default_rng(0).random(100_000) ** 4 * 1000)
    ids[::2] = 1000  # padding
    shares = np.histogram(ids[1::2], _borders(ids, 1000, 3))[0] / 50_000
    np.testing.assert_allclose(shares, 1 / 3, atol=0.06)
