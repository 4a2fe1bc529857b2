import numpy as np
import pytest
from frameworks import each_backend, each_framework, gradients, run

from isolayer.backends import lower
from isolayer.layers import TopK
from isolayer.spec import SpecError

NAN, INF = np.nan, np.inf
CASES = [
    (TopK(k=2), [4, 7, 7, 7, 1], [0, 1, 1, 0, 0]),
    (TopK(k=1), [NAN, 5, 6], [1, 0, 0]),
    (TopK(k=1), [5, 6, NAN], [0, 0, 1]),
    (TopK(k=1), [INF, -NAN, NAN], [0, 1, 0]),
    (TopK(k=2), [INF, INF, NAN], [1, 0, 1]),
    (TopK(k=1), [-0.0, 0.0, -1], [1, 0, 0]),
    (TopK(k=2), [-INF, -INF, -3], [1, 0, 1]),
    (TopK(k=2, by="magnitude"), [3, -5, 1, -3, 2], [1, 1, 0, 0, 0]),
    (TopK(k=3), [1, -2, 3], [1, 1, 1]),
    (TopK(k=0), [1, NAN, 3], [0, 0, 0]),
    (TopK(fraction=0.1), [1, 2, 3], [0, 0, 0]),
]


@each_framework
@pytest.mark.parametrize("kernels", ["auto", "off", "require", "interpret"])
def test_values_and_gradients_in_every_mode(backend, kernels):
    for spec, row, kept in CASES:
        y, found = gradients(lower(spec, backend, kernels=kernels), [row])
        np.testing.assert_array_equal(y, np.where(kept, [row], 0), str(spec))
        np.testing.assert_array_equal(found["x"], [kept], str(spec))


@pytest.mark.parametrize(("spec", "row", "kept"), CASES)
def test_the_reference(spec, row, kept):
    np.testing.assert_array_equal(lower(spec, "numpy")([row]), np.where(kept, [row], 0))


@pytest.mark.parametrize(
    ("fraction", "size", "count"),
    [
        (0.29, 100, 29),
        (np.float32(0.29), 100, 29),
        (0.7, 10, 7),
        (1 / 3, 9, 3),
        (0.333, 9, 2),
        (1, 5, 5),
        (0, 5, 0),
    ],
)
def test_a_fraction_is_the_decimal_that_was_typed(fraction, size, count):
    assert lower(TopK(fraction=fraction), "numpy")(np.ones((1, size))).sum() == count


@each_backend
def test_axes(backend):
    x = np.array([[[1, 4], [3, 2]], [[8, 7], [6, 5]]])
    expected = {
        None: [[[0, 4], [0, 0]], [[8, 0], [0, 0]]],
        0: [[[0, 0], [0, 0]], [[8, 7], [6, 5]]],
        1: [[[0, 4], [3, 0]], [[8, 7], [0, 0]]],
        -1: [[[0, 4], [3, 0]], [[8, 0], [6, 0]]],
    }
    for axis, result in expected.items():
        assert run(lower(TopK(k=1, axis=axis), backend), x).tolist() == result


@each_framework
@pytest.mark.parametrize("kernels", ["off", "require", "interpret"])
@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0)])
def test_an_empty_input(backend, kernels, shape):
    y, found = gradients(lower(TopK(fraction=0.5), backend, kernels=kernels), np.ones(shape))
    assert y.shape == found["x"].shape == shape


@each_framework
@pytest.mark.parametrize(
    ("kernels", "compiler"),
    [
        ("require", None),
        ("require", "aot_eager"),
        pytest.param("require", "inductor", marks=pytest.mark.slow),
        pytest.param("off", None, marks=pytest.mark.slow),
        pytest.param("off", "inductor", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("spec", "shape", "count"),
    [(TopK(fraction=0.1), (32, 64, 56, 28), 10_035), (TopK(k=8), (100_352, 64), 8)],
    ids=["wide", "tall"],
)
def test_large_inputs(backend, kernels, compiler, spec, shape, count):
    rng = np.random.default_rng(0)
    x, upstream = rng.standard_normal(shape, np.float32), 1 + rng.random(shape, np.float32)
    y, found = gradients(lower(spec, backend, kernels=kernels), x, upstream, compiler)
    kept = y != 0
    rows, kept_rows = x.reshape(shape[0], -1), kept.reshape(shape[0], -1)
    assert (kept_rows.sum(1) == count).all()
    assert (
        rows.min(1, where=kept_rows, initial=INF) >= rows.max(1, where=~kept_rows, initial=-INF)
    ).all()
    assert np.array_equal(y, np.where(kept, x, 0))
    assert np.array_equal(found["x"], np.where(kept, upstream, 0))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "neither.*exactly one"),
        ({"k": 1, "fraction": 0.5}, "both.*exactly one"),
        ({"fraction": 1.5}, "'fraction' is 1.5.*0 to 1"),
        ({"fraction": -0.1}, "0 to 1"),
        ({"fraction": NAN}, "0 to 1"),
        ({"k": -1}, "'k' is -1"),
        ({"k": 0.5}, "fraction="),
        ({"k": 1, "by": "size"}, "magnitude"),
        ({"k": 1, "axis": 1.0}, "'axis'"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(SpecError, match=f"TopK.*{message}"):
        TopK(**fields)


@each_backend
def test_bad_inputs(backend):
    model = lower(TopK(k=4), backend)
    with pytest.raises(SpecError, match=r"TopK.*k=4 is above.*Lower k"):
        model(np.ones((2, 3)))
    with pytest.raises(SpecError, match=r"TopK.*no batch axis.*axis=-1"):
        model(np.ones(5))
