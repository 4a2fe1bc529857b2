"""The base class of generated PyTorch modules."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from numpy.typing import NDArray

from isolayer.backends.runtime import edits, reprs
from isolayer.backends.runtime import setup as building
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.models import modules, places
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.torch import private, state_dicts
from isolayer.backends.torch.arrays import at_least_float32, converted, to_numpy
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir import dtypes


class Setup(building.Setup):
    backend = "torch"
    has_generator = True

    def convert(self, array: NDArray[Any], dtype: str) -> torch.Tensor:
        return converted(array, dtype).to(torch.get_default_device())

    def convert_position(self, position: NDArray[Any]) -> torch.Tensor:
        return torch.nn.Buffer(super().convert_position(position), persistent=False)


class Module(PicklesByRecipe, torch.nn.Module):
    def __init__(self, setup: Setup, /, **statics: object) -> None:
        super().__init__()
        self._manifest = setup.adopt(self, **statics)
        self.__dict__.update(statics)  # which is quicker to read
        # Follows `.to()`, so that even a layer with no arrays knows its device and dtype.
        self._placement = torch.empty(0, dtype=getattr(torch, self._manifest.dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        is_flag = name == "trainable" and value is False and not hasattr(type(self), name)
        if not (is_flag and {x.requires_grad for x in self.parameters()} == {False}):
            edits.check_assignment(self, name, value, own=("training",))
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

        unsaved = {name: getattr(self, name) for name in self._manifest.originals}
        _place(self, fn(self._placement))
        super()._apply(convert if fixed else fn, recurse)
        for name, before in unsaved.items():
            _refill(self, name, before)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            state_dicts.hide_masked(self, destination, prefix)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`load_state_dict` calls this on each module, parents first, whatever the root is."""
        if self._manifest.shares_layers:
            state_dicts.name_shared_twice(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
        is_assigning = private.is_assigning(local_metadata)
        state_dicts.settle(self, state_dict, prefix, is_assigning)
        if is_assigning:
            _follow_assigned(self, state_dict, prefix)


def _place(module: Module, placement: torch.Tensor) -> None:
    module._placement = placement
    if (dtype := building.dtype_name(placement.dtype)) != module._manifest.dtype:
        module._manifest = dataclasses.replace(module._manifest, dtype=dtype)


def _refill(module: Module, name: str, before: torch.Tensor) -> None:
    """Gives a constant or a stream its values back: no `state_dict` will, after `to_empty`."""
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
    elif not after.is_meta:
        dtype = building.dtype_name(after.dtype)
        dtype = dtype if dtype in dtypes.NAMED_FLOATS else slot.dtype
        after.copy_(converted(manifest.originals[name], dtype))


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
        fields = [name for name, slot in module._manifest.slots.items() if slot.is_field]
        if module is not root and fields:
            continue
        dtype = floats[0] if floats else module._placement.dtype
        _place(module, torch.empty(0, dtype=dtype, device=device))
        for name in module._manifest.originals:
            before = getattr(module, name)
            follows = module._manifest.slots[name].dtype == dtypes.FLOAT
            after = torch.empty_like(before, dtype=dtype if follows else None, device=device)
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
