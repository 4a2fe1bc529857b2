"""Runs a generated JAX class on arrays that a wrapper lends it."""

from typing import Any

from isolayer.backends.runtime.models import modules
from isolayer.backends.runtime.setup import Manifest


def assembled(cls: type, manifest: Manifest, members: dict[str, Any]) -> Any:
    module: Any = object.__new__(cls)
    object.__setattr__(module, "_manifest", manifest)
    vars(module).update(members)
    return module


def run(model: Any, method: str, modes: dict[str, bool], args: Any, kwargs: Any) -> Any:
    for path, module in modules(model).items():
        vars(module).update(training=modes[path], _is_scratch=True)
    return getattr(model, method)(*args, **kwargs)


def was_assigned(before: Any, after: Any) -> bool:
    return after is not before
