"""Runs a generated TensorFlow class on arrays that a wrapper lends it."""

import functools
from typing import Any

from isolayer.backends.runtime.models import modules
from isolayer.backends.runtime.reprs import generated_members
from isolayer.backends.runtime.setup import Manifest


def assembled(cls: type, manifest: Manifest, members: dict[str, Any]) -> Any:
    module: Any = object.__new__(cls)
    vars(module).update(members, _manifest=manifest)
    return module


def run(model: Any, method: str, modes: dict[str, bool], args: Any, kwargs: Any) -> Any:
    if len({*modes.values()}) > 1:  # a parent hands its own mode down
        for path, module in modules(model).items():
            for name, member in generated_members(type(module)).items():
                if callable(member):
                    vars(module)[name] = functools.partial(_in_mode, member, module, modes[path])
    return getattr(model, method)(*args, training=modes[""], **kwargs)


def _in_mode(method: Any, module: Any, mode: bool, /, *args: Any, **kwargs: Any) -> Any:
    return method(module, *args, **kwargs | {"training": mode})


def was_assigned(before: Any, after: Any) -> bool:
    """The model is lent the variables themselves, so nothing is left to write back."""
    return False
