"""Ops that `torch.compile` cannot see through, where it would otherwise give wrong numbers.

Inductor scatters in place. As it fuses what reads the result with a loop of another rank, it
forgets that order, and may then run the read first (pytorch/pytorch#185509).
"""

from typing import Any

import torch
from torch.nn import functional

from isolayer.backends.torch.private import is_transforming

OP_LIBRARY = "isolayer"


def opaque_op(name: str, schema: str, run: Any, mapped: Any) -> Any:
    """An op with no gradient, whose result is like its first operand.

    Each buffer takes two a step, and a call of a `custom_op` costs several times as much.
    """
    library, path = getattr(torch.ops, OP_LIBRARY), f"{OP_LIBRARY}::{name}"
    if not hasattr(library, name):  # a standalone file may be loaded twice
        torch.library.define(path, schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(path, "default", run)
        torch.library.register_fake(path, lambda x, *others: torch.empty_like(x))
        torch.library.register_vmap(path, mapped)
    return getattr(library, name).default


def _copy_all(info: Any, axes: Any, x: torch.Tensor) -> Any:
    return _opaque_copy(x), axes[0]


_opaque_copy = opaque_op("opaque_copy", "(Tensor x) -> Tensor", torch.clone, _copy_all)


def is_exporting() -> bool:
    return torch.compiler.is_compiling() and _is_tracing_for_export()


# Run, not traced: PyTorch 2.11 traces `is_exporting()` as true under `torch.compile` too.
@torch.compiler.assume_constant_result
def _is_tracing_for_export() -> bool:
    return torch.compiler.is_exporting()


def unless_exporting(named: tuple[Any, ...]) -> Any:
    """A saved program could hold a named tuple only if whoever loads it had registered that."""
    return tuple(named) if is_exporting() else named


def is_compiling_to_run() -> bool:
    return torch.compiler.is_compiling() and not _is_tracing_for_export()


def snapshot(buffer: torch.Tensor) -> torch.Tensor:
    """A compiled backward pass may repeat a plain clone, from the buffer's new value."""
    return _opaque_copy(buffer.detach()) if is_compiling_to_run() else buffer.clone()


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
    """For an operand whose gradient is a scatter."""
    return _FencedGradient.apply(x) if is_compiling_to_run() and x.requires_grad else x


class _FencedValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return _opaque_copy(x)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        return upstream


def fenced(y: torch.Tensor) -> torch.Tensor:
    """A copy, as of a scatter's result. Dynamo takes no rule for forward mode."""
    return _FencedValue.apply(y) if is_compiling_to_run() and not is_transforming() else y


def rounded_once(x: torch.Tensor) -> torch.Tensor:
    """For an operand whose entries are compared with a result.

    Inductor skips the rounding to 16 bits inside a fused loop, and on a GPU it fuses products with
    sums. Where it computes `x` twice, no entry may then equal the maximum.
    """
    may_differ = is_compiling_to_run() and x.is_floating_point() and (x.itemsize == 2 or x.is_cuda)
    return fenced(x) if may_differ else x


@torch.library.custom_op(f"{OP_LIBRARY}::summed_rows", mutates_args=())
def _summed_rows(rows: torch.Tensor, indices: torch.Tensor, count: int) -> torch.Tensor:
    dtype = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros((count, rows.shape[1]), dtype=dtype)
    return total.index_add_(0, indices, rows.to(dtype)).to(rows.dtype)


@_summed_rows.register_fake
def _table_like(rows: torch.Tensor, indices: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_empty((count, rows.shape[1]))


class _Embedding(torch.autograd.Function):
    """Its fence is the scatter itself, since a copy of a large table would slow each step."""

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(indices)
        ctx.count = table.shape[0]
        return functional.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        [indices] = ctx.saved_tensors
        rows = upstream.reshape(indices.numel(), upstream.shape[-1])
        return _summed_rows(rows, indices.flatten(), ctx.count), None


def embedding(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if is_compiling_to_run() and table.requires_grad and not is_transforming():
        return _Embedding.apply(table, indices)
    return functional.embedding(indices, table)
