"""Every use of PyTorch's private functions by the importer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import _decomp
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode
tree_map, tree_leaves = _pytree.tree_map, _pytree.tree_leaves
VALIDATIONS = torch._is_all_true, torch.Tensor._is_all_true  # of `torch.distributions`
_TORCH = Path(torch.__file__).parent


def schema_of(operator: Any) -> Any:
    return operator._schema


def arguments_of(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name, and with the defaults."""
    given = {x.name: x.default_value for x in operator._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | kwargs


def decompositions_of(*operators: Any) -> dict[Any, Callable[..., Any]]:
    return _decomp.get_decompositions(operators)


def expression_of(size: Any) -> Any:
    """A number, or one of SymPy's expressions."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expression = size.node.expr
    if not expression.is_number:
        return expression
    return int(expression) if expression.is_Integer else float(expression)


def example_of(size: Any) -> Any:
    """Its value in the example. To ask with `int` would fix it at that."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def guards_of(size: torch.SymInt) -> Iterator[tuple[Any, bool]]:
    """What the capture assumed of all sizes, each with whether the model's own code asked."""
    sizes = size.node.shape_env
    for guard in sizes.guards:
        file = Path(getattr(guard.sloc.framework_loc, "filename", _TORCH))
        is_layer = file.is_relative_to(_TORCH / "nn") and file.name != "module.py"
        yield sizes.replace(guard.expr), is_layer or not file.is_relative_to(_TORCH)


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def backward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    kinds = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for hooks in kinds for hook in (hooks or {}).values()]


def is_in_autograd_function() -> bool:
    """In the `forward` of a `torch.autograd.Function`, which alone turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Under every name: `named_children` gives a shared one once."""
    return {name: child for name, child in module._modules.items() if child is not None}


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def pruned_name(hook: Any) -> str:
    return hook._tensor_name


@contextmanager
def as_if_exporting() -> Iterator[None]:
    """Libraries leave out their checks on values then."""
    compiler = torch.compiler
    before = compiler._is_compiling_flag, compiler._is_exporting_flag
    compiler._is_compiling_flag = compiler._is_exporting_flag = True
    try:
        yield
    finally:
        compiler._is_compiling_flag, compiler._is_exporting_flag = before
