"""Every call of PyTorch's private functions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree, backend_registration

DispatchMode = _python_dispatch.TorchDispatchMode
correct_aliasing = _python_dispatch.return_and_correct_aliasing
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_batched_gradient(tensor: torch.Tensor) -> bool:
    """`is_grads_batched=True` has a vmap of its own, which only its tensors betray."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def has_own_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of every module."""
    every = torch.nn.modules.module
    return has_own_hooks(module) or bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def own_state(module: torch.nn.Module) -> dict[str, Any]:
    """The entries of its `state_dict` that are not its children's."""
    entries: dict[str, Any] = {}
    module._save_to_state_dict(entries, "", keep_vars=True)
    return entries


def children(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    """Under every name: `named_children` gives a shared one once."""
    return module._modules


def submodule(module: Any, path: str) -> Any:
    """As `get_submodule`, but fast enough for every call. None if there is none."""
    for key in path.split("."):
        module = module._modules.get(key)
        if module is None:
            break
    return module


def is_in_backward() -> bool:
    """Whether autograd is running, as it is when a checkpoint repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def has_been_written(tensor: torch.Tensor) -> bool:
    """In place, since it was made. A tensor of inference mode keeps no count."""
    return tensor.is_inference() or tensor._version > 0


def is_assigning(local_metadata: Mapping[str, Any]) -> bool:
    """Whether `load_state_dict` was given `assign=True`."""
    return bool(local_metadata.get("assign_to_params_buffers"))


def add_python_device(name: str) -> None:
    """Adds a kind of device whose ops Python implements. It must precede any backward pass."""
    backend_registration._setup_privateuseone_for_python_backend(rename=name)


def wrapper_like(
    cls: type[torch.Tensor], inner: torch.Tensor, device: torch.device
) -> torch.Tensor:
    """A tensor with no storage that claims to be on `device`."""
    return torch.Tensor._make_wrapper_subclass(
        cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=device
    )


def assert_later(flag: torch.Tensor, message: str) -> None:
    """A check that a compiled or exported program makes as it runs."""
    torch._assert_async(flag, message)


def holds_in_every_batch(flag: torch.Tensor) -> bool:
    """Reads a flag, under `vmap` too."""
    while torch._C._functorch.is_functorch_wrapped_tensor(flag):
        flag = torch._C._functorch.get_unwrapped(flag)
    with torch._C._DisableFuncTorch():
        return bool(flag.all())
