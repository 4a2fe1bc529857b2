"""Runs one pass of a kernel on NumPy arrays: by its CPU part, or by Triton's interpreter."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.kernels.machinery.bound import (
    BoundKernel,
    Layout,
    Needed,
    Sizes,
    Slot,
    described,
    in_slots,
)
from isolayer.kernels.machinery.guards import GuardedArray
from isolayer.kernels.machinery.memory import ask_for_huge_pages
from isolayer.kernels.machinery.threads import Threads as Threads
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array

# A conformance worker sets this, so that a CPU part's stray or missing write always shows.
GUARDS_EVERY_CALL = False


def run_on_host(
    kernel: BoundKernel,
    route: str,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    sizes: Sizes,
    backward: bool,
    threads: Threads,
    is_guarded: bool = False,
    needed: Needed = None,
) -> None:
    """Fills `outputs`, though perhaps not a gradient that is not needed."""
    inputs = [np.asarray(x, order="C") for x in inputs]
    layouts = tuple([Layout(x.shape, _name_of(x.dtype)) for x in inputs])
    try:
        slots = _checked_slots(kernel, layouts, sizes, backward)
        if not any(output.size for output in outputs):
            return
        if backward and not inputs[-1].size:  # there is no result, and so no gradient
            for output in outputs:
                output[...] = 0
        elif route == "cpu":
            needed = needed or [True] * len(outputs)
            call = _CpuCall(kernel, slots, sizes, backward, threads, needed)
            is_guarded |= GUARDS_EVERY_CALL and not kernel.definition.is_verified
            (call.guarded if is_guarded else call.run)(inputs, outputs)
        else:
            from isolayer.kernels.machinery.interpreter import interpret
            from isolayer.kernels.machinery.schedule import schedule_of

            found = interpret(schedule_of(kernel, layouts, sizes, backward), inputs)
            for output, array in zip(outputs, found, strict=True):
                output[...] = array
    except Exception as error:
        which = "backward pass" if backward else "forward pass"
        given = shapes_in_words(kernel, layouts, sizes)
        subject = f"the {which} of the {kernel.name} kernel fails for {given}"
        raise SpecError(f"{subject}: {described(error)}") from error


# These two take longer than a small call's kernel.
@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


@functools.lru_cache(1024)
def _checked_slots(
    kernel: BoundKernel, layouts: tuple[Layout, ...], sizes: Sizes, backward: bool
) -> tuple[list[Slot], list[Slot]]:
    """A TensorFlow graph of unknown sizes may run a kernel before its own checks."""
    if problem := kernel.misfit(layouts[: len(kernel.arguments)], sizes):
        raise SpecError(problem)
    return kernel.slots(layouts, sizes, backward)


def shapes_in_words(kernel: BoundKernel, layouts: Sequence[Layout], sizes: Sizes) -> str:
    arrays = zip(kernel.arguments, layouts, strict=False)
    shown = [f"{name}={x.dtype}{show(x.shape)}" for name, x in arrays]
    return ", ".join([*shown, *(f"{k}={n}" for k, n in zip(kernel.sizes, sizes, strict=True))])


class _CpuCall:
    def __init__(
        self,
        kernel: BoundKernel,
        slots: tuple[list[Slot], list[Slot]],
        sizes: Sizes,
        backward: bool,
        threads: Threads,
        needed: Sequence[bool],
    ) -> None:
        self._kernel, self._sizes, self._needed = kernel, sizes, needed
        self._slots, self._filled = slots[0] + slots[1], slots[1]
        self._role, self._threads = "cpu_backward" if backward else "cpu", threads

    def _held(self, array: Array) -> np.dtype[Any]:
        """Numba has no 16-bit floats, and NumPy's are slow."""
        is_short = array.itemsize == 2 and "float" in _name_of(array.dtype)
        widens = is_short and not self._kernel.definition.cpu_takes_16_bits
        return np.dtype(np.float32) if widens else array.dtype

    def _call(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        arrays = in_slots(self._slots, [*map(read_only, inputs), *outputs])
        needed = tuple(map(bool, in_slots(self._filled, self._needed)))
        with np.errstate(all="ignore"):
            found = self._kernel.call(
                self._role, arrays, self._sizes, threads=self._threads, needed=needed
            )
        if found is not None and not any(found is output for output in outputs):
            raise SpecError(f"its `{self._role}` part returns a value. Fill `out[...] = ` instead")

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        held = [y if y.dtype == self._held(y) else np.empty(y.shape, np.float32) for y in outputs]
        for array in held:
            ask_for_huge_pages(array)
        self._call([x.astype(self._held(x), copy=False) for x in inputs], held)
        for output, array, is_needed in zip(outputs, held, self._needed, strict=True):
            if is_needed and array is not output:
                with np.errstate(over="ignore"):
                    output[...] = array

    def guarded(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        slots = [slot for slot in self._slots if slot.layout]
        pairs = zip([*inputs, *outputs], slots, strict=True)
        buffers = [
            GuardedArray(Layout(x.shape, self._held(x).name), slot.name) for x, slot in pairs
        ]
        sources, targets = buffers[: len(inputs)], buffers[len(inputs) :]
        for source, x in zip(sources, inputs, strict=True):
            source.array[...] = x
        self._call([each.array for each in sources], [each.array for each in targets])
        for buffer in buffers:
            buffer.check_bands()
        for source, x in zip(sources, inputs, strict=True):
            source.check_unchanged(x.astype(source.array.dtype))
        filled = zip(targets, slots[len(inputs) :], outputs, self._needed, strict=True)
        for target, slot, output, is_needed in filled:
            if is_needed and not slot.is_residual:
                target.check_written()
            with np.errstate(all="ignore"):
                output[...] = target.array


def read_only(array: Array) -> Array:
    """So no part can change an input, and Numba compiles for just one kind."""
    view = array.view()
    view.flags.writeable = False
    return view
