"""Runs a generated TensorFlow class on arrays that a wrapper lends it."""

from typing import Any

from isolayer.backends.building import Manifest


def assembled(cls: type, manifest: Manifest, members: dict[str, Any]) -> Any:
    module: Any = object.__new__(cls)
    vars(module).update(members, _manifest=manifest)
    return module


def run(model: Any, method: str, modes: dict[str, bool], args: Any, kwargs: Any) -> Any:
    return getattr(model, method)(*args, training=modes[""], **kwargs)


def was_assigned(before: Any, after: Any) -> bool:
    """The model is lent the variables themselves, so nothing is left to write back."""
    return False
