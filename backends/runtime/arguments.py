"""Checks on what a native model is called with. They are the same on every backend."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from isolayer.backends.runtime.setup import Model, dtype_name
from isolayer.spec.errors import located
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import Entries, fits, mismatch, show
from isolayer.spec.ir.values import Array, as_numpy, is_array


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
    return array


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
