"""Trains the classifier on two devices, with automatic sharding and with `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from common import BATCHES, RATE, classifier, report
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from isolayer import lower

jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))


def loss(model: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


@jax.shard_map(mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P())
def loss_by_shard(model: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.pmean(loss(model, x, labels), "batch")


def train(loss: Callable[..., jax.Array], whole: Any = None, split: Any = None) -> Any:
    @jax.jit
    def step(model: Any, *batch: jax.Array) -> Any:
        params = model.params()
        value, slopes = jax.value_and_grad(lambda p: loss(model.bind(p), *batch))(params)
        return value, model.bind({path: x - RATE * slopes[path] for path, x in params.items()})

    model, losses = jax.device_put(lower(classifier, "jax", kernels="require"), whole), []
    for batch in BATCHES:
        value, model = step(model, *jax.device_put(batch, split))
        losses.append(float(value))
    return losses, model


alone, _ = train(loss)
for engine, function in {"jax.sharding": loss, "shard_map": loss_by_shard}.items():
    losses, model = train(function, NamedSharding(mesh, P()), NamedSharding(mesh, P("batch")))
    report(engine, losses, alone, model)
