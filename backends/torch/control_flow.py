"""Loops, and functions with their own gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_Tensors = Sequence[torch.Tensor]


def scan(
    step: Callable[..., _Tensors], carries: _Tensors, sequences: _Tensors, reverse: bool = False
) -> _Tensors:
    """A Python loop, which `torch.compile` unrolls."""
    count, order = len(carries), -1 if reverse else 1
    if sequences[0].shape[0] == 0:  # one turn on zeros shows the shapes of the rows
        blanks = [x.sum(0).to(x.dtype) for x in sequences]
        return [*carries, *(y[None][:0] for y in step(*carries, *blanks)[count:])]
    turns = []
    for rows in list(zip(*(x.unbind() for x in sequences), strict=True))[::order]:
        results = step(*carries, *rows)
        carries = results[:count]
        turns.append(results[count:])
    return [*carries, *(torch.stack(rows[::order]) for rows in zip(*turns, strict=True))]


class _WithGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Any, gradient: Any, *operands: torch.Tensor) -> torch.Tensor:
        result = function(*operands)
        return result.clone() if any(result is x for x in operands) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.gradient = inputs[1]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        result, *operands = ctx.saved_tensors
        gradients = ctx.gradient(upstream, result, *operands)
        return None, None, *gradients, *[None] * (len(operands) - len(gradients))


def with_gradient(
    function: Callable[..., torch.Tensor],
    gradient: Callable[..., _Tensors],
    *operands: torch.Tensor,
) -> torch.Tensor:
    """`gradient(upstream, result, *operands)` gives those of the first operands."""
    # torch.compile refuses one tensor as two inputs.
    return _WithGradient.apply(function, gradient, *(x.view_as(x) for x in operands))
