"""Reads Triton's intermediate code for two faults that no small run shows."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from isolayer.spec.errors import Line

_VALUE = r"%[\w.$#-]+"
_SHORT_FLOAT = re.compile(r"(?:: |x)b?f16\b>?$")
_SAME_NUMBER = ("splat", "broadcast", "expand_dims", "reshape", "trans", "extsi", "extui", "trunci")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": lambda a, b: a // (b or 1),
    "remsi": lambda a, b: a % (b or 1),
    "minsi": min,
    "maxsi": max,
    "shli": lambda a, b: a << min(max(b, 0), 64),
}


class _Instruction(NamedTuple):
    result: str
    name: str  # without its dialect
    operands: list[str]
    text: str  # all that follows the name
    line: Line | None


def _instructions(code: str) -> Iterator[_Instruction]:
    places = dict(re.findall(r"^(#loc\w*) = loc\((.*)\)$", code, re.MULTILINE))

    def lines_of(place: str) -> Iterator[Line]:
        """From the innermost call on."""
        for found in re.finditer(r'#loc\w*|"([^"]+)":(\d+)', place):
            if found[1]:
                yield Line(found[1], int(found[2]))
            else:
                yield from lines_of(places.get(found[0], ""))

    for row in code.splitlines():
        row, _, place = row.strip().partition(" loc(")
        if found := re.fullmatch(rf'(?:({_VALUE})(?::\d+)? = )?"?\w+\.(\w+)"?(.*)', row):
            users = (each for each in lines_of(place) if "/triton/language/" not in each.file)
            operands = re.findall(_VALUE, found[3])
            yield _Instruction(found[1] or "", found[2], operands, found[3], next(users, None))


class Fault(NamedTuple):
    line: Line | None


def wrapped_offset(code: str, grid: tuple[int, int, int]) -> Fault | None:
    """Where a 32-bit number overflows on its way into a pointer.

    It follows the last lane of the last program in the last turn of each loop, as far as that
    depends on no array.
    """
    numbers: dict[str, int] = {}
    wrapped: dict[str, Fault] = {}
    for each in _instructions(code):
        numbers.pop(each.result, None)
        wrapped.pop(each.result, None)
        given = [numbers[name] for name in each.operands if name in numbers]
        fault = next((wrapped[name] for name in each.operands if name in wrapped), None)
        if each.name == "addptr" and fault:
            return fault
        if each.name == "for":
            counter, *bounds = each.operands[:4]
            numbers.pop(counter, None)
            if all(name in numbers for name in bounds):
                first, end, step = (numbers[name] for name in bounds)
                numbers[counter] = first + (end - 1 - first) // (step or 1) * step
        elif (number := _number(each, given, grid)) is not None:
            numbers[each.result] = number
            if re.search(r"i32>?$", each.text) and not -(2**31) <= number < 2**31:
                fault = fault or Fault(each.line)
        if fault and (each.name in _ARITHMETIC or each.name in _SAME_NUMBER):
            wrapped[each.result] = fault
    return None


def _number(each: _Instruction, given: list[int], grid: tuple[int, int, int]) -> int | None:
    if each.name == "constant" and (found := re.match(r" (?:dense<)?(-?\d+)>? :", each.text)):
        return int(found[1])
    if each.name in ("get_program_id", "get_num_programs"):
        count = grid["xyz".index(each.text.split()[0])]
        return count - 1 if each.name == "get_program_id" else count
    if each.name == "make_range":
        return int(re.findall(r"end = (\d+)", each.text)[0]) - 1
    if each.name in _SAME_NUMBER and given:
        return given[0]
    return _ARITHMETIC[each.name](*given) if each.name in _ARITHMETIC and given[1:] else None


def sum_in_16_bits(code: str) -> Fault | None:
    """Where a reduction, a product of matrices, an atomic or a loop adds up 16-bit floats."""
    carried: set[str] = set()  # from a loop's last turn, in which they had 16 bits
    sums: dict[str, Fault] = {}  # and what has been added to those
    is_reducing = False
    for each in _instructions(code):
        is_short = bool(_SHORT_FLOAT.search(each.text))
        if each.name in ("reduce", "scan"):
            is_reducing = not each.text.startswith(".return")
        elif is_short and (
            each.name == "dot" or (each.name == "addf" and is_reducing) or " fadd," in each.text
        ):
            return Fault(each.line)
        elif each.name in ("for", "while"):
            names = re.findall(rf"({_VALUE}) = {_VALUE}", each.text.partition("(")[2])
            types = re.findall(r"tensor<[^ ]*>|[\w.!<>]+", each.text.rpartition("-> ")[2])
            pairs = zip(names, types, strict=False)
            carried |= {
                name for name, kind in pairs if re.search(r"f16>?$", kind) and "ptr" not in kind
            }
        elif each.name in ("extf", "mulf") and carried.intersection(each.operands):
            carried.add(each.result)
        elif each.name in ("addf", "dot") and carried.intersection(each.operands):
            sums[each.result] = Fault(each.line)
        elif each.name == "truncf" and each.operands[0] in sums:
            sums[each.result] = sums[each.operands[0]]
        elif each.name == "yield":
            types = re.findall(r"tensor<[^ ]*>|[\w.!<>]+", each.text.rpartition(" : ")[2])
            for name, kind in zip(each.operands, types, strict=False):
                if name in sums and re.search(r"f16>?$", kind):
                    return sums[name]
    return None
