"""What keeps generated code right under `torch.compile`, autocast, autograd and checkpointing.

A fence is an op that `torch.compile` cannot see through. Inductor scatters in place, and as it
fuses what reads the result with a loop of another rank, it forgets that order and may run the read
first (pytorch/pytorch#185509).

Activation checkpointing repeats a call, which must not assign a buffer again. Where a result
depends on the buffer, the second pass would need its old value, and is refused. Only
`ops.checkpoint` keeps that value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from isolayer.backends.runtime.arguments import refuse, subject
from isolayer.backends.runtime.replays import current_replay, skips_write
from isolayer.backends.runtime.setup import Model
from isolayer.backends.torch.arrays import is_autocast, mapped_first
from isolayer.backends.torch.private import is_in_backward, is_transforming
from isolayer.spec.errors import SpecError, warn_of_model

OP_LIBRARY = "isolayer"


def opaque_op(
    name: str, schema: str, run: Callable[..., torch.Tensor], mapped: Callable[..., object]
) -> Any:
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


def _copy_all(info: Any, axes: Sequence[int | None], x: torch.Tensor) -> Any:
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


def _copy_unless_repeated(buffer: torch.Tensor, refusal: str) -> torch.Tensor:
    if refusal and is_in_backward():
        raise SpecError(refusal)
    return buffer.clone()


def _copy_each(info: Any, axes: Sequence[int | None], buffer: torch.Tensor, refusal: str) -> Any:
    return BUFFER_COPY(buffer, refusal), axes[0]


BUFFER_COPY = opaque_op(
    "buffer_copy", "(Tensor buffer, str refusal) -> Tensor", _copy_unless_repeated, _copy_each
)


def snapshot(buffer: torch.Tensor) -> torch.Tensor:
    """A compiled backward pass may repeat a plain clone, from the buffer's new value."""
    if torch.compiler.is_compiling():
        return BUFFER_COPY(buffer.detach(), "") if is_compiling_to_run() else buffer.clone()
    replay = current_replay()
    return (replay.read(id(buffer), buffer.clone) if replay else buffer).clone()


class _FencedGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[torch.Tensor], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return _opaque_copy(cotangent)


def gathered_from(x: torch.Tensor) -> torch.Tensor:
    """For an operand whose gradient is a scatter."""
    return _FencedGradient.apply(x) if is_compiling_to_run() and x.requires_grad else x


class _FencedValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return _opaque_copy(x)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
        return cotangent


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
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None]:
        [indices] = ctx.saved_tensors
        rows = cotangent.reshape(indices.numel(), cotangent.shape[-1])
        return _summed_rows(rows, indices.flatten(), ctx.count), None


