"""The `repr` of a native model, laid out on every backend as PyTorch lays out its own."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from isolayer.backends.runtime.models import reach, walk
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.runtime.setup import Model, dtype_name, path_in
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import is_literal, join

Heading: TypeAlias = tuple[str, dict[str, Any]]  # a layer's name and statics

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlist = _BRIEF.maxtuple = 12


def generated_members(cls: type) -> dict[str, Any]:
    """The statics and public methods of a generated class."""
    classes = cls.__mro__[::-1]
    base = next(each for each in classes if PicklesByRecipe in each.__bases__)
    members = {name: value for each in classes for name, value in vars(each).items()}
    others = members.get("__path_names__", ())  # on PyTorch the class leads to those
    return {
        k: x for k, x in members.items() if not (hasattr(base, k) or k[0] == "_" or k in others)
    }


def _class_heading(module: Model) -> Heading:
    return type(module).__name__, generated_members(type(module)) | dict(module._manifest.statics)


def own_lines(module: Model, heading: Callable[[Any], Heading] = _class_heading) -> list[str]:
    """A line for the statics, and one for each field."""
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in heading(module)[1].items()}
    statics = [
        f"{name}={_BRIEF.repr(value)}"
        for name, value in plain.items()
        if is_literal(value) and not name.startswith("_")
    ]
    manifest = module._manifest
    fields = [
        f"{path_in(manifest, name)}: {'frozen' if slot.is_frozen else slot.role} "
        + _leaf(getattr(module, name, None))
        + (f", masked by {path_in(manifest, slot.mask)}" if slot.mask else "")
        + ("" if slot.saved else ", not saved")
        for name, slot in manifest.slots.items()
        if slot.is_field
    ]
    return [", ".join(statics), *fields] if statics else fields


def _leaf(value: Any) -> str:
    """On JAX a leaf may be anything."""
    try:
        return f"{dtype_name(value.dtype)}{show(tuple(value.shape))}"
    except (AttributeError, TypeError):
        return " ".join(_BRIEF.repr(value).split())


def sharing_lines(module: Model) -> list[str]:
    """For a framework that prints children itself: the sharing that no one child can see."""
    manifest = module._manifest
    try:
        found = walk(module) if manifest.shares_layers else []
    except (AttributeError, LookupError):  # a user has removed a child
        return []
    return [
        f"{path}: shared with {first}"
        for path, _, first in found
        if path != first
        and not any(
            path.startswith(f"{child}.") and first.startswith(f"{child}.")
            for child in (path_in(manifest, name) for name in manifest.children)
        )
    ]


def tree(model: Model, heading: Callable[[Any], Heading] = _class_heading) -> str:
    first_paths: dict[int, str] = {}

    def described(module: Model, path: str) -> str:
        if not hasattr(module, "_manifest"):
            return _leaf(module)
        if (first := first_paths.setdefault(id(module), path)) != path:
            return f"shared with {first}"
        title, lines = heading(module)[0], own_lines(module, heading)
        names = {member: path_in(module._manifest, member) for member in module._manifest.children}
        children = [
            f"({name}): {described(_child(module, member), join(path, name))}"
            for member, name in names.items()
        ]
        if len(lines) <= 1 and not children:
            return f"{title}({''.join(lines)})"
        body = "\n".join([*lines, *children]).replace("\n", "\n  ")
        return f"{title}(\n  {body}\n)"

    return described(model, "")


def _child(module: Model, path: str) -> Any:
    try:
        return reach(module, path)
    except (AttributeError, TypeError, ValueError, LookupError):
        return None  # JAX also builds trees with placeholders where the containers were
