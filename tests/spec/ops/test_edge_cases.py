"""The cases on which frameworks differ, or might. Each has one answer, eager and compiled."""

from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
import pytest
from frameworks import each_backend, each_framework, run
from modes import MODES, run_all

from isolayer.backends import cast, lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError, ops


class Case(NamedTuple):
    function: Any
    inputs: list
    value: Any = None
    gradients: list | None = None  # of the sum, for each float input
    dtype: str | None = None

    @property
    def arrays(self):
        arrays = map(np.asarray, self.inputs)
        return [x.astype(np.float32) if x.dtype == float else x for x in arrays]

    @property
    def spec(self):
        kinds = {"f": "float", "i": "int", "b": "bool"}
        return as_layer(
            self.function,
            *(
                f"{kinds[x.dtype.kind]}[{' '.join(f'n{i}_{axis}' for axis in range(x.ndim))}]"
                for i, x in enumerate(self.arrays)
            ),
        )


def image(x, *sizes):
    return ops.reshape(x, (1, *sizes, 1))


def conv(x, width, **options):
    return ops.conv(x[None, :, None], np.ones((width, 1, 1)), **options)[0, :, 0]


def written(x, key, value):
    x = ops.copy(x)
    x[key] = value
    return x


def half(x, dtype="float16"):
    return ops.astype(x, dtype)


def brain(x):
    return ops.astype(x, "bfloat16")


