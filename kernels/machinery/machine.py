"""What a launch needs of the machine beside the card: a driver, and on PyTorch a C compiler."""

import ctypes
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from isolayer.kernels.machinery.architectures import Architecture, find_architecture
from isolayer.kernels.machinery.bound import LaunchError, MachineError

Cuda: TypeAlias = tuple[int, int]  # a release

# The first release that reads each version of PTX. From 9.0 on, 9.n comes with 13.n.
_CUDA_OF_PTX = {78: (11, 8), 80: (12, 0), 86: (12, 7), 87: (12, 8), 88: (12, 9)}


def driver_release() -> Cuda | None:
    """The newest CUDA that NVIDIA's driver runs, if there is one. This starts no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def require_driver_for_ptx(architecture: Architecture) -> None:
    """XLA hands PTX to the driver, which compiles it."""
    assert architecture.ptx
    needed = _CUDA_OF_PTX.get(architecture.ptx, (13, architecture.ptx - 90))
    _require_driver(needed, f"PTX for {architecture.name}")


def _require_driver(needed: Cuda, what: str) -> None:
    if (found := driver_release()) and found < needed:
        raise MachineError(
            "NVIDIA's driver is too old: it runs CUDA {}.{}, and {} needs {}.{}. "
            "Upgrade the driver".format(*found, what, *needed)
        )


def _require_c_compiler() -> None:
    """Triton builds a small Python extension for its launcher, and finds the compiler so."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        raise MachineError(
            f"Triton's launcher needs a C compiler, and there is no {' or '.join(names)}. "
            "Install gcc, or set CC to a compiler"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise MachineError(
            "Triton's launcher needs Python's headers, and there is no Python.h. "
            "Install them, as python3-dev on Debian and Ubuntu"
        )


@contextmanager
def launching_on(card: int | str) -> Iterator[None]:
    """Around Triton's own launch. If that fails for want of something here, this says what."""
    architecture = find_architecture(card)
    try:
        yield
    except LaunchError:
        # Only now, since Triton's cache or settings may make up for either.
        _require_c_compiler()
        if architecture.is_nvidia:
            major, _ = assembler_release(architecture)
            _require_driver((major, 0), f"Triton's machine code for {architecture.name}")
        raise


def assembler_release(architecture: Architecture) -> Cuda:
    """Triton brings its own assemblers, and picks one by the card."""
    from triton.backends.nvidia.compiler import get_ptxas  # the extra may be missing

    major, minor = get_ptxas(architecture.capability).version.split(".")
    return int(major), int(minor)
