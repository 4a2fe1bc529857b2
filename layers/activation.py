"""The `activation=` argument of a layer."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

from isolayer.spec import SpecError, Tensor, ops

Activation: TypeAlias = Callable[[Tensor], Tensor] | str | None


def _takes_one_tensor(name: str) -> bool:
    function = getattr(ops, name)
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return [p.name for p in parameters if p.default is p.empty] == ["x"]


def resolve(activation: Activation) -> Callable[[Tensor], Tensor]:
    if activation is None:
        return lambda x: x
    if callable(activation):
        return activation
    if activation in ops.__all__ and _takes_one_tensor(activation):
        return getattr(ops, activation)
    raise SpecError(
        f"field 'activation': {activation!r} is unknown. Give None, a function such as ops.relu, "
        'or the name of one, such as "relu", "gelu", "tanh" or "sigmoid".'
    )
