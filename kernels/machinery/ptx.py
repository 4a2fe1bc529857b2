"""Compiles a Launch with no GPU present, and describes XLA's custom call that runs its PTX.

That call is internal to XLA, so its name and attributes stand only here.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isolayer.kernels.machinery.architectures import find_architecture
from isolayer.kernels.machinery.interpreter import TRITON_LOCK
from isolayer.kernels.machinery.kernel import Launch, LaunchError, Layout, as_launch_error
from isolayer.kernels.machinery.machine import require_driver_for_ptx

_POINTERS = {
    "bool": "*u1",
    "int32": "*i32",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
    "float64": "*fp64",
}


@dataclass(frozen=True)
class XlaCall:
    """Takes the launch's inputs, and gives its outputs followed by unused scratch buffers."""

    outputs: tuple[Layout, ...]
    texts: dict[str, str]
    numbers: dict[str, int]  # each an int32
    target = "__gpu$xla.gpu.ptx"


class Resources(NamedTuple):
    registers: int  # of each thread
    spills: int  # bytes of each thread
    shared_memory: int  # bytes of each program


def compile_launch(launch: Launch, card: int | str) -> Any:
    """Builds machine code for NVIDIA's 90 or AMD's "gfx942", say, with the sizes compiled in."""
    architecture = find_architecture(card)
    given = launch.arguments(launch.inputs + launch.outputs)
    types = {
        k: _POINTERS[x.dtype] if isinstance(x, Layout) else "constexpr" for k, x in given.items()
    }
    buffers = [index for index, x in enumerate(given.values()) if isinstance(x, Layout)]
    source = ASTSource(
        launch.function,
        types,
        constexprs={**launch.sizes, **launch.constants},
        # XLA aligns its buffers; knowing so lets Triton load whole vectors.
        attrs={(index,): [["tt.divisibility", 16]] for index in buffers},
    )
    options = launch.options(architecture.is_nvidia)
    if architecture.is_nvidia:
        target = GPUTarget("cuda", architecture.capability, 32)
        options["ptx_version"] = architecture.ptx
    else:
        lanes = 64 if architecture.name.startswith("gfx9") else 32
        target = GPUTarget("hip", architecture.name, lanes)
    with TRITON_LOCK:
        return triton.compile(source, target=target, options=options)


def resources_of(launch: Launch, card: int | str) -> Resources:
    """The most that the launch or any earlier one takes."""
    found = [_resources(compile_launch(each, card)) for each in launch.chain()]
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


def xla_call(launch: Launch, architecture: int) -> XlaCall:
    require_driver_for_ptx(find_architecture(architecture))
    with as_launch_error():
        compiled = compile_launch(launch, architecture)
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    # XLA passes every buffer as a pointer, and accepts any PTX at all.
    parameters = entry_parameters(ptx)
    scratch = len(parameters) - len(launch.inputs + launch.outputs)
    needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if scratch < 0 or needs_scratch or not all(".ptr" in p for p in parameters):
        raise LaunchError(f"XLA cannot supply the parameters of {compiled.name}: {parameters}")
    return XlaCall(
        outputs=launch.outputs + (Layout((16,), "uint8"),) * scratch,
        texts={"name": compiled.name, "kernel_type": "ptx", "kernel_data": ptx},
        numbers={
            **dict(zip(("grid_x", "grid_y", "grid_z"), launch.grid, strict=True)),
            "block_x": 32 * metadata.num_warps,
            "block_y": 1,
            "block_z": 1,
            "shared_mem_bytes": metadata.shared,
        },
    )
