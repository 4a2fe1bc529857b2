"""A small use of each kernel that computes."""

import numpy as np

from isolayer.spec import ops


def spline(x):
    ahead = ops.spline(x[..., 0], x[..., 1:10], x[..., 10:19], x[..., 19:27], 1.5)
    back = ops.spline(x[..., 1], x[..., :3], x[..., 3:6], x[..., 6:9], 1.5, inverse=True)
    return ops.stack([*ahead, *back], -1)


def loss(x):
    return ops.linear_cross_entropy(x[:, :5], x, np.array([32, 0, -100, 7, 7]), ignore_index=-100)


def graph(x):
    """Attention among five nodes, with an edge that is dropped, and a node that none reaches."""
    sources, targets = np.array([[0, 1, 1, -1, 2, 4, 3], [1, 0, 0, 2, 7, 2, -2]])
    scores = ops.take(x[:, :2], sources, 0, 0) + ops.take(x[:, 2:4], targets, 0, 0)
    weights = ops.segment_softmax(ops.leaky_relu(scores), targets, 5)
    heads = ops.reshape(x[:, :18], (5, 2, 9))
    return ops.segment_sum(heads[sources] * weights[..., None], targets, 5)


def connections(x):
    return ops.sparse_matmul(x, x[0, :6], [32, 0, -1, 40, 7, 7], [2, 0, 2, 1, -9, 1], 3)


def grouped(x):
    weights = ops.reshape(x[:4, :30], (4, 6, 5))
    return ops.grouped_matmul(x[:, -6:], weights, np.array([2, 0, -1, 2, 2]))


# With the number of kernels that a call and its backward pass run.
USES = {
    "spline": (spline, 4),
    "nearest": (lambda x: ops.nearest(x, 2)[0], 1),
    "product": (lambda x: ops.keep_top_k(x, 2, by="magnitude") @ x[:3].T, 2),
    "masked": (lambda x: ops.silu(x @ ops.where(x.T > 0, x.T, 0) + x[:, 0]), 2),
    "connections": (connections, 2),
    "grouped": (grouped, 2),
    "loss": (loss, 2),
    "graph": (graph, 4),
    "segments": (lambda x: ops.segment_softmax(x[:, :3], [1, 0, 1, 2, -1], 2) * x[:, 3:6], 2),
    "recurrence": (lambda x: ops.linear_recurrence(ops.tanh(x[0, :6]), x[:, 6:12], 0), 2),
}
X = np.random.default_rng(0).normal(size=(5, 33)).astype(np.float32)


def leaves(tree):
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    if isinstance(tree, tuple | list):
        return [leaf for each in tree for leaf in leaves(each)]
    return [np.asarray(tree.detach() if hasattr(tree, "detach") else tree, float)]


def assert_close(got, expected):
    for a, b in zip(leaves(got), leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4 * np.abs(b).max())
