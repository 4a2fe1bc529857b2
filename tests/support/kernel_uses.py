"""A small use of each kernel that computes."""

import jax
import numpy as np
import torch

from isolayer.spec import ops


def spline(x):
    ahead = ops.spline(x[..., 0], x[..., 1:10], x[..., 10:19], x[..., 19:27], 1.5)
    back = ops.spline(x[..., 1], x[..., :3], x[..., 3:6], x[..., 6:9], 1.5, inverse=True)
    return ops.stack([*ahead, *back], -1)


# With the number of kernels that a call and its backward pass run.
USES = {
    "spline": (spline, 4),
    "nearest": (lambda x: ops.nearest(x, 2)[0], 1),
    "product": (lambda x: ops.keep_top_k(x, 2, by="magnitude") @ x[:3].T, 2),
    "masked": (lambda x: ops.silu(x @ ops.where(x.T > 0, x.T, 0) + x[:, 0]), 2),
}
X = np.random.default_rng(0).normal(size=(5, 33)).astype(np.float32)


def assert_close(got, expected):
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        a, b = (np.asarray(x.detach() if torch.is_tensor(x) else x, float) for x in (a, b))
        np.testing.assert_allclose(a, b, 1e-4, 1e-4 * np.abs(b).max())
