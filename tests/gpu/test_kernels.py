"""Each kernel, dtype and strategy through each framework, both passes, against the plain form."""

import functools
import runpy
from pathlib import Path
from typing import Any, NamedTuple

import card
import ml_dtypes
import numpy as np
import own_kernels
import pytest
from frameworks import INSTALLED
from installed import torch
from kernel_uses import assert_close
from rows import awkward

from isolayer.backends import lower
from isolayer.conformance.cases.trials import _pattern, as_layer
from isolayer.conformance.workers.drivers import find_driver
from isolayer.conformance.workers.drivers.base import Invocation
from isolayer.kernels.spline import LEAST_SIZE
from isolayer.kernels.workloads import WORKLOADS, kernel_of
from isolayer.layers import TopK
from isolayer.spec import ops
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace

BOUND = 3
KERNELS = {name.split()[0]: kernel_of(name).definition for name in WORKLOADS}


class Case(NamedTuple):
    function: Any
    arrays: Any  # from a generator and a dtype, so that only the test that runs it pays
    results: list  # the shapes of those that are floats
    is_large: bool


def top_k(rows, width, k, by="value", is_large=False):
    return Case(
        lambda x: ops.keep_top_k(x, k, by=by),
        lambda rng, dtype: [awkward((rows, width), dtype)],
        [(rows, width)],
        is_large,
    )


def quarters(rng, dtype, *shapes):
    """Their sums of products are exact in float32, so no rounding can flip a tie or a kink."""
    return [(rng.integers(-8, 9, shape) / 4).astype(dtype) for shape in shapes]


def product(rows, width, k, n_out, by="value", is_large=False):
    return Case(
        lambda x, weight: ops.keep_top_k(x, k, by=by) @ weight,
        lambda rng, dtype: quarters(rng, dtype, (rows, width), (width, n_out)),
        [(rows, n_out)],
        is_large,
    )