TENS, MINUS_NAN = [10.0, 20.0, 30.0], -np.float32(nan)
KNOTS = [0.0, 1.0, 1.0, 2.0]
KINKS = {
    "relu": Case(ops.relu, [[0.0]], [0], [[0]]),
    "relu6": Case(ops.relu6, [[0.0, 6.0]], [0, 6], [[0, 0]]),
    "abs": Case(ops.abs, [[0.0, -0.0, -inf]], [0, 0, inf], [[0, 0, -1]]),
    "leaky_relu": Case(lambda x: ops.leaky_relu(x, 0.1), [[0.0]], [0], [[0.1]]),
    "elu": Case(lambda x: ops.elu(x) + 10 * ops.elu(x, 0.5), [[0.0]], [0], [[6]]),
    "selu": Case(ops.selu, [[0.0]], [0], [[1.758099]]),
    "sign": Case(ops.sign, [[0.0, -3.0]], [0, -1], [[0, 0]]),
    "clip at its bounds": Case(lambda x: ops.clip(x, 0, 1), [[0.0, 1.0, 2.0]], None, [[1, 1, 0]]),
    "clip with crossed bounds": Case(lambda x: ops.clip(x, 1, 0), [[0.5]], [0]),
    "round": Case(ops.round, [[0.5, 1.5, 2.5, -1.5]], [0, 2, 2, -2], [[0, 0, 0, 0]]),
    "floor": Case(ops.floor, [[0.3]], [0], [[0]]),
    "ceil": Case(ops.ceil, [[0.3]], [1], [[0]]),
    "trunc": Case(ops.trunc, [[-1.7]], [-1], [[0]]),
    "sqrt": Case(ops.sqrt, [[0.0, -1.0]], [0, nan], [[inf, nan]]),
}
TIES = {
    "maximum": Case(ops.maximum, [[1.0], [1.0]], [1], [[0.5], [0.5]]),
    "minimum": Case(ops.minimum, [[1.0], [1.0]], [1], [[0.5], [0.5]]),
    "max": Case(ops.max, [[3.0, 3.0, 1.0]], 3, [[0.5, 0.5, 0]]),
    "min of an axis": Case(lambda x: ops.min(x, 0), [[1.0, 3.0, 1.0]], 1, [[0.5, 0, 0.5]]),
    "argmax": Case(ops.argmax, [[1.0, 3.0, 3.0]], 1, dtype="int"),
    "argsort": Case(lambda x: ops.argsort(x)[:4], [np.ones(32)], [0, 1, 2, 3]),
    "argsort, descending": Case(lambda x: ops.argsort(x, 0, True)[:3], [np.ones(32)], [0, 1, 2]),
    "sort": Case(lambda x: ops.sort(x)[0], [np.ones(3)], 1, [[1, 0, 0]]),
    "top_k's indices": Case(lambda x: ops.top_k(x, 3)[1], [np.ones(8)], [0, 1, 2], dtype="int"),
    "top_k": Case(lambda x: ops.top_k(x, 2)[0], [np.ones(4)], [1, 1], [[1, 1, 0, 0]]),
    "max_pool": Case(lambda x: ops.max_pool(image(x, 2, 2), 2), [np.ones(4)], 1, [[1, 0, 0, 0]]),
    "max_pool, across rows": Case(
        lambda x: ops.max_pool(image(x, 2, 2), 2), [[0.0, 1, 1, 0]], 1, [[0, 1, 0, 0]]
    ),
    "max_pool, in 3 dimensions": Case(
        lambda x: ops.max_pool(image(x, 2, 2, 2), 2),
        [[0.0, 0, 0, 1, 1, 1, 1, 1]],
        1,
        [[0, 0, 0, 1, 0, 0, 0, 0]],
    ),
    "max_pool, almost": Case(
        lambda x: ops.max_pool(image(x, 1, 1, 2), (1, 1, 2)), [[0.0, 1e-6]], 1e-6, [[0, 1]]
    ),
    "searchsorted": Case(ops.searchsorted, [KNOTS, [0.0, 1.0, 2.0, nan]], [0, 1, 3, 4]),
    "searchsorted, right": Case(
        lambda a, v: ops.searchsorted(a, v, "right"), [KNOTS, [0.0, 1.0, 2.0, nan]], [1, 3, 4, 4]
    ),
    "searchsorted, by row": Case(
        ops.searchsorted, [[[0.0, 1.0], [2.0, 3.0]], [[0.5], [0.5]]], [[1], [0]]
    ),
}
ORDER = {
    "relu": Case(ops.relu, [[nan]], [nan]),
    "relu6": Case(ops.relu6, [[nan]], [nan]),
    "sign": Case(ops.sign, [[nan, -0.0]], [nan, 0]),
    "clip": Case(lambda x: ops.clip(x, 0, 1), [[nan]], [nan]),
    "maximum": Case(ops.maximum, [[nan, 1.0, inf], [1.0, nan, inf]], [nan, nan, inf]),
    "minimum": Case(ops.minimum, [[nan, 1.0], [1.0, nan]], [nan, nan]),
    "max": Case(ops.max, [[1.0, nan, 3.0]], nan),
    "max of -inf": Case(ops.max, [[-inf, -inf]], -inf),
    "max_pool": Case(lambda x: ops.max_pool(image(x, 2, 2), 2), [[1.0, nan, 3.0, 2.0]], nan),
    "max_pool of -inf": Case(lambda x: ops.max_pool(image(x, 2), (2,)), [[-inf, -inf]], -inf),
    "top_k": Case(lambda x: ops.top_k(x, 2)[1], [[1.0, nan, inf, 2.0]], [1, 2]),
    "top_k of -NaN": Case(lambda x: ops.top_k(x, 2)[1], [[1.0, MINUS_NAN, 3.0, 2.0]], [1, 2]),
    "top_k of -0": Case(lambda x: ops.top_k(x, 1)[1], [[-0.0, 0.0, -1.0]], [0]),
    "sort": Case(ops.sort, [[3.0, MINUS_NAN, 1.0, inf]], [1, 3, inf, nan]),
    "argsort": Case(ops.argsort, [[3.0, nan, 1.0, 2.0]], [2, 3, 0, 1]),
    "argsort, descending": Case(lambda x: ops.argsort(x, 0, True), [[3.0, nan, inf]], [1, 2, 0]),
    "argsort of -0": Case(ops.argsort, [[0.0, -0.0, 0.0, -0.0]], [0, 1, 2, 3]),
    "argmax": Case(ops.argmax, [[1.0, nan, 3.0]], 1),
    "argmax of -0": Case(ops.argmax, [[-0.0, 0.0]], 0),
    "argmin": Case(ops.argmin, [[1.0, nan, 0.0]], 1),
}
ZERO_LENGTH = {
    "norm": Case(ops.norm, [[0.0, 0.0]], 0, [[0, 0]]),
    "norm of order 3": Case(lambda x: ops.norm(x, 3), [[0.0, 0.0]], 0, [[0, 0]]),
    "distance to a duplicate": Case(lambda a, b: ops.norm(a - b), [TENS, TENS], 0, [[0] * 3] * 2),
    "std": Case(ops.std, [[1.0, 1.0]], 0, [[0, 0]]),
    "atan2": Case(ops.atan2, [[0.0], [0.0]], [0], [[0], [0]]),
    "hypot": Case(ops.hypot, [[0.0], [0.0]], [0], [[0], [0]]),
    "0 ** 0": Case(ops.pow, [[0.0], [0.0]], [1], [[0], [0]]),
    "x ** 0": Case(lambda x: x**0.0, [[0.0]], [1], [[0]]),
    "a negative base": Case(ops.pow, [[-2.0], [2.0]], [4], [[-4], [0]]),
    "x ** 0.5": Case(lambda x: x**0.5, [[-inf, -0.0]], [nan, 0]),
    "the slope of x ** 0.5": Case(lambda x: x**0.5, [[0.0]], [0], [[inf]]),
    "prod": Case(ops.prod, [[2.0, 0.0, 3.0]], 0, [[0, 6, 0]]),
    "cumprod": Case(ops.cumprod, [[2.0, 0.0, 3.0]], [2, 0, 0], [[1, 8, 0]]),
}
WHERE = {
    "sqrt": Case(lambda x: ops.where(x > 0, ops.sqrt(x), 0 * x), [[-1.0]], [0], [[0]]),
    "log": Case(lambda x: ops.where(x > 0, ops.log(x), 0), [[0.0, 2.0]], None, [[0, 0.5]]),
    "exp": Case(lambda x: ops.where(x < 0, ops.exp(x), x), [[100.0]], [100], [[1]]),
    "1 / 0": Case(lambda x: ops.where(x > 0, 1 / x, x), [[0.0]], [0], [[1]]),
}
INDICES = {
    "take": Case(ops.take, [TENS, [3, -1, -5]], [nan, 30, nan], [[0, 0, 1]]),
    "brackets": Case(lambda x, i: x[i], [TENS, [5, -1]], [nan, 30], [[0, 0, 1]]),
    "take of ints": Case(ops.take, [[1, 2, 3], [5, 0]], [0, 1]),
    "take_along_axis": Case(ops.take_along_axis, [TENS, [5, -1]], [nan, 30], [[0, 0, 1]]),
    "duplicates": Case(ops.take, [TENS, [1, 1, 2]], [20, 20, 30], [[0, 2, 1]]),
    "one_hot": Case(lambda i: ops.one_hot(i, 3), [[5, -1, -4]], [[0, 0, 0], [0, 0, 1], [0, 0, 0]]),
    "scatter": Case(
        ops.scatter, [TENS, [0, 0, 5, -1], [1.0, 2, 3, 4]], [2, 20, 4], [[0, 1, 0], [0, 1, 0, 1]]
    ),
    "assignment": Case(
        written, [TENS, [0, 0, 5], [1.0, 2, 3]], [2, 20, 30], [[0, 1, 1], [0, 1, 0]]
    ),
    "scatter_add": Case(
        ops.scatter_add, [TENS, [0, 0, 5], [1.0, 2, nan]], [13, 20, 30], [[1, 1, 1], [1, 1, 0]]
    ),
}
DTYPES = {
    "int + float": Case(ops.add, [[1], [1.0]], [2], dtype="float32"),
    "int / int": Case(ops.divide, [[1], [2]], [0.5], dtype="float32"),
    "int * 0.5": Case(lambda i: i * 0.5, [[1]], [0.5], dtype="float32"),
    "float * bool": Case(ops.multiply, [[2.5], [True]], [2.5], dtype="float32"),
    "float16 + float32": Case(lambda x: half(x) + x, [[1.0]], [2], dtype="float32"),
    "int + float16": Case(lambda i, x: i + half(x), [[1], [1.0]], [2], dtype="float16"),
    "float16 * 0.5": Case(lambda x: half(x) * 0.5, [[1.0]], [0.5], dtype="float16"),
    "float16 * a large number": Case(lambda x: half(x) * -1e9, [[0.0]], [0], dtype="float16"),
    "gelu's cube": Case(lambda x: ops.gelu(half(x), True), [[1024.0]], [1024], [[1]]),
    "asinh's square": Case(lambda x: ops.asinh(half(x)), [[1024.0]], None, [[2**-10]]),
    "mean of ints": Case(ops.mean, [[1, 2]], 1.5, dtype="float32"),
    "sum of bools": Case(ops.sum, [[True, True]], 2, dtype="int"),
    "cumsum": Case(lambda x: ops.cumsum(brain(x))[-1], [np.ones(1000)], 1000, dtype="bfloat16"),
    "sum": Case(lambda x: ops.sum(brain(x)), [np.ones(5000)], 4992, dtype="bfloat16"),
    "mean": Case(lambda x: ops.mean(half(x)), [np.full(100, 1000.0)], 1000, dtype="float16"),
    "scatter_add": Case(
        lambda x, i: ops.scatter_add(brain(x), i, 1), [[0.0], np.zeros(1000, int)], [1000]
    ),
    "int %": Case(ops.remainder, [[-7, 7], [2, -2]], [1, -1], dtype="int"),
    "int //": Case(ops.floor_divide, [[-7, 7], [2, -2]], [-4, -4], dtype="int"),
    "float %": Case(ops.remainder, [[-7.0, 7.0], [2.0, -2.0]], [1, -1]),
    "an infinity //": Case(
        ops.floor_divide, [[inf, inf, -1.0, 1.0], [2.0, 0.0, inf, inf]], [nan, inf, -1, 0]
    ),
    "float //": Case(ops.floor_divide, [[-7.0, 7.0, 1.0], [2.0, -2.0, 0.1]], [-4, -4, 9]),
}
EMPTY = {
    "sum": Case(ops.sum, [[]], 0, [[]]),
    "mean": Case(ops.mean, [[]], nan),
    "std": Case(ops.std, [[]], nan),
    "logsumexp": Case(ops.logsumexp, [[]], -inf),
    "take": Case(lambda x: ops.take(x, ops.zeros((x.shape[0], 2), int)), [[]], np.ones((0, 2))),
    "flatten": Case(
        lambda x: ops.reshape(x, (x.shape[0], -1)), [np.ones((0, 2, 3))], np.ones((0, 6))
    ),
}
DEFAULTS = {
    "leaky_relu": Case(ops.leaky_relu, [[-1.0]], [-0.01]),
    "a tiny expm1": Case(
        ops.expm1, [[-1e-9, 1e-9, 1e-3]], [-1e-9, 1e-9, 1.0005002e-3], [[1, 1, 1.0010005]]
    ),
    "a tiny elu": Case(ops.elu, [[-1e-9, 1e-9]], [-1e-9, 1e-9], [[1, 1]]),
    "gelu": Case(ops.gelu, [[-1.0, 2.0]], [-0.1586553, 1.9545]),
    "var": Case(ops.var, [[1.0, 2.0, 3.0, 4.0]], 1.25),
    "std": Case(ops.std, [[1.0, 2.0, 3.0, 4.0]], 1.118034),
    "softplus": Case(
        ops.softplus,
        [[0.0, 20.0, 100.0, 1e4, -30.0, inf]],
        [np.log(2), 20, 100, 1e4, 9.357623e-14, inf],
        [[0.5, 1, 1, 1, 9.357623e-14, 1]],
    ),
    "silu": Case(ops.silu, [[-inf]], [nan]),
    "softmax": Case(ops.softmax, [[-inf, -inf]], [nan, nan]),
    "log_softmax": Case(ops.log_softmax, [[-inf, -inf]], [nan, nan]),
    "logsumexp": Case(ops.logsumexp, [[-inf, -inf]], -inf, [[0, 0]]),
    "logsumexp with a row that is ruled out": Case(
        lambda x: ops.logsumexp(x, (1, 0)),
        [[[-inf, -inf], [0.0, -inf], [0.0, -inf]]],
        np.log(2),
        [[[0, 0], [0.5, 0], [0.5, 0]]],
    ),
    "logaddexp": Case(
        ops.logaddexp, [[-inf, -inf, 1], [-inf, 2, -inf]], [-inf, 2, 1], [[0, 0, 1], [0, 1, 0]]
    ),
    "layer_norm's eps": Case(ops.layer_norm, [[0.0, 0.002]], [-0.3015114, 0.3015114]),
    "batch_norm's eps": Case(
        lambda x: ops.batch_norm(x, [0], [1])[0], [[[0.0], [0.02]]], [[-0.9534626], [0.9534626]]
    ),
    "batch_norm's variance": Case(
        lambda x: ops.batch_norm(x, [0], [1])[2], [[[0.0], [2.0]]], [1.1]
    ),
    "avg_pool": Case(
        lambda x: ops.avg_pool(image(x, 3), (3,), stride=1, padding="same")[0, :, 0],
        [[1.0, 2.0, 3.0]],
        [1, 2, 5 / 3],
    ),
    "same, with a stride": Case(
        lambda x: conv(x, 3, stride=2, padding="same"), [[1.0, 2, 3, 4]], [6, 7]
    ),
    "same, with an even window": Case(
        lambda x: conv(x, 2, padding="same"), [[1.0, 2, 3, 4]], [3, 5, 7, 4]
    ),
    "padding by a number": Case(
        lambda x: conv(x, 3, stride=2, padding=1), [[1.0, 2, 3, 4]], [3, 9]
    ),
    "attention of a NaN query": Case(
        lambda q, k: ops.attention(q[None, None], *[k[None, None]] * 2)[0, 0],
        [[[nan], [0.0]], [[1.0], [3.0]]],
        [[nan], [2]],
    ),
    "causal attention with scale 0": Case(
        lambda x: ops.attention(*[x[None, None]] * 3, causal=True, scale=0)[0, 0],
        [[[1.0], [3.0]]],
        [[1], [2]],
        [[[1.5], [0.5]]],
    ),
    "attention at an offset before the first key": Case(
        lambda x: ops.attention(0 * x, x, x, causal=True, offset=-1),
        [[[1.0], [3.0], [8.0]]],
        [[0], [1], [2]],
        [[[1.5], [0.5], [0]]],
    ),
    "neighbouring heads share a key head": Case(
        lambda x: ops.attention(ops.ones((4, 1, 1)), x[:, None, None], x[:, None, None])[:, 0, 0],
        [[1.0, 3.0]],
        [1, 1, 3, 3],
        [[2, 2]],
    ),
    "a fully masked row": Case(
        lambda x, mask: ops.attention(x, x, x, mask),
        [[[1.0], [3.0]], [[False, False], [True, False]]],
        [[0], [1]],
        [[[1], [0]]],
    ),
    "a fully masked row, by heads": Case(
        lambda x, mask: ops.attention(*[x[None, None]] * 3, mask)[0, 0],
        [[[1.0], [3.0]], [[False, False], [True, False]]],
        [[0], [1]],
        [[[1], [0]]],
    ),
}
STEPS, STANDARD = 1e4 + np.arange(3.0), [-1.2247357, 0, 1.2247357]
LARGE_OFFSET = {
    "var": Case(ops.var, [STEPS], 2 / 3),
    "layer_norm": Case(ops.layer_norm, [STEPS], STANDARD),
    "group_norm": Case(lambda x: ops.group_norm(image(x, 3, 1), 1)[0, :, 0, 0], [STEPS], STANDARD),
    "batch_norm": Case(lambda x: ops.batch_norm(x[:, None], [0], [1])[0][:, 0], [STEPS], STANDARD),
}
CASES = {
    f"{area.lower()}: {name}": case
    for area in (
        *("KINKS", "TIES", "ORDER", "ZERO_LENGTH", "WHERE", "INDICES"),
        *("DTYPES", "EMPTY", "DEFAULTS", "LARGE_OFFSET"),
    )
    for name, case in globals()[area].items()
}


