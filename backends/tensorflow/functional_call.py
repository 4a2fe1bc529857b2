"""A functional call in TensorFlow: a generated class's method, on arrays that a wrapper holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from isolayer.backends.runtime.models import modules
from isolayer.backends.runtime.reprs import generated_members
from isolayer.backends.runtime.setup import Manifest, Model


def module_with(cls: type, manifest: Manifest, members: dict[str, Any]) -> Model:
    module: Any = object.__new__(cls)
    vars(module).update(members, _manifest=manifest)
    return module


def call(
    model: Model,
    method: str,
    modes: dict[str, bool],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> Any:
    if len({*modes.values()}) > 1:  # a parent hands its own mode down
        for path, module in modules(model).items():
            for name, member in generated_members(type(module)).items():
                if callable(member):
                    vars(module)[name] = functools.partial(_in_mode, member, module, modes[path])
    return getattr(model, method)(*args, training=modes[""], **kwargs)


def _in_mode(
    method: Callable[..., Any], module: Model, mode: bool, /, *args: Any, **kwargs: Any
) -> Any:
    return method(module, *args, **kwargs | {"training": mode})


def was_assigned(before: object, after: object) -> bool:
    """The model is given the variables themselves, so nothing is left to write back."""
    return False