def masked(rows, n_in, n_out, activation=None, is_large=False, transposed=False):
    def arrays(rng, dtype):
        x, weight, bias = quarters(rng, dtype, (rows, n_in), (n_in, n_out), n_out)
        mask = rng.random((n_in, n_out)) < 0.5
        mask[: n_in // 2, : n_out // 2] = False
        weight, mask = (weight.T.copy(), mask.T.copy()) if transposed else (weight, mask)
        return [x, (weight / 16).astype(dtype), mask, *([bias] if activation else [])]

    def with_activation(x, weight, mask, bias):
        return activation(x @ ops.where(mask, weight, 0) + bias)

    def bare(x, weight, mask):
        kept = ops.where(mask, weight, 0)
        return x @ (kept.T if transposed else kept)

    return Case(with_activation if activation else bare, arrays, [(rows, n_out)], is_large)


def connections(rows, n_in, n_out, count, is_large=False):
    def arrays(rng, dtype):
        ends = [rng.integers(-n - 1, n + 1, count) for n in (n_in, n_out)]
        return [*quarters(rng, dtype, (rows, n_in), count), *ends]

    def function(x, values, sources, targets):
        return ops.sparse_matmul(x, values, sources, targets, n_out)

    return Case(function, arrays, [(rows, n_out)], is_large)


def cross_entropy(rows, width, classes, is_large=False):
    def arrays(rng, dtype):
        x, weight = quarters(rng, dtype, (rows, width), (width, classes))
        labels = rng.integers(classes, size=rows)
        labels[0], labels[1::7] = classes - 1, -100
        return [x, (weight / 8).astype(dtype), labels]

    def function(x, weight, labels):
        return ops.linear_cross_entropy(x, weight, labels, ignore_index=-100)

    return Case(function, arrays, [rows], is_large)


def grouped(rows, groups, n_in, n_out, is_large=False):
    def arrays(rng, dtype):
        x, weights = quarters(rng, dtype, (rows, n_in), (groups, n_in, n_out))
        # Uneven, with negative ids and an empty group.
        ids = np.minimum(*rng.integers(max(groups - 1, 1), size=(2, rows)))
        return [x, (weights / 16).astype(dtype), ids - groups * rng.integers(2, size=rows)]

    return Case(ops.grouped_matmul, arrays, [(rows, n_out)], is_large)


def recurrence(*shape, is_large=False):
    def arrays(rng, dtype):
        return [rng.uniform(-1, 1, shape).astype(dtype), *quarters(rng, dtype, shape)]

    return Case(lambda a, b: ops.linear_recurrence(a, b, 1), arrays, [shape], is_large)


def nearest(n, width, count, is_large=False):
    def indices(x):
        return ops.nearest(x, count)[1]

    return Case(indices, lambda rng, dtype: quarters(rng, dtype, (n, width)), [], is_large)


def spline(rows, bins, inverse=False, periodic=False, is_large=False):
    def arrays(rng, dtype):
        sizes = bins, bins, bins if periodic else bins - 1
        widths, heights, slopes = (rng.normal(0, 0.5, (rows, n)).astype(dtype) for n in sizes)
        x = rng.uniform(-1.2 * BOUND, 1.2 * BOUND, rows).astype(dtype)
        powers = np.exp((heights if inverse else widths).astype(float))
        shares = (1 - LEAST_SIZE) * powers / powers.sum(1, keepdims=True) + LEAST_SIZE / bins
        knots = BOUND * (2 * shares.cumsum(1) - 1)
        # The gradient of the log-slope jumps at a knot, and rounding picks the side.
        x[np.abs(knots - x.astype(float)[:, None]).min(1) < 1e-4] = 2 * BOUND
        return [x, widths, heights, slopes]

    def function(x, widths, heights, slopes):
        return ops.spline(x, widths, heights, slopes, BOUND, inverse=inverse)

    return Case(function, arrays, [rows, rows], is_large)


def ends(rng, nodes, edges):
    """Crowded towards node 0. Some count from the end, and some are out of range."""
    return np.int64(rng.uniform(-1.02, 1.02, (2, edges)) ** 3 * nodes)


def gather_sum(nodes, edges, row, weight=None, is_large=False):
    def arrays(rng, dtype):
        shapes = [(nodes, *row), *([(edges, *weight)] if weight else [])]
        return [ends(rng, nodes, edges), *quarters(rng, dtype, *shapes)]

    def bare(ends, x):
        return ops.segment_sum(ops.take(x, ends[0], 0, 0), ends[1], nodes)

    def weighted(ends, x, weights):
        return ops.segment_sum(ops.take(x, ends[0], 0, 0) * weights, ends[1], nodes)

    return Case(weighted if weight else bare, arrays, [(nodes, *row)], is_large)


def segment_softmax(nodes, edges, heads, is_large=False):
    return Case(
        lambda x, ids: ops.segment_softmax(x, ids, nodes),
        lambda rng, dtype: [*quarters(rng, dtype, (edges, heads)), ends(rng, nodes, edges)[0]],
        [(edges, heads)],
        is_large,
    )


def edge_softmax(nodes, edges, heads, is_large=False):
    def function(a, b, ends):
        scores = ops.take(a, ends[0], 0, 0) + ops.take(b, ends[1], 0, 0)
        return ops.segment_softmax(ops.leaky_relu(scores, 0.2), ends[1], nodes)

    def arrays(rng, dtype):
        return [*quarters(rng, dtype, *[(nodes, heads)] * 2), ends(rng, nodes, edges)]

    return Case(function, arrays, [(edges, heads)], is_large)


CASES = {
    "edge_softmax": {
        "odd": edge_softmax(7, 131, 3),
        "large": edge_softmax(50_000, 500_000, 8, is_large=True),
    },
    "gather_sum": {
        "bare": gather_sum(7, 131, (131,)),
        "heads": gather_sum(7, 131, (3, 5), (3, 1)),
        "large": gather_sum(50_000, 500_000, (64,), (1,), is_large=True),
    },
    "grouped_matmul": {
        "one row": grouped(1, 1, 1, 1),
        "odd": grouped(259, 4, 67, 71),
        "many groups, large": grouped(1031, 300, 35, 19, is_large=True),
        "large": grouped(8192, 16, 512, 1024, is_large=True),
    },
    "keep_top_k": {
        "short": top_k(37, 50, 9, "magnitude"),
        "wide": top_k(3, 3001, 1),
        "widest": top_k(3, 9001, 9000),
        "long": top_k(2, 16_411, 5000),
        "short, large": top_k(100_352, 64, 8, is_large=True),
        "wide, large": top_k(2048, 4096, 32, is_large=True),
        "many long, large": top_k(513, 20_011, 35, is_large=True),
        "long, large": top_k(32, 100_352, 10_035, is_large=True),
    },
    "linear_cross_entropy": {
        "one row": cross_entropy(1, 1, 3),
        "odd": cross_entropy(131, 67, 301),
        "large": cross_entropy(1031, 576, 16_411, is_large=True),
    },
    "linear_recurrence": {
        "odd": recurrence(2, 131, 5),
        "along the last axis": recurrence(37, 9),
        "long, large": recurrence(3, 2500, is_large=True),
        "large": recurrence(8, 2048, 256, is_large=True),
    },
    "masked_product": {
        "bare": masked(1, 33, 1),
        "transposed": masked(17, 131, 67, transposed=True),
        **{name: masked(67, 131, 135, getattr(ops, name)) for name in ("relu", "silu", "tanh")},
        "sigmoid": masked(17, 31, 63, ops.sigmoid),
        "gelu, large": masked(64, 1024, 1024, ops.gelu),
    },
    "nearest_indices": {
        "odd": nearest(131, 3, 5),
        "many kept": nearest(75, 1, 70),
        "large": nearest(8192, 64, 16, is_large=True),
    },
    "segment_softmax": {
        "odd": segment_softmax(7, 131, 19),
        "large": segment_softmax(50_000, 500_000, 8, is_large=True),
    },
    "sparse_matmul": {
        "one row": connections(1, 3, 1, 5),
        "odd": connections(67, 19, 35, 301),
        "large": connections(256, 2048, 2048, 100_000, is_large=True),
    },
    "spline": {
        "odd": spline(259, 5),
        "inverse and periodic": spline(1, 3, inverse=True, periodic=True),
        "inverse, large": spline(131_072, 16, inverse=True, is_large=True),
        "large": spline(131_072, 16, is_large=True),
    },
    "top_k_product": {
        "odd": product(5, 4099, 19, 131, "magnitude"),
        "large": product(1024, 16_384, 32, 512, is_large=True),
    },
}


def both_passes(backend, spec, arrays, upstream, dtype, kernels):
    kind = find_driver(backend)
    call = Invocation("forward", False, dict(zip("abcd", arrays, strict=False)), upstream, 4, {})
    with kind.allowing(dtype):
        driver = kind(functools.partial(lower, spec, backend, dtype=dtype, kernels=kernels), ())
        outcome = driver.differentiate(call, "jit" if backend == "jax" else "eager")
    is_on_cpu = "cpu" in str(driver.device_of(outcome.outputs[0])).lower()
    assert is_on_cpu == (card.MODE == "rehearsal")
    gradients = outcome.input_gradients.values() if upstream[0] is not None else ()
    return [driver.to_numpy(y).astype(float) for y in (*outcome.outputs, *gradients)]


@pytest.mark.parametrize("backend", INSTALLED)
@pytest.mark.parametrize(
    ("kernel", "dtype", "name"),
    [(k, dtype, name) for k in CASES for dtype in KERNELS[k].dtypes for name in CASES[k]],
)
def test_it_equals_the_plain_form(backend, kernel, dtype, name):
    case, rng = CASES[kernel][name], np.random.default_rng(0)
    # The interpreter is slow, so the CPU's kernels rehearse the large cases.
    mode = "interpret" if card.MODE == "rehearsal" and not case.is_large else "require"
    arrays = case.arrays(rng, dtype)
    spec = as_layer(case.function, *map(_pattern, arrays))
    assert [form.name for form in kernel_forms(trace(spec))] == [kernel]
    upstream = quarters(rng, dtype, *case.results) or [None]

    wide = "float64" if dtype == "float64" else "float32"
    widened = [x if x.dtype in (bool, np.int64) else x.astype(wide) for x in arrays]
    found = both_passes(backend, spec, arrays, upstream, dtype, mode)
    plain = both_passes(backend, spec, widened, upstream, wide, "off")
    tolerance = KERNELS[kernel].tolerance
    for got, expected in zip(found, plain, strict=True):
        share = tolerance + 2 * float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(got, expected, 0, tolerance and share * np.abs(expected).max())


@functools.cache
def own_use(name):
    """Its function and its arrays."""
    x = own_kernels.X
    if name != "rms_norm":
        return own_kernels.USES[name][0], [x]
    rms_norm = runpy.run_path(str(Path(__file__).parents[2] / "examples/rms_norm.py"))[name]
    return (lambda x, weight: rms_norm(x, weight)), [np.tile(x, (7, 5)), np.tile(x[0], 5)]


@pytest.mark.parametrize("backend", INSTALLED)
@pytest.mark.parametrize(
    "name",
    [*own_kernels.USES, "rms_norm"],
)
def test_a_users_kernel_equals_its_plain_form(backend, name, routes):
    function, arrays = own_use(name)
    spec = as_layer(function, *map(_pattern, arrays))
    upstream = quarters(np.random.default_rng(0), "float32", lower(spec, "numpy")(*arrays).shape)
    modes = "interpret" if card.MODE == "rehearsal" else "require", "off"
    found, plain = (both_passes(backend, spec, arrays, upstream, "float32", x) for x in modes)
    assert_close(found, plain)
    # "require" raises where it cannot launch, and only a rehearsal launches on the host.
    assert {*routes} == ({"interpret"} if card.MODE == "rehearsal" else set())


def test_every_kernel_has_cases():
    assert {*CASES} == {*KERNELS}


def test_rows_past_two_billion_entries():
    device = card.torch_device()
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("it needs 16 GB of the card")
    x = torch.randn(2**25 + 999 if device == "cuda" else 9999, 64, dtype=torch.half, device=device)
    fast, plain = (
        lower(TopK(k=8), "torch", dtype="float16", kernels=mode) for mode in ("require", "off")
    )
    assert torch.equal(fast(x)[-2000:], plain(x[-2000:]))
    del x
    torch.cuda.empty_cache()
