"""What `state_dict` and `load_state_dict` do beyond PyTorch's own, for one module."""

from collections.abc import Mapping
from typing import Any

import torch

from isolayer.backends.checkpoints.load_warnings import warn_of_codes, warn_of_missing_mask
from isolayer.backends.runtime.models import walk
from isolayer.backends.runtime.setup import dtype_name
from isolayer.backends.torch.arrays import at_least_float32, sharded_like, to_numpy
from isolayer.spec.ir import dtypes


def hide_masked(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """An optimiser's momentum goes on moving a weight that has been pruned.

    Only such an entry is a copy: the others stay the model's own memory, as PyTorch's are.
    """
    for name, slot in module._manifest.slots.items():
        if not slot.mask or (weight := state_dict.get(prefix + name)) is None:
            continue
        mask = getattr(module, slot.mask)
        if weight.is_meta or mask.is_meta or weight.shape != mask.shape:
            continue
        absent = _absent(weight, mask)
        # Looking into a sharded or traced tensor would wait for other processes, or fail.
        if type(weight) is not torch.Tensor or weight.ne(0).logical_and(absent).any():
            state_dict[prefix + name] = weight.masked_fill(absent, 0)


def settle(module: Any, state_dict: Mapping[str, Any], prefix: str, is_assigning: bool) -> None:
    """Brings what has just been loaded in line with the fields' masks and dtypes."""
    for name, slot in module._manifest.slots.items():
        given = state_dict.get(prefix + name)
        if slot.role == "trainable" and isinstance(given, torch.Tensor):
            warn_of_codes(prefix + name, dtype_name(given.dtype))
        if slot.mask:
            lacks_mask = given is not None and prefix + slot.mask not in state_dict
            if _zero_masked(module, name, getattr(module, slot.mask), is_assigning) and lacks_mask:
                warn_of_missing_mask(prefix + name)
        if is_assigning and slot.dtype == dtypes.WIDE and slot.role == "buffer":
            assigned = getattr(module, name)
            setattr(module, name, assigned.to(at_least_float32(assigned.dtype)))


def _absent(weight: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return sharded_like(mask.to(weight.device).logical_not(), weight)


def _zero_masked(module: Any, name: str, mask: torch.Tensor, is_assigning: bool) -> bool:
    """Whether that changed anything."""
    weight = getattr(module, name)
    if weight.is_meta or mask.is_meta:
        return False
    values, absent = weight.detach(), _absent(weight, mask)
    has_others = values.ne(0).logical_and(absent).any()
    if not bool(to_numpy(has_others)):
        return False
    if is_assigning:  # its memory is the caller's, so leave that alone
        zeroed = torch.nn.Parameter(values.masked_fill(absent, 0), weight.requires_grad)
        setattr(module, name, zeroed)
    else:
        values.masked_fill_(absent, 0)
    return True


def name_shared_twice(root: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """PyTorch wants a shared layer under each of its paths, and a checkpoint has it under one."""
    pairs = [
        (f"{prefix}{path}.", f"{prefix}{first}.") for path, _, first in walk(root) if path != first
    ]
    for source, target in [*pairs[::-1], *(pair[::-1] for pair in pairs)]:
        for key in [key for key in state_dict if key.startswith(source)]:
            state_dict.setdefault(target + key.removeprefix(source), state_dict[key])
