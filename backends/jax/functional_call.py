"""A functional call in JAX: a generated class's method, on arrays that a wrapper holds."""

from collections.abc import Sequence
from typing import Any

from isolayer.backends.runtime.models import modules
from isolayer.backends.runtime.setup import Manifest, Model


def module_with(cls: type, manifest: Manifest, members: dict[str, Any]) -> Model:
    module: Any = object.__new__(cls)
    object.__setattr__(module, "_manifest", manifest)
    vars(module).update(members)
    return module


def call(
    model: Model,
    method: str,
    modes: dict[str, bool],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> Any:
    for path, module in modules(model).items():
        vars(module).update(training=modes[path], _is_scratch=True)
    return getattr(model, method)(*args, **kwargs)


def was_assigned(before: object, after: object) -> bool:
    return after is not before
