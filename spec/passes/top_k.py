"""Finds a top-k that feeds a product with a matrix, so that one kernel can do both."""

import dataclasses
from typing import Any, NamedTuple

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import AfterTopK, Apply, Call, Fused, Graph, Node, Program, Value
from isolayer.spec.ir.shapes import Arguments, same_shape
from isolayer.spec.ir.sizes import Dim, Size, same
from isolayer.spec.layer import Layer
from isolayer.spec.ops.elementwise.arithmetic import ADD
from isolayer.spec.ops.linalg import MATMUL
from isolayer.spec.ops.manipulation import RESHAPE
from isolayer.spec.ops.nn.sparse import KEEP_TOP_K, TOP_K_PRODUCT
from isolayer.spec.passes.queries import graphs_of, is_apply, matrix_of, uses_in
from isolayer.spec.passes.requirements import if_decidable
from isolayer.spec.passes.simplification import drop_dead_nodes

AFTER_OP = "_after_keep_top"  # how a method's name starts, where the top-k is no layer
_SPARSEST_DENSE = 16  # above one entry in so many, a dense product is faster
_NARROWEST_SHARED = 64  # with fewer columns, a product costs less than selecting a second time


class _Selection(NamedTuple):
    k: int
    by: str
    rank: int | None = None


def fuse_top_k(program: Program) -> None:
    for layer, graph in graphs_of(program):
        _Rewriter(program, layer).rewrite(graph)


def _width_of_product(node: Node, x: Value) -> Any:
    """If the node multiplies `x` by a matrix, the number of that matrix's rows."""
    matrix = matrix_of(node)
    return matrix.type.shape[0] if matrix and node.inputs[0] is x else None


def _fused(product: Node, x: Value, selection: _Selection) -> list[Node]:
    """In place of the product, which now takes `x` from before the selection."""
    (_, weight, *bias), [result], line = product.inputs, product.outputs, product.line
    kept, y = Value(x.type), Value(result.type) if bias else result
    select = Apply((x, selection.k), (kept,), line, KEEP_TOP_K, {"by": selection.by})
    body = Graph(nodes=[select, Apply((kept, weight), (y,), line, MATMUL, {})], results=(y,))
    arguments = {"x": x, "weight": weight, "k": selection.k, "by": selection.by}
    fused = Fused((x, weight), (y,), line, TOP_K_PRODUCT, arguments, body)
    return [fused, *(Apply((y, each), (result,), line, ADD, {}) for each in bias)]


def _is_simple(node: Node) -> bool:
    """Whether it is a plain call of a layer, from one tensor to one."""
    return (
        isinstance(node, Call)
        and node.method.name == "forward"
        and len(node.method.parameters) == len(node.inputs) == 1
        and isinstance(node.inputs[0], Value)
        and not (node.method.reads_training or node.has_effect or node.graph.returns_tuple)
    )


def _product_in(call: Call) -> Node | None:
    """The callee's product of its argument with a matrix, if nothing else there reads that."""
    if not _is_simple(call):
        return None
    [x] = call.graph.inputs.values()
    found = [node for node in call.graph.nodes if _width_of_product(node, x)]
    return found[0] if found and uses_in(call.graph)[x] == 1 else None


def _is_worth_repeating(graph: Graph, user: Node) -> bool:
    """Whether a product should make a selection again, which other nodes need too.

    It always should if those only count the entries, since then no gradient keeps them in memory.
    """
    product = _product_in(user) if isinstance(user, Call) else user
    matrix = matrix_of(product) if product else None
    if matrix is None or matrix.type.shape[1] >= _NARROWEST_SHARED:
        return matrix is not None
    reached = {user.inputs[0]}
    for node in graph.nodes:
        if node is not user and any(isinstance(x, Value) and x in reached for x in node.inputs):
            reached.update(y for y in node.outputs if dtypes.is_float(y.type.dtype))
    return reached.isdisjoint(graph.results)


