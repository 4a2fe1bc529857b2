"""Errors and warnings for an edit or a load that a live model's code would not follow."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isolayer.backends.runtime.arguments import refuse, subject
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.runtime.setup import Container, Manifest, Model
from isolayer.spec.errors import warn_of_model

_LOWER_AGAIN = (
    "Make the change in the spec, lower that, and copy the values with load(new, state(old))."
)
_NO_MODE = "setting `training` would do nothing. Pass training= where you call the model."
_NO_FREEZING = (
    "`trainable = False` would freeze nothing. Lower freeze(spec), leave these trainables out of "
    "what the optimiser gets, or on PyTorch call requires_grad_(False)."
)


def _generated_class(cls: type) -> type | None:
    """The last class before the backend's `Module`."""
    cls = getattr(cls, "_wrapped_class", cls)
    found = [each for each in cls.__mro__ if PicklesByRecipe in each.__bases__]
    at = cls.__mro__.index(found[0]) if found else 0
    return cls.__mro__[at - 1] if at else None


def _statics(generated: type | None, given: Iterable[tuple[str, object]] = ()) -> dict[str, Any]:
    members = {**vars(generated), **dict(given)}.items() if generated else ()
    others = getattr(generated, "__path_names__", ())  # on PyTorch the class leads to those
    return {
        name: x
        for name, x in members
        if name[0] != "_" and not inspect.isfunction(x) and name not in others
    }


def _has_users_code(module: Model) -> bool:
    """Whether a subclass overrides a generated method, and so may read what the rest does not."""
    generated = _generated_class(type(module))
    if generated not in type(module).__mro__:
        return False
    return any(
        name[0] != "_" and inspect.isfunction(method) and getattr(type(module), name) is not method
        for name, method in vars(generated).items()
    )


def check_assignment(module: Model, name: str, value: object, own: tuple[str, ...] = ()) -> None:
    """`own` has those of "training" and "trainable" that the framework acts on."""
    manifest = getattr(module, "_manifest", None)
    if manifest is None or name in own:
        return
    if value is None:
        _check_removal(module, name)
    if name in manifest.slots:
        return
    if name == "training":
        refuse(module, _NO_MODE)
    generated = _generated_class(type(module))
    statics = _statics(generated, manifest.statics)
    if name in statics or name in getattr(generated, "_other_statics", ()):
        check_static(module, name, value, statics)
    elif name == "trainable" and value is False:
        if not _is_in_own_method(module):
            refuse(module, _NO_FREEZING)
        warn_of_model(f"{subject(module)}: {_NO_FREEZING}")
    elif _is_new_container(manifest, name) and not _has_users_code(module):
        manifest.containers += tuple(_containers(name, value))


def _check_removal(module: Model, name: str) -> None:
    manifest = module._manifest
    slot = manifest.slots.get(name)
    if slot is not None and slot.is_field:
        fix = f"Make the spec with {name}=None if the field is optional, or fill it with zeros."
    elif any(f"{path}.".startswith(f"{name}.") for path in manifest.children):
        fix = "Put a layer there that returns its input, or change the spec."
    else:
        return
    if not _has_users_code(module):
        refuse(module, f"its code uses {name!r}, so that cannot be None. {fix}")


def check_added_child(module: Model, name: str) -> None:
    """`nn.Sequential` would call it, and a layer that is only a list of children looks like one."""
    manifest = module._manifest
    holders = {path.rpartition(".")[0] for path in manifest.children}
    if len(holders) == 1 and "" not in holders and not _has_users_code(module):
        warn_of_model(
            f"{subject(module)}: its code will not call the new child {name!r}. Put this model "
            "and the new layer in a module of your own, or change the spec."
        )