@pytest.fixture(scope="module", params=MODES)
def results(request):
    backend = request.param.partition("-")[0]
    calls = {name: (lower(case.spec, backend), case.arrays) for name, case in CASES.items()}
    return run_all(request.param, calls)


def assert_same(got, expected, name):
    if np.ndim(expected):
        assert got.shape == np.shape(expected)
    # At 1e4 float32 is spaced 1e-3 apart, and frameworks may scale before they subtract.
    atol = 2e-3 if name.startswith("large_offset") else 0
    np.testing.assert_allclose(got.astype(float), expected, rtol=3e-6, atol=atol)


@pytest.mark.parametrize("name", CASES)
def test_a_framework_gives_the_one_answer(results, name):
    case, ([got], gradients) = CASES[name], results[name]
    if case.value is not None:
        assert_same(got, case.value, name)
    if case.dtype:
        assert got.dtype.name.startswith(case.dtype)
    if case.gradients:
        for gradient, expected in zip(gradients, case.gradients, strict=True):
            assert gradient is not None
            assert_same(gradient, expected, name)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.value is not None])
def test_so_does_the_reference(name):
    case = CASES[name]
    got = lower(case.spec, "numpy")(*case.arrays)
    assert_same(got.astype("bfloat16") if case.dtype == "bfloat16" else got, case.value, name)


