"""Each strategy and pass of our Triton kernels at a real size, by its name in `TILINGS`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from isolayer.kernels.machinery.bound import BoundKernel
from isolayer.kernels.machinery.forms import bound, inputs_of
from isolayer.kernels.machinery.schedule import Schedule, schedule_of
from isolayer.spec import Tensor, ops
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Fused
from isolayer.spec.ir.patterns import Pattern
from isolayer.spec.methods import Parameter
from isolayer.spec.ops.nn.segments import EDGE_SOFTMAX, GATHER_SUM
from isolayer.spec.ops.nn.sparse import MASKED_PRODUCT, TOP_K_PRODUCT
from isolayer.spec.tracing.kernel_forms import KernelForm, kernel_form, operands_of
from isolayer.spec.tracing.kernel_shapes import Shapes
from isolayer.spec.tracing.recorder import Recorder


class Workload(NamedTuple):
    function: Callable[..., Any]  # of ops, which calls the kernel
    shapes: list[tuple[int | None, ...]]  # with None for the size that may grow
    rows: int  # that size, in the kernel's benchmark
    last_dtype: str = dtypes.FLOAT


def _with_backward(name: str, workload: Workload) -> dict[str, Workload]:
    return {name: workload, f"{name} backward": workload}


NODES, _EDGES = 50_000, 1_000_000


def _edge_softmax(a: Tensor, b: Tensor, edges: Tensor) -> Tensor:
    return EDGE_SOFTMAX(a, edges[0], b, edges[1], edges[1], count=NODES, fill=0.0, slope=0.2)


def _gather_sum(x: Tensor, weights: Tensor, edges: Tensor) -> Tensor:
    return GATHER_SUM(x, edges[0], edges[1], weights, count=NODES, fill=0.0)


WORKLOADS = {
    **_with_backward(
        "edge_softmax",
        Workload(_edge_softmax, [(NODES, 16), (NODES, 16), (2, None)], _EDGES, dtypes.INT),
    ),
    **_with_backward(
        "gather_sum",
        Workload(_gather_sum, [(NODES, 16, 8), (None, 16, 1), (2, None)], _EDGES, dtypes.INT),
    ),
    **_with_backward(
        "grouped_matmul",
        Workload(ops.grouped_matmul, [(None, 512), (16, 512, 1024), (None,)], 8192, dtypes.INT),
    ),
    "keep_top_k short": Workload(lambda x: ops.keep_top_k(x, 8), [(None, 64)], 100_352),
    "keep_top_k wide": Workload(lambda x: ops.keep_top_k(x, 32), [(None, 4096)], 2048),
    "keep_top_k long": Workload(lambda x: ops.keep_top_k(x, 10_035), [(32, None)], 100_352),
    **_with_backward(
        "linear_cross_entropy",
        Workload(ops.linear_cross_entropy, [(None, 576), (576, 49_152), (None,)], 4096, dtypes.INT),
    ),
    **_with_backward(
        "linear_recurrence",
        Workload(lambda a, b: ops.linear_recurrence(a, b, 1), [(8, None, 256)] * 2, 2048),
    ),
    **_with_backward(
        "masked_product",
        Workload(
            lambda *arrays: MASKED_PRODUCT(*arrays, biased=True, linear=True, then="gelu"),
            [(None, 1024), (1024, 1024), (1024,), (1024, 1024)],
            64,
            dtypes.BOOL,
        ),
    ),
    "nearest_indices": Workload(lambda x: ops.nearest(x, 16), [(None, 64)], 8192),
    **_with_backward(
        "segment_softmax",
        Workload(
            functools.partial(ops.segment_softmax, count=NODES),
            [(None, 16), (None,)],
            _EDGES,
            dtypes.INT,
        ),
    ),
    **_with_backward(
        "sparse_matmul",
        Workload(
            lambda x, values, ends: ops.sparse_matmul(x, values, ends[0], ends[1], 2048),
            [(None, 2048), (400_000,), (2, 400_000)],
            256,
            dtypes.INT,
        ),
    ),
    **_with_backward(
        "spline",
        Workload(
            functools.partial(ops.spline, bound=3, inverse=True),
            [(None,), (None, 16), (None, 16), (None, 15)],
            131_072,
        ),
    ),
    **_with_backward(
        "top_k_product",
        Workload(
            lambda x, weight: TOP_K_PRODUCT(x, weight, k=32, by="value"),
            [(None, 16_384), (16_384, 512)],
            1024,
        ),
    ),
}


def traced(name: str, rows: int | None = None) -> tuple[KernelForm, Shapes]:
    """The kernel's form, and the shapes of its operands."""
    function, shapes, usual, last_dtype = WORKLOADS[name]
    kinds = [*(dtypes.FLOAT for _ in shapes[1:]), last_dtype]
    parameters = [
        Parameter(f"x{at}", Pattern(tuple(size or rows or usual for size in shape), dtype))
        for at, (shape, dtype) in enumerate(zip(shapes, kinds, strict=True))
    ]
    graph = Recorder().record(function, lambda given: function(*given.values()), parameters)
    [node] = [each for each in graph.nodes if isinstance(each, Apply | Fused) and each.op.kernel]
    form = kernel_form(node)
    assert isinstance(form, KernelForm)
    operands = zip(form.operands, operands_of(node, form), strict=True)
    return form, {key: x.type.shape if pattern else x for (key, pattern), x in operands}


def kernel_of(name: str, dtype: str = "float32") -> BoundKernel:
    return bound(traced(name)[0], dtype)


def schedule_for(name: str, dtype: str = "float32", rows: int | None = None) -> Schedule:
    form, shapes = traced(name, rows)
    kernel, (layouts, sizes) = bound(form, dtype), inputs_of(form, shapes, dtype)
    if backward := name.endswith("backward"):
        layouts = kernel.backward_inputs(layouts, sizes)
    return schedule_of(kernel, layouts, sizes, backward)
