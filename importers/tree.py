"""The module tree as layers-to-be, with the paths and the ties of its `state_dict`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from isolayer.backends.codegen.classes import OUR_ATTRIBUTES
from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.syntax import is_name, literal
from isolayer.backends.registry import generated_backends
from isolayer.importers import private
from isolayer.importers.capture import masked_weights
from isolayer.spec import Layer
from isolayer.spec.ir.values import join

_TAKEN = {*dir(Layer), "forward", *OUR_ATTRIBUTES}
_TAKEN.update(*(backend.dialect.reserved for backend in generated_backends()))
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class Field(NamedTuple):
    name: str
    tensor: torch.Tensor
    is_trainable: bool = False
    is_saved: bool = True
    mask: str | None = None


@dataclass
class Method:
    parameters: tuple[str, ...]
    bodies: dict[bool, list[str]]  # by whether it is training


@dataclass(eq=False)
class Unit:
    """What becomes one layer: a module, or several whose arrays are all tied."""

    module: nn.Module
    path: str
    fields: dict[str, Field] = field(default_factory=dict)
    members: dict[str, Any] = field(default_factory=dict)  # units, and lists and dicts of members
    methods: dict[str, Method] = field(default_factory=dict)
    numbers: dict[tuple[str, str], Any] = field(default_factory=dict)  # that its methods hold
    path_names: dict[str, str] = field(default_factory=dict)  # of the attributes that differ
    is_shared: bool = False
    spec: Layer | None = None  # the user's, which stands in for it

    def number(self, hint: str, value: Any) -> str:
        """What stands for it in code, until it is known whether equal layers differ in it."""
        self.numbers.setdefault((hint, repr(value)), value)
        return f"_{[*self.numbers].index((hint, repr(value))):014}_"  # about as long as a static

    def attribute(self, name: str) -> str:
        """For a part of a path, which may be no identifier, or one that a framework uses."""
        if is_name(name) and name not in _TAKEN and not name.startswith(("__", "_constant_")):
            return name
        stem = re.sub(r"[^a-zA-Z0-9]+", "_", name).strip("_") or "entry"
        wish = f"_{stem}" if stem[0].isdigit() else f"{stem}_"
        own = free_name(wish, {*_TAKEN, *dir(self.module), *self.path_names})
        self.path_names[own] = name
        return own

    def path_of(self, attribute: str) -> str:
        return join(self.path, self.path_names.get(attribute, attribute))

    def descendants(self, code: str = "self") -> Iterator[tuple[Unit, str]]:
        """Itself too. Each comes with the expression that reaches it."""
        yield self, code
        for name, member in self.members.items():
            for unit, access in units_in(member, f"{code}.{name}"):
                yield from unit.descendants(access)


def lists_in(member: Any, code: str) -> Iterator[tuple[str, int]]:
    """The code and the length of each."""
    if isinstance(member, list):
        yield code, len(member)
    if not isinstance(member, Unit):
        for key, inner in member.items() if isinstance(member, dict) else enumerate(member):
            yield from lists_in(inner, f"{code}[{literal(key)}]")


def units_in(member: Any, code: str = "") -> Iterator[tuple[Unit, str]]:
    if isinstance(member, Unit):
        yield member, code
    else:
        for key, inner in member.items() if isinstance(member, dict) else enumerate(member):
            yield from units_in(inner, f"{code}[{literal(key)}]")


def fingerprint(tensor: torch.Tensor) -> str:
    array = tensor.detach().contiguous().numpy()
    return hashlib.sha256(repr((array.shape, array.dtype)).encode() + array.tobytes()).hexdigest()


def _own_fields(module: nn.Module, pruned: Iterable[str] = ()) -> dict[str, Field]:
    masks = {f"{name}_orig": f"{name}_mask" for name in pruned}
    fields = {}
    for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
        values = tensor != 0 if name in masks.values() else tensor
        fields[name] = Field(name, values, is_saved=private.is_persistent(module, name))
    for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        fields[name] = Field(name, tensor, tensor.requires_grad, mask=masks.get(name))
    return fields


class Tree:
    def __init__(self, module: nn.Module, specs: Mapping[str, Layer]) -> None:
        self.units: dict[nn.Module, Unit] = {}
        self.notes: list[str] = []
        self.aliases: dict[str, str] = {}  # the first path of each array that has a further one
        self.places: dict[int, tuple[Unit, str]] = {}  # by a tensor's id
        self._ties: dict[frozenset[tuple[str, int]], Unit] = {}
        self._specs, self._masked = specs, masked_weights(module)
        self.root = self._unit(module, "")

    def add_buffer(self, unit: Unit, wish: str, tensor: torch.Tensor) -> str:
        """One that is not saved. It gives the attribute."""
        is_free = is_name(wish) and wish not in _TAKEN and not wish.startswith("__")
        name = free_name(wish if is_free else "constant", {*unit.fields, *unit.members})
        unit.fields[name] = Field(name, tensor, is_saved=False)
        self.places[id(tensor)] = unit, name
        return name

    def drop_idle_parts(self, touched: Set[tuple[Unit, str]]) -> None:
        """What is neither saved nor used, such as an `Identity`. `touched` has the used fields."""
        for unit in self.units.values():
            own = unit.fields.items()
            unit.fields = {name: x for name, x in own if x.is_saved or (unit, name) in touched}

        def is_idle(member: Any) -> bool:
            inner = (x for unit, _ in units_in(member) for x, _ in unit.descendants())
            return not any(unit.fields or unit.methods or unit.spec for unit in inner)

        for unit in self.units.values():
            unit.members = {name: x for name, x in unit.members.items() if not is_idle(x)}
            kept = {*unit.members, *unit.fields}
            unit.path_names = {name: x for name, x in unit.path_names.items() if name in kept}

    def _member(self, module: nn.Module, path: str) -> Any:
        children = private.children_of(module)
        has_code = type(module).forward not in [kind.forward for kind in _CONTAINERS]
        is_named = type(module) not in _CONTAINERS and isinstance(module, nn.Sequential)
        is_keyed = isinstance(module, nn.Sequential) and children and all(map(is_name, children))
        is_container = isinstance(module, _CONTAINERS) and not (has_code or is_named or is_keyed)
        if not is_container or path in self._specs or _own_fields(module):
            return self._unit(module, path)
        return self._entries(children, path)

    def _entries(self, children: Mapping[str, nn.Module], path: str) -> Any:
        members = {key: self._member(child, join(path, key)) for key, child in children.items()}
        return [*members.values()] if [*members] == [*map(str, range(len(members)))] else members

    def _unit(self, module: nn.Module, path: str) -> Unit:
        fields = _own_fields(module, self._masked[module].values())
        children = private.children_of(module)
        ties = frozenset((name, id(each.tensor)) for name, each in fields.items() if each.is_saved)
        if known := self.units.get(module) or (not children and self._ties.get(ties)):
            self.units[module], known.is_shared = known, True
            for name, each in fields.items():
                if id(each.tensor) not in self.places and name not in known.fields:
                    self.add_buffer(known, name, each.tensor)
            return known
        unit = self.units[module] = Unit(module, path, spec=self._specs.get(path))
        if unit.spec:
            return unit
        for name, each in fields.items():
            if id(each.tensor) not in self.places:
                own = unit.attribute(name)
                unit.fields[own], self.places[id(each.tensor)] = each, (unit, own)
            elif each.is_saved:
                owner, own = self.places[id(each.tensor)]
                self.aliases[join(path, name)] = owner.path_of(own)
        if ties and not children and len(unit.fields) == len(fields):
            self._ties[ties] = unit
        if children and all(key.isdigit() for key in children):
            unit.members = {free_name("layers", {*fields}): self._entries(children, path)}
            unit.path_names |= dict.fromkeys(unit.members, "")
        else:
            for key, child in children.items():
                unit.members[unit.attribute(key)] = self._member(child, join(path, key))
        return unit
