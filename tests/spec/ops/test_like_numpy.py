"""Each call is made twice: with NumPy, and with `ops`. The reference shares composed ops with the
backends, so only this shows that those mean what NumPy's do."""

import numpy as np
import pytest
import scipy.special
from frameworks import run

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.conformance.workers.drivers.base import as_outputs
from isolayer.spec import ops

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 2, 3, 4))
INDICES = RNG.integers(-4, 4, (2, 3, 5))
SHAPES = {
    "fixed": ("2 3 4", "2 3 4", "int[2 3 5]"),
    "run-time": ("a b c", "a b c", "int[a b k]"),
}

# `x` and `y` are floats of shape [2, 3, 4], and `i` indexes their last axis.
CALLS = """
    m.hypot(x, y), m.atan2(x, y), m.copysign(x, y), m.logaddexp(x, y), m.reciprocal(x), +x
    m.pow(abs(x), y), m.pow(2, x), x**-2, i**2, x % y, x // y, m.clip(x, y, 1), m.clip(x, max=0)
    i & 3, i | i.mT[..., 0, :, None], i ^ 6, ~i, i << 2, i >> 1, (x > 0) ^ (y > 0), ~(x > 0)
    m.var(x), m.var(x, axis=1, correction=1), m.std(x, axis=(0, 2), keepdims=True)
    m.prod(x, axis=(0, 2)), m.prod(x, axis=-1, keepdims=True), m.count_nonzero(i, axis=1)
    m.any(i, axis=0), m.all(i), m.min(x, axis=(1, 2)), m.argmax(x), m.argmin(x, axis=1)
    m.cumsum(x), m.cumprod(x, axis=1), m.diff(x, n=2), m.diff(x, axis=0)
    m.cumulative_sum(x, axis=1, include_initial=True), m.cumulative_prod(x, axis=0)
    m.arange(x.shape[2]), m.arange(1, x.shape[2], 2), m.arange(x.shape[1], 0, -1)
    m.arange(0, 1, 0.25), m.linspace(-1, 2, x.shape[2]), m.linspace(0, 1, 4, endpoint=False)
    m.linspace(3, 5, 1), m.eye(x.shape[1]), m.eye(2, 3, k=1), m.tril(x), m.triu(x, k=-1)
    m.meshgrid(x[0, 0], y[0, :, 0], x[:, 0, 0])
    m.meshgrid(x[0, 0], y[0, :, 0], indexing="ij")
    m.full((2, x.shape[0]), 1.5), m.ones_like(i), m.zeros_like(x > 0), m.full_like(x, 2)
    m.transpose(x), m.permute_dims(x, (1, 2, 0)), m.swapaxes(x, 2, 0), m.moveaxis(x, 0, 1), x.mT
    m.expand_dims(x, 1), m.expand_dims(x, -1), m.squeeze(x[:1, :, :1], (0, 2))
    m.flip(x), m.flip(x, 1), m.roll(x, 5), m.roll(x, (1, -1), (1, 2))
    m.concat([x, y, x], axis=1), m.concat([x, i], axis=None), m.stack([x, y], axis=-2)
    m.split(x, 2, axis=-1)
    m.split(x, [1, 2], axis=1)
    m.broadcast_arrays(x[0], y[:, :1])
    m.repeat(x, 2, axis=1), m.repeat(x, 3), m.tile(x, (2, 1)), m.tile(x[0], (2, 1, 3))
    m.pad(x, 1), m.pad(x, (1, 2), constant_values=7), m.pad(x, [(0, 0), (2, 0), (0, 1)])
    m.take(x, i, axis=2), m.take(x, i), m.take(x, [2, -1], axis=1), m.take_along_axis(x, i, axis=2)
    m.sort(x, axis=np.int64(1)), m.take(x, i, axis=np.int64(2)), m.cumsum(x, np.int64(0))
    m.sort(x, axis=1), m.argsort(x, axis=0), m.searchsorted(m.sort(x[0, 0]), y, side="right")
    m.einsum("abc,adc->bda", x, y), m.einsum("...c,...c", x, y), m.einsum("abc,abd,ebc", x, y, x)
    m.einsum("aii->ia", x[..., :3]), m.einsum("iai", x[:, :, :2]), m.einsum("a...c->c...a", x)
    m.tensordot(x, y[0]), m.tensordot(x, y, axes=([0, 2], [0, 2])), m.vecdot(x, y[0])
    x[1], x[-1, 1:], x[..., ::-1], x[None, :, ::2, None], x[:, 2:0:-1], x[:, -2:], x[1, 2, 3]
    x[[1, 0]], x[:, [0, 2], [1, -1]], x[[0, 1], :, [1, 3]], x[0, :, [1, 3]], x[..., i[0]]
    x[i[..., 0] % 2, 1:, i[..., 1]], x[:, np.array([True, False, True])], x[None, [1], ..., [2]]
    x[[[0], [1]], [0, 2]], x[..., None, i[0, 0]], x[:, x.shape[1] - 1], x[..., : x.shape[1]]
""".strip().splitlines()
ASSIGNMENTS = """
    x[0] = y[1]
    x[:, 1:, -1] = 5
    x[..., ::2] = y[..., :2]
    x[..., ::-1] = y
    x[1, None, 1] = y[0, 0]
    x[:, :, i[0, 0]] = y[..., :1] * m.arange(i.shape[2])
    x[[0, 1], :, [1, 3]] = y[..., 0]
    x[y > 0] = -1
    x[y[:, :, 0] > 0] = y[0, 0]
    x[0] += y[0]
    x[:, 0], x[:, 1] = y[:, 1], 2 * x[:, 0]
""".strip().splitlines()


