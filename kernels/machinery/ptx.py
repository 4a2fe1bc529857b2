"""Compiles a schedule with no GPU present, and describes XLA's custom calls that run its PTX.

That call is internal to XLA, so its name and attributes stand only here.
"""

import functools
import linecache
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.compiler import make_backend

from isolayer.kernels.machinery.architectures import find_architecture
from isolayer.kernels.machinery.bound import LaunchError, Layout, as_launch_error
from isolayer.kernels.machinery.interpreter import TRITON_LOCK, pointer_type
from isolayer.kernels.machinery.machine import require_driver_for_ptx
from isolayer.kernels.machinery.schedule import Schedule, Step

_Tensor = TypeVar("_Tensor")


@dataclass(frozen=True)
class XlaCall:
    """It gives the buffers that a launch may write, followed by unused scratch buffers."""

    operands: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    aliases: dict[int, int]  # by operand, the output that is the same memory
    texts: dict[str, str]
    numbers: dict[str, int]  # each an int32
    target = "__gpu$xla.gpu.ptx"


class Resources(NamedTuple):
    registers: int  # of each thread
    spills: int  # bytes of each thread
    shared_memory: int  # bytes of each program


class _Buffers(NamedTuple):
    """Positions in a schedule. One that already holds something is an operand and a result."""

    operands: list[int]
    results: list[int]


def _buffers(schedule: Schedule, launch: int) -> _Buffers:
    *earlier, step = schedule.steps[: launch + 1]
    held = {at for each in earlier for at in (*each.pointers.values(), *each.zeroed)} | step.zeroed
    used = sorted({*step.pointers.values()})
    operands = [at for at in used if at < schedule.inputs or at in held]
    return _Buffers(operands, [at for at in used if at >= schedule.inputs])


def _source(schedule: Schedule, launch: int) -> Any:
    """XLA passes only buffers, and its operands first. So an entry of ours calls the function."""
    step, (operands, results) = schedule.steps[launch], _buffers(schedule, launch)
    pointers = {f"operand_{at}": at for at in operands} | {f"result_{at}": at for at in results}
    names = {at: name for name, at in pointers.items()}
    scalars, constants, arguments = step.scalar_types(), {}, []
    for index, parameter in enumerate(step.function.arg_names):
        if parameter in step.pointers:
            arguments.append(names[step.pointers[parameter]])
            continue
        constants[name := f"constant_{index}"] = step.constants[parameter]
        if parameter in scalars:  # which must stay a tensor, as it is when Triton launches
            constants[f"{name}_type"] = tl.str_to_ty(scalars[parameter], None)
            name = f"tl.full((), {name}, {name}_type)"
        arguments.append(name)
    parameters = ", ".join([*pointers, *(f"{name}: tl.constexpr" for name in constants)])
    entry = _entry(step.function, id(step.function), parameters, ", ".join(arguments))
    types = {name: pointer_type(schedule.buffers[at]) for name, at in pointers.items()}
    # XLA aligns its buffers; knowing so lets Triton load whole vectors.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    return ASTSource(entry, types | dict.fromkeys(constants, "constexpr"), constants, aligned)


@functools.lru_cache(256)
def _entry(function: Any, identity: int, parameters: str, arguments: str) -> Any:
    name = re.sub(r"[^A-Za-z0-9_]", "_", f"run_{function.__name__}")
    text, file = f"def {name}({parameters}):\n    function({arguments})\n", f"<{name}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"tl": tl, "function": function, "__name__": __name__}
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope[name])


def _target(step: Step, card: int | str) -> tuple[Any, dict[str, Any]]:
    architecture = find_architecture(card)
    options = step.options(architecture.is_nvidia)
    if architecture.is_nvidia:
        options["ptx_version"] = architecture.ptx
        return GPUTarget("cuda", architecture.capability, 32), options
    lanes = 64 if architecture.name.startswith("gfx9") else 32
    return GPUTarget("hip", architecture.name, lanes), options


def compile_launch(schedule: Schedule, launch: int, card: int | str) -> Any:
    """Builds machine code for NVIDIA's 90 or AMD's "gfx942", say, with the sizes compiled in."""
    target, options = _target(schedule.steps[launch], card)
    with TRITON_LOCK:
        return triton.compile(_source(schedule, launch), target=target, options=options)


