"""`FusedOp`: a function of other ops, for which some frameworks have one faster call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.entries import Entries
from isolayer.spec.kernel import Kernel
from isolayer.spec.ops.complex_tensor import is_complex, refusal
from isolayer.spec.ops.record import Spelling, Trial, plain_attributes

FUSED_OPS: dict[str, FusedOp] = {}


@dataclass(frozen=True, eq=False)
class FusedOp:
    name: str
    # Its meaning, and what the backends with no spelling run. It takes tensors, which may be
    # None, and then keyword-only attributes.
    composed: Callable[..., Any]
    spellings: Mapping[str, Spelling]
    trials: tuple[Trial, ...]
    is_finite: bool  # in every branch of each `where`, so that none needs a guard
    kernel: Kernel | str | None = None  # or its place, as "module:name"
    # From its arguments' types, the pattern of each of the kernel's operands (None for a size), or
    # else why no kernel takes them. Without this, the patterns follow from each call.
    patterns: Callable[..., Mapping[str, Entries | None] | str] | None = None
    plain: Callable[..., Any] | None = None  # what runs in place of a kernel, if not the op itself
    takes_complex: bool = False  # its function is right for complex values too

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        arguments = (
            inspect.signature(self.composed)
            .bind(*operands, **plain_attributes(attributes))
            .arguments
        )
        for x in filter(is_complex, operands):
            if self.takes_complex:
                return self.composed(**arguments)
            raise SpecError(f"ops.{self.name.removeprefix('kernel ')}: {refusal(x)}")
        return active_run(f"ops.{self.name}").fuse(self, arguments)


def fused(
    *trials: Trial,
    is_finite: bool = False,
    kernel: str | None = None,
    patterns: Callable[..., Any] | None = None,
    takes_complex: bool = False,
    **spellings: Spelling,
) -> Callable[[Callable[..., Any]], FusedOp]:
    def decorate(composed: Callable[..., Any]) -> FusedOp:
        name = composed.__name__.lstrip("_")
        FUSED_OPS[name] = FusedOp(
            name,
            composed,
            spellings,
            trials,
            is_finite,
            kernel,
            patterns,
            takes_complex=takes_complex,
        )
        return FUSED_OPS[name]

    return decorate
