"""`primitive`: an op of the user's own, with a spelling for each backend."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType, as_public, broadcast
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.record import (
    Kind,
    NumpyFunction,
    Op,
    Shape,
    always,
    checked_shape,
    errors_of,
    promoted,
)
from isolayer.spec.tensor import Tensor

_MODULES = {"torch": ("torch", "nn"), "jax": ("jax", "jnp"), "tensorflow": ("tf",)}
_EVERYWHERE = ("math", "DTYPE", "DEVICE", "bool", "float", "int", "len", "tuple")
_STEP = 1e-6


def primitive(
    *,
    shape: Callable[..., Shape] | None = None,
    dtype: DTypeLike | None = None,
    gradient: Callable[..., Array | tuple[Array, ...] | list[Array]] | None = None,
    **spellings: str,
) -> Callable[[NumpyFunction], Callable[..., Tensor]]:
    """Makes an op from its meaning in NumPy, and a Python expression for each backend.

    The function's positional parameters are tensors, and its keyword-only ones plain values.
    `shape(*shapes, **options)` gives the result's shape; without it the op is elementwise.
    Each framework differentiates its own spelling. `gradient(upstream, result, *arrays,
    **options)`, in NumPy, is what conformance expects; without it, it takes finite differences.

    >>> @ops.primitive(torch="torch.sinc(x)", jax="jnp.sinc(x)")
    ... def sinc(x):
    ...     return np.sinc(x)
    >>> run(lambda: sinc([0.0, 0.5])).round(3)
    array([1.   , 0.637])
    """

    def decorate(meaning: NumpyFunction) -> Callable[..., Tensor]:
        name = meaning.__name__ if meaning.__name__.isidentifier() else "primitive"
        signature = inspect.signature(meaning)
        parameters = signature.parameters.values()
        operands = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        if not operands or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise SpecError(f"the primitive {name} needs named parameters, a tensor among them.")
        _check_spellings(name, spellings, signature.parameters)
        result_dtype = None if dtype is None else dtypes.parse(dtype)

        def rule(*types: TensorType, **options: object) -> TensorType:
            shapes = [x.shape for x in types]
            if shape is None:
                sizes = functools.reduce(broadcast, shapes)
            else:
                sizes = checked_shape(shape(*map(as_public, shapes), **options))
            return TensorType(sizes, result_dtype or str(types[0].dtype))

        def pullback(position: int, g: Array, y: Array, *arrays: Array, **options: object) -> Array:
            if gradient is None:
                function = functools.partial(meaning, **options)
                return _finite_differences(function, position, g, list(arrays), shape is None)
            found = gradient(g, y, *arrays, **options)
            return found[position] if isinstance(found, tuple | list) else found

        kinds: dict[str, Kind] = dict.fromkeys(operands, "as_given")
        pullbacks = tuple(functools.partial(pullback, i) for i in range(len(operands)))
        op = Op(
            name,
            kinds,
            rule,
            meaning,
            pullbacks,
            spellings,
            elementwise=shape is None,
            is_singular=always,
            rounding="absolute",
            is_listed=False,
            is_users=True,
        )

        @functools.wraps(meaning)
        def call(*args: object, **kwargs: object) -> Tensor:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            with errors_of(name):
                options = {k: literal_keyword(k, value) for k, value in bound.kwargs.items()}
                return op(*_with_one_float(bound.args), **options)

        return call

    return decorate


def _with_one_float(arguments: tuple[Any, ...]) -> list[Tensor]:
    """Floats and numbers are promoted together. Tensors of ints and bools stay as they are."""
    stays = [isinstance(x, Tensor) and not dtypes.is_float(x.dtype) for x in arguments]
    floats = promoted(
        *(None if s else x for s, x in zip(stays, arguments, strict=True)), kind="float"
    )
    return [given if x is None else x for x, given in zip(floats, arguments, strict=True)]


def literal_keyword(name: str, value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple):
        return tuple(literal_keyword(name, item) for item in value)
    if value is not None and type(value) not in (bool, int, float, str):
        raise SpecError(
            f"{name}={value!r} cannot be written into generated code. Give a number, a string, "
            "None or a tuple of them; pass a tensor by position."
        )
    return value


def _check_spellings(name: str, spellings: Mapping[str, str], parameters: Iterable[str]) -> None:
    for backend, spelling in spellings.items():
        subject = f"the {backend} spelling of {name}"
        if backend not in _MODULES:
            raise SpecError(f"{subject} is for no backend. Use {', '.join(_MODULES)}.")
        try:
            nodes = list(ast.walk(ast.parse(spelling, mode="eval")))
        except (SyntaxError, TypeError, ValueError):
            raise SpecError(
                f'{subject} is {spelling!r}. Give one expression as a string, such as "x * x".'
            ) from None
        known = [*parameters, *_MODULES[backend], *_EVERYWHERE]
        for node in nodes:
            if isinstance(node, ast.Name) and node.id not in known:
                raise SpecError(f"{subject} uses {node.id!r}. It may use: {', '.join(known)}.")


def _finite_differences(
    function: NumpyFunction,
    position: int,
    upstream: Array,
    arrays: list[Array],
    elementwise: bool,
) -> Array:
    x = arrays[position]

    def slope(step: Array) -> Array:
        ends = [function(*arrays[:position], x + h, *arrays[position + 1 :]) for h in (step, -step)]
        return upstream * (ends[0] - ends[1])

    steps = _STEP * np.maximum(np.abs(x), 1e-2)
    if elementwise:
        return slope(steps) / (2 * steps)
    units = (np.arange(x.size).reshape(x.shape) == index for index in range(x.size))
    return np.reshape([np.sum(slope(unit * steps)) for unit in units], x.shape) / (2 * steps)
