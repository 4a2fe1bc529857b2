"""Layers of one function, so that an op or a kernel can be checked by itself."""

import contextlib
import functools
import inspect
import math
import string
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from isolayer.backends.runtime.dispatch import has_part, missing_package
from isolayer.conformance.cases.case import Case
from isolayer.kernels.machinery.bound import BoundKernel, Example, LaunchError
from isolayer.kernels.machinery.examples import drawn
from isolayer.kernels.machinery.forms import bound, inputs_of
from isolayer.kernels.machinery.schedule import Schedule, Step, schedule_of
from isolayer.spec import Layer, Tensor, ops, shaped
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array
from isolayer.spec.tracing.kernel_forms import KernelForm
from isolayer.spec.tracing.kernel_shapes import Shapes, ShapeSearch

_CPU_BLOCK = 64  # a CPU part names none, so this stands for its vectors and tiles
_MOST_PROGRAMS, _MOST_ENTRIES = 300, 1 << 18  # of one trial, since the interpreter is slow


def as_layer(
    function: Callable[..., object], *shapes: str, names: Sequence[str] = string.ascii_lowercase
) -> Layer:
    def forward(self: Layer, *arrays: Tensor) -> object:
        return function(*arrays)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *names[: len(shapes)])]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return type("Function", (Layer,), {"forward": shaped(*shapes)(forward)})()


def kernel_trials(form: KernelForm) -> Iterator[tuple[Layer, Case]]:
    """A kernel by itself at the edges of its blocks, which a spec's own sizes may miss."""
    kernel = bound(form)
    for arrays, sizes in examples_of(form, kernel):
        held = [
            x.astype(np.float32) if dtypes.kind_of(x.dtype) == dtypes.FLOAT else x for x in arrays
        ]
        yield alone(form, held, sizes), Case(dict(zip(kernel.arguments, held, strict=True)))


def alone(form: KernelForm, arrays: Sequence[Array], sizes: tuple[int, ...]) -> Layer:
    """The kernel's function as a layer, for arrays of these shapes."""
    call = functools.partial(_call, form, sizes)
    return as_layer(call, *map(_pattern, arrays), names=[name for name, _ in form.operands])


def examples_of(form: KernelForm, kernel: BoundKernel) -> list[Example]:
    """A kernel that brings its own may need its values to be like them, so it gets no others."""
    if own := kernel.examples():
        return own
    examples: list[Example] = []
    for at, shapes in enumerate(_edge_shapes(form, kernel)):
        layouts, sizes = inputs_of(form, shapes)
        # Positive values keep a root or a logarithm finite, so that its gradient is judged.
        examples.append((drawn(layouts, is_positive=at % 2 == 1), sizes))
    return examples


def schedules(
    kernel: BoundKernel, form: KernelForm, shapes: Shapes, dtype: str = "float32"
) -> Iterator[Schedule]:
    """Of each pass that has a Triton part."""
    layouts, sizes = inputs_of(form, shapes, dtype)
    if kernel.definition.has("triton"):
        yield schedule_of(kernel, layouts, sizes, False)
    if kernel.definition.has("triton", backward=True):
        yield schedule_of(kernel, kernel.backward_inputs(layouts, sizes), sizes, True)


def has_triton(kernel: BoundKernel) -> bool:
    definition = kernel.definition
    return has_part(definition, "triton") and not missing_package(definition, "gpu")


def _edge_shapes(form: KernelForm, kernel: BoundKernel) -> list[Shapes]:
    """Each size in turn passes two blocks, fills one, and ends halfway. The others stay small."""
    search, found = ShapeSearch(form), list[Shapes]()

    def steps_for(shapes: Shapes) -> list[Step]:
        with contextlib.suppress(LaunchError):  # which the trial then shows
            passes = schedules(kernel, form, shapes) if has_triton(kernel) else ()
            return [step for each in passes for choices in each.choices for step in choices]
        return []

    def add(shapes: Shapes | None) -> None:
        if shapes is None or shapes in found:
            return
        layouts, sizes = inputs_of(form, shapes)
        is_small = max(x.size for x in layouts) <= _MOST_ENTRIES and not kernel.misfit(
            layouts, sizes
        )
        if is_small and all(math.prod(x.grid) <= _MOST_PROGRAMS for x in steps_for(shapes)):
            found.append(shapes)

    labels = search.open_labels()
    add(search.shapes({}, are_small=True))
    add(search.shapes(dict.fromkeys(labels, 1)))
    add(search.usual)
    numbers = (x for shapes in found for step in steps_for(shapes) for x in step.constants.values())
    blocks = {x for x in numbers if type(x) is int and x >= 8 and x & (x - 1) == 0} or {_CPU_BLOCK}
    for label in labels:
        count = len(found)
        for block in sorted(blocks, reverse=True):
            if len(found) == count:  # the largest block that is affordable along this axis
                for size in (2 * block + 1, block, 3 * block // 2):
                    add(search.shapes({label: size}, are_small=True))
        if len(found) == count:
            add(search.shapes({label: 37}, are_small=True))
    return found


def _pattern(x: Array) -> str:
    return f"{dtypes.kind_of(x.dtype)}[{' '.join(map(str, x.shape))}]"


def _call(form: KernelForm, sizes: tuple[int, ...], *arrays: Tensor) -> object:
    patterns = [pattern for _, pattern in form.operands if pattern]
    typed = (ops.astype(x, each.dtype) for x, each in zip(arrays, patterns, strict=True))
    return form.call(*typed, *sizes)
