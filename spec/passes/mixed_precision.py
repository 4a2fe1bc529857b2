"""Runs the products of a program in its compute dtype.

Each product gets its own casts, and gives the model's float again. So no other node changes, and
the gradients of a value that feeds several products are summed in that float.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import (
    Apply,
    ControlFlow,
    CustomGradient,
    Fused,
    Graph,
    Node,
    Program,
    Value,
)
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.record import ASTYPE, Op
from isolayer.spec.passes.queries import graphs_of

_PRODUCTS = ("matmul", "einsum", "conv", "conv_transpose")
_FUSED_PRODUCTS = ("attention", "masked_product")
_KERNELS = ("isolayer.kernels.grouped_matmul:kernel", "isolayer.kernels.sparse_matmul:kernel")
WITH_BIAS = ("linear", "conv_with_bias")  # fused ops whose sum is no part of the product


def is_product(op: Op | FusedOp, types: Iterable[TensorType]) -> bool:
    """Whether it follows the compute dtype, for operands of these types."""
    floats = [each.dtype for each in types if dtypes.is_float(each.dtype)]
    if len(floats) < 2 or any(dtype != dtypes.FLOAT for dtype in floats):
        return False
    if isinstance(op, Op):
        return op.name in _PRODUCTS and not op.is_users
    return op.name in _FUSED_PRODUCTS or (isinstance(op.kernel, str) and op.kernel in _KERNELS)


def part_biases(program: Program) -> None:
    for graph in _graphs_and_bodies(program):
        graph.nodes = [part for node in graph.nodes for part in _parts(node)]


def _parts(node: Node) -> Sequence[Node]:
    has_bias = isinstance(node, Fused) and node.op.name in WITH_BIAS
    if has_bias and node.outputs[0].type.dtype == dtypes.FLOAT:
        return node.bodies[0].nodes
    return [node]


def cast_products(program: Program, compute: str) -> None:
    for graph in _graphs_and_bodies(program):
        graph.nodes = _with_casts(graph.nodes, compute)


def _graphs_and_bodies(program: Program) -> list[Graph]:
    """Not those of fused ops: a kernel's parts take the dtypes that its function does."""
    graphs = [graph for _, graph in graphs_of(program)]
    for graph in graphs:  # it grows
        holders = (node for node in graph.nodes if isinstance(node, ControlFlow | CustomGradient))
        graphs += [body for node in holders for body in node.bodies]
    return graphs


def _with_casts(nodes: Sequence[Node], compute: str) -> list[Node]:
    rewritten: list[Node] = []
    for node in nodes:
        types = (x.type for x in node.inputs if isinstance(x, Value))
        if isinstance(node, Apply | Fused) and is_product(node.op, types):
            rewritten += _between_casts(node, compute)
        else:
            rewritten.append(node)
    return rewritten


def _between_casts(node: Apply | Fused, compute: str) -> list[Node]:
    floats = (x for x in node.inputs if isinstance(x, Value) and x.type.dtype == dtypes.FLOAT)
    narrow = {x: Value(TensorType(x.type.shape, compute)) for x in floats}
    [result] = node.outputs
    rounded = Value(TensorType(result.type.shape, compute))

    def operand(x: Any) -> Any:
        return narrow.get(x, x) if isinstance(x, Value) else x

    def cast(x: Value, y: Value) -> Apply:
        return Apply((x,), (y,), node.line, ASTYPE, {"dtype": y.type.dtype})

    new = dataclasses.replace(node, inputs=tuple(map(operand, node.inputs)), outputs=(rounded,))
    if isinstance(new, Fused):
        new.arguments = {name: operand(x) for name, x in new.arguments.items()}
        # For a backend with no call for it. Only the products in here round, and not a softmax.
        parts = [*_with_casts(new.body.nodes, compute), cast(result, rounded)]
        new.body = dataclasses.replace(new.body, nodes=parts, results=(rounded,))
    return [*(cast(x, y) for x, y in narrow.items()), new, cast(rounded, result)]
