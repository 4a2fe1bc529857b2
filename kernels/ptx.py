"""Compiles a Launch with no GPU present, and describes XLA's custom call that runs its PTX.

That call is internal to XLA, so its name and attributes stand only here.
"""

import re
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isolayer.kernels.interpreter import TRITON_LOCK
from isolayer.kernels.kernel import Launch, LaunchError, Layout, as_launch_error

# Newer Triton defaults to a version that CUDA 13.0 cannot read.
_PTX_VERSION = 87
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


def compile_launch(launch: Launch, architecture: int | str) -> Any:
    """Builds machine code for NVIDIA's 90 or AMD's "gfx942", say, with the sizes compiled in."""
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
    options = launch.options(isinstance(architecture, int))
    if isinstance(architecture, str):
        target = GPUTarget("hip", architecture, 64)
    else:
        target, options["ptx_version"] = GPUTarget("cuda", architecture, 32), _PTX_VERSION
    with TRITON_LOCK:
        return triton.compile(source, target=target, options=options)


def entry_parameters(ptx: str) -> list[str]:
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", ptx, re.DOTALL)
    return [parameter.strip() for parameter in entry[1].split(",")] if entry else []


def xla_call(launch: Launch, architecture: int) -> XlaCall:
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
