"""Gives layers that differ only in numbers one class, with those numbers as its statics."""

from __future__ import annotations

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.syntax import INDENT, indented, is_name, literal
from isolayer.importers.statics import Family, New
from isolayer.importers.tree import Field, Method, Tree, Unit, units_in

# PyTorch's own layers, whose sizes may be equal by chance.
_AXES: dict[tuple[type, str], str] = {
    (nn.Linear, "weight"): "out_features in_features",
    (nn.Linear, "bias"): "out_features",
    (nn.Embedding, "weight"): "num_embeddings embedding_dim",
    **{(kind, "bias"): "out_channels" for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)},
    **{
        (kind, "weight"): "out_channels in_channels" + " kernel_size" * 3
        for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    },
}
# A field could hide these.
_DECLARERS = {"buffer", "child", "init", "shaped", "static", "trainable"}


class Named(NamedTuple):
    """A layer that the file makes once, since it is shared."""

    name: str


class Runs(NamedTuple):
    """A list, as its entries with how often each repeats."""

    runs: tuple[tuple[Any, int], ...]


class Keyed(NamedTuple):
    members: tuple[tuple[str, Any], ...]


def in_both_modes(method: Method) -> list[str]:
    """It branches on the mode around each run of statements that differ."""
    old, new = (_statements(method.bodies.get(x) or method.bodies[not x]) for x in (False, True))
    lines = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        evaluating, training = ([line for x in part for line in x] for part in (old[a:b], new[c:d]))
        if kind == "equal":
            lines += evaluating
        elif not training:
            lines += ["if not self.training:", *indented(evaluating)]
        elif not evaluating or training[-1].startswith("return "):
            lines += ["if self.training:", *indented(training), *evaluating]
        else:
            lines += ["if self.training:", *indented(training), "else:", *indented(evaluating)]
    return lines


def _statements(lines: Sequence[str]) -> list[tuple[str, ...]]:
    found: list[tuple[str, ...]] = []
    for line in lines:
        found.append((*found.pop(), line) if line.startswith(INDENT) else (line,))
    return found


def _height(unit: Unit) -> int:
    inner = (each for member in unit.members.values() for each, _ in units_in(member))
    return 1 + max(map(_height, inner), default=0)


def _links_in(root: Unit) -> Iterator[tuple[str, str]]:
    """Each child of the top layer that is one earlier layer again, with the code for that."""
    for name, member in root.members.items():
        codes = [code for unit, code in root.descendants() if unit is member]
        if codes[1:] == [f"self.{name}"]:
            yield name, codes[0]