def _selection_of(call: Call, width: int) -> _Selection | None:
    """What the callee keeps of each row of this width, if that is all that it does."""
    graph, [name] = call.graph, call.passed
    selects = [node for node in graph.nodes if not is_apply(node, RESHAPE)]
    if (
        len(selects) != 1
        or not isinstance(select := selects[0], Apply)
        or select.op is not KEEP_TOP_K
    ):
        return None
    x, [y] = graph.inputs[name], graph.results
    if not same_shape(x.type.shape, y.type.shape) or len(uses_in(graph)) != len(graph.nodes) + 1:
        return None
    with if_decidable():
        batch = Arguments({name: (Size.of(Dim(name, 0)), width)})  # of any number of rows
        ranked, k = batch.shape(select.inputs[0].type.shape)[-1], batch.size(select.inputs[1])
        if same(ranked, width) and isinstance(k, int):
            # A k that follows the shape, or a reshape, may mean something else for more axes.
            is_general = len(graph.nodes) == 1 and isinstance(select.inputs[1], int)
            return _Selection(k, select.attributes["by"], None if is_general else 2)
    return None


class _Rewriter:
    def __init__(self, program: Program, layer: Layer) -> None:
        self._program, self._layer = program, layer

    def rewrite(self, graph: Graph) -> None:
        selectors: dict[Value, Any] = {
            node.outputs[0]: node
            for node in graph.nodes
            if is_apply(node, KEEP_TOP_K) or _is_simple(node)
        }
        uses = uses_in(graph)
        replaced: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            x = node.inputs[0] if node.inputs else None
            first = selectors.get(x) if isinstance(x, Value) else None
            if first is None or replaced.get(first):
                continue
            is_shared = uses[node.inputs[0]] > 1
            if is_shared and (isinstance(first, Call) or not _is_worth_repeating(graph, node)):
                continue
            if isinstance(node, Call):
                new = self._into_call(first, node, is_shared)
            else:
                new = None if isinstance(first, Call) else self._within(first, node)
            # Moving the selection down to the product is safe: it reads only its operand.
            if new:
                replaced |= {node: new} if is_shared else {first: [], node: new}
        graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
        if replaced:
            drop_dead_nodes(graph)  # a selection of which each use now makes its own

    def _is_sparse(self, layer: Layer, k: Any, width: int) -> bool:
        if not isinstance(k, int):
            reason = "k is known only at run time"
        elif not 1 <= k <= width // _SPARSEST_DENSE:
            reason = f"top-k keeps {k} of {width}, and it pays only up to 1 in {_SPARSEST_DENSE}"
        else:
            return True
        self._program.unfused[layer] = {TOP_K_PRODUCT.name: reason}
        return False

    def _within(self, select: Apply, product: Node) -> list[Node] | None:
        (x, k), width = select.inputs, _width_of_product(product, select.outputs[0])
        if width is None or not self._is_sparse(self._layer, k, width):
            return None
        return _fused(product, x, _Selection(k, select.attributes["by"]))

    def _into_call(self, first: Apply | Call, second: Call, is_shared: bool) -> list[Node] | None:
        product = _product_in(second)
        if product is None or self._layer in (getattr(first, "layer", None), second.layer):
            return None
        graph, x, width = second.graph, product.inputs[0], product.inputs[1].type.shape[0]
        if isinstance(first, Call):
            prefix, selection = "_after_top", _selection_of(first, width)
        else:
            prefix, selection = AFTER_OP, _Selection(first.inputs[1], first.attributes["by"])
        if not (selection and self._is_sparse(second.layer, selection.k, width)):
            return None
        name = f"{prefix}_{selection.k}_by_{selection.by}"
        nodes = [
            n
            for old in graph.nodes
            for n in (_fused(old, x, selection) if old is product else [old])
        ]
        graphs = dict.fromkeys(second.method.graphs, dataclasses.replace(graph, nodes=nodes))
        self._program.methods[second.layer][name] = dataclasses.replace(
            second.method,
            name=name,
            doc="`forward`, and the top-k that precedes it.",
            graphs=graphs,
        )
        calls = Graph(nodes=[second] if is_shared else [first, second], results=second.outputs)
        inputs = (first.inputs[0], *(first.outputs if is_shared else ()))
        return [AfterTopK(inputs, second.outputs, second.line, calls, name, selection.rank)]
