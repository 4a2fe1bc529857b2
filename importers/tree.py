"""The module tree as layers-to-be, with the paths and the ties of its `state_dict`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from isolayer.backends.codegen.syntax import is_name, literal
from isolayer.importers import private
from isolayer.importers.capture import pruned_fields
from isolayer.importers.problems import Problem
from isolayer.spec import Layer
from isolayer.spec.ir.values import join

_TAKEN = {*dir(Layer), "forward", "training"}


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
    is_shared: bool = False
    spec: Layer | None = None  # the user's, which stands in for it

    def number(self, hint: str, value: Any) -> str:
        """What stands for it in code, until it is known whether equal layers differ in it."""
        self.numbers.setdefault((hint, repr(value)), value)
        return f"_{[*self.numbers].index((hint, repr(value))):014}_"  # about as long as a static

    def descendants(self, code: str = "self") -> Iterator[tuple[Unit, str]]:
        """Itself too. Each comes with the expression that reaches it."""
        yield self, code
        for name, member in self.members.items():
            for unit, access in units_in(member, f"{code}.{name}"):
                yield from unit.descendants(access)


def units_in(member: Any, code: str = "") -> Iterator[tuple[Unit, str]]:
    if isinstance(member, Unit):
        yield member, code
    else:
        for key, inner in member.items() if isinstance(member, dict) else enumerate(member):
            yield from units_in(inner, f"{code}[{literal(key)}]")


def fingerprint(tensor: torch.Tensor) -> str:
    array = tensor.detach().contiguous().numpy()
    return hashlib.sha256(repr((array.shape, array.dtype)).encode() + array.tobytes()).hexdigest()


def _own_fields(module: nn.Module) -> dict[str, Field]:
    masks = {f"{name}_orig": f"{name}_mask" for name in pruned_fields(module).values()}
    fields = {}
    for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
        values = tensor != 0 if name in masks.values() else tensor
        fields[name] = Field(name, values, is_saved=private.is_persistent(module, name))
    for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        is_trainable = tensor.requires_grad or name in masks
        fields[name] = Field(name, tensor, is_trainable, mask=masks.get(name))
    return fields


class Tree:
    def __init__(self, module: nn.Module, specs: Mapping[str, Layer]) -> None:
        self.units: dict[nn.Module, Unit] = {}
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self.places: dict[int, tuple[Unit, str]] = {}  # by a tensor's id
        self._ties: dict[frozenset[tuple[str, int]], Unit] = {}
        self._specs = specs
        self.root = self._unit(module, "")

    def add_buffer(self, unit: Unit, name: str, tensor: torch.Tensor) -> None:
        unit.fields[name], self.places[id(tensor)] = (
            Field(name, tensor, is_saved=False),
            (unit, name),
        )

    def drop_idle_layers(self) -> None:
        """Those that have no array and are never called, such as an `Identity`."""

        def is_idle(member: Any) -> bool:
            inner = (x for unit, _ in units_in(member) for x, _ in unit.descendants())
            return not any(unit.fields or unit.methods or unit.spec for unit in inner)

        for unit in self.units.values():
            unit.members = {name: x for name, x in unit.members.items() if not is_idle(x)}

    def _member(self, module: nn.Module, path: str) -> Any:
        children = private.children_of(module)
        for key in children:  # the capture pastes each into Python code, between quotes
            if not key.isprintable() or {*key} & {*"\\'\""}:
                self.problems.append(Problem(path, None, f"{key!r} cannot be a key. Rename it."))
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        is_container = isinstance(module, nn.ModuleDict) or not all(map(is_name, children))
        if (
            (is_container or (is_list and not children))
            and path not in self._specs
            and not _own_fields(module)
        ):
            members = {key: self._member(child, join(path, key)) for key, child in children.items()}
            return (
                [*members.values()] if [*members] == [*map(str, range(len(members)))] else members
            )
        return self._unit(module, path)

    def _unit(self, module: nn.Module, path: str) -> Unit:
        fields, children = _own_fields(module), private.children_of(module)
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
        if ties and not children:
            self._ties[ties] = unit
        for name, each in fields.items():
            if first := self.places.get(id(each.tensor)):
                self.notes.append(
                    f"{join(path, name)} is tied to {join(first[0].path, first[1])}, and only "
                    "whole layers can be shared. The spec has it once, under the latter path."
                )
            else:
                unit.fields[name], self.places[id(each.tensor)] = each, (unit, name)
        if not path and not all(map(is_name, children)) and not fields:
            unit.members = {"layers": self._member(module, "layers")}
            self.notes.append("the top module is a container, so each path starts with `layers.`.")
        else:
            unit.members = {key: self._member(x, join(path, key)) for key, x in children.items()}
        for name in [*fields, *unit.members]:
            if not is_name(name) or name in _TAKEN or name.startswith("__"):
                text = f"{name!r} cannot be the name of a layer's field. Rename it."
                self.problems.append(Problem(path, None, text))
        return unit
