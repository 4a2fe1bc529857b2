"""A user's kernel on two devices, which must be set before JAX starts."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from isolayer import lower, ops
from isolayer.conformance.cases.trials import as_layer

X = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("float32")


def spec_of(meaning, shape, seen, accepts=lambda x: True):
    kernel = ops.kernel(lambda x: meaning(ops, x), batched=["x"])
    kernel.cpu(lambda x, out: seen.append(x.shape) or np.copyto(out, meaning(np, x)))
    kernel.accepts(accepts)
    return as_layer(kernel, shape)


def shapes_seen(kind, x, meaning, shape, is_mapped=False, **options):
    seen = []
    model = lower(spec_of(meaning, shape, seen, **options), "jax")
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (kind,))):
        call = jax.jit(jax.vmap(model) if is_mapped else lambda x: model(x))
        found = call(jax.device_put(x, P("batch")))
    np.testing.assert_allclose(found, meaning(np, x), 1e-5, 1e-6)
    return seen[-1]


def doubled(xp, x):
    return 2 * x


def centred(xp, x):
    return x - xp.mean(x, -2, keepdims=True)


def compare(kind):
    assert shapes_seen(kind, X[0], doubled, "rows 4") == (8, 4)
    assert shapes_seen(kind, X, centred, "... time 4") == (1, 16, 4)
    assert shapes_seen(kind, X[0], centred, "... time 4") == (16, 4)
    assert shapes_seen(kind, X, centred, "time 4", is_mapped=True) == (16, 4)
    assert shapes_seen(kind, X[0], lambda xp, x: xp.sum(x, 0), "rows 4") == (16, 4)
    assert shapes_seen(kind, X[0], doubled, "rows 4", accepts=lambda x: x.size % 64 == 0) == (16, 4)


@pytest.mark.slow
def test_only_independent_rows_that_it_accepts_are_split():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-P", __file__], env=environment, check=True)


if __name__ == "__main__":
    compare(AxisType.Auto)
    compare(AxisType.Explicit)
