"""`path_names` and `path_aliases` on PyTorch, whose paths are the names that modules register.

So a member is registered under its name in paths, and the spec's attribute leads there.
"""

from collections.abc import Iterator
from typing import Any

import torch

from isolayer.backends.runtime.models import walk
from isolayer.backends.runtime.setup import Model
from isolayer.backends.torch import private


class Renamed:
    """The class attribute through which code reaches an array or a child of another name."""

    def __init__(self, attribute: str, name: str) -> None:
        self._attribute, self._name = attribute, name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if self._name:
            return private.registered(module, self._name)
        keys = module._entry_keys[self._attribute]
        return _ListEntries(module, keys) if isinstance(keys, int) else _DictEntries(module, keys)


class _Entries:
    """A view of a list or dict whose children stand directly under a module."""

    _module: torch.nn.Module

    def __getattr__(self, key: str) -> Any:
        """As in PyTorch's own containers."""
        if key == "_module" or key not in private.children(self._module):
            raise AttributeError(f"these entries are fixed by the code, and have no {key!r}")
        return private.children(self._module)[key]


class _ListEntries(_Entries):
    def __init__(self, module: torch.nn.Module, size: int) -> None:
        self._module, self._size = module, size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return iter([self[at] for at in range(self._size)])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [*self][index]
        return private.children(self._module)[str(range(self._size)[index])]

    def __setitem__(self, index: int, child: torch.nn.Module) -> None:
        _put_child(self._module, str(range(self._size)[index]), child)


class _DictEntries(_Entries):
    def __init__(self, module: torch.nn.Module, keys: tuple[str, ...]) -> None:
        self._module, self._keys = module, keys

    def keys(self) -> tuple[str, ...]:
        return self._keys

    def values(self) -> list[Any]:
        return [self[key] for key in self._keys]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return private.children(self._module)[key]

    def __setitem__(self, key: str, child: torch.nn.Module) -> None:
        if key not in self._keys:
            raise KeyError(f"the code calls no {key!r}, so only existing entries can be replaced")
        _put_child(self._module, key, child)


def _put_child(module: torch.nn.Module, name: str, child: object) -> None:
    if not isinstance(child, torch.nn.Module | None):
        raise TypeError(f"{type(child).__name__} is not a Module subclass")
    private.register(module, name, child)


def assign_member(module: Any, attribute: str, value: Any) -> None:
    """`setattr` for a module with path names. It takes a member's attribute, or its name."""
    names = dict(module._manifest.path_names)
    name = names.get(attribute, attribute)
    if not name:
        _assign_entries(module, attribute, value)
    elif isinstance(getattr(module, name, value), torch.Tensor | torch.nn.Module) or not (
        attribute in names or private.is_registered(module, name)
    ):
        torch.nn.Module.__setattr__(module, name, value)
    # The module has its own use for the name, as for `training`, and keeps that.
    elif attribute in names or isinstance(value, torch.Tensor | torch.nn.Module):
        private.register(module, name, value)
    else:
        object.__setattr__(module, name, value)


def _assign_entries(module: Any, attribute: str, holder: Any) -> None:
    is_dict = hasattr(holder, "keys")
    entries = {key: holder[key] for key in holder} if is_dict else dict(enumerate(holder))
    for key, child in entries.items():
        _put_child(module, str(key), child)
    known = getattr(module, "_entry_keys", {})
    before = known.get(attribute, ())
    for key in {*(range(before) if isinstance(before, int) else before)} - {*entries}:
        private.remove_child(module, str(key))
    keys = tuple(entries) if is_dict else len(entries)
    vars(module)["_entry_keys"] = {**known, attribute: keys}


def add_aliases(module: Model, state_dict: dict[str, Any], prefix: str, metadata: object) -> None:
    """A hook that runs after `state_dict`."""
    for alias, path in module._manifest.path_aliases:
        if prefix + path in state_dict:
            state_dict.setdefault(prefix + alias, state_dict[prefix + path])


def resolve_aliases(root: Model, state_dict: dict[str, Any], prefix: str) -> None:
    """Given both, the alias wins, as the later path of a tied parameter does in PyTorch."""
    for place, module, _ in walk(root):
        start = f"{prefix}{place}." if place else prefix
        for alias, path in getattr(module._manifest, "path_aliases", ()):
            if start + alias in state_dict and not _is_in_use(module, alias):
                state_dict[start + path] = state_dict.pop(start + alias)


def _is_in_use(module: Any, path: str) -> bool:
    """A user may have put a child there that has such an array of its own."""
    parent, _, name = path.rpartition(".")
    owner = private.submodule(module, parent) if parent else module
    return owner is not None and private.is_registered(owner, name)
