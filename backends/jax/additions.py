"""What users have put into a JAX model: the leaves of their own pytrees."""

from typing import Any

import jax
import numpy as np

from isolayer.backends.runtime.additions import Added, Additions
from isolayer.spec.ir.values import join


def _is_module(node: Any) -> bool:
    return hasattr(node, "_manifest")


class _Leaf(Added):
    """A pytree may be immutable, so assigning `array` gives its module a new one."""

    def __init__(self, module: Any, name: str, index: int, array: Any, is_trainable: bool) -> None:
        vars(self).update(_manifest=module._manifest, array=array, is_trainable=is_trainable)
        vars(self).update(_at=(module, name, index))

    def __setattr__(self, attribute: str, array: Any) -> None:
        module, name, index = vars(self)["_at"]
        leaves, structure = jax.tree.flatten(vars(module)[name], _is_module)
        leaves[index] = vars(self)[attribute] = array
        vars(module)[name] = jax.tree.unflatten(structure, leaves)


def additions(module: Any) -> Additions:
    """The floats of a child are trainable, and those of any other attribute are not."""
    manifest = module._manifest
    for name, member in list(vars(module).items()):
        if name in manifest.slots:
            continue
        for index, (keys, leaf) in enumerate(jax.tree.flatten_with_path(member, _is_module)[0]):
            if _is_module(leaf):
                yield _path(name, keys), leaf
            elif isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
                path = _path(name, keys)
                yield path, _Leaf(module, name, index, leaf, _is_in_child(module, path))


def additions_to_children(module: Any) -> Additions:
    return ((path, item) for path, item in additions(module) if _is_in_child(module, path))


def _is_in_child(module: Any, path: str) -> bool:
    return any(f"{path}.".startswith(f"{child}.") for child in module._manifest.children)


def _path(name: str, keys: Any) -> str:
    return join(name, jax.tree_util.keystr(keys, simple=True, separator="."))
