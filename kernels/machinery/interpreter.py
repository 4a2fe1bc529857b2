"""Runs a Launch on the CPU with Triton's interpreter, whose private names are used only here."""

import contextlib
import functools
import math
import threading
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from isolayer.kernels.machinery.kernel import Array, Launch, Layout

# The interpreter patches triton.language for the whole process, so compiling must wait too.
TRITON_LOCK = threading.RLock()

_GUARD_BYTES = 1 << 16
_GUARD_VALUE = 0xA5


class StrayWriteError(RuntimeError):
    """A kernel wrote to an input, or beside an output."""


class _Guarded:
    """An array between two bands of known bytes, as a pointer that the interpreter accepts."""

    def __init__(self, layout: Layout) -> None:
        shape, self.dtype = layout
        size = np.dtype(layout.dtype).itemsize * math.prod(shape)
        self._memory = np.full(size + 2 * _GUARD_BYTES, _GUARD_VALUE, np.uint8)
        self.array = self._memory[_GUARD_BYTES:-_GUARD_BYTES].view(self.dtype).reshape(shape)

    def data_ptr(self) -> int:
        return self._memory.ctypes.data + _GUARD_BYTES

    def bands_are_whole(self) -> bool:
        bands = self._memory[:_GUARD_BYTES], self._memory[-_GUARD_BYTES:]
        return all((band == _GUARD_VALUE).all() for band in bands)


class _HostExecutor(interpreter.GridExecutor):
    """The stock executor copies PyTorch tensors to the host and back."""

    def _init_args_hst(self, arguments: Any, keywords: Any) -> Any:
        return arguments, keywords

    def _restore_args_dev(self, *details: Any) -> None:
        pass


@functools.cache
def _as_python(function: Any) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _packages_of(function: Any) -> set[str]:
    modules = (x for x in function.__globals__.values() if isinstance(x, types.ModuleType))
    return {module.__name__.partition(".")[0] for module in modules}


def _execute(launch: Launch, pointers: Sequence[_Guarded]) -> None:
    # TRITON_INTERPRET=1 would do this, but then nothing in the process could be compiled.
    with TRITON_LOCK, contextlib.ExitStack() as patches:
        patched = set()

        def call_in_python(jitted: Any, *arguments: Any, **keywords: Any) -> Any:
            # A function of plain arithmetic may stand in a module that knows nothing of Triton.
            if jitted.fn.__module__ not in patched and "triton" in _packages_of(jitted.fn):
                patched.add(jitted.fn.__module__)
                patches.callback(interpreter._patch_lang(jitted.fn).restore)
            return _as_python(jitted.fn)(*arguments, **keywords)

        # The executor patches and restores too; this outer patch must be the last to be undone.
        patches.callback(interpreter._patch_lang(launch.function.fn).restore)
        patches.callback(setattr, JITFunction, "__call__", JITFunction.__call__)
        JITFunction.__call__ = call_in_python
        function = launch.function
        executor = _HostExecutor(_as_python(function.fn), function.arg_names, launch.grid)
        executor(**launch.arguments(pointers))


def _guarded_run(launch: Launch, inputs: Sequence[Array]) -> list[Array]:
    sources, targets = [*map(_Guarded, map(Layout.of, inputs))], [*map(_Guarded, launch.outputs)]
    for source, array in zip(sources, inputs, strict=True):
        source.array[...] = array
    _execute(launch, sources + targets)
    name = launch.function.__name__
    if not all(pointer.bands_are_whole() for pointer in sources + targets):
        raise StrayWriteError(f"the kernel {name} wrote outside its buffers")
    if any(s.array.tobytes() != array.tobytes() for s, array in zip(sources, inputs, strict=True)):
        raise StrayWriteError(f"the kernel {name} wrote to an input")
    return [target.array for target in targets]


def interpret(launch: Launch, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Fills `outputs`. The interpreter would not notice a stray write, so this looks for one."""
    for array, found in zip(outputs, launch.through(_guarded_run, inputs), strict=True):
        array[...] = found
