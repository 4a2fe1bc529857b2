"""Buffers that are assigned. Activation checkpointing repeats a call, which must not assign again.

Where a result depends on the buffer, the second pass would need its old value, and is refused.
"""

from typing import Any

import torch

from isolayer.backends.runtime.arguments import refuse, subject
from isolayer.backends.torch.arrays import mapped_first
from isolayer.backends.torch.fences import is_compiling_to_run, opaque_op, snapshot
from isolayer.backends.torch.private import is_in_backward
from isolayer.spec.errors import SpecError

_WOULD_DIFFER = (
    "it assigns a buffer that a result depends on, so activation checkpointing would repeat the "
    "call with other numbers. Keep this layer outside the checkpoint."
)


def _new_unless_repeated(old: torch.Tensor, new: torch.Tensor, refusal: str) -> torch.Tensor:
    is_repeated = is_in_backward()
    if is_repeated and refusal:
        raise SpecError(refusal)
    return torch.empty_like(old).copy_(old if is_repeated else new)


def _for_all(info: Any, axes: Any, old: torch.Tensor, new: torch.Tensor, refusal: str) -> Any:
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
    elif not is_in_backward():
        buffer.copy_(value.detach())


def assign_once(
    layer: Any, buffer: torch.Tensor, value: torch.Tensor, problem: str = _WOULD_DIFFER
) -> None:
    if torch.compiler.is_compiling():
        _assign_in_graph(buffer, value, f"{subject(layer)}: {problem}")
    elif is_in_backward():
        refuse(layer, problem)
    else:
        buffer.copy_(value.detach())


def _assign_in_graph(buffer: torch.Tensor, value: torch.Tensor, refusal: str) -> None:
    new = value.detach()
    buffer.copy_(_first_pass_only(buffer.detach(), new, refusal) if is_compiling_to_run() else new)


def snapshot_once(layer: Any, buffer: torch.Tensor, problem: str = _WOULD_DIFFER) -> torch.Tensor:
    """A checkpoint inside a compiled function repeats the read, but not the assignment."""
    if not is_compiling_to_run():
        return snapshot(buffer)
    return _first_pass_only(buffer.detach(), buffer.detach(), f"{subject(layer)}: {problem}")
