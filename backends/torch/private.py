"""Every call of PyTorch's private functions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import _higher_order_ops
from torch._dynamo import config, decorators
from torch._higher_order_ops import wrap
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch, _pytree, backend_registration

DispatchMode = _python_dispatch.TorchDispatchMode
correct_aliasing = _python_dispatch.return_and_correct_aliasing
is_wrapper = _python_dispatch.is_traceable_wrapper_subclass
# Under `torch.compile`, `traced_once(wrap, function)` gives `wrap(graph)(*captured)`.
traced_once = wrap.dynamo_bypassing_wrapper
while_loop = _higher_order_ops.while_loop
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
_FIXING_FLOATS = decorators.DynamoConfigPatchProxy(config.patch(specialize_float=True))


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_tracing() -> bool:
    """As `is_compiling`, which in PyTorch 2.11 is false once a backend has Dynamo's graph."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return torch.compiler.is_compiling() or fake_mode is not None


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


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which it keeps its parameters and its buffers."""
    return module._parameters, module._buffers


def tensors_apart(nest: Any) -> tuple[list[torch.Tensor], Callable[[Sequence[Any]], Any]]:
    """The tensors of a nest, and a function that puts others in their places and holds none."""
    leaves, structure = _pytree.tree_flatten(nest)
    rest = [... if isinstance(x, torch.Tensor) else x for x in leaves]

    def with_tensors(tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        return _pytree.tree_unflatten([next(given) if x is ... else x for x in rest], structure)

    return [x for x in leaves if isinstance(x, torch.Tensor)], with_tensors


def children(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    """Under every name: `named_children` gives a shared one once."""
    return module._modules


def is_registered(module: torch.nn.Module, name: str) -> bool:
    return name in module._parameters or name in module._buffers or name in module._modules


def registered(module: torch.nn.Module, name: str) -> Any:
    """A parameter, buffer or child, even where the module has an attribute of that name."""
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


def register(module: torch.nn.Module, name: str, value: Any) -> None:
    """Stores what `registered` gives, and leaves such an attribute alone."""
    if isinstance(value, torch.nn.Parameter) or name in module._parameters:
        module._parameters[name] = value
    elif isinstance(value, torch.Tensor):
        module._buffers[name] = value
        if not getattr(value, "persistent", True):
            module._non_persistent_buffers_set.add(name)
    else:
        module._modules[name] = value


def remove_child(module: torch.nn.Module, name: str) -> None:
    module._modules.pop(name, None)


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


def traced_value(node: torch.fx.Node) -> Any:
    """What a node of Dynamo's graph gives, as fake tensors."""
    return node.meta["example_value"]


@torch.compiler.assume_constant_result
def _are_floats_fixed() -> bool:
    return config.specialize_float


def with_fixed_floats(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it, while Dynamo takes Python floats as guarded constants even with `dynamic=True`."""
    if _are_floats_fixed():  # Dynamo cannot enter one context twice
        return function(*arguments)
    with _FIXING_FLOATS:
        return function(*arguments)


class _DrawWatcher(DispatchMode):
    supports_higher_order_operators = True
    has_seen_one = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            names = [argument.name for argument in op._schema.arguments]
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            self.has_seen_one |= "dropout_p" not in names or bool(given.get("dropout_p"))
        return op(*args, **kwargs or {})


def has_effects(function: Callable[..., object], arguments: Sequence[Any]) -> bool:
    """Whether it draws or writes to an argument. The call stays out of the graph being compiled."""
    with proxy_tensor.disable_proxy_modes_tracing(), torch.no_grad():
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
        with _DrawWatcher() as watcher:
            function(*copies)
    tensors = [x for x in copies if isinstance(x, torch.Tensor) and not x.is_inference()]
    return watcher.has_seen_one or any(map(has_been_written, tensors))


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a custom op, which runs below autograd."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, False),
        exclude(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