class Families:
    """`declare` gives a field's tag and options, as they follow its shape."""

    def __init__(
        self,
        tree: Tree,
        taken: set[str],
        declare: Callable[[Field], tuple[str, str, str]],
        decorator: str,
        size_names: set[str],
    ) -> None:
        self._root, self._taken, self._declare = tree.root, taken, declare
        self._aliases = tree.aliases
        self._of: dict[Unit, Family] = {}
        self.classes: list[list[str]] = []
        self.shared: dict[Unit, tuple[str, str]] = {}  # its variable, and what makes it
        self.own_specs: dict[Unit, str] = {}
        self._links = dict(_links_in(self._root))
        self.decorator, self.size_names = decorator, size_names  # of the top layer's `forward`

    def write(self) -> str:
        """Children's classes come first. It gives the expression for the top layer."""
        groups: dict[Any, list[Unit]] = defaultdict(list)
        for unit in dict.fromkeys(unit for unit, _ in self._root.descendants()):
            if not unit.spec:
                groups[self._key(unit)].append(unit)
        self._groups = {unit: units for units in groups.values() for unit in units}
        return self.code([self._made(self._root)], None)

    def _key(self, unit: Unit) -> Any:
        fields = tuple((name, x.tensor.ndim, self._declare(x)) for name, x in unit.fields.items())
        methods = tuple((name, x.parameters, *in_both_modes(x)) for name, x in unit.methods.items())
        kinds = tuple(type(value) for value in unit.numbers.values())
        is_top = unit is self._root
        names = *unit.members, *unit.path_names.items()
        return type(unit.module).__name__, _height(unit), fields, methods, kinds, names, is_top

    def _made(self, member: Any) -> Any:
        if isinstance(member, dict):
            return Keyed(tuple((key, self._made(each)) for key, each in member.items()))
        if isinstance(member, list):
            grouped = itertools.groupby(map(self._made, member), repr)
            return Runs(tuple((run[0], len(run)) for run in ([*each] for _, each in grouped)))
        if member.spec:
            self._taken.add(self.own_specs.setdefault(member, free_name("_own_spec", self._taken)))
            made: Any = Named(self.own_specs[member])
        else:
            if member not in self._of:
                self._write_class(self._groups[member])
            made = self._of[member].new(member)
        if (
            member.spec
            or not member.is_shared
            or member in map(self._root.members.get, self._links)
        ):
            return made
        if member not in self.shared:
            wish = f"_{member.path.rpartition('.')[2]}"
            self._taken.add(name := free_name(wish if is_name(wish) else "_shared", self._taken))
            self.shared[member] = name, self.code([made], None)
        return Named(self.shared[member][0])

    def _write_class(self, units: list[Unit]) -> None:
        first = units[0]
        members = {
            name: [self._made(unit.members[name]) for unit in units]
            for name in first.members
            if first is not self._root or name not in self._links
        }
        wish = type(first.module).__name__
        wish = wish if is_name(wish) else "Module"
        name = next(
            x
            for x in (f"{wish}{n if n > 1 else ''}" for n in itertools.count(1))
            if x not in self._taken
        )
        self._taken.add(name)
        own = {*first.fields, *first.members, *first.methods, "training"}
        family = Family(
            name, units, own | self.size_names, getattr(self._root.module, "config", None)
        )
        self._of |= dict.fromkeys(units, family)
        fields = [self._field(family, each) for each in first.fields]
        children = []
        for member, made in members.items():
            if _is_alike(made):
                lines = [x for each in first.methods.values() for x in in_both_modes(each)]
                pick = rf'self\.{member}(\["[^"]*"\])*\[[^"]'
                family.has_fixed_depth = any(re.search(pick, x) for x in lines)
                code = self.code(made, family)
                children.append(f"{member} = child(lambda self: {code})")
            else:
                family.given[member] = made
        for member, code in self._links.items() if first is self._root else ():
            children.append(f"{member} = child(lambda self: {code})")
        methods = [*self._methods(family)]
        lines = []
        for each, (value, *_) in family.parameters().items():
            default = f"default={literal(family.defaults[each])}" if each in family.defaults else ""
            if each in family.given:
                lines.append(f"{each}: {_KINDS.get(type(value), 'Layer')}")
            else:
                lines.append(f"{each}: {type(value).__name__} = static({default})")
        paths = {"path_names": first.path_names}
        paths |= {"path_aliases": self._aliases} if first is self._root else {}
        renamed = [f"{key}: ClassVar = {_dict_code(x)}" for key, x in paths.items() if x]
        lines = [*lines, *fields, *children, *renamed, *methods] or ["pass"]
        for hidden in {*own, *family.statics} & _DECLARERS:
            lines = [re.sub(rf"(?<=[ @=]){hidden}(?=[(.])", f"isolayer.{hidden}", x) for x in lines]
        self.classes.append([f"class {name}(Layer):", *indented(lines)])

    def _field(self, family: Family, name: str) -> str:
        first, sizes = family.units[0], []
        named = _AXES.get(
            (type(first.module), name.removesuffix("_orig").removesuffix("_mask")), ""
        ).split()
        for axis in range(first.fields[name].tensor.ndim):
            values = [unit.fields[name].tensor.shape[axis] for unit in family.units]
            wish = named[axis] if named else "n"
            if wish == "kernel_size":
                sizes.append(family.setting(values, wish) or str(values[0]))
                continue
            sizes.append(family.size(values, wish, bool(named), is_own=True) or str(values[0]))
        kind, tag, options = self._declare(first.fields[name])
        return f"{name}: {kind} = {tag}({literal(' '.join(sizes))}, {options})"

    def _methods(self, family: Family) -> Iterator[str]:
        first, codes = family.units[0], []
        for at, (hint, _) in enumerate(first.numbers):
            values = [[*unit.numbers.values()][at] for unit in family.units]
            is_size = hint == "size"
            name = family.size(values, "") if is_size else family.setting(values, hint, is_own=True)
            codes.append(f"self.{name}" if name else f"({literal(values[0])})")
        for name, method in first.methods.items():
            yield from [self.decorator] if first is self._root and name == "forward" else []
            yield f"def {name}({', '.join(['self', *method.parameters])}):"
            yield from indented(with_numbers(in_both_modes(method), codes))

    def code(
        self, made: Sequence[Any], family: Family | None, hint: str = "", is_size: bool = False
    ) -> str:
        """One expression for what each of a family's layers holds at some place."""
        first = made[0]
        if isinstance(first, Named):
            return first.name
        if isinstance(first, Keyed):
            columns = zip(*(x.members for x in made), strict=True)
            pairs = (f"{literal(x[0][0])}: {self.code([y for _, y in x], family)}" for x in columns)
            return f"{{{', '.join(pairs)}}}"
        if isinstance(first, Runs):
            columns = zip(*(x.runs for x in made), strict=True)
            return self._list(
                [
                    (self.code([x for x, _ in runs], family), [n for _, n in runs])
                    for runs in columns
                ],
                family,
            )
        if isinstance(first, New):
            inner = next(each for each in self._of.values() if each.name == first.name)
            items, is_positional = [], first.name != getattr(self._of.get(self._root), "name", None)
            for column in zip(*(x.arguments for x in made), strict=True):
                name, values = column[0][0], [x for _, x in column]
                if all(x == inner.defaults.get(name) for x in values):
                    is_positional = False
                    continue
                if family and name in inner.counts:
                    own = family.count(values)
                    code = f"self.{own}" if own else literal(values[0])
                else:
                    code = self.code(values, family, name, inner.is_size(name))
                    if family and name in inner.by_author and code.isdigit():
                        code = f"self.{family.authors_size(values, name)}"
                is_plain = code == f"self.{name}" or not (
                    name in inner.defaults or name in inner.given
                )
                is_positional &= is_plain
                items.append(code if is_positional else f"{name}={code}")
            return f"{first.name}({', '.join(items)})"
        name = None
        if family and is_size:
            name = family.size(made, hint if len({*made}) > 1 else "")
        elif family:
            name = family.setting(made, hint)
        return f"self.{name}" if name else literal(first)

    def _list(self, runs: list[tuple[str, list[int]]], family: Family | None) -> str:
        items = []
        for code, counts in runs:
            name = family and {*counts} != {1} and family.count(counts)
            loop = f"{code} for _ in range({f'self.{name}' if name else counts[0]})"
            items.append(code if {*counts} == {1} else f"*({loop})" if len(runs) > 1 else loop)
        return f"[{', '.join(items)}]"


_KINDS = {Runs: "list", Keyed: "dict"}


def _dict_code(texts: Mapping[str, str]) -> str:
    return f"{{{', '.join(f'{literal(key)}: {literal(text)}' for key, text in texts.items())}}}"


def with_numbers(lines: Sequence[str], codes: Sequence[str]) -> list[str]:
    """Texts in quotes stay as they are."""
    pattern = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?<![\w.])_(\d+)_\b""")
    return [
        pattern.sub(lambda found: codes[int(found[1])] if found[1] else found[0], x) for x in lines
    ]


def _is_alike(made: Sequence[Any]) -> bool:
    """Whether they differ only in numbers. A shared layer is always handed in."""
    first = made[0]
    if isinstance(first, int | float):
        return True
    if isinstance(first, Named) or any(type(each) is not type(first) for each in made):
        return False
    labels: list[Any]
    if isinstance(first, Runs):
        labels, parts = [len(x.runs) for x in made], [[y for y, _ in x.runs] for x in made]
    else:
        labels = [(x[:-1], *(key for key, _ in x[-1])) for x in made]
        parts = [[y for _, y in x[-1]] for x in made]
    return len({*labels}) == 1 and all(map(_is_alike, zip(*parts, strict=True)))
