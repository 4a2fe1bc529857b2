"""Checks on what a native model is called with. They are the same on every backend."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

import numpy as np

from isolayer.backends.runtime.setup import Model, dtype_name
from isolayer.spec.errors import located
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import (
    Entries,
    aligned,
    described,
    fits,
    has_containers_of,
    mismatch,
    no_broadcast,
    other_containers,
    show,
)
from isolayer.spec.ir.values import Array, as_numpy, is_array

_NUMBERS = ("float", "bfloat", "int", "uint")
Nested: TypeAlias = Any  # a member of a container whose members differ


def subject(layer: Model) -> str:
    name, path = type(layer).__name__, layer._manifest.path
    return f"{name} at {path}" if path else name


def refuse(layer: Model, problem: str) -> NoReturn:
    raise located(subject(layer), problem, ("made at", layer._manifest.origin))


def refuse_dtype(layer: Model, name: str, given: object, wanted: object) -> NoReturn:
    refuse(
        layer,
        f"{name} has dtype {dtype_name(given)}, but should have dtype {dtype_name(wanted)}. "
        + ("Convert it." if wanted in (int, bool, float) else "Convert it, or change dtype=."),
    )


def foreign_array(layer: Model, name: str, value: object, dtype: object) -> Array:
    """Reads an argument that is no tensor of the model's framework."""
    if is_array(value) and not isinstance(value, np.ndarray):
        package = type(value).__module__.partition(".")[0]
        refuse(
            layer, f"{name} is a tensor of {package}. Pass this backend's own, or a NumPy array."
        )
    try:
        array = as_numpy(value)
    except (ValueError, TypeError) as error:
        refuse(
            layer, f"{name} is no array of numbers ({error}). Pass a tensor, an array or a list."
        )
    if dtype in (int, bool) and array.size and dtypes.kind_of(array.dtype) != dtype.__name__:
        refuse_dtype(layer, name, array.dtype, dtype)
    if dtype is int and array.dtype == np.uint64 and (array >= 2**63).any():
        refuse(layer, too_large(name, "int64"))
    return array


def too_large(name: str, dtype: str) -> str:
    return f"{name} holds a number too large for {dtype}, which the model's ints are. Reduce it."


def check_number(layer: Model, name: str, number: Any) -> None:
    """For a `float` argument: a Python number, or a scalar of any library."""
    if hasattr(number, "shape") and hasattr(number, "dtype"):
        is_number = len(number.shape) == 0 and dtype_name(number.dtype).startswith(_NUMBERS)
    else:
        is_number = isinstance(number, (int, float)) and not isinstance(number, bool)
    if not is_number:
        refuse(
            layer,
            f"{name} is a float, but was given {described(number)}. Pass a Python number or an "
            "array with no axes; or give it a shape in @shaped.",
        )


def accept_flag(layer: Model, name: str, flag: object) -> bool:
    if flag is True or flag is False:
        return flag
    if not isinstance(flag, np.bool_):
        refuse(
            layer,
            f"{name} is a flag, but was given {described(flag)}. Pass True or False, as a static "
            f'argument if the call is compiled: on JAX, jit(..., static_argnames="{name}").',
        )
    return bool(flag)


def check_nest(layer: Model, name: str, value: object, declared: object) -> None:
    """`declared` has the containers, with `...` for each tensor."""
    if not has_containers_of(value, declared):
        refuse(layer, other_containers(name, value, declared))


def check_result(child: Model, result: object, expected: object) -> None:
    """For a method that returns other containers in training than in evaluation."""
    if not has_containers_of(result, expected):
        refuse(
            child,
            f"it returned {described(result)}, but its parent expects {described(expected)}, as it "
            "returns in the parent's mode. Set both to one mode, or return the same in both.",
        )


def broadcastable(
    layer: Model,
    name: str,
    x: Any,
    entries: Entries,
    sizes: dict[str, Any],
    optional: int | None = None,
) -> Any:
    """Checks that an array broadcasts to a shape, and gives it as many axes as that has."""
    shape = tuple(x.shape)
    shapes = aligned(shape, entries, optional, sizes)
    if shapes is None:
        refuse(layer, no_broadcast(name, shape, entries, optional, sizes))
    missing = len(shapes[0]) - len(shape)
    if missing and optional is not None and len(shape) >= -optional:
        x, missing = x[(..., None) + (slice(None),) * (-optional - 1)], missing - 1
    return x[(None,) * missing] if missing else x


def plainly_fits(shape: Any, entries: Entries) -> bool:
    """A shortcut for the usual patterns: "...", "... n" and "batch n". False settles nothing."""
    if len(entries) != 2:
        return entries == ("...",)
    first, last = entries
    if type(last) is not int or type(first) is int:
        return False
    return (len(shape) > 0 if first == "..." else len(shape) == 2) and shape[-1] == last


def check_shape(
    layer: Model, name: str, shape: tuple[Any, ...], entries: Entries, sizes: dict[str, Any] | None
) -> None:
    """`sizes` carries the named sizes from one argument of a call to the next."""
    if sizes is None and plainly_fits(shape, entries):
        return
    found = {} if sizes is None else dict(sizes)
    if not fits(shape, entries, found):
        refuse(layer, mismatch(name, shape, entries, sizes or {}))
    if sizes is not None:
        sizes.update(found)


def check_size(layer: Model, name: str, size: object) -> Any:
    if not isinstance(size, Integral) or isinstance(size, bool) or size < 0:
        refuse(
            layer,
            f"{name} is a size, but was given {size!r}. Pass a Python int that is not negative, "
            "as a static argument if the call is compiled.",
        )
    return size if isinstance(size, int) else int(size)


def require(layer: Model, condition: object, message: str, **arguments: Any) -> None:
    """A limit on sizes that only the call can check."""
    if not condition:
        details = (
            f"{name} has shape {show(given.shape)}"
            if hasattr(given, "shape")
            else f"{name} = {given}"
            for name, given in arguments.items()
        )
        refuse(layer, f"{message} (Here {', '.join(details)}.)")


def overloaded(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Lets every version be reached by a call of the module, so that its hooks run."""

    @functools.wraps(forward)
    def chosen(self: Any, *args: Any, _overload: str | None = None, **kwargs: Any) -> Any:
        if _overload is None:
            return forward(self, *args, **kwargs)
        return getattr(self, _overload)(*args, **kwargs)

    return chosen


def overload(child: Any, name: str) -> Callable[..., Any]:
    """The child as that version. One that has been replaced is called as it is."""
    return functools.partial(child, _overload=name) if hasattr(child, name) else child
