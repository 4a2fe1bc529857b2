import pytest

from isolayer import layers
from isolayer.conformance.cases.realistic_shapes import realistic_shapes
from isolayer.spec import Layer, SpecError, ops, shaped
from isolayer.spec.tracing.tracer import trace


class Square(Layer):
    @shaped("n m")
    def forward(self, x):
        ops.require(x.shape[0] == x.shape[1], "It must be square.")
        return x


class Thirds(Layer):
    @shaped("n")
    def forward(self, x):
        ops.require(x.shape[0] % 3 == 0, "It must split in three.")
        ops.require(x.shape[0] <= 100, "It is too long.")
        return x


CNN = layers.Sequential([layers.Conv(1, 2, (3, 3)), layers.Flatten(), layers.Dense(2 * 26 * 26, 3)])


def shape_of(spec, given=None):
    method = trace(spec).methods[spec]["forward"]
    return realistic_shapes(method, frozenset(), given or {})["x"]


@pytest.mark.parametrize(
    ("spec", "given", "expected"),
    [
        (layers.Dense(64, 8), {}, (4096, 64)),
        (layers.Dense(64, 8), {"...": (3, 5)}, (3, 5, 64)),
        (layers.Dense(64, 8), {"...": ()}, (64,)),
        (layers.Dense(64, 8), {"...": (10**6,)}, (10**6, 64)),
        (Square(), {}, (4096, 4096)),
        (Square(), {"n": (5000,)}, (5000, 5000)),
    ],
)
def test_given_sizes_are_kept_and_the_others_are_large(spec, given, expected):
    assert shape_of(spec, given) == expected


def test_free_sizes_stay_within_the_limits():
    [n] = shape_of(Thirds())
    assert (n % 3, 50 < n <= 100) == (0, True)
    rows, width = shape_of(layers.TopK(k=1000))
    assert (rows >= 32, width > 2000) == (True, True)


def test_the_sides_of_a_flattened_image_are_found():
    batch, *rest = shape_of(CNN)
    assert (batch >= 32, rest) == (True, [28, 28, 1])


def test_a_wide_layer_gets_fewer_rows():
    assert 16 <= shape_of(layers.Dense(4096, 4096))[0] < 4096


def test_a_broken_limit_is_quoted():
    with pytest.raises(SpecError, match="It is too long"):
        shape_of(Thirds(), {"n": (300,)})