def _is_in_own_method(module: Model) -> bool:
    """A subclass may keep a flag under this name, and act on it."""
    return any(
        frame.f_code.co_name != "__setattr__" and frame.f_locals.get("self") is module
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def check_static(module: Model, name: str, value: object, statics: dict[str, Any]) -> None:
    if name in statics and _is_same(value, statics[name]):
        return
    problem = f"{name!r} is part of the code, so a new value would change nothing. {_LOWER_AGAIN}"
    # A static that is no literal cannot be compared, so it may be the same one.
    if name in statics and not _has_users_code(module):
        refuse(module, problem)
    warn_of_model(f"{subject(module)}: {problem}")


def _is_same(value: object, static: object) -> bool:
    if getattr(value, "shape", ()):
        return False
    return value is static if static is None else bool(value == static)


def _is_new_container(manifest: Manifest, name: str) -> bool:
    is_known = any(each.path == name for each in manifest.containers)
    return not is_known and any(path.startswith(f"{name}.") for path in manifest.children)


def _containers(path: str, holder: Any) -> Iterator[Container]:
    if holder is None or hasattr(holder, "_manifest"):
        return
    keys = list(holder) if hasattr(holder, "keys") else range(len(holder))
    yield Container(path, len(keys), tuple(key for key in keys if holder[key] is None))
    for key in keys:
        yield from _containers(f"{path}.{key}", holder[key])


def find(holder: Any, path: str) -> Any:
    """What is at this path now, or None. `torch.compile` traces this."""
    for key in path.split("."):
        if isinstance(holder, list | tuple):
            holder = holder[int(key)] if key.isdigit() and int(key) < len(holder) else None
        else:
            holder = holder.get(key) if isinstance(holder, dict) else getattr(holder, key, None)
    return holder


def check_containers(layer: Model, find: Callable[[Any, str], Any] = find) -> None:
    """The code calls each child by its place, so it would pass over a new one."""
    for path, size, inlined in layer._manifest.containers:
        holder = find(layer, path)
        if hasattr(holder, "__len__") and len(holder) != size:
            refuse(
                layer,
                f"{path} has {len(holder)} entries, but its code was written for {size}. "
                "Put this model and the new layer in a module of your own, or change the spec.",
            )
        for key in inlined:
            if holder[key] is not None:
                refuse(
                    layer,
                    f"{path}[{key!r}] is no layer in the spec, so it is part of the code and "
                    f"cannot be replaced. {_LOWER_AGAIN}",
                )


def descendants_float(descendant: object, name: str) -> Any:
    """The dtype of a descendant's field, or None if that layer has been replaced or wrapped."""
    manifest = getattr(descendant, "_manifest", None)
    if manifest is None or name not in manifest.slots or manifest.slots[name].dtype != "float":
        return None
    return getattr(descendant, name).dtype


def check_inlined(layer: Model, child: object, made_as: type) -> None:
    """For a call of a child that is written out in its parent's code."""
    if type(child) is not made_as and not _is_alike(child, made_as):
        refuse(
            layer,
            f"the code of its {made_as.__name__} is written out in its own, so that child cannot "
            f"be replaced with a {type(child).__name__}. Give the child's method @shaped, or pass "
            "it only tensors.",
        )


def _is_alike(child: Any, made_as: type) -> bool:
    generated = _generated_class(type(child))
    if generated is None:
        return False
    names = {spec_name(each).rstrip("_0123456789") for each in (generated, made_as)}
    return len(names) == 1 and _statics(generated, child._manifest.statics) == _statics(made_as)


def spec_name(generated: type) -> str:
    """A class may be named for how it differs from others of its spec, as `DenseWithRelu` is."""
    return getattr(generated, "_spec", generated.__name__)


def check_mode(layer: Any, child: Any) -> None:
    """For code that reads a child's mode, but is written out in its parent's."""
    if child.training != layer.training:
        refuse(
            layer,
            f"its {type(child).__name__} is in another mode, but the code that reads that mode is "
            "written out in this layer's own. Set both alike, or give the child's method @shaped.",
        )


def warn_of_codes(label: str, dtype: str) -> None:
    """For values on their way into a trainable."""
    if dtype in ("int8", "uint8", "int16", "uint16"):
        warn_of_model(
            f"{label} holds {dtype}, as quantised weights do, and is loaded with no scale. "
            "Turn the codes into floats first, as a transform in load's rename= can."
        )


def warn_of_missing_mask(label: str) -> None:
    warn_of_model(
        f"{label} is loaded without its mask, so the model's own mask sets some of its values to "
        "0 for good. Load the mask with it or before it."
    )
