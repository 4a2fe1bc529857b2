"""The driver of NNX modules. It trains and restores them with NNX's own functions."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeAlias

import jax
import numpy as np
import optax
from flax import nnx

from isolayer.backends import cast, move
from isolayer.backends.nnx import runtime
from isolayer.conformance.checks.experiments import SGD
from isolayer.conformance.workers.drivers import base
from isolayer.conformance.workers.drivers import jax as driver
from isolayer.spec.ir.values import Array

_State: TypeAlias = nnx.State[Any, Any]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["trained", "rest"], meta_fields=["graph"]
)
class _Split:
    """A module as the kind of pytree that JAX's driver knows."""

    def __init__(self, graph: nnx.GraphDef[nnx.Module], trained: _State, rest: _State) -> None:
        self.graph, self.trained, self.rest = graph, trained, rest

    def params(self) -> _State:
        return self.trained

    def bind(self, params: _State) -> "_Split":
        return _Split(self.graph, params, self.rest)

    def apply(
        self, *args: object, training: bool, method: str = "forward", **kwargs: object
    ) -> tuple[object, "_Split"]:
        model = nnx.merge(self.graph, self.trained, self.rest, copy=True)
        if training:
            model.train()
        else:
            model.eval()
        result = base.bound_method(model, method)(*args, **kwargs)
        return result, _Split(self.graph, *nnx.state(model, nnx.Param, ...))


class Driver(driver.Driver):
    wanted = "an nnx.Module"
    to_numpy = staticmethod(lambda array: np.array(runtime.to_numpy(array)))

    def _is_a_model(self) -> bool:
        return isinstance(self.model, nnx.Module)

    def _tell_leaves_apart(self) -> None:
        """Each variable is an object of its own already."""

    def _pytree(self) -> _Split:
        return _Split(*nnx.split(self.model, nnx.Param, ...))

    def _follow(self, pytree: _Split) -> None:
        nnx.update(self.model, pytree.trained, pytree.rest)

    def write(self, arrays: Mapping[str, Array]) -> None:
        for path, values in arrays.items():
            variable = base.attribute(self.model, path)
            variable.set_value(jax.device_put(np.array(values, variable.dtype)))

    def _trainable_paths(self) -> list[str]:
        paths = {id(base.attribute(self.model, path)): path for path in self.paths}
        found = nnx.to_flat_state(nnx.state(self.model, nnx.Param))
        return [paths.get(id(variable), ".".join(map(str, path))) for path, variable in found]

    def move(self, device: jax.Device) -> None:
        if self.is_generated:
            move(self.model, device)
        else:
            runtime.move(self.model, device)

    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        if not self.is_generated:
            raise base.NotApplicableError("NNX has no way to cast a hand-written module")
        cast(self.model, dtype)

    def restore(self, source: Self) -> None:
        saved = jax.device_get(nnx.to_pure_dict(nnx.state(source.model)))
        nnx.replace_by_pure_dict(state := nnx.state(self.model), jax.device_put(saved))
        nnx.update(self.model, state)

    def train(self) -> None:
        decay = optax.add_decayed_weights(SGD.weight_decay)
        rule = optax.chain(decay, optax.sgd(SGD.rate, SGD.momentum))
        optimizer = nnx.Optimizer(self.model, rule, wrt=nnx.Param)
        for _ in range(SGD.steps):
            optimizer.update(self.model, self._last_gradients)