def assert_like(code, expected, shapes):
    def function(x, y, i):
        return evaluate(code, ops, x, y, i)

    spec = as_layer(function, *SHAPES[shapes])
    # PyTorch runs the traced graph, and the reference does not.
    for model in (lower(spec, "numpy"), lower(spec, "torch", dtype="float64")):
        for got, wanted in zip(as_outputs(run(model, X, Y, INDICES)), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-14, strict=True)


def evaluate(code, m, x, y, i):
    names = {"m": m, "np": np, "x": x, "y": y, "i": i}
    exec(code, names)
    result = names["x"]
    return tuple(result) if isinstance(result, tuple | list) else (result,)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize(
    "code", [*(f"x = {c.strip()}" for c in CALLS), *map(str.strip, ASSIGNMENTS)]
)
def test_ops_give_what_numpy_gives(code, shapes):
    assert_like(code, evaluate(code, np, X.copy(), Y, INDICES), shapes)


def put(write):
    x = X.copy()
    write(x)
    return x


ROWS = tuple(np.indices(INDICES.shape, sparse=True)[:2])
RENAMED = {
    "m.norm(x)": np.linalg.vector_norm(X),
    "m.norm(x, 1, axis=1)": np.linalg.vector_norm(X, axis=1, ord=1),
    "m.norm(x, 3, (0, 1), True)": np.linalg.vector_norm(X, axis=(0, 1), ord=3, keepdims=True),
    "m.norm(x, np.inf, -1)": np.linalg.vector_norm(X, axis=-1, ord=np.inf),
    "m.logsumexp(x, (0, 2))": scipy.special.logsumexp(X, (0, 2)),
    "m.log_sigmoid(x)": scipy.special.log_expit(X),
    "m.mish(x)": X * np.tanh(np.log1p(np.exp(X))),
    "m.top_k(x, 2, axis=1)[0]": -np.sort(-X, 1)[:, :2],
    "m.sort(x, descending=True)": -np.sort(-X),
    "m.put_along_axis(x, i, i * 2.0)": put(
        lambda x: np.put_along_axis(x, INDICES, INDICES * 2.0, -1)
    ),
    "m.add_along_axis(x, i, 1)": put(lambda x: np.add.at(x, (*ROWS, INDICES), 1)),
    "m.scatter_add(x, i[0], 1, axis=-1)": put(lambda x: np.add.at(x, (..., INDICES[0]), 1)),
}


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("code", RENAMED)
def test_so_do_ops_that_numpy_spells_otherwise(code, shapes):
    assert_like(f"x = {code}", [RENAMED[code]], shapes)
