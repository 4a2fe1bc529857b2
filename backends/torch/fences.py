"""Copies that `torch.compile` cannot see through, where it would otherwise give wrong numbers."""

from typing import Any

import torch

OP_LIBRARY = "isolayer"


@torch.library.custom_op(f"{OP_LIBRARY}::opaque_copy", mutates_args=())
def _opaque_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_opaque_copy.register_fake(torch.empty_like)


@_opaque_copy.register_vmap
def _copy_all(info: Any, axes: Any, x: torch.Tensor) -> Any:
    return _opaque_copy(x), axes[0]


def is_exporting() -> bool:
    return torch.compiler.is_compiling() and _is_tracing_for_export()


# Run, not traced: PyTorch 2.11 traces `is_exporting()` as true under `torch.compile` too.
@torch.compiler.assume_constant_result
def _is_tracing_for_export() -> bool:
    return torch.compiler.is_exporting()


def unless_exporting(named: tuple[Any, ...]) -> Any:
    """A saved program could hold a named tuple only if whoever loads it had registered that."""
    return tuple(named) if is_exporting() else named


def _is_compiling() -> bool:
    return torch.compiler.is_compiling() and not _is_tracing_for_export()


def snapshot(buffer: torch.Tensor) -> torch.Tensor:
    """A compiled backward pass may repeat a plain clone, from the buffer's new value."""
    return _opaque_copy(buffer.detach()) if _is_compiling() else buffer.clone()


class _FencedGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        return _opaque_copy(upstream)


def gathered_from(x: torch.Tensor) -> torch.Tensor:
    """Its gradient is a scatter, and Inductor may schedule what reads that before it."""
    return _FencedGradient.apply(x) if _is_compiling() and x.requires_grad else x