def triton_ir(schedule: Schedule, launch: int) -> str:
    """Only the compiler's first stage, which is quick for blocks of any size."""
    target, given = _target(schedule.steps[launch], 90)
    with TRITON_LOCK:
        source, backend, context = _source(schedule, launch), make_backend(target), ir.context()
        options, stages = backend.parse_options(given), dict[str, Any]()
        backend.add_stages(stages, options, source.language)
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        return str(stages["ttir"](source.make_ir(target, options, *hooks, context), {}))


def resources_of(schedule: Schedule, card: int | str) -> Resources:
    """The most that any launch takes."""
    found = [_resources(compile_launch(schedule, at, card)) for at in range(len(schedule.steps))]
    return Resources(*map(max, zip(*found, strict=True)))


def _resources(compiled: Any) -> Resources:
    def number(label: str, text: str) -> int:
        return int(re.findall(rf"{label}: *(\d+)", text)[0])

    if code := compiled.asm.get("amdgcn"):
        registers, spills = number(r"\.vgpr_count", code), 4 * number(r"\.vgpr_spill_count", code)
    else:
        with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
            (file := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, spills = number("REG", usage), number("STACK", usage) + number("LOCAL", usage)
    return Resources(registers, spills, compiled.metadata.shared)


def entry_parameters(ptx: str) -> list[str]:
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", ptx, re.DOTALL)
    return [parameter.strip() for parameter in entry[1].split(",")] if entry else []


def xla_call(schedule: Schedule, launch: int, architecture: int) -> XlaCall:
    require_driver_for_ptx(find_architecture(architecture))
    with as_launch_error():
        compiled = compile_launch(schedule, launch, architecture)
    ptx, metadata, (operands, results) = (
        compiled.asm["ptx"],
        compiled.metadata,
        _buffers(schedule, launch),
    )
    # XLA passes every buffer as a pointer, and accepts any PTX at all.
    parameters = entry_parameters(ptx)
    scratch = len(parameters) - len(operands + results)
    needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if scratch < 0 or needs_scratch or not all(".ptr" in p for p in parameters):
        raise LaunchError(f"XLA cannot supply the parameters of {compiled.name}: {parameters}")
    if metadata.num_ctas != 1:
        raise LaunchError(f"XLA cannot launch {compiled.name} in clusters. Set num_ctas to 1")
    return XlaCall(
        operands=tuple(schedule.buffers[at] for at in operands),
        outputs=(*(schedule.buffers[at] for at in results), *[Layout((16,), "uint8")] * scratch),
        aliases={operands.index(at): results.index(at) for at in results if at in operands},
        texts={"name": compiled.name, "kernel_type": "ptx", "kernel_data": ptx},
        numbers={
            **dict(zip(("grid_x", "grid_y", "grid_z"), schedule.steps[launch].grid, strict=True)),
            "block_x": 32 * metadata.num_warps,
            "block_y": 1,
            "block_z": 1,
            "shared_mem_bytes": metadata.shared,
        },
    )


def xla_calls(schedule: Schedule, architecture: int) -> list[XlaCall]:
    return [xla_call(schedule, at, architecture) for at in range(len(schedule.steps))]


def through_xla(
    schedule: Schedule,
    calls: Sequence[XlaCall],
    inputs: Sequence[_Tensor],
    run: Callable[[XlaCall, list[_Tensor]], Sequence[_Tensor]],
    zeros: Callable[[tuple[int, ...], str], _Tensor],
    cast: Callable[[_Tensor, str], _Tensor],
) -> tuple[_Tensor, ...]:
    """The outputs, by a framework's own three functions."""
    held = dict(enumerate(inputs))
    for launch, (step, call) in enumerate(zip(schedule.steps, calls, strict=True)):
        held |= {at: zeros(*schedule.buffers[at]) for at in step.zeroed}
        operands, results = _buffers(schedule, launch)
        held.update(zip(results, run(call, [held[at] for at in operands]), strict=False))
    return tuple(cast(held[at], layout.dtype) for at, layout in schedule.filled())
