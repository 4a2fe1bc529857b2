"""A script, since the devices must be set before JAX starts."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import BatchNorm, Dense, Dropout, MaskedDense, Sequential, TopK
from isolayer.spec import init, ops

jax.config.update("jax_num_cpu_devices", 2)
X = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
AUTO, EXPLICIT = (jax.make_mesh((2,), ("batch",), (k,)) for k in (AxisType.Auto, AxisType.Explicit))
GRID = jax.make_mesh((1, 2), ("batch", "model"), (AxisType.Auto,) * 2)
SPLINE = as_layer(lambda x: ops.spline(x[:, 0], x[:, :3], x[:, 3:6], x[:, 6:8], 2)[0], "n 32")
KERNELS = [
    (TopK(k=2), "require"),
    (TopK(k=2), "auto"),
    (Sequential([TopK(k=2), Dense(32, 3)]), "require"),
    (SPLINE, "require"),
    (MaskedDense(32, 3, init.bernoulli(0.5), "tanh"), "interpret"),
]


def by_shard(function, out=P("batch"), mesh=AUTO, **options):  # noqa: B008
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("batch")), out_specs=out, **options)


def step_of(call):
    def loss(params, model, x):
        return (call(model.bind(params), x) ** 2).sum()

    return jax.jit(lambda model, x: jax.value_and_grad(loss, (0, 2))(model.params(), model, x))


def call(model, x):
    return model(x)


for spec, kernels in KERNELS:
    expected = step_of(call)(lower(spec, "jax", kernels="off"), X)
    for mesh, function in ((AUTO, call), (EXPLICIT, call), (AUTO, by_shard(call))):
        model = jax.device_put(lower(spec, "jax", kernels=kernels), NamedSharding(mesh, P()))
        x = jax.device_put(X, NamedSharding(mesh, P("batch")))
        with jax.set_mesh(mesh):
            step = step_of(function).lower(model, x).compile()
        text = step.as_text()
        assert "all-gather" not in text and "f32[8,32]" not in text.partition("\n")[2], (spec, mesh)
        assert ("callback" in text) == (kernels != "auto")
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), step(model, x), expected
        )

model = lower(TopK(k=2), "jax")
partly_manual = step_of(by_shard(call, mesh=GRID, axis_names={"batch"}))
np.testing.assert_allclose(partly_manual(model, X)[1][1], step_of(call)(model, X)[1][1], 1e-5)


def train(model, x):
    return model.apply(x, training=True)


for random in ("native", "portable"):
    model = lower(Dropout(0.5), "jax", random=random)
    y, _ = jax.jit(by_shard(train, (P("batch"), P())))(model, np.ones_like(X))
    assert not np.array_equal(*np.split(np.asarray(y), 2))
np.testing.assert_array_equal(y, train(model, np.ones_like(X))[0])
on_grid, _ = jax.jit(by_shard(train, (P("batch"), P()), GRID))(model, np.ones_like(X))
np.testing.assert_array_equal(on_grid, y)

_, norm = jax.jit(train)(
    lower(BatchNorm(32), "jax"), jax.device_put(X, NamedSharding(AUTO, P("batch")))
)
np.testing.assert_allclose(norm.mean, 0.1 * X.mean(0), 1e-5, 1e-6)
