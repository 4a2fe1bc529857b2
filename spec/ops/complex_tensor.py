"""`Complex`: a complex value in a method, which is held as two real tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from isolayer.spec.errors import SpecError, current_line
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.tensor import Tensor
from isolayer.spec.writes import note_read

USE_PARTS = "Use ops.real(z), ops.imag(z) or ops.abs(z), which are real."


class Complex(Tensor):
    """Its parts have one shape and one float. One that is known to be 0 is None, and costs nothing.

    No graph holds one: each op on it becomes ops on its parts (`complex_numbers.py`).
    """

    def __init__(self, real: Tensor | None, imag: Tensor | None) -> None:
        self.parts = real, imag
        self.run, self.line = self.any_part.run, current_line()
        self.type = TensorType(self.any_part.type.shape, dtypes.COMPLEX)
        self.bound = self.literal = self.in_float = self.field = self.history = None
        self.is_part = False

    @property
    def any_part(self) -> Tensor:
        return next(part for part in self.parts if part is not None)

    @property
    def real(self) -> Tensor:
        return self._whole(self.parts[0])

    @property
    def imag(self) -> Tensor:
        return self._whole(self.parts[1])

    def _whole(self, part: Tensor | None) -> Tensor:
        note_read(self)
        return self.run.ops.zeros_like(self.any_part) if part is None else part.handle()

    def conj(self) -> Tensor:
        return self.run.ops.conj(self)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Complex:
        """For a function that keeps 0."""
        return Complex(*(None if part is None else function(part) for part in self.parts))

    def handle(self) -> Complex:
        note_read(self)
        other = Complex(*self.parts)
        other.line = self.line
        return other

    def lend_name(self, name: str) -> None:
        """Names the variables of its parts in generated code."""
        for part, suffix in zip(self.parts, ("real", "imag"), strict=True):
            if part is not None:
                part.value.name = part.value.name or f"{name}_{suffix}"

    @property
    def value(self) -> NoReturn:
        """Whatever would put it into a graph asks for this."""
        where = f", made at {self.line.quoted()}," if self.line else ""
        raise SpecError(
            f"the value {self.type}{where} would leave its function, but results, arguments and "
            "fields are real. Pass ops.real(z) and ops.imag(z), and join them with ops.complex."
        )

    def __repr__(self) -> str:
        return f"Tensor({self.type})"


def is_complex(x: Any) -> bool:
    return isinstance(x, Complex) or type(x) is complex


def parts_of(x: Any) -> tuple[Any, Any]:
    """Of a tensor, a size or a Python number."""
    if isinstance(x, Complex):
        return x.parts
    if type(x) is complex:
        return (x.real or None, x.imag) if x.imag else (x.real, None)
    return x, None


def refusal(x: Any, subject: str = "it") -> SpecError:
    given = x.type if isinstance(x, Complex) else repr(x)
    return SpecError(f"{subject} takes real values, but was given {given}. {USE_PARTS}")
