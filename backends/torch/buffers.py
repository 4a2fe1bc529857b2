"""Assignments. Activation checkpointing repeats a forward pass, which must not assign again."""

from typing import Any

import torch

from isolayer.backends.arguments import refuse, subject
from isolayer.backends.torch.arrays import mapped_first
from isolayer.backends.torch.fences import OP_LIBRARY, is_compiling_to_run
from isolayer.backends.torch.private import is_in_backward
from isolayer.spec.errors import SpecError

_WOULD_DIFFER = (
    "it assigns a buffer that a result depends on, so activation checkpointing would repeat the "
    "call with other numbers. Keep this layer outside the checkpoint."
)


@torch.library.custom_op(f"{OP_LIBRARY}::assigned", mutates_args=())
def _assigned(old: torch.Tensor, new: torch.Tensor, refusal: str) -> torch.Tensor:
    """One compiled graph serves both passes, so only an op can tell them apart."""
    is_repeated = is_in_backward()
    if is_repeated and refusal:
        raise SpecError(refusal)
    return torch.empty_like(old).copy_(old if is_repeated else new)


@_assigned.register_fake
def _buffer_like(old: torch.Tensor, new: torch.Tensor, refusal: str) -> torch.Tensor:
    return torch.empty_like(old)


@_assigned.register_vmap
def _assign_all(info: Any, axes: Any, old: torch.Tensor, new: torch.Tensor, refusal: str) -> Any:
    return _assigned(*mapped_first((old, new), axes, info.batch_size), refusal), 0


def assign(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if torch.compiler.is_compiling():
        _assign_in_graph(buffer, value, "")
    elif not is_in_backward():
        buffer.copy_(value.detach())


def assign_once(
    layer: Any, buffer: torch.Tensor, value: torch.Tensor, problem: str = _WOULD_DIFFER
) -> None:
    """For a buffer whose old value a second pass would need."""
    if torch.compiler.is_compiling():
        _assign_in_graph(buffer, value, f"{subject(layer)}: {problem}")
    elif is_in_backward():
        refuse(layer, problem)
    else:
        buffer.copy_(value.detach())


def _assign_in_graph(buffer: torch.Tensor, value: torch.Tensor, refusal: str) -> None:
    value = value.detach()
    buffer.copy_(_assigned(buffer.detach(), value, refusal) if is_compiling_to_run() else value)
