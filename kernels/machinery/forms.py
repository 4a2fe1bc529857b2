"""A kernel that is bound to a traced form, for tools that run it with no generated file."""

import pkgutil
from typing import Any

from isolayer.kernels.machinery.bound import BoundKernel, Layout
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import fits
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.kernel import Definition, Kernel, definition_of
from isolayer.spec.passes.requirements import broken_limit
from isolayer.spec.tracing.kernel_forms import KernelForm
from isolayer.spec.tracing.kernel_shapes import Shapes


def definition_for(form: KernelForm) -> Definition:
    if isinstance(form.kernel, Kernel):
        return definition_of(form.kernel)
    try:
        kernel = pkgutil.resolve_name(form.kernel)
    except (ImportError, AttributeError, ValueError) as error:
        raise SpecError(f"the parts of {form.name} are not at {form.kernel}: {error}") from error
    if not isinstance(kernel, Kernel):
        raise SpecError(f"{form.kernel} is {kernel!r}. Make it an isolayer.kernels.Kernel.")
    return definition_of(kernel)


def bound(form: KernelForm, float_dtype: str = "float32") -> BoundKernel:
    """For a model of this float, with PyTorch's ints."""

    def named(operands: tuple[Any, ...]) -> Shapes:
        pairs = zip(form.operands, operands, strict=True)
        return {name: getattr(x, "shape", x) for (name, _), x in pairs}

    def fit(*operands: Any) -> bool:
        shapes, names = named(operands), dict[str, Any]()
        patterns = [(shapes[name], each.entries) for name, each in form.operands if each]
        if not all(fits(shape, entries, names) for shape, entries in patterns):
            return False
        return not broken_limit(form.graph, Arguments(shapes))

    def results(*operands: Any) -> list[tuple[Any, ...]]:
        given, types = Arguments(named(operands)), (y.type for y in form.graph.results)
        return [(given.shape(y.shape), dtypes.held_as(y.dtype, float_dtype)) for y in types]

    arguments = [name for name, pattern in form.operands if pattern]
    sizes = [name for name, pattern in form.operands if not pattern]
    options = dict(form.attributes)
    return BoundKernel(definition_for(form), arguments, sizes, fit, results, options, form.absent)


def inputs_of(
    form: KernelForm, shapes: Shapes, float_dtype: str = "float32"
) -> tuple[tuple[Layout, ...], tuple[int, ...]]:
    """The arguments' layouts, and the sizes."""
    held = {name: dtypes.held_as(x.dtype, float_dtype) for name, x in form.operands if x}
    layouts = (Layout(shapes[k], "int64" if x == dtypes.INT else x) for k, x in held.items())
    return tuple(layouts), tuple(size for name, size in shapes.items() if name not in held)
