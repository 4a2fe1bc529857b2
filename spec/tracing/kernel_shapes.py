"""Real shapes that a kernel's function takes, for trying the kernel out."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.shapes import Arguments
from isolayer.spec.ir.sizes import (
    RELATIONS,
    Condition,
    Dim,
    Extent,
    IntArgument,
    Rank,
    Size,
    evaluate,
)
from isolayer.spec.tracing.kernel_forms import KernelForm

Shapes: TypeAlias = dict[str, Any]  # by operand: a shape, or an int for a size
Label: TypeAlias = tuple[str, int]  # of an open size: its name, and its place if that is `...`

_SMALL = 3
_MOST_REPAIRS = 64
_NEAREST = {"==": 0, "<=": 0, ">=": 0, "<": -1, ">": 1, "!=": 1}  # offsets that meet a relation


class ShapeSearch:
    """It starts from the sizes of the form's first call, and repairs each limit that they break."""

    def __init__(self, form: KernelForm) -> None:
        self._form, self._ranks = form, dict[str, int]()
        self._usual: dict[Label, int] = {(name, 0): n for name, n in form.usual_sizes.items()}
        self.usual = self.shapes({})

    def labels(self, operand: str) -> list[Label | int]:
        """One for each axis. A size that the form fixes is its number."""
        pattern = dict(self._form.operands)[operand]
        if pattern is None:
            return [(operand, 0)]
        labels: list[Label | int] = []
        for entry in pattern.entries:
            if isinstance(entry, int):
                labels.append(entry)
            else:
                count = self._ranks.get(entry, 1) if is_group(entry) else 1
                labels += [(entry, place) for place in range(count)]
        return labels

    def open_labels(self) -> list[Label]:
        every = (label for name, _ in self._form.operands for label in self.labels(name))
        return [label for label in dict.fromkeys(every) if not isinstance(label, int)]

    def shapes(self, wishes: Mapping[Label, int], are_small: bool = False) -> Shapes | None:
        """None if none is found. With `are_small`, the other sizes are small where they can be."""
        sizes, fixed = {**({} if are_small else self._usual), **wishes}, {*wishes}
        for _ in range(_MOST_REPAIRS):
            shapes = self._with(sizes)
            broken = next(self._broken(shapes), None)
            if broken is None:
                return shapes
            if not self._repair(broken, shapes, sizes, fixed):
                break
        return None

    def _with(self, sizes: Mapping[Label, int]) -> Shapes:
        shapes: Shapes = {}
        for name, pattern in self._form.operands:
            shape = [x if isinstance(x, int) else sizes.get(x, _SMALL) for x in self.labels(name)]
            shapes[name] = tuple(shape) if pattern else shape[0]
        return shapes

    def _broken(self, shapes: Shapes) -> Iterator[Condition]:
        conditions = [requirement.condition for requirement in self._form.graph.requirements]
        # The number of axes comes first, since the others may name an axis that is not there yet.
        for each in sorted(conditions, key=lambda each: not isinstance(_atom(each.left), Rank)):
            if not RELATIONS[each.relation](*(_value(x, shapes) for x in (each.left, each.right))):
                yield each

    def _repair(
        self, broken: Condition, shapes: Shapes, sizes: dict[Label, int], fixed: set[Label]
    ) -> bool:
        offset = _NEAREST[broken.relation]
        sides = [(broken.left, broken.right, offset), (broken.right, broken.left, -offset)]
        # A size that the call had as a number gives way last.
        for side, other, step in sorted(sides, key=lambda s: self._label(s[0]) in self._usual):
            wanted, atom = _value(other, shapes) + step, _atom(side)
            if isinstance(atom, Rank):
                pattern = dict(self._form.operands)[atom.argument]
                assert pattern
                [group] = map(str, filter(is_group, pattern.entries))
                self._ranks[group] = wanted - len(pattern.entries) + 1
                return self._ranks[group] >= 0
            if (label := self._label(side)) and label not in fixed and wanted > 0:
                sizes[label] = wanted
                fixed.update([label] if broken.relation == "==" else [])
                return True
        # Such as n % 8 == 0: each free size that the limit names moves on, as far as a multiple.
        for label in self._named_in(broken):
            if label not in fixed:
                size = sizes.get(label, _SMALL)
                sizes[label] = size + (size & -size)
                return True
        return False

    def _label(self, side: Extent) -> Label | None:
        atom = _atom(side)
        if not isinstance(atom, Dim | IntArgument):
            return None
        label = self.labels(atom.argument)[getattr(atom, "index", 0)]
        return None if isinstance(label, int) else label

    def _named_in(self, condition: Condition) -> list[Label]:
        found: list[Label | None] = []

        def note(atom: Any) -> int:
            found.append(self._label(Size.of(atom)))
            return 1

        for side in (condition.left, condition.right):
            evaluate(side, note)
        return [label for label in found if label]


def _atom(size: Extent) -> object:
    return size.atom if isinstance(size, Size) else None


def _value(size: Extent, shapes: Shapes) -> int:
    return Arguments(shapes).size(size)  # type: ignore[return-value]
