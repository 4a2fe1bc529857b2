"""Releases of JAX that are known to give wrong numbers. Importing this imports no JAX."""

import functools
import warnings
from importlib import metadata
from typing import Any

_MANY_AXES = "sums of products with 7 or 8 axes crash or are wrong (jax-ml/jax#39257)"
# By the version of jaxlib, which holds the compiler. pyproject.toml excludes each of them.
FAULTY = {
    "0.10.2": f"sums of a large matrix product can be wrong (jax-ml/jax#39103), and {_MANY_AXES}",
    "0.11.0": _MANY_AXES,
}


# On the CPU, a sum that is fused with the padding of an axis of size 1 repeats that axis's entries
# or crashes. The gradient of `x[:, 0]` is such a padding. No later release runs on Python 3.11.
_MISREADS_PADDING = ("0.10.0", "0.10.1")


class FaultyReleaseWarning(UserWarning):
    """The installed release of a framework is known to give wrong numbers."""


def _release() -> str:
    try:
        return metadata.version("jaxlib")
    except metadata.PackageNotFoundError:
        return ""


@functools.cache
def known_fault() -> str | None:
    """What is wrong with the installed release, and the fix."""
    if (version := _release()) not in FAULTY:
        return None
    others = ",".join(f"!={faulty}" for faulty in FAULTY)
    return (
        f"JAX {version} miscompiles on the CPU: {FAULTY[version]}. "
        f'Run: pip install --upgrade "jax{others}" "jaxlib{others}"'
    )


def warn_of_known_fault() -> None:
    if fault := known_fault():
        warnings.warn(fault, FaultyReleaseWarning, stacklevel=2)


@functools.cache
def mend_padding() -> None:
    """Has XLA fuse nothing with such a padding, nor with an op that it may turn into one."""
    if _release() not in _MISREADS_PADDING:
        return
    import jax
    from jax._src.interpreters import mlir  # private, but those releases will not change
    from jax.extend.core import primitives

    fence = mlir.lower_fun(jax.lax.optimization_barrier, multiple_results=False)

    def fenced(usual: Any, always: bool, context: Any, *operands: Any, **options: Any) -> Any:
        results, [y] = usual(context, *operands, **options), context.avals_out
        pairs = (pair for x in context.avals_in for pair in zip(x.shape, y.shape, strict=False))
        if not (always or any(before == 1 and after != 1 for before, after in pairs)):
            return results
        return fence(context.replace(primitive=None, avals_in=[y]), *results)

    for name in "pad", "concatenate", "dynamic_update_slice", "scatter", "scatter_add":
        primitive = getattr(primitives, f"{name}_p")
        rule = functools.partial(fenced, mlir._lowerings[primitive].rule, "scatter" in name)
        mlir.register_lowering(primitive, rule, platform="cpu")
