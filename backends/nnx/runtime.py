"""The base class of NNX models."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from isolayer.backends.runtime import edits
from isolayer.backends.runtime.models import Added, Additions, contained, find_additions
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.runtime.setup import Model, Slot
from isolayer.backends.wrappers import Wrapper
from isolayer.spec.ir.values import Array


class Buffer(nnx.Variable[jax.Array]):
    """A buffer, a constant or a random stream: whatever is no `nnx.Param` or `nnx.Cache`."""


class Module(Wrapper, PicklesByRecipe, nnx.Module):
    _backend = "nnx"
    deterministic: bool

    def __setattr__(self, name: str, value: object) -> None:
        edits.check_assignment(self, name, value, own=("deterministic",))
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`, in the mode that `train()` and `eval()` set or that `training=` gives."""
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    @staticmethod
    def below() -> str:
        return "jax"

    def set_view(self, deterministic: bool | None = None, **others: Any) -> Any:
        """For `nnx.view`."""
        self.deterministic = self.deterministic if deterministic is None else deterministic
        return others

    def _start(self, inner: Model) -> None:
        self.deterministic = False  # any parent's `train()` and `eval()` set this name

    def _mode(self, training: bool | None) -> bool:
        return not self.deterministic if training is None else training

    def _new_variable(self, name: str, slot: Slot, array: jax.Array) -> nnx.Variable[jax.Array]:
        if not slot.saved:
            return nnx.Cache(array)
        return (nnx.Param if slot.role == "trainable" else Buffer)(array)

    def _holder(self, members: Any) -> Any:
        return (nnx.Dict if isinstance(members, dict) else nnx.List)(members)

    def _read_variable(self, variable: nnx.Variable[jax.Array], slot: Slot) -> jax.Array:
        return variable.get_value()

    def _write_variable(self, variable: nnx.Variable[jax.Array], array: jax.Array) -> None:
        variable.set_value(array)


def additions(module: Module) -> Additions:
    def members(node: object) -> Iterator[tuple[Any, Any]]:
        found = contained(node)
        if isinstance(node, nnx.Pytree):
            found = ((name, x) for name, x in vars(node).items() if not name.startswith("_pytree"))
        for key, x in found:
            if not isinstance(x, nnx.Variable):
                yield key, x
            elif x.get_value() is not None:
                yield key, Added(module._manifest, x, isinstance(x, nnx.Param))

    return find_additions(module, members)


def to_numpy(array: object) -> Array:
    return np.asarray(array.get_value() if isinstance(array, nnx.Variable) else array)


def move(model: Module, device: object) -> Module:
    nnx.update(model, jax.device_put(nnx.state(model), device))
    return model
