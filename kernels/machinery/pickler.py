"""Pickles kernels by value, so that those from a notebook reach another process."""

import copyreg
import io
import linecache
import pickle
import sys
from types import FunctionType
from typing import Any

from isolayer.spec.kernel import Kernel

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def reduce_kernel_part(part: Any) -> Any:
    """For a pickler's `reducer_override`. Triton's functions hold locks, and need their text."""
    if isinstance(part, Kernel) and not part.__module__.startswith("isolayer."):
        return copyreg.__newobj__, (type(part),), vars(part)  # type: ignore[attr-defined]
    if type(part).__name__ == "JITFunction":
        if part.__module__.startswith(("triton.", "isolayer.")):
            return part.__name__
        options = {name: getattr(part, name) for name in _JIT_OPTIONS}
        return _jitted, (part.fn, part.raw_src, options)
    return NotImplemented


def _jitted(function: FunctionType, lines: list[str], options: dict[str, Any]) -> Any:
    import triton
    import triton.language as tl

    code = function.__code__
    text = [*["\n"] * (code.co_firstlineno - 1), *lines]
    known = linecache.getlines(code.co_filename)
    if known[code.co_firstlineno - 1 : len(text)] != lines:
        file = f"{code.co_filename} (a copy of {code.co_name})"
        linecache.cache[file] = 0, None, text, file
        function.__code__ = code.replace(co_filename=file)
    function.__globals__.setdefault("tl", tl)  # only its annotations may name that
    return triton.jit(function, **options)


def dumps(value: object) -> bytes:
    """With the version of Python, since another could not run its bytecode."""
    import cloudpickle  # an extra

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: object) -> object:
            found = reduce_kernel_part(part)
            return super().reducer_override(part) if found is NotImplemented else found

    Pickler(file := io.BytesIO()).dump(value)
    return pickle.dumps((sys.implementation.cache_tag, file.getvalue()))


def loads(data: bytes) -> Any:
    """None if another version of Python wrote it."""
    python, pickled = pickle.loads(data)
    return pickle.loads(pickled) if python == sys.implementation.cache_tag else None
