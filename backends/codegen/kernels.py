"""Prints a kernel's plain form, under the decorator that tells the runtime about the kernel."""

import ast
import dataclasses
import inspect
from collections.abc import Iterator

from isolayer.backends.codegen.body import Body
from isolayer.backends.codegen.scope import FileScope
from isolayer.backends.codegen.syntax import indented, literal
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import group_position, is_group
from isolayer.spec.ir.graph import Apply, Fused, Graph, Value
from isolayer.spec.ir.shapes import Dims, fold
from isolayer.spec.ir.sizes import Axes, Rank, Size
from isolayer.spec.ops.record import ASTYPE
from isolayer.spec.tracing.kernel_forms import KernelForm, is_derived
from isolayer.spec.tracing.kernel_shapes import ShapeSearch


def plain_function(name: str, form: KernelForm, file: FileScope) -> ast.stmt:
    tensor, names = file.dialect.tensor_type, [name for name, _ in form.operands]
    if taken := {*names} & {*file.imports, "self"}:
        raise SpecError(f"the kernel {form.name} has a parameter {min(taken)!r}. Rename it.")
    # Each caller has the requirements too.
    graph = dataclasses.replace(form.graph, requirements=[], nest=None)
    graph.returns_tuple = len(graph.results) > 1
    try:
        body = Body(graph, names, file, None).lines()
    except SpecError as error:
        raise SpecError(f"the kernel {form.name}: {error}") from None
    signature = ", ".join(
        f"{key}: {tensor if pattern else 'int'}" for key, pattern in form.operands
    )
    result = ", ".join(tensor for _ in graph.results)
    summary = (
        inspect.getdoc(form.source) or f"The plain form of the {form.name} kernel."
    ).partition("\n\n")[0]
    lines = [
        f"def {name}({signature}) -> {f'tuple[{result}]' if graph.returns_tuple else result}:",
        *indented([literal(summary), *body]),
    ]
    if file.has_kernels:
        lines.insert(0, f"@iso.kernel({', '.join(_description(form, file))})")
    return ast.parse("\n".join(lines)).body[0]


def _description(form: KernelForm, file: FileScope) -> Iterator[str]:
    place, beside = file.place_of(form.kernel)
    heading = f"lambda {', '.join(name for name, _ in form.operands)}:"
    results = (f"({_shape(y.type.shape)}, {_dtypes(y, form.graph)})" for y in form.graph.results)
    yield literal(place)
    if beside:
        yield f"file={literal(beside)}"
    yield f"fits={heading} {' and '.join(dict.fromkeys(_conditions(form))) or True}"
    yield f"results={heading} [{', '.join(results)}]"
    if form.attributes:
        yield f"options={{{', '.join(f'{literal(k)}: {literal(x)}' for k, x in form.attributes)}}}"
    if form.absent:
        yield f"absent={literal([*form.absent])}"
    if is_derived(form.op) and (shapes := ShapeSearch(form).usual):
        yield f"probe={literal([*shapes.values()])}"
    used = (node.op.name for node in form.graph.all_nodes() if isinstance(node, Apply | Fused))
    if file.dialect.autocast_ops.intersection(used):
        yield "follows_autocast=True"


def _code(size: object) -> str:
    """A size's `repr` is Python, over the operands' names."""
    return repr(size).replace("prod(", "math.prod(")


def _shape(shape: Dims) -> str:
    shape = fold(shape)
    if len(shape) == 1 and isinstance(shape[0], Axes):
        return _code(shape[0])
    sizes = [f"*{_code(size)}" if isinstance(size, Axes) else _code(size) for size in shape]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def _conditions(form: KernelForm) -> Iterator[str]:
    """The numbers of axes come first, so that the rest may index the shapes."""
    patterns = [(name, pattern.entries) for name, pattern in form.operands if pattern]
    limits = [requirement.condition for requirement in form.graph.requirements]
    for name, entries in patterns:
        if group_position(entries) is None:
            yield f"{name}.ndim == {len(entries)}"
        elif len(entries) > 1:
            yield f"{name}.ndim >= {len(entries) - 1}"
    is_rank = [isinstance(each.left, Size) and isinstance(each.left.atom, Rank) for each in limits]
    yield from (_code(each) for each, first in zip(limits, is_rank, strict=True) if first)
    firsts: dict[object, str] = {}
    for name, entries in patterns:
        at = group_position(entries)
        for index, entry in enumerate(entries):
            own = f"{name}.shape[{index if at is None or index < at else index - len(entries)}]"
            own = repr(Axes(name, index, len(entries) - 1 - index)) if is_group(entry) else own
            other = entry if isinstance(entry, int) else firsts.setdefault(entry, own)
            if other != own:
                yield f"{own} == {other}"
    yield from map(_code, limits)


def _dtypes(result: Value, graph: Graph) -> str:
    """Under autocast the arguments' floats may differ, and the result has their promotion."""
    dtype = str(result.type.dtype)
    if dtype not in (dtypes.FLOAT, dtypes.WIDE):
        return literal(dtype)
    floats = {name: x for name, x in graph.inputs.items() if x.type.dtype in (dtype, dtypes.FLOAT)}
    sources = {result}
    for node in reversed([*graph.all_nodes()]):
        if sources.intersection(node.outputs):
            is_cast = isinstance(node, Apply) and node.op is ASTYPE
            given = [*floats.values()][:1] if is_cast else node.inputs
            sources.update(x for x in given if isinstance(x, Value) and x.type.dtype != dtypes.BOOL)
    names = [name for name, x in floats.items() if x in sources] or [*floats][:1]
    least = ['"float32"'] if dtype == dtypes.WIDE else []
    return ", ".join([*(f"{name}.dtype" for name in names), *least])
