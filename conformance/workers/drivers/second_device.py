"""A second device for machines with no GPU. It holds real values, and refuses to mix with the CPU.

The `meta` device would not do: it lets a matmul mix devices.
"""

import functools
from typing import Any, Self

import torch

from isolayer.backends.torch import private

NAME = "second"


@functools.cache
def register() -> torch.device:
    private.add_python_device(NAME)
    # A checkpoint's second pass restores autocast, which asks for this.
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    return torch.device(NAME, 0)


class _Remote(torch.Tensor):
    held: torch.Tensor

    def __new__(cls, held: torch.Tensor) -> Self:
        tensor: Any = private.wrapper_like(cls, held, register())
        tensor.held = held
        return tensor

    # With these two, `Module.to` swaps a parameter whole instead of replacing its storage.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], *details: object) -> torch.Tensor:
        return _Remote(parts["held"])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return _run(op, args, kwargs or {})


class Active(private.DispatchMode):
    """While this is entered, tensors can be made on the device."""

    def __torch_dispatch__(
        self, op: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return _run(op, args, kwargs or {})


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> object:
    tensors = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote = {id(x.held): x for x in tensors if isinstance(x, _Remote)}
    # As on a GPU, only scalars and explicit copies cross over.
    has_local = any(x.ndim and not isinstance(x, _Remote) for x in tensors)
    if remote and has_local and op is not torch.ops.aten.copy_.default:
        raise RuntimeError(f"{op} got tensors on two devices, {register()} and cpu")
    target = kwargs.get("device")
    stays = bool(remote) if target is None else torch.device(target).type == NAME
    if target is not None and stays:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    inner = private.tree_map(lambda x: x.held if isinstance(x, _Remote) else x, (args, kwargs))
    result = op(*inner[0], **inner[1])

    def placed(x: object) -> object:
        if not stays or not isinstance(x, torch.Tensor) or any(x is given for given in tensors):
            return x
        return remote[id(x)] if id(x) in remote else _Remote(x)

    result = private.tree_map(placed, result)
    changes_shape = remote and torch.Tag.inplace_view in op.tags
    return private.correct_aliasing(op, args, kwargs, result) if changes_shape else result
