"""`einsum`, and the products that it spells."""

import functools
import re
import string
from collections.abc import Sequence

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import Dims, TensorType, agree, broadcast, expose, show, with_rank
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.complex_numbers import conj
from isolayer.spec.ops.creation import arange
from isolayer.spec.ops.manipulation import moveaxis
from isolayer.spec.ops.record import Op, Operand, as_tensor, errors_of, promoted, trial
from isolayer.spec.ops.statistical import sum
from isolayer.spec.tensor import Tensor

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _terms(equation: str) -> tuple[list[str], str]:
    inputs, _, output = equation.partition("->")
    return inputs.split(","), output


def _bind_letters(term: str, shape: Dims, sizes: dict[str, Extent]) -> Dims:
    """Notes the size of each letter, and gives the axes that `...` stands for."""
    front, dots, back = term.partition("...")
    message = f"{term!r} does not name the axes of {show(shape)}. Give one letter for each."
    shape = expose(shape, len(front), len(back)) if dots else with_rank(shape, len(term), message)
    if len(shape) < len(front + back):
        raise SpecError(message)
    end = len(shape) - len(back)
    for letter, size in zip(front + back, shape[: len(front)] + shape[end:], strict=True):
        known = sizes.get(letter, size)
        sizes[letter] = agree(known, size, f"{letter!r} stands for both {known} and {size}.")
    return shape[len(front) : end]


def _einsum_type(*types: TensorType, equation: str) -> TensorType:
    if not dtypes.is_float(types[0].dtype):
        raise SpecError("no operand is a float. Convert one with ops.astype(x, float).")
    inputs, output = _terms(equation)
    sizes: dict[str, Extent] = {}
    groups = [_bind_letters(term, x.shape, sizes) for term, x in zip(inputs, types, strict=True)]
    front, _, back = output.partition("...")
    shape = (*map(sizes.get, front), *functools.reduce(broadcast, groups), *map(sizes.get, back))
    return TensorType(shape, types[0].dtype)


def _pullback(position: int, g: Array, y: Array, *arrays: Array, equation: str) -> Array:
    inputs, output = _terms(equation)
    own, x = inputs[position], arrays[position]
    others = [*arrays[:position], np.ones(x.shape), *arrays[position + 1 :]]
    front, dots, back = own.partition("...")
    # The axes of `...` go first, where those that this operand lacks can be summed away.
    gradient = np.einsum(f"{output},{','.join(inputs)}->...{front}{back}", g, *others)
    count = x.ndim - len(front + back) if dots else 0
    gradient = gradient.sum(tuple(range(gradient.ndim - x.ndim)))
    return np.moveaxis(gradient, range(count), range(len(front), len(front) + count))


@functools.cache
def _einsum(count: int) -> Op:
    names = [f"x{position}" for position in range(count)]
    modules = {"torch": "torch", "jax": "jnp", "tensorflow": "tf"}
    return Op(
        "einsum",
        dict.fromkeys(names, "number"),
        _einsum_type,
        lambda *arrays, equation: np.einsum(equation, *arrays),
        tuple(functools.partial(_pullback, position) for position in range(count)),
        {k: f"{module}.einsum(equation, {', '.join(names)})" for k, module in modules.items()},
        rounding="exact_if_short",
        trials=(
            trial(
                lambda a, b: (
                    einsum("...ij,jk->...ki", a, b),
                    einsum("...ij,jk,lk", a, b, b),
                    einsum("ii->i", b @ b.T),
                    einsum("jk->", b),
                ),
                "... m n",
                "n k",
            ),
        ),
        is_listed=count == 2,
    )


EINSUM = _einsum(2)


def _parse_equation(equation: object, count: int) -> tuple[list[str], str]:
    text = "".join(equation.split()) if isinstance(equation, str) else ""
    if not text or not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise SpecError(f'{equation!r} is no equation. Write one such as "bij,jk->bik".')
    inputs, output = _terms(text)
    if len(inputs) != count:
        raise SpecError(f"{equation!r} names {len(inputs)} operands, but {count} were given.")
    used = "".join(inputs)
    if "->" not in text:
        once = sorted(letter for letter in used if letter.isalpha() and used.count(letter) == 1)
        output = ("..." if "..." in used else "") + "".join(once)
    letters = output.replace("...", "")
    if len(set(letters)) < len(letters) or not set(letters) <= set(used):
        raise SpecError(f"the result of {equation!r} must name letters of its operands, each once.")
    if "..." in used and "..." not in output:
        raise SpecError(f"the result of {equation!r} has no `...`. Keep it, and sum afterwards.")
    return inputs, output if "..." in used else letters


def _without_repeats(term: str, x: Tensor) -> tuple[str, Tensor]:
    """Takes diagonals by indexing: XLA and the gradients of TensorFlow do not all have them."""
    sizes: dict[str, Extent] = {}
    _bind_letters(term, x.type.shape, sizes)
    for letter in sizes:
        if term.count(letter) > 1:
            diagonal, parts = arange(sizes[letter]), re.findall(r"\.\.\.|.", term)
            entries = {letter: diagonal, "...": ...}
            key = [entries.get(part, slice(None)) for part in parts]
            # An int that stands apart makes the diagonal's axis come first.
            x = x[None, None][(0, slice(None), *key)][:, 0]
            term = letter + term.replace(letter, "")
    return term, x


def einsum(equation: str, *operands: Operand) -> Tensor:
    """Sums of products, in Einstein's notation. A letter has one size; only `...` broadcasts.

    >>> run(lambda: ops.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [1, 10]))
    array([21., 43.])
    """
    with errors_of("einsum"):
        inputs, output = _parse_equation(equation, len(operands))
        terms, tensors = zip(*map(_without_repeats, inputs, promoted(*operands)), strict=True)
        return _einsum(len(tensors))(*tensors, equation=f"{','.join(terms)}->{output}")


def vecdot(a: Operand, b: Operand, axis: int = -1) -> Tensor:
    """The dot products of vectors along `axis`. The other axes broadcast.

    A complex `a` is conjugated.

    >>> run(lambda: ops.vecdot([1, 2], [3, 4]))
    array(11)
    """
    with errors_of("vecdot"):
        a, b = (moveaxis(x, axis, -1) for x in promoted(a, b, kind="number"))
        agree(a.shape[-1], b.shape[-1], f"the vectors have sizes {a.shape[-1]} and {b.shape[-1]}.")
        return sum(conj(a) * b, -1)


def tensordot(a: Operand, b: Operand, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sums products over the last `axes` axes of `a` and the first of `b`, or over two lists.

    >>> run(lambda: ops.tensordot(np.ones((2, 3)), np.ones((3, 4)), 1)).shape
    (2, 4)
    """
    with errors_of("tensordot"):
        a, b = as_tensor(a), as_tensor(b)
        right = list(string.ascii_uppercase[: len(b.shape)])
        if isinstance(axes, int):
            summed, kept = "".join(right[:axes]), "".join(right[axes:])
            return einsum(f"...{summed},{summed}{kept}->...{kept}", a, b)
        left = list(string.ascii_lowercase[: len(a.shape)])
        for own, other in zip(*axes, strict=True):
            right[other] = left[own]
        kept = "".join(letter for letter in left + right if (letter in left) != (letter in right))
        return einsum(f"{''.join(left)},{''.join(right)}->{kept}", a, b)
