"""The base class of generated PyTorch modules."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from isolayer.backends.runtime import edits, reprs
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.edits import warn_of_codes, warn_of_missing_mask
from isolayer.backends.runtime.models import (
    Added,
    Additions,
    find_additions,
    is_saved,
    member_for,
    modules,
    places,
    walk,
)
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.runtime.setup import BaseSetup, Model, dtype_name, path_in, untouched_zeros
from isolayer.backends.torch import private
from isolayer.backends.torch.arrays import at_least_float32, converted, sharded_like, to_numpy
from isolayer.backends.torch.path_names import Renamed, add_aliases, assign_member, resolve_aliases
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array


class Setup(BaseSetup):
    backend = "torch"
    has_generator = True

    def convert(self, array: Array, dtype: str) -> torch.Tensor:
        return converted(array, dtype).to(torch.get_default_device())

    def blank(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        held = self.convert(np.zeros(0, bool), dtype)
        zeros = untouched_zeros(shape, np.dtype(f"i{held.element_size()}"))
        return torch.from_numpy(zeros).view(held.dtype).to(held.device)

    def convert_position(self, position: Array) -> torch.Tensor:
        return torch.nn.Buffer(super().convert_position(position), persistent=False)


class Module(PicklesByRecipe, torch.nn.Module):
    def __init__(self, setup: Setup, **statics: object) -> None:
        super().__init__()
        self._manifest = setup.adopt(self, statics.items())
        self.__dict__.update(statics)  # which is quicker to read
        # Follows `.to()`, so that even a layer with no arrays knows its device and dtype.
        self._placement = torch.empty(0, dtype=getattr(torch, self._manifest.dtype))
        if self._manifest.path_aliases:
            self.register_state_dict_post_hook(add_aliases)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for attribute, name in vars(cls).get("__path_names__", {}).items():
            setattr(cls, attribute, Renamed(attribute, name))

    def __setattr__(self, name: str, value: Any) -> None:
        is_flag = name == "trainable" and value is False and not hasattr(type(self), name)
        if not (is_flag and {x.requires_grad for x in self.parameters()} == {False}):
            member = member_for(self, name) if value is None else name
            edits.check_assignment(self, member, value, own=("training",))
        if hasattr(type(self), "__path_names__") and "_manifest" in vars(self):
            assign_member(self, name, value)
        else:
            super().__setattr__(name, value)

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        if not hasattr(self, name):
            edits.check_added_child(self, name)
        super().add_module(name, module)

    def extra_repr(self) -> str:
        return "\n".join([*reprs.own_lines(self), *reprs.sharing_lines(self)])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes through here. A field that names its dtype keeps it."""
        slots = self._manifest.slots
        fixed = [getattr(self, name) for name in slots if slots[name].dtype != dtypes.FLOAT]
        fixed += [field.grad for field in fixed if field.is_leaf]
        wide = [getattr(self, name) for name in slots if slots[name].dtype == dtypes.WIDE]

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            new = fn(tensor)
            if new.dtype != tensor.dtype and any(tensor is field for field in fixed):
                is_wide = any(tensor is field for field in wide) and new.is_floating_point()
                return tensor.to(new.device, at_least_float32(new.dtype) if is_wide else None)
            return new

        unsaved = {name: getattr(self, name) for name in _unsaved(self)}
        _place(self, fn(self._placement))
        super()._apply(convert if fixed else fn, recurse)
        for name, before in unsaved.items():
            _refill(self, name, before)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            hide_masked(self, destination, prefix)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`load_state_dict` calls this on each module, parents first, whatever the root is."""
        if self._manifest.shares_layers or self._manifest.path_aliases:
            resolve_aliases(self, state_dict, prefix)
            name_shared_twice(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
        is_assigning = private.is_assigning(local_metadata)
        settle(self, state_dict, prefix, is_assigning)
        if is_assigning:
            _follow_assigned(self, state_dict, prefix)


def _place(module: Module, placement: torch.Tensor) -> None:
    module._placement = placement
    if (dtype := dtype_name(placement.dtype)) != module._manifest.dtype:
        module._manifest = dataclasses.replace(module._manifest, dtype=dtype)


def _unsaved(module: Module) -> list[str]:
    manifest = module._manifest
    return [*manifest.originals, *(name for name, x in manifest.slots.items() if not x.saved)]


def _refill(module: Module, name: str, before: torch.Tensor) -> None:
    """Gives what is not saved its values back: no `state_dict` will, after `to_empty`."""
    manifest, after = module._manifest, getattr(module, name)
    slot = manifest.slots[name]
    if after is before:
        return
    if slot.role == "stream" and not before.is_meta:
        if after.is_meta:
            originals = {**manifest.originals, name: to_numpy(before).copy()}
            module._manifest = dataclasses.replace(manifest, originals=originals)
        else:
            after.copy_(before)
    elif slot.role == "buffer" and not before.is_meta:
        after.copy_(before)
    elif not after.is_meta:
        dtype = dtype_name(after.dtype)
        dtype = dtype if dtype in dtypes.NAMED_FLOATS else slot.dtype
        drawn = (start.values() for start in manifest.starts if start.name == name)
        after.copy_(converted(next(drawn) if slot.is_field else manifest.originals[name], dtype))


def _follow_assigned(root: Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Takes what no `state_dict` holds to the device and dtype of the tensors being assigned.

    A layer with no fields follows its nearest parent that has some.
    """
    given = [
        (tensor, place.slot)
        for path, place in places(root).items()
        if isinstance(tensor := state_dict.get(prefix + path), torch.Tensor)
    ]
    floats = [t.dtype for t, slot in given if slot.dtype == dtypes.FLOAT and t.is_floating_point()]
    if given:
        device = given[0][0].device
    elif root._placement.is_meta and not list(root.state_dict()):
        device = torch.get_default_device()
    else:
        return
    for module in modules(root).values():
        # A descendant with fields follows those, when its own turn comes.
        slots = module._manifest.slots
        if module is not root and any(map(is_saved, slots.values())):
            continue
        dtype = floats[0] if floats else module._placement.dtype
        _place(module, torch.empty(0, dtype=dtype, device=device))
        following = {dtypes.FLOAT: dtype, dtypes.WIDE: at_least_float32(dtype)}
        for name in _unsaved(module):
            before = getattr(module, name)
            after = torch.empty_like(before, dtype=following.get(slots[name].dtype), device=device)
            setattr(module, name, after)
            _refill(module, name, before)


