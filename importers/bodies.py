"""Writes one call of a module as the body of a method."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.statements import Statement, Variable, render
from isolayer.backends.codegen.syntax import Binding, expression, fill, is_name, literal
from isolayer.importers import operators, private
from isolayer.importers.calls import Call, Graph, is_tensor, problem_at
from isolayer.importers.examples import tensors_in
from isolayer.importers.limits import Limits
from isolayer.importers.operands import Array, UntranslatableError, Use, last_axis
from isolayer.importers.problems import ON_VALUES, Frame, Problem, frames_of, untranslated
from isolayer.importers.rehearsal import Parameters
from isolayer.importers.sizes import UnknownSizeError, code_of
from isolayer.importers.tidying import tidied, with_loops, with_shapes_named
from isolayer.importers.tree import Method, Unit, lists_in

# Such an argument says what the code means, and is no setting that equal layers could differ in.
_STRUCTURAL = {"dim", "dims", "directions", "time_axis", "ord", "correction", "exponent"}
_NARROW = torch.uint8, torch.int8, torch.int16  # which wrap around, where a spec's ints do not
_WRAPPING = {"add", "sub", "rsub", "mul", "neg", "pow", "abs", "bitwise_not", "_to_copy", "copy"}
_WRAPPING |= {"bitwise_left_shift", "__lshift__"}
_WISHES = {"arange": "positions"}


@dataclass
class Context:
    """What all the bodies of one mode share."""

    graph: Graph
    training: bool
    limits: Limits
    parameters: Parameters
    translations: Mapping[Any, Callable[..., Any]]
    taken: frozenset[str]  # the file's global names
    rates: Mapping[Node, float]  # of the operators that drop out in training only
    problems: list[Problem] = field(default_factory=list)


class Held(NamedTuple):
    code: Binding
    is_last: bool = False


def dtype_code(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    if dtype.is_floating_point:
        return "float" if dtype == torch.float32 else literal(str(dtype).removeprefix("torch."))
    return "bool" if dtype == torch.bool else "int"


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(map(private.expression_of, node.meta["val"].shape))


def array_code(tensor: torch.Tensor) -> str:
    """With the fewest digits that give the same floats."""
    array = tensor.detach().numpy()
    return literal((array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist())


class Body:
    def __init__(self, context: Context, call: Call) -> None:
        self._context, self._graph, self._call, self._unit = context, context.graph, call, call.unit
        self.statements: list[Statement] = []
        self.variables: list[Variable] = []  # its parameters
        self.held: dict[Node, Held] = {}
        self._moved: dict[Node, Binding] = {}  # in the other layout
        self._named: set[Variable] = set()  # by the author
        self._assigning: set[Variable] = set()  # the results of calls that change buffers
        self._sizes: dict[Any, Binding] = {}
        self._given_sizes: dict[Any, Variable] = {}
        code = inspect.unwrap(type(call.module).forward).__code__
        self._lines = {Frame(code.co_filename, line) for *_, line in code.co_lines() if line}

    def take(self, node: Node, code: Binding, is_last: bool = False) -> None:
        self.held[node], shape = Held(code, is_last), shape_of(node)
        for dim, size in enumerate(shape):
            axis = last_axis(dim, len(shape)) if is_last else dim
            if not isinstance(known := self._context.limits.settled(size), int):
                self._sizes.setdefault(
                    known, functools.partial(fill, f"x.shape[{axis}]", {"x": code})
                )

    def run(self) -> None:
        for step in self._call.steps:
            frame = self._frame(step)
            found = re.match(r"([\w, ]+?) [-+*/]?= ", frame.text) if frame else None
            names = found[1].split(", ") if found else []
            if isinstance(step, Call):
                self._inner_call(step, names)
            elif step.target is not operator.getitem:
                self._operator(step, names)
        for name, node in self._call.assigns.items():
            code = fill(f"self.{name}.assign(new)", {"new": self.tensor(node)})
            self.statements.append(Statement(code, has_effect=True))

    def lines(self, result: ast.expr) -> list[str]:
        members = self._unit.members.items()
        lengths = dict(x for name, member in members for x in lists_in(member, f"self.{name}"))
        statements = _needed(
            [*self.statements, Statement(result, prefix="return ")], self._assigning
        )
        lines = render(with_shapes_named(statements), self.variables, self._context.taken, lengths)
        return with_loops(lines, lengths, self._context.taken)

    def _frame(self, step: Node | Call) -> Frame | None:
        node = [*step.nodes()][-1] if isinstance(step, Call) else step
        return next((frame for frame in frames_of(node) if frame in self._lines), None)

    def _find(self, node: Node) -> Held:
        if node in self._graph.literals:
            values = self._graph.literals[node]
            code = f"ops.asarray({array_code(values)}, {dtype_code(values.dtype)})"
            if not values.numel():
                code = f"ops.zeros({tuple(values.shape)}, {dtype_code(values.dtype)})"
        elif node not in self.held:
            unit, name = self._graph.fields[node]
            code = f"{self._call.reach[unit]}.{name}"
        else:
            return self.held[node]
        return Held(lambda: expression(code))

    def tensor(self, node: Node, last_of: int = 0) -> Binding:
        """In PyTorch's layout; or to broadcast against so many axes with the channels last."""
        held, count = self._find(node), node.meta["val"].ndim
        if held.is_last and count < last_of:
            held = Held(self.tensor(node))
        if count == 0 or held.is_last == bool(last_of):
            return held.code
        if count < last_of:
            moved = "ops.moveaxis(x, 0, -1)" if count == last_of - 1 else "x[..., None]"
            return lambda: fill(moved, {"x": held.code})
        if node not in self._moved:
            moved = "ops.moveaxis(x, -1, 1)" if held.is_last else "ops.moveaxis(x, 1, -1)"
            variable = self._moved[node] = Variable(getattr(held.code, "name", "x"))
            self.statements.append(Statement(fill(moved, {"x": held.code}), (variable,)))
        return self._moved[node]

    def size(self, size: Any, of_arguments: bool = False) -> ast.expr:
        size = self._context.limits.settled(size)
        known = (x for x in self._sizes if isinstance(x, sympy.Symbol) or not of_arguments)
        names = {each: f"size_{at}" for at, each in enumerate(known)}
        try:
            return fill(code_of(size, names), {name: self._sizes[x] for x, name in names.items()})
        except UnknownSizeError:
            if self._call is self._graph.root:
                if of_arguments or not size.free_symbols <= self._context.limits.example.keys():
                    raise
                self._context.limits.fix([size])  # a spec's sizes have no such function
                return self.size(size)
        taken = {each.name for each in self.variables} | self._context.taken
        variable = self._sizes[size] = self._given_sizes[size] = Variable(free_name("size", taken))
        self.variables.append(variable)
        return variable()

    def _inner_call(self, call: Call, names: Sequence[str]) -> None:
        takes, gives = self._graph.crossings(call)
        body, arguments = Body(self._context, call), []
        for node, name in zip(takes, self._parameter_names(call, takes), strict=True):
            is_last = self._find(node).is_last or node in self._graph.wants_last
            arguments.append(self.tensor(node, node.meta["val"].ndim * is_last))
            if (
                isinstance(x := arguments[-1], Variable)
                and x not in {*self._named, *self.variables}
                and name != "x"
                and not x.is_wanted
            ):
                x.name = name
            if isinstance(x, Variable) and self._call.reach[call.unit].endswith("]"):
                x.is_wanted |= (
                    not body.variables
                )  # so that the first turn of a loop is like the rest
            body.variables.append(Variable(name))
            body.take(node, body.variables[-1], is_last)
        body.run()
        # A call that only assigns gives its input back, since each method needs a result.
        results = [body.held[node].code() for node in gives] or [body.variables[0]()]
        lines = body.lines(results[0] if len(results) == 1 else ast.Tuple(results))
        sizes = body._given_sizes
        signature = tuple(x.name + ": int" * (x in sizes.values()) for x in body.variables)
        method = add_method(call.unit, call.module, signature, lines, self._context.training)
        callee = self._call.access(call) + ("" if method == "forward" else f".{method}")
        code = ast.Call(expression(callee), [*(x() for x in arguments), *map(self.size, sizes)], [])
        # The calls of a list's entries keep their names, so that they can become a loop.
        is_listed = callee.endswith("]")
        wishes = [getattr(body.held[node].code, "name", "x") for node in gives]
        if gives and takes and (is_listed or len(gives) == 1):
            wishes[-1] = _inherited(arguments[0], takes[0], gives[-1])
        is_handed_on = (
            is_listed and takes and len(gives) == 1 and takes[0].users.keys() <= {*call.nodes()}
        )
        names = names[:1] if len(wishes) == 1 else names  # the others are not used
        targets = self._targets(wishes, [] if is_handed_on else names, is_listed)
        is_ordered = any(each.unit in self._graph.ordered for each in call.calls())
        self.statements.append(Statement(code, targets, has_effect=not gives or is_ordered))
        self._assigning.update(targets if any(x.assigns for x in call.calls()) else ())
        for node, target in zip(gives, targets, strict=True):
            self.take(node, target, body.held[node].is_last)

    def _targets(
        self, wishes: Sequence[str], names: Sequence[str], is_wanted: bool = False
    ) -> tuple[Variable, ...]:
        """The author's names, if there are as many."""
        if len(names) == len(wishes) and all(is_name(name) and name != "_" for name in names):
            self._named.update(targets := [Variable(_legible(name), is_wanted) for name in names])
            return tuple(targets)
        return tuple(Variable(wish, is_wanted) for wish in wishes)

    def _parameter_names(self, call: Call, takes: Sequence[Node]) -> list[str]:
        """Those of the module's `forward`, where a tensor of that shape was passed for one."""
        unused, names = [*self._context.parameters.get(call.module, ())], list[str]()
        for node in takes:
            own = (
                getattr(self._find(node).code, "name", None)
                or self._graph.fields.get(node, (0, "x"))[1]
            )
            shape = [sympy.sympify(n).subs(self._context.limits.example) for n in shape_of(node)]
            fitting = [
                x for x in unused if [*x[1][1:]] == shape[1:] and x[2] == node.meta["val"].dtype
            ]
            if found := [x for x in fitting if x[0] == own] or fitting or unused[: not names]:
                unused.remove(found[0])
                own = found[0][0]
            names.append(free_name(_legible(own), {*names, *self._context.taken}))
        return names

    def _operator(self, node: Node, names: Sequence[str]) -> None:
        parts: dict[Any, Node] = {
            x.args[1]: x
            for x in node.users
            if x.target is operator.getitem and x in self._graph.live
        }
        is_several = not isinstance(node.meta["val"], torch.Tensor)
        try:
            use = self._use(node, parts)
            code = self._translated(node, use)
            if use.fixed:
                self._context.limits.fix(use.fixed)
        except (UntranslatableError, UnknownSizeError) as error:
            text = str(error) if str(error) == ON_VALUES else untranslated(node.target, str(error))
            self._context.problems.append(problem_at(node, text))
            for result in parts.values() if is_several else [node]:
                self.held[result] = Held(Variable("unknown"))
            return
        indices = use.gives or range(len(use.results))
        nodes = [parts.get(at) for at in indices] if is_several else [node]
        for index in use.indices if isinstance(use.indices, list) else ():
            if index and isinstance(variable := self._find(index.node).code, Variable):
                variable.is_wanted = True  # or one line would take them all
        first = next((x for x in node.all_input_nodes if x in self.held), None)
        wish = (
            _inherited(self.held[first].code, first, node) if first else _WISHES.get(use.name, "x")
        )
        if len(nodes) == 1 < len(names):  # a step of some function, which gives several results
            is_apt = wish in names or (first and self.held[first].code in self.variables)
            names = [] if is_apt else names[:1]
        if isinstance(code, ast.Name) and hasattr(code, "variable") and nodes[0]:
            targets: tuple[Variable, ...] = (code.variable,)
            if targets[0] not in {*self._named, *self.variables}:
                targets[0].name = self._targets([targets[0].name], names)[0].name
        else:
            wishes = [wish, *(f"{wish}_{at}" for at in indices[1:])]
            if "batch_norm" in use.name and len(wishes) == 3:
                wishes[1:] = "mean", "variance"
            targets = self._targets(wishes, names)
            self.statements.append(Statement(code, targets, is_several and not use.gives))
        for each, target in zip(nodes, targets, strict=True):
            if each:
                self.take(each, target, use.gives_last and each.meta["val"].ndim > 2)

    def _array(self, node: Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        shape = tuple(self._context.limits.settled(private.expression_of(n)) for n in value.shape)
        self._check_known(*shape)
        return Array(node, shape, value.dtype, node in self.held and self.held[node].is_last)

    def _check_known(self, *sizes: Any) -> None:
        symbols = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
        if symbols - self._context.limits.example.keys():
            raise UntranslatableError(ON_VALUES)

    def _given(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self._given, value)]
        if not isinstance(value, Node):
            return value
        if is_tensor(value):
            return self._array(value, value.meta["val"])
        self._check_known(size := private.expression_of(value.meta.get("val")))
        return self._context.limits.settled(size)

    def _use(self, node: Node, parts: Mapping[int, Node]) -> Use:
        if not hasattr(node.target, "overloadpacket"):
            raise UntranslatableError
        declared = private.schema_of(node.target).arguments
        given = private.arguments_of(node.target, node.args, node.kwargs)
        tensors = [name for name, x in given.items() if isinstance(x, Node) and is_tensor(x)]
        first = next((name for name in ("self", "input", *tensors) if name in given), None)
        arguments = {"x" if name == first else name: self._given(x) for name, x in given.items()}
        values = node.meta["val"]
        values = [values] if isinstance(values, torch.Tensor) else values
        use = Use(arguments, [self._array(node, y) for y in values], {*parts})
        use.name, use.arguments = str(node.target).split(".")[1], [*arguments]
        use.wants_last = node in self._graph.wants_last
        use.has_gradient = not self._graph.with_gradient.isdisjoint(node.all_input_nodes)
        use.training_rate = self._context.rates.get(node)
        use.keywords = [x.name for x in declared if x.kwarg_only]
        return use

    def _translated(self, node: Node, use: Use) -> ast.expr:
        own = self._context.translations
        name = operators.name_in_table(node.target)
        if function := own.get(node.target) or own.get(
            getattr(node.target, "overloadpacket", None)
        ):
            items = (f"{x}={x}" if x in use.keywords else x for x in use.arguments)
            template = f"{function.__name__}({', '.join(items)})"
        elif node.target is torch.ops.isolayer.stand_in.default:
            template, use.gives = self._stand_in(use), [*range(len(use.results))]
        elif name is None:
            raise UntranslatableError
        else:
            entry = operators.TABLE[name]
            template = entry if isinstance(entry, str) else entry(use)
            tensors = {
                key: x for key, x in vars(use).items() if isinstance(x, Array) and key != "result"
            }
            if name in operators.ELEMENTWISE and any(
                x.is_last and x.ndim == use.result.ndim for x in tensors.values()
            ):
                use.with_channels_last(*tensors)
                use.rank = use.result.ndim
            if name in _WRAPPING and use.result.dtype in _NARROW:
                low, count = torch.iinfo(use.result.dtype).min, 256**use.result.dtype.itemsize
                template = (
                    f"(({template}) + {-low}) % {count} - {-low}"
                    if low
                    else f"({template}) % {count}"
                )
        given = vars(use) | {"DTYPE": use.result.dtype, "SHAPE": [*use.result.shape]}
        bindings = {key: lambda key=key: self._code(key, given[key], use) for key in given}
        return tidied(fill(template, bindings, drops_off=not function))

    def _stand_in(self, use: Use) -> str:
        found = [
            code for unit, code in self._call.reach.items() if unit.spec and unit.path == use.path
        ]
        if not found:
            raise UntranslatableError(f"{use.path} is called from outside its ancestors")
        return f"{found[0]}({', '.join(f'given_{at}' for at in use.spread('given'))})"

    def _code(self, name: str, value: Any, use: Use) -> ast.expr:
        if isinstance(value, Array):
            return self.tensor(value.node, (use.rank or value.ndim) * (name in use.last))()
        if isinstance(value, list):
            kind = ast.List if value and isinstance(value[0], Array) else ast.Tuple
            return kind([self._code(name, entry, use) for entry in value])
        if isinstance(value, sympy.Basic):
            return self.size(value)
        if name == "dropout" and use.training_rate:
            rate = self._unit.number(name, use.training_rate)
            return expression(f"{rate} if self.training else 0")
        if isinstance(value, torch.dtype):
            return expression(dtype_code(value))
        is_size = name.lower() in ("size", "shape")
        if (
            type(value) in (int, float)
            and name not in _STRUCTURAL
            and not (is_size and value in (1, -1))
        ):
            return ast.Name(self._unit.number("size" if is_size else name, value))
        if not isinstance(value, int | float | str | None):
            raise UntranslatableError(f"its argument {name} is {value!r}")
        return expression(literal(value))


