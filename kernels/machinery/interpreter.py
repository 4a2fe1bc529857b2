"""Runs a schedule on the CPU with Triton's interpreter, whose private names are used only here.

The stock interpreter follows any pointer, and computes with the bits of a bfloat16 as if they were
an int. This one checks each access first, and rounds as a GPU does.
"""

import ast
import contextlib
import functools
import itertools
import math
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from isolayer.kernels.machinery.bound import LaunchError, Layout, described
from isolayer.kernels.machinery.guards import GuardedArray, StrayAccessError
from isolayer.kernels.machinery.schedule import Schedule, Step
from isolayer.spec.errors import failing_line
from isolayer.spec.ir.values import Array

# The interpreter patches triton.language for the whole process, so compiling must wait too.
TRITON_LOCK = threading.RLock()

_BUILDER = interpreter.interpreter_builder
_NAMED_BY_LIBDEVICE = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}
_NAMED_BY_LIBDEVICE |= {"pow": "power", "fast_expf": "exp", "fast_logf": "log"}
_NOT_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "lgamma": np.vectorize(math.lgamma),
    "fast_dividef": np.divide,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def pointer_type(layout: Layout) -> str:
    """Triton's name for it."""
    name = layout.dtype.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u")
    return "*u1" if name == "bool" else f"*{name.replace('int', 'i')}"


