"""Finds what tracing has unrolled, and writes it as a loop again."""

import ast
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from isolayer.backends.codegen.syntax import INDENT, is_name, unparse

_FEWEST_TURNS, _LONGEST_PERIOD = 3, 16


class Run(NamedTuple):
    """Items that repeat. One turn stands for an item by itself."""

    start: int
    period: int = 1
    turns: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns


def runs(count: int, repeats: Callable[[Run, int], bool]) -> Iterator[Run]:
    """Covers `range(count)`. `repeats(run, at)` says if that item goes on with the run."""
    start = 0
    while start < count:
        best = Run(start)
        for period in range(1, min(_LONGEST_PERIOD, (count - start) // _FEWEST_TURNS) + 1):
            end = start + period
            while end < count and repeats(Run(start, period), end):
                end += 1
            found = Run(start, period, (end - start) // period)
            if found.turns >= _FEWEST_TURNS and found.stop > best.stop:
                best = found
            if best.stop == count:
                break
        yield best
        start = best.stop


def range_of(start: int, turns: int, step: int) -> str:
    stop = start + turns * step
    bounds = [start, stop, step] if step != 1 else [start, stop] if start else [stop]
    return f"range({', '.join(map(str, bounds))})"


def shifted(counter: str, offset: int) -> str:
    return f"{counter} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else counter


def free_name(wish: str, taken: Set[str]) -> str:
    options = itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count(2)))
    return next(name for name in options if name not in taken)


class Line:
    """A statement, with the places where it picks an entry of one of the layer's lists."""

    def __init__(self, prefix: str, value: ast.expr, lengths: Mapping[str, int]) -> None:
        self.prefix, self.value = prefix, value
        self.picks: list[Any] = [node for node in ast.walk(value) if _is_pick(node, lengths)]
        self.indices: list[int] = [pick.slice.value for pick in self.picks]
        self.text = unparse(value)
        self.pattern = self.with_indices(["_" for _ in self.picks]) if self.picks else self.text

    def with_indices(self, indices: Sequence[str]) -> str:
        for pick, index in zip(self.picks, indices, strict=True):
            pick.slice = ast.Name(index)
        return unparse(self.value)


def _is_pick(node: ast.AST, lengths: Mapping[str, int]) -> bool:
    return (
        isinstance(node, ast.Subscript)
        and isinstance(node.slice, ast.Constant)
        and isinstance(node.value, ast.Attribute)
        and ast.unparse(node.value) in lengths
    )


def rolled(lines: Sequence[Line], lengths: Mapping[str, int], taken: Set[str]) -> list[str]:
    """`lengths` has those of the layer's lists, by their code, and `taken` the names in use."""

    def steps(at: int, period: int) -> list[int]:
        return [b - a for a, b in zip(lines[at - period].indices, lines[at].indices, strict=True)]

    def repeats(run: Run, at: int) -> bool:
        line, before = lines[at], lines[at - run.period]
        # The last turn may return what the others assign.
        is_last = line.prefix == "return " and before.prefix.removesuffix(" = ").isidentifier()
        if line.pattern != before.pattern or not (line.prefix == before.prefix or is_last):
            return False
        second = run.start + run.period
        if at >= second + run.period:
            return steps(at, run.period) == steps(at - run.period, run.period)
        found = {step for each in range(second, at + 1) for step in steps(each, run.period)}
        return len(found - {0}) <= 1 and (bool(found - {0}) or at < second + run.period - 1)

    if "range" in taken or not any(line.picks for line in lines):
        return [line.prefix + line.text for line in lines]
    written = []
    for run in runs(len(lines), repeats):
        body = lines[run.start : run.start + run.period]
        if run.turns == 1:
            written.append(body[0].prefix + body[0].text)
            continue
        moves = [steps(run.start + run.period + at, run.period) for at in range(run.period)]
        written += _loop(body, moves, run.turns, lengths, taken)
        if lines[run.stop - 1].prefix == "return ":
            written.append(f"return {body[-1].prefix.removesuffix(' = ')}")
    return written


def _loop(
    body: Sequence[Line],
    steps: Sequence[Sequence[int]],
    turns: int,
    lengths: Mapping[str, int],
    taken: Set[str],
) -> list[str]:
    moving = [
        (pick, index, step)
        for line, own in zip(body, steps, strict=True)
        for pick, index, step in zip(line.picks, line.indices, own, strict=True)
        if step
    ]
    (first, start, step), counter = moving[0], free_name("i", taken)
    holder = ast.unparse(first.value)
    is_one_entry = all((ast.unparse(pick.value), index) == (holder, 0) for pick, index, _ in moving)
    for line in body:
        line.with_indices([*map(str, line.indices)])
    if is_one_entry and step == 1 and turns == lengths[holder]:
        name = holder.rpartition(".")[2]
        singular = name[:-1] if name.endswith("s") and is_name(name[:-1]) else "layer"
        entry = _Entry({pick for pick, _, _ in moving}, free_name(singular, {*taken, "range"}))
        heading, values = f"for {entry.name} in {holder}:", [entry.visit(x.value) for x in body]
    else:
        for pick, index, _ in moving:
            pick.slice = ast.Name(shifted(counter, index - start))
        heading = f"for {counter} in {range_of(start, turns, step)}:"
        values = [line.value for line in body]
    pairs = zip(body, values, strict=True)
    return [heading, *(INDENT + line.prefix + unparse(value) for line, value in pairs)]


class _Entry(ast.NodeTransformer):
    """Puts a loop's variable in place of each pick of it."""

    def __init__(self, picks: Set[ast.AST], name: str) -> None:
        self._picks, self.name = picks, name

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return ast.Name(self.name) if node in self._picks else self.generic_visit(node)