def _inherited(code: Binding, operand: Node, result: Node) -> str:
    """A result takes its operand's name, unless one has floats and the other not."""
    kinds = {
        x.is_floating_point() for node in (operand, result) for x in tensors_in(node.meta["val"])
    }
    return re.sub(r"_\d+$", "", getattr(code, "name", "x")) if len(kinds) == 1 else "x"


def _needed(statements: list[Statement], wanted: set[Variable]) -> list[Statement]:
    """A translation may ignore an operand, as that of `copy` does."""
    kept, used = [], {*wanted}
    for statement in reversed(statements):
        if statement.has_effect or not statement.targets or used.intersection(statement.targets):
            kept.append(statement)
            used.update(variable for _, variable in statement.references())
    return kept[::-1]


def _legible(name: str) -> str:
    """Linters object to these."""
    return {"input": "x", "l": "y", "I": "y", "O": "y"}.get(name, name)


def add_method(
    unit: Unit,
    module: torch.nn.Module,
    parameters: tuple[str, ...],
    lines: list[str],
    training: bool,
) -> str:
    """The name of the method that has this body in this mode."""
    fitting = {name: x for name, x in unit.methods.items() if x.parameters == parameters}
    same = (name for name, x in fitting.items() if x.bodies.get(training) == lines)
    free = (name for name, x in fitting.items() if training not in x.bodies)
    if (name := next(same, None) or next(free, None)) is None:
        kind = type(module).__name__.lower()
        is_other = type(module) is not type(unit.module) and is_name(kind) and unit.methods
        taken = {*unit.methods, *unit.fields, *unit.members}
        name = free_name(f"as_{kind}" if is_other else "forward", taken)
        unit.methods[name] = Method(parameters, {})
    unit.methods[name].bodies[training] = lines
    return name
