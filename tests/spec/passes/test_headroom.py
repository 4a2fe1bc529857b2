"""A float16 model gives the reference's numbers where only a step on the way leaves its range."""

import numpy as np
import pytest
from installed import jax
from modes import MODES, run_all

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

SCORES = np.float16([[1, 2, -30], [0.5, -1, 3], [0, 0, 0]])
KEEP = np.array([[1, 0, 1], [1, 1, 1], [0, 0, 0]], bool)  # the last row is all padding
MANY = np.full((2, 70_000), 3, np.float16)


def by_hand(x):
    weights = ops.exp(x - ops.max(x, -1, keepdims=True))
    return weights / ops.sum(weights, -1, keepdims=True)


MASKED = {
    "a bool times it": lambda x, keep: ops.softmax(x + ~keep * -1e9),
    "a float times it": lambda x, keep: ops.softmax(x + (1 - ops.astype(keep, float)) * -1e9),
    "subtracted": lambda x, keep: ops.softmax((x - 1e9 * ~keep) / 2),
    "where": lambda x, keep: ops.softmax(ops.where(keep, x, -1e9)),
    "where of numbers": lambda x, keep: ops.softmax(x + ops.where(keep, 0, -1e30)),
    "full": lambda x, keep: ops.softmax(x + ops.triu(ops.full((3, 3), -1e9), 1)),
    "joined": lambda x, keep: ops.softmax(ops.concat([x, ops.where(keep, x, -1e9)], 0)),
    "by hand": lambda x, keep: by_hand(ops.where(keep, x, -1e9)),
    "pooled": lambda x, keep: ops.max(ops.where(keep, x, -1e9), -1) * ops.any(keep, -1),
    "clipped": lambda x, keep: ops.maximum(ops.clip(x, -1e9, 1e9), -1e9),
    "cross-entropy": lambda x, keep: ops.sum(keep * ops.log_softmax(ops.where(keep, x, -1e9))),
    # The slopes of these are themselves out of range.
    "a tiny floor": lambda x, keep: ops.log(ops.clip(ops.stop_gradient(x), 1e-9)) + x,
    "a tiny term": lambda x, keep: x + ops.stop_gradient(x / ops.sqrt(x * x + 1e-12)),
    "a huge root": lambda x, keep: x + ops.stop_gradient(x * ops.rsqrt(x * x + 1e-12)),
}
AVERAGED = {
    "sum by size": lambda x: ops.sum(x) / x.size,
    "sum by two sizes": lambda x: ops.sum(x) / x.shape[0] / x.shape[1],
    "sum by a number": lambda x: -ops.sum(x, -1) / 1000,
    "sum times a fraction": lambda x: ops.sum(x) * 1e-3 + ops.sum(x) * (1 / x.size),
    "sum by a count": lambda x: ops.sum(x) / ops.maximum(ops.sum(x > 0), 1),
    "sum by a sum": lambda x: ops.sum(x * x, -1) / (ops.sum(x, -1) + 1e-6),
    "root of a sum": lambda x: ops.sqrt(ops.sum(x * x)),
    "sum times a power": lambda x: ops.sum(x) * x.size**-1,
    "cube root of a sum": lambda x: ops.sum(x) ** (1 / 3),
    "entry by size": lambda x: x[:, 0] * 1000 / x.size,
}
CASES = {
    **{k: (as_layer(f, "3 3", "bool[3 3]"), [SCORES, KEEP]) for k, f in MASKED.items()},
    **{k: (as_layer(f, "m n"), [MANY]) for k, f in AVERAGED.items()},
}
QUICK = ("torch-eager", "jax-jit", "tensorflow-eager")
NAMES = [mode if isinstance(mode, str) else mode.values[0] for mode in MODES]


@pytest.fixture(
    scope="module",
    params=[m if m in QUICK else pytest.param(m, marks=pytest.mark.slow) for m in NAMES],
)
def results(request):
    backend = request.param.partition("-")[0]
    calls = {
        k: (lower(spec, backend, dtype="float16"), given) for k, (spec, given) in CASES.items()
    }
    return run_all(request.param, calls)


@pytest.mark.parametrize("name", CASES)
def test_values_are_the_references_and_gradients_finite(results, name):
    spec, given = CASES[name]
    [y], [gradient] = results[name]
    assert y.dtype == gradient.dtype == np.float16
    np.testing.assert_allclose(y, lower(spec, "numpy")(*given), 2e-3, 1e-7)
    assert np.isfinite(gradient).all()


def test_the_gradient_of_a_sum_by_its_size(results):
    [gradient] = results["sum by size"].gradients
    np.testing.assert_array_equal(gradient, np.full_like(MANY, 1 / MANY.size))


def test_nothing_else_is_widened():
    spec = as_layer(lambda x: ops.softmax(x / 3 + ops.sum(x) * 0.5), "n")
    x = np.ones(4, np.float16)
    text = str(jax.make_jaxpr(lower(spec, "jax", dtype="float16"))(x))
    assert ":f16[4] = div" in text
    assert ":f32[4] = add" not in text
