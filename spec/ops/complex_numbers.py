"""Complex values, and for each op that takes them, the ops on their parts that it becomes."""

import builtins
import functools
import itertools
import math
from typing import Any

from isolayer.spec.ops.complex_tensor import Complex, is_complex, parts_of, refusal
from isolayer.spec.ops.control_flow import scan
from isolayer.spec.ops.creation import ones_like, zeros_like
from isolayer.spec.ops.elementwise.arithmetic import ADD, SUBTRACT
from isolayer.spec.ops.elementwise.logic import stop_gradient
from isolayer.spec.ops.elementwise.piecewise import abs, maximum
from isolayer.spec.ops.elementwise.transcendental import cos, exp, hypot, sin
from isolayer.spec.ops.fused_ops import fused
from isolayer.spec.ops.manipulation import broadcast_arrays
from isolayer.spec.ops.record import (
    COMPLEX_RULES,
    Op,
    Operand,
    as_tensor,
    errors_of,
    promoted,
    trial,
)
from isolayer.spec.ops.slices import expand_dims
from isolayer.spec.tensor import Tensor


def complex(real: Operand, imag: Operand) -> Tensor:
    """`real + 1j * imag`, with broadcasting. A complex value exists only inside a method.

    >>> run(lambda: ops.abs(ops.complex([3, 0], 4)))
    array([5., 4.])
    """
    with errors_of("complex"):
        parts = promoted(real, imag, kind="float")
        for part in filter(is_complex, parts):
            raise refusal(part)
        return _joined(*parts)


def real(z: Operand) -> Tensor:
    """The real part. That of a real tensor is the tensor.

    >>> run(lambda: ops.real([1 + 2j, 3j]))
    array([1., 0.])
    """
    z = as_tensor(z)
    return z.real if isinstance(z, Complex) else z


def imag(z: Operand) -> Tensor:
    """The imaginary part. That of a real tensor is 0.

    >>> run(lambda: ops.imag([1 + 2j, 3j]))
    array([2., 3.])
    """
    z = as_tensor(z)
    return z.imag if isinstance(z, Complex) else zeros_like(z)


def conj(z: Operand) -> Tensor:
    """The complex conjugate. That of a real tensor is the tensor.

    >>> run(lambda: ops.imag(ops.conj([1 + 2j, 3j])))
    array([-2., -3.])
    """
    z = as_tensor(z)
    if not isinstance(z, Complex):
        return z
    return Complex(z.parts[0], None if z.parts[1] is None else -z.parts[1])


def _joined(real: Any, imag: Any) -> Complex:
    """From parts that may be numbers or None, and may differ in shape and dtype."""
    real, imag = promoted(real, imag, kind="float")
    if real is None or imag is None:
        return Complex(real, imag)
    return Complex(*broadcast_arrays(real, imag))


def _part_by_part(op: Op, *operands: Any, **attributes: Any) -> Complex:
    """For an op that is linear in its numbers together."""

    def part(name: str, x: Any, at: int) -> Any:
        if op.operands[name] in ("bool", "int", "size"):
            return x
        if (found := parts_of(x)[at]) is not None:
            return found
        return 0.0 if op.elementwise else zeros_like(parts_of(x)[1 - at])

    named = [*zip(op.operands, operands, strict=True)]
    numbers = [x for name, x in named if op.operands[name] not in ("bool", "int", "size")]
    results = [
        op(*(part(name, x, at) for name, x in named), **attributes)
        if any(parts_of(x)[at] is not None for x in numbers)
        else None
        for at in (0, 1)
    ]
    return _joined(*results)


def _combined(op: Op, a: Any, b: Any) -> Any:
    """A sum or a difference, where None is 0."""
    if a is None or b is None:
        return a if b is None else b if op is ADD else -b
    return op(a, b)


def _sum(op: Op, a: Any, b: Any) -> Complex:
    return _joined(*map(functools.partial(_combined, op), parts_of(a), parts_of(b)))