class _Memory:
    """The buffers of a schedule, and which of their bytes have been written."""

    def __init__(self, schedule: Schedule, inputs: Sequence[Array]) -> None:
        pairs = zip(schedule.buffers, schedule.slots, strict=True)
        self.buffers = [GuardedArray(layout, slot.name) for layout, slot in pairs]
        self._inputs = self.buffers[: len(inputs)]
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer.array[...] = array
        self.written = {x: np.zeros(x.layout.size, bool) for x in self.buffers[len(inputs) :]}
        self._blank = {*self.written}
        self._in_order = sorted(self.buffers, key=lambda buffer: buffer.address)
        starts = np.array([buffer.address for buffer in self._in_order])
        ends = starts + [buffer.bytes for buffer in self._in_order]
        self._borders = (ends[:-1] + starts[1:]) // 2

    def zero(self, position: int) -> None:
        self._blank.discard(buffer := self.buffers[position])
        buffer.array[...], self.written[buffer][:] = 0, True

    def access(self, verb: str, pointers: Any, mask: Any) -> None:
        addresses = (
            pointers.data.reshape(-1) if mask is None else pointers.data[_flags(mask, pointers)]
        )
        addresses = addresses.view(np.int64)
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        owners = self._borders.searchsorted(addresses)
        for owner in {*owners[:1], *owners[owners != owners[:1]]}:
            buffer = self._in_order[owner]
            self._access(verb, buffer, addresses[owners == owner] - buffer.address, width)

    def _access(self, verb: str, buffer: GuardedArray, offsets: Array, width: int) -> None:
        is_outside = (offsets < 0) | (offsets + width > buffer.bytes)
        if is_outside.any():
            offset = offsets[is_outside][0] // buffer.itemsize
            raise StrayAccessError(
                f"it {verb} outside {buffer}, at offset {offset:,} of {buffer.layout.size:,}. "
                "Give that access a mask"
            )
        if verb == "reads" and buffer in self._blank:
            raise StrayAccessError(
                f"it reads {buffer}, to which nothing has been written. Pass the array that holds "
                "the values, or list this one as `zeroed`"
            )
        if verb == "reads":
            return
        self._blank.discard(buffer)
        entries = offsets // buffer.itemsize
        if buffer in self._inputs:
            at = buffer.entry(entries[0])
            raise StrayAccessError(f"it {verb} {at} of {buffer}, which is an input")
        written = self.written[buffer]
        if verb == "adds to" and not written[entries].all():
            at = buffer.entry(entries[~written[entries]][0])
            raise StrayAccessError(
                f"it {verb} {at} of {buffer}, which holds nothing yet. List it as `zeroed`"
            )
        for part in range(max(width // buffer.itemsize, 1)):
            written[entries + part] = True


def _flags(mask: Any, pointers: Any) -> Array:
    return np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)


def _builder_patches(memory: _Memory) -> dict[str, Callable[..., Any]]:
    def checked(name: str, verb: str, pointers: int, mask: int | None) -> Callable[..., Any]:
        real = getattr(_BUILDER, name)

        def access(*given: Any) -> Any:
            memory.access(verb, given[pointers], None if mask is None else given[mask])
            return real(*given)

        return access

    def cast(source: Any, target: Any) -> Any:
        return _handle(source.data.astype(_numpy_dtype(target)), target.scalar)

    return {
        "create_masked_load": checked("create_masked_load", "reads", 0, 1),
        "create_masked_store": checked("create_masked_store", "writes", 0, 2),
        "create_atomic_rmw": checked("create_atomic_rmw", "adds to", 1, 3),
        "create_atomic_cas": checked("create_atomic_cas", "adds to", 0, None),
        "cast_impl": cast,
        "get_bf16": lambda value: _handle(np.array([value], "bfloat16"), tl.bfloat16),
    }


def _handle(data: Array, dtype: Any) -> Any:
    return interpreter.TensorHandle(data, dtype)


def _numpy_dtype(dtype: Any, stock: Callable[[Any], Any] = interpreter._get_np_dtype) -> Any:
    return np.dtype("bfloat16") if dtype.scalar == tl.bfloat16 else stock(dtype)


def _scalar(value: object, name: str) -> Any:
    dtype = tl.str_to_ty(name, None)
    return tl.tensor(_handle(np.array([value], _numpy_dtype(dtype)), dtype), dtype)


class _Libdevice:
    """NumPy's functions under the names of NVIDIA's, which the stock interpreter lacks."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        in_numpy = getattr(np, _NAMED_BY_LIBDEVICE.get(name, name), None)
        function: Any = _NOT_IN_NUMPY.get(name, in_numpy)

        def call(*operands: Any) -> Any:
            if not (isinstance(function, np.ufunc) or name in _NOT_IN_NUMPY):
                raise NotImplementedError(f"the interpreter does not have libdevice.{name}")
            tensors = [*map(interpreter.interpreter_semantic.to_tensor, operands)]
            like = max(tensors, key=lambda x: x.handle.data.size)
            found = function(*(x.handle.data for x in tensors))
            dtype = tl.int1 if found.dtype == bool else tensors[0].dtype
            kind = tl.block_type(dtype, like.type.shape) if like.type.is_block() else dtype
            return tl.tensor(_handle(found.astype(_numpy_dtype(dtype)), dtype), kind)

        return call


def _interpretable(value: object) -> object:
    if isinstance(value, types.ModuleType) and value.__name__.endswith(".libdevice"):
        return _Libdevice()
    if isinstance(value, types.FunctionType) and str(value.__module__).endswith(".libdevice"):
        return getattr(_Libdevice(), value.__name__)
    return value


@functools.lru_cache(256)
def _rewritten(source: str, file: str, line: int) -> types.CodeType:
    """From the text that Triton holds, since a notebook's cell may be gone by now."""
    tree = interpreter.ASTTransformer().visit(ast.parse(source))
    return compile(ast.increment_lineno(ast.fix_missing_locations(tree), line - 1), file, "exec")


def _as_python(jitted: Any) -> Callable[..., Any]:
    code, decorators = jitted.fn.__code__, len(jitted.raw_src) - len(jitted.src.splitlines())
    scope: dict[str, Any]
    scope = {name: _interpretable(value) for name, value in jitted.get_capture_scope().items()}
    scope = {"tl": tl, **scope, "interpreter_semantic": interpreter.interpreter_semantic}
    exec(_rewritten(jitted.src, code.co_filename, code.co_firstlineno + decorators), scope)
    return scope[code.co_name]


def _execute(step: Step, memory: _Memory) -> None:
    # TRITON_INTERPRET=1 would do some of this, but then nothing in the process could be compiled.
    with TRITON_LOCK, contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        functions: dict[int, Callable[..., Any]] = {}

        def call_in_python(jitted: Any, *arguments: Any, **keywords: Any) -> Any:
            if id(jitted) not in functions:
                functions[id(jitted)] = _as_python(jitted)
            return functions[id(jitted)](*arguments, **keywords)

        # It patches the modules that a function can see, which must be both of these.
        sees_all = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        patches.callback(interpreter._patch_lang(sees_all).restore)
        for target, members in (
            (JITFunction, {"__call__": call_in_python}),
            (tl.tensor, {"__index__": lambda x: int(x.handle.data.item())}),
            (interpreter, {"_get_np_dtype": _numpy_dtype}),
            (_BUILDER, _builder_patches(memory)),
        ):
            patches.enter_context(mock.patch.multiple(target, create=True, **members))
        pointers = [_scalar(x.address, pointer_type(x.layout)) for x in memory.buffers]
        arguments = step.arguments(pointers)
        arguments |= {k: _scalar(arguments[k], name) for k, name in step.scalar_types().items()}
        _BUILDER.set_grid_dim(*step.grid)
        for program in itertools.product(*map(range, step.grid)):
            _BUILDER.set_grid_idx(*program)
            step.function(**arguments)


def interpret(schedule: Schedule, inputs: Sequence[Array]) -> list[Array]:
    memory = _Memory(schedule, inputs)
    for step in schedule.steps:
        for position in step.zeroed:
            memory.zero(position)
        try:
            _execute(step, memory)
        except StrayAccessError as error:
            line = failing_line(error)
            place = f", at {line.quoted()}" if line else ""
            raise StrayAccessError(f"in {step.name}, {error}{place}") from None
        except Exception as error:
            raise LaunchError(f"in {step.name}, {described(error)}") from error
    for at, _ in schedule.filled():
        if not schedule.slots[at].is_residual:
            memory.buffers[at].check_written(memory.written[memory.buffers[at]])
    return [memory.buffers[at].array.astype(layout.dtype) for at, layout in schedule.filled()]
