"""Hard inputs for top-k, and its meaning."""

import numpy as np

from isolayer.kernels.machinery.bound import Layout
from isolayer.spec.ops.nn.sparse import KEEP_TOP_K

LARGE_CASES = [(Layout((32, 100_352), "float32"), 10_035), (Layout((100_352, 64), "float32"), 8)]


def awkward(shape, dtype="float32", seed=0):
    """Many ties, both zeros, both infinities, and NaN of either sign, up to the last column."""
    rng = np.random.default_rng(seed)
    x = np.round(rng.normal(size=shape) * 4) / 4
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
    x = np.where(rng.random(shape) < 0.03, special, x)
    x[..., -1] = 9
    return x.astype(dtype)


def kept(x, k, by="value"):
    return KEEP_TOP_K.choices(x.astype(np.float64), k, by)


def assert_is_top_k(x, result, mask, k, by):
    np.testing.assert_array_equal(mask, kept(x, k, by))
    assert result.tobytes() == np.where(mask, x, np.zeros((), x.dtype)).tobytes()
