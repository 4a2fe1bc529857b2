"""Releases of JAX that are known to give wrong numbers. This imports no JAX."""

import functools
import warnings
from importlib import metadata

_MANY_AXES = "sums of products with 7 or 8 axes crash or are wrong (jax-ml/jax#39257)"
# By the version of jaxlib, which holds the compiler. pyproject.toml excludes each of them.
FAULTY = {
    "0.10.2": f"sums of a large matrix product can be wrong (jax-ml/jax#39103), and {_MANY_AXES}",
    "0.11.0": _MANY_AXES,
}


class FaultyReleaseWarning(UserWarning):
    """The installed release of a framework is known to give wrong numbers."""


@functools.cache
def known_fault() -> str | None:
    """What is wrong with the installed release, and the fix."""
    try:
        version = metadata.version("jaxlib")
    except metadata.PackageNotFoundError:
        return None
    if version not in FAULTY:
        return None
    others = ",".join(f"!={faulty}" for faulty in FAULTY)
    return (
        f"JAX {version} miscompiles on the CPU: {FAULTY[version]}. "
        f'Run: pip install --upgrade "jax{others}" "jaxlib{others}"'
    )


def warn_of_known_fault() -> None:
    if fault := known_fault():
        warnings.warn(fault, FaultyReleaseWarning, stacklevel=2)
