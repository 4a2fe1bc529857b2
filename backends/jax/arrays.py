"""Arrays from NumPy, and the checks on a generated JAX method's arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from isolayer.backends.runtime import arguments
from isolayer.backends.runtime.edits import check_containers, descendants_float, find
from isolayer.backends.runtime.setup import Model, dtype_name, rounded
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import Entries
from isolayer.spec.ir.values import Array


def from_numpy(array: Array, dtype: str, what: str) -> jax.Array:
    """Refuses what JAX would narrow in silence."""
    array = rounded(array, dtype)
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrowed is not array and (dtype == "float64" or not np.array_equal(array, narrowed)):
        raise SpecError(
            f"{what} needs {array.dtype}, which JAX would narrow to {narrowed.dtype}. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    return jnp.asarray(narrowed)


def float64() -> Any:
    return from_numpy(np.empty(0), "float64", "a cast to float64").dtype


def model_dtype(layer: Model) -> Any:
    return jnp.dtype(layer._manifest.dtype)


def dtype_of(layer: Model, owner: str, name: str) -> Any:
    """The model's float, by a descendant's field if that is still there."""
    found = descendants_float(find(layer, owner), name)
    return model_dtype(layer) if found is None else found


def accept(
    layer: Model,
    name: str,
    x: object,
    shape: Entries,
    dtype: object,
    sizes: dict[str, Any] | None = None,
) -> jax.Array:
    """Checks an array, or converts a foreign one. `dtype` is JAX's, or int, bool or any float."""
    if layer._manifest.containers:
        check_containers(layer)
    if not isinstance(x, jax.Array):
        array = arguments.foreign_array(layer, name, x, dtype)
        wanted = dtype_name(model_dtype(layer) if dtype is float else dtype)
        x = from_numpy(array, wanted, f"{arguments.subject(layer)}: {name}")
    elif x.dtype is not dtype:
        x = _in_dtype(layer, name, x, dtype)
    arguments.check_shape(layer, name, x.shape, shape, sizes)
    return x


def _in_dtype(layer: Model, name: str, x: jax.Array, dtype: Any) -> jax.Array:
    if dtype is bool:
        fits = x.dtype == bool
    elif dtype is int:
        fits = jnp.issubdtype(x.dtype, jnp.integer)
    else:
        is_flexible = dtype is float or jax.typeof(x).weak_type
        fits = jnp.issubdtype(x.dtype, jnp.floating) and (is_flexible or x.dtype == dtype)
    if not fits:
        arguments.refuse_dtype(layer, name, x.dtype, dtype)
    held = jax.dtypes.canonicalize_dtype(int)
    if dtype is int and x.dtype.kind == "u" and x.dtype.itemsize == held.itemsize:
        _refuse_large(layer, arguments.too_large(name, held.name), (x.astype(held) < 0).any())
    return x if dtype is float else x.astype(dtype)


def _refuse_large(layer: Model, problem: str, has_wrapped: jax.Array) -> None:
    subject = arguments.subject(layer)

    def refuse(has_wrapped: Any) -> None:
        if has_wrapped:  # under `vmap` both branches run
            raise SpecError(f"{subject}: {problem}")

    if isinstance(has_wrapped, jax.core.Tracer):
        jax.lax.cond(has_wrapped, lambda: jax.debug.callback(refuse, has_wrapped), lambda: None)
    else:
        refuse(has_wrapped)


def accept_float(layer: Model, name: str, number: Any, dtype: Any) -> jax.Array:
    if layer._manifest.containers:
        check_containers(layer)
    dtype = model_dtype(layer) if dtype is float else dtype
    arguments.check_number(layer, name, number)
    if isinstance(number, jax.Array):
        return number.astype(dtype)
    array = arguments.foreign_array(layer, name, number, float)
    return from_numpy(array, dtype_name(dtype), f"{arguments.subject(layer)}: {name}")


def accept_size(layer: Model, name: str, size: Any) -> Any:
    check_containers(layer)
    return size if jax.export.is_symbolic_dim(size) else arguments.check_size(layer, name, size)