def check_inlined(layer: Module, child: Any, made_as: type) -> None:
    edits.check_inlined(layer, child, made_as)
    if private.has_own_hooks(child):
        warn_of_model(
            f"{subject(layer)}: the code of its {made_as.__name__} is written out in its own, so "
            "that child's hooks do not run. Give its method @shaped, or pass it only tensors."
        )


def move(model: Module, device: Any) -> Module:
    return model.to(device=device)


def hide_masked(module: Model, state_dict: dict[str, Any], prefix: str) -> None:
    """An optimiser's momentum goes on moving a weight that has been pruned.

    Only such an entry is a copy: the others stay the model's own memory, as PyTorch's are.
    """
    for name, slot in module._manifest.slots.items():
        key = prefix + path_in(module._manifest, name)
        if not slot.mask or (weight := state_dict.get(key)) is None:
            continue
        mask = getattr(module, slot.mask)
        if weight.is_meta or mask.is_meta or weight.shape != mask.shape:
            continue
        absent = _absent(weight, mask)
        # Looking into a sharded or traced tensor would wait for other processes, or fail.
        if type(weight) is not torch.Tensor or weight.ne(0).logical_and(absent).any():
            state_dict[key] = weight.masked_fill(absent, 0)


def settle(module: Model, state_dict: Mapping[str, Any], prefix: str, is_assigning: bool) -> None:
    """Brings what has just been loaded in line with the fields' masks and dtypes."""
    for name, slot in module._manifest.slots.items():
        key = prefix + path_in(module._manifest, name)
        given = state_dict.get(key)
        if slot.is_weight and isinstance(given, torch.Tensor):
            warn_of_codes(key, dtype_name(given.dtype))
        if slot.mask:
            mask_key = prefix + path_in(module._manifest, slot.mask)
            lacks_mask = given is not None and mask_key not in state_dict
            if _zero_masked(module, name, getattr(module, slot.mask), is_assigning) and lacks_mask:
                warn_of_missing_mask(key)
        if is_assigning and slot.dtype == dtypes.WIDE and slot.role == "buffer":
            assigned = getattr(module, name)
            setattr(module, name, assigned.to(at_least_float32(assigned.dtype)))


def _absent(weight: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return sharded_like(mask.to(weight.device).logical_not(), weight)


def _zero_masked(module: Model, name: str, mask: torch.Tensor, is_assigning: bool) -> bool:
    """Whether that changed anything."""
    weight = getattr(module, name)
    if weight.is_meta or mask.is_meta:
        return False
    values, absent = weight.detach(), _absent(weight, mask)
    has_others = values.ne(0).logical_and(absent).any()
    if not bool(to_numpy(has_others)):
        return False
    if is_assigning:  # its memory is the caller's, so leave that alone
        zeroed = values.masked_fill(absent, 0)
        if isinstance(weight, torch.nn.Parameter):
            zeroed = torch.nn.Parameter(zeroed, weight.requires_grad)
        setattr(module, name, zeroed)
    else:
        values.masked_fill_(absent, 0)
    return True


def name_shared_twice(root: Model, state_dict: dict[str, Any], prefix: str) -> None:
    """PyTorch wants a shared layer under each of its paths, and a checkpoint has it under one."""
    pairs = [
        (f"{prefix}{path}.", f"{prefix}{first}.") for path, _, first in walk(root) if path != first
    ]
    for source, target in [*pairs[::-1], *(pair[::-1] for pair in pairs)]:
        for key in [key for key in state_dict if key.startswith(source)]:
            state_dict.setdefault(target + key.removeprefix(source), state_dict[key])


def additions(module: Any) -> Additions:
    if "_manifest" not in vars(module):  # a wrapper that passes for it, as `torch.compile` makes
        inner = (x for x in module.children() if getattr(x, "_manifest", None) is module._manifest)
        return additions(next(inner))
    # PyTorch's pruning and weight norms compute a field from others, and that field is what counts.
    stored = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    slots = [(path_in(module._manifest, name), x) for name, x in module._manifest.slots.items()]
    computed = [name for name, slot in slots if slot.role == "trainable" and name not in stored]
    sources = (*(f"{name}_" for name in computed), "parametrizations")

    def members(node: Any) -> Iterator[tuple[str, Any]]:
        for name, entry in private.own_state(node).items():
            if not (node is module and name.startswith(sources)):
                is_trainable = isinstance(entry, torch.nn.Parameter)
                yield member_for(node, name), Added(module._manifest, entry, is_trainable)
        for name, child in private.children(node).items():
            if child is not None and not (node is module and name in sources):
                yield member_for(node, name), child

    return find_additions(module, members)
