"""`isolayer show`: the layers and fields of each spec in a file, or its generated code."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from isolayer.backends.runtime.dispatch import has_part
from isolayer.cli.build import generate
from isolayer.cli.spec_files import load_specs
from isolayer.kernels.machinery.forms import definition_for
from isolayer.spec import Layer
from isolayer.spec.fields import ArrayField
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir.graph import Program
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.values import join
from isolayer.spec.structure import array_fields, describe, path_to, structure_of
from isolayer.spec.tracing.kernel_forms import KernelForm, kernel_choices
from isolayer.spec.tracing.tracer import trace

_INDENT = "  "


class _Row(NamedTuple):
    field: str
    tag: str
    dtype: str
    shape: str
    entries: str
    sparsity: str


def show_code(file: Path, backend: str, compute: str | None = None) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # what the spec prints is no part of the code
        files = generate(file, file.parent, [backend], compute=compute)
    [code] = [content for path, content in files.items() if path.suffix == ".py"]
    if sys.stdout.isatty():
        highlighted = Syntax("", "python", theme="ansi_dark").highlight(code.decode())
        Console().print(highlighted, soft_wrap=True, end="")
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(code)  # with no change of encoding or line endings


def show_trees(file: Path, seed: int) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        specs = load_specs(file)
        programs = {name: trace(spec) for name, spec in specs.items()}
    trees = [Text("\n").join(_tree(name, program, seed)) for name, program in programs.items()]
    Console().print(Text("\n\n").join(trees), soft_wrap=True)


def _tree(name: str, program: Program, seed: int) -> Iterator[Text]:
    fields = array_fields(program.root)
    masks = {field.mask for field in fields.values() if field.mask}
    by_mask = {path: _masked_out(fields[path], path, seed) for path in masks}
    masked_out = by_mask | {path: by_mask[f.mask] for path, f in fields.items() if f.mask}
    lines = list(_lines(program.root, name, "", 0, program, masked_out))
    if fields:
        lines.insert(1, _Row(f"{_INDENT}field", "tag", "dtype", "shape", "count", "sparsity"))
    rows = [line for line in lines if isinstance(line, _Row)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for line in lines:
        if isinstance(line, Text):
            yield line
        else:
            yield Text(_aligned(line, widths), "dim" if line is rows[0] else "")
    yield Text(_totals(fields, masked_out), "bold")


def _masked_out(mask: ArrayField, path: str, seed: int) -> int:
    initial = mask.initial
    flags = initial.draw(seed, path, mask.shape) if isinstance(initial, Initializer) else initial
    return flags.size - int(np.count_nonzero(flags))


def _lines(
    layer: Layer,
    name: str,
    path: str,
    depth: int,
    program: Program,
    masked_out: dict[str, int],
) -> Iterator[Text | _Row]:
    is_first = program.paths[layer] == path
    what = describe(layer) if is_first else f"shared with {program.paths[layer]}"
    yield Text.assemble(_INDENT * depth, (_printable(name), "bold"), ": ", _printable(what))
    if not is_first:
        return
    structure = structure_of(layer)
    for field in structure.arrays.values():
        name = path_to(layer, "", field.name)
        count, absent = math.prod(field.shape), masked_out.get(join(path, name))
        sparsity = "" if absent is None else _share(absent, count)
        label = _INDENT * (depth + 1) + _printable(name)
        yield _Row(label, field.role, field.dtype, show(field.shape), f"{count:,}", sparsity)
    for note in dict.fromkeys(_kernel_note(*choice) for choice in kernel_choices(program, layer)):
        yield Text(_INDENT * (depth + 1) + note, "dim")
    for member, child in structure.children.items():
        key = path_to(layer, "", member)
        yield from _lines(child, key, join(path, key), depth + 1, program, masked_out)


def _kernel_note(op: str, form: KernelForm | str) -> str:
    if isinstance(form, str):
        return f"no {op} kernel: {form}"
    on_cpu, on_gpu = (has_part(definition_for(form), kind) for kind in ("cpu", "triton"))
    if not (on_cpu or on_gpu):
        return f"no {op} kernel: it has no part yet"
    return f"kernel: {op}" + (
        "" if on_cpu == on_gpu else f", on a {'CPU' if on_cpu else 'GPU'} only"
    )


def _aligned(row: _Row, widths: list[int]) -> str:
    gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
    words = [cell + gap for cell, gap in zip(row[:-2], gaps[:-2], strict=True)]
    numbers = [gap + cell for cell, gap in zip(row[-2:], gaps[-2:], strict=True)]
    return "  ".join([*words, *numbers]).rstrip()


def _totals(fields: dict[str, ArrayField], masked_out: dict[str, int]) -> str:
    trainable, buffer = (
        sum(math.prod(field.shape) for field in fields.values() if field.role == role)
        for role in ("trainable", "buffer")
    )
    absent = [masked_out[path] for path, field in fields.items() if field.mask]
    note = f" ({sum(absent):,} masked out, {_share(sum(absent), trainable)})" if absent else ""
    return f"Total: {trainable:,} trainable{note}, {buffer:,} in buffers"


def _share(part: int, whole: int) -> str:
    return f"{part / max(whole, 1):.1%}"


def _printable(text: str) -> str:
    """A key or a static's `repr` must not start a line, or send codes to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
