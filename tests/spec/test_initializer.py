import numpy as np
import pytest
import scipy.stats

from isolayer.backends import lower
from isolayer.spec import Buffer, Layer, SpecError, Trainable, buffer, init, static, trainable


def test_the_stream_is_pinned():
    """Users' seeds must keep giving the same models."""
    assert init.uniform().draw(0, "weight", (3,)).tolist() == [
        0.9487342834472656,
        0.04397765174508095,
        0.00814056396484375,
    ]
    assert init.normal().draw(0, "weight", (3,)).tolist() == [
        0.9434677958488464,
        -0.2703794240951538,
        -0.12571217119693756,
    ]


def test_equal_constants_of_different_kinds_are_told_apart():
    class Count(Layer):
        start: Buffer = buffer("", dtype=int)

    Count(init.constant(1))
    with pytest.raises(SpecError, match="gives float values"):
        Count(init.constant(1.0))


@pytest.mark.parametrize(("initializer", "fan"), [(init.glorot, 1500), (init.he, 300)], ids=str)
def test_the_scaled_ones_are_uniform(initializer, fan):
    """A normal distribution of the same variance would pass `test_moments`."""
    values = initializer.draw(0, "weight", (3, 100, 400))
    assert [values.min(), values.max()] == pytest.approx(np.sqrt(6 / fan) * np.array([-1, 1]), 1e-3)


def test_values_depend_on_the_seed_and_the_path():
    draws = [init.glorot.draw(seed, path, (4, 4)).tobytes() for seed in (0, 1) for path in "ab"]
    assert len(set(draws)) == 4


@pytest.mark.parametrize(
    ("initializer", "mean", "variance"),
    [
        (init.glorot, 0, 2 / (3 * 100 + 3 * 400)),
        (init.he, 0, 2 / (3 * 100)),
        (init.normal(0.5), 0, 0.25),
        (init.uniform(1, 4), 2.5, 0.75),
        (init.bernoulli(0.2), 0.2, 0.16),
        (init.constant(3), 3, 0),
        (init.ones, 1, 0),
    ],
    ids=str,
)
def test_moments(initializer, mean, variance):
    values = initializer.draw(0, "weight", (3, 100, 400)).astype(float)
    assert values.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert values.var() == pytest.approx(variance, rel=0.02)


@pytest.mark.parametrize(
    "make",
    [
        lambda: init.bernoulli(1.5),
        lambda: init.normal(-1),
        lambda: init.truncated_normal(1, -2),
        lambda: init.orthogonal(np.nan),
        lambda: init.uniform(2, 1),
        lambda: init.constant("1"),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(SpecError, match="Give a number"):
        make()


def test_an_argument_may_name_a_static_or_a_property():
    class Scaled(Layer):
        top: object = static()
        weight: Trainable = trainable("50", default=init.uniform("bottom", "top"))

        @property
        def bottom(self):
            return 3

        def forward(self, x):
            return x * self.weight

    weight = lower(Scaled(4), "numpy").weight
    assert 3 <= weight.min() < 3.5 < weight.max() <= 4
    for top, message in (2, "init.uniform got 2"), (None, "names 'top'"), ("up", "names 'top'"):
        with pytest.raises(SpecError, match=f"'weight'.*{message}"):
            Scaled(top)


@pytest.mark.parametrize("cutoff", [0.01, 0.9, 2, np.inf])
def test_truncated_normal(cutoff):
    values = init.truncated_normal(0.5, cutoff).draw(0, "weight", (100, 200))
    expected = scipy.stats.truncnorm(-cutoff, cutoff, scale=0.5)
    assert np.abs(values).max() <= 0.5 * cutoff
    assert scipy.stats.kstest(values.ravel(), expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(5, 5), (3, 8), (8, 3), (2, 2, 3, 4), (6,), (0, 3)], ids=str)
def test_orthogonal(shape):
    matrix = init.orthogonal(2).draw(0, "weight", shape).reshape(-1, shape[-1])
    short = matrix if len(matrix) < shape[-1] else matrix.T
    np.testing.assert_allclose(short @ short.T, 4 * np.eye(len(short)), atol=1e-6)


def test_no_orthogonal_matrix_is_favoured():
    draws = [init.orthogonal().draw(seed, "weight", (3, 3)) for seed in range(400)]
    assert np.abs(np.mean(draws, 0)).max() < 0.12
    assert abs(np.linalg.det(draws).mean()) < 0.2


@pytest.mark.parametrize("row", [3, -4, 0.5, "missing"])
def test_a_zero_row_must_exist(row):
    class Table(Layer):
        weight: Trainable = trainable("3 2")

    with pytest.raises(SpecError, match=r"'weight'.*no row"):
        Table(init.ones.with_zero_row(row))