@each_backend
@pytest.mark.parametrize(
    ("function", "size", "message"),
    [
        (lambda x: ops.top_k(x, 3), 2, "k=3 is above the number of entries"),
        (ops.max, 0, "no entry to choose from"),
        (ops.argmax, 0, "no entry to choose from"),
        (lambda x: ops.batch_norm(x[:, None], [0], [1]), 1, "one value for each channel"),
    ],
)
def test_what_has_no_answer_is_refused(backend, function, size, message):
    with pytest.raises(SpecError, match=message):
        lower(as_layer(function, "n"), backend)(np.ones(size))


@each_framework
def test_a_constant_that_names_its_dtype_is_not_rounded_to_the_models(backend):
    table = np.array([1001.0])

    def constants(x):
        named = ops.asarray(table, "float32"), ops.asarray(1001.0, "float32")
        return x * table, *named, ops.full(1, np.float32(1001), "float32")

    spec = as_layer(constants, "1")
    for model in (lower(spec, backend, dtype="bfloat16"), cast(lower(spec, backend), "bfloat16")):
        assert [float(y[0] if y.ndim else y) for y in model([1.0])] == [1000, 1001, 1001, 1001]


@each_framework
def test_a_constant_takes_the_precision_of_the_named_float_that_it_meets(backend):
    table = np.array([1001.0])
    spec = as_layer(lambda x: (ops.astype(x, "float32") * table, x * table), "n")
    wide, narrow = run(lower(spec, backend, dtype="bfloat16"), [1.0])
    assert (wide.item(), narrow.item()) == (1001, 1000)
