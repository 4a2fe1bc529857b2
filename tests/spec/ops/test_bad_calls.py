"""A wrong call of an op names its cause, and the user's line."""

import pytest

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError, ops


def write(x, key, value):
    x[key] = value
    return x


def write_through(x):
    x[0][1] = 0
    return x


def loss(x, weight, **options):
    return ops.linear_cross_entropy(x, weight, ops.argmax(x, -1), **options)


# `x` has shape [batch, 4, 6].
BAD_CALLS = [
    (lambda x: x[:, 4], "the index 4 is out of range for an axis of size 4"),
    (lambda x: x[0, 0, 0, 0], "4 indices are too many"),
    (lambda x: x[x > 0], "size that depends on its values"),
    (lambda x: x[..., x[0, 0]], "Give ints"),
    (lambda x: x[..., ::0], "step"),
    (write_through, "out[i, j] = v"),
    (lambda x: write(x, x > 0, x), "one value for all"),
    (lambda x: write(ops.astype(x, int), 0, 0.5), "without loss"),
    (lambda x: write(x, (..., 0), x), "cannot be broadcast"),
    (lambda x: list(x), "ops.scan"),
    (lambda x: ops.concat([x, x[..., :2]], 1), "cannot be joined"),
    (lambda x: ops.concat(x), "takes a list"),
    (lambda x: ops.split(x, 4, -1), "size 6 cannot be split into 4"),
    (lambda x: ops.squeeze(x, 1), "does not have size 1"),
    (lambda x: ops.permute_dims(x, (0, 1)), "Name each axis once"),
    (lambda x: ops.take_along_axis(x, [0]), "number of axes"),
    (lambda x: ops.top_k(x, 7), "k=7 is above"),
    (lambda x: ops.einsum("bij,bjk->bik", x, x), "'j' stands for both 6 and 4"),
    (lambda x: ops.einsum("b i j -> b (i j)", x), "is no equation"),
    (lambda x: ops.sum(x, dim=0), "write axis="),
    (lambda x: x.exp(), "Write ops.exp(x, ...)"),
    (lambda x: x & 1, "brackets"),
    (lambda x: ops.conv(x, ops.ones((3, 5, 2))), "channels of one group"),
    (lambda x: ops.conv(x, ops.ones((5, 6, 2))), "smaller than the window"),
    (lambda x: ops.conv(x, ops.ones((3, 3, 6, 2))), "the channels last"),
    (lambda x: ops.conv(x, ops.ones((3, 6, 2)), padding="SAME"), 'Use "valid", "same"'),
    (lambda x: ops.max_pool(x, 2, padding=2), "only padding"),
    (lambda x: ops.attention(x, x.mT, x), "[..., source, depth]"),
    (lambda x: ops.attention(x, x, x, ops.ones((4, 4), int)), "Make it bool"),
    (lambda x: ops.attention(x, x, x, offset=1), "Add causal=True"),
    (lambda x: ops.attention(x, x, x, causal=True, offset=1.5), "offset must be a whole number"),
    (lambda x: ops.attention(x, x, x, causal=True, offset=ops.sum(x)), "must hold ints"),
    (lambda x: ops.attention(x, x, x, causal=True, offset=[1, 2]), "axes before the heads"),
    (lambda x: ops.attention(ops.ones((5, 4, 6)), *[ops.ones((2, 4, 6))] * 2), "do not divide"),
    (lambda x: ops.attention(*(ops.ones((n, 4, 6)) for n in (6, 2, 3))), "Make them equal"),
    (lambda x: ops.layer_norm(x, ops.ones(4)), "scale has shape [4], but should have [6]"),
    (lambda x: ops.group_norm(x, 4), "Give a divisor"),
    (lambda x: ops.layer_norm(x, eps=-1e-5), "eps is -1e-05"),
    (lambda x: ops.batch_norm(x, x[0, 0], x[0, 0], eps=0), "eps is 0"),
    (lambda x: ops.var(x, -1, True), "write keepdims=True"),
    (lambda x: ops.diff(x, -1), "write axis=-1"),
    (lambda x: ops.pad(x, (1, 1, 1, 1)), "not a pair (before, after)"),
    (lambda x: ops.pad(x, 1, "circular"), "no mode 'circular'. Use constant, edge"),
    (lambda x: ops.pad(x, 1, 2.0, mode="wrap"), "no use for constant_values"),
    (lambda x: ops.pad(x[:, :0], {1: 1}, mode="edge"), "an empty axis has no cell"),
    (lambda x: ops.resize(x, 8, "bilinear"), 'Use "linear", "nearest" or "cubic"'),
    (lambda x: ops.resize(x, (8, 8)), "the channels last"),
    (lambda x: ops.adaptive_avg_pool(x, 0), "an image has no cells"),
    (lambda x: ops.max_pool(x, 2, padding="same", ceil_mode=True), "rounds up by itself"),
    (lambda x: ops.cross_entropy(x[0], [0] * 6), "with the classes last"),
    (lambda x: ops.cross_entropy(x[0], [0] * 4, label_smoothing=2), "label_smoothing is 2"),
    (lambda x: ops.scan(lambda c, row: (c[0], row), [x[0], x[0]], x), "turns the carry [float"),
    (lambda x: ops.linear_recurrence(x, x, None), "the one axis that is time"),
    (lambda x: ops.linear_recurrence(x, x, 3), "ops.linear_recurrence: axis 3"),
    (lambda x: ops.linear_recurrence(x[0, 0, :5], x, 1), "ops.linear_recurrence: the shapes"),
    (lambda x: loss(x, ops.ones((3, 6))), "transpose the weight"),
    (lambda x: loss(x, ops.ones(6)), "Give a matrix, [d, classes]"),
    (lambda x: loss(x, ops.ones((6, 0))), "one for each class"),
    (lambda x: loss(x, ops.ones((6, 3)), ignore_index=0.5), "Give a Python int, or None"),
    (lambda x: ops.linear_cross_entropy(x, x[0].T, x[..., 0]), "each class's index"),
    (lambda x: ops.linear_cross_entropy(x, x[0].T, [0, 1, 2, 3]), "one label for each row"),
    (lambda x: ops.segment_sum(x[0], [0, 1, 2], 3), "ops.segment_sum: x has shape [4, 6], and ids"),
    (lambda x: ops.segment_mean(x[0], [[0, 1, 2, 3]], 3), "Give a vector with one id"),
    (lambda x: ops.segment_max(x[0], x[0, :, 0], 3), "ids must be ints"),
    (lambda x: ops.segment_softmax(x[0], [0, 1, 2, 3], -1), "count is negative"),
    (lambda x: ops.segment_sum(x[0], [0, 1, 2, 3], 2.0), "count must be a whole number"),
    (lambda x: ops.grouped_matmul(x[0], x[0].T, [0] * 4), "Give [groups, n_in, n_out]"),
    (lambda x: ops.grouped_matmul(x[0], ops.ones((0, 6, 2)), [0] * 4), "hold no matrix"),
    (lambda x: ops.grouped_matmul(x[0], ops.ones((3, 2, 6)), [0] * 4), "transpose the weights"),
    (lambda x: ops.grouped_matmul(x[0], ops.ones((3, 6, 2)), [0] * 3), "one id for each row"),
    (lambda x: ops.grouped_matmul(x[0], ops.ones((3, 6, 2)), [0.0] * 4), "the ids have dtype"),
    (lambda x: ops.dropout(x, 1.5), "from 0 to 1"),
    (lambda x: ops.random.integers(3, 2, 2), "no integer to draw"),
    (lambda x: ops.scan(lambda c, row: c + row, 0.0, x), "Return a pair"),
    (
        lambda x: ops.scan(lambda c, row: (c + row, None), 0.0, x),
        "Give `init` the containers, shapes",
    ),
]


@pytest.mark.parametrize(("function", "fragment"), BAD_CALLS, ids=[text for _, text in BAD_CALLS])
def test_it_is_refused_as_the_model_is_built(function, fragment):
    with pytest.raises(SpecError) as caught:
        lower(as_layer(function, "batch 4 6"), "numpy")
    assert fragment in str(caught.value)
    assert "at test_bad_calls.py:" in str(caught.value)
