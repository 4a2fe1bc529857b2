"""Runs a generated JAX class on arrays that a wrapper lends it."""

from typing import Any

from isolayer.backends.building import Manifest


def assembled(cls: type, manifest: Manifest, members: dict[str, Any]) -> Any:
    module: Any = object.__new__(cls)
    module._manifest, module.__dict__ = manifest, members
    return module


def run(model: Any, method: str, training: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return model.apply(*args, training=training, method=method, **kwargs)


def was_assigned(before: Any, after: Any) -> bool:
    return after is not before