def embedding(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if is_compiling_to_run() and table.requires_grad and not is_transforming():
        return _Embedding.apply(table, indices)
    return functional.embedding(indices, table)


WOULD_DIFFER = (
    "it assigns a buffer that a result depends on, so activation checkpointing would repeat the "
    "call with other numbers. Keep this layer outside the checkpoint."
)


def _new_unless_repeated(old: torch.Tensor, new: torch.Tensor, refusal: str) -> torch.Tensor:
    is_repeated = is_in_backward()
    if is_repeated and refusal:
        raise SpecError(refusal)
    return torch.empty_like(old).copy_(old if is_repeated else new)


def _for_all(
    info: Any, axes: Sequence[int | None], old: torch.Tensor, new: torch.Tensor, refusal: str
) -> Any:
    return _first_pass_only(*mapped_first((old, new), axes, info.batch_size), refusal), 0


# One compiled graph serves both passes, so only an op can tell them apart.
_first_pass_only = opaque_op(
    "first_pass_only",
    "(Tensor old, Tensor new, str refusal) -> Tensor",
    _new_unless_repeated,
    _for_all,
)


def assign(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if torch.compiler.is_compiling():
        _assign_in_graph(buffer, value, "")
    elif not (skips_write(current_replay(), id(buffer)) or is_in_backward()):
        buffer.copy_(value.detach())


def warn_if_onnx(layer: Model) -> None:
    """For an assignment that a result depends on, which the exporter drops without a word."""
    if is_exporting() and torch.onnx.is_in_onnx_export():
        warn_of_model(
            f"{subject(layer)} assigns a buffer that a result depends on, but an ONNX model keeps "
            "no state: each run starts from the values at export. To keep the state, export a "
            "method that takes it as an argument and returns it."
        )


def assign_once(
    layer: Model, buffer: torch.Tensor, value: torch.Tensor, problem: str = WOULD_DIFFER
) -> None:
    if torch.compiler.is_compiling():
        warn_if_onnx(layer)
        _assign_in_graph(buffer, value, f"{subject(layer)}: {problem}")
    elif skips_write(current_replay(), id(buffer)):
        return
    elif is_in_backward():
        refuse(layer, problem)
    else:
        buffer.copy_(value.detach())


def _assign_in_graph(buffer: torch.Tensor, value: torch.Tensor, refusal: str) -> None:
    new = value.detach()
    buffer.copy_(_first_pass_only(buffer.detach(), new, refusal) if is_compiling_to_run() else new)


def snapshot_once(layer: Model, buffer: torch.Tensor, problem: str = WOULD_DIFFER) -> torch.Tensor:
    """A checkpoint inside a compiled function repeats the read, but not the assignment."""
    if not is_compiling_to_run():
        return snapshot(buffer)
    return BUFFER_COPY(buffer.detach(), f"{subject(layer)}: {problem}")


def without_autocast(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    device = tensors[0].device.type
    if not is_autocast(device):
        return function(*args, **kwargs)
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    floats = {k: x for k, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    # They have one dtype, unless autocast has widened the result of an op such as `exp`.
    dtype = functools.reduce(_narrower, [x.dtype for x in floats.values()], torch.float64)

    def run(*operands: torch.Tensor) -> torch.Tensor:
        filled = {**given, **{k: x.to(dtype) for k, x in zip(floats, operands, strict=True)}}
        keywords = {name: filled[name] for name in kwargs}
        with torch.autocast(device, enabled=False):
            return function(*[filled[at] for at in range(len(args))], **keywords)

    if is_compiling_to_run() and not is_transforming():
        # torch.compile refuses one tensor as two inputs.
        return _BothPasses.apply(run, *(x.view_as(x) for x in floats.values()))
    return run(*floats.values())


def _narrower(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a.itemsize <= b.itemsize else b


class _BothPasses(torch.autograd.Function):
    """`torch.compile` traces the whole backward pass under the caller's autocast."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[..., torch.Tensor], *operands: torch.Tensor
    ) -> torch.Tensor:
        ctx.run = run
        ctx.save_for_backward(*operands)
        return run(*operands)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
        with torch.autocast(cotangent.device.type, enabled=False):
            return None, *torch.func.vjp(ctx.run, *ctx.saved_tensors)[1](cotangent)


_Tensors = Sequence[torch.Tensor]


class _WithGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        function: Callable[..., torch.Tensor],
        gradient: Callable[..., _Tensors],
        *operands: torch.Tensor,
    ) -> torch.Tensor:
        result = function(*operands)
        return result.clone() if any(result is x for x in operands) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.gradient = inputs[1]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
        result, *operands = ctx.saved_tensors
        gradients = ctx.gradient(cotangent, result, *operands)
        return None, None, *gradients, *[None] * (len(operands) - len(gradients))


def with_gradient(
    function: Callable[..., torch.Tensor],
    gradient: Callable[..., _Tensors],
    *operands: torch.Tensor,
) -> torch.Tensor:
    """`gradient(cotangent, result, *operands)` gives those of the first operands."""
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    if not (is_recorded or is_transforming()):  # Dynamo would then hand `forward` a context
        return function(*operands).clone()
    # torch.compile refuses one tensor as two inputs.
    return _WithGradient.apply(function, gradient, *(x.view_as(x) for x in operands))
