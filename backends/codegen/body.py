"""Prints one graph as the body of a function."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from isolayer.backends.codegen import nests
from isolayer.backends.codegen.control_flow import NestedGraphs
from isolayer.backends.codegen.expressions import Names
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.statements import Statement, render
from isolayer.backends.codegen.syntax import Binding, expression, fill, literal, unparse
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import (
    AfterTopK,
    Apply,
    AssociativeScan,
    Boundary,
    Call,
    Cond,
    Constant,
    CustomGradient,
    Draw,
    Fused,
    Graph,
    Load,
    Node,
    Requirement,
    Scan,
    Store,
    Value,
    While,
)
from isolayer.spec.ir.sizes import (
    Atom,
    Extent,
    Size,
    evaluate,
)
from isolayer.spec.ops.record import Spelling, overflows_half
from isolayer.spec.passes.checkpoints import Recomputed, with_checkpoints
from isolayer.spec.passes.headroom import with_headroom
from isolayer.spec.passes.in_place import Reload, StoreAt, Updated, updated_buffers, with_updates
from isolayer.spec.passes.recomputation import unrepeatable
from isolayer.spec.passes.simplification import live_nodes
from isolayer.spec.structure import structure_of
from isolayer.spec.tracing.kernel_forms import KernelForm, kernel_form, operands_of

# What to call a result that the spec gave no name.
_NOUNS = {
    "total": "add sum cumsum",
    "difference": "subtract",
    "product": "multiply matmul linear einsum prod",
    "ratio": "divide",
    "chosen": "where",
    "mean": "mean",
    "largest": "max maximum",
    "least": "min minimum",
    "part": "index",
    "joined": "concat",
    "converted": "astype",
    "filled": "full",
    "positions": "arange",
    "key": "random.key",
}
_NOUN_OF = {op: noun for noun, ops in _NOUNS.items() for op in ops.split()}


def _noun(node: Apply | Fused) -> str:
    if node.outputs[0].type.dtype == dtypes.BOOL:
        return "flags"
    return _NOUN_OF.get(node.op.name, "out")


def _text(code: str) -> Binding:
    return lambda: expression(code)


def _without_autocast(code: Any) -> ast.Call:
    """The operands are computed first, and so under autocast."""
    if isinstance(code, ast.BinOp):  # a @ b
        code = ast.Call(expression("torch.matmul"), [code.left, code.right], [])
    return ast.Call(expression("iso.without_autocast"), [code.func, *code.args], code.keywords)


class Body(NestedGraphs):
    def __init__(
        self, graph: Graph, arguments: Names, file: FileScope, scope: LayerScope | None
    ) -> None:
        super().__init__(graph, arguments, file, scope)
        self._wishes = {}
        self._attributes: set[Value] = set()  # which are read wherever they are used
        self._rewritten: set[Graph] = set()  # parts of a graph that has had its passes
        # A second pass needs the old values, so such a method neither borrows nor writes in place.
        self._has_checkpoints = any(isinstance(node, Boundary) for node in graph.nodes)

    def lines(self) -> list[str]:
        for requirement in self._graph.requirements:
            self._require(requirement)
        self._guard_inlined()
        self._run(self._graph)
        lengths = self._layer_scope.lengths if self._layer_scope else {}
        return render(
            self._statements, [*self._arguments.values()], self._file.taken_names, lengths
        )

    def _guard_inlined(self) -> None:
        for layer in self._graph.inlined:
            child, made_as = self._scope.access(layer), self._scope.class_of(layer)
            arguments = [ast.Name("self"), expression(child), ast.Name(made_as)]
            self._statements.append(
                Statement(ast.Call(expression("iso.check_inlined"), arguments, []))
            )
        for layer in () if self._dialect.mode_is_argument else self._graph.borrowed_modes:
            code = f"iso.check_mode(self, {self._scope.access(layer)})"
            self._statements.append(Statement(expression(code)))

    def _run(self, graph: Graph) -> None:
        nodes = graph.nodes if graph in self._rewritten else self._for_printing(graph)
        for at, node in enumerate(nodes):
            if graph is self._graph:  # a branch or a loop gets what it uses as a whole
                self._protect(node, nodes, at)
            self._node(node)
            self._follow_views(node)
        results = [self._result(value) for value in graph.results]
        result = ast.Tuple(results) if graph.returns_tuple else results[0]
        if graph.nest:
            result = nests.built(graph.nest, results, self._file, self._dialect.named_result)
            if (self._fields | self._fenced).isdisjoint(graph.results):
                result = self._as_received(graph.nest, graph.results) or result
        self._statements.append(Statement(result, prefix="return "))

    def _for_printing(self, graph: Graph) -> list[Node]:
        in_place = self._dialect.writes_in_place and not self._has_checkpoints
        nodes = with_updates(graph.nodes, graph.results, in_place)
        nodes = live_nodes(self._unfused(with_headroom(nodes)), graph.results)
        return with_checkpoints(nodes, graph.results, self._is_attribute)

    def _is_attribute(self, node: Node) -> bool:
        if isinstance(node, Load):
            return (node.layer, node.field) not in self._scope.assigned
        return isinstance(node, Constant) and self._layer_scope is not None

    def _unfused(self, nodes: Sequence[Node]) -> list[Node]:
        """With its parts in place of each fused op that this backend has no call for."""
        kept = []
        for node in nodes:
            has_no_call = isinstance(node, Fused) and self._dialect.backend not in node.op.spellings
            if isinstance(node, Fused) and has_no_call and not self._kernel_form(node):
                kept += self._unfused(node.body.nodes)
            else:
                kept.append(node)
        return kept

    def _kernel_form(self, node: Node) -> KernelForm | None:
        """A plain form is written out whole, but for an op that has no other spelling."""
        form = kernel_form(node) if self._layer_scope or isinstance(node, Apply) else None
        return form if isinstance(form, KernelForm) else None

    def _result(self, value: Value) -> ast.expr:
        spelling = self._dialect.read_as_result if value in self._fields else "field"
        spelling = f"iso.fenced({spelling})" if value in self._fenced else spelling
        return fill(spelling, {"field": self._bindings[value]})

    def _require(self, requirement: Requirement) -> None:
        (condition, message), mentioned = requirement, {}

        def mention(atom: Atom) -> Extent:
            name = getattr(atom, "axes", atom).argument  # type: ignore[union-attr]
            mentioned[self._arguments[name].name] = self._arguments[name]
            return Size.of(atom)

        evaluate(condition.left, mention)
        evaluate(condition.right, mention)
        sides = {"a": lambda: self._size(condition.left), "b": lambda: self._size(condition.right)}
        test = fill(f"a {condition.relation} b", sides)
        call = ast.Call(
            expression("iso.require"),
            [ast.Name("self"), test, ast.Constant(message)],
            [ast.keyword(name, variable()) for name, variable in mentioned.items()],
        )
        self._statements.append(Statement(call))

    def _node(self, node: Node) -> None:
        if self._is_attribute(node):
            self._attributes.update(node.outputs)
        if isinstance(node, Apply | Fused) and (form := self._kernel_form(node)):
            self._define(node, self._kernel_call(node, form), _noun(node), len(node.outputs) > 1)
        elif isinstance(node, Apply):
            self._define(node, self._apply(node), _noun(node))
        elif isinstance(node, Fused):
            call = self._spelled(node, node.op.spellings[self._dialect.backend], {}, node.arguments)
            self._define(node, call, _noun(node), node.body.returns_tuple)
        elif isinstance(node, Scan):
            self._scan(node)
        elif isinstance(node, While):
            self._while_loop(node)
        elif isinstance(node, Cond):
            self._cond(node)
        elif isinstance(node, AssociativeScan):
            self._associative_scan(node)
        elif isinstance(node, CustomGradient):
            self._custom_gradient(node)
        elif isinstance(node, Call):
            self._receive(node, self._call(node), self._wishes)
        elif isinstance(node, Recomputed):
            self._checkpoint(node)
        elif isinstance(node, AfterTopK):
            self._define(node, self._after_top_k(node), "hidden")
        elif isinstance(node, Load):
            self._load(node, node.outputs[0])
        elif isinstance(node, Reload):
            self._load(node.load, node.outputs[0])
        elif isinstance(node, StoreAt):
            self._store_at(node)
        elif isinstance(node, Updated):
            self._define(node, self._updated(node), "updated")
        elif isinstance(node, Store):
            self._store(node)
        elif isinstance(node, Constant) and not self._layer_scope:
            names = {"values": _text(literal(node.array.tolist()))}
            constant = fill(self._dialect.array, names | self._context(node.outputs[0].type.dtype))
            self._define(node, constant, "constant")
        elif isinstance(node, Constant):
            [value] = node.outputs
            self._read(value, f"self.{self._scope.constant_name(node)}", is_buffer=True)

    def _checkpoint(self, node: Recomputed) -> None:
        start, first = expression("iso.checkpoint"), node.body.nodes[0]
        if isinstance(first, Call) and len(node.body.nodes) == 1:
            call, layer = self._call(first), self._scope.access(first.layer)
            owner = [] if unparse(call.func) == layer else [expression(layer)]
            call.func = ast.Call(start, [call.func, *owner], [])
            self._receive(first, call, self._wishes)
            self._follow_views(first)
            return
        named = [*self._arguments.values(), *self._atoms.values()]
        tensors = (x for x in node.inputs if x not in self._attributes)
        passed = [x for x in tensors if self._bindings[x] not in named]
        inputs = {str(at): x for at, x in enumerate(passed)}
        self._rewritten.add(body := dataclasses.replace(node.body, inputs=inputs))
        function = self._function("recomputed", body, ["hidden"] * len(passed))
        # It captures nothing, since its second pass may be traced into another graph.
        captured = [*filter(function.captured().__contains__, named)]
        function.arguments[:0] = captured
        callee = ast.Call(start, [function.variable(), ast.Name("self")], [])
        call = ast.Call(callee, [*(each() for each in captured), *map(self._any, passed)], [])
        self._define(node, call, "hidden", body.returns_tuple, (function,))

    def _read(self, value: Value, code: str, is_buffer: bool, is_frozen: bool = False) -> None:
        is_guarded = is_buffer and dtypes.is_float(value.type.dtype)
        spelling = self._dialect.read_float_buffer if is_guarded else "field"
        if is_guarded and is_frozen:
            spelling = self._dialect.read_frozen or spelling
        names = {"field": _text(code), "path": lambda: ast.Constant(code.removeprefix("self."))}
        self._bindings[value] = lambda: fill(spelling, names)
        self._fields.add(value)

    def _load(self, node: Load, value: Value) -> None:
        may_borrow = self._dialect.view_ops and not self._has_checkpoints
        if may_borrow and (node.layer, node.field) in updated_buffers(self._scope.program):
            self._borrow(node, value)
            return
        field = structure_of(node.layer).arrays[node.field]
        is_frozen = (node.layer, node.field) in self._scope.program.frozen
        code = f"{self._scope.access(node.layer)}.{node.field}"
        self._read(value, code, field.role == "buffer", is_frozen)
        if (node.layer, node.field) in self._scope.assigned:
            self._fields.remove(value)
            spelling = self._if_once(node, self._dialect.snapshot_once) or self._dialect.snapshot
            names = {"layer": _text(self._scope.access(node.layer)), "field": self._bindings[value]}
            self._rebind(value, fill(spelling, names), node.field)

    def _if_once(self, node: Load | Store, spelling: str | None) -> str | None:
        return spelling if spelling and node in unrepeatable(self._scope.program) else None

    def _store(self, node: Store) -> None:
        layer, dialect = self._scope.access(node.layer), self._dialect
        names = {"layer": _text(layer), "field": _text(f"{layer}.{node.field}")}
        spelling = self._if_once(node, dialect.assign_once) or dialect.assign
        code = fill(spelling, {**names, "value": self._bindings[node.inputs[0]]})
        if isinstance(code, ast.Assign):
            prefix = f"{unparse(code.targets[0])} = "
            self._statements.append(Statement(code.value, has_effect=True, prefix=prefix))
        else:
            self._statements.append(Statement(code, has_effect=True))

    def _kernel_call(self, node: Apply | Fused, form: KernelForm) -> ast.expr:
        function = ast.Name(self._file.plain_function(form))
        takes_kernel = self._file.has_kernels and self._layer_scope
        layer = [ast.keyword("layer", ast.Name("self"))] if takes_kernel else []
        call = ast.Call(function, [*map(self._any, operands_of(node, form))], layer)
        return _without_autocast(call) if self._names_its_dtype(node) else call

    def _after_top_k(self, node: AfterTopK) -> ast.expr:
        layers = [call.layer for call in node.calls.nodes if isinstance(call, Call)]
        pairs: list[ast.expr] = [
            ast.Tuple([expression(self._scope.access(each)), ast.Name(self._scope.class_of(each))])
            for each in layers
        ]
        if len(layers) == 1:  # the top-k is an op, which runs only if the layer is called as usual
            first = node.calls.nodes[0]
            if isinstance(first, Apply) and (form := self._kernel_form(first)):
                kept = self._kernel_call(first, form)
            else:
                kept = self._any(node.inputs[1])
            pairs.insert(0, ast.Lambda(ast.arguments([], [], None, [], [], None, []), kept))
        rank = [ast.keyword("rank", ast.Constant(node.rank))] if node.rank else []
        arguments = [self._any(node.inputs[0]), *pairs, ast.Constant(node.fused)]
        return ast.Call(expression("iso.after_top_k"), arguments, rank)

    def _apply(self, node: Apply) -> ast.expr:
        op, backend = node.op, self._dialect.backend
        spelling = self._dialect.spellings.get(op.name) or op.spellings.get(backend)
        if spelling is None:
            raise SpecError(
                f'the op {op.name} has no spelling for {backend!r}. Give it one: {backend}="...".'
            )
        operands = dict(zip(op.operands, node.inputs, strict=True))
        return self._spelled(node, spelling, operands, node.attributes, op.operands)

    def _spelled(
        self,
        node: Node,
        spelling: Spelling,
        operands: Mapping[str, Any],
        attributes: Mapping[str, Any],
        kinds: Mapping[str, str] | None = None,
    ) -> ast.expr:
        dialect, given, kinds = self._dialect, {**operands, **attributes}, kinds or {}
        # Promotion has given the operands beside a number the dtype that the number should have.
        tensors = [x for k, x in operands.items() if isinstance(x, Value) and kinds[k] != "bool"]
        peer = (tensors or node.outputs)[-1]

        def as_given(name: str) -> ast.expr:
            return self._any(given[name])

        def number(name: str, spelling: str) -> ast.expr:
            names = {**self._context(peer.type.dtype), "number": lambda: as_given(name)}
            return fill(spelling, names)

        def as_tensor(name: str) -> ast.expr:
            x = given[name]
            if isinstance(x, Value):
                return as_given(name)
            if isinstance(x, Size):
                return number(name, dialect.size_as_scalar)
            is_large = overflows_half(x) and dtypes.is_float(peer.type.dtype)
            return number(name, (is_large and dialect.large_scalar) or dialect.scalar)

        def operand(name: str) -> ast.expr:
            is_number = isinstance(given[name], Size) and kinds.get(name, "size") != "size"
            return number(name, dialect.size_as_operand) if is_number else as_given(name)

        bindings: dict[str, Binding] = {
            **self._context(node.outputs[0].type.dtype),
            **{name: functools.partial(operand, name) for name in given},
        }
        if isinstance(node, Draw):
            bindings["LAYER"] = _text(self._scope.access(node.layer))
        if not isinstance(spelling, str):
            types = {name: x.type if isinstance(x, Value) else x for name, x in given.items()}
            spelling = spelling(*map(types.get, operands), **{k: types[k] for k in attributes})
        drops_off = not isinstance(node, Apply) or not node.op.is_users
        if not self._names_its_dtype(node):
            return fill(spelling, bindings, drops_off, tensor=as_tensor, number=as_given)
        if drops_off:
            return _without_autocast(fill(spelling, bindings, tensor=as_tensor, number=as_given))
        # A user's spelling may be any expression, so it becomes a function of its operands.
        outer = {name: binding for name, binding in bindings.items() if name not in operands}
        function = fill(f"lambda {', '.join(operands)}: ({spelling})", outer, drops_off)
        return _without_autocast(ast.Call(function, [*map(as_given, operands)], []))

    def _names_its_dtype(self, node: Node) -> bool:
        """Whether autocast could change this op's dtype, although that is not the model's own."""
        ops = self._dialect.autocast_ops
        if not ops or not isinstance(node, Apply | Fused):
            return False
        is_cast = node.op.name in ops or (isinstance(node, Apply) and node.op.is_users)
        given = {x.type.dtype for x in node.inputs if isinstance(x, Value)}
        return is_cast and not given.isdisjoint({dtypes.WIDE, *dtypes.NAMED_FLOATS})
