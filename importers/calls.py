"""Sorts a captured graph's nodes into the calls of modules that made them."""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from isolayer.importers.capture import PREFIX, Captured
from isolayer.importers.examples import tensors_in
from isolayer.importers.operators import WANTS_CHANNELS_LAST, name_in_table
from isolayer.importers.private import expression_of, tree_leaves
from isolayer.importers.problems import Problem, authors_frame, frames_of
from isolayer.importers.tree import Field, Tree, Unit, fingerprint
from isolayer.spec.ir.values import join

MOST_LITERALS = 32  # entries of an array that is written out


@dataclass(eq=False)
class Call:
    unit: Unit
    key: str
    module: torch.nn.Module
    name: str = ""  # the last part of its path
    steps: list[Node | Call] = field(default_factory=list)
    assigns: dict[str, Node] = field(default_factory=dict)  # by buffer

    @functools.cached_property
    def reach(self) -> dict[Unit, str]:
        """The expression for each layer that its code can use: the shortest."""
        found = sorted(self.unit.descendants(), key=lambda pair: -pair[1].count("."))
        return dict(found)

    def access(self, inner: Call) -> str:
        """A shared layer goes by the name that the author called it by."""
        codes = (code for unit, code in self.unit.descendants() if unit is inner.unit)
        own = (x for x in codes if re.findall(r"\w+", x)[-1] == inner.name)
        return next(own, self.reach[inner.unit]) if inner.unit.is_shared else self.reach[inner.unit]

    def calls(self) -> Iterator[Call]:
        yield self
        for step in self.steps:
            yield from step.calls() if isinstance(step, Call) else ()

    def nodes(self) -> Iterator[Node]:
        for step in self.steps:
            yield from step.nodes() if isinstance(step, Call) else [step]


