"""A script, since the devices must be set before JAX starts."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from isolayer.backends import lower
from isolayer.backends.runtime import attention as routes
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

jax.config.update("jax_num_cpu_devices", 2)
AUTO, EXPLICIT = (jax.make_mesh((2,), ("x",), (k,)) for k in (AxisType.Auto, AxisType.Explicit))
Q, K = (np.random.default_rng(0).normal(size=(6, n, 7, 3)).astype("float32") for n in (4, 2))
SPEC = as_layer(lambda q, k: ops.attention(q, k, k, causal=True, offset=1), "b h 7 3", "b g 7 3")
model = lower(SPEC, "jax")


def step_of(call):
    def loss(q, k):
        y = call(q, k)
        return (y**2).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


expected = step_of(model)(Q, K)
for routes.MOST_SCORES, routes.BLOCK in ((100, 3), (4, 3)):
    for split in (P("x"), P(None, "x")):
        by_shard = jax.shard_map(model, mesh=AUTO, in_specs=split, out_specs=split)
        for mesh, call in ((AUTO, model), (EXPLICIT, model), (AUTO, by_shard)):
            q, k = jax.device_put((Q, K), NamedSharding(mesh, split))
            with jax.set_mesh(mesh):
                step = step_of(call).lower(q, k).compile()
            assert "all-gather" not in step.as_text(), (routes.MOST_SCORES, split, mesh)
            jax.tree.map(
                lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), step(q, k), expected
            )