def _product(op: Op, *operands: Any, **attributes: Any) -> Complex:
    """For an op that is linear in each operand: a term for each choice of their parts."""
    totals: list[Tensor | None] = [None, None]
    for choice in itertools.product((0, 1), repeat=len(operands)):
        factors = [parts_of(x)[at] for x, at in zip(operands, choice, strict=True)]
        if all(factor is not None for factor in factors):
            negations, at = divmod(sum(choice), 2)  # of the power of i
            term = op(*factors, **attributes)
            totals[at] = _combined(SUBTRACT if negations % 2 else ADD, totals[at], term)
    return _joined(*totals)


def _prod(op: Op, z: Complex, axis: int, keepdims: bool) -> Tensor:
    def step(total: Any, entry: Any) -> tuple[Any, None]:
        return (Complex(*total) * Complex(*entry)).parts, None

    like = z.any_part.sum(axis)
    total, _ = scan(step, (ones_like(like), zeros_like(like)), (z.real, z.imag), axis=axis)
    return expand_dims(Complex(*total), axis) if keepdims else Complex(*total)


def _quotient(op: Op, a: Any, b: Any) -> Tensor:
    if type(b) is builtins.complex and b:
        return as_tensor(a) * (1 / b)
    c, d = parts_of(b)
    if d is None:
        return _joined(*(None if part is None else op(part, c) for part in parts_of(a)))
    if c is None:
        p, q = parts_of(a)
        return _joined(None if q is None else op(q, d), None if p is None else -op(p, d))
    scale = stop_gradient(maximum(abs(c), abs(d)))  # or the squares could leave the dtype's range
    c, d = c / scale, d / scale
    # XLA would merge two divisions in a row, and so square the scale after all.
    return a * Complex(c, -d) * (c * c + d * d) ** -1 / scale


def _power(op: Op, z: Any, exponent: float = 2) -> Tensor:
    if not isinstance(exponent, int):
        raise refusal(z, f"with the exponent {exponent}, which is not whole, it")
    z = as_tensor(z)
    if exponent < 0:
        return _power(op, 1 / z, -exponent)
    if exponent <= 1:
        return z if exponent else ones_like(z)
    half = _power(op, z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


def _exponential(op: Op, z: Any) -> Complex:
    growth, angle = parts_of(z)
    if angle is None:
        return Complex(exp(growth), None)
    turn = Complex(cos(angle), sin(angle))
    if growth is None:
        return turn
    length = exp(growth)
    return turn.mapped(lambda part: length * part)


def _arithmetic_trial(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    z = complex(x, y)
    w = conj(z) * exp(0.1 * z) / (z * z.conj() + math.e + 1j) - 2j  # type: ignore[attr-defined]
    return abs(z), real(w), imag(w)


@fused(trial(_arithmetic_trial, "... n", "n"), torch="iso.magnitude(real, imag)")
def _magnitude(real: Tensor, imag: Tensor) -> Tensor:
    return hypot(real, imag)


def _absolute(op: Op, z: Any) -> Tensor:
    parts = [part for part in promoted(*parts_of(z)) if part is not None]
    return _magnitude(*parts) if len(parts) == 2 else abs(*parts)


def _comparison(op: Op, a: Any, b: Any) -> Tensor:
    reals, imags = (
        op(*(0.0 if part is None else part for part in pair))
        for pair in zip(parts_of(a), parts_of(b), strict=True)
    )
    return reals & imags if op.name == "equal" else reals | imags


_LINEAR = """
    broadcast_to concat cumsum flip index mean moveaxis negative permute_dims reshape roll
    scatter_add stop_gradient sum take take_along_axis where
"""
COMPLEX_RULES.update(
    dict.fromkeys(_LINEAR.split(), _part_by_part),
    **dict.fromkeys(("add", "subtract"), _sum),
    **dict.fromkeys(("multiply", "matmul", "einsum"), _product),
    **dict.fromkeys(("pow", "square"), _power),
    **dict.fromkeys(("equal", "not_equal"), _comparison),
    prod=_prod,
    divide=_quotient,
    exp=_exponential,
    abs=_absolute,
)