def is_tensor(node: Node) -> bool:
    """Or several. The others are sizes, which each method works out from what it has."""
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def path_of(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix(PREFIX).lstrip(".") if paths else ""


def problem_at(node: Node, text: str) -> Problem:
    return Problem(path_of(node), authors_frame(frames_of(node)), text)


class Graph:
    """One mode's program."""

    def __init__(self, captured: Captured, tree: Tree) -> None:
        program, self.outline, self.equal_sizes, assignments = captured
        self._tree = tree
        self.fields: dict[Node, tuple[Unit, str]] = {}
        self.literals: dict[Node, torch.Tensor] = {}
        self.root = Call(tree.root, "", tree.root.module)
        self.problems: list[Problem] = []
        self.attributes: set[tuple[torch.nn.Module, str]] = set()  # that it reads
        nodes, signature = [*program.graph.nodes], program.graph_signature
        given = [*zip(nodes, signature.input_specs, strict=False)]
        self.arguments = [x for x, spec in given if spec.kind.name == "USER_INPUT" and is_tensor(x)]
        ends = [*zip(nodes[-1].args[0], signature.output_specs, strict=True)]
        self.results = [node for node, spec in ends if spec.kind.name == "USER_OUTPUT"]
        del self.results[
            len([x for x in tree_leaves(self.outline) if x is not None]) :
        ]  # the marks
        changes = {spec.target: node for node, spec in ends if spec.kind.name == "BUFFER_MUTATION"}
        for node, spec in ends:
            if spec.kind.name == "PARAMETER_MUTATION":
                name = spec.target.removeprefix(f"{PREFIX}.")
                text = f"it changes the parameter {name}. Move that to the training step."
                self.problems.append(problem_at(node, text))
            elif spec.kind.name == "USER_INPUT_MUTATION":
                tree.notes.append("the module writes to an argument, which the spec leaves alone.")
        self.with_gradient = _with_gradient(nodes, [x for x, spec in given if _may_train(spec)])
        self.live = _needed([*self.results, *changes.values(), *assignments])
        self._calls: dict[Node, Call] = {}
        for node in nodes:
            if node in self.live and node.op == "call_function" and is_tensor(node):
                self._place(node)
        for node, spec in given:
            if node in self.live and spec.kind.name != "USER_INPUT":
                self._find_field(node, spec.target, program)
        counts = Counter(call.unit for call in self.root.calls())
        # Each call of these may read what the last has assigned.
        self.ordered = {
            x for x, n in counts.items() if n > 1 and any(map(_is_buffer, x.fields.values()))
        }
        self.touched = {*self.fields.values()}
        order = {node: at for at, node in enumerate(nodes)}
        for target, node in sorted(changes.items(), key=lambda pair: order[pair[1]]):
            self._assign(target, node)
        for node in assignments:
            self._assign_in(self._calls[node], self.fields[node.all_input_nodes[-1]], node)
        wanting = (x for x in self.live if name_in_table(x.target) in WANTS_CHANNELS_LAST)
        self.wants_last = {node.args[0] for node in wanting if _is_batch_of_images(node)}

    def _module(self, path: str) -> Any:
        return functools.reduce(getattr, path.split(".")[1:], self._tree.root.module)

    def _place(self, node: Node) -> None:
        call, stack = self.root, node.meta.get("nn_module_stack", {})
        if node.target is operator.getitem:
            call, stack = self._calls[node.all_input_nodes[0]], {}
        for key, (path, _) in stack.items():
            module = self._module(path if path.startswith(f"{PREFIX}.") else "")
            unit = self._tree.units.get(module)
            # A container, and a module that is not a descendant, is written out in its caller.
            if not unit or unit is call.unit or unit not in call.reach or unit.spec:
                continue
            last = call.steps[-1] if call.steps else None
            if not (isinstance(last, Call) and last.key == key):
                call.steps.append(last := Call(unit, key, module, path.rpartition(".")[2]))
            call = last
        call.steps.append(node)
        self._calls[node] = call

    def _find_field(self, node: Node, target: str, program: ExportedProgram) -> None:
        owner, _, name = target.rpartition(".")
        module = self._module(owner)
        tensor = getattr(module, name, None)
        if name in vars(module):  # pruning's
            tensor = getattr(module, f"{name}_orig", tensor)
        if not isinstance(tensor, torch.Tensor):
            self._add_constant(node, program.constants[target])
            return
        self.attributes.add((module, name))
        if id(tensor) not in self._tree.places and self._follows_a_parameter(tensor):
            text = f"{name} was worked out from a parameter once. Work it out in `forward`."
            self.problems.append(problem_at(next(iter(node.users)), text))
        if id(tensor) not in self._tree.places:
            unit = self._tree.units.get(module, self._tree.root)
            name = self._tree.add_buffer(unit, name, tensor)
            self._tree.notes.append(
                f"{join(unit.path, name)} is only an attribute. It has become a buffer, which "
                "moves with the model, and is not saved."
            )
        self.fields[node] = self._tree.places[id(tensor)]

    def _follows_a_parameter(self, tensor: torch.Tensor) -> bool:
        memory = {x.data_ptr() for x in self._tree.root.module.parameters() if x.numel()}
        return bool(tensor.grad_fn) or tensor.data_ptr() in memory

    def _add_constant(self, node: Node, tensor: torch.Tensor) -> None:
        if tensor.numel() <= MOST_LITERALS:
            self.literals[node] = tensor
            return
        unit = self._calls[next(x for x in node.users if x in self._calls)].unit
        own = (name for name, each in unit.fields.items() if not each.is_saved)
        name = next(
            (x for x in own if fingerprint(unit.fields[x].tensor) == fingerprint(tensor)), None
        )
        if name is None:
            name = self._tree.add_buffer(unit, "constant", tensor)
        self.fields[node] = unit, name

    def _assign(self, target: str, node: Node) -> None:
        unit, name = self._tree.places[id(self._module(target))]
        own = [call for call in self.root.calls() if call.unit is unit]
        order = {each: at for at, each in enumerate(self.root.nodes())}
        last = max(map(order.__getitem__, own[-1].nodes()), default=-1) if own else -2
        self._assign_in(own[-1] if order.get(node, -1) <= last else None, (unit, name), node)

    def _assign_in(self, call: Call | None, place: tuple[Unit, str], node: Node) -> None:
        unit, name = place
        self.touched.add(place)
        if call and call.unit is unit:
            call.assigns[name] = node
        else:
            text = f"it changes {unit.path_of(name)}. Move that into its own layer."
            self.problems.append(problem_at(node, text))

    def sizes(self) -> Iterator[Any]:
        """Those that depend on the arguments."""
        values = (x for node in self.live for x in tree_leaves(node.meta.get("val")))
        sizes = (expression_of(n) for x in values for n in getattr(x, "shape", [x]))
        return iter(sorted({n for n in sizes if getattr(n, "args", None)}, key=str))

    def crossings(self, call: Call) -> tuple[list[Node], list[Node]]:
        """The tensors that a call takes from outside, and those that it gives."""
        own, inner = dict.fromkeys(call.nodes()), {*call.calls()}
        used = [x for node in own for x in node.all_input_nodes]
        used += [x for each in call.calls() for x in each.assigns.values()]
        takes = [
            x
            for x in dict.fromkeys(used)
            if is_tensor(x) and x not in own and x not in self.literals
            if x not in self.fields or self.fields[x][0] not in call.reach
        ]
        outside = {*self.results}
        outside.update(
            x for each in self.root.calls() if each not in inner for x in each.assigns.values()
        )
        gives = [
            node
            for node in own
            if node in outside or any(x in self._calls and x not in own for x in node.users)
        ]
        return takes, gives


def rates_in(evaluating: Graph, training: Graph) -> dict[Node, float]:
    """The dropout of attention and of recurrent layers, so that one line serves both modes."""

    def found(graph: Graph) -> list[tuple[Node, Any]]:
        places = {"scaled_dot_product_attention": 4, "recurrent": 6}
        nodes = ((x, places.get(name_in_table(x.target) or "")) for x in graph.root.nodes())
        return [(node, [*node.args[at:], 0.0][0]) for node, at in nodes if at]

    usual, special = found(evaluating), found(training)
    pairs = zip(usual, special, strict=True) if len(usual) == len(special) else ()
    return {node: rate for (a, off), (b, rate) in pairs if rate and not off for node in (a, b)}


def _is_buffer(each: Field) -> bool:
    return not isinstance(each.tensor, torch.nn.Parameter)


def _may_train(given: Any) -> bool:
    return given.kind.name in ("USER_INPUT", "PARAMETER")


def _with_gradient(nodes: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    """Those in which a gradient could flow, and would need stopping."""
    found: set[Node] = set()
    for node in nodes:
        dtypes = [x.dtype for x in tensors_in(node.meta.get("val"))]
        is_float = any(x.is_floating_point or x.is_complex for x in dtypes)
        is_reached = node in sources or not found.isdisjoint(node.all_input_nodes)
        if is_float and is_reached and name_in_table(node.target) != "detach":
            found.add(node)
    return found


def _needed(ends: list[Node]) -> set[Node]:
    found, pending = set(), [*ends]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_batch_of_images(node: Node) -> bool:
    name = name_in_table(node.target) or ""
    count = next((int(digit) for digit in name if digit.isdigit()), 1)
    return node.all_input_nodes[0].meta["val"].ndim >= count + 2
