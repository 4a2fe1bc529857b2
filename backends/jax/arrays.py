"""Arrays from NumPy, and the checks on a generated JAX method's arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from isolayer.backends.jax.transforms import unless_exported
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
        problem = f"{arguments.subject(layer)}: {arguments.too_large(name, held.name)}"
        has_wrapped = _refused(problem, (x.astype(held) < 0).any())
        x = jnp.where(has_wrapped, jnp.minimum(x, jnp.iinfo(held).max), x)
    return x if dtype is float else x.astype(dtype)


def _refused(problem: str, is_wrong: jax.Array) -> Any:
    """Raises if the flag is true. An export cannot, and hands the flag on."""

    def refuse(is_wrong: Any) -> Any:
        if is_wrong:
            raise SpecError(problem)
        return is_wrong

    def on_host(flag: jax.Array) -> Any:
        like = jax.ShapeDtypeStruct((), bool)
        return (jax.lax.cond(flag, lambda: jax.pure_callback(refuse, like, flag), lambda: flag),)

    if not isinstance(is_wrong, jax.core.Tracer):
        return refuse(is_wrong)
    check = jax.custom_batching.custom_vmap(unless_exported(on_host, lambda flag: (flag,)))
    check.def_vmap(lambda size, are_mapped, flags: (check(flags.any()), (False,)))
    return check(is_wrong)[0]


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
